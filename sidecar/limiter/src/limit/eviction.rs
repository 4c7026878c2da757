//! Keeping the table small: idle keys go in a slow sweep, and the least used when it is full.

use super::table::{Place, Slot};
use super::{Context, Limit};
use crate::group::Route;
use crate::hash::{SHARDS, shard_of};
use crate::time::scale;
use crate::usage::{Rule, Usage};
use crate::{KeyId, Now};

/// How many keys are compared to find one to evict.
const SAMPLE: usize = 16;

impl Limit {
    pub(super) fn insert(&mut self, key: KeyId, cx: &Context) -> Place {
        // Twice, so that a table over a lowered cap comes down to it.
        for _ in 0..2 {
            if self.table.len() >= self.spec.max_keys.max(1) {
                self.evict(shard_of(self.spec.id, key), cx);
            }
        }
        self.table.insert(key, Usage::new(self.base.algorithm))
    }

    fn evict(&mut self, wanted: usize, cx: &Context) {
        let offset = self.random.usize(..usize::MAX / 2);
        // Cached copies go first, down to an eighth of the table: the arbiter has those keys too.
        let kept = |shard: usize| !self.is_shared() || cx.routes.keeps(shard);
        let copies: usize =
            (0..SHARDS).filter(|shard| !kept(*shard)).map(|shard| self.shard_len(shard)).sum();
        let from_copies = copies > self.table.len() / 8;
        let start = if kept(wanted) != from_copies { wanted } else { offset % SHARDS };
        let shards = (0..SHARDS)
            .map(|step| (start + step) % SHARDS)
            .filter(|shard| kept(*shard) != from_copies);
        let sample = shards.flat_map(|shard| {
            let len = self.shard_len(shard);
            (0..len).map(move |step| (shard, (offset + step) % len))
        });
        let least = sample
            .take(SAMPLE)
            .map(|(shard, at)| (self.weight(&self.table.shard(shard)[at], cx.now), shard, at))
            .min();
        let Some((weight, shard, at)) = least else { return };
        if weight > 0 {
            self.counts.evictions += 1;
            self.crowded_until = cx.now.mono + self.memory(&self.base);
        }
        self.remove(shard, at);
        self.table.shrink(shard);
    }

    /// How much would be lost with the key: the part of its limit in use, in millionths.
    fn weight(&self, slot: &Slot, now: Now) -> u64 {
        if self.marks.blocked_for(slot.key, now) > 0 {
            return u64::MAX;
        }
        let rule = self.rule(slot.key);
        match slot.usage.used(&rule, now) {
            0 => 0,
            used => scale(used, 1_000_000, rule.capacity).max(1),
        }
    }

    fn remove(&mut self, shard: usize, at: usize) {
        let key = self.table.remove(shard, at);
        self.marks.remove(key);
        self.growth.remove(&key);
        self.accounts.remove_parked(key);
    }

    pub(super) fn has_usage(&self, slot: &Slot, rule: &Rule, now: Now) -> bool {
        slot.usage.used(rule, now) > 0
            || self.marks.blocked_for(slot.key, now) > 0
            || self.is_growing(slot.key, now)
    }

    /// Drops one shard's idle keys. Called for each shard in turn.
    pub fn sweep(&mut self, shard: usize, cx: &Context) {
        let now = cx.now;
        for at in (0..self.shard_len(shard)).rev() {
            let slot = &self.table.shard(shard)[at];
            let rule = self.rule(slot.key);
            let needed = self.has_usage(slot, &rule, now)
                || self.accounts.has(slot.key)
                || self.share_in_use(slot.key, &rule, now)
                || ((slot.told as u64) < rule.capacity / 2
                    && slot.told_within(self.memory(&rule), now));
            if !needed {
                self.remove(shard, at);
            }
        }
        self.table.shrink(shard);
        if shard.is_multiple_of(16) {
            self.marks.expire(now);
            self.accounts.shrink();
            self.changed.shrink_to(1024);
            self.demand.expire(&self.base, now);
        }
    }

    /// Call it when the routes have changed.
    pub fn reroute(&mut self, cx: &mut Context) {
        if self.fraction(cx.routes).is_whole() && !cx.routes.shards.contains(&Route::Cut) {
            self.marks.shares.clear();
            self.marks.shares.shrink_to_fit();
        }
        self.accounts.reroute(cx);
    }
}
