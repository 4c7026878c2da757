//! The keys of one limit: 40 bytes each in dense arrays, plus an index.

use std::hash::BuildHasher;
use std::ops::{Index, IndexMut};

use hashbrown::HashTable;

use crate::hash::{SHARDS, Seed, shard_of};
use crate::time::MS;
use crate::usage::Usage;
use crate::{KeyId, LimitId, Now};

#[derive(Debug)]
pub(crate) struct Slot {
    pub key: KeyId,
    pub usage: Usage,
    /// On a copy, what the arbiter last said was left. On the arbiter, the most that any pod has
    /// been told since it last told them all.
    pub told: f32,
    /// When that was, by [`Now::millis`].
    told_at: u32,
}

const _: () = assert!(size_of::<Slot>() == 40);

impl Slot {
    pub fn tell(&mut self, left: u64, now: Now) {
        (self.told, self.told_at) = (left as f32, now.millis());
    }

    #[inline]
    pub fn told_age(&self, now: Now) -> Option<u64> {
        self.told.is_finite().then(|| u64::from(now.millis().wrapping_sub(self.told_at)) * MS)
    }

    #[inline]
    pub fn told_within(&self, time: u64, now: Now) -> bool {
        self.told_age(now).is_some_and(|age| age < time)
    }
}

/// Where a slot is, until the next removal.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place {
    shard: usize,
    index: usize,
}

#[derive(Default)]
struct Shard {
    slots: Vec<Slot>,
    index: HashTable<u32>,
}

/// Sharded, so that growing and sweeping touch a bounded number of keys at a time.
pub(crate) struct Table {
    limit: LimitId,
    seed: Seed,
    shards: Box<[Shard; SHARDS]>,
    len: usize,
}

impl Table {
    pub fn new(limit: LimitId, seed: Seed) -> Self {
        Self { limit, seed, shards: Box::new(std::array::from_fn(|_| Shard::default())), len: 0 }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn bytes(&self) -> usize {
        let bytes = |shard: &Shard| {
            shard.slots.capacity() * size_of::<Slot>() + shard.index.allocation_size()
        };
        self.shards.iter().map(bytes).sum()
    }

    pub fn shard(&self, shard: usize) -> &[Slot] {
        &self.shards[shard].slots
    }

    pub fn iter(&self) -> impl Iterator<Item = &Slot> {
        self.shards.iter().flat_map(|shard| &shard.slots)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Slot> {
        self.shards.iter_mut().flat_map(|shard| &mut shard.slots)
    }

    #[inline(always)]
    pub fn find(&self, key: KeyId) -> Option<Place> {
        let shard = shard_of(self.limit, key);
        let Shard { slots, index } = &self.shards[shard];
        let found = index.find(self.seed.hash_one(key), |&at| slots[at as usize].key == key)?;
        Some(Place { shard, index: *found as usize })
    }

    pub fn get(&self, key: KeyId) -> Option<&Slot> {
        self.find(key).map(|place| &self[place])
    }

    /// `key` must be new.
    pub fn insert(&mut self, key: KeyId, usage: Usage) -> Place {
        let shard = shard_of(self.limit, key);
        let Shard { slots, index } = &mut self.shards[shard];
        let at = slots.len();
        if at == slots.capacity() {
            // Doubling would waste up to 40 bytes a key.
            slots.reserve_exact(at / 12 + 2);
        }
        slots.push(Slot { key, usage, told: f32::INFINITY, told_at: 0 });
        let rehash = |&at: &u32| self.seed.hash_one(slots[at as usize].key);
        if index.len() == index.capacity() {
            // Under churn the index would double to make room for the marks of removed keys.
            let mut rebuilt = HashTable::with_capacity(at + at / 16 + 1);
            for old in 0..at as u32 {
                rebuilt.insert_unique(rehash(&old), old, rehash);
            }
            *index = rebuilt;
        }
        index.insert_unique(self.seed.hash_one(key), at as u32, rehash);
        self.len += 1;
        Place { shard, index: at }
    }

    /// The shard's last slot moves into the gap, so a walk from the end misses nothing.
    pub fn remove(&mut self, shard: usize, at: usize) -> KeyId {
        let Shard { slots, index } = &mut self.shards[shard];
        let key = slots.swap_remove(at).key;
        if let Ok(entry) = index.find_entry(self.seed.hash_one(key), |&i| i as usize == at) {
            entry.remove();
        }
        if let Some(moved) = slots.get(at)
            && let Some(entry) =
                index.find_mut(self.seed.hash_one(moved.key), |&i| i as usize == slots.len())
        {
            *entry = at as u32;
        }
        self.len -= 1;
        key
    }

    /// Gives memory back if the shard has more than an eighth to spare.
    pub fn shrink(&mut self, shard: usize) {
        let Shard { slots, index } = &mut self.shards[shard];
        if slots.capacity() > slots.len() + slots.len() / 8 + 16 {
            slots.shrink_to_fit();
            index.shrink_to_fit(|&at| self.seed.hash_one(slots[at as usize].key));
        }
    }
}

impl Index<Place> for Table {
    type Output = Slot;

    #[inline]
    fn index(&self, place: Place) -> &Slot {
        &self.shards[place.shard].slots[place.index]
    }
}

impl IndexMut<Place> for Table {
    #[inline]
    fn index_mut(&mut self, place: Place) -> &mut Slot {
        &mut self.shards[place.shard].slots[place.index]
    }
}
