//! What stands between this pod and a key's arbiter: spending it owes, and requests that ask.

use super::spends::Spends;
use super::table::Place;
use super::{Context, Limit, Spend};
use crate::group::Route;
use crate::hash::{Map, Seed, Set, prune};
use crate::output::{Event, Output};
use crate::time::{NEVER, ROUND};
use crate::usage::{Rule, Usage};
use crate::{Charge, KeyId, Now, Ticket};

pub(crate) struct Accounts {
    pub(super) by_key: Map<KeyId, Account>,
    /// Keys to report at once, in the next round, and when the routes change.
    pub urgent: Vec<KeyId>,
    next_round: Vec<KeyId>,
    pub(super) parked: Set<KeyId>,
    /// When the next round is due.
    pub round_at: u64,
    /// Keys of which this pod holds slots.
    holding: Set<KeyId>,
}

#[derive(Default)]
pub(super) struct Account {
    pub unsent: Spends,
    pub paused: bool,
    /// The slots held must be reported, changed or not.
    pub recount: bool,
    pub queued: Vec<Waiter>,
    pub open: Option<Box<Open>>,
    pub listed: Listed,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Listed {
    #[default]
    No,
    NextRound,
    Urgent,
}

#[derive(Clone, Copy)]
pub(super) struct Waiter {
    pub ticket: Ticket,
    pub cost: u64,
    pub patience: u64,
}

/// The one question in flight.
pub(super) struct Open {
    pub id: u64,
    pub spends: Spends,
    pub waiters: Vec<Waiter>,
}

impl Account {
    pub(super) fn has_news(&self) -> bool {
        !self.unsent.is_empty() || self.paused || self.recount
    }

    pub(super) fn release_queued(&mut self, out: &mut Output) {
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
    pub(super) fn update(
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

    pub(super) fn pass_on_pause(&mut self, key: KeyId, cx: &mut Context) {
        self.update(key, cx, |account| {
            account.paused = true;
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

    pub(super) fn recount_key(&mut self, key: KeyId, cx: &mut Context) {
        self.update(key, cx, |account| {
            account.recount = true;
            Listed::Urgent
        });
    }

    /// What is owed is looked at again now: if this pod has become the arbiter, it is owed no more.
    pub fn reroute(&mut self, cx: &mut Context) {
        self.urgent.append(&mut self.next_round);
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
}
