//! One central counter for one key, written the plain way and sharing no code with the limiter.

use std::collections::VecDeque;

use headgate_limiter::{Algorithm, LimitSpec};

use super::{MS, period};

#[derive(Clone)]
pub struct Judge {
    algorithm: Algorithm,
    limit: i128,
    burst: i128,
    per: i128,
    max_delay: i128,
    /// A bucket's tokens times `per`, as of `last`.
    tokens: i128,
    last: i128,
    /// The calls of the last two periods, and the running total before each.
    calls: VecDeque<(i128, i128)>,
    total: i128,
}

impl Judge {
    pub fn new(spec: &LimitSpec) -> Self {
        let bucket = matches!(spec.algorithm, Algorithm::TokenBucket | Algorithm::LeakyBucket);
        let burst = spec.burst.filter(|_| bucket).unwrap_or(spec.limit).into();
        let per = period(spec).into();
        Self {
            algorithm: spec.algorithm,
            limit: spec.limit.into(),
            burst,
            per,
            max_delay: spec.max_delay.map_or(0, |delay| delay.as_nanos() as i128),
            tokens: burst * per,
            last: 0,
            calls: VecDeque::new(),
            total: 0,
        }
    }

    fn since(&self, start: i128) -> i128 {
        let first = self.calls.partition_point(|call| call.0 < start);
        self.calls.get(first).map_or(0, |call| self.total - call.1)
    }

    /// What is left at `wall`, times `per`.
    fn room(&mut self, wall: u64) -> i128 {
        let (now, per) = (i128::from(wall), self.per);
        let refill = (now - self.last).saturating_mul(self.limit);
        self.tokens = self.tokens.saturating_add(refill).min(self.burst * per);
        self.last = now;
        while self.calls.pop_front_if(|call| call.0 < now - 2 * per).is_some() {}
        let start = now / per * per;
        match self.algorithm {
            Algorithm::TokenBucket | Algorithm::LeakyBucket => self.tokens,
            Algorithm::FixedWindow => (self.limit - self.since(start)) * per,
            Algorithm::SlidingLog => (self.limit - self.since(now - per + 1)) * per,
            Algorithm::SlidingWindow => {
                let previous = self.since(start - per) - self.since(start);
                (self.limit - self.since(start)) * per - previous * (start + per - now)
            }
            Algorithm::Concurrent => panic!("slots are judged by counting them"),
        }
    }

    /// Charges the call if it is admitted, at once or after a delay.
    pub fn admits(&mut self, cost: u64, wall: u64) -> bool {
        let (room, cost) = (self.room(wall), i128::from(cost));
        let fits = match self.algorithm {
            // The queue ahead of it is no longer than the burst.
            Algorithm::LeakyBucket => room >= 0 && cost <= self.burst.max(self.limit),
            Algorithm::TokenBucket => {
                room + self.max_delay * self.limit >= cost * self.per && cost <= self.burst
            }
            _ => room >= cost * self.per,
        };
        if fits {
            self.take(cost);
        }
        fits
    }

    fn take(&mut self, cost: i128) {
        self.tokens -= cost * self.per;
        self.calls.push_back((self.last, self.total));
        self.total += cost;
    }

    /// Charges a call that was let through, and gives how far over the limit that is, in bursts.
    pub fn excess(&mut self, cost: u64, wall: u64) -> f64 {
        let mut over = i128::from(cost) * self.per - self.room(wall);
        if self.algorithm == Algorithm::LeakyBucket {
            // It should have waited for the queue to drain.
            over += (self.burst - i128::from(cost)) * self.per;
        }
        if self.algorithm == Algorithm::SlidingLog {
            // A flood passes in clumps a period apart, which the network's jitter would join.
            let start = self.last - self.per + 1;
            over -= (self.since(start) - self.since(start + i128::from(MS))) * self.per;
        }
        self.take(cost.into());
        over.max(0) as f64 / (self.burst.max(1) * self.per) as f64
    }
}
