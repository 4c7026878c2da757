//! Poisson traffic, spread over pods in several ways.

use super::SECOND;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Spread {
    Even,
    OnePod,
    Zipf,
    /// Nine tenths on one pod, another every two seconds.
    MovingHotSpot,
}

impl Spread {
    pub const ALL: [Self; 4] = [Self::Even, Self::OnePod, Self::Zipf, Self::MovingHotSpot];

    /// A place among `pods` pods.
    pub fn pick(self, pods: usize, now: u64, random: &mut fastrand::Rng) -> usize {
        match self {
            Self::OnePod => pods - 1,
            Self::Zipf => (((pods + 1) as f64).powf(random.f64()) as usize - 1).min(pods - 1),
            Self::MovingHotSpot if random.u8(..10) > 0 => (now / (2 * SECOND)) as usize % pods,
            Self::Even | Self::MovingHotSpot => random.usize(..pods),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Load {
    /// Times the limit, for each key.
    pub factor: f64,
    pub spread: Spread,
    pub keys: u64,
    pub cost: u64,
}

impl Load {
    pub fn new(factor: f64, spread: Spread) -> Self {
        Self { factor, spread, keys: 1, cost: 1 }
    }

    /// The time to the next request, for a limit of `rate` units a nanosecond.
    pub fn gap(&self, rate: f64, random: &mut fastrand::Rng) -> u64 {
        let requests = self.factor * rate * self.keys as f64 / self.cost as f64;
        (-(1.0 - random.f64()).ln() / requests).min(1e18) as u64
    }
}
