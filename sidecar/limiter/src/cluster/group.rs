//! One policy on one pod: its limits, its pods and its shards.

use super::claim::Claim;
use super::link::UNREACHABLE_AFTER;
use super::links::{Links, Phase};
use super::placement::{Feed, Levels, Placement};
use super::roster::{Member, Presence, Roster};
use crate::hash::{SHARDS, Seed, mix};
use crate::keys::{Context, Invalid, Limit, Output};
use crate::routes::{Route, Routes};
use crate::suggestion::Suggestion;
use crate::time::{Clock, Nanos, Time};
use crate::wire::{self, item::Kind};
use crate::{GroupHealth, GroupId, GroupSpec, PodId};

/// In a group up to this size, a starting pod greets every peer. Each takes about 100 kB of buffers,
/// which the allocator mostly keeps after the links close.
pub(super) const SMALL_GROUP: usize = 16;

/// After this long, a majority bootstraps a policy's shards without the pods that it cannot reach.
const BOOTSTRAP_DELAY: Nanos = Nanos::seconds(30);

pub(crate) struct LimitState {
    pub keys: Limit,
    /// For a dry run.
    pub suggestion: Option<Suggestion>,
}

pub(crate) struct Group {
    pub id: GroupId,
    /// In order of id.
    pub limits: Vec<LimitState>,
    pub routes: Routes,
    pub(super) roster: Roster,
    pub(super) shards: Box<[Placement; SHARDS]>,
    /// Greeted peers that have yet to say what claims they know.
    awaited: Vec<PodId>,
    started: Time,
    /// Set when a shard's state changes, so that [`Self::reconcile`] runs again.
    pub(super) needs_reconcile: bool,
    /// Whether any shard's levels are being sent to a replica or to another owner.
    pub(super) has_transfers: bool,
}

impl Group {
    pub(super) fn new(spec: &GroupSpec, me: PodId, now: Clock) -> Self {
        let roster = Roster::new(spec.id, me, &spec.peers, now.mono);
        // A large group's claims come from the neighbours at distances 1, 2, 4 and so on.
        let mut awaited: Vec<_> = match roster.members.len() {
            ..=SMALL_GROUP => roster.peers().map(|member| member.pod).collect(),
            count => (0..=count.ilog2()).filter_map(|nth| roster.targets(nth as usize).0).collect(),
        };
        awaited.dedup();
        Self {
            id: spec.id,
            limits: Vec::new(),
            routes: Routes::new(me),
            roster,
            shards: Box::new(std::array::from_fn(|_| Placement::default())),
            awaited,
            started: now.mono,
            needs_reconcile: true,
            has_transfers: false,
        }
    }

    pub(super) fn configure(
        &mut self,
        spec: &GroupSpec,
        seed: &Seed,
        out: &mut Output,
        now: Clock,
    ) {
        let mut old = std::mem::take(&mut self.limits);
        for spec in &spec.limits {
            let counts_the_same = |state: &LimitState| {
                let old = state.keys.spec();
                (old.id, old.algorithm, old.per) == (spec.id, spec.algorithm, spec.per)
            };
            let mut state = match old.iter().position(counts_the_same) {
                Some(at) => old.swap_remove(at),
                None => LimitState { keys: Limit::new(spec, seed, now), suggestion: None },
            };
            if state.keys.spec() != spec {
                let is_same_run = state.keys.spec().revision == spec.revision;
                state.suggestion.take_if(|_| !(is_same_run && spec.dry_run));
                state.keys.edit(spec, now);
                state.keys.outbox.owing.start_round();
            }
            if spec.dry_run && spec.share.as_ref().is_none_or(|share| !share.only_counts) {
                state.suggestion.get_or_insert_with(|| Suggestion::new(spec, seed));
            }
            self.limits.push(state);
        }
        old.iter_mut().for_each(|state| state.keys.release_requests(out));
        self.limits.sort_by_key(|state| state.keys.spec().id);
        self.roster.list(&spec.peers, Presence::NotStarted);
    }

    /// Takes the steps that are due for each shard, and works the routes out again.
    pub(super) fn reconcile(&mut self, links: &mut Links, out: &mut Output, now: Clock) {
        if !(std::mem::take(&mut self.roster.changed) | std::mem::take(&mut self.needs_reconcile)) {
            return;
        }
        let (roster, me) = (&self.roster, self.roster.me);
        self.awaited.retain(|pod| roster.is_available(*pod));
        let is_informed = self.awaited.is_empty();
        let may_bootstrap = is_informed && self.may_bootstrap(now.mono);
        let mut routes = Routes::new(me);
        (routes.members, routes.up) = roster.count(Member::is_up);
        self.has_transfers = false;
        for shard in 0..SHARDS {
            let placement = &mut self.shards[shard];
            placement.reconcile(shard, &self.roster, may_bootstrap, now.mono);
            routes.shards[shard] = placement.route(shard, &self.roster, is_informed, now.mono);
            routes.terms[shard] = placement.claim.term;

            self.has_transfers |= placement.handover.is_some()
                || placement.hand_back.is_some()
                || placement.feeds.iter().any(|(_, feed)| *feed != Feed::Live);
            if placement.claim.term > 0 && !placement.names(me) && placement.hand_back.is_none() {
                placement.levels = Levels::None;
                self.drop_levels(shard, now);
            }
            self.publish(shard, links, now);
        }
        if routes != self.routes {
            self.routes = routes;
            let mut cx = Context { routes: &self.routes, out, now };
            for state in &mut self.limits {
                state.keys.outbox.owing.start_round();
                state.keys.renew_leases(&mut cx);
            }
        }
        out.wake_at(Time::AT_ONCE);
    }

    /// Whether this pod may assume that a shard with no known claim has no owner. Any running pod
    /// knows every claim, so it first waits to hear from all of them.
    fn may_bootstrap(&self, now: Time) -> bool {
        let is_heard = |member: &Member| member.is_up() && member.presence != Presence::NoNews;
        let (members, heard) = self.roster.count(is_heard);
        // News of a pod that does not answer may be from before it was given a shard.
        let is_accounted_for = |member: &Member| {
            (is_heard(member) && member.health.suspect_since.is_none())
                || member.has_left()
                || member.health.refuses
        };
        2 * heard > members
            && (self.roster.peers().all(is_accounted_for) || now - self.started >= BOOTSTRAP_DELAY)
    }

    pub(super) fn drop_levels(&mut self, shard: usize, now: Clock) {
        self.limits.iter_mut().for_each(|state| state.keys.drop_levels(shard, now));
    }

    /// Sends a claim that this pod wrote to the pods in it, and to all others that it talks to.
    pub(super) fn publish(&mut self, shard: usize, links: &mut Links, now: Clock) {
        let placement = &mut self.shards[shard];
        if !std::mem::take(&mut placement.is_unpublished) {
            return;
        }
        let listeners = self.roster.peers().filter(|member| {
            let is_listening =
                || links.get(member.pod).is_some() && member.health.suspect_since.is_none();
            !member.has_left() && (placement.names(member.pod) || is_listening())
        });
        for pod in listeners.map(|member| member.pod).collect::<Vec<_>>() {
            self.send_claim(shard, pod, links, now);
        }
    }

    pub(super) fn send_claim(&self, shard: usize, to: PodId, links: &mut Links, now: Clock) {
        let claim = &self.shards[shard].claim;
        if claim.term > 0 {
            links.send_about_shard(to, self.id, claim.term, Kind::Claim(claim.to_wire(shard)), now);
        }
    }

    pub(super) fn on_claim(&mut self, claim: &wire::Claim, now: Time) -> Result<(), Invalid> {
        let (shard, claim) = Claim::from_wire(claim).ok_or(Invalid)?;
        if self.shards[shard].adopt(claim, self.roster.me, now) {
            self.needs_reconcile = true;
            for pod in self.shards[shard].claim.keepers() {
                if self
                    .roster
                    .get(pod)
                    .is_some_and(|member| member.presence == Presence::NotStarted)
                {
                    self.roster.set(pod, Presence::Heard(now.0 as i64), now);
                }
            }
        }
        Ok(())
    }

    fn digest(&self) -> u64 {
        self.shards.iter().fold(0, |digest, placement| mix(digest, placement.claim.digest()))
    }

    fn heartbeat(&self, now: Clock) -> wire::Heartbeat {
        wire::Heartbeat { digest: self.digest(), ..self.roster.heartbeat(now.mono) }
    }

    pub(super) fn probe(&self, pod: PodId, links: &mut Links, now: Clock) {
        links.to(pod, now).push_heartbeat(wire::Heartbeat { probe: true, ..self.heartbeat(now) });
    }

    pub(super) fn greet(&self, links: &mut Links, now: Clock) {
        self.awaited.iter().for_each(|pod| self.probe(*pod, links, now));
    }

    pub(super) fn send_heartbeats(&self, nth: usize, links: &mut Links, now: Clock) {
        let (neighbour, sought) = self.roster.targets(nth);
        neighbour.inspect(|pod| links.to(*pod, now).push_heartbeat(self.heartbeat(now)));
        sought.inspect(|pod| self.probe(*pod, links, now));
    }

    /// True if it brings news that others should have soon.
    pub(super) fn on_heartbeat(
        &mut self,
        from: PodId,
        heartbeat: &wire::Heartbeat,
        links: &mut Links,
        now: Clock,
    ) -> Result<bool, Invalid> {
        heartbeat.claims.iter().try_for_each(|claim| self.on_claim(claim, now.mono))?;
        let differs = heartbeat.digest != self.digest();
        // Counting a pod as heard before its claims are known could bootstrap shards that it owns.
        let lacks_claims =
            differs && !heartbeat.reply && self.shards.iter().any(|one| one.claim.term == 0);
        let is_news = !lacks_claims && self.merge_news(from, heartbeat, links, now);
        if (heartbeat.reply || !differs) && self.awaited.contains(&from) {
            self.awaited.retain(|pod| *pod != from);
            self.needs_reconcile = true;
        }
        if heartbeat.reply && differs {
            (0..SHARDS).for_each(|shard| self.send_claim(shard, from, links, now));
        } else if heartbeat.probe || differs {
            let claims =
                self.shards.iter().enumerate().filter(|(_, one)| differs && one.claim.term > 0);
            let claims = claims.map(|(shard, placement)| placement.claim.to_wire(shard)).collect();
            links.to(from, now).push_heartbeat(wire::Heartbeat {
                reply: true,
                claims,
                ..self.heartbeat(now)
            });
        }
        Ok(is_news)
    }

    fn merge_news(
        &mut self,
        from: PodId,
        heartbeat: &wire::Heartbeat,
        links: &mut Links,
        now: Clock,
    ) -> bool {
        let is_back = !links.to(from, now).has_said_goodbye
            && self.roster.set(from, Presence::Heard(now.mono.0 as i64), now.mono);
        let returned = self.roster.merge(heartbeat, now.mono);
        for pod in &returned {
            if links.get(*pod).is_some() {
                links.to(*pod, now).redial_soon(now.mono);
            }
        }
        is_back || !returned.is_empty()
    }

    /// Periodic work. If this process `has_stalled`, peers are not blamed for their silence.
    pub(super) fn maintain(&mut self, has_stalled: bool, links: &mut Links, now: Clock) {
        if !has_stalled {
            self.roster.notice_silence(now.mono);
            if now.mono - self.started >= UNREACHABLE_AFTER {
                self.needs_reconcile |= !self.awaited.is_empty();
                self.awaited.drain(..).for_each(|pod| self.roster.set_silent(pod));
            }
        }
        self.greet(links, now);
        for (_, feed) in self.shards.iter_mut().flat_map(|placement| &mut placement.feeds) {
            if *feed == Feed::Failed {
                *feed = Feed::Pending;
            }
        }
        self.report_lost_levels(links, now);
        // Every other state may time out, so it must be looked at again.
        let is_steady = |route: &Route| matches!(route, Route::Owner | Route::ToOwner(_));
        self.needs_reconcile |= self.has_transfers
            || self.routes.terms.contains(&0)
            || !self.routes.shards.iter().all(is_steady);
        if links.phase == Phase::Serving && self.roster.members.len() > SMALL_GROUP {
            self.awaited_owners().for_each(|pod| self.probe(pod, links, now));
        }
    }

    /// A replica may have dropped its levels for a claim that the owner never heard of.
    fn report_lost_levels(&self, links: &mut Links, now: Clock) {
        for (shard, Placement { claim, levels, .. }) in self.shards.iter().enumerate() {
            let is_counted_on = claim.complete_replicas().any(|pod| pod == self.roster.me);
            if is_counted_on
                && *levels != Levels::All
                && !self.roster.is_suspect(claim.owner)
                && self.roster.is_up(claim.owner)
            {
                let barrier = wire::Barrier { shard: shard as u32, id: 0, complete: false };
                links.send_about_shard(
                    claim.owner,
                    self.id,
                    claim.term,
                    Kind::Checked(barrier),
                    now,
                );
            }
        }
    }

    /// The owners of the shards that this pod should keep, and does not have yet.
    fn awaited_owners(&self) -> impl Iterator<Item = PodId> {
        let me = self.roster.me;
        self.shards.iter().enumerate().filter_map(move |(shard, placement)| {
            let is_lacking = !placement.levels.is_complete()
                && self.roster.wanted_keepers(shard).contains(&Some(me));
            placement
                .claim
                .owner()
                .filter(|owner| is_lacking && *owner != me && self.roster.is_available(*owner))
        })
    }

    pub fn is_ready(&self) -> bool {
        let is_informed = self.awaited.is_empty() || !self.routes.terms.contains(&0);
        is_informed && self.awaited_owners().next().is_none()
    }

    /// Whether any pod is left to hand over to.
    pub(super) fn has_successors(&self) -> bool {
        let stays =
            |member: &Member| self.roster.is_available(member.pod) && !member.health.is_leaving;
        self.roster.peers().any(stays)
    }

    /// Whether the others can do without this pod's levels.
    pub(super) fn has_handed_over(&self) -> bool {
        let is_free = |placement: &Placement| {
            placement.hand_back.is_none()
                && placement.claim.keepers().all(|pod| pod != self.roster.me)
        };
        self.shards.iter().all(is_free) || !self.has_successors()
    }

    /// Whether a stored key of the shard would be of use here.
    pub fn keeps(&self, shard: usize) -> bool {
        self.shards[shard].claim.term == 0 || self.shards[shard].names(self.roster.me)
    }

    /// The term in which this pod owns the shard, if it does.
    pub fn owned_term(&self, shard: usize) -> Option<u64> {
        self.shards[shard].is_owner(self.roster.me).then_some(self.shards[shard].claim.term)
    }

    pub(super) fn health(&self, links: &Links, now: Time) -> GroupHealth {
        let members = || self.roster.peers().filter(|member| member.counts());
        let silent =
            members().filter(|member| !member.is_up() || member.presence == Presence::NoNews);
        let lag = members().filter_map(|member| links.get(member.pod)).map(|link| link.lag(now));
        GroupHealth {
            peers: self.routes.members as usize,
            silent: silent.map(|member| member.pod).collect(),
            isolated: self.routes.isolated(),
            lag: lag.max().unwrap_or_default().into(),
        }
    }
}
