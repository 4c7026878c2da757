//! What the operator reports on a policy.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Mode, Quantity};

/// What the policy is doing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PolicyStatus {
    /// The generation that this status describes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// The mode in force.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mode: Option<Mode>,
    /// Of the selected running pods, how many have the policy in force, such as `2/3`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sidecars: Option<String>,
    /// With `consumerSelector`: how many key hashes the selected consumers have.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub consumer_keys: Option<i64>,
    /// The sum of `refused` over the limits.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub refused: Option<i64>,
    /// The sum of `wouldRefuse` over the limits.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub would_refuse: Option<i64>,
    /// `Accepted`, `Programmed` and `Synced`; `WouldLimit` with dry-run limits; `Warning`, `Stalled` and `Conflicted` while they hold.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// Counts for each limit, summed over pods, since the limit last changed. Shedding is listed last, as `_shedding`, with its tiers for keys.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub limits: Vec<LimitStatus>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct LimitStatus {
    /// The limit's name.
    pub name: String,
    /// When the limit or its mode last changed.
    pub since: Time,
    /// Requests that fitted the limit.
    pub allowed: i64,
    /// Requests that this limit refused.
    pub refused: i64,
    /// Requests that passed only because the limit is a dry run.
    pub would_refuse: i64,
    /// The LLM calls in `wouldRefuse` that would be refused however much quota were left, by
    /// reason: `UnpricedModel`, `UnreadableBody`, `UnsupportedEncoding`, `BodyTooLarge`,
    /// `WebSocket`, `BatchFile` or `CallTooLarge`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub would_refuse_reasons: BTreeMap<String, i64>,
    /// The keys most refused, or that would have been. At most 5.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub top_keys: Vec<KeyStatus>,
    /// With `share`: the tenants that asked for most. At most 10.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tenants: Vec<TenantStatus>,
    /// The smallest limit that would have refused none of the traffic seen.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub suggested_limit: Option<Quantity>,
    /// For a budget, or a fixed window of an hour or more: the most that any key has spent in this window.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub used: Option<Quantity>,
    /// When that window ends.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resets_at: Option<Time>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct KeyStatus {
    /// The key's fingerprint, or its value where the source says `reveal: true`.
    pub key: String,
    /// Its requests that were refused, or would have been. A lower bound.
    pub refused: i64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TenantStatus {
    /// The tenant's name, or a fingerprint where that is a secret.
    pub tenant: String,
    /// What it asked for, in the limit's unit. Where tenants are many, these amounts are lower bounds.
    pub demand: Quantity,
    /// Its share: what it was served, or in a dry run would have been.
    pub served: Quantity,
    /// In a dry run, what the same limit would have served it without `share`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub served_without_share: Option<Quantity>,
}
