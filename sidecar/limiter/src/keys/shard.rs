//! One limit's keys in one shard. No scan holds the limiter's lock for more than one shard.

use std::collections::VecDeque;

use super::copies::{Copies, has_news};
use super::records::{Extras, Flag, PartitionCount, Record};
use super::rules::{Growth, Rules};
use super::table::Table;
use crate::KeyId;
use crate::hash::Seed;
use crate::routes::Route;
use crate::time::{Clock, HOUR, SECOND};
use crate::usage::{Debt, Rule, Usage};

/// One eviction takes this part of a shard, so that its cost is spread over many new keys.
const EVICTED_PART: usize = 8;

pub(super) struct Shard {
    /// What the owner has counted: on the owner itself, and on its replicas.
    pub levels: Table<Record>,
    /// This pod's estimates of keys that it does not own.
    pub copies: Copies,
    pub extras: Table<Extras>,
    pub partitioned: Table<PartitionCount>,
    /// Levels that the replicas have yet to be sent.
    pub changed: VecDeque<KeyId>,
    /// Copies that the owner has yet to hear from.
    pub owing: VecDeque<KeyId>,
    /// Heap memory that the records own.
    pub heap_bytes: usize,
    /// How many levels and copies are of verified keys. It is exact after each sweep or eviction.
    pub verified: usize,
}

/// What an eviction may take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Victims {
    /// Copies with no debt, and partition counts. No usage is lost with them.
    Cached,
    /// Keys that a client could have invented.
    Unverified,
    Any,
}

impl Shard {
    pub fn new(seed: &Seed) -> Self {
        Self {
            levels: Table::new(seed),
            copies: Copies::new(seed),
            extras: Table::new(seed),
            partitioned: Table::new(seed),
            changed: VecDeque::new(),
            owing: VecDeque::new(),
            heap_bytes: 0,
            verified: 0,
        }
    }

    pub fn bytes(&self) -> usize {
        let tables = self.levels.bytes()
            + self.copies.bytes()
            + self.extras.bytes()
            + self.partitioned.bytes();
        let lists = (self.changed.capacity() + self.owing.capacity()) * size_of::<KeyId>();
        tables + lists + self.heap_bytes
    }

    #[inline(always)]
    pub fn records(&self, are_copies: bool) -> &Table<Record> {
        if are_copies { &self.copies.records } else { &self.levels }
    }

    #[inline(always)]
    pub fn records_mut(&mut self, are_copies: bool) -> &mut Table<Record> {
        if are_copies { &mut self.copies.records } else { &mut self.levels }
    }

    #[inline]
    pub fn rule(&self, key: KeyId, rules: &Rules, now: Clock) -> Rule {
        rule_of(key, &self.extras, rules, now)
    }

    /// Moves a key's buckets from one rule to another.
    pub fn rebase(&mut self, key: KeyId, old: &Rule, new: &Rule, now: Clock) {
        let copy = self.copies.records.get_mut(key).map(|copy| &mut copy.usage);
        let partitioned = self.partitioned.get_mut(key).map(|count| &mut count.usage);
        let level = self.levels.get_mut(key).map(|level| &mut level.usage);
        [level, copy, partitioned]
            .into_iter()
            .flatten()
            .for_each(|usage| usage.rebase(old, new, now));
    }

    pub fn growth(&self, key: KeyId) -> Option<Growth> {
        self.extras.get(key)?.growth.as_deref().copied()
    }

    /// Drops the records of idle keys. `is_split` says whether a partition is dividing the limit.
    pub fn sweep(&mut self, rules: &Rules, route: Route, is_split: bool, now: Clock) {
        let extras = &self.extras;
        let matters = |record: &mut Record| {
            let rule = rule_of(record.key, extras, rules, now);
            if record.told(HOUR, now.mono).is_none() {
                record.forget_told();
            }
            let told = record.told(rules.memory(&rule), now.mono);
            let growth = extras.get(record.key).and_then(|extras| extras.growth.as_deref());
            let is_busy = record.is(Flag::Listed)
                || told.is_some_and(|left| left < rule.capacity / 2)
                || extras.get(record.key).is_some_and(|extras| extras.blocked_until > now.mono);
            let is_used = record.usage.used(&rule, now) > 0
                || growth.is_some_and(|growth| rules.is_growing(growth, now.mono));
            (is_busy, is_used)
        };
        self.levels.retain(|level| matters(level) != (false, false));
        self.copies.retain(|copy, has_news| {
            let (is_busy, is_used) = matters(copy);
            let adds_to_level = match route {
                Route::Owner => false,
                Route::ToOwner(_) => self.levels.find(copy.key).is_none(),
                _ => true,
            };
            has_news || is_busy || (is_used && adds_to_level)
        });
        self.partitioned.retain(|count| {
            is_split && count.usage.used(&rule_of(count.key, extras, rules, now), now) > 0
        });
        self.tidy(now);
    }

    /// About how many records an eviction of `victims` could choose from.
    pub fn count(&self, victims: Victims) -> usize {
        let all = self.levels.len() + self.copies.records.len();
        match victims {
            Victims::Cached => {
                self.copies.records.len().saturating_sub(self.owing.len()) + self.partitioned.len()
            }
            Victims::Unverified => all.saturating_sub(self.verified),
            Victims::Any => all,
        }
    }

    /// Drops the least spent of `victims`. Gives how many had usage that is lost with them.
    pub fn evict(&mut self, victims: Victims, rules: &Rules, now: Clock) -> u64 {
        let extras = &self.extras;
        let spent = |key, usage: &Usage| {
            let is_blocked = extras.get(key).is_some_and(|extras| extras.blocked_until > now.mono);
            (
                if is_blocked {
                    u64::MAX
                } else {
                    usage.used(&rule_of(key, extras, rules, now), now)
                },
                key,
            )
        };
        let weigh = |record: &Record, is_cached: bool| {
            let may_go = match victims {
                Victims::Cached => is_cached,
                Victims::Unverified => !record.is(Flag::Verified),
                Victims::Any => true,
            };
            may_go.then(|| spent(record.key, &record.usage))
        };
        let levels = self.levels.iter().map(|level| weigh(level, false));
        let copies = self.copies.iter().map(|(copy, debt)| weigh(copy, !has_news(copy, debt)));
        let partitioned = self.partitioned.iter().map(|count| Some(spent(count.key, &count.usage)));
        let mut weights: Vec<_> = levels.chain(copies).chain(partitioned).flatten().collect();
        let mut lost = 0;
        if !weights.is_empty() {
            let part = if victims == Victims::Cached { 2 } else { EVICTED_PART };
            let place = weights.len() / part;
            let heaviest = *weights.select_nth_unstable(place).1;
            let mut stays = |weight: Option<(u64, KeyId)>, is_loss: bool| {
                let gone = weight.filter(|weight| *weight <= heaviest);
                lost += u64::from(is_loss && gone.is_some_and(|(spent, _)| spent > 0));
                gone.is_none()
            };
            self.levels.retain(|level| stays(weigh(level, false), true));
            self.copies.retain(|copy, has_news| stays(weigh(copy, !has_news), has_news));
            self.partitioned.retain(|count| stays(Some(spent(count.key, &count.usage)), false));
        }
        self.tidy(now);
        lost
    }

    pub fn remove_copy(&mut self, key: KeyId) -> Option<(Record, Debt)> {
        let (copy, debt) = self.copies.remove(key)?;
        self.heap_bytes =
            self.heap_bytes.saturating_sub(copy.usage.heap_bytes() + debt.heap_bytes());
        self.verified -= usize::from(copy.is(Flag::Verified));
        Some((copy, debt))
    }

    pub fn drop_levels(&mut self, now: Clock) {
        if !self.levels.is_empty() {
            self.levels.retain(|_| false);
            self.tidy(now);
        }
    }

    /// After removals: drops the extras and list entries of the removed keys, and recounts.
    fn tidy(&mut self, now: Clock) {
        let Self { levels, copies, extras, partitioned, changed, owing, .. } = self;
        extras.retain(|extras| {
            let is_held = levels.find(extras.key).or(copies.records.find(extras.key)).is_some();
            is_held && (extras.expire(SECOND, now.mono) || extras.is_lasting())
        });
        changed.retain(|key| levels.find(*key).is_some());
        changed.shrink_to_fit();
        owing.retain(|key| copies.records.find(*key).is_some());
        owing.shrink_to_fit();
        let records = levels.iter().chain(copies.records.iter());
        self.heap_bytes = records.clone().map(|record| record.usage.heap_bytes()).sum::<usize>()
            + copies.iter().map(|(_, debt)| debt.heap_bytes()).sum::<usize>()
            + extras.iter().map(Extras::heap_bytes).sum::<usize>()
            + partitioned.iter().map(|count| count.usage.heap_bytes()).sum::<usize>();
        self.verified = records.filter(|record| record.is(Flag::Verified)).count();
    }
}

#[inline]
fn rule_of(key: KeyId, extras: &Table<Extras>, rules: &Rules, now: Clock) -> Rule {
    let extras = extras.get(key);
    let growth = extras.and_then(|extras| extras.growth.as_deref());
    rules.of(key, extras.and_then(|extras| extras.amount), growth, now)
}
