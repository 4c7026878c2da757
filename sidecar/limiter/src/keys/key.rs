//! One key, opened for one operation. Every change to a key's count goes through here.

use super::counts::Counts;
use super::output::{Context, Event, Outbox, Output};
use super::questions::Questions;
use super::records::{Extras, Flag, Record};
use super::rules::{Growth, Rules};
use super::shard::Shard;
use super::sharing::Sharing;
use super::{Hints, Limit};
use crate::hash::Map;
use crate::routes::{Route, Routes};
use crate::time::{Clock, Nanos, ROUND, Time};
use crate::usage::{Debt, Rule, Spend, Usage};
use crate::{Charge, KeyId, Reading, wire};

/// On a shorter period, losing a round of a small limit's calls to a crash matters little.
const REPLICATE_AT_ONCE_FROM: Nanos = Nanos::seconds(60);

/// The most keys of one limit that wait to be looked up in the ledger.
const MAX_NEW_KEYS: usize = 2048;

pub(crate) struct Key<'a> {
    pub(super) id: KeyId,
    pub(super) rule: Rule,
    pub(super) route: Route,
    pub(super) now: Clock,
    pub(super) shard_number: usize,
    pub(super) is_copy: bool,
    /// The indices of its level or copy, and of its extras, in the shard's tables.
    pub(super) at: usize,
    extras: Option<usize>,
    heap_bytes: usize,
    pub(super) shard: &'a mut Shard,
    pub(super) rules: &'a Rules,
    pub(super) routes: &'a Routes,
    pub(super) hints: &'a mut Hints,
    pub(super) outbox: &'a mut Outbox,
    pub(super) questions: &'a mut Questions,
    pub(super) sharing: &'a mut Option<Box<Sharing>>,
    counts: &'a mut Counts,
    held: &'a mut Map<KeyId, u64>,
    pub(super) out: &'a mut Output,
}

impl<'a> Key<'a> {
    /// Opens the level on the key's owner or `as_replica`, and otherwise this pod's copy.
    #[inline(always)]
    pub(super) fn open(
        limit: &'a mut Limit,
        id: KeyId,
        as_replica: bool,
        cx: &'a mut Context,
    ) -> Self {
        let (mut key, is_new) = Self::find(limit, id, as_replica, cx);
        key.prepare(is_new, as_replica);
        key
    }

    /// Runs `act` on the charge's key. Unlike [`Self::open`] it never moves the key, which is large.
    #[inline(always)]
    pub fn with<T>(
        limit: &'a mut Limit,
        charge: &Charge,
        cx: &'a mut Context,
        act: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let (ref mut key, is_new) = Self::find(limit, charge.key, false, cx);
        key.prepare(is_new, false);
        key.verify(charge.verified);
        key.set_amount(charge.amount);
        act(key)
    }

    /// Also says whether the key's record had to be made.
    #[inline(always)]
    fn find(
        limit: &'a mut Limit,
        id: KeyId,
        as_replica: bool,
        cx: &'a mut Context,
    ) -> (Self, bool) {
        let Limit { rules, shards, hints, outbox, questions, sharing, counts, held, .. } = limit;
        let shard_number = rules.shard(id);
        let (shard, route) = (&mut shards[shard_number], rules.route(shard_number, cx.routes));
        let is_copy = !as_replica && route != Route::Owner;
        let found = shard.records(is_copy).find(id);
        let extras = shard.extras.find(id);
        let at = found.unwrap_or_else(|| insert(shard, id, is_copy, rules));
        let key = Self {
            id,
            rule: rules.base,
            route,
            now: cx.now,
            shard_number,
            is_copy,
            at,
            extras,
            heap_bytes: 0,
            shard,
            rules,
            routes: cx.routes,
            hints,
            outbox,
            questions,
            sharing,
            counts,
            held,
            out: cx.out,
        };
        (key, found.is_none())
    }

    /// Brings the key's rule and record up to date.
    #[inline(always)]
    fn prepare(&mut self, is_new: bool, as_replica: bool) {
        let is_owner = self.route == Route::Owner;
        if self.amount().is_some() || self.rules.is_overridden(self.id) {
            self.rule = self.rules.stated(self.id, self.amount(), self.now);
        }
        match is_new {
            true => self.note_new(),
            false => self.heap_bytes = self.heap_bytes(),
        }
        if self.rules.spec.is_long && is_owner && !as_replica {
            self.list_if_unrestored(is_new);
        }
        if self.rules.spec.ramp.is_some()
            || self.extras().is_some_and(|extras| extras.growth.is_some())
        {
            self.follow_ramp(self.shard.growth(self.id));
        }
        if self.rule.is_leased() {
            let mine = self.held.get(&self.id).copied().unwrap_or(0);
            if let Usage::Slots(leases) = &mut self.record_mut().usage {
                leases.mine = mine;
            }
        }
        if is_owner && !self.shard.copies.records.is_empty() {
            self.absorb_copy();
        }
    }

    fn note_new(&mut self) {
        self.out.grown += size_of::<Record>();
        let level = self.shard.levels.get(self.id);
        let is_verified = level.is_some_and(|level| level.is(Flag::Verified));
        self.verify(is_verified || self.rules.is_overridden(self.id));
    }

    /// A key that finds the list full is listed when it is next used.
    #[inline]
    fn list_if_unrestored(&mut self, is_new: bool) {
        if (is_new || self.record().is(Flag::Unrestored)) && self.rules.is_shared() {
            let is_full = self.hints.new_keys.len() == MAX_NEW_KEYS;
            self.hints.new_keys.extend((!is_full).then_some(self.id));
            self.record_mut().set(Flag::Unrestored, is_full);
        }
    }

    /// On becoming the owner, what this pod owed on a key goes straight into its level.
    fn absorb_copy(&mut self) {
        let Some((copy, mut debt)) = self.shard.remove_copy(self.id) else { return };
        self.verify(copy.is(Flag::Verified));
        let (rule, now, is_late) = (self.rule, self.now, copy.is(Flag::Late));
        if is_late {
            debt.forgive_refilled(&copy.usage, &rule, now);
        }
        debt.apply(is_late, &mut self.record_mut().usage, &rule, now);
        if rule.is_leased() {
            self.record_mut().usage.merge(copy.usage, &rule, now);
        }
        self.propagate(None);
    }

    /// Takes `growth` as the key's place on the ramp, or what follows from it by now.
    pub(super) fn follow_ramp(&mut self, growth: Option<Growth>) {
        let stated = self.rules.stated(self.id, self.amount(), self.now);
        let growth = self.rules.grown(&stated, growth, self.route.decides_here(), self.now.mono);
        let old = self.shard.rule(self.id, self.rules, self.now);
        self.rule = self.rules.of(self.id, self.amount(), growth.as_ref(), self.now);
        self.shard.rebase(self.id, &old, &self.rule, self.now);
        match (&mut self.extras_mut().growth, growth) {
            (Some(stored), Some(growth)) => **stored = growth,
            (stored, growth) => *stored = growth.map(Box::new),
        }
    }

    #[inline(always)]
    pub(super) fn record(&self) -> &Record {
        &self.shard.records(self.is_copy)[self.at]
    }

    #[inline(always)]
    pub(super) fn record_mut(&mut self) -> &mut Record {
        &mut self.shard.records_mut(self.is_copy)[self.at]
    }

    #[inline(always)]
    pub(super) fn usage_mut(&mut self) -> (&mut Usage, &Rule) {
        (&mut self.shard.records_mut(self.is_copy)[self.at].usage, &self.rule)
    }

    #[inline(always)]
    pub(super) fn debt(&self) -> Option<&Debt> {
        self.is_copy.then(|| self.shard.copies.debt(self.at))
    }

    /// `None` for a level.
    #[inline(always)]
    pub(super) fn copy_and_debt(&mut self) -> Option<(&mut Record, &mut Debt, &Rule)> {
        if !self.is_copy {
            return None;
        }
        let (copy, debt) = self.shard.copies.with_debt(self.at, &mut self.out.grown);
        Some((copy, debt, &self.rule))
    }

    #[inline(always)]
    pub(super) fn extras(&self) -> Option<&Extras> {
        self.extras.map(|at| &self.shard.extras[at])
    }

    pub(super) fn extras_mut(&mut self) -> &mut Extras {
        let at = *self.extras.get_or_insert_with(|| {
            self.out.grown += size_of::<Extras>();
            self.shard.extras.insert(Extras { key: self.id, ..Extras::default() })
        });
        &mut self.shard.extras[at]
    }

    #[inline(always)]
    fn heap_bytes(&self) -> usize {
        self.record().usage.heap_bytes()
            + self.debt().map_or(0, Debt::heap_bytes)
            + self.extras().map_or(0, Extras::heap_bytes)
    }

    #[inline]
    pub fn verify(&mut self, is_verified: bool) {
        if is_verified && !self.record_mut().set(Flag::Verified, true) {
            self.shard.verified += 1;
        }
    }

    /// Whether no other pod has any part in the key.
    #[inline]
    pub(super) fn is_alone(&self) -> bool {
        self.route == Route::Owner && (self.routes.members == 1 || !self.rules.is_shared())
    }

    #[inline(always)]
    pub(super) fn left(&self) -> u64 {
        self.record().usage.left(&self.rule, self.now)
    }

    #[inline]
    pub(super) fn blocked_for(&self) -> Nanos {
        self.extras().map_or(Nanos::ZERO, |extras| extras.blocked_until - self.now.mono)
    }

    pub(super) fn block(&mut self, until: Time) {
        let extras = self.extras_mut();
        extras.blocked_until = extras.blocked_until.max(until);
    }

    pub(super) fn end_premature_block(&mut self) {
        if self.rules.spec.refunds_end_block && self.extras.is_some() {
            self.extras_mut().blocked_until = Time::AT_ONCE;
        }
    }

    #[inline(always)]
    pub fn read(&self, reading: &mut Reading) {
        super::read(reading, &self.record().usage, &self.rule, self.now);
        let adjusted = self.rules.adjusted(self.id, self.now);
        reading.reset_stamp = adjusted.reset_stamp;
        if !adjusted.blocked_for.is_zero() {
            (reading.remaining, reading.reset) = (0, adjusted.blocked_for.into());
        }
    }

    /// Applies a charge or a refund unconditionally.
    pub fn adjust(&mut self, spend: Spend) {
        self.apply(spend, self.now);
        self.propagate(Some(spend));
    }

    /// Puts a spend into the count. `spender` is a reading of the clocks of the pod that made it.
    pub(super) fn apply(&mut self, spend: Spend, spender: Clock) {
        let (rule, now) = (self.rule, self.now);
        let fraction = match self.route {
            Route::Cut => self.routes.own_share(),
            _ => self.rules.fraction(self.routes),
        };
        self.count_ramp_and_partition(spend, fraction);
        let usage = &mut self.record_mut().usage;
        let before = usage.reset(&rule, now);
        spend.apply(usage, &rule, spender, now);
        if spend.amount >= 0 {
            return;
        }
        let gained = before - usage.reset(&rule, now);
        self.hints.has_refunds = true;
        self.end_premature_block();
        if self.extras.is_some() {
            self.extras_mut().held_until = Time::AT_ONCE;
        }
        if !gained.is_zero() && fraction.is_whole() && self.route.decides_here() {
            self.advance_bookings(gained, spend.at);
        }
    }

    fn advance_bookings(&mut self, by: Nanos, after: Time) {
        let Some(bookings) = self.extras.and_then(|at| self.shard.extras[at].bookings.as_ref())
        else {
            return;
        };
        let (limit, key, now) = (self.rules.spec.id, self.id, self.now.mono);
        for &(pod, _) in bookings.pods.iter().filter(|(_, last)| *last > now) {
            if pod == self.routes.me {
                self.out.events.push_back(Event::Advance { limit, key, by, after });
            } else {
                let advance = wire::Advance { by: by.0, after: (after - now).0 };
                self.outbox.advances.push((pod, key, advance));
                self.out.wake_at(Time::AT_ONCE);
            }
        }
    }

    /// Passes a local change on: the owner replicates its level, and any other pod owes `spend`.
    #[inline(always)]
    pub(super) fn propagate(&mut self, spend: Option<Spend>) {
        self.note_fullest();
        if !self.is_alone() {
            self.tell_peers(spend);
        }
    }

    fn tell_peers(&mut self, spend: Option<Spend>) {
        if self.route == Route::Owner {
            // A crash loses a round of changes, which may be all of a small limit.
            let is_urgent = !self.has_allowance(1)
                && !self.rule.is_leased()
                && (self.rule.per >= REPLICATE_AT_ONCE_FROM || self.left() == 0);
            self.replicate(is_urgent);
        } else if let Some(spend) = spend {
            self.owe(spend);
        }
        self.announce_if_low();
    }

    #[inline(always)]
    pub(super) fn note_fullest(&mut self) {
        if self.rule.is_quota() && !self.is_copy {
            let used = self.record().usage.used(&self.rule, self.now);
            let window = self.rule.span(self.now.wall).index;
            self.counts.note_used(self.id, used, self.rule.limit, window);
        }
    }

    #[inline]
    pub(super) fn replicate(&mut self, is_urgent: bool) {
        if !self.record_mut().set(Flag::Listed, true) {
            self.shard.changed.push_back(self.id);
            self.outbox.changed.listed.insert(self.shard_number);
            self.out.round_by(self.now.mono + ROUND);
        }
        if is_urgent {
            self.outbox.changed.due.insert(self.shard_number);
            self.out.wake_at(Time::AT_ONCE);
        }
    }

    /// Lets nothing pass until `until`, on any pod.
    pub fn pause(&mut self, until: Time) {
        self.block(until);
        self.spread_block(true);
    }

    /// Tells other pods of a block. Unless it `tells_all`, those with no allowance learn of it when
    /// they ask.
    pub(super) fn spread_block(&mut self, tells_all: bool) {
        if self.is_alone() {
            return;
        }
        if self.route.decides_here() && (tells_all || self.has_allowance(1)) {
            self.announce();
        }
        if self.route == Route::Owner {
            self.replicate(true);
        } else {
            self.record_mut().set(Flag::Paused, true);
            self.report(true);
        }
    }

    pub(super) fn announce(&mut self) {
        self.outbox.announcements.push(self.id);
        self.out.wake_at(Time::AT_ONCE);
    }
}

/// A new copy starts from this pod's replica, if it has one.
fn insert(shard: &mut Shard, id: KeyId, is_copy: bool, rules: &Rules) -> usize {
    let level = shard.levels.get(id).map(|level| level.usage.clone());
    let record = Record::new(id, level.unwrap_or_else(|| Usage::new(rules.base.algorithm)));
    shard.records_mut(is_copy).insert(record)
}

impl Drop for Key<'_> {
    /// Brings the count of memory and the ledger of this pod's slots up to date.
    #[inline(always)]
    fn drop(&mut self) {
        let heap_bytes = self.heap_bytes();
        if heap_bytes != self.heap_bytes {
            self.shard.heap_bytes =
                (self.shard.heap_bytes + heap_bytes).saturating_sub(self.heap_bytes);
            self.out.grown += heap_bytes.saturating_sub(self.heap_bytes);
        }
        if let Usage::Slots(leases) = &self.record().usage {
            note_held(self.held, self.id, leases.mine);
        }
    }
}

/// Out of line, so that dropping a key with no slots stays small.
#[inline(never)]
fn note_held(held: &mut Map<KeyId, u64>, id: KeyId, slots: u64) {
    match slots {
        0 => held.remove(&id),
        _ => held.insert(id, slots),
    };
}
