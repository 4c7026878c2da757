//! The public face: every group of one pod, and the requests that wait on them.

mod request;
mod settle;
mod waiting;

use std::collections::VecDeque;
use std::time::Duration;

use self::waiting::Waiting;
use crate::group::{Group, Route};
use crate::hash::{Map, Seed, mix};
use crate::limit::{Context, Limit};
use crate::output::Output;
use crate::time::{MS, NEVER, SECOND};
use crate::{
    Checkpoint, GroupHealth, GroupId, GroupSpec, KeyId, KeyUsage, LimitId, LimitStats, Message,
    NodeStats, Now, PodId, SavedKey, Verdict,
};

/// A tick this late means that the process was not running.
const STALL: u64 = 20 * MS;

/// Every limit of one pod.
pub struct Limiter {
    me: PodId,
    /// Changes with each group that is made, to give it a boot id of its own.
    boot: u64,
    groups: Vec<Group>,
    /// Each limit's group, and its place there.
    index: Map<LimitId, (usize, usize)>,
    waiting: Waiting,
    verdicts: VecDeque<Verdict>,
    out: Output,
    /// What [`Self::next_wake`] last said.
    promised: u64,
    /// When a tick was last known to be due, and until when silence is put down to a stall.
    expected: u64,
    stalled_until: u64,
    latest: u64,
    /// The wall clock less the monotonic one, held steady against jitter.
    epoch: u64,
}

impl Limiter {
    /// `boot` is random, and different each time the process starts.
    pub fn new(me: PodId, boot: u64) -> Self {
        let seed = Seed::with_seed(boot);
        Self {
            me,
            boot,
            groups: Vec::new(),
            index: Map::with_hasher(seed.clone()),
            waiting: Waiting::new(&seed),
            verdicts: VecDeque::new(),
            out: Output { due: NEVER, ..Output::default() },
            promised: NEVER,
            expected: NEVER,
            stalled_until: 0,
            latest: 0,
            epoch: 0,
        }
    }

    /// Replaces all groups and limits. Usage follows each [`LimitId`].
    pub fn configure(&mut self, groups: &[GroupSpec], now: Now) {
        let now = self.clock(now);
        let mut old = std::mem::take(&mut self.groups);
        for spec in groups {
            let kept =
                old.iter().position(|group| group.id == spec.id).map(|at| old.swap_remove(at));
            let mut group = kept.unwrap_or_else(|| {
                self.boot = mix(self.boot, spec.id.0);
                Group::new(spec, self.me, self.boot, now)
            });
            group.configure(spec, &mut self.out, now);
            self.groups.push(group);
        }
        for group in &mut old {
            // The policy may go on without this pod. One attempt is all that it gets.
            group.leave(&mut self.out, now);
            group.tick(false, &mut self.out, now);
            group.limits.iter_mut().for_each(|limit| limit.accounts.release_all(&mut self.out));
        }
        self.index.clear();
        for (g, group) in self.groups.iter().enumerate() {
            self.index
                .extend(group.limits.iter().enumerate().map(|(l, limit)| (limit.spec.id, (g, l))));
        }
        self.release_orphans(now);
        self.run_events(now);
    }

    /// Threads read the clock before they take the lock, so readings may arrive out of order.
    #[inline]
    fn clock(&mut self, now: Now) -> Now {
        self.latest = self.latest.max(now.mono);
        now.at(self.latest)
    }

    #[inline]
    fn limit_mut(&mut self, id: LimitId, now: Now) -> Option<(&mut Limit, Context<'_>)> {
        let &(group, at) = self.index.get(&id)?;
        let group = &mut self.groups[group];
        Some((&mut group.limits[at], Context { routes: &group.routes, out: &mut self.out, now }))
    }

    #[inline]
    fn limit(&self, id: LimitId) -> Option<(&Limit, &Group)> {
        let &(group, at) = self.index.get(&id)?;
        Some((&self.groups[group].limits[at], &self.groups[group]))
    }

    /// Whether the gossip task must be woken, because something is due before the time that
    /// [`Self::next_wake`] last gave. Call it after anything done outside that task.
    #[inline]
    pub fn take_wake(&mut self) -> bool {
        let sooner = self.out.due < self.promised;
        if sooner {
            self.next_wake();
        }
        sooner
    }

    /// When to call [`Self::tick`], on the monotonic clock. It may be in the past.
    pub fn next_wake(&mut self) -> u64 {
        self.promised = self.out.due;
        self.expected = self.expected.min(self.promised.max(self.latest));
        self.promised
    }

    /// Does a bounded amount of what is due.
    pub fn tick(&mut self, now: Now) {
        let now = self.clock(now);
        let late = now.since(std::mem::replace(&mut self.expected, NEVER));
        // Not twice in a row, or a pod that is always late would never give up on a peer.
        if late > STALL && now.since(self.stalled_until) > late + STALL {
            self.stalled_until = now.mono + STALL / 2;
        }
        self.out.due = NEVER;
        self.run_timers(now);
        for group in &mut self.groups {
            group.tick(now.mono < self.stalled_until, &mut self.out, now);
        }
        self.run_events(now);
        self.out.wake_at(self.waiting.next_timer());
    }

    /// Takes a message from an authenticated peer. Call [`Self::tick`] after one or several.
    pub fn receive(&mut self, from: PodId, message: Message, now: Now) {
        let now = self.clock(now);
        self.out.stats.messages_received += 1;
        match self.groups.iter_mut().find(|group| group.id.0 == message.group) {
            Some(group) => group.receive(from, message, &mut self.out, now),
            None => self.out.stats.rejected += 1,
        }
        self.run_events(now);
    }

    /// The next message to send. It may be dropped if its link is down or full.
    pub fn poll_transmit(&mut self) -> Option<(PodId, Message)> {
        self.out.messages.pop_front()
    }

    /// The next request whose wait is over.
    pub fn poll_verdict(&mut self) -> Option<Verdict> {
        self.verdicts.pop_front()
    }

    /// Whether every group has been handed its usage, or has waited 2 s for it. Until then
    /// requests may wait, so first report readiness after it. It is false again for a moment
    /// whenever a peer hands over.
    pub fn is_ready(&self) -> bool {
        self.groups.iter().all(Group::is_ready)
    }

    /// Says goodbye and hands usage over. Requests are still decided afterwards.
    pub fn leave(&mut self, now: Now) {
        let now = self.clock(now);
        self.groups.iter_mut().for_each(|group| group.leave(&mut self.out, now));
        self.run_events(now);
    }

    /// Whether, after [`Self::leave`], every peer that answers has all that this pod knows.
    pub fn has_left(&self) -> bool {
        self.groups.iter().all(Group::has_left)
    }

    /// How much longer a key is paused or blocked.
    pub fn paused_for(&self, limit: LimitId, key: KeyId, now: Now) -> Option<Duration> {
        let time = self.limit(limit)?.0.paused_for(key, now);
        (time > 0).then(|| Duration::from_nanos(time))
    }

    /// The pod that decides for a key at the moment, unless none can be reached.
    pub fn arbiter(&self, limit: LimitId, key: KeyId) -> Option<PodId> {
        let (limit, group) = self.limit(limit)?;
        match limit.route(key, &group.routes) {
            Route::Remote(pod) => Some(pod),
            Route::Cut => None,
            _ => Some(self.me),
        }
    }

    /// The `max_keys` most used keys that this pod arbitrates, to be stored. `None` for a limit of
    /// less than an hour or of one pod. Reads the limit's whole table.
    pub fn checkpoint(&mut self, limit: LimitId, max_keys: usize, now: Now) -> Option<Checkpoint> {
        let now = self.clock(now);
        let epoch = now.wall.saturating_sub(now.mono);
        if epoch.abs_diff(self.epoch) > SECOND {
            self.epoch = epoch;
        }
        let (limit, group) = self.limit(limit)?;
        let wall = if limit.reads_calendar() { now.wall } else { self.epoch + now.mono };
        limit.checkpoint(max_keys, &group.routes, Now { wall, ..now })
    }

    /// Raises keys to their stored usage, so it is harmless to repeat and beside live peers.
    /// Returns how many could not be read.
    pub fn restore(&mut self, limit: LimitId, keys: &[SavedKey], now: Now) -> usize {
        let now = self.clock(now);
        let Some((limit, mut cx)) = self.limit_mut(limit, now) else { return 0 };
        keys.iter().filter(|saved| !limit.restore(saved, &mut cx)).count()
    }

    pub fn limit_stats(&self, limit: LimitId, now: Now) -> Option<LimitStats> {
        self.limit(limit).map(|(limit, group)| limit.stats(&group.routes, now))
    }

    pub fn node_stats(&self) -> NodeStats {
        NodeStats { pending: self.waiting.len(), ..self.out.stats }
    }

    pub fn group_health(&self, group: GroupId, now: Now) -> Option<GroupHealth> {
        self.groups.iter().find(|known| known.id == group).map(|group| group.health(now))
    }

    /// `None` if this pod does not hold the key.
    pub fn key_usage(&self, limit: LimitId, key: KeyId, now: Now) -> Option<KeyUsage> {
        self.limit(limit)?.0.key_usage(key, now)
    }

    /// The `count` most used keys that this pod holds. Reads the limit's whole table.
    pub fn busiest_keys(&self, limit: LimitId, count: usize, now: Now) -> Vec<KeyUsage> {
        self.limit(limit).map(|(limit, _)| limit.busiest(count, now)).unwrap_or_default()
    }
}
