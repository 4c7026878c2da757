//! How much a pod may admit before the arbiter knows.

use super::table::Place;
use super::{Context, Limit, Notice};
use crate::group::{Route, Routes};
use crate::time::{HOUR, MS, SECOND, scale};
use crate::usage::{LEASE, Rule};
use crate::{Algorithm, KeyId, Now};

/// Equal parts for all pods come to one in this of what is left.
const CAUTION: u64 = 4;

/// A level is good for about this long, a few round trips, when others drain the key fast.
const LOOK_AHEAD_MS: u64 = 4;

/// How long pods take to hear that a key is low, and to report what they have spent.
const REPORTING_TIME: u64 = 5 * MS;

/// What this pod has lately spent of a busy key, fading over [`pace_memory`].
#[derive(Clone, Copy)]
pub(super) struct Pace {
    spent: u64,
    at: u64,
}

/// Short enough that the paces of all pods come to half a burst at the full rate.
fn pace_memory(rule: &Rule) -> u64 {
    refill_time(rule).min(SECOND) / 2
}

/// How many calls must be left for a pod to admit one alone: two for each pod but the arbiter, as
/// what it believes may be twice the truth. One will do for a sliding count, which steady traffic
/// keeps low, and which makes up for an excess.
fn calls_for_allowance(rule: &Rule, routes: &Routes) -> u64 {
    let sliding = matches!(rule.algorithm, Algorithm::SlidingWindow | Algorithm::SlidingLog);
    (routes.members - 1).max(1) * if sliding { 1 } else { 2 }
}

fn refill_time(rule: &Rule) -> u64 {
    if rule.capacity == rule.limit { rule.per } else { rule.time_for(rule.capacity) }
}

impl Pace {
    fn faded(self, memory: u64, now: Now) -> u64 {
        scale(self.spent, memory.saturating_sub(now.since(self.at)), memory)
    }

    pub fn is_recent(self, now: Now) -> bool {
        now.since(self.at) < SECOND
    }
}

/// A pace is kept in sixteenths, so that fading does not round a count of requests away.
const PACE_UNIT: u64 = 16;

impl Limit {
    /// How much this pod may have admitted that the arbiter has not acknowledged: an equal part of
    /// what is left, or one request while there is enough for every pod's, plus a part that follows its
    /// own recent traffic.
    #[inline]
    pub(super) fn allowance(&self, place: Place, rule: &Rule, need: u64, cx: &Context) -> u64 {
        let slot = &self.table[place];
        if !self.has_allowance(rule, need, cx.routes) {
            return 0;
        }
        let mut left = slot.usage.left(rule, cx.now);
        if slot.told_within(self.memory(rule), cx.now) {
            // The copy has refilled since, but other pods may have taken that.
            left = left.min(slot.told as u64);
        } else if cx.now.mono < self.crowded_until {
            return 0;
        }
        if left < need.saturating_mul(calls_for_allowance(rule, cx.routes)) {
            return 0;
        }
        let earned = self.marks.paces.get(&slot.key).map_or(0, |pace| {
            let recent = pace.faded(pace_memory(rule), cx.now) / PACE_UNIT;
            (scale(recent.min(rule.capacity / 2), left, rule.capacity) + CAUTION / 2) / CAUTION
        });
        need.max(left / (CAUTION * cx.routes.members)) + earned
    }

    #[inline]
    pub(super) fn has_allowance(&self, rule: &Rule, need: u64, routes: &Routes) -> bool {
        rule.algorithm != Algorithm::LeakyBucket
            && self.spec.ramp.is_none()
            && need.saturating_mul(CAUTION * routes.members) <= rule.capacity
    }

    pub fn admits_alone(&self, key: KeyId, cx: &Context) -> bool {
        self.has_allowance(&self.rule(key), 1, cx.routes)
    }

    /// Allowances come to about half of what pods think is left at most, so they stay within what
    /// really is left as long as the arbiter tells all pods of each halving.
    #[inline]
    pub(super) fn announce_if_low(&mut self, place: Place, rule: &Rule, cx: &Context) {
        let (slot, now) = (&self.table[place], cx.now);
        if !self.arbitrates(slot.key, cx.routes) {
            return;
        }
        let remembered = slot.told_within(self.memory(rule) / 2, now);
        let believed = if remembered { slot.told as u64 } else { rule.capacity };
        let (key, left) = (slot.key, slot.usage.left(rule, now));
        if !self.has_allowance(rule, 1, cx.routes) {
            // Nobody admits it alone, but a backup that took over now would grant it all again.
            if left == 0 && !remembered {
                self.table[place].tell(left, now);
                self.notices.push(Notice::Replica(key));
            }
            return;
        }
        // In between, only while calls as small as any seen could be admitted alone.
        let smallest = if left == 0 || !remembered { 1 } else { self.smallest_cost };
        if 2 * left >= believed || believed / calls_for_allowance(rule, cx.routes) < smallest {
            return;
        }
        self.table[place].tell(left, now);
        self.notices.push(Notice::Low(key));
        let worth_waiting = match rule.algorithm {
            // It never repays an excess, and loses nothing by the wait.
            Algorithm::FixedWindow => true,
            // Nor does this repay, but it hovers near empty, where one wait would follow another.
            // A stand-in's requests have waited already.
            Algorithm::SlidingLog if self.route(key, cx.routes) == Route::Arbiter => {
                believed > rule.capacity / 16
            }
            _ => believed > rule.capacity / 2,
        };
        if worth_waiting && self.has_allowance(rule, self.smallest_cost, cx.routes) {
            self.marks.reserves.insert(key, now.mono + REPORTING_TIME);
        }
    }

    /// Just after a key's fall is announced, what other pods may have admitted alone is kept back
    /// until their reports are in. Gives the time until then, if `cost` would dig into that.
    #[inline]
    pub(super) fn reserved_for(&self, place: Place, rule: &Rule, cost: u64, now: Now) -> u64 {
        let slot = &self.table[place];
        let digs = || slot.usage.left(rule, now).saturating_sub(cost) < rule.capacity / CAUTION;
        self.marks
            .reserves
            .get(&slot.key)
            .filter(|until| **until > now.mono && digs())
            .map_or(0, |until| now.until(*until))
    }

    /// Unreported spending above this, just short of half the allowance, cannot wait for the round.
    #[inline]
    pub(super) fn urgent_above(&self, place: Place, rule: &Rule, cx: &Context) -> u64 {
        (self.allowance(place, rule, self.smallest_cost, cx) / 2).saturating_sub(self.smallest_cost)
    }

    /// Only keys that outrun a round have a pace, so that a million quiet ones need no memory.
    pub(super) fn note_pace(&mut self, key: KeyId, rule: &Rule, spent: u64, now: Now) {
        // Slots are held, not spent, so a pod's pace says nothing of its part of the limit.
        if rule.algorithm != Algorithm::Concurrent {
            let pace = self.marks.paces.entry(key).or_insert(Pace { spent: 0, at: now.mono });
            let spent =
                pace.faded(pace_memory(rule), now).saturating_add(spent.saturating_mul(PACE_UNIT));
            *pace = Pace { spent, at: now.mono };
        }
    }

    /// How long a pod bears in mind that a key was low. The arbiter repeats it twice as often.
    #[inline]
    pub(super) fn memory(&self, rule: &Rule) -> u64 {
        match rule.algorithm {
            Algorithm::Concurrent => LEASE,
            _ => refill_time(rule).clamp(SECOND, HOUR),
        }
    }

    /// Notes the arbiter's word on a copy that showed `expected` left. The difference is what other
    /// pods have spent since its last word, and they will go on at that speed.
    pub(super) fn note_told(&mut self, place: Place, rule: &Rule, expected: u64, now: Now) {
        let slot = &mut self.table[place];
        let left = slot.usage.left(rule, now);
        let elapsed = slot.told_age(now).map_or(u64::MAX, |age| age / MS);
        let ahead = scale(expected.saturating_sub(left), LOOK_AHEAD_MS, elapsed);
        slot.tell(left.saturating_sub(ahead), now);
    }
}
