//! One key's usage. Every algorithm says what is used, takes a charge or a refund, and says when
//! a cost will fit; the sync protocol needs nothing else.

mod bucket;
mod log;
mod slots;
mod window;

pub(crate) use slots::{LEASE, SLOT_POLL, Slots};

use self::{bucket::Bucket, log::Log, window::Window};
use crate::time::{CENTURY, div_ceil, nanos};
use crate::{Algorithm, LimitSpec, MAX_AMOUNT, Now, Period, PodId, wire};

/// The numbers that apply to one key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Rule {
    pub algorithm: Algorithm,
    pub limit: u64,
    /// A bucket's burst, or else the limit.
    pub capacity: u64,
    pub period: Period,
    /// The period in nanoseconds.
    pub per: u64,
    /// How long a request may be held.
    pub patience: u64,
}

impl Rule {
    pub fn new(spec: &LimitSpec, limit: u64, burst: Option<u64>) -> Self {
        let limit = limit.min(MAX_AMOUNT);
        let mut rule = Self {
            algorithm: spec.algorithm,
            limit,
            capacity: limit,
            period: spec.per,
            per: spec.per.nanos(),
            patience: spec.max_delay.map_or(0, nanos),
        };
        if rule.is_bucket() {
            rule.capacity = burst.unwrap_or(limit).min(MAX_AMOUNT);
        }
        if rule.algorithm == Algorithm::LeakyBucket {
            let drain = rule.time_for(rule.capacity);
            rule.patience = spec.max_delay.map_or(drain, nanos).min(drain);
        }
        if spec.max_queued == 0 {
            rule.patience = 0;
        }
        rule
    }

    /// Only buckets can book a start time; the others have a held request try again.
    pub fn is_bucket(&self) -> bool {
        matches!(self.algorithm, Algorithm::TokenBucket | Algorithm::LeakyBucket)
    }

    pub fn is_window(&self) -> bool {
        matches!(self.algorithm, Algorithm::FixedWindow | Algorithm::SlidingWindow)
    }

    pub fn never_fits(&self, need: u64) -> bool {
        let largest = match self.algorithm {
            Algorithm::LeakyBucket => self.capacity.max(self.limit),
            _ => self.capacity,
        };
        self.limit == 0 || need > largest
    }

    /// How long the limit's rate takes to supply `amount`.
    pub fn time_for(&self, amount: u64) -> u64 {
        div_ceil(u128::from(amount) * u128::from(self.per), self.limit).min(CENTURY)
    }

    /// No pod sends a larger amount for this key, so one that is received is a fault.
    pub fn plausible(&self) -> u64 {
        self.capacity.max(self.limit).saturating_mul(1000).clamp(1 << 20, MAX_AMOUNT)
    }

    pub fn same_window(&self, wall: u64, other: u64) -> bool {
        !self.is_window() || self.period.span(wall).index == self.period.span(other).index
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Usage {
    Bucket(Bucket),
    Window(Window),
    Log(Box<Log>),
    Slots(Slots),
}

impl Usage {
    pub fn new(algorithm: Algorithm) -> Self {
        match algorithm {
            Algorithm::TokenBucket | Algorithm::LeakyBucket => Self::Bucket(Bucket::default()),
            Algorithm::SlidingWindow | Algorithm::FixedWindow => Self::Window(Window::default()),
            Algorithm::SlidingLog => Self::Log(Box::default()),
            Algorithm::Concurrent => Self::Slots(Slots::default()),
        }
    }

    /// Rounded up. More than the capacity means debt.
    #[inline(always)]
    pub fn used(&self, rule: &Rule, now: Now) -> u64 {
        match self {
            Self::Bucket(bucket) => div_ceil(bucket.debt(rule, now), rule.per),
            Self::Window(window) => window.used(rule, now),
            Self::Log(log) => log.used(now),
            Self::Slots(slots) => slots.used(now),
        }
    }

    #[inline(always)]
    pub fn left(&self, rule: &Rule, now: Now) -> u64 {
        rule.capacity.saturating_sub(self.used(rule, now))
    }

    /// Until `need` fits, which it must be able to; 0 if it does now.
    #[inline(always)]
    pub fn wait(&self, rule: &Rule, need: u64, now: Now) -> u64 {
        match self {
            Self::Bucket(bucket) => bucket.wait(rule, need, now),
            Self::Window(window) => window.wait(rule, need, now),
            Self::Log(log) => log.wait(rule, need, now),
            Self::Slots(slots) if slots.used(now).saturating_add(need) <= rule.capacity => 0,
            Self::Slots(_) => SLOT_POLL,
        }
    }

    /// Until the bucket is full, the window ends or the log is empty.
    #[inline(always)]
    pub fn reset(&self, rule: &Rule, now: Now) -> u64 {
        match self {
            Self::Bucket(bucket) => div_ceil(bucket.debt(rule, now), rule.limit).min(CENTURY),
            Self::Window(_) => rule.period.span(now.wall).end.saturating_sub(now.wall),
            Self::Log(log) => log.reset(now),
            Self::Slots(_) => 0,
        }
    }

    /// Takes `amount` as of `at`, whether or not it fits.
    #[inline(always)]
    pub fn charge(&mut self, rule: &Rule, amount: u64, at: Now, now: Now) {
        match self {
            Self::Bucket(bucket) => bucket.charge(rule, amount, now.at(at.mono.min(now.mono))),
            Self::Window(window) => window.change(rule, at, now, |n| n.saturating_add(amount)),
            Self::Log(log) => log.charge(rule, amount, at.mono.min(now.mono), now),
            Self::Slots(slots) => slots.mine = slots.mine.saturating_add(amount),
        }
    }

    /// Gives back part of a charge made at `at`, if that charge still counts.
    pub fn refund(&mut self, rule: &Rule, amount: u64, at: Now, now: Now) {
        match self {
            Self::Bucket(bucket) => bucket.refund(rule, amount, at, now),
            Self::Window(window) => window.change(rule, at, now, |n| n.saturating_sub(amount)),
            Self::Log(log) => log.refund(rule, amount, at.mono, now),
            Self::Slots(slots) => slots.mine = slots.mine.saturating_sub(amount),
        }
    }

    /// Keeps the usage as it is through a change of numbers.
    pub fn rebase(&mut self, old: &Rule, new: &Rule, now: Now) {
        if let Self::Bucket(bucket) = self {
            bucket.set_debt(new, bucket.debt(old, now), now);
        }
    }

    /// Becomes the arbiter's usage. Only this pod knows which slots it holds.
    pub fn replace(&mut self, mut other: Self) {
        if let (Self::Slots(mine), Self::Slots(other)) = (&*self, &mut other) {
            other.mine = mine.mine;
        }
        *self = other;
    }

    /// Becomes whichever of the two has less left. Doing it twice changes nothing.
    pub fn merge(&mut self, other: Self, rule: &Rule, now: Now) {
        match (self, other) {
            (Self::Bucket(mine), Self::Bucket(other)) => mine.merge(other, rule, now),
            (Self::Window(mine), Self::Window(other)) => mine.merge(other, rule, now),
            (Self::Slots(mine), Self::Slots(other)) => mine.merge(&other),
            (Self::Log(mine), Self::Log(other)) if other.used(now) > mine.used(now) => {
                *mine = other
            }
            _ => {}
        }
    }

    pub fn to_wire(&self, rule: &Rule, me: PodId, now: Now) -> wire::Level {
        match self {
            Self::Bucket(bucket) => bucket.to_wire(rule, now),
            Self::Window(window) => window.to_wire(rule, now),
            Self::Log(log) => log.to_wire(rule, now),
            Self::Slots(slots) => slots.to_wire(me, now),
        }
    }

    pub fn is_absurd(level: &wire::Level, rule: &Rule) -> bool {
        let amounts = level.entries.iter().map(|entry| entry.amount);
        amounts.chain([level.used, level.previous]).any(|amount| amount > rule.plausible())
    }

    /// `None` if no honest peer could have written `level`, which it did at `at`.
    pub fn from_wire(level: &wire::Level, rule: &Rule, me: PodId, at: Now) -> Option<Self> {
        if Self::is_absurd(level, rule) {
            return None;
        }
        Some(match Self::new(rule.algorithm) {
            Self::Bucket(_) => Self::Bucket(Bucket::from_wire(level, rule, at)?),
            Self::Window(_) => Self::Window(Window::from_wire(level)),
            Self::Log(_) => Self::Log(Box::new(Log::from_wire(level, rule, at)?)),
            Self::Slots(_) => Self::Slots(Slots::from_wire(level, me, at)?),
        })
    }
}
