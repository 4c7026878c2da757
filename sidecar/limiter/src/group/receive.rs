//! Acting on a peer's message.

use std::mem;

use super::roster::Presence;
use super::{Group, Route};
use crate::hash::shard_of;
use crate::limit::Adopt;
use crate::output::{Event, Output};
use crate::time::CENTURY;
use crate::wire::{self, item::Kind};
use crate::{KeyId, LimitId, Message, Now, PodId};

/// Past this many, a question is answered from whatever this pod has.
const MAX_DEFERRED: usize = 50_000;

/// Where an item came from, and what it is about.
#[derive(Clone, Copy)]
struct Origin {
    from: PodId,
    limit: LimitId,
    key: KeyId,
    /// When it was written: by this pod's monotonic clock, and the sender's wall clock.
    sent: Now,
}

pub(super) struct Deferred {
    origin: Origin,
    question: wire::Question,
}

impl Group {
    pub fn receive(&mut self, from: PodId, message: Message, out: &mut Output, now: Now) {
        if from == self.routes.me || message.boot == 0 || self.roster.get(from).is_none() {
            out.stats.rejected += 1;
            return;
        }
        out.wake_at(0);
        if !self.recognize(from, &message, out, now) {
            return;
        }
        let link = self.link(from, now);
        if link.on_ack(message.ack, now) && link.suspect_since.take().is_some() {
            link.resend(now);
            self.roster.set_unreachable(from, false);
            self.roster.changed = true;
        }
        self.note_presence(from, &message, out, now);
        self.reroute(out, now);
        let link = self.link(from, now);
        if message.resend || link.suspect_since.is_some() {
            link.resend(now);
        }
        link.on_batches(message.base, message.batches, now);
        let latency = link.latency();
        while let Some((batch, came)) = self.link(from, now).next_batch() {
            let sent = Now {
                mono: came.saturating_sub(batch.age.saturating_add(latency)),
                wall: batch.wall,
            };
            for item in batch.items {
                let origin =
                    Origin { from, limit: LimitId(item.limit), key: KeyId(item.key), sent };
                let sane = item.kind.is_none_or(|kind| self.on_item(origin, kind, out, now));
                out.stats.rejected += u64::from(!sane);
            }
        }
        self.reroute(out, now);
    }

    /// Settles which boots are talking. False if the message is from or for an earlier one.
    fn recognize(&mut self, from: PodId, message: &Message, out: &mut Output, now: Now) -> bool {
        let link = self.link(from, now);
        if message.boot == link.old_boot && link.suspect_since.is_none() {
            // Unless it was the other way round, and the boot on record is the one that is gone.
            link.ping();
            return false;
        }
        if link.boot == 0 {
            link.boot = message.boot;
        } else if link.boot != message.boot {
            link.restart(message.boot);
            self.lose(from, out, now);
            self.forget_custody_of(from);
            self.roster.set(from, Presence::Heard(now.mono as i64), now);
        }
        let meant_for_me = message.peer_boot == 0 || message.peer_boot == self.boot;
        if !meant_for_me {
            self.link(from, now).ack_now();
        }
        meant_for_me
    }

    fn note_presence(&mut self, from: PodId, message: &Message, out: &mut Output, now: Now) {
        let Some(&before) = self.roster.get(from) else { return };
        if message.leaving && !before.has_left() {
            self.roster.set(from, Presence::Left(now.mono as i64), now);
            self.link(from, now).said_goodbye = true;
            self.lose(from, out, now);
        } else if !message.leaving && !self.link(from, now).said_goodbye {
            self.roster.set(from, Presence::Heard(now.mono as i64), now);
            if !before.is_up() && self.roster.is_up(from) {
                self.spread_news(now);
            }
        }
        if message.starting && now.since(self.started) < super::handover::FIRST_WAIT {
            self.starting_peers.insert(from);
        }
        let Some(heartbeat) = &message.heartbeat else { return };
        for pod in self.roster.merge(heartbeat, now) {
            self.spread_news(now);
            if self.roster.get(pod).is_some_and(|member| member.has_left()) {
                self.lose(pod, out, now);
            } else if self.links.get(&pod).is_some_and(|link| link.suspect_since.is_some()) {
                self.link(pod, now).resend(now);
            }
        }
        if heartbeat.probe {
            self.link(from, now).heartbeat = Some(self.roster.heartbeat(false, now));
        }
    }

    /// False if no honest peer could have written it.
    fn on_item(&mut self, origin: Origin, kind: Kind, out: &mut Output, now: Now) -> bool {
        let Origin { from, limit: id, key, sent } = origin;
        let route = self.routes.shards[shard_of(id, key)];
        let how = match kind {
            Kind::Snapshot(_) if route == Route::Awaiting => Adopt::Replace,
            _ if route == Route::Remote(from) => Adopt::Replace,
            _ => Adopt::Merge,
        };
        match kind {
            // Its sender takes these back on hearing the goodbye.
            Kind::Question(_) | Kind::Snapshot(_) | Kind::HandedOver(_) if self.leaving => true,
            Kind::Question(question)
                if route == Route::Awaiting && self.deferred.len() < MAX_DEFERRED =>
            {
                self.deferred.push(Deferred { origin, question });
                true
            }
            Kind::Question(question) => self.answer(origin, &question, out, now),
            Kind::HandedOver(handed) => {
                self.on_handed_over(from, handed);
                true
            }
            Kind::Advance(wire::Advance { by, after }) => {
                out.events.push_back(Event::Advance {
                    limit: id,
                    key,
                    by,
                    after: sent.mono + after.min(CENTURY),
                });
                true
            }
            Kind::Answer(answer) => {
                let link = self.link(from, now);
                let asked = link
                    .questions
                    .get(&answer.id)
                    .is_some_and(|asked| (asked.0, asked.1) == (id, key));
                if asked {
                    link.questions.remove(&answer.id);
                }
                let limit = self.limit(id, out, now);
                limit.is_none_or(|(limit, mut cx)| match asked {
                    true => limit.on_answer(key, &answer, sent, &mut cx),
                    false => limit.return_grant(key, answer.granted, sent, &mut cx),
                })
            }
            Kind::Level(level) | Kind::Snapshot(level) => {
                let limit = self.limit(id, out, now).filter(|(limit, _)| limit.is_shared());
                limit.is_none_or(|(limit, mut cx)| limit.on_level(key, &level, how, sent, &mut cx))
            }
            Kind::Demand(demand) => {
                let limit = self.limit(id, out, now);
                limit.is_none_or(|(limit, mut cx)| limit.on_demand(key, &demand, sent, &mut cx))
            }
        }
    }

    fn answer(
        &mut self,
        origin: Origin,
        question: &wire::Question,
        out: &mut Output,
        now: Now,
    ) -> bool {
        let Origin { from, limit: id, key, sent } = origin;
        let known = self.limit(id, out, now).filter(|(limit, _)| limit.is_shared());
        let answer = known.map(|(limit, mut cx)| limit.answer(from, key, question, sent, &mut cx));
        let sane = !matches!(answer, Some(None));
        let answer =
            answer.flatten().unwrap_or(wire::Answer { id: question.id, ..Default::default() });
        self.send_advances(id, out, now);
        if self.roster.get(from).is_some() {
            self.send(from, id, key, Kind::Answer(answer), now);
        }
        sane
    }

    /// Answers the questions whose shards have arrived, or `all`.
    pub(super) fn answer_deferred(&mut self, all: bool, out: &mut Output, now: Now) {
        for deferred in mem::take(&mut self.deferred) {
            let origin = deferred.origin;
            if all || self.routes.shards[shard_of(origin.limit, origin.key)] != Route::Awaiting {
                out.stats.rejected += u64::from(!self.answer(origin, &deferred.question, out, now));
            } else {
                self.deferred.push(deferred);
            }
        }
    }
}
