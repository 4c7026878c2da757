//! The pod's links: one for each peer that it has exchanged messages with, whatever policies they
//! share.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::mem;

use super::link::{Asked, Health, Link};
use crate::hash::{Map, Seed, mix};
use crate::time::{Clock, Nanos, Time};
use crate::wire::{self, item::Kind};
use crate::{GroupId, KeyId, LimitId, Message, PodId};

/// How far this pod is with leaving.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Phase {
    Serving,
    HandingOver,
    SaidGoodbye,
}

pub(super) struct Links {
    pub phase: Phase,
    by_peer: Map<PodId, Link>,
    /// Links that may have something to send.
    touched: Vec<PodId>,
    timers: BinaryHeap<Reverse<(Time, PodId)>>,
    last_session: u64,
    last_barrier: u64,
    pub messages: VecDeque<(PodId, Message)>,
}

impl Links {
    pub fn new(boot: u64) -> Self {
        Self {
            phase: Phase::Serving,
            by_peer: Map::with_hasher(Seed::with_seed(boot)),
            touched: Vec::new(),
            timers: BinaryHeap::new(),
            last_session: boot,
            last_barrier: 0,
            messages: VecDeque::new(),
        }
    }

    pub fn get(&self, pod: PodId) -> Option<&Link> {
        self.by_peer.get(&pod)
    }

    pub fn iter(&self) -> impl Iterator<Item = (PodId, &Link)> {
        self.by_peer.iter().map(|(pod, link)| (*pod, link))
    }

    pub fn health(&self, pod: PodId) -> Health {
        self.get(pod).map(|link| link.health).unwrap_or_default()
    }

    pub fn has_room(&self, pod: PodId) -> bool {
        self.get(pod).is_none_or(Link::has_room)
    }

    /// The link to `pod`, made if need be, and noted as having something to send.
    pub fn to(&mut self, pod: PodId, now: Clock) -> &mut Link {
        if self.touched.last() != Some(&pod) {
            self.touched.push(pod);
        }
        self.by_peer.entry(pod).or_insert_with(|| {
            self.last_session = mix(self.last_session, pod.0);
            new_link(self.last_session, self.phase, now)
        })
    }

    pub fn send(&mut self, to: PodId, limit: LimitId, key: KeyId, kind: Kind, now: Clock) {
        let item =
            wire::Item { limit: limit.0, key: key.0, kind: Some(kind), ..Default::default() };
        self.to(to, now).push(&item, now);
    }

    pub fn replicate(
        &mut self,
        to: PodId,
        limit: LimitId,
        term: u64,
        (key, level): (KeyId, wire::Level),
        now: Clock,
    ) {
        let kind = Some(Kind::Replicate(level));
        self.to(to, now)
            .push(&wire::Item { limit: limit.0, key: key.0, group: 0, term, kind }, now);
    }

    pub fn ask(&mut self, to: PodId, asked: Asked, question: wire::Question, now: Clock) {
        self.send(to, asked.limit, asked.key, Kind::Question(question), now);
        self.to(to, now).note_asked(asked, now.mono);
    }

    pub fn send_about_shard(
        &mut self,
        to: PodId,
        group: GroupId,
        term: u64,
        kind: Kind,
        now: Clock,
    ) {
        let item = wire::Item { group: group.0, term, kind: Some(kind), ..Default::default() };
        self.to(to, now).push(&item, now);
    }

    pub fn next_barrier(&mut self) -> u64 {
        self.last_barrier += 1;
        self.last_barrier
    }

    pub fn say_goodbye(&mut self, now: Clock) {
        self.phase = Phase::SaidGoodbye;
        self.by_peer.values_mut().for_each(|link| say_goodbye(link, now));
        self.touched.extend(self.by_peer.keys());
    }

    /// Forgets all that passed between the two pods, and gives the questions that had no answer.
    pub fn remove(&mut self, pod: PodId) -> VecDeque<Asked> {
        self.by_peer.remove(&pod).map(|link| link.asked).unwrap_or_default()
    }

    /// Like [`Self::remove`], for a peer that has restarted. This pod's session stays the same.
    pub fn restart(&mut self, pod: PodId, now: Clock) -> VecDeque<Asked> {
        let new = new_link(self.to(pod, now).session, self.phase, now);
        mem::replace(self.to(pod, now), new).asked
    }

    pub fn extend_deadlines(&mut self, stall: Nanos) {
        self.by_peer.values_mut().for_each(|link| link.extend_deadlines(stall));
    }

    /// Runs the timers that are due, and gives the peers whose health that changed.
    pub fn run_timers(&mut self, now: Time) -> Vec<PodId> {
        let mut changed = Vec::new();
        while let Some(&Reverse((at, pod))) = self.timers.peek().filter(|timer| timer.0.0 <= now) {
            self.timers.pop();
            if let Some(link) = self.by_peer.get_mut(&pod).filter(|link| link.timer == Some(at)) {
                let before = link.health;
                link.timer = None;
                link.on_timer(now);
                changed.extend((link.health != before).then_some(pod));
                self.touched.push(pod);
            }
        }
        changed
    }

    /// Puts what is due into messages. Gives their number, and the time of the next timer.
    pub fn transmit(&mut self, now: Clock) -> (u64, Time) {
        let before = self.messages.len();
        self.touched.sort_unstable();
        self.touched.dedup();
        for pod in self.touched.drain(..) {
            let Some(link) = self.by_peer.get_mut(&pod) else { continue };
            while let Some(message) = link.transmit(now) {
                let leaving = self.phase != Phase::Serving;
                self.messages.push_back((pod, Message { leaving, ..message }));
            }
            if let Some(at) = link.next_timer().filter(|at| link.timer.is_none_or(|old| *at < old))
            {
                link.timer = Some(at);
                self.timers.push(Reverse((at, pod)));
            }
        }
        let next_timer = self.timers.peek().map_or(Time::NEVER, |timer| timer.0.0);
        ((self.messages.len() - before) as u64, next_timer)
    }
}

fn new_link(session: u64, phase: Phase, now: Clock) -> Link {
    let mut link = Link::new(session);
    if phase == Phase::SaidGoodbye {
        say_goodbye(&mut link, now);
    }
    link
}

fn say_goodbye(link: &mut Link, now: Clock) {
    link.push(
        &wire::Item { kind: Some(Kind::Goodbye(wire::Closed {})), ..Default::default() },
        now,
    );
    link.ping();
}
