//! Token and leaky buckets, in exact integers.
//!
//! Debt is counted in units times the period's nanoseconds, so that each nanosecond repays exactly
//! `limit` of it.

use super::Rule;
use crate::time::{CENTURY, Clock, Nanos, ROUND, div_ceil};
use crate::{Algorithm, wire};

/// A charge reaches the owner dated up to a round late, and must not lose its refund for that.
const REFUND_SLACK: Nanos = Nanos(ROUND.0 * 6 / 5);

/// Packed so that the enum around it has room for its tag in 24 bytes.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C, packed(4))]
pub(crate) struct Bucket {
    /// It is full once the limit has repaid this much in all: GCRA's theoretical arrival time.
    full_at: u128,
    /// When it was last full, as [`Time::millis`](crate::time::Time::millis).
    busy_since: u32,
}

fn weight(rule: &Rule, amount: u64) -> u128 {
    u128::from(amount) * u128::from(rule.per.0)
}

impl Bucket {
    #[inline(always)]
    pub fn debt(&self, rule: &Rule, now: Clock) -> u128 {
        { self.full_at }.saturating_sub(rule.repaid(now.mono))
    }

    pub fn set_debt(&mut self, rule: &Rule, debt: u128, now: Clock) {
        self.full_at = rule.repaid(now.mono).saturating_add(debt);
    }

    #[inline(always)]
    pub fn wait(&self, rule: &Rule, need: u64, now: Clock) -> Nanos {
        let tolerated = match rule.algorithm {
            Algorithm::LeakyBucket => 0,
            _ => weight(rule, rule.capacity.saturating_sub(need)),
        };
        match self.debt(rule, now).saturating_sub(tolerated) {
            0 => Nanos::ZERO,
            excess => Nanos(div_ceil(excess, rule.limit)).min(CENTURY),
        }
    }

    #[inline(always)]
    pub fn charge(&mut self, rule: &Rule, amount: u64, at: Clock) {
        let debt = self.debt(rule, at);
        if debt == 0 {
            self.busy_since = at.mono.millis();
        }
        self.set_debt(rule, debt.saturating_add(weight(rule, amount)), at);
    }

    /// If the bucket has been full since the charge, the refill has already given it back.
    pub fn refund(&mut self, rule: &Rule, amount: u64, at: Clock, now: Clock) {
        if now.mono - at.mono <= Nanos::millis(self.busy_ms(now).into()) + REFUND_SLACK {
            self.set_debt(rule, self.debt(rule, now).saturating_sub(weight(rule, amount)), now);
        }
    }

    fn busy_ms(&self, now: Clock) -> u32 {
        now.mono.millis().wrapping_sub(self.busy_since)
    }

    pub fn merge(&mut self, other: Self, rule: &Rule, now: Clock) {
        if other.debt(rule, now) > self.debt(rule, now) {
            *self = other;
        }
    }

    pub fn to_wire(self, rule: &Rule, now: Clock) -> wire::Level {
        let debt = self.debt(rule, now).min(weight(rule, rule.plausible()));
        let per = u128::from(rule.per.0);
        wire::Level {
            used: (debt / per) as u64,
            fraction: (debt % per) as u64,
            busy_ms: if debt == 0 { 0 } else { self.busy_ms(now) },
            ..Default::default()
        }
    }

    pub fn from_wire(level: &wire::Level, rule: &Rule, at: Clock) -> Option<Self> {
        let mut bucket =
            Self { full_at: 0, busy_since: at.mono.millis().wrapping_sub(level.busy_ms) };
        bucket.set_debt(rule, weight(rule, level.used) + u128::from(level.fraction), at);
        (level.fraction < rule.per.0).then_some(bucket)
    }
}
