//! Changing a charge after the fact.

use std::time::Duration;

use super::Limiter;
use crate::decision::Standing;
use crate::limit::Spend;
use crate::time::{DAY, nanos};
use crate::{Charge, KeyId, LimitId, MAX_AMOUNT, Now, Reading, Receipt};

impl Receipt {
    /// More is charged now. Less goes back to where the charge was made.
    fn difference(&self, actual: u64, now: Now) -> Spend {
        match actual.checked_sub(self.cost) {
            Some(more) => Spend::charge(more, now),
            None => Spend::refund(self.cost - actual, now.at(self.at)),
        }
    }
}

impl Limiter {
    /// Makes the request's total cost `actual`, which may put the key in debt. May be repeated.
    /// 0 is a full refund, and releases a concurrency slot.
    pub fn settle(&mut self, receipt: &mut Receipt, actual: u64, now: Now) {
        let (now, actual) = (self.clock(now), actual.min(MAX_AMOUNT));
        if receipt.standing == Standing::Void || actual == receipt.cost {
            return;
        }
        if let Standing::OnTrial(ticket) = receipt.standing {
            if let Some(trial) = self.waiting.requests.get_mut(&ticket) {
                trial.settled = Some(actual);
            } else if self.waiting.trial_failed(ticket) {
                receipt.standing = Standing::WouldRefuse;
            } else {
                receipt.standing = Standing::Charged;
            }
        }
        if let Some((limit, mut cx)) = self.limit_mut(receipt.limit, now)
            && limit.spec.dry_run
        {
            limit.offer(receipt.key, receipt.difference(actual, now), &mut cx);
        }
        self.charge_difference(receipt, actual, now);
        receipt.cost = actual;
        self.run_events(now);
    }

    pub(super) fn charge_difference(&mut self, receipt: &Receipt, actual: u64, now: Now) {
        if receipt.standing == Standing::Charged
            && actual != receipt.cost
            && let Some((limit, mut cx)) = self.limit_mut(receipt.limit, now)
        {
            limit.adjust(receipt.key, receipt.difference(actual, now), &mut cx);
            if actual < receipt.cost {
                self.wake_sleeper((receipt.limit, receipt.key));
            }
        }
    }

    /// Gives back `cost` with no receipt, up to a full bucket.
    pub fn refund(&mut self, charge: Charge, now: Now) -> Reading {
        self.adjust(charge, Spend::refund, now)
    }

    /// Takes `cost` whether or not it fits.
    pub fn impose(&mut self, charge: Charge, now: Now) -> Reading {
        self.adjust(charge, Spend::charge, now)
    }

    fn adjust(&mut self, charge: Charge, spend: fn(u64, Now) -> Spend, now: Now) -> Reading {
        let now = self.clock(now);
        let mut reading = Reading::default();
        if let Some((limit, mut cx)) = self.limit_mut(charge.limit, now) {
            limit.adjust(charge.key, spend(charge.cost, now), &mut cx);
            limit.read(charge.key, &mut reading, now);
        }
        self.run_events(now);
        reading
    }

    /// Lets nothing pass on a key for `time`, up to a day, on every pod.
    pub fn pause(&mut self, limit: LimitId, key: KeyId, time: Duration, now: Now) {
        let now = self.clock(now);
        if let Some((limit, mut cx)) = self.limit_mut(limit, now) {
            limit.pause(key, now.mono + nanos(time).min(DAY), &mut cx);
        }
    }
}
