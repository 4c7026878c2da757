//! How much a pod may admit before the owner knows.

use super::key::Key;
use crate::routes::Route;
use crate::time::{Nanos, SECOND, scale};

/// The pods' equal allowances add up to what is left, divided by this.
const ALLOWANCE_DIVISOR: u64 = 4;

/// How long pods take to hear that a key is low, and to report what they have spent.
const REPORTING_TIME: Nanos = Nanos::millis(5);

/// A key's *pace* is what this pod has lately spent on it, decaying with time. It is kept in
/// sixteenths, so that decay does not round a few requests down to none.
const PACE_UNIT: u64 = 16;

impl Key<'_> {
    /// How much this pod may have admitted that the owner has not acknowledged: an equal part of
    /// what is left, or one request while there is enough for every pod's, plus a part that follows
    /// its own recent traffic.
    #[inline]
    pub(super) fn allowance(&self, need: u64) -> u64 {
        if !self.has_allowance(need) {
            return 0;
        }
        let left = match self.record().told(self.rules.memory(&self.rule), self.now.mono) {
            // The copy has refilled since, but other pods may have taken that.
            Some(told) => self.left().min(told),
            None if self.rules.spec.is_long || self.now.mono < self.hints.crowded_until => {
                return 0;
            }
            None => self.left(),
        };
        if left < need.saturating_mul(self.calls_for_allowance()) {
            return 0;
        }
        let earned = match (self.pace() / PACE_UNIT).min(self.rule.capacity / 2) {
            0 => 0,
            recent => {
                (scale(recent, left, self.rule.capacity) + ALLOWANCE_DIVISOR / 2)
                    / ALLOWANCE_DIVISOR
            }
        };
        need.max(left / (ALLOWANCE_DIVISOR * self.routes.members)) + earned
    }

    #[inline]
    pub(super) fn has_allowance(&self, need: u64) -> bool {
        !self.rule.is_paced()
            && self.rules.spec.ramp.is_none()
            && need.saturating_mul(ALLOWANCE_DIVISOR * self.routes.members) <= self.rule.capacity
    }

    /// How many calls must be left for a pod to admit one alone. The owner announces a level only
    /// when it halves, so a copy may show twice what is left: require two calls' room for each of
    /// the other pods. One will do for a sliding count, which makes up for an excess.
    #[inline]
    fn calls_for_allowance(&self) -> u64 {
        (self.routes.members - 1).max(1) * if self.rule.is_sliding() { 1 } else { 2 }
    }

    /// Unreported spending above this, just short of half the allowance, cannot wait for the round.
    #[inline]
    pub(super) fn urgent_above(&self) -> u64 {
        (self.allowance(self.hints.smallest_cost) / 2).saturating_sub(self.hints.smallest_cost)
    }

    /// The most that another pod may believe is left, and whether that comes from an announcement.
    /// Announcements repeat twice as often as pods forget them. On a long limit, a pod that has
    /// heard none assumes that nothing is left.
    fn believed(&self) -> (u64, bool) {
        let (memory, is_long) = (self.rules.memory(&self.rule), self.rules.spec.is_long);
        match self.record().told(if is_long { memory * 2 } else { memory / 2 }, self.now.mono) {
            Some(told) => (told, true),
            None => (if is_long { 0 } else { self.rule.capacity }, false),
        }
    }

    /// Call it when one pod is sent the level.
    pub(super) fn note_answered(&mut self) {
        let (left, now) = (self.left(), self.now.mono);
        if self.rules.spec.is_long {
            let believed = self.believed().0;
            self.record_mut().tell(left.max(believed), now);
        } else {
            self.record_mut().raise_told(left);
        }
    }

    /// Allowances come to about half of what pods think is left at most, so they stay within what
    /// really is left as long as all pods are told of each halving.
    #[inline]
    pub(super) fn announce_if_low(&mut self) {
        if !self.route.decides_here() || !self.has_allowance(1) {
            return;
        }
        let ((believed, was_told), left, now) = (self.believed(), self.left(), self.now.mono);
        // After the first announcement, more are needed only while some pod could still admit the
        // smallest known call alone.
        let smallest = if left == 0 || !was_told { 1 } else { self.hints.smallest_cost };
        if 2 * left >= believed || believed / self.calls_for_allowance() < smallest {
            return;
        }
        self.record_mut().tell(left, now);
        self.announce();
        if self.rule.awaits_reports(believed, self.route == Route::StandIn)
            && self.has_allowance(self.hints.smallest_cost)
            && !self.rules.spec.approximate
        {
            self.extras_mut().reserved_until = now + REPORTING_TIME;
        }
    }

    /// Whether `cost` would take from the last quarter, which other pods may have admitted alone.
    pub(super) fn uses_reserve(&self, cost: u64) -> bool {
        self.left().saturating_sub(cost) < self.rule.capacity / ALLOWANCE_DIVISOR
    }

    /// A report may be the sum of many calls, so assume that they were small enough for an
    /// allowance.
    pub(super) fn note_reported(&mut self, amount: u64) {
        self.hints
            .note_cost(amount.min(self.rule.capacity / (ALLOWANCE_DIVISOR * self.routes.members)));
    }

    /// The key's pace. It decays fast enough that all pods' paces add up to half a burst at the
    /// full rate.
    #[inline]
    fn pace(&self) -> u64 {
        let Some(extras) = self.extras().filter(|extras| extras.pace > 0) else { return 0 };
        let memory = self.rule.refill_time().min(SECOND) / 2;
        scale(extras.pace, (memory - (self.now.mono - extras.paced_at)).0, memory.0)
    }

    /// Slots are held, not spent, so they have no pace.
    pub(super) fn note_pace(&mut self, spent: u64) {
        if !self.rule.is_leased() {
            let (pace, now) =
                (self.pace().saturating_add(spent.saturating_mul(PACE_UNIT)), self.now);
            let extras = self.extras_mut();
            (extras.pace, extras.paced_at) = (pace, now.mono);
        }
    }
}
