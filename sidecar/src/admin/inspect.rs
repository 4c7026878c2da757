//! What `headgate top` asks of a sidecar.

use http::Request;
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use serde::{Deserialize, Serialize};

use crate::{Sidecar, body::BoxError, config::Policy};

pub const PATH: &str = "/inspect";
const BUSIEST_KEYS: usize = 20;

/// The body of a POST. A GET asks the default.
#[derive(Default, Serialize, Deserialize)]
pub struct Question {
    /// The values of a key, to be told its fingerprint under each limit with that many parts.
    pub key: Vec<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PolicyState {
    /// Empty for a cluster policy.
    pub namespace: String,
    pub name: String,
    pub peers: usize,
    pub silent_peers: usize,
    pub isolated: bool,
    pub lag_seconds: f64,
    pub limits: Vec<LimitState>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LimitState {
    pub name: String,
    pub allowed: u64,
    pub refused: u64,
    pub would_refuse: u64,
    pub busiest_keys: Vec<KeyState>,
    /// Of the key in the question.
    pub fingerprint: Option<String>,
}

/// Amounts are in the limit's base unit.
#[derive(Serialize, Deserialize)]
pub struct KeyState {
    pub fingerprint: String,
    /// The key's value where that is no secret, or else the fingerprint again.
    pub name: String,
    pub limit: u64,
    pub used: u64,
    pub remaining: u64,
}

pub(super) async fn respond(
    sidecar: &Sidecar,
    request: Request<Incoming>,
) -> Result<Vec<u8>, BoxError> {
    let body = Limited::new(request.into_body(), 64 * 1024).collect().await?.to_bytes();
    let question =
        if body.is_empty() { Question::default() } else { serde_json::from_slice(&body)? };
    let policies: Vec<_> = sidecar
        .config
        .load()
        .policies
        .iter()
        .map(|policy| inspect(sidecar, policy, &question))
        .collect();
    Ok(serde_json::to_vec(&policies)?)
}

fn inspect(sidecar: &Sidecar, policy: &Policy, question: &Question) -> PolicyState {
    let health = sidecar
        .engine
        .read(|limiter, now| limiter.group_health(policy.group, now))
        .unwrap_or_default();
    let limits = policy.own_rules().iter().zip(&policy.notes).map(|(rule, notes)| {
        let stats = sidecar
            .engine
            .read(|limiter, now| limiter.limit_stats(rule.spec.id, now))
            .unwrap_or_default();
        let keys = sidecar
            .engine
            .read(|limiter, now| limiter.busiest_keys(rule.spec.id, BUSIEST_KEYS, now));
        let is_asked = !question.key.is_empty() && question.key.len() == rule.key_parts();
        LimitState {
            name: rule.limit.name.clone(),
            allowed: stats.allowed,
            refused: stats.refused,
            would_refuse: stats.would_refuse,
            busiest_keys: (keys.iter())
                .map(|usage| KeyState {
                    fingerprint: headgate_rules::show_key(usage.key),
                    name: notes.show(usage.key),
                    limit: usage.limit,
                    used: usage.used,
                    remaining: usage.remaining,
                })
                .collect(),
            fingerprint: is_asked.then(|| headgate_rules::show_key(rule.bucket_of(&question.key))),
        }
    });
    PolicyState {
        namespace: policy.namespace.clone(),
        name: policy.name.clone(),
        peers: health.peers,
        silent_peers: health.silent.len(),
        isolated: health.isolated,
        lag_seconds: health.lag.as_secs_f64(),
        limits: limits.collect(),
    }
}
