//! What the leader's writes to the API server have in common.

use std::time::Duration;

use kube::Api;
use kube::api::{DynamicObject, Patch, PatchParams};
use serde::Serialize;
use serde_json::json;

use crate::index::Key;
use crate::metrics::Metrics;

/// Replaces the whole status of an object.
pub async fn set_status(
    api: &Api<DynamicObject>,
    key: &Key,
    status: impl Serialize,
) -> kube::Result<()> {
    // The `test` operation keeps this status off a new object of the same name.
    let patch = json!([
        {"op": "test", "path": "/metadata/uid", "value": *key.uid},
        {"op": "add", "path": "/status", "value": status},
    ]);
    let patch = Patch::<()>::Json(serde_json::from_value(patch).unwrap_or_default());
    api.patch_status(&key.name, &PatchParams::default(), &patch).await.map(drop)
}

/// Makes a write within `timeout`, and counts it. The error is for the log.
pub async fn attempt<T>(
    metrics: &Metrics,
    kind: &'static str,
    timeout: Duration,
    call: impl Future<Output = kube::Result<T>>,
) -> Result<(), String> {
    let outcome = match tokio::time::timeout(timeout, call).await {
        Ok(result) => result.map(drop).map_err(|error| error.to_string()),
        Err(elapsed) => Err(elapsed.to_string()),
    };
    metrics.count_write(kind, outcome.is_ok());
    outcome
}
