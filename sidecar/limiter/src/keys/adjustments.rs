//! A key's own amount, which its charges bring, and its resets, which the config brings.
//!
//! Each pod empties a key when its config first has a reset's stamp. Every level says which stamp it
//! was counted under, so that usage from before cannot come back from a peer or the ledger.

use super::key::Key;
use super::level::Adopt;
use super::rules::Rules;
use super::shard::Shard;
use crate::KeyId;
use crate::time::{Clock, Time};
use crate::usage::Usage;

impl Shard {
    pub fn amount(&self, key: KeyId) -> Option<u64> {
        self.extras.get(key)?.amount
    }

    /// The stamp that the key's count comes after.
    pub fn reset_stamp(&self, key: KeyId, rules: &Rules, now: Clock) -> u64 {
        let heard = self.extras.get(key).map_or(0, |extras| extras.reset_stamp);
        heard.max(rules.adjusted(key, now).reset_stamp)
    }

    /// Empties the key, and ends the block that a refusal began. What this pod owes on it stays
    /// owed, as it may be from after the owner's reset.
    pub fn reset(&mut self, key: KeyId, stamp: u64, rules: &Rules, now: Clock) {
        let rule = self.rule(key, rules, now);
        if let Some(extras) = self.extras.get_mut(key) {
            (extras.blocked_until, extras.held_until) = (Time::AT_ONCE, Time::AT_ONCE);
            if extras.reset_stamp >= stamp {
                return;
            }
        }
        // Slots in use cannot be forgotten.
        if rule.is_leased() {
            return;
        }
        if let Some(level) = self.levels.get_mut(key) {
            level.usage = Usage::new(rule.algorithm);
        }
        if let Some(copy) = self.copies.records.get_mut(key) {
            copy.usage = Usage::new(rule.algorithm);
            copy.forget_told();
        }
        self.partitioned.remove(key);
    }
}

impl Key<'_> {
    #[inline(always)]
    pub(super) fn amount(&self) -> Option<u64> {
        self.extras().and_then(|extras| extras.amount)
    }

    /// Makes `amount` the key's own limit, and keeps its usage.
    #[inline(always)]
    pub fn set_amount(&mut self, amount: Option<u64>) {
        if self.amount() != amount {
            self.change_amount(amount);
        }
    }

    fn change_amount(&mut self, amount: Option<u64>) {
        let old = self.rule;
        self.extras_mut().amount = amount;
        self.rule = self.shard.rule(self.id, self.rules, self.now);
        self.shard.rebase(self.id, &old, &self.rule, self.now);
    }

    /// Whether a level with this stamp was counted before a reset that this pod has been given.
    pub(super) fn is_outdated(&self, stamp: u64) -> bool {
        stamp < self.rules.adjusted(self.id, self.now).reset_stamp
    }

    /// Call it before a level with this stamp is adopted.
    pub(super) fn note_reset(&mut self, stamp: u64, how: Adopt) {
        let mine = self.extras().map_or(0, |extras| extras.reset_stamp);
        if stamp == mine {
            return;
        }
        let is_replaced =
            how == Adopt::Replace || self.record().usage.used(&self.rule, self.now) == 0;
        self.extras_mut().reset_stamp = if is_replaced { stamp } else { stamp.min(mine) };
    }
}
