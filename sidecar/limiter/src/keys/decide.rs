//! One charge of a request made on this pod: refuse alone, admit alone, or ask.

use super::judge::Ask;
use super::key::Key;
use super::records::Flag;
use crate::decision::Ruling;
use crate::routes::{Fraction, Route};
use crate::time::{Nanos, ROUND, SECOND};
use crate::usage::Spend;
use crate::{Refusal, WhenIsolated};

/// How soon a request tries again when its shard has nobody to decide it.
pub(super) const RETRY_PAUSE: Nanos = Nanos::millis(5);

/// What this pod can say of one charge by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LocalResult {
    Ruled(Ruling),
    Denied(Refusal),
    /// Another pod must rule.
    Ask,
}

/// How long a request has waited, and whether it may wait longer.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Attempt {
    /// How much of the limit's delay it has used up.
    pub waited: Nanos,
    /// It must not wait for another pod, as under an approximate limit.
    pub is_approximate: bool,
    /// It has waited too long for another pod, so `when_isolated` applies.
    pub is_overdue: bool,
    /// It has a place in a scheduler's queue.
    pub has_place: bool,
    /// Requests of its tenant and priority are waiting on this pod.
    pub is_behind: bool,
}

/// How a charge will be decided.
#[derive(Clone, Copy)]
pub(super) enum Method {
    Judge(Ask),
    /// On this pod's copy, in place of asking. The owner is told at once.
    Estimate(Ask),
    Admit,
    /// Admitted and not charged.
    Waive,
    Decided(LocalResult),
}

impl Key<'_> {
    /// What [`Self::take`] would do, charging nothing.
    pub fn peek(&self, cost: u64, attempt: Attempt) -> LocalResult {
        match self.method(cost, attempt) {
            Method::Judge(ask) if self.is_scheduled() && !self.has_room_for_all(ask) => {
                LocalResult::Ask
            }
            Method::Judge(ask) | Method::Estimate(ask) => LocalResult::Ruled(self.consider(ask)),
            Method::Admit | Method::Waive => LocalResult::Ruled(Ruling::PASS),
            Method::Decided(result) => result,
        }
    }

    /// Charges if this pod can tell that the cost fits.
    #[inline(always)]
    pub fn take(&mut self, cost: u64, attempt: Attempt) -> LocalResult {
        self.hints.note_cost(cost);
        let method = self.method(cost, attempt);
        let ruling = match method {
            Method::Judge(ask) | Method::Estimate(ask) => self.judge(ask),
            Method::Admit => {
                self.charge_usage(cost);
                Ruling::PASS
            }
            Method::Waive => return LocalResult::Ruled(Ruling::PASS),
            Method::Decided(result) => return result,
        };
        if matches!(ruling, Ruling::Pass(_)) && cost > 0 {
            self.propagate(Some(Spend::charge(cost, self.now.mono)));
        }
        if let Method::Estimate(_) = method {
            self.record_mut().set(Flag::Due, true);
            self.report(true);
        }
        LocalResult::Ruled(ruling)
    }

    #[inline(always)]
    pub(super) fn method(&self, cost: u64, attempt: Attempt) -> Method {
        let (rule, routes, need) = (&self.rule, self.routes, cost.max(1));
        let blocked_for = self.rules.adjusted(self.id, self.now).blocked_for;
        if !blocked_for.is_zero() {
            return Method::Decided(LocalResult::Denied(Refusal::Blocked(blocked_for.into())));
        }
        if rule.never_fits(need) {
            return Method::Decided(LocalResult::Denied(Refusal::NeverFits));
        }
        let max_wait = rule.max_wait - attempt.waited;
        let ask = Ask { cost, max_wait, pod: routes.me, fraction: Fraction::WHOLE };
        if self.is_alone() {
            return Method::Judge(ask);
        }
        let shared = Ask { fraction: self.rules.fraction(routes), ..ask };
        let own = Ask { fraction: routes.own_share(), ..ask };
        let usual = match self.route {
            Route::Owner | Route::StandIn => Method::Judge(shared),
            Route::ToOwner(_) | Route::ToStandIn(_) => self.method_on_copy(ask, shared.fraction),
            Route::Waiting => Method::Decided(LocalResult::Ruled(Ruling::Retry(RETRY_PAUSE))),
            Route::Cut => Method::Judge(own),
        };
        let waits = matches!(
            usual,
            Method::Decided(LocalResult::Ask | LocalResult::Ruled(Ruling::Retry(_)))
        );
        if self.route == Route::Cut || routes.isolated() || (waits && attempt.is_overdue) {
            match self.rules.spec.when_isolated {
                WhenIsolated::Deny => {
                    return Method::Decided(LocalResult::Denied(Refusal::Isolated));
                }
                WhenIsolated::Allow => {
                    // A rate must not run up a debt that locks users out afterwards.
                    let is_counted = rule.is_quota()
                        || rule.is_leased()
                        || self.record().usage.wait(rule, need, self.now).is_zero();
                    return if is_counted { Method::Admit } else { Method::Waive };
                }
                WhenIsolated::Share if waits && attempt.is_overdue => return Method::Judge(own),
                WhenIsolated::Share => {}
            }
        }
        if waits && (attempt.is_approximate || self.rules.spec.approximate) {
            return Method::Estimate(if shared.fraction.is_whole() { ask } else { own });
        }
        usual
    }

    #[inline]
    fn method_on_copy(&self, ask: Ask, fraction: Fraction) -> Method {
        let ruling = self.consider(ask);
        if ruling == Ruling::PASS {
            let need = ask.cost.max(1);
            let fits = fraction.is_whole()
                && self.unacknowledged().saturating_add(need) <= self.allowance(need)
                && (!self.is_scheduled() || self.may_skip_scheduler(need));
            return if fits { Method::Admit } else { Method::Decided(LocalResult::Ask) };
        }
        if self.is_scheduled() {
            return Method::Decided(LocalResult::Ask);
        }
        // A copy with no room stays right when other pods spend, but not when they refund or
        // release slots. And only the owner starts a block.
        let are_refunds_likely = self.hints.has_refunds || !self.rule.max_wait.is_zero();
        let told =
            self.record().told(if are_refunds_likely { ROUND } else { SECOND }, self.now.mono);
        let is_trusted = told.is_some()
            && !self.hints.clocks_differ
            && !self.rule.is_leased()
            && self.rules.spec.block_for.is_zero();
        let is_blocked =
            !self.blocked_for().is_zero() && (told.is_some() || !self.rules.spec.refunds_end_block);
        let is_certain = is_trusted || is_blocked || !self.held_for(ask.cost).is_zero();
        Method::Decided(match ruling {
            Ruling::Refuse(_) | Ruling::Later(_) if is_certain => LocalResult::Ruled(ruling),
            _ => LocalResult::Ask,
        })
    }
}
