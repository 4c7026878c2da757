//! Keeps one policy's status, records and ledger up to date, and writes nothing while nothing changes.
//!
//! Writes are boxed, or each of a thousand idle writers would hold room for the largest call.

use std::sync::Arc;
use std::time::Duration;

use headgate_crds::PolicyStatus;
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, sleep, timeout_at};

use super::Term;
use super::events::MAX_WAITING_NOTICES;
use super::records::{Digests, Record, digest};
use crate::fleet::RECONNECT_GRACE;
use crate::index::{Key, Uid, policy_api};
use crate::ledger::Keeper;
use crate::status::{is_awaiting_sidecars, transitions};
use crate::writes;

/// Counts are written this often at most, and everything is looked at this often.
const PERIOD: Duration = Duration::from_secs(5);
/// The least time between two status checks, which gathers a burst of reports into one write.
const PAUSE: Duration = Duration::from_millis(200);
/// How long a new generation's status waits for sidecars, so that `Programmed` does not flicker.
const ACK_WAIT: Duration = Duration::from_secs(1);
const WRITE_TIMEOUT: Duration = Duration::from_secs(15);

pub async fn run(term: Arc<Term>, uid: Uid, wake: Arc<Notify>, stored: Digests) {
    let look = |term: &Term| {
        let shared = term.state.lock();
        shared.index.policy(&uid).map(|e| (e.policy.key.clone(), e.policy.status.clone()))
    };
    // A new leader's watch may not show the policy yet, so wait before deleting its records.
    if look(&term).is_none() && !stored.is_empty() {
        term.end.run_until_cancelled(sleep(RECONNECT_GRACE)).await;
    }
    let found = look(&term);
    let exists = found.is_some();
    let (key, status) = found.unwrap_or((Key { uid, ..Key::default() }, PolicyStatus::default()));
    let mut writer = Writer { term, key, status, stored, has_failed: false };
    if !exists || writer.follow_with_ledger(&wake).await.is_none() {
        Box::pin(writer.remove()).await;
    }
}

struct Writer {
    term: Arc<Term>,
    key: Key,
    /// As the cluster has it.
    status: PolicyStatus,
    stored: Digests,
    has_failed: bool,
}

impl Writer {
    async fn follow_with_ledger(&mut self, wake: &Notify) -> Option<()> {
        let (term, policy) = (self.term.clone(), &self.key.clone());
        let ledger = &term.state.with_fleet(|fleet, _| fleet.ledger(&policy.uid))??;
        let (stop, metrics) = (&term.end.child_token(), &term.state.metrics);
        let (notices, to_announce) = mpsc::channel(MAX_WAITING_NOTICES);
        let following = async {
            let _stop_keeper = stop.drop_guard_ref();
            self.follow(wake).await
        };
        let keeping = term.stores.keep(Keeper { ledger, policy, metrics, notices, stop });
        tokio::join!(following, keeping, term.announce_notices(policy, to_announce)).0
    }

    /// Returns Some when the term ends, and None when the policy is deleted.
    async fn follow(&mut self, wake: &Notify) -> Option<()> {
        let mut due = Instant::now();
        let mut unwritten_since = None;
        while !self.term.end.is_cancelled() {
            let (status, is_gathering) = self.term.state.with_fleet(|fleet, index| {
                Some((fleet.status(index, &self.key.uid, &self.status)?, fleet.is_gathering()))
            })??;
            let is_new = status.observed_generation != self.status.observed_generation;
            unwritten_since = is_new.then(|| unwritten_since.unwrap_or_else(Instant::now));
            let may_wait = unwritten_since.map_or(is_gathering, |at| at.elapsed() < ACK_WAIT);
            let is_held = may_wait && is_awaiting_sidecars(&status);
            let is_urgent = is_new
                || status.sidecars != self.status.sidecars
                || status.conditions.len() != self.status.conditions.len()
                || transitions(&self.status, &status).next().is_some();

            if due <= Instant::now() || (is_urgent && !is_held && !self.has_failed) {
                due = Instant::now() + PERIOD;
                self.has_failed = false;
                // Records go first, so that status shows nothing that a restart would lose.
                Box::pin(self.store_records()).await;
                if !is_held && status != self.status {
                    Box::pin(self.write_status(status)).await;
                }
            }
            let until = if is_held { due.min(Instant::now() + ACK_WAIT) } else { due };
            let rest = async {
                sleep(PAUSE).await;
                timeout_at(until, wake.notified()).await
            };
            self.term.end.run_until_cancelled(rest).await;
        }
        Box::pin(self.store_records()).await;
        Some(())
    }

    async fn store_records(&mut self) {
        let term = self.term.clone();
        for record in Record::ALL {
            let bytes = term.state.with_fleet(|fleet, index| {
                let good = index.policy(&self.key.uid)?.last_good.as_ref()?;
                Some(record.encode(good, fleet.tidy(index, &self.key.uid)?))
            });
            let Some(bytes) = bytes.flatten() else { return };
            let Some(bytes) = bytes else { continue };
            let new = digest(&bytes);
            if bytes.is_empty() {
                self.delete(record).await;
            } else if self.stored.get(&record) != Some(&new) {
                // A write that times out may still land, and must then be deleted with the rest.
                self.stored.insert(record, 0);
                let key = self.key.clone();
                if self.write(record.name(), term.records.store(&key, record, bytes)).await {
                    self.stored.insert(record, new);
                }
            }
        }
    }

    async fn delete(&mut self, record: Record) {
        let (term, uid) = (self.term.clone(), self.key.uid.clone());
        if self.stored.contains_key(&record)
            && self.write(record.name(), term.records.delete(&uid, record)).await
        {
            self.stored.remove(&record);
        }
    }

    async fn remove(&mut self) {
        // Without a fleet the term has ended, and the policy may well exist.
        if self.term.state.with_fleet(|fleet, _| fleet.forget(&self.key.uid)).is_none() {
            return;
        }
        // Delete the ledger first: the records are how a later leader would find it to finish the
        // job.
        let (term, key) = (self.term.clone(), self.key.clone());
        while !self.write("ledger", term.stores.delete(&key)).await {
            if term.end.run_until_cancelled(sleep(PERIOD)).await.is_none() {
                return;
            }
        }
        while !self.stored.is_empty() && !self.term.end.is_cancelled() {
            for record in Record::ALL {
                self.delete(record).await;
            }
            if !self.stored.is_empty() {
                self.term.end.run_until_cancelled(sleep(PERIOD)).await;
            }
        }
    }

    async fn write_status(&mut self, status: PolicyStatus) {
        let (client, key) = (self.term.client.clone(), self.key.clone());
        let api = policy_api(&client, key.policy_kind(), Some(&key.namespace));
        if !self.write("status", writes::set_status(&api, &key, &status)).await {
            return;
        }
        let old = std::mem::replace(&mut self.status, status);
        for condition in transitions(&old, &self.status).collect::<Vec<_>>() {
            self.term.announce_change(&key, condition).await;
        }
    }

    /// After a failure, the next write waits for the full period, to spare the API server.
    async fn write<T>(
        &mut self,
        kind: &'static str,
        call: impl Future<Output = kube::Result<T>>,
    ) -> bool {
        let succeeded = self.term.write(&self.key, kind, call).await;
        self.has_failed |= !succeeded;
        succeeded
    }
}

impl Term {
    pub(super) async fn write<T>(
        &self,
        policy: &Key,
        kind: &'static str,
        call: impl Future<Output = kube::Result<T>>,
    ) -> bool {
        let _turn = self.writes.acquire().await;
        let outcome = writes::attempt(&self.state.metrics, kind, WRITE_TIMEOUT, call).await;
        outcome.inspect_err(|error| tracing::warn!(%policy, kind, error, "a write failed")).is_ok()
    }
}
