//! Placing shards on pods by rendezvous hashing, and moving their usage when that changes.

use super::roster::{Member, Presence};
use super::{Group, Route, Routes};
use crate::hash::SHARDS;
use crate::limit::Context;
use crate::output::Output;
use crate::time::{MS, SECOND};
use crate::wire::{self, item::Kind};
use crate::{KeyId, LimitId, Now, PodId};

/// The longest that a pod waits for a shard's usage after it starts, and after that.
pub(super) const FIRST_WAIT: u64 = 2 * SECOND;
const LATER_WAIT: u64 = 500 * MS;

/// This pod's standing with one shard.
#[derive(Clone, Copy, Debug)]
pub(super) struct Custody {
    /// Its copy is complete, so it may arbitrate and must pass the shard on.
    holds: bool,
    /// When to stop waiting for a snapshot.
    wait_until: Option<u64>,
    /// The pods known to have the shard, the most up to date first.
    holders: [Option<PodId>; 2],
}

impl Custody {
    pub fn starting(now: Now) -> Self {
        Self { holds: false, wait_until: Some(now.mono + FIRST_WAIT), holders: [None; 2] }
    }
}

/// A shard on its way to a pod.
pub(super) struct Snapshot {
    pub to: PodId,
    shard: usize,
    to_backup: bool,
    /// The limits still to send, and how many keys of the last of them.
    limits: Vec<LimitId>,
    keys_left: usize,
}

impl Group {
    /// Works the routes out again, if anything they depend on has changed.
    pub(super) fn reroute(&mut self, out: &mut Output, now: Now) {
        if !std::mem::take(&mut self.roster.changed) {
            return;
        }
        let me = self.routes.me;
        let mut routes = Routes::alone(me);
        routes.members += self.roster.peers().filter(|member| member.counts()).count() as u64;
        routes.up += self.roster.peers().filter(|member| member.is_up()).count() as u64;
        // The last pod to leave has nobody to ask.
        let stays = !self.leaving || routes.up == 1;
        for shard in 0..SHARDS {
            let keepers = self
                .roster
                .first(shard, |member| if member.pod == me { stays } else { member.is_up() });
            let [home] = match routes.up == routes.members {
                true => [keepers[0]],
                false => self
                    .roster
                    .first(shard, |member| if member.pod == me { stays } else { member.counts() }),
            };
            (routes.keepers[shard], routes.homes[shard]) = (keepers, home.unwrap_or(me));
            self.custody[shard].holds |=
                routes.members == 1 && self.custody[shard].holders == [None; 2];
            self.move_custody(shard, keepers, now);
            routes.shards[shard] = self.route(shard, &routes);
        }
        if routes != self.routes {
            self.routes = routes;
            let mut cx = Context { routes: &self.routes, out, now };
            self.limits.iter_mut().for_each(|limit| limit.reroute(&mut cx));
            self.answer_deferred(false, out, now);
        }
    }

    fn route(&self, shard: usize, routes: &Routes) -> Route {
        let suspect_since = |pod: PodId| self.links.get(&pod).and_then(|link| link.suspect_since);
        let home = routes.homes[shard];
        let acting =
            routes.keepers[shard].into_iter().flatten().find(|pod| suspect_since(*pod).is_none());
        match acting {
            None => Route::Cut,
            Some(pod) if pod != routes.me => Route::Remote(pod),
            _ if home == routes.me && !self.custody[shard].holds => Route::Awaiting,
            _ if routes.members == 1 => Route::Alone,
            _ if home == routes.me => Route::Arbiter,
            _ => {
                // Others still hear the home pod, so only the link is broken. Standing in for it
                // at the full rate would double the limit.
                let heard = self
                    .roster
                    .get(home)
                    .filter(|member| !member.silent)
                    .map(|member| member.presence);
                let still_serving = matches!((heard, suspect_since(home)),
                    (Some(Presence::Heard(at)), Some(since)) if at > (since + 2 * SECOND) as i64);
                if still_serving { Route::Cut } else { Route::StandIn }
            }
        }
    }

    fn move_custody(&mut self, shard: usize, keepers: [Option<PodId>; 2], now: Now) {
        let me = self.routes.me;
        let mut custody = self.custody[shard];
        let old = std::mem::replace(&mut custody.holders, keepers);
        let has_left = |pod: PodId| self.roster.get(pod).is_some_and(Member::has_left);
        let first = keepers[0] == Some(me);
        let mut receivers = Vec::new();
        if first && old[0].is_some_and(has_left) {
            // The leaver has a round's worth more than this pod's replica.
            custody.holds = false;
        } else if custody.holds && self.leaving {
            receivers.extend(keepers[0].filter(|pod| Some(*pod) != old[0]));
        } else if custody.holds {
            let sender =
                old.into_iter().flatten().find(|pod| *pod == me || self.roster.is_up(*pod));
            if first || sender.is_none_or(|pod| pod == me) {
                receivers.extend(keepers.into_iter().filter(|pod| !old.contains(pod)).flatten());
            }
            custody.holds = keepers.contains(&Some(me));
        }
        if first && !custody.holds && custody.wait_until.is_none() {
            let coming = old
                .into_iter()
                .flatten()
                .any(|pod| pod != me && (self.roster.is_up(pod) || has_left(pod)));
            custody.wait_until = Some(now.mono + if coming { LATER_WAIT } else { 0 });
            if !coming {
                (custody.holds, custody.wait_until) = (true, None);
                receivers.extend(keepers[1]);
            }
        }
        self.custody[shard] = custody;
        for to in receivers.into_iter().filter(|pod| *pod != me) {
            self.snapshots.retain(|snapshot| (snapshot.to, snapshot.shard) != (to, shard));
            let limits =
                self.limits.iter().filter(|limit| limit.is_shared()).map(|limit| limit.spec.id);
            self.snapshots.push(Snapshot {
                to,
                shard,
                to_backup: keepers[0] != Some(to),
                limits: limits.collect(),
                keys_left: usize::MAX,
            });
        }
    }

    /// A pod that restarted has lost its shards.
    pub(super) fn forget_custody_of(&mut self, pod: PodId) {
        for custody in &mut self.custody {
            custody.holders = custody.holders.map(|holder| holder.filter(|holder| *holder != pod));
        }
    }

    /// A leaver hands over only what it arbitrates: the rest has an arbiter with better figures.
    pub(super) fn keep_only_arbitrated(&mut self) {
        for (custody, keepers) in self.custody.iter_mut().zip(&self.routes.keepers) {
            custody.holds &= keepers[0] == Some(self.routes.me);
            custody.wait_until = None;
        }
    }

    pub(super) fn on_handed_over(&mut self, from: PodId, handed: wire::HandedOver) {
        let shard = handed.shard as usize;
        if let Some(custody) = self.custody.get_mut(shard).filter(|custody| !custody.holds) {
            let me = Some(self.routes.me);
            // A backup that passed its copy on would race the arbiter's, which may be newer.
            let holders = if handed.to_backup { [Some(from), me] } else { [me, Some(from)] };
            *custody = Custody { holds: true, wait_until: None, holders };
            self.roster.changed = true;
        }
    }

    /// Stops waiting for snapshots that are overdue, or that nobody can have.
    pub(super) fn end_waits(&mut self, now: Now) {
        if self.custody.iter().all(|custody| custody.wait_until.is_none()) {
            return;
        }
        let all_new = now.since(self.started) < FIRST_WAIT
            && self
                .roster
                .peers()
                .all(|member| !member.counts() || self.starting_peers.contains(&member.pod))
            && !self.roster.peers().any(Member::has_left);
        for (custody, keepers) in self.custody.iter_mut().zip(&self.routes.keepers) {
            let over = custody.wait_until.take_if(|until| all_new || *until <= now.mono).is_some();
            if over && keepers[0] == Some(self.routes.me) && !custody.holds {
                (custody.holds, custody.holders) = (true, [keepers[0], None]);
                self.roster.changed = true;
            }
        }
    }

    /// Sends more of each snapshot, as far as its link and `budget` allow.
    pub(super) fn send_snapshots(&mut self, budget: &mut usize, out: &mut Output, now: Now) {
        let mut snapshots = std::mem::take(&mut self.snapshots);
        snapshots.retain_mut(|snapshot| {
            let wanted = self.roster.is_up(snapshot.to);
            wanted && !self.continue_snapshot(snapshot, budget, out, now)
        });
        self.snapshots = snapshots;
    }

    /// True when it is complete.
    fn continue_snapshot(
        &mut self,
        snapshot: &mut Snapshot,
        budget: &mut usize,
        out: &mut Output,
        now: Now,
    ) -> bool {
        let (to, shard) = (snapshot.to, snapshot.shard);
        // Any keeper may pass the shard on to its home, so what goes there in a report is left out.
        let home = self.routes.homes[shard];
        let reports_follow = home == to || self.routes.shards[shard] == Route::Remote(home);
        while let Some(&id) = snapshot.limits.last() {
            if *budget == 0 || self.links.get(&to).is_some_and(|link| !link.has_room_for_snapshot())
            {
                return false;
            }
            let found = self.limit(id, out, now);
            snapshot.keys_left = found
                .as_ref()
                .map_or(0, |(limit, _)| limit.shard_len(shard).min(snapshot.keys_left));
            if snapshot.keys_left == 0 {
                snapshot.limits.pop();
                snapshot.keys_left = usize::MAX;
                continue;
            }
            snapshot.keys_left -= 1;
            *budget -= 1;
            if let Some((key, level)) = found.and_then(|(limit, cx)| {
                limit.snapshot(shard, snapshot.keys_left, reports_follow, &cx)
            }) {
                self.send(to, id, key, Kind::Snapshot(level), now);
            }
        }
        let handed = wire::HandedOver { shard: shard as u32, to_backup: snapshot.to_backup };
        self.send(to, LimitId(0), KeyId(0), Kind::HandedOver(handed), now);
        true
    }
}
