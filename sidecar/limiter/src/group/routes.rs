//! Who decides for each shard, as the request path needs to know it.

use crate::hash::{SHARDS, shard_of};
use crate::{KeyId, LimitId, PodId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Route {
    /// No other pod shares the limit.
    Alone,
    /// This pod is the shard's home, and has its usage.
    Arbiter,
    /// This pod is the shard's home, and is waiting to be handed its usage.
    Awaiting,
    /// This pod decides while the home pod is out of reach, and owes it what is spent.
    StandIn,
    Remote(PodId),
    /// Neither the arbiter nor its backup answers.
    Cut,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Fraction {
    pub part: u64,
    pub whole: u64,
}

impl Fraction {
    pub const WHOLE: Self = Self { part: 1, whole: 1 };

    pub fn is_whole(self) -> bool {
        self.part >= self.whole
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Routes {
    pub me: PodId,
    pub shards: [Route; SHARDS],
    /// The first pod in each shard's order, whether or not it can be reached.
    pub homes: [PodId; SHARDS],
    /// The first two that can.
    pub keepers: [[Option<PodId>; 2]; SHARDS],
    /// Pods that share the limits, and how many of them are on this pod's side. At least 1.
    pub members: u64,
    pub up: u64,
}

impl Routes {
    pub fn alone(me: PodId) -> Self {
        Self {
            me,
            shards: [Route::Alone; SHARDS],
            homes: [me; SHARDS],
            keepers: [[None; 2]; SHARDS],
            members: 1,
            up: 1,
        }
    }

    #[inline]
    pub fn isolated(&self) -> bool {
        2 * self.up <= self.members
    }

    /// A minority gets 48% at most. With the seconds before a partition is noticed, that keeps
    /// both sides together under one and a half times the rate.
    pub fn side(&self) -> Fraction {
        if 2 * self.up < self.members && 25 * self.up > 12 * self.members {
            return Fraction { part: 12, whole: 25 };
        }
        Fraction { part: self.up, whole: self.members }
    }

    pub fn own_share(&self) -> Fraction {
        Fraction { part: 1, whole: self.members }
    }

    pub fn keeps(&self, shard: usize) -> bool {
        self.keepers[shard].contains(&Some(self.me))
    }

    /// Where this pod copies a key that it arbitrates.
    pub fn backup(&self, limit: LimitId, key: KeyId) -> Option<PodId> {
        match self.keepers[shard_of(limit, key)] {
            [first, second] if first == Some(self.me) => second,
            _ => None,
        }
    }

    pub fn reaches_home(&self, limit: LimitId, key: KeyId) -> bool {
        let shard = shard_of(limit, key);
        self.shards[shard] == Route::Remote(self.homes[shard])
    }
}
