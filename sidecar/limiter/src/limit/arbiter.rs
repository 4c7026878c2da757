//! Answering other pods, and keeping them and the backup informed.

use super::judge::Ask;
use super::question::MAX_ASKS;
use super::spends::Spends;
use super::table::Place;
use super::{Adopt, Context, Limit, Ruling, Spend};
use crate::group::Route;
use crate::output::Event;
use crate::time::{DAY, ROUND, SECOND};
use crate::usage::{Rule, Usage};
use crate::wire::{self, ruling::Kind};
use crate::{Algorithm, KeyId, Now, PodId};

/// News that cannot wait for a pod to ask.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Notice {
    /// For every pod: the key has half of what some of them think, or less.
    Low(KeyId),
    /// For the backup, about a small limit.
    Replica(KeyId),
    /// For every pod that could admit it alone.
    Blocked(KeyId),
    /// For every pod.
    Paused(KeyId),
}

impl Limit {
    /// Follows every change to a key that did not come from its arbiter.
    #[inline]
    pub(super) fn record(
        &mut self,
        place: Place,
        rule: &Rule,
        spend: Option<Spend>,
        cx: &mut Context,
    ) {
        let key = self.table[place].key;
        if rule.algorithm == Algorithm::Concurrent {
            self.note_holding(place);
        }
        let route = self.route(key, cx.routes);
        if rule.algorithm == Algorithm::FixedWindow && self.arbitrates(key, cx.routes) {
            self.note_fullest(place, cx.now);
        }
        if route == Route::Alone {
            self.notices.clear();
            return;
        }
        if let Some(spend) = spend.filter(|_| route != Route::Arbiter) {
            self.owe(place, rule, spend, cx);
        }
        if matches!(route, Route::Arbiter | Route::StandIn) {
            self.mark_changed(key, cx);
            self.announce_if_low(place, rule, cx);
            // Here a round's worth of calls may be the whole quota.
            if spend.is_some()
                && rule.per >= 60 * SECOND
                && rule.algorithm != Algorithm::Concurrent
                && !self.has_allowance(rule, 1, cx.routes)
            {
                self.notices.push(Notice::Replica(key));
            }
        }
        if !self.notices.is_empty() {
            cx.out.wake_at(0);
        }
    }

    /// Puts a charge or a refund into the key's usage.
    pub(super) fn apply(&mut self, place: Place, rule: &Rule, spend: Spend, cx: &mut Context) {
        let (key, now) = (self.table[place].key, cx.now);
        let fraction = match self.route(key, cx.routes) {
            Route::Cut => cx.routes.own_share(),
            _ => self.fraction(cx.routes),
        };
        if !fraction.is_whole() {
            self.charge_share(place, rule, spend, fraction, now);
        }
        self.note_growth(key, spend.amount);
        let usage = &mut self.table[place].usage;
        if spend.amount >= 0 {
            return spend.apply(usage, rule, now);
        }
        let before = usage.reset(rule, now);
        spend.apply(usage, rule, now);
        let gained = before.saturating_sub(usage.reset(rule, now));
        self.has_refunds = true;
        self.marks.holds.remove(&key);
        if gained > 0 && fraction.is_whole() && self.arbitrates(key, cx.routes) {
            self.advance_bookings(key, gained, spend.at.mono, cx);
        }
    }

    fn advance_bookings(&mut self, key: KeyId, by: u64, after: u64, cx: &mut Context) {
        let Some(queue) = self.marks.queues.get(&key) else { return };
        for &(to, _) in queue.pods.iter().filter(|(_, last)| *last > cx.now.mono) {
            if to == cx.routes.me {
                cx.out.events.push_back(Event::Advance { limit: self.spec.id, key, by, after });
            } else {
                self.advances.push((to, key, wire::Advance { by, after: cx.now.until(after) }));
                cx.out.wake_at(0);
            }
        }
    }

    /// Any pod that is asked answers. One that is not the arbiter goes by its copy, and owes on
    /// what it was told. `None` if no honest pod could have written the question.
    pub fn answer(
        &mut self,
        from: PodId,
        key: KeyId,
        question: &wire::Question,
        sent: Now,
        cx: &mut Context,
    ) -> Option<wire::Answer> {
        let (rule, now) = (self.rule(key), cx.now);
        let spends = Spends::from_wire(question.spends.as_ref(), &rule, sent)?;
        if question.asks.len() > MAX_ASKS
            || question.held > rule.plausible()
            || question.pause > DAY
        {
            return None;
        }
        let (place, rule) = self.open(key, cx);
        self.take_report(place, &rule, &spends, cx);
        if let Usage::Slots(slots) = &mut self.table[place].usage {
            slots.set(from, question.held, now);
        }
        if let Some(floor) = &question.floor
            && self.route(key, cx.routes) == Route::StandIn
        {
            self.raise_to(place, &rule, floor, sent, cx);
        }
        if question.pause > now.since(sent.mono) {
            self.pause(key, sent.mono + question.pause, cx);
        }
        self.announce_if_low(place, &rule, cx);
        let mut answer = wire::Answer { id: question.id, ..Default::default() };
        for ask in &question.asks {
            let ask = Ask {
                cost: ask.cost,
                patience: ask.patience.min(rule.patience),
                pod: from,
                fraction: self.fraction(cx.routes),
            };
            self.smallest_cost = self.smallest_cost.min(ask.cost.max(1));
            // The asker has other numbers for the moment.
            let unfit = rule.never_fits(ask.cost.max(1));
            let (kind, wait) = match if unfit {
                Ruling::Refuse(rule.per)
            } else {
                self.judge(place, &rule, ask, cx)
            } {
                Ruling::Pass(wait) => (Kind::Pass, wait),
                Ruling::Later(wait) => (Kind::Later, wait),
                Ruling::Unsure(wait) => (Kind::Unsure, wait),
                Ruling::Refuse(wait) => (Kind::Refuse, wait),
            };
            if kind == Kind::Pass {
                answer.granted = answer.granted.saturating_add(ask.cost);
                self.announce_if_low(place, &rule, cx);
            }
            answer.rulings.push(wire::Ruling { kind: kind.into(), wait });
        }
        let mut granted = (answer.granted > 0).then(|| Spend::charge(answer.granted, now));
        if let Usage::Slots(slots) = &mut self.table[place].usage {
            slots.mine = slots.mine.saturating_sub(answer.granted);
            slots.set(from, question.held.saturating_add(answer.granted), now);
            granted = None;
        }
        self.record(place, &rule, granted, cx);
        let slot = &mut self.table[place];
        slot.told = slot.told.max(slot.usage.left(&rule, now) as f32);
        answer.level = Some(self.level_for(from, key, cx));
        Some(answer)
    }

    fn take_report(&mut self, place: Place, rule: &Rule, spends: &Spends, cx: &mut Context) {
        if rule.algorithm == Algorithm::Concurrent {
            return;
        }
        let owed_on = self.route(self.table[place].key, cx.routes) != Route::Arbiter;
        for spend in spends.iter() {
            let spend = spends.capped(spend, &self.table[place].usage, rule, cx.now);
            if spend.amount > 0 {
                self.smallest_cost = self
                    .smallest_cost
                    .min(spend.size())
                    .min(rule.capacity / (4 * cx.routes.members))
                    .max(1);
            }
            self.apply(place, rule, spend, cx);
            if owed_on && spend.amount != 0 {
                self.owe(place, rule, spend, cx);
            }
        }
    }

    fn raise_to(
        &mut self,
        place: Place,
        rule: &Rule,
        floor: &wire::Level,
        sent: Now,
        cx: &Context,
    ) {
        // Read as a round older than it is. It is mostly this pod's own level come back, and the
        // time in transit would otherwise count as usage, again with each question.
        let written = sent.at(sent.mono.saturating_sub(ROUND));
        if let Some(floor) = Usage::from_wire(floor, rule, cx.routes.me, written) {
            self.table[place].usage.merge(floor, rule, cx.now);
        }
    }

    #[inline]
    pub fn mark_changed(&mut self, key: KeyId, cx: &mut Context) {
        self.changed.insert(key);
        self.accounts.schedule_round(cx);
    }

    /// The keys whose levels the backups should be sent.
    pub fn take_changed(&mut self) -> Vec<KeyId> {
        self.changed.drain().collect()
    }

    /// A level from another pod. False if no honest pod could have written it.
    pub fn on_level(
        &mut self,
        key: KeyId,
        level: &wire::Level,
        how: Adopt,
        sent: Now,
        cx: &mut Context,
    ) -> bool {
        let adopted = self.set_level(key, level, how, sent, cx);
        if adopted
            && self.accounts.has(key)
            && matches!(self.route(key, cx.routes), Route::Remote(_))
        {
            let (place, rule) = self.open(key, cx);
            self.follow_up(place, &rule, cx);
        }
        adopted
    }
}
