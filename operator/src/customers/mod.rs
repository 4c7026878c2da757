//! The leader's work on adjustments and consumers.
//!
//! An adjustment goes into its policy's book, the book is stored, and only then is it sent to
//! sidecars. So no pod acts on anything that the next leader would not know of.

mod books;
mod plan;
mod status;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use headgate_crds::{RateLimitAdjustment, RateLimitConsumer};
use headgate_rules::{AdjustmentBook, Stamping};
use jiff::Timestamp;
use kube::{Client, Resource};
use serde::Serialize;
use tokio::time::{Instant, sleep, timeout};

use self::{books::Books, plan::Plan};
use crate::fleet::RECONNECT_GRACE;
use crate::index::{Index, Key, Uid, untyped_api};
use crate::state::State;
use crate::{Settings, trust, writes};

/// The pause between checks for sidecars' acknowledgements. It starts here after a change, and
/// doubles up to `LONGEST_PAUSE`.
const SHORTEST_PAUSE: Duration = Duration::from_millis(25);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
const WRITE_TIMEOUT: Duration = Duration::from_secs(5);
/// The most status writes for each kind in one pass, so that a backlog does not delay a new
/// adjustment for long.
const MAX_STATUS_WRITES: usize = 16;

pub struct Keeper {
    client: Client,
    state: Arc<State>,
    trust: trust::Current,
    records: Books,
    /// As they are stored, by policy.
    books: HashMap<Uid, AdjustmentBook>,
    began: Instant,
}

impl Keeper {
    /// Puts the stored books into the index. It must finish before any sidecar is sent config.
    pub async fn load(
        client: Client,
        state: Arc<State>,
        trust: trust::Current,
        settings: &Settings,
    ) -> Self {
        let records = Books::new(client.clone(), &settings.namespace, &settings.name);
        let books = loop {
            match records.load().await {
                Ok(books) => break books,
                Err(error) => tracing::warn!(%error, "cannot list the records of adjustments"),
            }
            sleep(LONGEST_PAUSE).await;
        };
        state.update(|index| {
            index.clear_books();
            books
                .iter()
                .for_each(|(policy, book)| index.set_book(policy, Some(books::encode(book))));
        });
        Self { client, state, trust, records, books, began: Instant::now() }
    }

    /// Never returns.
    pub async fn run(mut self) {
        let mut pause = SHORTEST_PAUSE;
        loop {
            let has_written = self.pass().await;
            pause = if has_written { SHORTEST_PAUSE } else { LONGEST_PAUSE.min(pause * 2) };
            if timeout(pause, self.state.adjustments_changed.notified()).await.is_ok() {
                pause = SHORTEST_PAUSE;
            }
        }
    }

    /// Says whether any write succeeded.
    async fn pass(&mut self) -> bool {
        let targets = plan::targets(&self.state.lock().index);
        let trust = self.trust.borrow().clone();
        let (plan, now) = (Plan::new(targets, |uid| trust.fingerprint_key(uid)), Timestamp::now());
        let has_stored = self.store_books(&plan, now).await;

        let pods = self.state.with_fleet(|fleet, index| {
            let ack = |policy: &str, pod: &str| fleet.ack(policy, pod);
            plan.policies().map(|uid| (uid, status::pod_versions(index, uid, ack))).collect()
        });
        let pods: HashMap<_, _> = pods.unwrap_or_default();
        let adjustments = plan.items.iter().filter_map(|item| {
            let policy = item.outcome.as_ref().ok().map(|(policy, _)| policy);
            let book = policy.and_then(|policy| self.books.get(policy));
            // Without a fleet, nothing is known of the pods.
            let pods = policy.map_or(Some(&[][..]), |it| pods.get(it).map(Vec::as_slice))?;
            let status = status::of_adjustment(item, book, pods, now);
            (status != item.adjustment.status).then(|| (item.adjustment.key.clone(), status))
        });
        let adjustments = adjustments.take(MAX_STATUS_WRITES).collect();
        let consumers = stale_consumers(&self.state.lock().index, now);
        let (some, others) = tokio::join!(
            self.write_statuses::<RateLimitAdjustment>(adjustments),
            self.write_statuses::<RateLimitConsumer>(consumers),
        );
        has_stored || some || others
    }

    async fn store_books(&mut self, plan: &Plan, now: Timestamp) -> bool {
        let mut wanted = plan.by_policy();
        self.books.keys().for_each(|policy| _ = wanted.entry(policy.clone()).or_default());
        let mut has_stored = false;
        for (policy, wanted) in wanted {
            let stored = self.books.get(&policy).cloned().unwrap_or_default();
            let key = self.state.lock().index.policy(&policy).map(|it| it.policy.key.clone());
            let Some(key) = key else {
                // A new leader's watch may not show the policy yet, so wait before deleting its
                // record.
                if self.began.elapsed() > RECONNECT_GRACE
                    && self.write("adjustments", self.records.delete(&policy)).await
                {
                    self.books.remove(&policy);
                    self.state.update(|index| index.set_book(&policy, None));
                }
                continue;
            };
            let mut book = stored.clone();
            book.follow(&wanted, now.as_millisecond().max(0) as u64, Stamping::Now);
            if book != stored && self.write("adjustments", self.records.store(&key, &book)).await {
                self.state.update(|index| index.set_book(&policy, Some(books::encode(&book))));
                self.books.insert(policy, book);
                has_stored = true;
            }
        }
        has_stored
    }

    async fn write_statuses<K: Resource<DynamicType = ()>>(
        &self,
        statuses: Vec<(Key, impl Serialize)>,
    ) -> bool {
        let calls = statuses.into_iter().map(|(key, status)| {
            let api = untyped_api::<K>(&self.client, Some(&key.namespace));
            self.write("status", async move { writes::set_status(&api, &key, status).await })
        });
        join_all(calls).await.contains(&true)
    }

    async fn write(
        &self,
        kind: &'static str,
        call: impl Future<Output = kube::Result<()>>,
    ) -> bool {
        let outcome = writes::attempt(&self.state.metrics, kind, WRITE_TIMEOUT, call).await;
        outcome.inspect_err(|error| tracing::warn!(kind, error, "a write failed")).is_ok()
    }
}

fn stale_consumers(index: &Index, now: Timestamp) -> Vec<(Key, headgate_crds::ConsumerStatus)> {
    let troubled = index.all_consumers().flat_map(|all| all.troubled().map(move |one| (all, one)));
    let stale = troubled.filter_map(|(all, consumer)| {
        let status = status::of_consumer(all, consumer, now);
        let shown = consumer.status.as_deref().cloned().unwrap_or_default();
        (status != shown).then(|| (consumer.key.clone(), status))
    });
    stale.take(MAX_STATUS_WRITES).collect()
}
