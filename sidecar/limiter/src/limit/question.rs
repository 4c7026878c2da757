//! A key's one open question: writing it, and what follows when it is answered or given up.

use std::mem;

use super::account::{Listed, Open, Waiter};
use super::spends::Spends;
use super::table::Place;
use super::{Adopt, Context, Limit, Ruling, Spend};
use crate::group::Route;
use crate::output::{Event, Output};
use crate::time::{CENTURY, ROUND};
use crate::usage::{Rule, Usage};
use crate::wire::{self, ruling::Kind};
use crate::{Algorithm, Charge, KeyId, Now, PodId};

pub(super) const MAX_ASKS: usize = 1024;

impl Limit {
    /// The question to send for a listed key, if there is one and someone to send it to.
    pub fn question(
        &mut self,
        key: KeyId,
        id: u64,
        cx: &mut Context,
    ) -> Option<(PodId, wire::Question)> {
        let route = self.route(key, cx.routes);
        let account = self.accounts.by_key.get_mut(&key)?;
        account.listed = Listed::No;
        if account.open.is_some() {
            return None;
        }
        if !matches!(route, Route::Remote(_) | Route::Awaiting) {
            account.release_queued(cx.out);
        }
        let idle = !account.has_news() && account.queued.is_empty();
        match route {
            _ if idle => {}
            Route::Remote(arbiter) => return Some((arbiter, self.open_question(key, id, cx)?)),
            // This pod's copy, which has the spending, has become the truth.
            Route::Alone | Route::Arbiter => self.mark_changed(key, cx),
            Route::StandIn | Route::Awaiting | Route::Cut => {
                self.accounts.parked.insert(key);
                return None;
            }
        }
        self.accounts.by_key.remove(&key);
        self.accounts.parked.remove(&key);
        None
    }

    fn open_question(&mut self, key: KeyId, id: u64, cx: &mut Context) -> Option<wire::Question> {
        let (place, rule) = self.open(key, cx);
        let (usage, now) = (&self.table[place].usage, cx.now);
        let floor = (!cx.routes.reaches_home(self.spec.id, key)
            && rule.algorithm != Algorithm::Concurrent)
            .then(|| self.level(key, cx));
        let account = self.accounts.by_key.get_mut(&key)?;
        account.unsent.forgive_refilled(usage, &rule, now);
        let spends = mem::take(&mut account.unsent);
        let waiters: Vec<_> = account.queued.drain(..account.queued.len().min(MAX_ASKS)).collect();
        let question = wire::Question {
            id,
            spends: spends.to_wire(&rule, now),
            asks: waiters
                .iter()
                .map(|one| wire::Ask { cost: one.cost, patience: one.patience })
                .collect(),
            held: if let Usage::Slots(slots) = usage { slots.mine } else { 0 },
            pause: if mem::take(&mut account.paused) {
                self.marks.blocked_for(key, now)
            } else {
                0
            },
            floor,
        };
        cx.out.stats.asks += waiters.len() as u64;
        account.recount = false;
        account.open = Some(Box::new(Open { id, spends, waiters }));
        Some(question)
    }

    fn close_question(&mut self, key: KeyId, id: u64, cx: &mut Context) -> Option<Box<Open>> {
        let account = self.accounts.by_key.get_mut(&key)?;
        let open = account.open.take_if(|open| open.id == id)?;
        if !account.has_news() && account.queued.is_empty() {
            self.accounts.by_key.remove(&key);
        }
        cx.out.wake_at(0);
        Some(open)
    }

    /// Lists what came up while a question was open, or has become urgent as the level fell.
    pub(super) fn follow_up(&mut self, place: Place, rule: &Rule, cx: &mut Context) {
        let key = self.table[place].key;
        let Some(account) = self.accounts.by_key.get_mut(&key).filter(|one| one.open.is_none())
        else {
            return;
        };
        account.release_queued(cx.out);
        let threshold = self.urgent_above(place, rule, cx);
        self.accounts.update(key, cx, |account| {
            let pressing = account.paused || account.recount;
            let urgent = pressing || account.unsent.volume() > threshold;
            if urgent { Listed::Urgent } else { Listed::NextRound }
        });
    }

    /// Stops waiting for an answer. The spending stays with the link, which delivers it once.
    pub fn abandon(&mut self, key: KeyId, id: u64, cx: &mut Context) {
        if let Some(open) = self.close_question(key, id, cx) {
            fail(&open.waiters, 0, cx.out);
            let (place, rule) = self.open(key, cx);
            if rule.algorithm == Algorithm::Concurrent {
                self.accounts.recount_key(key, cx);
            }
            self.follow_up(place, &rule, cx);
        }
    }

    /// Takes back a question, written at `written`, that its arbiter will never act on.
    pub fn reclaim(
        &mut self,
        key: KeyId,
        question: &wire::Question,
        written: Now,
        cx: &mut Context,
    ) {
        let (rule, now) = (self.rule(key), cx.now);
        if let Some(spends) = Spends::from_wire(question.spends.as_ref(), &rule, written) {
            self.accounts.update(key, cx, |account| {
                account.unsent.extend(&spends, &rule, now);
                account.paused |= question.pause > 0;
                Listed::Urgent
            });
        }
    }

    /// False if no honest arbiter could have written it.
    pub fn on_answer(
        &mut self,
        key: KeyId,
        answer: &wire::Answer,
        sent: Now,
        cx: &mut Context,
    ) -> bool {
        let Some(open) = self.close_question(key, answer.id, cx) else {
            return self.return_grant(key, answer.granted, sent, cx);
        };
        let whole = answer.rulings.len() == open.waiters.len()
            && answer.rulings.iter().all(|one| one.wait <= 3 * CENTURY);
        let busy = self.marks.paces.contains_key(&key)
            || self.table.get(key).is_some_and(|slot| slot.told_within(ROUND, cx.now));
        let level = answer.level.as_ref().filter(|_| whole);
        let adopted =
            level.is_some_and(|level| self.set_level(key, level, Adopt::Replace, sent, cx));
        let (place, rule) = self.open(key, cx);
        if !adopted {
            fail(&open.waiters, ROUND / 2, cx.out);
            let now = cx.now;
            self.accounts.update(key, cx, |account| {
                account.unsent.extend(&open.spends, &rule, now);
                Listed::NextRound
            });
            return answer.level.is_none();
        }
        for (waiter, ruling) in open.waiters.iter().zip(&answer.rulings) {
            let ruling = match ruling.kind() {
                Kind::Pass => Ruling::Pass(ruling.wait.min(waiter.patience)),
                Kind::Later => Ruling::Later(ruling.wait.min(waiter.patience)),
                Kind::Unsure => Ruling::Unsure(ruling.wait.min(ROUND)),
                Kind::Refuse => Ruling::Refuse(ruling.wait),
            };
            match (ruling, &mut self.table[place].usage) {
                (Ruling::Pass(_), Usage::Slots(slots)) => {
                    slots.mine = slots.mine.saturating_add(waiter.cost)
                }
                (_, Usage::Slots(_)) => {}
                (Ruling::Refuse(wait), _) if waiter.patience == rule.patience => {
                    self.marks.hold(key, waiter.cost, sent.mono + wait.min(ROUND))
                }
                _ => {}
            }
            let charge = Charge { limit: self.spec.id, key, cost: waiter.cost };
            cx.out.events.push_back(Event::Ruled {
                ticket: waiter.ticket,
                charge,
                ruling,
                at: sent.mono,
            });
        }
        if busy {
            self.note_pace(
                key,
                &rule,
                open.spends.charged().saturating_add(answer.granted),
                cx.now,
            );
        }
        self.note_holding(place);
        self.follow_up(place, &rule, cx);
        true
    }

    /// The answer came after its requests had gone to the backup.
    pub fn return_grant(&mut self, key: KeyId, granted: u64, sent: Now, cx: &mut Context) -> bool {
        if granted > self.rule(key).plausible() {
            return false;
        }
        if self.base.algorithm == Algorithm::Concurrent {
            self.accounts.recount_key(key, cx);
        } else if granted > 0 {
            self.adjust(key, Spend::refund(granted, sent), cx);
        }
        true
    }
}

fn fail(waiters: &[Waiter], pause: u64, out: &mut Output) {
    out.events.extend(waiters.iter().map(|waiter| Event::Failed { ticket: waiter.ticket, pause }));
}
