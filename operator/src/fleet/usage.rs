//! Where sidecars' usage goes: into the policy's ledger, or through its relay.

use std::sync::Arc;

use headgate_crds::pod::GOSSIP_VERSION;
use headgate_proto::control::{Batch, BatchStored, LimitLevels, update::Change};

use super::{Fleet, Tally, relay::Relay, wake_streams};
use crate::index::{Entry, Index, Uid};
use crate::ledger::{Ledger, LongLimit};

const KEYS_PER_STEP: usize = 1000;

impl Tally {
    pub(super) fn follow_limits(&mut self, limits: Vec<Arc<LongLimit>>) {
        self.unmigrated.drain(..).for_each(|checkpoint| self.ledger.raise(&limits, &checkpoint));
        if !limits.is_empty() {
            self.ledger.open();
        }
        self.long_limits = limits;
    }

    /// Whether every level from release 0.1.0 has been stored in the ledger.
    pub fn has_migrated(&self) -> bool {
        self.unmigrated.is_empty() && !self.ledger.has_unstored_raises()
    }

    /// `None` until the ledger has been read, as a relay starts from its levels.
    pub(super) fn relay(&mut self) -> Option<&mut Relay> {
        if self.relay.is_none() && self.ledger.is_open() {
            self.relay = Some(Relay::new(self.ledger.levels(KEYS_PER_STEP)));
        }
        self.relay.as_mut()
    }
}

impl Fleet {
    pub fn ledger(&self, policy: &str) -> Option<Arc<Ledger>> {
        self.tallies.get(policy).map(|tally| tally.ledger.clone())
    }

    pub(super) fn take_batch(&self, index: &Index, pod: &Uid, batch: Batch) {
        let Some(sidecar) = self.sidecars.get(pod) else { return };
        let replies = &sidecar.stream.replies;
        let mut policies = sidecar.acknowledged.iter().chain(&sidecar.former);
        let tally = self.tallies.get(batch.policy.as_str());
        match tally.filter(|_| policies.any(|uid| **uid == batch.policy)) {
            Some(tally) => tally.ledger.deliver(pod, batch, replies.clone()),
            // The pod is not in the index yet. Its sidecar will send the batch again.
            None if tally.is_some() && index.pod(pod).is_none() => {}
            // The policy has been deleted or does not select the pod. Acknowledge the batch, so
            // that the sidecar can drop it.
            None => {
                let Batch { policy, journal, number, .. } = batch;
                replies.send(Change::Stored(BatchStored { policy, journal, number }));
            }
        }
    }

    /// Takes the levels of a sidecar that has no journal.
    pub(super) fn take_checkpoint(&mut self, index: &Index, pod: &Uid, checkpoint: LimitLevels) {
        let uid = checkpoint.policy.as_str();
        let sidecar = self.sidecars.get(pod);
        let sidecar = sidecar.filter(|it| it.acknowledged.iter().any(|known| **known == *uid));
        let (Some(sidecar), Some(entry), Some(tally)) =
            (sidecar, index.policy(uid), self.tallies.get_mut(uid))
        else {
            return;
        };
        let (oldest, newest) = entry.gossip_versions();
        if sidecar.gossip_version.is_none_or(|version| version >= newest) {
            if oldest == newest && newest < GOSSIP_VERSION {
                // The newer sidecars have gone again, so the older ones write the ledger.
                tally.relay = None;
            }
            return tally.ledger.raise(&tally.long_limits, &checkpoint);
        }
        let is_named = |limits: &[Arc<LongLimit>]| limits.iter().any(|it| it.has(&checkpoint));
        if is_named(&tally.long_limits)
            && let Some(relay) = tally.relay()
        {
            relay.record(sidecar.stream_number, checkpoint);
            wake_streams(&self.sidecars, entry);
        }
    }

    /// The levels that a sidecar of this gossip version starts from, if those are not the ledger's.
    pub fn older_levels(
        &self,
        index: &Index,
        policy: &str,
        version: u32,
    ) -> Option<Vec<LimitLevels>> {
        let relay = self.tallies.get(policy)?.relay.as_ref()?;
        (!is_newest(index, policy, version)).then(|| relay.levels().collect())
    }

    /// The next part of what older sidecars have spent, for a pod of this gossip version to charge.
    pub fn take_relayed(
        &mut self,
        index: &Index,
        policy: &str,
        pod: &Uid,
        version: u32,
    ) -> Vec<LimitLevels> {
        let relay = self.tallies.get_mut(policy).and_then(|tally| tally.relay.as_mut());
        // The ID is random, since the pod may still report one from an earlier leader.
        let relay = relay.filter(|_| is_newest(index, policy, version));
        relay.map(|relay| relay.take(pod, fastrand::u64(1..))).unwrap_or_default()
    }

    /// Call it after a stream's first report. What that did not confirm was lost with the last stream.
    pub fn take_back_relayed(&mut self, pod: &str) {
        for relay in self.tallies.values_mut().filter_map(|tally| tally.relay.as_mut()) {
            relay.take_back(|holder| holder == pod);
        }
    }
}

fn is_newest(index: &Index, policy: &str, version: u32) -> bool {
    index.policy(policy).map(Entry::gossip_versions).is_none_or(|(_, newest)| newest <= version)
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use headgate_proto::control::{KeyUsage, PolicyReport, Report};
    use jiff::Timestamp;
    use serde_json::json;
    use tokio::sync::mpsc;

    use super::*;
    use crate::index::Pod;
    use crate::index::tests::{pod, spec};

    /// A pod named `old`, of release 0.1.0, under the policy `p` with a daily limit.
    fn fleet() -> (Fleet, Index) {
        let mut index = Index::example();
        let mut fleet = Fleet::new(Default::default(), HashMap::new(), mpsc::unbounded_channel().0);
        index.add(pod("shop", "old"));
        let limits = json!({"limits": [{"name": "total", "limit": 50, "per": "1d"}]});
        let changes = index.apply("shop", "p", spec(limits));
        fleet.follow(&index, changes);
        (fleet, index)
    }

    fn report() -> Report {
        let policies = vec![PolicyReport { uid: "p".into(), generation: 1, ..Default::default() }];
        Report { policies, ..Report::default() }
    }

    fn with_level(index: &Index, used: u64) -> Report {
        let limit = &index.policy("p").unwrap().in_force().unwrap().spec.limits[0];
        let source = headgate_rules::Source { uid: "p".into(), ..Default::default() };
        let key = KeyUsage { key: vec![1; 8], expires: 50_000 * 86_400, used, state: vec![] };
        let checkpoint = LimitLevels {
            policy: "p".into(),
            limit: limit.name.clone(),
            shape: headgate_rules::limit_spec(limit, &source).id.0,
            keys: vec![key],
            ..LimitLevels::default()
        };
        Report { checkpoints: vec![checkpoint], ..report() }
    }

    #[tokio::test]
    async fn sidecars_of_two_gossip_versions_are_no_peers_and_the_newer_count_for_both() {
        let ((mut fleet, mut index), old, new) = (fleet(), Uid::from("old"), Uid::from("new"));
        let ledger = fleet.ledger("p").unwrap();
        let used = || {
            let book = ledger.apply_raises(Timestamp::now().as_second());
            book.rows().map(|row| row.used()).sum::<u64>()
        };
        fleet.connect(&old);
        fleet.record(&index, &old, with_level(&index, 3));
        assert_eq!(used(), 3);

        let changes = index.add(Pod { gossip_version: GOSSIP_VERSION, ..pod("shop", "new") });
        fleet.follow(&index, changes);
        for pod in [&old, &new] {
            let config = index.config(pod).unwrap();
            assert_eq!(
                config.policies[0].peers_of(&config.pod),
                [(pod.clone(), config.pod.ip.unwrap())]
            );
        }
        fleet.record(&index, &old, with_level(&index, 5));
        // The difference reaches the ledger through a newer sidecar's journal, and only so.
        assert_eq!(used(), 3);
        assert_eq!(fleet.older_levels(&index, "p", 0).unwrap()[0].keys[0].used, 5);
        assert_eq!(fleet.older_levels(&index, "p", GOSSIP_VERSION), None);
        assert_eq!(fleet.take_relayed(&index, "p", &old, 0), []);
        let take = |fleet: &mut Fleet| fleet.take_relayed(&index, "p", &new, GOSSIP_VERSION);
        let reconnect = |fleet: &mut Fleet, last_relay| {
            let mut hello = report();
            hello.policies[0].last_relay = last_relay;
            fleet.connect(&new);
            fleet.record(&index, &new, hello);
            fleet.take_back_relayed(&new);
        };
        let lost = take(&mut fleet).remove(0);
        let relayed = lost.relayed[0].clone();
        assert_eq!((relayed.before.unwrap().used, relayed.after.unwrap().used), (3, 5));
        assert_eq!(take(&mut fleet), []);

        // The stream breaks before the sidecar has the delivery, and then after.
        reconnect(&mut fleet, 0);
        let again = take(&mut fleet).remove(0);
        assert_eq!(again.relayed, lost.relayed);
        reconnect(&mut fleet, again.relay);
        assert_eq!(take(&mut fleet), []);
    }

    #[tokio::test]
    async fn only_a_pod_that_the_policy_selects_writes_to_its_ledger() {
        let (mut fleet, mut index) = fleet();
        index.add(pod("bank", "stranger"));
        for (pod, is_discarded) in [("stranger", true), ("old", false)] {
            let stream = fleet.connect(&pod.into());
            let batch = Batch { policy: "p".into(), number: 1, ..Batch::default() };
            fleet.record(&index, &pod.into(), Report { batch: Some(batch), ..report() });
            let reply = futures_util::FutureExt::now_or_never(stream.replies.next());
            assert_eq!(reply.is_some(), is_discarded, "{pod}");
        }
    }
}
