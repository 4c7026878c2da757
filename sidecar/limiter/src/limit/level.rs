//! A key's whole state, to and from the wire.

use super::{Context, Limit};
use crate::time::{CENTURY, DAY, nanos};
use crate::usage::{Slots, Usage};
use crate::{Algorithm, KeyId, Now, PodId, wire};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Adopt {
    /// It is the arbiter's.
    Replace,
    /// It is someone else's: keep whichever has less left.
    Merge,
}

impl Limit {
    pub fn level(&self, key: KeyId, cx: &Context) -> wire::Level {
        match self.table.get(key) {
            Some(slot) => self.level_of(key, &slot.usage, cx),
            None => self.level_of(key, &Usage::new(self.base.algorithm), cx),
        }
    }

    fn level_of(&self, key: KeyId, usage: &Usage, cx: &Context) -> wire::Level {
        wire::Level {
            blocked: self.marks.blocked_for(key, cx.now),
            growth: self.growth.get(&key).map(|growth| growth.to_wire(cx.now)),
            ..usage.to_wire(&self.rule(key), cx.routes.me, cx.now)
        }
    }

    /// No more than `to` needs.
    pub fn level_for(&self, to: PodId, key: KeyId, cx: &Context) -> wire::Level {
        let mut level = self.level(key, cx);
        if self.base.algorithm == Algorithm::Concurrent
            && cx.routes.backup(self.spec.id, key) != Some(to)
        {
            Slots::summarize(&mut level, to);
        }
        level
    }

    pub fn shard_len(&self, shard: usize) -> usize {
        self.table.shard(shard).len()
    }

    /// One key of a snapshot, unless it has nothing to tell. If `reports_follow`, it leaves out what
    /// this pod owes, which would otherwise be counted twice.
    pub fn snapshot(
        &self,
        shard: usize,
        at: usize,
        reports_follow: bool,
        cx: &Context,
    ) -> Option<(KeyId, wire::Level)> {
        let slot = self.table.shard(shard).get(at)?;
        let (key, rule) = (slot.key, self.rule(slot.key));
        if !self.has_usage(slot, &rule, cx.now) {
            return None;
        }
        let mut usage = slot.usage.clone();
        for spends in self.accounts.owed(key).rev().filter(|_| reports_follow) {
            spends.undo(&mut usage, &rule, cx.now);
        }
        Some((key, self.level_of(key, &usage, cx)))
    }

    /// Takes a level written at `sent`, plus what this pod owes. False if it is impossible.
    pub(super) fn set_level(
        &mut self,
        key: KeyId,
        level: &wire::Level,
        how: Adopt,
        sent: Now,
        cx: &mut Context,
    ) -> bool {
        let now = cx.now;
        let longest_block = nanos(self.spec.block_for).max(DAY);
        if level.blocked > longest_block || level.growth.is_some_and(|growth| growth.age > CENTURY)
        {
            return false;
        }
        if Usage::is_absurd(level, &self.stated_rule(key)) {
            return false;
        }
        let (place, _) = self.open(key, cx);
        if let Some(growth) = &level.growth {
            self.adopt_growth(place, growth, how, sent, now);
        }
        let rule = self.rule(key);
        let Some(mut usage) = Usage::from_wire(level, &rule, cx.routes.me, sent) else {
            return false;
        };
        self.accounts.forgive_refilled(key, &self.table[place].usage, &rule, now);
        for spends in self.accounts.owed(key) {
            spends.apply(&mut usage, &rule, now);
        }
        let arbitrates = self.arbitrates(key, cx.routes);
        let slot = &mut self.table[place];
        let expected = slot.usage.left(&rule, now);
        match how {
            Adopt::Replace => slot.usage.replace(usage),
            Adopt::Merge => slot.usage.merge(usage, &rule, now),
        }
        if !arbitrates && rule.same_window(sent.wall, now.wall) {
            self.note_told(place, &rule, expected, now);
        } else if !arbitrates {
            // While the two clocks are in different windows, the copy says nothing about room.
            slot.tell(0, now);
        }
        if rule.is_window() && how == Adopt::Replace {
            self.clocks_differ = sent.wall.abs_diff(now.at(sent.mono).wall) > rule.per / 64;
        }
        if level.blocked > 0 {
            self.marks.block(key, sent.mono + level.blocked);
        }
        if rule.algorithm == Algorithm::FixedWindow {
            self.note_fullest(place, now);
        }
        true
    }

    /// Frees the slots of a pod that has left or restarted.
    pub fn forget_holder(&mut self, pod: PodId) {
        if self.base.algorithm == Algorithm::Concurrent {
            for slot in self.table.iter_mut() {
                if let Usage::Slots(slots) = &mut slot.usage {
                    slots.forget(pod);
                }
            }
        }
    }
}
