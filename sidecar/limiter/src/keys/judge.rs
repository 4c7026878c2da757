//! Ruling on a request by this pod's own count of its key.

use super::key::Key;
use super::records::PartitionCount;
use crate::PodId;
use crate::decision::Ruling;
use crate::routes::Fraction;
use crate::time::{Nanos, Time, scale};
use crate::usage::{Spend, Usage};

#[derive(Clone, Copy, Debug)]
pub(super) struct Ask {
    pub cost: u64,
    pub max_wait: Nanos,
    /// The asker's pod.
    pub pod: PodId,
    /// The part of the limit that may be used.
    pub fraction: Fraction,
}

impl Key<'_> {
    /// What [`Self::judge`] would rule, changing nothing.
    #[inline(always)]
    pub(super) fn consider(&self, ask: Ask) -> Ruling {
        let (usage, rule, now) = (&self.record().usage, &self.rule, self.now);
        let mut wait = usage.wait(rule, ask.cost.max(1), now);
        if !ask.fraction.is_whole() {
            wait = wait.max(self.partition_wait(ask));
        }
        let mut tested = wait;
        if let Some(extras) = self.extras() {
            let (blocked, held) = (self.blocked_for(), self.held_for(ask.cost));
            if !blocked.is_zero() {
                let wait = wait.max(blocked);
                let may_wait = wait <= ask.max_wait && self.rules.spec.block_for.is_zero();
                return if may_wait { Ruling::Later(blocked) } else { Ruling::Refuse(wait) };
            }
            if !held.is_zero() {
                return Ruling::Refuse(held.max(wait - ask.max_wait));
            }
            if wait <= ask.max_wait
                && extras.reserved_until > now.mono
                && self.uses_reserve(ask.cost)
            {
                return Ruling::Retry(extras.reserved_until - now.mono);
            }
            // Every call must pass the test of the largest recent one, or small calls would starve
            // large ones.
            let bookings = extras.bookings.as_ref().filter(|all| all.largest_until > now.mono);
            tested = bookings.map_or(wait, |all| usage.wait(rule, all.largest, now).max(wait));
        }
        match (tested <= ask.max_wait, rule.is_bucket()) {
            _ if wait.is_zero() => Ruling::PASS,
            (true, true) => Ruling::Pass(wait),
            (true, false) => Ruling::Later(wait),
            (false, true) => Ruling::Refuse((tested - ask.max_wait).min(wait)),
            (false, false) => Ruling::Refuse(wait),
        }
    }

    /// Rules, and charges what passes. The caller records the charge.
    #[inline(always)]
    pub(super) fn judge(&mut self, ask: Ask) -> Ruling {
        let ruling = match self.consider(ask) {
            Ruling::Pass(wait) if ask.cost > 0 => {
                self.charge(ask);
                Ruling::Pass(wait)
            }
            Ruling::Refuse(wait) => Ruling::Refuse(wait.max(self.close(ask, wait))),
            ruling => ruling,
        };
        if ruling != Ruling::PASS && !self.rule.max_wait.is_zero() && self.rule.is_bucket() {
            self.note_booking(ask, ruling);
        }
        ruling
    }

    #[inline(always)]
    pub(super) fn charge(&mut self, ask: Ask) {
        self.count_ramp_and_partition(Spend::charge(ask.cost, self.now.mono), ask.fraction);
        self.charge_usage(ask.cost);
    }

    #[inline(always)]
    pub(super) fn charge_usage(&mut self, cost: u64) {
        let (now, (usage, rule)) = (self.now, self.usage_mut());
        usage.charge(rule, cost, now, now);
    }

    /// Starts the block or the hold that follows a refusal, and gives its length.
    fn close(&mut self, ask: Ask, wait: Nanos) -> Nanos {
        let (block, hold) = (self.rules.spec.block_for.into(), self.rule.harmless_hold(ask.cost));
        if !self.blocked_for().is_zero() {
            return Nanos::ZERO;
        }
        if block > Nanos::ZERO {
            self.block(self.now.mono + block);
            self.spread_block(false);
            return block;
        }
        let is_held = hold > wait
            && ask.max_wait == self.rule.max_wait
            && !self.is_alone()
            && !self.rules.spec.approximate
            && self.held_for(ask.cost).is_zero();
        if !is_held {
            return Nanos::ZERO;
        }
        self.hold(ask.cost, self.now.mono + hold);
        hold
    }

    pub(super) fn hold(&mut self, cost: u64, until: Time) {
        let extras = self.extras_mut();
        (extras.held_cost, extras.held_until) = (cost.max(1), until);
    }

    #[inline]
    pub(super) fn held_for(&self, cost: u64) -> Nanos {
        let extras = self.extras().filter(|extras| cost.max(1) >= extras.held_cost);
        extras.map_or(Nanos::ZERO, |extras| extras.held_until - self.now.mono)
    }

    fn note_booking(&mut self, ask: Ask, ruling: Ruling) {
        let (rule, now) = (self.rule, self.now.mono);
        let bookings = self.extras_mut().bookings.get_or_insert_default();
        // A call too large to be supplied within the delay gains nothing from the others waiting.
        let is_bookable = rule.time_for(ask.cost) <= rule.max_wait;
        if is_bookable && (ask.cost >= bookings.largest || bookings.largest_until <= now) {
            (bookings.largest, bookings.largest_until) = (ask.cost, now + rule.max_wait * 2);
        }
        if let Ruling::Pass(delay) = ruling {
            match bookings.pods.iter_mut().find(|(pod, _)| *pod == ask.pod) {
                Some((_, last)) => *last = (now + delay).max(*last),
                None => bookings.pods.push((ask.pod, now + delay)),
            }
        }
    }

    fn partition_wait(&self, ask: Ask) -> Nanos {
        let (Fraction { part, whole }, need) = (ask.fraction, ask.cost.max(1));
        let usage = &self.record().usage;
        if let Usage::Slots(leases) = usage {
            return leases.wait(scale(self.rule.capacity, part, whole).max(1), ask.cost, self.now);
        }
        let usage = self.shard.partitioned.get(self.id).map_or(usage, |count| &count.usage);
        usage.wait(&self.rule, scale(need, whole, part).min(self.rule.capacity), self.now)
    }

    /// Counts a spend toward the key's ramp and its share. Call it before the usage has it.
    #[inline(always)]
    pub(super) fn count_ramp_and_partition(&mut self, spend: Spend, fraction: Fraction) {
        if self.rules.spec.ramp.is_some()
            && let Some(growth) = &mut self.extras_mut().growth
        {
            growth.spent = growth.spent.saturating_add_signed(spend.amount);
        }
        if !fraction.is_whole() && !self.rule.is_leased() {
            self.charge_partition(spend, fraction);
        }
    }

    fn charge_partition(&mut self, spend: Spend, fraction: Fraction) {
        let at = self.shard.partitioned.find(self.id).unwrap_or_else(|| {
            let count =
                PartitionCount { key: self.id, usage: self.record().usage.clone(), remainder: 0 };
            self.shard.heap_bytes += count.usage.heap_bytes();
            self.out.grown += size_of::<PartitionCount>();
            self.shard.partitioned.insert(count)
        });
        let count = &mut self.shard.partitioned[at];
        let product =
            u128::from(spend.size()) * u128::from(fraction.whole) + u128::from(count.remainder);
        let part = u128::from(fraction.part);
        count.remainder = (product % part) as u64;
        let amount = (product / part).min(i64::MAX as u128) as i64 * spend.amount.signum();
        Spend { amount, ..spend }.apply(&mut count.usage, &self.rule, self.now, self.now);
    }
}
