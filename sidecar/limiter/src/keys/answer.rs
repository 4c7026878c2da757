//! The answering side: taking another pod's report, and ruling on its requests.

use super::judge::Ask;
use super::key::Key;
use super::level::Invalid;
use super::questions::MAX_ASKS;
use super::records::Flag;
use crate::decision::{Flow, Ruling};
use crate::time::{Clock, Nanos, ROUND};
use crate::usage::{Spend, Usage};
use crate::wire::{self, ruling::Kind};
use crate::{PodId, Ticket};

impl Key<'_> {
    /// Applies the question's debt, and rules on its requests. A stand-in does so on its copy, and
    /// then owes the owner both what it was told and what it granted.
    pub fn answer(
        &mut self,
        from: PodId,
        question: &wire::Question,
        sent: Clock,
    ) -> Result<wire::Answer, Invalid> {
        self.set_amount(question.amount);
        let (rule, now) = (self.rule, self.now);
        let spends = Spend::from_wire(&question.spends, &rule, sent.mono).ok_or(Invalid)?;
        let pause = self.check_block(question.pause)?;
        if question.asks.len() > MAX_ASKS || question.held > rule.plausible() {
            return Err(Invalid);
        }
        self.verify(question.verified);
        match &mut self.record_mut().usage {
            Usage::Slots(leases) => leases.renew(from, question.held, now),
            _ => self.take_report(spends, question, sent),
        }
        if sent.mono + pause > now.mono {
            self.pause(sent.mono + pause);
        }
        self.announce_if_low();
        let mut answer = wire::Answer::default();
        for ask in &question.asks {
            let (kind, wait) = match self.rule_on(from, ask) {
                Ruling::Pass(wait) => (Kind::Pass, wait),
                Ruling::Later(wait) => (Kind::Later, wait),
                Ruling::Retry(wait) => (Kind::Retry, wait),
                Ruling::Refuse(wait) => (Kind::Refuse, wait),
            };
            if kind == Kind::Pass {
                answer.granted = answer.granted.saturating_add(ask.cost);
                self.announce_if_low();
            }
            answer.rulings.push(wire::Ruling { kind: kind.into(), wait: wait.0 });
        }
        let mut granted = (answer.granted > 0).then(|| Spend::charge(answer.granted, now.mono));
        if let Usage::Slots(leases) = &mut self.record_mut().usage {
            leases.mine = leases.mine.saturating_sub(answer.granted);
            leases.renew(from, question.held.saturating_add(answer.granted), now);
            granted = None;
        }
        if granted.is_some() || !question.spends.is_empty() || rule.is_leased() {
            self.propagate(granted);
        }
        if self.route.decides_here() {
            self.note_answered();
        }
        self.run_scheduler();
        answer.level = Some(self.level_for(from));
        Ok(answer)
    }

    fn rule_on(&mut self, pod: PodId, ask: &wire::Ask) -> Ruling {
        self.hints.note_cost(ask.cost);
        if self.rule.never_fits(ask.cost.max(1)) {
            // The asking pod has another version of the limit for the moment.
            return Ruling::Refuse(self.rule.per);
        }
        let max_wait = Nanos(ask.max_wait).min(self.rule.max_wait);
        let (flow, ticket) = (Flow::from_wire(ask.priority, ask.tenant), Ticket(ask.ticket));
        let ask = Ask { cost: ask.cost, max_wait, pod, fraction: self.rules.fraction(self.routes) };
        if self.is_scheduled() { self.schedule(flow, ticket, ask) } else { self.judge(ask) }
    }

    fn take_report(&mut self, spends: Vec<Spend>, question: &wire::Question, sent: Clock) {
        let (rule, now) = (self.rule, self.now);
        for spend in spends {
            let spend = spend.capped(question.late, &self.record().usage, &rule, now);
            if spend.amount > 0 {
                self.note_reported(spend.size());
            }
            self.apply(spend, sent);
            self.owe(spend);
        }
        let me = self.routes.me;
        let floor = question.floor.as_ref().filter(|floor| !self.is_outdated(floor.reset));
        if !self.is_copy {
            return;
        }
        let copy = self.record_mut();
        if question.late {
            copy.set(Flag::Late, true);
        }
        // The asker's copy is mostly this pod's own count echoed back. Backdating it by a round
        // keeps the time in transit from being added as usage with every question.
        let written = sent.at(sent.mono - ROUND);
        if let Some(floor) = floor
            && let Some(floor) = Usage::from_wire(floor, &rule, me, written)
        {
            copy.usage.merge(floor, &rule, now);
        }
    }
}
