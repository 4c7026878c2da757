//! Records by key in a dense array, with an index of five bytes a record beside it.

use std::hash::BuildHasher;
use std::ops::{Deref, DerefMut};

use hashbrown::HashTable;

use crate::KeyId;
use crate::hash::Seed;

pub(super) trait Keyed {
    fn key(&self) -> KeyId;
}

/// An index is valid until the next removal. A removal only ever moves a record to a lower index,
/// so a walk down from the end misses nothing.
pub(super) struct Table<T> {
    records: Vec<T>,
    index: HashTable<u32>,
    seed: Seed,
}

impl<T: Keyed> Table<T> {
    pub fn new(seed: &Seed) -> Self {
        Self { records: Vec::new(), index: HashTable::new(), seed: seed.clone() }
    }

    pub fn bytes(&self) -> usize {
        self.records.capacity() * size_of::<T>() + self.index.allocation_size()
    }

    #[inline(always)]
    pub fn find(&self, key: KeyId) -> Option<usize> {
        if self.records.is_empty() {
            return None;
        }
        let is_it = |&at: &u32| self.records[at as usize].key() == key;
        self.index.find(self.seed.hash_one(key), is_it).map(|at| *at as usize)
    }

    #[inline]
    pub fn get(&self, key: KeyId) -> Option<&T> {
        self.find(key).map(|at| &self.records[at])
    }

    pub fn get_at(&self, at: usize) -> Option<&T> {
        self.records.get(at)
    }

    pub fn get_mut(&mut self, key: KeyId) -> Option<&mut T> {
        self.find(key).map(|at| &mut self.records[at])
    }

    /// Its key must be new.
    pub fn insert(&mut self, record: T) -> usize {
        let at = self.records.len();
        reserve(&mut self.records, 1);
        if self.index.len() == self.index.capacity() {
            // Rebuilt, since under churn the tombstones of removed keys would make it double.
            self.reindex();
        }
        self.records.push(record);
        self.add_to_index(at);
        at
    }

    pub fn remove(&mut self, key: KeyId) -> Option<T> {
        let at = self.find(key)?;
        let record = self.records.swap_remove(at);
        self.index.find_entry(self.seed.hash_one(key), |&i| i as usize == at).ok()?.remove();
        let last = self.records.len();
        if let Some(moved) = self.records.get(at) {
            let hash = self.seed.hash_one(moved.key());
            *self.index.find_mut(hash, |&i| i as usize == last)? = at as u32;
        }
        Some(record)
    }

    /// Gives memory back too, if there is some to spare.
    pub fn retain(&mut self, keep: impl FnMut(&mut T) -> bool) {
        let before = self.records.len();
        self.records.retain_mut(keep);
        let is_roomy = self.records.capacity() > self.records.len() * 33 / 32;
        if is_roomy {
            // Asked to shrink a block, the allocator may keep all of it.
            let mut records = Vec::with_capacity(self.records.len());
            records.append(&mut self.records);
            self.records = records;
        }
        if self.records.len() < before || (is_roomy && self.index.capacity() > 2 * before) {
            self.reindex();
        }
    }

    fn reindex(&mut self) {
        let count = self.records.len();
        self.index = HashTable::with_capacity(count + count.div_ceil(16));
        (0..count).for_each(|at| self.add_to_index(at));
    }

    fn add_to_index(&mut self, at: usize) {
        let hash = |&at: &u32| self.seed.hash_one(self.records[at as usize].key());
        self.index.insert_unique(hash(&(at as u32)), at as u32, hash);
    }
}

/// Makes room for `more`, and a little to spare. Doubling would waste up to half of the memory.
pub(super) fn reserve<T>(items: &mut Vec<T>, more: usize) {
    if items.len() + more > items.capacity() {
        items.reserve_exact(more + items.len() / 12 + 1);
    }
}

impl<T> Deref for Table<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        &self.records
    }
}

impl<T> DerefMut for Table<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.records
    }
}
