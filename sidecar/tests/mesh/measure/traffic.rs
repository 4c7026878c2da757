//! When requests arrive, and where.

use fastrand::Rng;

use crate::mesh::load::Shot;

#[derive(Clone, Copy, Debug)]
pub enum Spread {
    Even,
    OnePod,
    /// The nth pod gets 1/n of what the first gets.
    Zipf,
    /// Nine requests in ten go to one pod, which changes every 5 s.
    Moving,
}

impl Spread {
    pub const ALL: [Self; 4] = [Self::Even, Self::OnePod, Self::Zipf, Self::Moving];

    fn pick(self, pods: usize, at: f64, random: &mut Rng) -> usize {
        match self {
            Self::OnePod => 0,
            Self::Moving if random.f64() < 0.9 => (at / 5.0) as usize % pods,
            Self::Even | Self::Moving => random.usize(..pods),
            Self::Zipf => loop {
                let pod = random.usize(..pods);
                if random.usize(..=pod) == 0 {
                    break pod;
                }
            },
        }
    }
}

/// Poisson arrivals, the same in every run.
#[derive(Clone, Copy)]
pub struct Traffic {
    pub per_second: f64,
    pub seconds: f64,
    pub spread: Spread,
}

impl Traffic {
    pub fn even(per_second: f64, seconds: f64) -> Self {
        Self { per_second, seconds, spread: Spread::Even }
    }

    pub fn shots(
        self,
        pods: usize,
        path: impl Fn(&mut Rng) -> String,
    ) -> impl Iterator<Item = Shot> {
        let (mut random, mut due) = (Rng::with_seed(1), 0.0);
        std::iter::from_fn(move || {
            due -= (1.0 - random.f64()).ln() / self.per_second;
            let pod = self.spread.pick(pods, due, &mut random);
            (due < self.seconds).then(|| Shot { due, pod, path: path(&mut random) })
        })
    }
}
