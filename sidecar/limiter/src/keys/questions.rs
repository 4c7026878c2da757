//! The asking side: a key's debt and its waiting requests go to the owner in one question at a
//! time. A debt is in exactly one place: on the copy, in the open question, or with the link.

use std::mem;

use super::decide::RETRY_PAUSE;
use super::key::Key;
use super::level::Invalid;
use super::output::{Event, Output};
use super::records::Flag;
use crate::decision::{Flow, Ruling};
use crate::hash::{Map, Seed, shrink};
use crate::routes::Route;
use crate::time::{CENTURY, Clock, Nanos, ROUND, Time};
use crate::usage::{Debt, Spend, Usage};
use crate::wire::{self, ruling::Kind};
use crate::{Charge, KeyId, Ticket};

pub(super) const MAX_ASKS: usize = 1024;

/// The keys of one limit that have a question open, or need one at once.
pub(super) struct Questions {
    by_key: Map<KeyId, Exchange>,
    pub urgent: Vec<KeyId>,
}

#[derive(Default)]
struct Exchange {
    /// Requests for the next question.
    queued: Vec<Waiter>,
    open: Option<(Report, Vec<Waiter>)>,
    is_urgent: bool,
}

#[derive(Clone, Copy)]
struct Waiter {
    ticket: Ticket,
    flow: Flow,
    cost: u64,
    max_wait: Nanos,
}

/// The debt that a question carried. It is owed again if nobody acted on the question.
#[derive(Default)]
pub(crate) struct Report {
    pub(super) debt: Debt,
    pub(super) is_late: bool,
    is_paused: bool,
}

impl Questions {
    pub fn new(seed: &Seed) -> Self {
        Self { by_key: Map::with_hasher(seed.clone()), urgent: Vec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.by_key.is_empty()
    }

    pub fn bytes(&self) -> usize {
        self.by_key.allocation_size() + self.urgent.capacity() * size_of::<KeyId>()
    }

    pub fn shrink(&mut self) {
        shrink(&mut self.by_key);
        self.urgent.shrink_to(64);
    }

    #[inline]
    pub fn open(&self, key: KeyId) -> Option<&Report> {
        self.by_key.get(&key)?.open.as_ref().map(|(report, _)| report)
    }

    fn mark_urgent(&mut self, key: KeyId, out: &mut Output) -> &mut Exchange {
        let exchange = self.by_key.entry(key).or_default();
        if exchange.open.is_none() && !mem::replace(&mut exchange.is_urgent, true) {
            self.urgent.push(key);
            out.wake_at(Time::AT_ONCE);
        }
        exchange
    }

    /// Ends the key's exchange. Requests that were not in its question are decided again.
    fn close(&mut self, key: KeyId, out: &mut Output) -> Option<(Report, Vec<Waiter>)> {
        let exchange = self.by_key.remove(&key)?;
        retry(&exchange.queued, out);
        exchange.open
    }

    /// For a limit that is gone: its requests must not wait for ever.
    pub fn release_all(&mut self, out: &mut Output) {
        for (_, exchange) in self.by_key.drain() {
            exchange.open.inspect(|(_, waiters)| retry(waiters, out));
            retry(&exchange.queued, out);
        }
    }
}

fn retry(waiters: &[Waiter], out: &mut Output) {
    out.events.extend(waiters.iter().map(|waiter| Event::Retry(waiter.ticket)));
}

impl Key<'_> {
    /// What this pod has admitted alone that the owner has not acknowledged.
    #[inline]
    pub(super) fn unacknowledged(&self) -> u64 {
        let in_flight = self.questions.open(self.id).map_or(0, |open| open.debt.charged());
        in_flight.saturating_add(self.debt().map_or(0, Debt::charged))
    }

    #[inline]
    pub(super) fn owe(&mut self, spend: Spend) {
        let is_late = matches!(self.route, Route::StandIn | Route::Cut);
        let now = self.now;
        let Some((copy, debt, rule)) = self.copy_and_debt() else { return };
        debt.add(spend, rule, now);
        if is_late {
            copy.set(Flag::Late, true);
        }
        let volume = debt.volume();
        self.report(volume > self.urgent_above());
    }

    /// Schedules a report of the copy's debt, for the next round or at once. It waits while there
    /// is no owner.
    #[inline]
    pub(super) fn report(&mut self, is_urgent: bool) {
        if !self.record_mut().set(Flag::Listed, true) {
            self.shard.owing.push_back(self.id);
            self.outbox.owing.listed.insert(self.shard_number);
            self.out.round_by(self.now.mono + self.rules.report_delay());
        }
        if is_urgent && self.route.remote().is_some() {
            self.questions.mark_urgent(self.id, self.out);
        }
    }

    /// Reports what came up while a question was open, or has become urgent as the level fell.
    pub(super) fn follow_up(&mut self) {
        if self.has_news() {
            let is_pressing = self.record().is(Flag::Paused) || self.record().is(Flag::Due);
            self.report(is_pressing || self.debt().map_or(0, Debt::volume) > self.urgent_above());
        }
    }

    fn has_news(&self) -> bool {
        self.is_copy && self.shard.copies.has_news(self.at)
    }

    /// Tells the owner again how many slots this pod holds.
    pub(super) fn renew_lease(&mut self) {
        self.restate_all_slots();
        if self.route == Route::Owner {
            self.propagate(None);
        } else {
            self.record_mut().set(Flag::Due, true);
            self.report(true);
        }
    }

    /// Queues a request for the key's next question. An [`Event`] ends its wait.
    pub fn ask(&mut self, ticket: Ticket, charge: Charge, waited: Nanos) {
        let (flow, cost) = (charge.flow(), charge.cost);
        if self.is_scheduled() {
            if self.route.remote().is_none() {
                return self.ask_here(ticket, charge, waited);
            }
            self.restate_slots(flow);
        }
        let waiter = Waiter { ticket, flow, cost, max_wait: self.rule.max_wait - waited };
        self.questions.mark_urgent(self.id, self.out).queued.push(waiter);
    }

    /// Opens the key's next question, if there is something to say and a pod to say it to.
    pub(super) fn next_question(&mut self) -> Option<wire::Question> {
        let (id, rule, now) = (self.id, self.rule, self.now);
        let has_news = self.has_news();
        let exchange = self.questions.by_key.entry(id).or_default();
        exchange.is_urgent = false;
        if exchange.open.is_some() {
            return None;
        }
        if self.route.remote().is_none() || (!has_news && exchange.queued.is_empty()) {
            self.questions.close(id, self.out);
            return None;
        }
        let waiters: Vec<_> =
            exchange.queued.drain(..exchange.queued.len().min(MAX_ASKS)).collect();
        let (debt, copy) = (self.shard.copies.take_debt(self.at), self.record_mut());
        copy.set(Flag::Due, false);
        let mut report = Report {
            debt,
            is_late: copy.set(Flag::Late, false),
            is_paused: copy.set(Flag::Paused, false),
        };
        if report.is_late {
            report.debt.forgive_refilled(&copy.usage, &rule, now);
        }
        let ask = |waiter: &Waiter| wire::Ask {
            cost: waiter.cost,
            max_wait: waiter.max_wait.0,
            tenant: waiter.flow.tenant.0,
            priority: waiter.flow.priority.into(),
            ticket: if self.is_scheduled() { waiter.ticket.0 } else { 0 },
        };
        let question =
            wire::Question { asks: waiters.iter().map(ask).collect(), ..self.question(&report) };
        self.out.stats.asks += waiters.len() as u64;
        self.questions.by_key.get_mut(&id)?.open = Some((report, waiters));
        Some(question)
    }

    fn question(&self, report: &Report) -> wire::Question {
        let stands_in = matches!(self.route, Route::ToStandIn(_));
        wire::Question {
            spends: report.debt.to_wire(&self.rule, self.now.mono),
            late: report.is_late,
            asks: Vec::new(),
            held: if let Usage::Slots(leases) = &self.record().usage { leases.mine } else { 0 },
            pause: if report.is_paused { self.blocked_for().0 } else { 0 },
            stand_in_term: if stands_in { self.routes.terms[self.shard_number] } else { 0 },
            floor: (stands_in && !self.rule.is_leased()).then(|| self.level()),
            verified: self.record().is(Flag::Verified),
            amount: self.amount(),
        }
    }

    pub fn on_answer(&mut self, answer: &wire::Answer, sent: Clock) -> Result<(), Invalid> {
        let Some((report, waiters)) = self.questions.close(self.id, self.out) else {
            return Ok(());
        };
        let (now, had_pace) = (self.now.mono, self.extras().is_some_and(|extras| extras.pace > 0));
        // Only keys that are asked about more than once a round get a pace, so that quiet keys need
        // no memory for it.
        let is_busy = had_pace || self.record().told(ROUND, now).is_some();
        let is_whole = answer.rulings.len() == waiters.len()
            && answer.rulings.iter().all(|ruling| ruling.wait <= 3 * CENTURY.0);
        let believed = match &answer.level {
            Some(_) if !is_whole => Err(Invalid),
            // This pod may have begun to decide for the key since it asked.
            Some(level) if !self.route.decides_here() => self.adopt_from_decider(level, sent),
            _ => Ok(()),
        };
        let is_answered = answer.level.is_some() && believed.is_ok();
        for (at, waiter) in waiters.iter().enumerate() {
            let ruling = match answer.rulings.get(at).filter(|_| is_answered) {
                Some(ruling) => self.take_ruling(waiter, ruling, sent.mono),
                None => Ruling::Retry(RETRY_PAUSE),
            };
            let Waiter { ticket, flow, cost, max_wait } = *waiter;
            if self.sharing.is_some() {
                self.note_ruling(flow, cost, max_wait, ruling, sent.mono);
            }
            let Flow { tenant, priority } = flow;
            let charge = Charge {
                tenant,
                priority,
                amount: self.amount(),
                ..Charge::new(self.rules.spec.id, self.id, cost)
            };
            self.out.events.push_back(Event::Ruled { ticket, charge, ruling, at: sent.mono });
        }
        if answer.level.is_none() {
            self.owe_again(report);
            return Ok(());
        }
        if is_busy {
            self.note_pace(report.debt.charged().saturating_add(answer.granted));
        }
        self.follow_up();
        believed
    }

    fn take_ruling(&mut self, waiter: &Waiter, ruling: &wire::Ruling, sent: Time) -> Ruling {
        let wait = Nanos(ruling.wait);
        let holds_key = waiter.max_wait == self.rule.max_wait && !self.is_scheduled();
        match (ruling.kind(), &mut self.record_mut().usage) {
            (Kind::Pass, Usage::Slots(leases)) => {
                leases.mine = leases.mine.saturating_add(waiter.cost)
            }
            (_, Usage::Slots(_)) => {}
            (Kind::Refuse, _) if holds_key => self.hold(waiter.cost, sent + wait.min(ROUND)),
            _ => {}
        }
        match ruling.kind() {
            Kind::Pass => Ruling::Pass(wait.min(waiter.max_wait)),
            Kind::Later => Ruling::Later(wait.min(waiter.max_wait)),
            Kind::Retry => Ruling::Retry(wait.min(ROUND)),
            Kind::Refuse => Ruling::Refuse(wait),
        }
    }

    /// Stops waiting for the answer. The link keeps the report until it knows what became of it.
    pub fn abandon(&mut self) -> Report {
        let (report, waiters) = self.questions.close(self.id, self.out).unwrap_or_default();
        retry(&waiters, self.out);
        if self.rule.is_leased() {
            self.renew_lease();
        }
        self.follow_up();
        report
    }

    /// Takes back a report that nobody acted on. It goes with the next round, or the next route.
    pub fn owe_again(&mut self, report: Report) {
        let now = self.now;
        let Some((copy, debt, rule)) = self.copy_and_debt() else {
            let (usage, rule) = self.usage_mut();
            report.debt.apply(report.is_late, usage, rule, now);
            return self.propagate(None);
        };
        // The older spends go first, so that no refund is ahead of its charge.
        let newer = mem::replace(debt, report.debt);
        newer.iter().for_each(|spend| debt.add(spend, rule, now));
        // The copy may have been replaced meanwhile, and a late debt that it lacks is forgiven.
        let mut owed = Usage::new(rule.algorithm);
        debt.apply(false, &mut owed, rule, now);
        copy.usage.merge(owed, rule, now);
        let flags = [
            (Flag::Late, report.is_late),
            (Flag::Paused, report.is_paused),
            (Flag::Due, rule.is_leased()),
        ];
        for (flag, _) in flags.into_iter().filter(|(_, is_set)| *is_set) {
            copy.set(flag, true);
        }
        if self.has_news() {
            self.report(false);
        }
    }

    /// Gives back what was granted to requests that had stopped waiting. It is for the pod that
    /// granted it, since anywhere else it might arrive before the charge.
    pub fn return_grant(
        &mut self,
        granted: u64,
        sent: Time,
    ) -> Result<(wire::Question, Report), Invalid> {
        if granted > self.rule.plausible() {
            return Err(Invalid);
        }
        let report = Report { debt: Spend::refund(granted, sent).into(), ..Report::default() };
        let stand_in_term = self.routes.terms[self.shard_number];
        Ok((wire::Question { stand_in_term, floor: None, ..self.question(&report) }, report))
    }
}
