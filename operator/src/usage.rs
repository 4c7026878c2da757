//! Answers `headgate usage`, on any replica.
//!
//! The call comes through the API server's proxy, which does not say who made it. So the caller first
//! creates a `RateLimitUsageRequest` in the policy's namespace, which RBAC allows or refuses, and
//! names it by the hash of a secret token. Whoever brings the token may read that namespace, once.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream::BoxStream};
use headgate_crds::PolicySpec;
use headgate_ledger::query::{Period, Query, TICKET_KIND, ticket_name};
use headgate_rules::Source;
use http::{Request, Response};
use http_body_util::{BodyExt, Limited, StreamBody};
use hyper::body::{Bytes, Frame, Incoming};
use jiff::{SignedDuration, Timestamp};
use kube::api::{ApiResource, DeleteParams, DynamicObject, GroupVersionKind, ListParams};
use kube::{Api, Client, ResourceExt};
use tokio::sync::{Semaphore, mpsc};
use tokio::{task::spawn_blocking, time::timeout};
use tokio_stream::wrappers::ReceiverStream;

use crate::api_time::from_api;
use crate::index::{Accepted, Key};
use crate::ledger::{Reading, Stores};
use crate::{state::State, text::short, trust};

const MAX_QUERY_BYTES: usize = 256 << 10;
const BODY_TIMEOUT: Duration = Duration::from_secs(5);
const TICKET_LIFETIME: SignedDuration = SignedDuration::from_mins(5);
/// Queries that are read at once, from callers that are not yet known.
const MAX_BODIES: usize = 64;
/// Anyone can make the operator look for a ticket, so only this many lookups run at once.
const MAX_CHECKS: usize = 4;
/// A reader of the built-in store holds the policy's whole ledger.
const MAX_READERS: usize = 2;
const TURN_TIMEOUT: Duration = Duration::from_secs(30);
const BUSY: &str = "the operator is answering other requests for usage; try again";

pub type Body = StreamBody<BoxStream<'static, Result<Frame<Bytes>, Infallible>>>;

pub struct Usage {
    client: Client,
    state: Arc<State>,
    trust: trust::Current,
    stores: Arc<Stores>,
    own_namespace: String,
    bodies: Semaphore,
    checks: Semaphore,
    readers: Semaphore,
}

impl Usage {
    pub fn new(
        client: Client,
        state: Arc<State>,
        trust: trust::Current,
        stores: Arc<Stores>,
        own_namespace: String,
    ) -> Self {
        let [bodies, checks, readers] = [MAX_BODIES, MAX_CHECKS, MAX_READERS].map(Semaphore::new);
        Self { client, state, trust, stores, own_namespace, bodies, checks, readers }
    }

    /// The status is always 200, as kubectl would garble the text of any other. Errors are lines.
    pub async fn answer(self: &Arc<Self>, request: Request<Incoming>) -> Response<Body> {
        let query = self.admit(request.into_body()).await;
        let (chunks, receiver) = mpsc::channel(1);
        let usage = self.clone();
        tokio::spawn(async move {
            let mut reading = Reading::new(query.clone().unwrap_or_default(), chunks);
            let outcome = async { usage.read(query?, &mut reading).await }.await;
            reading.finish(outcome).await;
        });
        let frames = ReceiverStream::new(receiver).map(|chunk| Ok(Frame::data(Bytes::from(chunk))));
        Response::new(StreamBody::new(StreamExt::boxed(frames)))
    }

    async fn admit(&self, body: Incoming) -> Result<Query, String> {
        let _room = timeout(TURN_TIMEOUT, self.bodies.acquire()).await.map_err(|_| BUSY)?;
        let body = timeout(BODY_TIMEOUT, Limited::new(body, MAX_QUERY_BYTES).collect()).await;
        let body = body.ok().and_then(Result::ok).map(|body| body.to_bytes()).unwrap_or_default();
        let query: Query = serde_json::from_slice(&body)
            .map_err(|_| "the operator cannot read the request; use its own release's headgate")?;
        let is_name = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
        if query.namespace.is_empty() || !query.namespace.chars().all(is_name) {
            return Err(format!("{:?} is not the name of a namespace", short(&query.namespace)));
        }
        let _turn = timeout(TURN_TIMEOUT, self.checks.acquire()).await.map_err(|_| BUSY)?;
        match timeout(TURN_TIMEOUT, self.redeem(&query)).await {
            Ok(Some(())) => Ok(query),
            _ => Err(format!("namespace {} has no {TICKET_KIND} for this call", query.namespace)),
        }
    }

    /// Deleting the ticket proves that it was there, and uses it up.
    async fn redeem(&self, query: &Query) -> Option<()> {
        let (group, version) = headgate_crds::API_VERSION.split_once('/')?;
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, TICKET_KIND));
        let tickets: Api<DynamicObject> =
            Api::namespaced_with(self.client.clone(), &query.namespace, &resource);
        let is_fresh = |ticket: &DynamicObject| {
            let created = ticket.creation_timestamp();
            created
                .is_some_and(|at| Timestamp::now().duration_since(from_api(&at)) < TICKET_LIFETIME)
        };
        let (name, params) = (ticket_name(&query.token), DeleteParams::default());
        tickets.get(&name).await.ok().filter(is_fresh)?;
        tickets.delete(&name, &params).await.ok()?;
        // Delete stale tickets, which interrupted commands leave behind.
        let left = tickets.list(&ListParams::default().limit(20)).await;
        for stale in left.into_iter().flatten().filter(|ticket| !is_fresh(ticket)) {
            let _ = tickets.delete(&stale.name_any(), &params).await;
        }
        Some(())
    }

    async fn read(&self, query: Query, reading: &mut Reading) -> Result<(), String> {
        let (policy, accepted) = self.find(&query)?;
        check_limit(&query, &accepted.spec)?;
        let _turn = timeout(TURN_TIMEOUT, self.readers.acquire()).await.map_err(|_| BUSY)?;
        if !query.key.is_empty() {
            let secret = self.trust.borrow().fingerprint_key(&policy.uid);
            let source = Source {
                uid: policy.uid.to_string(),
                spec: accepted.spec.clone(),
                secret: secret.try_into().unwrap_or_default(),
                ..Source::default()
            };
            let keys = spawn_blocking(move || fingerprints(source, &query.key)).await;
            reading.keep_to(keys.map_err(|error| error.to_string())??);
        }
        self.stores.read(&policy, reading).await.map_err(|error| {
            let error = anyhow::Error::new(error);
            tracing::warn!(%policy, error = format!("{error:#}"), "cannot read the ledger");
            format!("cannot read the ledger, as {error}; the operator's log has more")
        })
    }

    /// A cluster policy is read from the operator's own namespace.
    fn find(&self, query: &Query) -> Result<(Key, Arc<Accepted>), String> {
        let shared = self.state.lock();
        let named = |namespace: &str| {
            let mut entries = shared.index.policies();
            entries.find(|it| {
                it.policy.key.name == query.policy && it.policy.key.namespace == namespace
            })
        };
        let (namespace, name) = (&query.namespace, short(&query.policy));
        let entry =
            named(namespace).or_else(|| named("").filter(|_| *namespace == self.own_namespace));
        let entry = entry.ok_or_else(|| {
            let missing = format!("namespace {namespace} has no policy named {name:?}");
            match named("") {
                Some(_) => {
                    format!("{missing}; for a cluster policy, use -n {}", self.own_namespace)
                }
                None => missing,
            }
        })?;
        let accepted = entry.last_good.clone();
        let accepted =
            accepted.ok_or_else(|| format!("policy {name} is not valid; see its status"))?;
        Ok((entry.policy.key.clone(), accepted))
    }
}

/// Only the current period is checked, as past ones may hold a limit that has since been removed.
fn check_limit(query: &Query, spec: &PolicySpec) -> Result<(), String> {
    let long = spec.limits.iter().filter(|it| it.per.is_some_and(headgate_crds::Period::is_long));
    let names: Vec<_> = long.map(|limit| limit.name.as_str()).collect();
    match &query.limit {
        Some(wanted) if query.period == Period::Current && !names.contains(&wanted.as_str()) => {
            let wanted = short(wanted);
            Err(format!(
                "{wanted:?} is not among the limits that have a period of an hour or more: {names:?}"
            ))
        }
        _ => Ok(()),
    }
}

/// The key's fingerprint under each long limit whose key has that many parts.
fn fingerprints(source: Source, values: &[String]) -> Result<Vec<u64>, String> {
    let policy = headgate_rules::Policy::new(source).map_err(|error| error.to_string())?;
    let rules = policy.own_rules().iter();
    let fitting = rules.filter(|rule| rule.spec.is_long && rule.limit.key_parts() == values.len());
    let keys: Vec<_> = fitting.map(|rule| rule.bucket_of(values).0).collect();
    if keys.is_empty() {
        return Err(format!(
            "no limit of an hour or more has a key of {} parts; give one --key for each source of \
             the limit's key",
            values.len()
        ));
    }
    Ok(keys)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_limit_that_the_ledger_cannot_have_is_an_error_that_lists_the_others() {
        let spec = serde_json::from_value(json!({"selector": {}, "limits": [
            {"name": "rate", "limit": 5, "per": "1s"},
            {"name": "daily", "limit": 50, "per": "1d"},
        ]}))
        .unwrap();
        let check = |limit: Option<&str>, period| {
            check_limit(&Query { limit: limit.map(Into::into), period, ..Query::default() }, &spec)
        };
        for limit in ["rate", "dialy"] {
            let error = check(Some(limit), Period::Current).unwrap_err();
            assert!(error.contains(limit) && error.ends_with(r#"["daily"]"#), "{error}");
        }
        assert_eq!(check(Some("daily"), Period::Current), Ok(()));
        assert_eq!(check(None, Period::Current), Ok(()));
        assert_eq!(check(Some("removed"), Period::All), Ok(()));
    }
}
