//! A limit's statistics.

use std::cmp::Reverse;

use super::Limit;
use super::table::{Place, Slot};
use crate::group::Routes;
use crate::{Algorithm, Budget, KeyId, KeyUsage, LimitStats, Now};

/// A key with more than one part in this of the refusals is always tracked.
const TRACKED: usize = 32;
const REPORTED: usize = 10;

#[derive(Default)]
pub(crate) struct Counts {
    pub allowed: u64,
    refused: u64,
    would_refuse: u64,
    pub(super) evictions: u64,
    /// The Misra-Gries summary of refused keys.
    most_refused: Vec<(KeyId, u64)>,
    /// The fixed window's most used key.
    fullest: Option<KeyId>,
}

impl Counts {
    pub fn new() -> Self {
        Self { most_refused: Vec::with_capacity(TRACKED), ..Self::default() }
    }

    pub fn restart(&mut self) {
        *self = Self { fullest: self.fullest, ..Self::new() };
    }

    pub fn refuse(&mut self, key: KeyId, dry_run: bool) {
        *(if dry_run { &mut self.would_refuse } else { &mut self.refused }) += 1;
        if let Some((_, count)) = self.most_refused.iter_mut().find(|(known, _)| *known == key) {
            *count += 1;
        } else if self.most_refused.len() < TRACKED {
            self.most_refused.push((key, 1));
        } else {
            self.most_refused.retain_mut(|(_, count)| {
                *count -= 1;
                *count > 0
            });
        }
    }
}

impl Limit {
    pub(super) fn note_fullest(&mut self, place: Place, now: Now) {
        let slot = &self.table[place];
        if self.counts.fullest != Some(slot.key)
            && slot.usage.used(&self.base, now) > self.fullest_used(now)
        {
            self.counts.fullest = Some(slot.key);
        }
    }

    fn fullest_used(&self, now: Now) -> u64 {
        let slot = self.counts.fullest.and_then(|key| self.table.get(key));
        slot.map_or(0, |slot| slot.usage.used(&self.base, now))
    }

    pub fn stats(&self, routes: &Routes, now: Now) -> LimitStats {
        let counts = &self.counts;
        let mut most_refused = counts.most_refused.clone();
        most_refused.sort_by_key(|&(key, count)| (Reverse(count), key));
        most_refused.truncate(REPORTED);
        let budget = (self.base.algorithm == Algorithm::FixedWindow).then(|| {
            // A cached copy may lack refunds. If that key is the fullest, its arbiter says so.
            let current = counts.fullest.is_some_and(|key| self.arbitrates(key, routes));
            let used = if current { self.fullest_used(now) } else { 0 };
            Budget { used, resets_at: self.base.period.span(now.wall).end }
        });
        let overridden = counts.fullest.is_some_and(|key| self.overrides.contains_key(&key));
        let used_so_far = budget.filter(|_| !overridden).map_or(0, |budget| budget.used);
        LimitStats {
            allowed: counts.allowed,
            refused: counts.refused,
            would_refuse: counts.would_refuse,
            most_refused,
            evictions: counts.evictions,
            keys: self.table.len(),
            bytes: self.table.bytes(),
            budget,
            // Demand stays behind when a key changes hands, but what it has used goes with it.
            needed_limit: self.demand.needed().map(|needed| needed.max(used_so_far)),
        }
    }

    fn usage_of(&self, slot: &Slot, now: Now) -> KeyUsage {
        let rule = self.rule(slot.key);
        let used = slot.usage.used(&rule, now);
        KeyUsage {
            key: slot.key,
            limit: rule.limit,
            used,
            remaining: rule.capacity.saturating_sub(used),
        }
    }

    pub fn key_usage(&self, key: KeyId, now: Now) -> Option<KeyUsage> {
        self.table.get(key).map(|slot| self.usage_of(slot, now))
    }

    pub fn busiest(&self, count: usize, now: Now) -> Vec<KeyUsage> {
        let mut busiest: Vec<KeyUsage> = Vec::new();
        for slot in self.table.iter() {
            let usage = self.usage_of(slot, now);
            let rank = busiest.partition_point(|other| other.used >= usage.used);
            if usage.used > 0 && rank < count {
                busiest.truncate(count - 1);
                busiest.insert(rank, usage);
            }
        }
        busiest
    }
}
