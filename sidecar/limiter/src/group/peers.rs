//! Peers coming and going: greetings, heartbeats, suspicion and goodbyes.

use std::cmp::Reverse;

use super::link::Link;
use super::{Group, STEP};
use crate::hash::SHARDS;
use crate::output::Output;
use crate::time::{MS, NEVER, SECOND};
use crate::wire::item::Kind;
use crate::{KeyId, LimitId, Now, PodId};

/// In a group up to this size, a pod greets every peer and says goodbye to each.
const SMALL_GROUP: usize = 64;

/// A peer that has been suspect this long no longer counts as on this pod's side.
const UNREACHABLE_AFTER: u64 = 2 * SECOND;

/// After a stall, peers get this long to be heard before any is suspected.
const STALL_GRACE: u64 = 20 * MS;

impl Group {
    /// The link to `pod`, made if need be, and noted as having something to send.
    pub(super) fn link(&mut self, pod: PodId, now: Now) -> &mut Link {
        if self.touched.last() != Some(&pod) {
            self.touched.push(pod);
        }
        self.links.entry(pod).or_insert_with(|| {
            let mut link = Link::new(now);
            if self.leaving {
                link.freeze_ack();
            }
            link
        })
    }

    /// The peers most concerned when this pod comes or goes: in a large group, the other leaders of
    /// the shards that it keeps or may soon keep, and those it has talked with.
    fn concerned(&self) -> Vec<PodId> {
        let me = self.routes.me;
        let mut pods: Vec<_> = if self.roster.members.len() <= SMALL_GROUP {
            self.roster
                .peers()
                .filter(|member| !member.has_left())
                .map(|member| member.pod)
                .collect()
        } else {
            let leaders = (0..SHARDS).map(|shard| {
                self.roster.first::<8>(shard, |member| member.counts() || member.pod == me)
            });
            let near = leaders.filter(|leaders| leaders.contains(&Some(me))).flatten().flatten();
            near.chain(self.links.keys().copied()).filter(|pod| *pod != me).collect()
        };
        pods.sort_unstable();
        pods.dedup();
        pods
    }

    pub(super) fn greet(&mut self, now: Now) {
        for pod in self.concerned() {
            let heartbeat = self.roster.heartbeat(true, now);
            let link = self.link(pod, now);
            link.ping();
            link.heartbeat = Some(heartbeat);
        }
    }

    pub fn leave(&mut self, out: &mut Output, now: Now) {
        if self.leaving {
            return;
        }
        self.answer_deferred(true, out, now);
        self.leaving = true;
        self.links.values_mut().for_each(Link::freeze_ack);
        for pod in self.concerned() {
            if self.link(pod, now).suspect_since.is_some() {
                self.pass_over(pod, out, now);
            }
            self.link(pod, now).ping();
        }
        self.keep_only_arbitrated();
        self.limits.iter_mut().for_each(|limit| limit.accounts.start_round());
        self.roster.changed = true;
        self.reroute(out, now);
        out.wake_at(0);
    }

    pub fn has_left(&self) -> bool {
        let waiting = |(pod, link): (&PodId, &Link)| {
            !link.is_flushed() && link.suspect_since.is_none() && self.roster.is_up(*pod)
        };
        self.leaving
            && self.snapshots.is_empty()
            && !self.links.iter().any(waiting)
            && self.limits.iter().all(|limit| limit.accounts.is_settled())
    }

    pub(super) fn send_heartbeats(&mut self, now: Now) {
        self.heartbeat_at = now.mono + STEP;
        let (neighbour, sought) = self.roster.next_targets();
        for (pod, probe) in [(neighbour, false), (sought, true)] {
            if let Some(pod) = pod {
                self.link(pod, now).heartbeat = Some(self.roster.heartbeat(probe, now));
            }
        }
    }

    /// Has the next heartbeat go early, as there is news.
    pub(super) fn spread_news(&mut self, now: Now) {
        self.heartbeat_at = self.heartbeat_at.min(now.mono + STEP / 8);
    }

    /// The longest wait between attempts to reach `pod`.
    pub(super) fn slowest_retry(&self, pod: PodId) -> u64 {
        let needed = self.roster.members.len() <= SMALL_GROUP || self.routes.homes.contains(&pod);
        if needed { 400 * MS } else { 8 * SECOND }
    }

    /// Sets the link's timer for whatever it next has to do.
    pub(super) fn schedule(&mut self, pod: PodId, not_before: u64) {
        let slowest = self.slowest_retry(pod);
        let unreachable = self.roster.get(pod).is_none_or(|member| member.unreachable);
        let Some(link) = self.links.get_mut(&pod) else { return };
        let verdict_at = match link.suspect_since {
            None => link.suspect_at(self.failed_over_until > not_before),
            Some(_) if unreachable => NEVER,
            Some(since) => since + UNREACHABLE_AFTER,
        };
        let at = link.next_timer(slowest).min(verdict_at).max(not_before);
        if at < link.timer.unwrap_or(NEVER) {
            link.timer = Some(at);
            self.timers.push(Reverse((at, pod)));
        }
    }

    pub(super) fn run_timers(&mut self, stalled: bool, out: &mut Output, now: Now) {
        while let Some(&Reverse((at, pod))) =
            self.timers.peek().filter(|timer| timer.0.0 <= now.mono)
        {
            self.timers.pop();
            let slowest = self.slowest_retry(pod);
            let Some(link) = self.links.get_mut(&pod).filter(|link| link.timer == Some(at)) else {
                continue;
            };
            link.timer = None;
            if stalled {
                self.schedule(pod, now.mono + STALL_GRACE);
                continue;
            }
            link.on_timer(slowest, now);
            match link.suspect_since {
                None if link.suspect_at(self.failed_over_until > now.mono) <= now.mono => {
                    link.suspect_since = Some(now.mono);
                    if !link.questions.is_empty() {
                        out.stats.failovers += 1;
                        self.failed_over_until = now.mono + SECOND;
                    }
                    // So that there is something for it to acknowledge when it is back.
                    link.ping();
                    self.roster.changed = true;
                    self.abandon_questions(pod, out, now);
                    if self.leaving {
                        self.pass_over(pod, out, now);
                    }
                }
                Some(since) if now.since(since) >= UNREACHABLE_AFTER => {
                    self.roster.set_unreachable(pod, true)
                }
                _ => {}
            }
            self.touched.push(pod);
        }
    }

    fn abandon_questions(&mut self, pod: PodId, out: &mut Output, now: Now) {
        let questions = self.links.get_mut(&pod).map(|link| std::mem::take(&mut link.questions));
        for (id, (limit, key, _)) in questions.into_iter().flatten() {
            if let Some((limit, mut cx)) = self.limit(limit, out, now) {
                limit.abandon(key, id, &mut cx);
            }
        }
    }

    /// A leaver has no time to wait for a suspect, so the next pod in line gets what was meant for it.
    fn pass_over(&mut self, pod: PodId, out: &mut Output, now: Now) {
        self.reclaim(pod, out, now);
        self.roster.set_unreachable(pod, true);
    }

    /// Takes back the spending that `pod` has not acknowledged, to report it elsewhere.
    fn reclaim(&mut self, pod: PodId, out: &mut Output, now: Now) {
        let unacked = self.links.get_mut(&pod).map(|link| link.take_unacked(now));
        for (batch, written) in unacked.into_iter().flatten() {
            for item in batch.items {
                if let Some(Kind::Question(question)) = &item.kind
                    && let Some((limit, mut cx)) = self.limit(LimitId(item.limit), out, now)
                {
                    limit.reclaim(KeyId(item.key), question, written, &mut cx);
                }
            }
        }
    }

    /// For a pod that has left, restarted or been removed: takes back what it never acted on.
    pub(super) fn lose(&mut self, pod: PodId, out: &mut Output, now: Now) {
        self.abandon_questions(pod, out, now);
        self.reclaim(pod, out, now);
        if let Some(link) = self.links.get_mut(&pod) {
            link.suspect_since = None;
        }
        self.snapshots.retain(|snapshot| snapshot.to != pod);
        self.limits.iter_mut().for_each(|limit| limit.forget_holder(pod));
        self.roster.set_unreachable(pod, false);
        self.roster.changed = true;
    }
}
