//! The numbers that apply to one key, and all that the protocol needs to know of its algorithm.

use crate::time::{CENTURY, DAY, Nanos, ROUND, Time, div_ceil, scale};
use crate::{Algorithm, LimitSpec, MAX_AMOUNT, Period, Span, Zone};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Rule {
    pub algorithm: Algorithm,
    pub limit: u64,
    /// A bucket's burst, or else the limit.
    pub capacity: u64,
    period: Period,
    zone: Option<Zone>,
    pub per: Nanos,
    /// How long a request may be held.
    pub max_wait: Nanos,
    /// Keeps [`Self::repaid`] continuous through an edit, so that no bucket need be rewritten.
    repaid_offset: i128,
    /// A recent window, since finding one in the calendar is slow.
    window: Span,
    /// The largest number that the key's count is likely to have been made under.
    magnitude: u64,
}

impl Rule {
    pub fn new(spec: &LimitSpec, limit: u64, burst: Option<u64>) -> Self {
        let limit = limit.min(MAX_AMOUNT);
        let mut rule = Self {
            algorithm: spec.algorithm,
            limit,
            capacity: limit,
            period: spec.per,
            zone: spec.zone,
            per: spec.per.nanos(),
            max_wait: spec.max_delay.map_or(Nanos::ZERO, Nanos::from),
            repaid_offset: 0,
            window: Span::default(),
            magnitude: limit.max(spec.limit),
        };
        if rule.is_bucket() {
            rule.capacity = burst.unwrap_or(limit).min(MAX_AMOUNT);
        }
        if rule.algorithm == Algorithm::LeakyBucket {
            let drain = rule.time_for(rule.capacity);
            rule.max_wait = spec.max_delay.map_or(drain, Nanos::from).min(drain);
        }
        if spec.max_queued == 0 {
            rule.max_wait = Nanos::ZERO;
        }
        rule
    }

    /// The rule of a key that has numbers of its own.
    pub fn with_numbers(&self, spec: &LimitSpec, limit: u64, burst: Option<u64>) -> Self {
        Self { window: self.window, ..Self::new(spec, limit, burst) }
    }

    /// The same for a key whose burst is to keep its proportion to the limit.
    pub fn scaled_to(&self, spec: &LimitSpec, limit: u64) -> Self {
        let has_burst = self.capacity != self.limit && self.limit > 0;
        let burst = || scale(self.capacity, limit, self.limit).max(self.capacity.min(1));
        self.with_numbers(spec, limit, has_burst.then(burst))
    }

    /// All the debt that a bucket could have repaid by `now`.
    #[inline]
    pub(super) fn repaid(&self, now: Time) -> u128 {
        (self.repaid_offset + i128::from(now.0) * i128::from(self.limit)).max(0) as u128
    }

    /// Makes a bucket that was counted under `old` mean the same under this rule.
    pub fn continue_from(&mut self, old: &Self, now: Time) {
        self.repaid_offset = old.repaid(now) as i128 - i128::from(now.0) * i128::from(self.limit);
    }

    /// The window that `wall` falls in.
    #[inline]
    pub fn span(&self, wall: u64) -> Span {
        let is_known = (self.window.start..self.window.end).contains(&wall);
        if is_known { self.window } else { self.period.span(self.zone, wall) }
    }

    pub fn remember_window(&mut self, wall: u64) {
        self.window = self.span(wall);
    }

    pub fn same_window(&self, wall: u64, other: u64) -> bool {
        !self.is_window() || self.span(wall).index == self.span(other).index
    }

    pub fn never_fits(&self, need: u64) -> bool {
        let largest = match self.algorithm {
            Algorithm::LeakyBucket => self.capacity.max(self.limit),
            _ => self.capacity,
        };
        self.limit == 0 || need > largest
    }

    /// How long the limit's rate takes to supply `amount`.
    pub fn time_for(&self, amount: u64) -> Nanos {
        Nanos(div_ceil(u128::from(amount) * u128::from(self.per.0), self.limit)).min(CENTURY)
    }

    pub fn refill_time(&self) -> Nanos {
        if self.capacity == self.limit { self.per } else { self.time_for(self.capacity) }
    }

    /// No pod sends a larger amount for this key, so one that is received is a fault.
    pub fn plausible(&self) -> u64 {
        self.capacity.max(self.magnitude).saturating_mul(1000).clamp(1 << 20, MAX_AMOUNT)
    }

    /// Only buckets can book a start time; the others have a held request try again.
    pub fn is_bucket(&self) -> bool {
        matches!(self.algorithm, Algorithm::TokenBucket | Algorithm::LeakyBucket)
    }

    pub fn is_window(&self) -> bool {
        matches!(self.algorithm, Algorithm::FixedWindow | Algorithm::SlidingWindow)
    }

    /// Units are held and released, not spent.
    pub fn is_leased(&self) -> bool {
        self.algorithm == Algorithm::Concurrent
    }

    /// What is spent stays spent until the window ends, so an excess is never made up for.
    pub fn is_quota(&self) -> bool {
        self.algorithm == Algorithm::FixedWindow
    }

    /// A quota that lasts too long for a partition's majority to be given all of it.
    pub fn is_budget(&self) -> bool {
        self.is_quota() && self.per >= DAY
    }

    /// It spaces requests evenly, which no pod can do alone.
    pub fn is_paced(&self) -> bool {
        self.algorithm == Algorithm::LeakyBucket
    }

    /// Steady traffic keeps what is left low, and an excess is made up for.
    pub fn is_sliding(&self) -> bool {
        matches!(self.algorithm, Algorithm::SlidingWindow | Algorithm::SlidingLog)
    }

    /// Whether, when what is left has halved from `left`, the owner should wait for other pods'
    /// reports before it gives the rest away. A stand-in waits only at the first halving, as its
    /// requests may have waited for the owner already.
    pub fn awaits_reports(&self, left: u64, is_stand_in: bool) -> bool {
        match self.algorithm {
            // A fixed window never repays an excess, and loses nothing by the wait.
            Algorithm::FixedWindow if !is_stand_in => true,
            // A log does not repay one either, but under load it stays nearly empty, so waiting at
            // every halving would delay most calls.
            Algorithm::SlidingLog if !is_stand_in => left > self.capacity / 16,
            _ => left > self.capacity / 2,
        }
    }

    /// How long calls of `cost` can be refused without wasting any of the limit's rate.
    pub fn harmless_hold(&self, cost: u64) -> Nanos {
        let time = match self.algorithm {
            Algorithm::TokenBucket => self.time_for(self.capacity.saturating_sub(cost.max(1))) / 4,
            Algorithm::LeakyBucket => self.max_wait / 4,
            Algorithm::SlidingWindow => self.per / 256,
            _ => Nanos::ZERO,
        };
        time.min(ROUND)
    }
}
