//! The public API: every limit of one pod, and the requests that wait on them.

use std::time::Duration;

use crate::cluster::Cluster;
use crate::hash::{Seed, shard_of};
use crate::keys::Output;
use crate::requests::{Queue, Requests};
use crate::time::{Clock, DAY, Nanos, Time};
use crate::usage::Spend;
use crate::{
    Charge, Decision, GroupHealth, GroupId, GroupSpec, Holding, KeyId, KeyUsage, LimitId,
    LimitStats, Memory, Message, NodeStats, Now, PodId, Ranking, Reading, Readings, Receipt,
    SavedKey, StreamEnd, Ticket, Verdict,
};

/// A tick this late means that the process was not running.
const STALL: Nanos = Nanos::millis(20);

/// Memory is counted again whenever it has grown by about this part of the budget.
const RECOUNT_PART: usize = 256;

/// The most evictions in one call. The next tick goes on if they are not enough.
const EVICTIONS_PER_CALL: usize = 4;

/// Every limit of one pod.
pub struct Limiter {
    me: PodId,
    cluster: Cluster,
    queue: Queue,
    out: Output,
    key_budget: usize,
    /// What [`Self::next_wake`] last said.
    promised: Time,
    /// When a tick was last known to be due.
    expected: Time,
    latest: Time,
}

impl Limiter {
    /// `boot` is random, and different for each limiter. Memory is not limited until
    /// [`Self::set_key_budget`] is called.
    pub fn new(me: PodId, boot: u64) -> Self {
        Self {
            me,
            cluster: Cluster::new(me, boot),
            queue: Queue::new(&Seed::with_seed(boot)),
            out: Output::new(),
            key_budget: usize::MAX,
            promised: Time::NEVER,
            expected: Time::NEVER,
            latest: Time::AT_ONCE,
        }
    }

    /// Threads read the clock before they take the lock, so readings may arrive out of order.
    #[inline]
    fn clock(&self, now: Now) -> Clock {
        Clock { mono: Time(now.mono), wall: now.wall }.at(self.latest.max(Time(now.mono)))
    }

    /// Runs `act`, then the events that it raised, and then evicts keys if memory is over budget.
    #[inline(always)]
    fn act<T>(&mut self, now: Now, act: impl FnOnce(&mut Requests) -> T) -> T {
        let now = self.clock(now);
        self.latest = now.mono;
        let Self { cluster, queue, out, .. } = self;
        let mut requests = Requests { cluster, queue, out, now };
        let result = act(&mut requests);
        if !requests.out.events.is_empty() {
            requests.run_events();
        }
        if self.out.grown > self.key_budget / RECOUNT_PART {
            self.make_room(now);
        }
        result
    }

    /// Replaces all groups and limits. Usage follows each [`LimitId`].
    pub fn configure(&mut self, groups: &[GroupSpec], now: Now) {
        self.act(now, |requests| {
            requests.cluster.configure(groups, requests.out, requests.now);
            requests.release_orphans();
        });
    }

    /// Charges every enforcing limit or none. `readings` is refilled with one per charge, unless
    /// the decision is pending: then the verdict has them.
    pub fn decide(&mut self, charges: &[Charge], readings: &mut Readings, now: Now) -> Decision {
        self.decide_as(charges, readings, false, now)
    }

    /// Like [`Self::decide`], as if no limit had a `max_delay`. It may still wait for an owner.
    pub fn decide_without_delay(
        &mut self,
        charges: &[Charge],
        readings: &mut Readings,
        now: Now,
    ) -> Decision {
        self.decide_as(charges, readings, true, now)
    }

    fn decide_as(
        &mut self,
        charges: &[Charge],
        readings: &mut Readings,
        is_undelayable: bool,
        now: Now,
    ) -> Decision {
        self.act(now, |requests| requests.decide(charges, readings, is_undelayable))
    }

    /// Gives up a wait, and gives back what it took. False if the verdict has already been
    /// polled: then settle its receipts to 0.
    pub fn cancel(&mut self, ticket: Ticket, now: Now) -> bool {
        self.act(now, |requests| requests.cancel(ticket))
    }

    /// Makes the request's total cost `actual`, which may overdraw the key. May be repeated.
    /// 0 is a full refund, and releases a concurrency slot.
    pub fn settle(&mut self, receipt: &mut Receipt, actual: u64, now: Now) {
        self.act(now, |requests| requests.settle(receipt, actual));
    }

    /// Gives back `cost` with no receipt, up to a full bucket.
    pub fn refund(&mut self, charge: Charge, now: Now) -> Reading {
        self.adjust(charge, Spend::refund, now)
    }

    /// Takes `cost` whether or not it fits.
    pub fn impose(&mut self, charge: Charge, now: Now) -> Reading {
        self.adjust(charge, Spend::charge, now)
    }

    fn adjust(&mut self, charge: Charge, spend: fn(u64, Time) -> Spend, now: Now) -> Reading {
        let mut reading = Reading::default();
        self.act(now, |requests| {
            requests.adjust(charge, spend(charge.cost, requests.now.mono), &mut reading)
        });
        reading
    }

    /// Lets nothing pass on a key for `time`, up to a day, on every pod.
    pub fn pause(&mut self, limit: LimitId, key: KeyId, time: Duration, now: Now) {
        let (charge, time) = (Charge::new(limit, key, 0), Nanos::from(time).min(DAY));
        self.act(now, |requests| requests.pause(charge, requests.now.mono + time));
    }

    /// Whether the gossip task must be woken, because something is due before the time that
    /// [`Self::next_wake`] last gave. Call it after anything done outside that task.
    #[inline]
    pub fn take_wake(&mut self) -> bool {
        let is_sooner = self.out.due < self.promised;
        if is_sooner {
            self.next_wake();
        }
        is_sooner
    }

    /// When to call [`Self::tick`], on the monotonic clock. It may be in the past.
    pub fn next_wake(&mut self) -> u64 {
        self.promised = self.out.due;
        self.expected = self.expected.min(self.promised.max(self.latest));
        self.promised.0
    }

    /// Does a bounded amount of what is due.
    pub fn tick(&mut self, now: Now) {
        let late = self.clock(now).mono - std::mem::replace(&mut self.expected, Time::NEVER);
        self.out.due = Time::NEVER;
        self.act(now, |requests| {
            requests.run_timers();
            let stall = if late > STALL { late } else { Nanos::ZERO };
            requests.cluster.tick(stall, requests.out, requests.now);
        });
        self.queue.shrink();
        self.out.wake_at(self.queue.next_timer());
    }

    /// Takes a message from an authenticated peer. Call [`Self::tick`] after one or several.
    pub fn receive(&mut self, from: PodId, message: Message, now: Now) {
        self.out.stats.messages_received += 1;
        self.act(now, |requests| {
            requests.cluster.receive(from, message, requests.out, requests.now)
        });
    }

    /// The next message to send. Messages to one peer must arrive in order, and none may be lost
    /// without a call to [`Self::stream_ended`].
    pub fn poll_transmit(&mut self) -> Option<(PodId, Message)> {
        self.cluster.poll_transmit()
    }

    /// The next message for `peer` must go on a new stream.
    pub fn stream_ended(&mut self, peer: PodId, end: StreamEnd, now: Now) {
        self.act(now, |requests| {
            requests.cluster.stream_ended(peer, end, requests.out, requests.now)
        });
    }

    /// The next request whose wait is over.
    pub fn poll_verdict(&mut self) -> Option<Verdict> {
        self.queue.verdicts.pop_front()
    }

    /// Whether this pod has been sent every shard that it is to keep, by each peer that answers.
    /// It is false again for a while whenever a peer leaves.
    pub fn is_ready(&self) -> bool {
        self.cluster.is_ready()
    }

    /// Begins to hand usage over. Requests are still decided afterwards.
    pub fn leave(&mut self, now: Now) {
        self.act(now, |requests| requests.cluster.leave(requests.out, requests.now));
    }

    /// Whether, after [`Self::leave`], the peers that answer have all that this pod knows.
    pub fn has_left(&self) -> bool {
        self.cluster.has_left()
    }

    /// Sets the most that [`Memory::keys`] may be. Past it, keys are evicted.
    pub fn set_key_budget(&mut self, bytes: usize) {
        self.key_budget = bytes;
        self.queue.set_budget(bytes);
        self.out.recount();
    }

    pub fn memory(&self) -> Memory {
        Memory {
            keys: self.cluster.key_bytes() + self.queue.bytes().0,
            links: self.cluster.link_bytes(),
        }
    }

    #[cold]
    fn make_room(&mut self, now: Clock) {
        self.out.grown = 0;
        for eviction in 0..EVICTIONS_PER_CALL {
            let (waiting, dry_runs) = self.queue.bytes();
            let excess = (self.cluster.key_bytes() + waiting).saturating_sub(self.key_budget);
            if eviction == 0 {
                self.queue.is_crowded = excess > 0;
            }
            // Waiting dry runs cannot be evicted, and no live key may go for their sake.
            if excess == 0 || !self.cluster.evict(excess <= dry_runs, now) {
                return;
            }
            self.out.stats.shortages += 1;
        }
        self.out.recount();
        self.out.wake_at(Time::AT_ONCE);
    }

    /// How much longer a key is paused or blocked.
    pub fn paused_for(&self, limit: LimitId, key: KeyId, now: Now) -> Option<Duration> {
        let time = self.cluster.limit(limit)?.0.keys.blocked_for(key, self.clock(now));
        (!time.is_zero()).then(|| time.into())
    }

    /// The pod that decides for a key at the moment, unless none does.
    pub fn decider(&self, limit: LimitId, key: KeyId) -> Option<PodId> {
        let (state, group) = self.cluster.limit(limit)?;
        let route = state.keys.route(key, &group.routes);
        route.remote().or(route.decides_here().then_some(self.me))
    }

    /// Takes a search one shard further. True when it is complete.
    pub fn rank(&self, ranking: &mut Ranking, now: Now) -> bool {
        let limit = self.cluster.limit(ranking.limit);
        limit.is_none_or(|(state, group)| state.keys.rank(ranking, &group.routes, self.clock(now)))
    }

    /// The keys of a long limit that have started from zero here since the last call. Each may have
    /// been evicted or lost, so [`Self::restore`] it from the ledger.
    pub fn take_new_keys(&mut self, limit: LimitId, now: Now) -> Vec<KeyId> {
        let now = self.clock(now);
        let limit = self.cluster.limit_mut(limit, &mut self.out, now);
        limit.map(|(state, _)| state.keys.take_new_keys()).unwrap_or_default()
    }

    /// Raises keys to their stored usage. It never lowers one, so it is safe to repeat. Returns how
    /// many could not be read.
    pub fn restore(&mut self, limit: LimitId, keys: &[SavedKey], now: Now) -> usize {
        self.act(now, |Requests { cluster, out, now, .. }| {
            let restore = |saved: &&SavedKey| {
                let is_kept = cluster
                    .limit(limit)
                    .is_some_and(|(_, group)| group.keeps(shard_of(limit, saved.key)));
                let limit = cluster.limit_mut(limit, out, *now);
                limit.is_some_and(|(state, mut cx)| {
                    state.keys.restore(saved, is_kept, &mut cx).is_err()
                })
            };
            keys.iter().filter(restore).count()
        })
    }

    /// What a stored key counts for now. `None` if it cannot be read.
    pub fn stored_usage(&self, limit: LimitId, saved: &SavedKey, now: Now) -> Option<u64> {
        self.cluster.limit(limit)?.0.keys.stored_usage(saved, self.clock(now))
    }

    pub fn limit_stats(&self, limit: LimitId, now: Now) -> Option<LimitStats> {
        let (state, group) = self.cluster.limit(limit)?;
        let (stats, most_used) = state.keys.stats(&group.routes, self.clock(now));
        // The record of demand does not move with a key to a new owner, but its usage does, and is
        // a lower bound.
        let needed = state.suggestion.as_ref().and_then(|suggestion| suggestion.needed());
        let needed_limit = needed.map(|needed| needed.max(most_used));
        Some(LimitStats { bytes: state.bytes(), needed_limit, ..stats })
    }

    pub fn node_stats(&self) -> NodeStats {
        NodeStats { pending: self.queue.len(), ..self.out.stats }
    }

    pub fn group_health(&self, group: GroupId, now: Now) -> Option<GroupHealth> {
        self.cluster.health(group, self.clock(now).mono)
    }

    /// `None` if this pod does not hold the key.
    pub fn key_usage(&self, limit: LimitId, key: KeyId, now: Now) -> Option<KeyUsage> {
        let (state, group) = self.cluster.limit(limit)?;
        state.keys.key_usage(key, &group.routes, self.clock(now))
    }

    /// What this pod holds of a key's count, by which the protocol's invariants are checked.
    pub fn holding(&self, limit: LimitId, key: KeyId, now: Now) -> Holding {
        self.cluster.limit(limit).map_or_else(Holding::default, |(state, group)| Holding {
            unanswered: self.cluster.unanswered(limit, key),
            term: group.owned_term(shard_of(limit, key)),
            ..state.keys.holding(key, self.clock(now))
        })
    }
}
