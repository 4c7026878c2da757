//! The numbers of one limit: its own, and those of keys with an override, an amount, an
//! adjustment or a ramp.

use crate::hash::{Map, Seed, shard_of};
use crate::routes::{Fraction, Route, Routes};
use crate::time::{Clock, HOUR, Nanos, ROUND, SECOND, Time, scale};
use crate::usage::{LEASE, Rule};
use crate::{Adjustment, Effect, KeyId, LimitSpec, Override, Scope, WhenIsolated, wire};

/// A long limit's debts are reported within the first, and its copies are good for the second. So
/// a reading misses at most a round of other pods' spending.
const LONG_REPORT_DELAY: Nanos = Nanos(ROUND.0 * 2 / 5);
const LONG_FRESHNESS: Nanos = Nanos(ROUND.0 - LONG_REPORT_DELAY.0);

pub(super) struct Rules {
    pub spec: LimitSpec,
    pub base: Rule,
    exceptions: Map<KeyId, Exception>,
}

/// What the config says of one key.
#[derive(Default)]
struct Exception {
    numbers: Option<Override>,
    adjustments: Vec<Adjustment>,
}

/// What a key's adjustments come to at one moment.
#[derive(Clone, Copy, Default)]
pub(super) struct Adjusted {
    pub reset_stamp: u64,
    granted: u64,
    pub blocked_for: Nanos,
}

/// A ceiling below the limit that rises, step by step, with what a key really uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Growth {
    /// The rate at which the key is counted.
    pub ceiling: u64,
    /// When this step began, and what has been spent in it.
    pub started: Time,
    pub spent: u64,
}

impl Growth {
    pub fn to_wire(self, now: Time) -> wire::Growth {
        wire::Growth { ceiling: self.ceiling, age: (now - self.started).0, spent: self.spent }
    }

    pub fn from_wire(growth: wire::Growth, sent: Time) -> Self {
        Self { ceiling: growth.ceiling, started: sent - Nanos(growth.age), spent: growth.spent }
    }
}

impl Rules {
    pub fn new(spec: &LimitSpec, seed: &Seed, now: Clock) -> Self {
        let mut base = Rule::new(spec, spec.limit, spec.burst);
        base.remember_window(now.wall);
        let mut exceptions = Map::<_, Exception>::with_hasher(seed.clone());
        for one in &spec.overrides {
            exceptions.entry(one.key).or_default().numbers = Some(*one);
        }
        for one in &spec.adjustments {
            exceptions.entry(one.key).or_default().adjustments.push(*one);
        }
        Self { spec: spec.clone(), base, exceptions }
    }

    /// The rules that follow these. Only the buckets of [`Self::named_keys`] need rebasing to them.
    pub fn edited(&self, spec: &LimitSpec, now: Clock) -> Self {
        let mut rules = Self::new(spec, self.exceptions.hasher(), now);
        rules.base.continue_from(&self.base, now.mono);
        rules
    }

    /// The keys that have an override or an adjustment.
    pub fn named_keys(&self) -> impl Iterator<Item = KeyId> {
        self.exceptions.keys().copied()
    }

    #[inline(always)]
    pub fn is_overridden(&self, key: KeyId) -> bool {
        self.exceptions.contains_key(&key)
    }

    #[inline(always)]
    pub fn adjusted(&self, key: KeyId, now: Clock) -> Adjusted {
        let mut sum = Adjusted::default();
        if self.spec.adjustments.is_empty() {
            return sum;
        }
        let all = self.exceptions.get(&key).map_or(&[][..], |found| &found.adjustments);
        for one in all.iter().filter(|one| (one.from..one.until).contains(&now.wall)) {
            match one.effect {
                Effect::Reset { stamp } => sum.reset_stamp = sum.reset_stamp.max(stamp),
                Effect::Grant(amount) => sum.granted = sum.granted.saturating_add(amount),
                Effect::Block => sum.blocked_for = sum.blocked_for.max(Nanos(one.until - now.wall)),
            }
        }
        sum
    }

    /// The key's rule before any ramp. `amount` is what its last charge brought.
    #[inline(always)]
    pub fn stated(&self, key: KeyId, amount: Option<u64>, now: Clock) -> Rule {
        match self.exceptions.get(&key) {
            None if amount.is_none() => self.base,
            found => self.own_rule(key, found.and_then(|found| found.numbers), amount, now),
        }
    }

    fn own_rule(
        &self,
        key: KeyId,
        numbers: Option<Override>,
        amount: Option<u64>,
        now: Clock,
    ) -> Rule {
        let rule = match (numbers, amount) {
            (Some(one), _) => self.base.with_numbers(&self.spec, one.limit, one.burst),
            (None, Some(amount)) => self.base.scaled_to(&self.spec, amount),
            (None, None) => self.base,
        };
        match self.adjusted(key, now).granted {
            granted @ 1.. if rule.is_quota() => {
                rule.scaled_to(&self.spec, rule.limit.saturating_add(granted))
            }
            _ => rule,
        }
    }

    #[inline(always)]
    pub fn of(&self, key: KeyId, amount: Option<u64>, growth: Option<&Growth>, now: Clock) -> Rule {
        let stated = self.stated(key, amount, now);
        growth.map_or(stated, |growth| stated.scaled_to(&self.spec, growth.ceiling))
    }

    /// Where the key is on its ramp now. Only the pod that decides for it `takes_steps`.
    pub fn grown(
        &self,
        stated: &Rule,
        last: Option<Growth>,
        takes_steps: bool,
        now: Time,
    ) -> Option<Growth> {
        let ramp = self.spec.ramp?;
        let step = Nanos::from(ramp.per).max(Nanos(1));
        let next = match last.map(|last| (last, (now - last.started).0 / step.0)) {
            Some((last, steps)) if steps == 0 || !takes_steps => last,
            Some((last, 1)) => {
                let used = scale(last.spent, stated.per.0, step.0).min(last.ceiling);
                let raise = scale(used, ramp.percent.into(), 100).max(1);
                Growth {
                    ceiling: used.saturating_add(raise),
                    started: last.started + step,
                    spent: 0,
                }
            }
            _ => Growth { ceiling: 0, started: now, spent: 0 },
        };
        Some(Growth { ceiling: next.ceiling.max(ramp.above).max(1).min(stated.limit), ..next })
    }

    /// Whether a key's place on the ramp still matters.
    pub fn is_growing(&self, growth: &Growth, now: Time) -> bool {
        self.spec.ramp.is_some_and(|ramp| now - growth.started < Nanos::from(ramp.per) * 2)
    }

    #[inline]
    pub fn is_shared(&self) -> bool {
        self.spec.scope == Scope::Cluster
    }

    #[inline]
    pub fn shard(&self, key: KeyId) -> usize {
        shard_of(self.spec.id, key)
    }

    #[inline]
    pub fn route(&self, shard: usize, routes: &Routes) -> Route {
        if self.is_shared() { routes.shards[shard] } else { Route::Owner }
    }

    /// The part of the limit that this pod's side of a partition may use. A majority takes all of
    /// a rate, but a budget, once spent, does not come back.
    #[inline]
    pub fn fraction(&self, routes: &Routes) -> Fraction {
        let is_split = routes.up < routes.members
            && self.spec.when_isolated == WhenIsolated::Share
            && self.is_shared()
            && (self.base.is_budget() || routes.isolated());
        if is_split { routes.side() } else { Fraction::WHOLE }
    }

    pub fn report_delay(&self) -> Nanos {
        if self.spec.is_long { LONG_REPORT_DELAY } else { ROUND }
    }

    /// How long a pod bears in mind what it was told is left.
    #[inline]
    pub fn memory(&self, rule: &Rule) -> Nanos {
        match rule.is_leased() {
            true => LEASE,
            false if self.spec.is_long => LONG_FRESHNESS,
            false => rule.refill_time().clamp(SECOND, HOUR),
        }
    }
}
