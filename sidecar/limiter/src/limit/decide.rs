//! One charge of a request made on this pod: refuse alone, admit alone, or ask.

use std::time::Duration;

use super::judge::Ask;
use super::table::Place;
use super::{Context, Limit, Notice, Ruling, Spend};
use crate::group::{Fraction, Route, Routes};
use crate::time::{DAY, ROUND, SECOND};
use crate::usage::{Rule, Usage};
use crate::{Algorithm, Charge, KeyId, Now, Reading, Refusal, WhenIsolated};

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
    /// Admitted and not charged.
    Waive,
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
            Way::Admit | Way::Waive => Step::Ruled(Ruling::Pass(0)),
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
                let ruling = self.judge(place, &rule, ask, cx);
                if !self.notices.is_empty() {
                    self.record(place, &rule, None, cx);
                }
                Step::Ruled(ruling)
            }
            Way::Admit => {
                self.table[place].usage.charge(&rule, cost, cx.now, cx.now);
                Step::Ruled(Ruling::Pass(0))
            }
            Way::Waive => {
                self.fill(reading, &self.table[place].usage, &rule, cx.now);
                return Step::Ruled(Ruling::Pass(0));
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
    #[inline(always)]
    pub(super) fn open(&mut self, key: KeyId, cx: &mut Context) -> (Place, Rule) {
        let place = self.table.find(key).unwrap_or_else(|| self.insert(key, cx));
        if let Some(ramp) = self.spec.ramp
            && self.arbitrates(key, cx.routes)
        {
            self.step_ramp(place, ramp, cx.now);
        }
        (place, self.rule(key))
    }

    #[inline(always)]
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
                WhenIsolated::Allow => {
                    // A rate must not run up a debt that locks users out afterwards.
                    let counted =
                        matches!(rule.algorithm, Algorithm::FixedWindow | Algorithm::Concurrent)
                            || self.table[place].usage.wait(rule, need, cx.now) == 0;
                    return if counted { Way::Admit } else { Way::Waive };
                }
                WhenIsolated::Share => {}
            }
        }
        ask.fraction = self.fraction(cx.routes);
        if route == Route::Cut || given_up {
            return Way::Judge(Ask { fraction: cx.routes.own_share(), ..ask });
        }

        match route {
            Route::Remote(_) => self.way_on_copy(place, rule, ask, cx),
            Route::Awaiting => Way::Other(Step::Ask),
            _ => Way::Judge(ask),
        }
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
        let refunds_likely = self.has_refunds || rule.patience > 0;
        let trusted = slot.told_within(if refunds_likely { ROUND } else { SECOND }, cx.now)
            && !self.clocks_differ
            && rule.algorithm != Algorithm::Concurrent
            && self.spec.block_for.is_zero();
        let certain = trusted || self.marks.closed_for(slot.key, ask.cost, cx.now) > 0;
        match ruling {
            Ruling::Refuse(_) | Ruling::Later(_) if certain => Way::Other(Step::Ruled(ruling)),
            _ => Way::Other(Step::Ask),
        }
    }

    /// The part of the limit that this pod's side of a partition may use. A majority takes all of
    /// a rate, but a budget, once spent, does not come back.
    pub(super) fn fraction(&self, routes: &Routes) -> Fraction {
        let budget = self.base.algorithm == Algorithm::FixedWindow && self.base.per >= DAY;
        let shared = self.spec.when_isolated == WhenIsolated::Share && self.is_shared();
        if shared && (budget || routes.isolated()) { routes.side() } else { Fraction::WHOLE }
    }

    /// A charge or a refund that needs nobody's leave.
    pub fn adjust(&mut self, key: KeyId, spend: Spend, cx: &mut Context) {
        let (place, rule) = self.open(key, cx);
        self.apply(place, &rule, spend, cx);
        self.record(place, &rule, Some(spend), cx);
    }

    pub fn pause(&mut self, key: KeyId, until: u64, cx: &mut Context) {
        let (place, rule) = self.open(key, cx);
        self.marks.block(key, until);
        if self.arbitrates(key, cx.routes) {
            self.notices.push(Notice::Paused(key));
        }
        if !matches!(self.route(key, cx.routes), Route::Alone | Route::Arbiter) {
            self.accounts.pass_on_pause(key, cx);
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

    #[inline(always)]
    fn fill(&self, reading: &mut Reading, usage: &Usage, rule: &Rule, now: Now) {
        reading.limit = rule.limit;
        reading.remaining = if rule.limit == 0 { 0 } else { usage.left(rule, now) };
        reading.reset = Duration::from_nanos(usage.reset(rule, now));
    }

    /// What to tell a client that was refused for `wait`.
    pub fn retry_after(&self, wait: u64) -> Refusal {
        let least = if self.base.algorithm == Algorithm::Concurrent { SECOND } else { 1 };
        Refusal::RetryAfter(Duration::from_nanos(wait.max(least)))
    }
}
