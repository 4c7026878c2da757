//! A key's whole state, to and from the wire.

use super::key::Key;
use super::records::{Flag, Record};
use super::rules::{Growth, Rules};
use super::shard::Shard;
use crate::time::{Clock, DAY, Nanos};
use crate::usage::{Leases, Usage};
use crate::{PodId, wire};

/// A peer's message holds a value that no correct peer could have written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Invalid;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Adopt {
    /// It comes from the pod that decides.
    Replace,
    /// Keep whichever has less left.
    Merge,
}

pub(super) fn to_wire(
    record: &Record,
    shard: &Shard,
    rules: &Rules,
    me: PodId,
    now: Clock,
) -> wire::Level {
    let extras = shard.extras.get(record.key);
    let growth = extras.and_then(|extras| extras.growth.as_deref());
    let amount = extras.and_then(|extras| extras.amount);
    wire::Level {
        blocked: extras.map_or(0, |extras| (extras.blocked_until - now.mono).0),
        growth: growth.map(|growth| growth.to_wire(now.mono)),
        verified: record.is(Flag::Verified),
        amount,
        reset: shard.reset_stamp(record.key, rules, now),
        ..record.usage.to_wire(&rules.of(record.key, amount, growth, now), me, now)
    }
}

impl Key<'_> {
    pub(super) fn level(&self) -> wire::Level {
        to_wire(self.record(), self.shard, self.rules, self.routes.me, self.now)
    }

    /// For the copy of the pod `to`, which needs no list of other pods' leases.
    pub fn level_for(&self, to: PodId) -> wire::Level {
        let mut level = self.level();
        if self.rule.is_leased() {
            Leases::summarize(&mut level, to);
        }
        level
    }

    pub(super) fn check_block(&self, time: u64) -> Result<Nanos, Invalid> {
        let longest = Nanos::from(self.rules.spec.block_for).max(DAY);
        Some(Nanos(time)).filter(|time| *time <= longest).ok_or(Invalid)
    }

    /// Takes a level written at `sent`. A copy adds to it what this pod owes.
    pub(super) fn adopt(
        &mut self,
        level: &wire::Level,
        how: Adopt,
        sent: Clock,
    ) -> Result<(), Invalid> {
        let (blocked, me, now) = (self.check_block(level.blocked)?, self.routes.me, self.now);
        // The pod that decides goes by its own count until it too has the reset, so a copy follows it.
        let is_outdated = self.is_outdated(level.reset);
        if is_outdated && (how == Adopt::Merge || !self.is_copy) {
            return Ok(());
        }
        if how == Adopt::Replace || self.amount().is_none() {
            self.set_amount(level.amount);
        }
        if let Some(theirs) = level.growth.map(|growth| Growth::from_wire(growth, sent.mono)) {
            let stated = self.rules.stated(self.id, level.amount, now);
            Usage::from_wire(level, &stated, me, sent).ok_or(Invalid)?;
            let is_further =
                |mine: Growth| (mine.ceiling, mine.spent) < (theirs.ceiling, theirs.spent);
            if how == Adopt::Replace || self.shard.growth(self.id).is_none_or(is_further) {
                self.follow_ramp(Some(theirs));
            }
        }
        let rule = self.rule;
        let mut usage = Usage::from_wire(level, &rule, me, sent).ok_or(Invalid)?;
        if self.is_copy
            && let Some(open) = self.questions.open(self.id)
        {
            open.debt.apply(open.is_late, &mut usage, &rule, now);
        }
        if self.debt().is_some_and(|debt| !debt.is_empty())
            && let Some((copy, debt, _)) = self.copy_and_debt()
        {
            let is_late = copy.is(Flag::Late);
            if is_late {
                debt.forgive_refilled(&copy.usage, &rule, now);
            }
            debt.apply(is_late, &mut usage, &rule, now);
        }
        self.note_reset(level.reset, how);
        match how {
            Adopt::Replace => self.record_mut().usage.replace(usage),
            Adopt::Merge => self.record_mut().usage.merge(usage, &rule, now),
        }
        if !blocked.is_zero() && !is_outdated {
            self.block(sent.mono + blocked);
        } else if how == Adopt::Replace && blocked.is_zero() && !self.record().is(Flag::Paused) {
            self.end_premature_block();
        }
        self.verify(level.verified);
        self.note_fullest();
        Ok(())
    }

    /// Adopts a level from the pod that decides, and bases this pod's allowance on it.
    pub(super) fn adopt_from_decider(
        &mut self,
        level: &wire::Level,
        sent: Clock,
    ) -> Result<(), Invalid> {
        self.adopt(level, Adopt::Replace, sent)?;
        let (rule, now) = (self.rule, self.now);
        // While the two clocks are in different windows, the copy says nothing about room.
        let left = if rule.same_window(sent.wall, now.wall) { self.left() } else { 0 };
        self.record_mut().tell(left, now.mono);
        if self.is_outdated(level.reset) {
            self.record_mut().forget_told();
        }
        if rule.is_window() {
            self.hints.clocks_differ = sent.wall.abs_diff(now.at(sent.mono).wall) > rule.per.0 / 64;
        }
        Ok(())
    }

    /// A level that `from` sent to every pod.
    pub fn on_announcement(
        &mut self,
        from: PodId,
        level: &wire::Level,
        sent: Clock,
    ) -> Result<(), Invalid> {
        if self.route.remote() == Some(from) {
            self.adopt_from_decider(level, sent)?;
            self.follow_up();
        } else if self.is_copy {
            // Merged only into a copy. A stand-in's count includes its debts, which will also reach
            // the level as reports.
            self.adopt(level, Adopt::Merge, sent)?;
        }
        Ok(())
    }
}
