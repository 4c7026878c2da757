//! Turning what the limits have to say into items, and items into messages.

use std::mem;

use super::handover::FIRST_WAIT;
use super::{Group, Route, WORK_PER_TICK};
use crate::limit::{Context, Notice};
use crate::output::Output;
use crate::wire::{self, item::Kind};
use crate::{KeyId, LimitId, Message, Now, PodId};

impl Group {
    pub(super) fn send(&mut self, to: PodId, limit: LimitId, key: KeyId, kind: Kind, now: Now) {
        self.link(to, now).push(wire::Item { limit: limit.0, key: key.0, kind: Some(kind) }, now);
    }

    /// For news that a peer in trouble can do without.
    fn send_if_listening(&mut self, to: PodId, limit: LimitId, key: KeyId, kind: Kind, now: Now) {
        let troubled = self
            .links
            .get(&to)
            .is_some_and(|link| link.suspect_since.is_some() || link.is_congested());
        if !troubled {
            self.send(to, limit, key, kind, now);
        }
    }

    /// The most pressing first, and the rest in another tick if there is too much.
    pub(super) fn send_work(&mut self, out: &mut Output, now: Now) {
        let mut budget = WORK_PER_TICK;
        for at in 0..self.limits.len() {
            if self.limits[at].accounts.round_at <= now.mono {
                self.start_round(at, out, now);
            }
            self.send_notices(at, out, now);
            self.send_questions(at, &mut budget, out, now);
        }
        self.send_snapshots(&mut budget, out, now);
        self.send_replicas(&mut budget, out, now);
        if budget == 0 {
            out.wake_at(0);
        }
    }

    fn start_round(&mut self, at: usize, out: &mut Output, now: Now) {
        let limit = &mut self.limits[at];
        let id = limit.spec.id;
        let mut cx = Context { routes: &self.routes, out, now };
        limit.accounts.start_round();
        self.replicas.extend(limit.take_changed().into_iter().map(|key| (id, key)));
        for (to, key, demand) in limit.flush_demand(&mut cx) {
            self.send_if_listening(to, id, key, Kind::Demand(demand), now);
        }
    }

    fn send_questions(&mut self, at: usize, budget: &mut usize, out: &mut Output, now: Now) {
        // From the end, where waiting requests are, ahead of the rest of a round.
        while *budget > 0
            && let Some(key) = self.limits[at].accounts.urgent.pop()
        {
            *budget -= 1;
            let limit = &mut self.limits[at];
            let (id, mut cx) = (limit.spec.id, Context { routes: &self.routes, out, now });
            if let Some((to, question)) = limit.question(key, self.next_question, &mut cx) {
                self.next_question += 1;
                self.send(to, id, key, Kind::Question(question), now);
            }
        }
    }

    pub(super) fn send_advances(&mut self, id: LimitId, out: &mut Output, now: Now) {
        let advances = self.limit(id, out, now).map(|(limit, _)| mem::take(&mut limit.advances));
        for (to, key, advance) in advances.into_iter().flatten() {
            if self.roster.is_up(to) {
                self.send_if_listening(to, id, key, Kind::Advance(advance), now);
            }
        }
    }

    fn send_notices(&mut self, at: usize, out: &mut Output, now: Now) {
        let id = self.limits[at].spec.id;
        self.send_advances(id, out, now);
        let mut notices = mem::take(&mut self.limits[at].notices);
        notices.sort_unstable();
        notices.dedup();
        for notice in notices {
            let (limit, cx) = (&self.limits[at], Context { routes: &self.routes, out, now });
            let key = match notice {
                Notice::Low(key) | Notice::Paused(key) => key,
                Notice::Blocked(key) if limit.admits_alone(key, &cx) => key,
                Notice::Blocked(key) | Notice::Replica(key) => {
                    self.replicas.push_front((id, key));
                    continue;
                }
            };
            if matches!(limit.route(key, cx.routes), Route::Arbiter | Route::StandIn) {
                let peers = self.roster.peers().filter(|member| member.is_up());
                let levels: Vec<_> = peers
                    .map(|member| (member.pod, limit.level_for(member.pod, key, &cx)))
                    .collect();
                for (to, level) in levels {
                    self.send_if_listening(to, id, key, Kind::Level(level), now);
                }
            }
        }
    }

    fn send_replicas(&mut self, budget: &mut usize, out: &mut Output, now: Now) {
        while *budget > 0
            && let Some((id, key)) = self.replicas.pop_front()
        {
            *budget -= 1;
            let Some(backup) = self.routes.backup(id, key) else { continue };
            let congested = self.links.get(&backup).is_some_and(|link| link.is_congested());
            let Some((limit, mut cx)) = self.limit(id, out, now) else { continue };
            if congested {
                limit.mark_changed(key, &mut cx);
            } else {
                let level = limit.level(key, &cx);
                self.send(backup, id, key, Kind::Level(level), now);
            }
        }
        if self.replicas.is_empty() {
            self.replicas.shrink_to(1024);
        }
    }

    pub(super) fn transmit(&mut self, out: &mut Output, now: Now) {
        let mut touched = mem::take(&mut self.touched);
        touched.sort_unstable();
        touched.dedup();
        for pod in touched.drain(..) {
            let Some(link) = self.links.get_mut(&pod) else { continue };
            while let Some(message) = link.transmit(now) {
                let starting = now.since(self.started) < FIRST_WAIT;
                let message = Message {
                    group: self.id.0,
                    boot: self.boot,
                    starting,
                    leaving: self.leaving,
                    ..message
                };
                out.stats.messages_sent += 1;
                out.messages.push_back((pod, message));
            }
            // A pod that has left acknowledges nothing more.
            if self.roster.get(pod).is_some_and(|member| member.has_left()) {
                link.take_unacked(now);
            }
            self.schedule(pod, now.mono + 1);
        }
        self.touched = touched;
    }
}
