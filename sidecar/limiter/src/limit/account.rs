//! What stands between this pod and a key's arbiter: spending it owes, and requests that ask.

use std::mem;

use super::spends::Spends;
use super::table::Place;
use super::{Adopt, Context, Limit, Ruling, Spend};
use crate::group::Route;
use crate::hash::{Map, Seed, Set, prune};
use crate::output::{Event, Output};
use crate::time::{CENTURY, NEVER, ROUND};
use crate::usage::{Rule, Usage};
use crate::wire::{self, ruling::Kind};
use crate::{Algorithm, Charge, KeyId, Lower, Now, PodId, Ticket};

pub(super) const MAX_ASKS: usize = 1024;

pub(crate) struct Accounts {
    by_key: Map<KeyId, Account>,
    /// Keys to report at once, in the next round, and when the routes change.
    pub urgent: Vec<KeyId>,
    next_round: Vec<KeyId>,
    parked: Set<KeyId>,
    /// When the next round is due.
    pub round_at: u64,
    /// Keys of which this pod holds slots.
    holding: Set<KeyId>,
}

#[derive(Default)]
struct Account {
    unsent: Spends,
    at_most: Option<u64>,
    paused: bool,
    /// The slots held must be reported, changed or not.
    recount: bool,
    queued: Vec<Waiter>,
    open: Option<Box<Open>>,
    listed: Listed,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Listed {
    #[default]
    No,
    NextRound,
    Urgent,
}

#[derive(Clone, Copy)]
struct Waiter {
    ticket: Ticket,
    cost: u64,
    patience: u64,
}

/// The one question in flight.
struct Open {
    id: u64,
    spends: Spends,
    waiters: Vec<Waiter>,
}

impl Account {
    fn has_news(&self) -> bool {
        !self.unsent.is_empty() || self.at_most.is_some() || self.paused || self.recount
    }

    fn release_queued(&mut self, out: &mut Output) {
        out.events.extend(self.queued.drain(..).map(|waiter| Event::Retry(waiter.ticket)));
    }
}

impl Accounts {
    pub fn new(seed: &Seed) -> Self {
        Self {
            by_key: Map::with_hasher(seed.clone()),
            urgent: Vec::new(),
            next_round: Vec::new(),
            parked: Set::with_hasher(seed.clone()),
            round_at: NEVER,
            holding: Set::with_hasher(seed.clone()),
        }
    }

    /// Whether the arbiters have acknowledged all that can reach them.
    pub fn is_settled(&self) -> bool {
        self.by_key.keys().all(|key| self.parked.contains(key))
    }

    pub(super) fn has(&self, key: KeyId) -> bool {
        self.by_key.contains_key(&key) && !self.parked.contains(&key)
    }

    #[inline]
    pub(super) fn unacknowledged(&self, key: KeyId) -> u64 {
        self.by_key.get(&key).map_or(0, |account| {
            let in_flight = account.open.as_ref().map_or(0, |open| open.spends.charged());
            account.unsent.charged().saturating_add(in_flight)
        })
    }

    /// Spending that is in this pod's copy, but not in a level from the arbiter.
    pub(super) fn owed(&self, key: KeyId) -> impl DoubleEndedIterator<Item = &Spends> {
        self.by_key.get(&key).into_iter().flat_map(|account| {
            account.open.iter().map(|open| &open.spends).chain([&account.unsent])
        })
    }

    pub(super) fn forgive_refilled(&mut self, key: KeyId, copy: &Usage, rule: &Rule, now: Now) {
        if let Some(account) = self.by_key.get_mut(&key) {
            account.unsent.forgive_refilled(copy, rule, now);
        }
    }

    #[inline]
    fn update(
        &mut self,
        key: KeyId,
        cx: &mut Context,
        change: impl FnOnce(&mut Account) -> Listed,
    ) {
        let account = self.by_key.entry(key).or_default();
        let wanted = change(account);
        if wanted <= account.listed {
            return;
        }
        account.listed = wanted;
        if wanted == Listed::Urgent {
            self.urgent.push(key);
            cx.out.wake_at(0);
        } else {
            self.next_round.push(key);
            self.schedule_round(cx);
        }
    }

    #[inline]
    pub(super) fn schedule_round(&mut self, cx: &mut Context) {
        self.round_at = self.round_at.min(cx.now.mono + ROUND);
        cx.out.wake_at(self.round_at);
    }

    pub(super) fn pass_on(&mut self, key: KeyId, lower: Lower, cx: &mut Context) {
        self.update(key, cx, |account| {
            match lower {
                Lower::Remaining(most) => {
                    account.at_most = Some(account.at_most.unwrap_or(most).min(most))
                }
                Lower::Pause(_) => account.paused = true,
            }
            Listed::Urgent
        });
    }

    pub fn start_round(&mut self) {
        self.round_at = NEVER;
        self.urgent.append(&mut self.next_round);
    }

    /// Tells the arbiters again which slots this pod holds, before their leases end.
    pub fn recount(&mut self, cx: &mut Context) {
        for key in self.holding.iter().copied().collect::<Vec<_>>() {
            self.recount_key(key, cx);
        }
    }

    fn recount_key(&mut self, key: KeyId, cx: &mut Context) {
        self.update(key, cx, |account| {
            account.recount = true;
            Listed::Urgent
        });
    }

    pub fn reroute(&mut self, cx: &mut Context) {
        self.urgent.extend(self.parked.drain());
        self.recount(cx);
        cx.out.wake_at(0);
    }

    /// For a limit that is gone: its requests must not wait for ever.
    pub fn release_all(&mut self, out: &mut Output) {
        for (_, mut account) in self.by_key.drain() {
            account.queued.extend(account.open.take().into_iter().flat_map(|open| open.waiters));
            account.release_queued(out);
        }
    }

    /// Forgets the parked spending of a key that is no longer in the table.
    pub(super) fn remove_parked(&mut self, key: KeyId) {
        let idle = |account: &Account| account.queued.is_empty() && account.open.is_none();
        if self.parked.contains(&key) && self.by_key.get(&key).is_none_or(idle) {
            self.parked.remove(&key);
            self.by_key.remove(&key);
        }
    }

    pub(super) fn shrink(&mut self) {
        prune(&mut self.by_key, |_, _| true);
        self.parked.shrink_to_fit();
        self.urgent.shrink_to(1024);
        self.next_round.shrink_to(1024);
    }
}

impl Limit {
    /// Notes spending that the arbiter has yet to hear of. Half the allowance spent is urgent.
    #[inline]
    pub(super) fn owe(&mut self, place: Place, rule: &Rule, spend: Spend, cx: &mut Context) {
        let threshold = self.urgent_above(place, rule, cx);
        let (key, now) = (self.table[place].key, cx.now);
        let reachable = matches!(self.route(key, cx.routes), Route::Remote(_));
        self.accounts.update(key, cx, |account| {
            account.unsent.add(spend, rule, now);
            let urgent = reachable && account.unsent.volume() > threshold;
            if urgent { Listed::Urgent } else { Listed::NextRound }
        });
    }

    pub(super) fn note_holding(&mut self, place: Place) {
        let slot = &self.table[place];
        if let Usage::Slots(slots) = &slot.usage {
            if slots.mine > 0 {
                self.accounts.holding.insert(slot.key);
            } else {
                self.accounts.holding.remove(&slot.key);
            }
        }
    }

    /// Queues a request for the key's next question. An [`Event`] ends its wait.
    pub fn ask(&mut self, ticket: Ticket, charge: Charge, waited: u64, cx: &mut Context) {
        let patience = self.rule(charge.key).patience.saturating_sub(waited);
        self.accounts.update(charge.key, cx, |account| {
            account.queued.push(Waiter { ticket, cost: charge.cost, patience });
            Listed::Urgent
        });
    }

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
            at_most: account.at_most.take(),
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
            let pressing = account.at_most.is_some() || account.paused || account.recount;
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
