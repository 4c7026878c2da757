//! The task that takes one policy's batches into its book, and the book into its store.

use std::time::Duration;

use headgate_ledger::{Book, Delivery, Notice, RowId};
use headgate_proto::control::{BatchStored, LimitLevels, update::Change};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_util::sync::CancellationToken;

use super::store::{Error, Store};
use super::{Ledger, Phase, Raises, gauges, now};
use crate::index::Key;
use crate::metrics::Metrics;

/// Changes are written this often, unless a sidecar is stopping or the inbox is filling.
const COMMIT_PERIOD: Duration = Duration::from_secs(5);
/// The least time between two commits, which gathers a rollout's last batches into few.
const COMMIT_PAUSE: Duration = Duration::from_millis(250);
/// How often every row is scanned while usage is changing, to update metrics and drop expired rows.
const SCAN_PERIOD: Duration = Duration::from_secs(15);
const IDLE_SCAN_PERIOD: Duration = Duration::from_secs(60);
const STORE_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_BACKOFF: Duration = Duration::from_secs(8);
/// How long a replica that is stopping tries to store what it holds.
const LAST_COMMIT_WAIT: Duration = Duration::from_secs(5);

pub struct Keeper<'a> {
    pub ledger: &'a Ledger,
    pub policy: &'a Key,
    pub metrics: &'a Metrics,
    /// A notice is dropped if this channel is full.
    pub notices: mpsc::Sender<Box<Notice>>,
    pub stop: &'a CancellationToken,
}

impl Keeper<'_> {
    /// Waits until the ledger is first used. False if it is stopped before.
    pub(super) async fn is_needed(&self) -> bool {
        let mut phase = self.ledger.phase.subscribe();
        let used = async { drop(phase.wait_for(|phase| *phase != Phase::Unused).await) };
        self.stop.run_until_cancelled(used).await.is_some()
    }

    pub(super) async fn run(self, mut store: impl Store) {
        let _gauges = gauges::Published(self.metrics, self.policy);
        let give_up = async {
            self.stop.cancelled().await;
            sleep(LAST_COMMIT_WAIT).await;
        };
        tokio::select! {
            () = self.serve_through_failures(&mut store) => {}
            () = give_up => tracing::warn!(policy = %self.policy, "some usage was not stored"),
        }
    }

    async fn serve_through_failures(&self, store: &mut impl Store) {
        let (mut unstored, mut logged) = (Raises::new(), String::new());
        while let Err(error) = self.serve(store, &mut unstored).await {
            self.metrics.count_write("ledger", false);
            if !self.ledger.is_open() {
                self.ledger.phase.send_replace(Phase::Unread);
            }
            let failed_for = {
                let mut mail = self.ledger.mail.lock();
                unstored.append(&mut mail.raises);
                mail.raises = std::mem::take(&mut unstored);
                if mail.failing_since.is_none() {
                    logged.clear();
                }
                if self.stop.is_cancelled() && mail.inbox.is_empty() {
                    return;
                }
                mail.failing_since.get_or_insert_with(Instant::now).elapsed()
            };
            let error = format!("{:#}", anyhow::Error::new(error));
            if error != logged {
                tracing::warn!(policy = %self.policy, error, "cannot use the ledger's store");
                logged = error;
            }
            sleep(COMMIT_PAUSE).await;
            self.stop.run_until_cancelled(sleep(failed_for.min(MAX_BACKOFF))).await;
        }
    }

    /// Returns `Ok` once it has been stopped. `unstored` collects the 0.1.0 levels that are in the
    /// book but not yet committed.
    async fn serve(&self, store: &mut impl Store, unstored: &mut Raises) -> Result<(), Error> {
        let book = timeout(STORE_TIMEOUT, store.open()).await??;
        *self.ledger.book.lock() = book;
        self.ledger.mail.lock().inbox.rewind();
        let (mut committed, mut scanned) = (None::<Instant>, None::<Instant>);
        let mut has_changed = false;
        loop {
            let is_last = self.stop.is_cancelled();
            timeout(STORE_TIMEOUT, self.take_in(store, unstored)).await??;
            if !self.ledger.is_open() {
                self.ledger.phase.send_replace(Phase::Open);
            }
            let is_pressing = is_last || self.ledger.mail.lock().inbox.is_pressing();
            let mut due = committed.map_or_else(Instant::now, |at| {
                at + if is_pressing { COMMIT_PAUSE } else { COMMIT_PERIOD }
            });
            if is_last || due <= Instant::now() {
                let period = if has_changed { SCAN_PERIOD } else { IDLE_SCAN_PERIOD };
                if scanned.is_none_or(|at| at.elapsed() >= period) {
                    self.scan();
                    (scanned, has_changed) = (Some(Instant::now()), false);
                }
                has_changed |= self.commit(store).await?;
                unstored.clear();
                committed = Some(Instant::now());
                due = Instant::now() + COMMIT_PERIOD;
            }
            if is_last {
                return Ok(());
            }
            self.stop.run_until_cancelled(timeout_at(due, self.ledger.wake.notified())).await;
        }
    }

    /// Adds waiting levels and batches to the book. It ends even under a flood, since the inbox is
    /// bounded and only a commit empties it.
    async fn take_in(&self, store: &impl Store, unstored: &mut Raises) -> Result<(), Error> {
        let Ledger { book, mail, .. } = self.ledger;
        let raises = std::mem::take(&mut mail.lock().raises);
        unstored.extend(raises.clone());
        let rows = raises.values().map(|(it, level)| Book::row_of_level(&it.spec, level, now()));
        let lacking = book.lock().lacks_of(rows);
        self.load(store, &lacking).await?;
        for (limit, level) in raises.into_values() {
            book.lock().raise(&limit.terms, &limit.spec, level, now());
        }
        let next = || mail.lock().inbox.next_fresh();
        while let Some(delivery) = next() {
            let Delivery { pod, batch, sender } = &delivery;
            let lacking = book.lock().lacks(batch);
            self.load(store, &lacking).await?;
            let notices = book.lock().add(*pod, batch);
            mail.lock().inbox.settle(&delivery, notices.is_some());
            for notice in notices.into_iter().flatten() {
                let _ = self.notices.try_send(Box::new(notice));
            }
            for wanted in &batch.wanted {
                if let Some(levels) = book.lock().levels_of(wanted, now()) {
                    let policy = batch.policy.clone();
                    sender.send(Change::Levels(LimitLevels { policy, ..levels }));
                }
            }
            tokio::task::yield_now().await;
        }
        Ok(())
    }

    async fn load(&self, store: &impl Store, rows: &[RowId]) -> Result<(), Error> {
        if !rows.is_empty() {
            let rows = store.fetch(rows).await?;
            let mut book = self.ledger.book.lock();
            rows.iter().for_each(|row| book.load(row));
        }
        Ok(())
    }

    /// Stores the book and acknowledges the batches. Returns whether the book had changed.
    async fn commit(&self, store: &mut impl Store) -> Result<bool, Error> {
        let Ledger { book, mail, .. } = self.ledger;
        let has_changes = book.lock().has_changes();
        if has_changes {
            let bytes = timeout(STORE_TIMEOUT, store.commit(book)).await??;
            self.metrics.count_write("ledger", true);
            self.metrics.ledger_bytes.inc_by(bytes as u64);
        }
        let is_full = {
            let mut book = book.lock();
            book.trim(now());
            book.is_full(now())
        };
        let mut mail = mail.lock();
        (mail.is_full, mail.failing_since) = (is_full, None);
        mail.has_unstored_raises = !mail.raises.is_empty();
        for Delivery { batch, sender, .. } in mail.inbox.take_stored() {
            let (policy, journal, number) = (batch.policy.clone(), batch.journal, batch.number);
            sender.send(Change::Stored(BatchStored { policy, journal, number }));
        }
        Ok(has_changes)
    }

    fn scan(&self) {
        let mut book = self.ledger.book.lock();
        book.expire(now());
        gauges::publish(self.metrics, self.policy, &book, now());
        let mail = self.ledger.mail.lock();
        if let Some(pods) = &mail.pods {
            book.retain_pods(|pod| pods.contains(&pod) || mail.inbox.has_batches_of(pod), now());
        }
    }
}
