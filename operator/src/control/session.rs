//! One sidecar's stream: config out, reports in.

use std::collections::HashSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use headgate_proto::control::{LimitLevels, Report, Update, update::Change};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tonic::{Status, Streaming};

use super::diff;
use crate::fleet::Stream;
use crate::index::{PodConfig, Uid};
use crate::state::State;
use crate::trust;

/// How long a stream waits for its pod to appear in the index, and how long it stays open for a
/// final report once the pod has gone.
const UNKNOWN_POD_WAIT: Duration = Duration::from_secs(30);
/// The least time between two reports, so that one sidecar cannot keep the operator busy.
const REPORT_PAUSE: Duration = Duration::from_millis(20);
/// How long to wait for the ledger to load, within the 5 s that a new sidecar waits for config. A
/// sidecar that gets no levels now asks for each key's when it first sees that key.
const LEDGER_WAIT: Duration = Duration::from_secs(2);
const KEYS_PER_UPDATE: usize = 40;

pub struct Session {
    pub state: Arc<State>,
    pub trust: trust::Current,
    pub pod: Uid,
    pub from: IpAddr,
    pub stream: Stream,
    /// Boxed, since a channel allocates slots for dozens of items whatever its bound.
    pub updates: mpsc::Sender<Box<Result<Update, Status>>>,
}

impl Session {
    pub async fn run(self, mut reports: Streaming<Report>) {
        self.state.metrics.sidecars.inc();
        let exchange = async {
            let Some(mut first) = reports.message().await? else { return Ok(()) };
            let restored = self.known_policies(std::mem::take(&mut first.restored));
            self.record(first);
            self.state.with_fleet(|fleet, _| fleet.take_back_relayed(&self.pod));
            tokio::select! {
                result = self.push(restored) => result,
                result = self.receive(&mut reports) => result,
                result = self.reply() => result,
            }
        };
        if let Some(Err(status)) = self.stream.end.run_until_cancelled(exchange).await {
            tracing::debug!(pod = &*self.pod, error = status.message(), "a stream ended");
            let _ = self.updates.try_send(Err(status).into());
        }
        self.stream.end.cancel();
        self.state.metrics.sidecars.dec();
    }

    fn known_policies(&self, uids: Vec<String>) -> HashSet<Uid> {
        let shared = self.state.lock();
        uids.iter()
            .filter_map(|uid| Some(shared.index.policy(uid)?.policy.key.uid.clone()))
            .collect()
    }

    fn record(&self, report: Report) {
        self.state.with_fleet(|fleet, index| fleet.record(index, &self.pod, report));
    }

    async fn receive(&self, reports: &mut Streaming<Report>) -> Result<(), Status> {
        while let Some(report) = reports.message().await? {
            self.record(report);
            sleep(REPORT_PAUSE).await;
        }
        Ok(())
    }

    /// Passes on what the ledger says of the sidecar's batches.
    async fn reply(&self) -> Result<(), Status> {
        loop {
            for change in self.stream.replies.next().await {
                self.send(change).await?;
            }
        }
    }

    /// `restored` holds the policies whose stored usage the sidecar has.
    async fn push(&self, mut restored: HashSet<Uid>) -> Result<(), Status> {
        let mut current = self.trust.clone();
        let mut needs_identity = true;
        let mut sent: Option<PodConfig> = None;
        loop {
            let config = self.config().await?;
            // Callers go first, so that a new policy finds the labels that it reads.
            self.tell_of_callers(&config).await?;
            let trust = current.borrow().clone();
            let mut has_changed = std::mem::take(&mut needs_identity);
            if has_changed {
                let identity = trust.identity(&self.pod);
                let identity = identity.map_err(|error| Status::internal(error.to_string()))?;
                self.send(Change::Identity(identity)).await?;
            }
            for change in diff::changes(sent.as_ref(), &config, &|uid| trust.fingerprint_key(uid)) {
                has_changed = true;
                self.send(change).await?;
            }
            let version = config.pod.gossip_version;
            let policies = || config.policies.iter().map(|view| &view.key.uid);
            let deadline = Instant::now() + LEDGER_WAIT;
            for policy in policies().filter(|policy| !restored.contains(*policy)) {
                Box::pin(self.send_levels(policy, version, deadline)).await?;
            }
            for policy in policies() {
                let relayed = self.state.with_fleet(|fleet, index| {
                    fleet.take_relayed(index, policy, &self.pod, version)
                });
                for part in relayed.into_iter().flatten() {
                    has_changed = true;
                    self.restore(policy, part).await?;
                }
            }
            restored = policies().cloned().collect();
            if has_changed || sent.is_none_or(|sent| sent.policies.len() != config.policies.len()) {
                self.send(Change::Commit(diff::commit(&config))).await?;
                self.state.metrics.pushes.inc();
            }
            sent = Some(config);
            tokio::select! {
                () = self.stream.wake.notified() => {}
                Ok(()) = current.changed() => needs_identity = true,
            }
        }
    }

    async fn config(&self) -> Result<PodConfig, Status> {
        loop {
            let (pod, config) = {
                let shared = self.state.lock();
                (shared.index.pod(&self.pod).cloned(), shared.index.config(&self.pod))
            };
            match (pod, config) {
                (_, Some(config)) => return Ok(config),
                (Some(pod), _) if !pod.has_sidecar => {
                    return Err(Status::permission_denied(format!("{} has no sidecar", pod.key)));
                }
                (Some(pod), _) if pod.ip.is_none() => {
                    self.state.update(|index| index.suggest_address(&self.pod, self.from));
                }
                _ => timeout(UNKNOWN_POD_WAIT, self.stream.wake.notified())
                    .await
                    .map_err(|_| Status::not_found("the token's pod is not running"))?,
            }
        }
    }

    async fn tell_of_callers(&self, config: &PodConfig) -> Result<(), Status> {
        let next = |is_first| {
            self.state.with_fleet(|fleet, index| {
                let watches = fleet.watches(&self.pod)?;
                if is_first {
                    watches.follow_policies(config);
                }
                watches.next_update(index)
            })?
        };
        let mut update = next(true);
        while let Some(callers) = update {
            self.send(Change::Callers(callers)).await?;
            update = next(false);
        }
        Ok(())
    }

    async fn send_levels(&self, policy: &str, version: u32, by: Instant) -> Result<(), Status> {
        let deposed = || Status::unavailable("this replica no longer leads");
        let ledger = self.state.with_fleet(|fleet, _| fleet.ledger(policy)).ok_or_else(deposed)?;
        let Some(ledger) = ledger else { return Ok(()) };
        let _ = timeout_at(by, ledger.opened()).await;
        let older =
            self.state.with_fleet(|fleet, index| fleet.older_levels(index, policy, version));
        let levels: Box<dyn Iterator<Item = LimitLevels> + Send> = match older.flatten() {
            Some(levels) => Box::new(levels.into_iter()),
            None => Box::new(ledger.levels(KEYS_PER_UPDATE)),
        };
        for part in levels {
            self.restore(policy, part).await?;
        }
        Ok(())
    }

    async fn restore(&self, policy: &str, whole: LimitLevels) -> Result<(), Status> {
        let LimitLevels { limit, shape, keys, relayed, relay, .. } = whole;
        let keys = keys.chunks(KEYS_PER_UPDATE).map(|keys| (keys, &[][..]));
        let relayed = relayed.chunks(KEYS_PER_UPDATE).map(|relayed| (&[][..], relayed));
        for (keys, relayed) in keys.chain(relayed).collect::<Vec<_>>() {
            let (policy, limit) = (policy.into(), limit.clone());
            let part = LimitLevels {
                policy,
                limit,
                shape,
                keys: keys.into(),
                relayed: relayed.into(),
                relay,
            };
            self.send(Change::FirstLevels(part)).await?;
        }
        Ok(())
    }

    async fn send(&self, change: Change) -> Result<(), Status> {
        let sent = self.updates.send(Ok(Update { change: Some(change) }).into()).await;
        sent.map_err(|_| Status::cancelled("the sidecar has gone"))
    }
}
