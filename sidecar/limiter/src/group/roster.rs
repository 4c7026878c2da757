//! The pods of a group, and when each was last heard of.
//!
//! Each pod sends what it knows to one neighbour at a time, at distances 1, 2, 4 and so on around
//! the ring, so news reaches everyone in a logarithmic number of steps over as many links.

use crate::hash::{SHARDS, mix};
use crate::time::{MS, SECOND};
use crate::{GroupId, Now, PodId, wire};

const AGE_UNIT: u64 = 100 * MS;
const OLDEST: u8 = 252;
const LEFT: u8 = 253;
const UNBORN: u8 = 254;
const NO_NEWS: u8 = 255;

/// Gossip about a pod that has left is old news, unless it is this much newer than the goodbye.
const RETURN_MARGIN: i64 = 3 * SECOND as i64;

/// How many pods of each shard's order are remembered. More are rarely all down.
const LEADERS: usize = 16;

/// Times are signed, since news may be older than this process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Presence {
    /// It was listed before this pod started, so it may be running behind a partition.
    NoNews,
    /// It was listed later, and nobody has heard from it. It holds no share of the limits.
    Unborn,
    Heard(i64),
    Left(i64),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Member {
    pub pod: PodId,
    pub presence: Presence,
    /// No recent news.
    pub silent: bool,
    /// It has long failed to answer this pod, whatever others say of it.
    pub unreachable: bool,
}

impl Member {
    pub fn counts(&self) -> bool {
        matches!(self.presence, Presence::NoNews | Presence::Heard(_))
    }

    pub fn is_up(&self) -> bool {
        self.counts() && !self.silent && !self.unreachable
    }

    pub fn has_left(&self) -> bool {
        matches!(self.presence, Presence::Left(_))
    }
}

pub(super) struct Roster {
    group: GroupId,
    me: PodId,
    /// In order of id.
    pub members: Vec<Member>,
    hash: u64,
    /// The start of each shard's order, as places in `members`.
    leaders: Vec<[Option<u32>; LEADERS]>,
    /// Until then, heartbeats spell the list out, as some peer has another.
    disputed_until: u64,
    /// Where silence is counted from, for pods with no news.
    started: i64,
    /// Set when a pod comes or goes, for the routes to be worked out again.
    pub changed: bool,
    steps: usize,
}

impl Roster {
    pub fn new(group: GroupId, me: PodId, peers: &[PodId], now: Now) -> Self {
        let started = now.mono as i64;
        let mut roster = Self {
            group,
            leaders: Vec::new(),
            me,
            members: Vec::new(),
            hash: 0,
            disputed_until: 0,
            started,
            changed: true,
            steps: 0,
        };
        roster.list(peers, Presence::NoNews);
        roster
    }

    /// Takes a new list, and gives the pods that are no longer on it.
    pub fn update(&mut self, peers: &[PodId]) -> Vec<PodId> {
        let old = self.list(peers, Presence::Unborn);
        old.iter().map(|member| member.pod).filter(|pod| self.get(*pod).is_none()).collect()
    }

    fn list(&mut self, peers: &[PodId], presence: Presence) -> Vec<Member> {
        let mut pods = peers.to_vec();
        pods.push(self.me);
        pods.sort_unstable();
        pods.dedup();
        let hash = pods.iter().fold(0, |hash, pod| mix(hash, pod.0));
        if hash == self.hash {
            return Vec::new();
        }
        (self.hash, self.changed) = (hash, true);
        let new = |pod| Member { pod, presence, silent: false, unreachable: false };
        let members =
            pods.into_iter().map(|pod| self.get(pod).copied().unwrap_or(new(pod))).collect();
        let old = std::mem::replace(&mut self.members, members);
        self.leaders = (0..SHARDS).map(|shard| self.rank(shard, |_| true)).collect();
        old
    }

    /// The first `N` pods in a shard's order, by rendezvous hashing.
    pub fn first<const N: usize>(
        &self,
        shard: usize,
        eligible: impl Fn(&Member) -> bool,
    ) -> [Option<PodId>; N] {
        let member = |at: u32| &self.members[at as usize];
        let mut leaders =
            self.leaders[shard].into_iter().flatten().filter(|at| eligible(member(*at)));
        let mut found = [(); N].map(|()| leaders.next());
        if found[N - 1].is_none() && self.members.len() > LEADERS {
            found = self.rank(shard, &eligible);
        }
        found.map(|at| at.map(|at| member(at).pod))
    }

    fn rank<const N: usize>(
        &self,
        shard: usize,
        eligible: impl Fn(&Member) -> bool,
    ) -> [Option<u32>; N] {
        let salt = mix(self.group.0, shard as u64);
        let mut best = [None; N];
        for (member, at) in self.members.iter().zip(0..).filter(|(member, _)| eligible(member)) {
            let candidate = Some((mix(salt, member.pod.0), at));
            if candidate > best[N - 1] {
                let place = best.partition_point(|other| *other > candidate);
                best[place..].rotate_right(1);
                best[place] = candidate;
            }
        }
        best.map(|found| found.map(|(_, at)| at))
    }

    fn position(&self, pod: PodId) -> Option<usize> {
        self.members.binary_search_by_key(&pod, |member| member.pod).ok()
    }

    pub fn get(&self, pod: PodId) -> Option<&Member> {
        self.position(pod).map(|at| &self.members[at])
    }

    pub fn peers(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(|member| member.pod != self.me)
    }

    pub fn is_up(&self, pod: PodId) -> bool {
        self.get(pod).is_some_and(Member::is_up)
    }

    /// Longer in a larger group, where news takes more steps.
    fn patience(&self) -> i64 {
        (i64::from(self.members.len().ilog2()) + 3).min(10) * SECOND as i64
    }

    pub fn set(&mut self, pod: PodId, presence: Presence, now: Now) {
        if let Some(at) = self.position(pod) {
            self.set_at(at, presence, now);
        }
    }

    /// True if the pod was not heard of for a while, or ever.
    fn set_at(&mut self, at: usize, presence: Presence, now: Now) -> bool {
        let cutoff = now.mono as i64 - self.patience();
        let member = &mut self.members[at];
        let before = (member.counts(), member.silent);
        let first_news = member.presence == Presence::NoNews;
        member.presence = presence;
        if let Presence::Heard(at) = presence {
            member.silent = at < cutoff;
        }
        let changed = before != (member.counts(), member.silent);
        self.changed |= changed;
        (changed || first_news) && member.counts() && !member.silent
    }

    pub fn set_unreachable(&mut self, pod: PodId, unreachable: bool) {
        if let Some(at) = self.position(pod) {
            self.changed |= self.members[at].unreachable != unreachable;
            self.members[at].unreachable = unreachable;
        }
    }

    pub fn notice_silence(&mut self, now: Now) {
        let cutoff = now.mono as i64 - self.patience();
        for member in self.members.iter_mut().filter(|member| member.pod != self.me) {
            let last = match member.presence {
                Presence::Heard(at) => at,
                Presence::NoNews => self.started,
                _ => continue,
            };
            self.changed |= last < cutoff && !member.silent;
            member.silent |= last < cutoff;
        }
    }

    pub fn heartbeat(&self, probe: bool, now: Now) -> wire::Heartbeat {
        // Rounded up, so that news passed around in a circle grows older, never younger.
        let age = |member: &Member| match member.presence {
            _ if member.pod == self.me => 0,
            Presence::Heard(at) => {
                ((now.mono as i64 - at).max(0) as u64).div_ceil(AGE_UNIT).min(OLDEST.into()) as u8
            }
            Presence::Left(_) => LEFT,
            Presence::Unborn => UNBORN,
            Presence::NoNews => NO_NEWS,
        };
        let spelled = self.members.iter().filter(|_| now.mono < self.disputed_until);
        wire::Heartbeat {
            roster: self.hash,
            ages: self.members.iter().map(age).collect(),
            pods: spelled.map(|member| member.pod.0).collect(),
            probe,
        }
    }

    /// Takes a peer's news, and gives the pods that it brings back or says have left.
    pub fn merge(&mut self, heartbeat: &wire::Heartbeat, now: Now) -> Vec<PodId> {
        let same_list = heartbeat.roster == self.hash;
        if !same_list {
            self.disputed_until = now.mono + 5 * SECOND;
        }
        let mut changed = Vec::new();
        for (theirs, &code) in heartbeat.ages.iter().enumerate() {
            let at = match heartbeat.pods.get(theirs) {
                _ if same_list => Some(theirs).filter(|at| *at < self.members.len()),
                pod => pod.and_then(|pod| self.position(PodId(*pod))),
            };
            let Some(at) = at.filter(|at| self.members[*at].pod != self.me) else { continue };
            let member = self.members[at];
            let heard = now.mono as i64 - (u64::from(code) * AGE_UNIT) as i64;
            let presence = match (code, member.presence) {
                // Nearly every entry is one of these two, which change no standing.
                (..OLDEST, Presence::Heard(last)) if !member.silent => {
                    self.members[at].presence = Presence::Heard(last.max(heard));
                    continue;
                }
                (OLDEST, Presence::Heard(_)) => continue,
                (UNBORN, Presence::NoNews) => Presence::Unborn,
                (LEFT, Presence::NoNews) => Presence::Left(now.mono as i64),
                (LEFT, Presence::Heard(last)) if member.silent => Presence::Left(last),
                (LEFT | UNBORN | NO_NEWS, _) => continue,
                (_, Presence::Heard(last)) if heard <= last => continue,
                (_, Presence::Left(left)) if heard <= left + RETURN_MARGIN || code == OLDEST => {
                    continue;
                }
                _ => Presence::Heard(heard),
            };
            if self.set_at(at, presence, now) || code == LEFT {
                changed.push(member.pod);
            }
        }
        changed
    }

    /// The next neighbour to send a heartbeat to, and every other time, a missing pod to look for.
    pub fn next_targets(&mut self) -> (Option<PodId>, Option<PodId>) {
        self.steps += 1;
        let after_me = self.position(self.me).unwrap_or(0) + 1;
        let (mut up, mut missing) = (Vec::with_capacity(self.members.len()), Vec::new());
        for part in [&self.members[after_me..], &self.members[..after_me - 1]] {
            for member in part.iter().filter(|member| !member.has_left()) {
                if member.is_up() { &mut up } else { &mut missing }.push(member.pod);
            }
        }
        let distance = 1 << (self.steps % (up.len().max(1).ilog2() as usize + 1));
        let sought = missing
            .get(self.steps / 2 % missing.len().max(1))
            .filter(|_| self.steps.is_multiple_of(2));
        (up.get(distance - 1).copied(), sought.copied())
    }
}
