//! What is kept for a key. The records that every key has are small, as there may be millions.

use smallvec::SmallVec;

use super::rules::Growth;
use super::table::Keyed;
use crate::time::{Nanos, Time};
use crate::usage::{Debt, Usage, boxed};
use crate::{KeyId, PodId};

/// A key's count.
#[derive(Debug)]
pub(super) struct Record {
    pub key: KeyId,
    pub usage: Usage,
    /// On a pod that asks, what it was last told is left. On the pod that decides, the most that
    /// any pod has been told since it last told them all.
    told: f32,
    /// When that was, in milliseconds. It wraps after four hours, so the sweep clears it before.
    told_at: [u8; 3],
    flags: u8,
}

#[derive(Clone, Copy)]
pub(super) enum Flag {
    /// A client cannot invent the key.
    Verified = 1,
    /// It is in its shard's list of changed levels, or of copies in debt.
    Listed = 2,
    /// Its debt was made while the owner was down.
    Late = 4,
    /// The owner has yet to hear that it is blocked.
    Paused = 8,
    /// It must be reported even with no debt: to renew a lease, or to get a fresh level.
    Due = 16,
    /// Its level began from nothing, and the ledger has yet to be asked about it.
    Unrestored = 32,
}

const _: () = assert!(size_of::<Record>() == 40 && size_of::<Debt>() == 16);

impl Record {
    pub fn new(key: KeyId, usage: Usage) -> Self {
        Self { key, usage, told: f32::INFINITY, told_at: [0; 3], flags: 0 }
    }

    #[inline]
    pub fn is(&self, flag: Flag) -> bool {
        self.flags & flag as u8 != 0
    }

    /// Gives what it was before.
    #[inline]
    pub fn set(&mut self, flag: Flag, is_set: bool) -> bool {
        let was_set = self.is(flag);
        self.flags = self.flags & !(flag as u8) | if is_set { flag as u8 } else { 0 };
        was_set
    }

    pub fn tell(&mut self, left: u64, now: Time) {
        let [a, b, c, _] = now.millis().to_le_bytes();
        (self.told, self.told_at) = (left as f32, [a, b, c]);
    }

    /// Raises `told` without changing its time.
    pub fn raise_told(&mut self, left: u64) {
        self.told = self.told.max(left as f32);
    }

    pub fn forget_told(&mut self) {
        self.told = f32::INFINITY;
    }

    /// What was told, if that was within `time`.
    #[inline]
    pub fn told(&self, time: Nanos, now: Time) -> Option<u64> {
        let [a, b, c] = self.told_at;
        let age = now.millis().wrapping_sub(u32::from_le_bytes([a, b, c, 0])) & 0xff_ffff;
        (self.told.is_finite() && Nanos::millis(age.into()) < time).then_some(self.told as u64)
    }
}

/// State that only a few keys have at a time.
#[derive(Default)]
pub(super) struct Extras {
    pub key: KeyId,
    /// When a block or a pause ends.
    pub blocked_until: Time,
    /// After a refusal, costs of `held_cost` or more are refused until then, while room builds up.
    /// That spares the owner a flood, and as the moment is the same on all pods, it favours none.
    pub held_until: Time,
    pub held_cost: u64,
    /// Until then, a quarter of the burst is kept back for what other pods have yet to report.
    pub reserved_until: Time,
    /// What this pod has lately spent, in sixteenths, as of `paced_at`.
    pub pace: u64,
    pub paced_at: Time,
    pub bookings: Option<Box<Bookings>>,
    pub growth: Option<Box<Growth>>,
    /// The key's own limit, as its last charge brought it.
    pub amount: Option<u64>,
    /// The key's count holds nothing from before the reset with this stamp. Another pod's level
    /// may say so before this pod's config does.
    pub reset_stamp: u64,
}

/// The requests that wait for their turn on a bucket.
#[derive(Default)]
pub(super) struct Bookings {
    pub largest: u64,
    pub largest_until: Time,
    /// Who has bookings, and when their last one starts.
    pub pods: SmallVec<(PodId, Time), 2>,
}

impl Extras {
    pub fn heap_bytes(&self) -> usize {
        self.bookings.as_ref().map_or(0, |_| boxed(size_of::<Bookings>()))
            + self.growth.as_ref().map_or(0, |_| boxed(size_of::<Growth>()))
    }

    /// Whether it holds something that lasts as long as the key's count.
    pub fn is_lasting(&self) -> bool {
        self.growth.is_some() || self.amount.is_some() || self.reset_stamp > 0
    }

    /// Drops the bookings that have started, and says whether anything is left that is not lasting.
    pub fn expire(&mut self, pace_memory: Nanos, now: Time) -> bool {
        self.bookings.take_if(|bookings| {
            bookings.pods.retain(|(_, last)| *last > now);
            bookings.pods.is_empty() && bookings.largest_until <= now
        });
        self.bookings.is_some()
            || (self.pace > 0 && self.paced_at + pace_memory > now)
            || self.blocked_until.max(self.held_until).max(self.reserved_until) > now
    }
}

/// A second count for a key while only a fraction of its limit may be used. Each cost goes in
/// divided by the fraction, as if the pods out of reach spent alike.
pub(super) struct PartitionCount {
    pub key: KeyId,
    pub usage: Usage,
    pub remainder: u64,
}

macro_rules! keyed {
    ($($record:ty),*) => {$(
        impl Keyed for $record {
            #[inline]
            fn key(&self) -> KeyId {
                self.key
            }
        }
    )*};
}

keyed!(Record, Extras, PartitionCount);
