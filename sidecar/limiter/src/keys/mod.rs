//! All keys of one limit on one pod.
//!
//! A key's *level* is what its owner has counted; replicas keep the same. Every other pod decides
//! on a *copy*, which is only an estimate, and carries a *debt* for what the level lacks.

mod adjustments;
mod allowance;
mod answer;
mod copies;
mod counts;
mod decide;
mod judge;
mod key;
mod level;
mod output;
mod questions;
mod ranking;
mod records;
mod rules;
mod shard;
mod sharing;
mod stored;
mod table;
mod view;

use std::hash::BuildHasher;

pub(crate) use decide::{Attempt, LocalResult};
pub(crate) use key::Key;
pub(crate) use level::Invalid;
pub(crate) use output::{Context, Event, Output};
pub(crate) use questions::Report;
pub use ranking::Ranking;
pub(crate) use shard::Victims;
pub use stored::{SavedKey, Spending, Window};

use self::{counts::Counts, level::Adopt, output::Outbox, questions::Questions};
use self::{records::Flag, rules::Rules, shard::Shard, sharing::Sharing};
use crate::hash::{Map, SHARDS, Seed, shrink};
use crate::routes::{Route, Routes};
use crate::time::{Clock, Time};
use crate::usage::{Rule, Usage};
use crate::{KeyId, LimitSpec, PodId, Reading, wire};

pub(crate) struct Limit {
    /// Differs each time that the limit starts with no state, as after a panic.
    pub incarnation: u32,
    rules: Rules,
    shards: Box<[Shard; SHARDS]>,
    hints: Hints,
    questions: Questions,
    /// The ledger of the slots that this pod's requests hold, from which its leases are renewed.
    held: Map<KeyId, u64>,
    sharing: Option<Box<Sharing>>,
    pub outbox: Outbox,
    pub counts: Counts,
}

/// Observations of the limit as a whole, which say how far this pod can trust its copies.
struct Hints {
    /// The smallest cost seen. A level need not be announced once no pod could admit even this
    /// alone.
    smallest_cost: u64,
    /// Refunds have been seen, so a copy that has no room may soon be wrong.
    has_refunds: bool,
    /// An owner's clock is far from this pod's, so their windows may differ.
    clocks_differ: bool,
    /// Until then, a key with no copy may be a drained one whose copy was evicted.
    crowded_until: Time,
    /// Levels that started from zero here, to be looked up in the ledger.
    new_keys: Vec<KeyId>,
}

impl Hints {
    #[inline]
    fn note_cost(&mut self, cost: u64) {
        self.smallest_cost = self.smallest_cost.min(cost.max(1));
    }
}

/// A question, the pod and the key that it is for, and the tenants' accounts to send ahead of it.
pub(crate) type Outgoing = (PodId, KeyId, wire::Question, Option<wire::Accounts>);

impl Limit {
    pub fn new(spec: &LimitSpec, seed: &Seed, now: Clock) -> Self {
        Self {
            incarnation: seed.hash_one(now.mono.0) as u32,
            rules: Rules::new(spec, seed, now),
            shards: Box::new(std::array::from_fn(|_| Shard::new(seed))),
            hints: Hints {
                smallest_cost: u64::MAX,
                has_refunds: false,
                clocks_differ: false,
                crowded_until: Time::AT_ONCE,
                new_keys: Vec::new(),
            },
            questions: Questions::new(seed),
            held: Map::with_hasher(seed.clone()),
            sharing: spec.share.as_ref().map(|share| Sharing::new(share, None, seed)),
            outbox: Outbox::default(),
            counts: Counts::new(),
        }
    }

    #[inline(always)]
    pub fn open<'a>(&'a mut self, key: KeyId, cx: &'a mut Context) -> Key<'a> {
        Key::open(self, key, false, cx)
    }

    /// Takes new numbers, and keeps the usage.
    pub fn edit(&mut self, spec: &LimitSpec, now: Clock) {
        // Any other edit, such as an adjustment of one key, must not disturb the queues.
        let old = &self.rules.spec;
        if (&old.share, old.max_delay, old.max_queued)
            != (&spec.share, spec.max_delay, spec.max_queued)
        {
            let old = self.sharing.take();
            self.sharing =
                spec.share.as_ref().map(|share| Sharing::new(share, old, self.held.hasher()));
        }
        if spec.revision != self.rules.spec.revision {
            self.counts.restart();
            self.sharing.iter_mut().for_each(|sharing| sharing.restart_counts());
        }
        let rules = self.rules.edited(spec, now);
        let mut keys: Vec<_> = rules.named_keys().chain(self.rules.named_keys()).collect();
        keys.sort_unstable();
        keys.dedup();
        for key in keys {
            let shard = &mut self.shards[rules.shard(key)];
            let (old, new) = (shard.rule(key, &self.rules, now), shard.rule(key, &rules, now));
            shard.rebase(key, &old, &new, now);
            let stamp = rules.adjusted(key, now).reset_stamp;
            if stamp > self.rules.adjusted(key, now).reset_stamp {
                shard.reset(key, stamp, &rules, now);
                self.sharing.iter_mut().for_each(|sharing| sharing.drop_scheduler(key));
            }
            if let Some(level) = shard.levels.get_mut(key) {
                shard.verified += usize::from(!level.set(Flag::Verified, true));
            }
        }
        self.rules = rules;
    }

    /// The next question that cannot wait for a round: `None` when there are no more to look at.
    pub fn next_urgent(&mut self, cx: &mut Context) -> Option<Option<Outgoing>> {
        let key = self.questions.urgent.pop()?;
        Some(self.question(key, cx))
    }

    /// Like [`Self::next_urgent`], for a shard's debts. On the owner, opening the key adds the debt
    /// to its level.
    pub fn next_report(&mut self, shard: usize, cx: &mut Context) -> Option<Option<Outgoing>> {
        let Some(key) = self.shards[shard].owing.pop_front() else {
            self.outbox.owing.finish(shard);
            return None;
        };
        let copies = &mut self.shards[shard].copies;
        let has_news = copies
            .records
            .find(key)
            .is_some_and(|at| copies.records[at].set(Flag::Listed, false) && copies.has_news(at));
        Some(has_news.then(|| self.question(key, cx)).flatten())
    }

    fn question(&mut self, id: KeyId, cx: &mut Context) -> Option<Outgoing> {
        let mut key = self.open(id, cx);
        let question = key.next_question()?;
        Some((key.route.remote()?, id, question, key.take_accounts()))
    }

    /// Whether this pod owes nothing, and awaits no answer.
    pub fn is_fully_reported(&self) -> bool {
        self.outbox.owing.listed.is_empty() && self.questions.is_empty()
    }

    /// The next level that the shard's replicas lack.
    pub fn next_change(
        &mut self,
        shard: usize,
        me: PodId,
        now: Clock,
    ) -> Option<(KeyId, wire::Level)> {
        let keys = &mut self.shards[shard];
        while let Some(key) = keys.changed.pop_front() {
            if let Some(at) = keys.levels.find(key) {
                keys.levels[at].set(Flag::Listed, false);
                return self.level_at(shard, at, me, now);
            }
        }
        self.outbox.changed.finish(shard);
        None
    }

    /// Takes a level for this pod's replica. An owner keeps the higher of the two.
    pub fn on_replica(
        &mut self,
        id: KeyId,
        level: &wire::Level,
        is_owner: bool,
        sent: Clock,
        cx: &mut Context,
    ) -> Result<(), Invalid> {
        let how = if is_owner { Adopt::Merge } else { Adopt::Replace };
        self.adopt(id, level, how, is_owner, sent, cx)
    }

    pub fn take_new_keys(&mut self) -> Vec<KeyId> {
        std::mem::take(&mut self.hints.new_keys)
    }

    /// Raises a key to its stored usage. `is_kept` says whether this pod has levels of its shard.
    pub fn restore(
        &mut self,
        saved: &SavedKey,
        is_kept: bool,
        cx: &mut Context,
    ) -> Result<(), Invalid> {
        let (id, now, shard) = (saved.key, cx.now, self.rules.shard(saved.key));
        if !(is_kept && self.is_stored()) {
            return stored::load(saved, &self.rules.base, now).map(drop);
        }
        let rule = Key::open(self, id, true, cx).rule;
        let Some(level) = stored::load(saved, &rule, now)? else { return Ok(()) };
        self.adopt(id, &level, Adopt::Merge, cx.routes.shards[shard] == Route::Owner, now, cx)
    }

    fn adopt(
        &mut self,
        id: KeyId,
        level: &wire::Level,
        how: Adopt,
        passes_on: bool,
        sent: Clock,
        cx: &mut Context,
    ) -> Result<(), Invalid> {
        let mut key = Key::open(self, id, true, cx);
        key.adopt(level, how, sent)?;
        if passes_on {
            key.replicate(false);
        }
        let (shard, memory, route) = (key.shard_number, key.rules.memory(&key.rule), key.route);
        drop(key);
        let copies = &self.shards[shard].copies;
        let Some(at) = copies.records.find(id) else { return Ok(()) };
        let copy = &copies.records[at];
        let is_idle = !copies.has_news(at)
            && !copy.is(Flag::Listed)
            && copy.told(memory, cx.now.mono).is_none();
        if is_idle && self.spec().is_long && matches!(route, Route::ToOwner(_)) {
            // It could admit nothing, and the level says all that it does.
            self.shards[shard].remove_copy(id);
            return Ok(());
        }
        self.open(id, cx).adopt(level, how, sent)
    }

    pub fn drop_levels(&mut self, shard: usize, now: Clock) {
        if self.rules.is_shared() {
            self.shards[shard].drop_levels(now);
        }
    }

    /// Call it when the routes have changed, and often enough to keep leases from ending.
    pub fn renew_leases(&mut self, cx: &mut Context) {
        for key in self.held.keys().copied().collect::<Vec<_>>() {
            self.open(key, cx).renew_lease();
        }
    }

    pub fn release_requests(&mut self, out: &mut Output) {
        self.questions.release_all(out);
    }

    /// Drops one shard's idle keys. Called for each shard in turn.
    pub fn sweep(&mut self, shard: usize, routes: &Routes, now: Clock) {
        self.rules.base.remember_window(now.wall);
        let route = self.rules.route(shard, routes);
        let is_split = route == Route::Cut || !self.rules.fraction(routes).is_whole();
        self.shards[shard].sweep(&self.rules, route, is_split, now);
        self.questions.shrink();
        shrink(&mut self.held);
    }

    /// Drops a part of the shard that has the most of `victims`.
    pub fn evict(&mut self, victims: Victims, now: Clock) {
        if 2 * self.sharing_records(victims) > self.count(victims) {
            return self.sharing.iter_mut().for_each(|sharing| sharing.clear());
        }
        let Some(shard) = self.shards.iter_mut().max_by_key(|shard| shard.count(victims)) else {
            return;
        };
        self.counts.evictions += shard.evict(victims, &self.rules, now);
        self.hints.crowded_until = now.mono + self.rules.memory(&self.rules.base);
    }
}

#[inline(always)]
fn read(reading: &mut Reading, usage: &Usage, rule: &Rule, now: Clock) {
    reading.limit = rule.limit;
    reading.remaining = if rule.limit == 0 { 0 } else { usage.left(rule, now) };
    reading.reset = usage.reset(rule, now).into();
}
