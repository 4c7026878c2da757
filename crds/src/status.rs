//! What the operator reports on a policy.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The columns of `kubectl get`, as name, type and JSONPath.
pub const PRINTER_COLUMNS: &[(&str, &str, &str)] =
    &[("Mode", "string", ".spec.mode"), ("Age", "date", ".metadata.creationTimestamp")];

/// What the policy is doing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PolicyStatus {
    /// The generation that this status describes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// `Accepted`, `Programmed`, `Synced` and `WouldLimit`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
}
