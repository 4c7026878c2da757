//! One charge of a request made on this pod: refuse alone, admit alone, or ask.

use std::time::Duration;

use super::judge::Ask;
use super::table::Place;
use super::{Context, Limit, Notice, Ruling, Spend};
use crate::group::{Fraction, Route, Routes};
use crate::time::{DAY, HOUR, ROUND, SECOND, nanos};
use crate::usage::{LEASE, Rule, Usage};
use crate::{Algorithm, Charge, KeyId, Lower, Now, Reading, Refusal, WhenIsolated};

/// Together, pods admit at most one part in this of what is left without the arbiter knowing.
const CAUTION: u64 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Ruled(Ruling),
    Denied(Refusal),
    Ask,
}

/// How a charge will be decided.
#[derive(Clone, Copy)]
enum Way {
    Judge(Ask),
    Admit,
    Other(Step),
}

impl Limit {
    /// What [`Self::take`] would do, charging nothing.
    pub fn peek(
        &mut self,
        charge: Charge,
        waited: u64,
        reading: &mut Reading,
        cx: &mut Context,
    ) -> Step {
        let (place, rule) = self.open(charge.key, cx);
        self.fill(reading, &self.table[place].usage, &rule, cx.now);
        match self.way(place, &rule, charge.cost, waited, false, cx) {
            Way::Judge(ask) => Step::Ruled(self.consider(place, &rule, ask, cx.now)),
            Way::Admit => Step::Ruled(Ruling::Pass(0)),
            Way::Other(step) => step,
        }
    }

    /// Charges if this pod can tell that the cost fits. `waited` is how much of the limit's delay
    /// the request has used up; one that has `given_up` on the arbiter gets this pod's own share.
    #[inline]
    pub fn take(
        &mut self,
        charge: Charge,
        waited: u64,
        given_up: bool,
        reading: &mut Reading,
        cx: &mut Context,
    ) -> Step {
        let Charge { key, cost, .. } = charge;
        let (place, rule) = self.open(key, cx);
        self.smallest_cost = self.smallest_cost.min(cost.max(1));
        let step = match self.way(place, &rule, cost, waited, given_up, cx) {
            Way::Judge(ask) => {
                let ruling = self.judge(place, &rule, ask, cx.now);
                if matches!(ruling, Ruling::Refuse(_)) && self.route(key, cx.routes) != Route::Alone
                {
                    self.hold(key, &rule, cost, cx.now);
                    self.record(place, &rule, None, cx);
                }
                Step::Ruled(ruling)
            }
            Way::Admit => {
                self.admit(place, &rule, cost, cx.now);
                Step::Ruled(Ruling::Pass(0))
            }
            Way::Other(step) => step,
        };
        if matches!(step, Step::Ruled(Ruling::Pass(_))) && cost > 0 {
            self.record(place, &rule, Some(Spend::charge(cost, cx.now)), cx);
        }
        self.fill(reading, &self.table[place].usage, &rule, cx.now);
        step
    }

    /// The key's slot, made if need be, and its rule.
    #[inline]
    pub(super) fn open(&mut self, key: KeyId, cx: &mut Context) -> (Place, Rule) {
        let place = self.table.find(key).unwrap_or_else(|| self.insert(key, cx));
        if let Some(ramp) = self.spec.ramp
            && self.arbitrates(key, cx.routes)
        {
            self.step_ramp(place, ramp, cx.now);
        }
        (place, self.rule(key))
    }

    #[inline]
    fn way(
        &self,
        place: Place,
        rule: &Rule,
        cost: u64,
        waited: u64,
        given_up: bool,
        cx: &Context,
    ) -> Way {
        let need = cost.max(1);
        if rule.never_fits(need) {
            return Way::Other(Step::Denied(Refusal::NeverFits));
        }
        let patience = rule.patience.saturating_sub(waited);
        let mut ask = Ask { cost, patience, pod: cx.routes.me, fraction: Fraction::WHOLE };
        let route = self.route(self.table[place].key, cx.routes);
        if route == Route::Alone {
            return Way::Judge(ask);
        }
        if route == Route::Cut || cx.routes.isolated() {
            match self.spec.when_isolated {
                WhenIsolated::Deny => return Way::Other(Step::Denied(Refusal::Isolated)),
                WhenIsolated::Allow => return Way::Admit,
                WhenIsolated::Share => {}
            }
        }
        ask.fraction = self.fraction(cx.routes);
        if route == Route::Cut || given_up {
            return Way::Judge(Ask { fraction: cx.routes.own_share(), ..ask });
        }
        if let Some(wait) = self.held_for(place, rule, ask, cx.now) {
            return Way::Other(Step::Ruled(Ruling::Refuse(wait)));
        }
        match route {
            Route::Remote(_) => self.way_on_copy(place, rule, ask, cx),
            Route::Awaiting => Way::Other(Step::Ask),
            _ => Way::Judge(ask),
        }
    }

    /// How long to refuse for, during a hold.
    #[inline]
    fn held_for(&self, place: Place, rule: &Rule, ask: Ask, now: Now) -> Option<u64> {
        let hold = self.marks.holds.get(&self.table[place].key)?;
        (hold.until > now.mono && ask.cost.max(1) >= hold.need).then(|| {
            let wait = match self.consider(place, rule, ask, now) {
                Ruling::Refuse(wait) => wait,
                _ => 0,
            };
            wait.max(now.until(hold.until))
        })
    }

    #[inline]
    fn way_on_copy(&self, place: Place, rule: &Rule, ask: Ask, cx: &Context) -> Way {
        let slot = &self.table[place];
        let ruling = self.consider(place, rule, Ask { fraction: Fraction::WHOLE, ..ask }, cx.now);
        if ruling == Ruling::Pass(0) {
            let need = ask.cost.max(1);
            let fits = ask.fraction.is_whole()
                && self.accounts.unacknowledged(slot.key).saturating_add(need)
                    <= self.allowance(place, rule, need, cx);
            return if fits { Way::Admit } else { Way::Other(Step::Ask) };
        }
        // Others' spending only makes a refusal truer. Their refunds and releases do not, and only
        // the arbiter starts a block.
        let trusted = slot.told_within(if self.has_refunds { ROUND } else { SECOND }, cx.now)
            && rule.algorithm != Algorithm::Concurrent
            && self.spec.block_for.is_zero();
        let certain = trusted || self.marks.blocked_for(slot.key, cx.now) > 0;
        match ruling {
            Ruling::Refuse(_) | Ruling::Later(_) if certain => Way::Other(Step::Ruled(ruling)),
            _ => Way::Other(Step::Ask),
        }
    }

    /// How much this pod may have admitted that the arbiter has not acknowledged.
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
        let each = left / cx.routes.members;
        if each >= need { need.max(each / CAUTION) } else { 0 }
    }

    pub(super) fn has_allowance(&self, rule: &Rule, need: u64, routes: &Routes) -> bool {
        rule.algorithm != Algorithm::LeakyBucket
            && self.spec.ramp.is_none()
            && need.saturating_mul(CAUTION * routes.members) <= rule.capacity
    }

    /// How long a pod bears in mind that a key was low. The arbiter repeats it twice as often.
    pub(super) fn memory(&self, rule: &Rule) -> u64 {
        match rule.algorithm {
            Algorithm::Concurrent => LEASE,
            _ if rule.capacity == rule.limit => rule.per.clamp(SECOND, HOUR),
            _ => rule.time_for(rule.capacity).clamp(SECOND, HOUR),
        }
    }

    /// The part of the limit that this pod's side of a partition may use. A majority takes all of
    /// a rate, but a budget, once spent, does not come back.
    pub(super) fn fraction(&self, routes: &Routes) -> Fraction {
        let budget = self.base.algorithm == Algorithm::FixedWindow && self.base.per >= DAY;
        let shared = self.spec.when_isolated == WhenIsolated::Share && self.is_shared();
        if shared && (budget || routes.isolated()) { routes.side() } else { Fraction::WHOLE }
    }

    /// A pod that allows everything while isolated must not run up a debt for afterwards.
    fn admit(&mut self, place: Place, rule: &Rule, cost: u64, now: Now) {
        let usage = &mut self.table[place].usage;
        let counted = matches!(rule.algorithm, Algorithm::FixedWindow | Algorithm::Concurrent);
        if counted || usage.wait(rule, cost, now) == 0 {
            usage.charge(rule, cost, now, now);
        }
    }

    /// A charge or a refund that needs nobody's leave.
    pub fn adjust(&mut self, key: KeyId, spend: Spend, cx: &mut Context) {
        let (place, rule) = self.open(key, cx);
        self.apply(place, &rule, spend, cx);
        self.record(place, &rule, Some(spend), cx);
    }

    pub fn lower(&mut self, key: KeyId, lower: Lower, cx: &mut Context) {
        let (place, rule) = self.open(key, cx);
        let (usage, now) = (&mut self.table[place].usage, cx.now);
        match lower {
            Lower::Remaining(_) if rule.algorithm == Algorithm::Concurrent => return,
            Lower::Remaining(most) => {
                usage.charge(&rule, usage.left(&rule, now).saturating_sub(most), now, now);
            }
            Lower::Pause(time) => {
                self.marks.block(key, now.mono + nanos(time).min(DAY));
                if self.arbitrates(key, cx.routes) {
                    self.notices.push(Notice::Paused(key));
                }
            }
        }
        if !matches!(self.route(key, cx.routes), Route::Alone | Route::Arbiter) {
            self.accounts.pass_on(key, lower, cx);
        }
        self.record(place, &rule, None, cx);
    }

    pub fn paused_for(&self, key: KeyId, now: Now) -> u64 {
        self.marks.blocked_for(key, now)
    }

    pub fn read(&self, key: KeyId, reading: &mut Reading, now: Now) {
        let rule = self.rule(key);
        match self.table.get(key) {
            Some(slot) => self.fill(reading, &slot.usage, &rule, now),
            None => self.fill(reading, &Usage::new(rule.algorithm), &rule, now),
        }
    }

    #[inline]
    fn fill(&self, reading: &mut Reading, usage: &Usage, rule: &Rule, now: Now) {
        reading.limit = rule.limit;
        reading.remaining = if rule.limit == 0 { 0 } else { usage.left(rule, now) };
        reading.reset = Duration::from_nanos(usage.reset(rule, now));
    }

    /// What to tell a client that was refused for `wait`.
    pub fn retry_after(&self, key: KeyId, wait: u64, now: Now) -> Refusal {
        let least = match self.base.algorithm {
            Algorithm::Concurrent => SECOND,
            _ => self.marks.holds.get(&key).map_or(1, |hold| now.until(hold.until)),
        };
        Refusal::RetryAfter(Duration::from_nanos(wait.max(least).max(1)))
    }
}
