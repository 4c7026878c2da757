//! What the leader knows of the sidecars, and what they have said of each policy.

mod relay;
mod usage;
mod watches;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use headgate_crds::PolicyStatus;
use headgate_proto::control::{LimitLevels, Report};
use jiff::Timestamp;
use tokio::sync::{Notify, mpsc};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use self::{relay::Relay, watches::Watches};
use crate::index::{Changes, Entry, Index, Uid};
use crate::ledger::{Ledger, LongLimit, Replies};
use crate::status::{self, Ack, Facts, PolicyCounts};

/// How long a sidecar may take to reconnect before it counts as away.
pub const RECONNECT_GRACE: Duration = Duration::from_secs(10);

pub struct Fleet {
    began: Instant,
    term: CancellationToken,
    sidecars: HashMap<Uid, Sidecar>,
    streams_opened: u64,
    tallies: HashMap<Uid, Tally>,
    /// Asks for a status writer for each new policy.
    new_policies: mpsc::UnboundedSender<(Uid, Arc<Notify>)>,
}

struct Sidecar {
    stream_number: u64,
    stream: Stream,
    /// Copied from the index, since the sidecar's last report may come after its pod has gone.
    gossip_version: Option<u32>,
    /// When the stream was first seen to have ended.
    away_since: Option<Instant>,
    /// The policies that hold an acknowledgement from it.
    acknowledged: Vec<Uid>,
    /// Policies that it no longer enforces, but may still have usage to report for.
    former: Vec<Uid>,
    watches: Watches,
}

/// The fleet's handle to one sidecar's stream.
#[derive(Clone)]
pub struct Stream {
    /// Notified when the pod's config may have changed.
    pub wake: Arc<Notify>,
    /// Cancelled when the stream ends, or should.
    pub end: CancellationToken,
    pub replies: Arc<Replies>,
}

#[derive(Default)]
pub struct Tally {
    pub counts: PolicyCounts,
    /// Key levels from a usage record of release 0.1.0, held until the policy's limits are known.
    pub unmigrated: Vec<LimitLevels>,
    ledger: Arc<Ledger>,
    long_limits: Vec<Arc<LongLimit>>,
    /// While the policy has sidecars of two gossip versions.
    relay: Option<Relay>,
    /// The generation that the counts follow.
    generation: i64,
    acks: HashMap<Uid, Ack>,
    /// Wakes the policy's status writer, once it has one.
    writer: Option<Arc<Notify>>,
}

impl Fleet {
    pub fn new(
        term: CancellationToken,
        stored: HashMap<Uid, Tally>,
        new_policies: mpsc::UnboundedSender<(Uid, Arc<Notify>)>,
    ) -> Self {
        let sidecars = HashMap::new();
        Self {
            began: Instant::now(),
            term,
            sidecars,
            streams_opened: 0,
            tallies: stored,
            new_policies,
        }
    }

    /// Whether this leader is so new that sidecars may still be reconnecting.
    pub fn is_gathering(&self) -> bool {
        self.began.elapsed() < RECONNECT_GRACE
    }

    pub fn follow(&mut self, index: &Index, changes: Changes) {
        for sidecar in changes.pods.iter().filter_map(|pod| self.sidecars.get(pod)) {
            sidecar.stream.wake.notify_one();
        }
        for sidecar in self.sidecars.values_mut().filter(|_| !changes.addresses.is_empty()) {
            if sidecar.watches.follow(&changes.addresses) {
                sidecar.stream.wake.notify_one();
            }
        }
        for uid in changes.policies {
            let tally = self.tallies.entry(uid.clone()).or_default();
            let good = index.policy(&uid).and_then(|entry| entry.last_good.as_ref());
            if let Some(good) = good.filter(|good| good.generation != tally.generation) {
                tally.generation = good.generation;
                tally.counts.follow(&good.spec, now());
                tally.follow_limits(LongLimit::all_of(&uid, &good.spec));
            }
            let (oldest, newest) =
                index.policy(&uid).map(Entry::gossip_versions).unwrap_or_default();
            if oldest < newest {
                tally.relay();
            }
            let start = || {
                let wake = Arc::new(Notify::new());
                let _ = self.new_policies.send((uid.clone(), wake.clone()));
                wake
            };
            tally.writer.get_or_insert_with(start).notify_one();
        }
    }

    /// A pod has one stream: a new one ends the last.
    pub fn connect(&mut self, pod: &Uid) -> Stream {
        let end = self.term.child_token();
        let stream =
            Stream { wake: Arc::default(), replies: Arc::new(Replies::new(end.clone())), end };
        let old = self.sidecars.remove(pod).inspect(|old| old.stream.end.cancel());
        let gossip_version = old.as_ref().and_then(|old| old.gossip_version);
        let (acknowledged, former) =
            old.map(|old| (old.acknowledged, old.former)).unwrap_or_default();
        self.streams_opened += 1;
        let sidecar = Sidecar {
            stream_number: self.streams_opened,
            stream: stream.clone(),
            gossip_version,
            away_since: None,
            acknowledged,
            former,
            watches: Watches::default(),
        };
        self.sidecars.insert(pod.clone(), sidecar);
        stream
    }

    pub fn open_stream(&self, pod: &Uid) -> Option<Stream> {
        let stream = &self.sidecars.get(pod)?.stream;
        (!stream.end.is_cancelled()).then(|| stream.clone())
    }

    pub fn record(&mut self, index: &Index, pod: &Uid, report: Report) {
        let Some(sidecar) = self.sidecars.get_mut(pod) else { return };
        if let Some(change) = report.watch {
            sidecar.watches.change(change);
            sidecar.stream.wake.notify_one();
            return;
        }
        sidecar.gossip_version =
            index.pod(pod).map(|pod| pod.gossip_version).or(sidecar.gossip_version);
        let mut acknowledged = Vec::new();
        for policy in &report.policies {
            let uid = policy.uid.as_str();
            let (Some(entry), Some(tally)) = (index.policy(uid), self.tallies.get_mut(uid)) else {
                continue;
            };
            if tally.relay.as_mut().is_some_and(|relay| relay.confirm(pod, policy.last_relay)) {
                sidecar.stream.wake.notify_one();
            }
            // A sidecar's last report may come after its pod has gone.
            let has_left = index.pod(pod).is_none() && tally.acks.contains_key(pod);
            if entry.selected.contains_key(pod) || has_left {
                tally.acks.insert(pod.clone(), Ack::new(policy, tally.acks.get(pod), now()));
                policy.limits.iter().for_each(|l| tally.counts.record(pod, report.boot_id, l));
                tally.writer.iter().for_each(|writer| writer.notify_one());
                acknowledged.push(entry.policy.key.uid.clone());
            }
        }
        acknowledged.sort_unstable();
        acknowledged.dedup();
        let before = std::mem::replace(&mut sidecar.acknowledged, acknowledged);
        for dropped in before.iter().filter(|uid| sidecar.acknowledged.binary_search(uid).is_err())
        {
            self.tallies.get_mut(dropped).and_then(|tally| tally.acks.remove(pod));
            sidecar.former.retain(|uid| uid != dropped && self.tallies.contains_key(uid));
            sidecar.former.push(dropped.clone());
        }
        if let Some(batch) = report.batch {
            self.take_batch(index, pod, batch);
        }
        for checkpoint in report.checkpoints {
            self.take_checkpoint(index, pod, checkpoint);
        }
    }

    /// What a pod's sidecar last said of a policy.
    pub fn ack(&self, policy: &str, pod: &str) -> Option<&Ack> {
        self.tallies.get(policy)?.acks.get(pod)
    }

    pub fn watches(&mut self, pod: &str) -> Option<&mut Watches> {
        self.sidecars.get_mut(pod).map(|sidecar| &mut sidecar.watches)
    }

    /// Forgets the sidecars that have stayed away. Call it every second or so.
    pub fn sweep(&mut self) {
        self.sidecars.retain(|_, sidecar| {
            !sidecar.stream.end.is_cancelled()
                || sidecar.away_since.get_or_insert_with(Instant::now).elapsed() < RECONNECT_GRACE
        });
    }

    /// None if the policy has been deleted.
    pub fn status(&self, index: &Index, uid: &str, last: &PolicyStatus) -> Option<PolicyStatus> {
        let tally = self.tallies.get(uid)?;
        let facts = Facts {
            index,
            entry: index.policy(uid)?,
            acks: &tally.acks,
            is_reporting: &|pod| self.sidecars.contains_key(pod),
            counts: &tally.counts,
            ledger: tally.ledger.health(),
            now: now(),
        };
        Some(status::status(&facts, last))
    }

    /// Removes the pods that have gone from a policy's tally, and returns it.
    pub fn tidy(&mut self, index: &Index, uid: &str) -> Option<&Tally> {
        let is_settled = !self.is_gathering();
        let tally = self.tallies.get_mut(uid)?;
        let is_gone =
            |pod: &str| is_settled && index.pod(pod).is_none() && !self.sidecars.contains_key(pod);
        tally.counts.retire(is_gone);
        tally.acks.retain(|pod, _| !is_gone(pod));
        if tally.relay.as_mut().is_some_and(|relay| relay.take_back(is_gone)) {
            wake_streams(&self.sidecars, index.policy(uid)?);
        }
        let (oldest, newest) = index.policy(uid)?.gossip_versions();
        let is_older =
            |pod| self.sidecars.get(pod).is_some_and(|one| one.gossip_version < Some(newest));
        if oldest == newest && !tally.acks.keys().any(is_older) {
            tally.relay.take_if(|relay| relay.is_done());
        }
        if is_settled {
            let pods = tally.acks.keys().chain(index.policy(uid)?.selected.keys());
            tally.ledger.retain_pods(pods.map(|pod| &**pod));
        }
        Some(tally)
    }

    pub fn forget(&mut self, policy: &str) {
        self.tallies.remove(policy);
    }
}

fn wake_streams(sidecars: &HashMap<Uid, Sidecar>, policy: &Entry) {
    let selected = policy.selected.keys().filter_map(|pod| sidecars.get(pod));
    selected.for_each(|sidecar| sidecar.stream.wake.notify_one());
}

/// In whole seconds, which is all that the API server keeps.
fn now() -> Timestamp {
    Timestamp::from_second(Timestamp::now().as_second()).unwrap_or_default()
}
