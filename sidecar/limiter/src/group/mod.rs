//! One group's share of the protocol: its pods, links and limits, and what is due when.

mod handover;
mod link;
mod peers;
mod receive;
mod roster;
mod routes;
mod send;

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::time::Duration;

pub(crate) use routes::{Fraction, Route, Routes};

use self::handover::{Custody, Snapshot};
use self::{link::Link, receive::Deferred, roster::Roster};
use crate::hash::{Map, SHARDS, Seed, Set, mix};
use crate::limit::{Context, Limit};
use crate::output::Output;
use crate::time::{MS, NEVER};
use crate::usage::LEASE;
use crate::{GroupHealth, GroupId, GroupSpec, KeyId, LimitId, Now, PodId};

/// Time between heartbeats, and between sweeps of a shard.
const STEP: u64 = 250 * MS;

/// The most keys that one tick reports, copies or hands over.
const WORK_PER_TICK: usize = 2048;

pub(crate) struct Group {
    pub id: GroupId,
    boot: u64,
    started: u64,
    pub limits: Vec<Limit>,
    pub routes: Routes,
    roster: Roster,
    links: Map<PodId, Link>,
    /// Links that may have something to send.
    touched: Vec<PodId>,
    timers: BinaryHeap<Reverse<(u64, PodId)>>,
    custody: [Custody; SHARDS],
    snapshots: Vec<Snapshot>,
    /// Questions about shards whose usage has yet to be handed over.
    deferred: Vec<Deferred>,
    /// Changed keys still to be copied to their backups in this round.
    replicas: VecDeque<(LimitId, KeyId)>,
    /// Peers heard while they were starting too. If that is all of them, there is no usage to await.
    starting_peers: Set<PodId>,
    next_question: u64,
    /// Until then, another peer's failure is the second.
    failed_over_until: u64,
    step_at: u64,
    heartbeat_at: u64,
    recount_at: u64,
    next_sweep: usize,
    leaving: bool,
}

impl Group {
    /// `boot` must be new each time.
    pub fn new(spec: &GroupSpec, me: PodId, boot: u64, now: Now) -> Self {
        let seed = Seed::with_seed(boot);
        let mut group = Self {
            id: spec.id,
            boot: boot.max(1),
            started: now.mono,
            limits: Vec::new(),
            routes: Routes::alone(me),
            roster: Roster::new(spec.id, me, &spec.peers, now),
            links: Map::with_hasher(seed.clone()),
            touched: Vec::new(),
            timers: BinaryHeap::new(),
            custody: [Custody::starting(now); SHARDS],
            snapshots: Vec::new(),
            deferred: Vec::new(),
            replicas: VecDeque::new(),
            starting_peers: Set::with_hasher(seed),
            next_question: 1,
            failed_over_until: 0,
            step_at: now.mono + STEP,
            heartbeat_at: now.mono + boot % STEP,
            recount_at: now.mono,
            next_sweep: 0,
            leaving: false,
        };
        group.greet(now);
        group
    }

    pub fn configure(&mut self, spec: &GroupSpec, out: &mut Output, now: Now) {
        let mut old = std::mem::take(&mut self.limits);
        for spec in &spec.limits {
            let kept = old.iter().position(|limit| limit.continues_as(spec));
            let mut limit = kept.map_or_else(
                || Limit::new(spec, mix(self.boot, spec.id.0)),
                |at| old.swap_remove(at),
            );
            // What it had listed may now have another route.
            self.roster.changed |= limit.spec.scope != spec.scope;
            limit.edit(spec, now);
            self.limits.push(limit);
        }
        old.iter_mut().for_each(|limit| limit.accounts.release_all(out));
        self.limits.sort_by_key(|limit| limit.spec.id);
        for pod in self.roster.update(&spec.peers) {
            self.lose(pod, out, now);
            self.links.remove(&pod);
        }
        self.reroute(out, now);
        out.wake_at(0);
    }

    /// A limit, and what it needs to act.
    fn limit<'a>(
        &'a mut self,
        id: LimitId,
        out: &'a mut Output,
        now: Now,
    ) -> Option<(&'a mut Limit, Context<'a>)> {
        let at = self.limits.binary_search_by_key(&id, |limit| limit.spec.id).ok()?;
        Some((&mut self.limits[at], Context { routes: &self.routes, out, now }))
    }

    /// `stalled` says that this process has not run for a while, so peers' silence proves nothing.
    pub fn tick(&mut self, stalled: bool, out: &mut Output, now: Now) {
        if self.step_at <= now.mono {
            self.step(stalled, out, now);
        }
        self.run_timers(stalled, out, now);
        self.end_waits(now);
        self.reroute(out, now);
        if self.heartbeat_at <= now.mono {
            self.send_heartbeats(now);
        }
        self.send_work(out, now);
        self.transmit(out, now);
        let rounds = self.limits.iter().map(|limit| limit.accounts.round_at);
        let timer = self.timers.peek().map_or(NEVER, |timer| timer.0.0);
        out.wake_at(rounds.chain([self.step_at, self.heartbeat_at, timer]).min().unwrap_or(NEVER));
    }

    fn step(&mut self, stalled: bool, out: &mut Output, now: Now) {
        self.step_at = now.mono + STEP;
        if !stalled {
            self.roster.notice_silence(now);
        }
        // A suspect's standing depends on what others say of it.
        self.roster.changed |=
            self.routes.shards.iter().any(|route| matches!(route, Route::StandIn | Route::Cut));
        let recount = self.recount_at <= now.mono && self.routes.members > 1;
        if recount {
            self.recount_at = now.mono + LEASE / 4;
        }
        let mut cx = Context { routes: &self.routes, out, now };
        for limit in &mut self.limits {
            limit.sweep(self.next_sweep, &cx);
            if recount {
                limit.accounts.recount(&mut cx);
            }
        }
        self.next_sweep = (self.next_sweep + 1) % SHARDS;
    }

    pub fn is_ready(&self) -> bool {
        !self.routes.shards.contains(&Route::Awaiting)
    }

    pub fn health(&self, now: Now) -> GroupHealth {
        let silent = self.roster.peers().filter(|member| {
            member.counts() && (!member.is_up() || member.presence == roster::Presence::NoNews)
        });
        let lag = self.links.values().map(|link| link.lag(now)).max().unwrap_or(0);
        GroupHealth {
            peers: self.routes.members as usize,
            silent: silent.map(|member| member.pod).collect(),
            isolated: self.routes.isolated(),
            lag: Duration::from_nanos(lag),
        }
    }
}
