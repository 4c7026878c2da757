//! Reading a limit without changing it.

use super::records::Record;
use super::{Limit, Ranking, SavedKey, Victims, level, stored};
use crate::hash::SHARDS;
use crate::routes::{Route, Routes};
use crate::time::{Clock, Nanos, SECOND};
use crate::usage::{Rule, Usage};
use crate::{Budget, Holding, KeyId, KeyUsage, LimitSpec, LimitStats, PodId, Refusal, wire};

impl Limit {
    #[inline]
    pub fn spec(&self) -> &LimitSpec {
        &self.rules.spec
    }

    pub fn is_shared(&self) -> bool {
        self.rules.is_shared()
    }

    pub fn is_overridden(&self, key: KeyId) -> bool {
        self.rules.is_overridden(key)
    }

    pub(super) fn is_stored(&self) -> bool {
        self.is_shared() && self.spec().is_long && !self.rules.base.is_leased()
    }

    pub fn route(&self, key: KeyId, routes: &Routes) -> Route {
        self.rules.route(self.rules.shard(key), routes)
    }

    pub fn bytes(&self) -> usize {
        let shards: usize = self.shards.iter().map(|shard| shard.bytes()).sum();
        let sharing = self.sharing.as_ref().map_or(0, |sharing| sharing.bytes());
        shards + sharing + self.questions.bytes() + self.held.allocation_size()
    }

    pub fn count(&self, victims: Victims) -> usize {
        let keys: usize = self.shards.iter().map(|shard| shard.count(victims)).sum();
        keys + self.sharing_records(victims)
    }

    /// The memory of `share`, as a number of key records, so that eviction can compare the two.
    pub(super) fn sharing_records(&self, victims: Victims) -> usize {
        let sharing = self.sharing.as_ref().filter(|_| victims != Victims::Cached);
        sharing.map_or(0, |sharing| sharing.bytes() / size_of::<Record>())
    }

    pub fn level_count(&self, shard: usize) -> usize {
        if self.is_shared() { self.shards[shard].levels.len() } else { 0 }
    }

    pub fn level_at(
        &self,
        shard: usize,
        at: usize,
        me: PodId,
        now: Clock,
    ) -> Option<(KeyId, wire::Level)> {
        let shard = &self.shards[shard];
        let record = shard.levels.get_at(at)?;
        Some((record.key, level::to_wire(record, shard, &self.rules, me, now)))
    }

    /// The record that this pod would decide by.
    fn record(&self, key: KeyId, routes: &Routes, now: Clock) -> Option<(&Record, Rule)> {
        let shard = &self.shards[self.rules.shard(key)];
        let (level, copy) = (shard.levels.get(key), shard.copies.records.get(key));
        let record =
            if self.route(key, routes) == Route::Owner { level.or(copy) } else { copy.or(level) };
        Some((record?, shard.rule(key, &self.rules, now)))
    }

    pub fn key_usage(&self, key: KeyId, routes: &Routes, now: Clock) -> Option<KeyUsage> {
        let (record, rule) = self.record(key, routes, now)?;
        let used = record.usage.used(&rule, now);
        Some(KeyUsage {
            key,
            limit: rule.limit,
            used,
            remaining: rule.capacity.saturating_sub(used),
        })
    }

    pub fn holding(&self, key: KeyId, now: Clock) -> Holding {
        let shard = &self.shards[self.rules.shard(key)];
        let rule = shard.rule(key, &self.rules, now);
        Holding {
            level: shard.levels.get(key).map_or(0, |level| level.usage.used(&rule, now)),
            unsent: shard.copies.records.find(key).map_or(0, |at| shard.copies.debt(at).net()),
            ..Holding::default()
        }
    }

    pub fn blocked_for(&self, key: KeyId, now: Clock) -> Nanos {
        let extras = self.shards[self.rules.shard(key)].extras.get(key);
        extras.map_or(Nanos::ZERO, |extras| extras.blocked_until - now.mono)
    }

    /// What to tell a client that was refused for `wait`. Nobody knows when a slot will come back.
    pub fn retry_after(&self, wait: Nanos) -> Refusal {
        let least = if self.rules.base.is_leased() { SECOND } else { Nanos(1) };
        Refusal::RetryAfter(wait.max(least).into())
    }

    /// Also gives what a quota's most used key has used, unless that key is overridden.
    pub fn stats(&self, routes: &Routes, now: Clock) -> (LimitStats, u64) {
        // A replica may lack refunds. If its key is the fullest, the owner says so.
        let fullest = self.counts.fullest().filter(|key| self.route(*key, routes).decides_here());
        let used =
            fullest.and_then(|key| self.key_usage(key, routes, now)).map_or(0, |key| key.used);
        let base = &self.rules.base;
        let stats = LimitStats {
            keys: self
                .shards
                .iter()
                .map(|shard| shard.levels.len().max(shard.copies.records.len()))
                .sum(),
            bytes: self.bytes(),
            budget: base.is_quota().then(|| Budget { used, resets_at: base.span(now.wall).end }),
            tightest: (self.counts.tightest())
                .filter(|key| self.route(*key, routes).decides_here())
                .and_then(|key| self.key_usage(key, routes, now)),
            tenants: self.sharing.as_ref().map(|sharing| sharing.tenants()).unwrap_or_default(),
            ..self.counts.stats()
        };
        let has_own_limit = |key| {
            self.is_overridden(key) || self.shards[self.rules.shard(key)].amount(key).is_some()
        };
        (stats, if fullest.is_some_and(has_own_limit) { 0 } else { used })
    }

    /// Looks at one more shard. True when that was the last.
    pub fn rank(&self, ranking: &mut Ranking, routes: &Routes, now: Clock) -> bool {
        let Some(shard) = self.shards.get(ranking.next_shard) else { return true };
        let is_owner = self.rules.route(ranking.next_shard, routes) == Route::Owner;
        ranking.next_shard += 1;
        let levels = shard.levels.iter();
        let levels =
            levels.filter(|level| is_owner || shard.copies.records.find(level.key).is_none());
        let copies = shard.copies.records.iter().take_while(|_| !is_owner);
        for record in levels.chain(copies) {
            ranking.offer(
                record.key,
                record.usage.used(&shard.rule(record.key, &self.rules, now), now),
            );
        }
        ranking.next_shard == SHARDS
    }

    pub fn stored_usage(&self, saved: &SavedKey, now: Clock) -> Option<u64> {
        let rule = &self.rules.stated(saved.key, None, now);
        let Some(level) = stored::load(saved, rule, now).ok()? else { return Some(0) };
        Some(Usage::from_wire(&level, rule, PodId::default(), now)?.used(rule, now))
    }
}
