//! A sidecar process, an app behind it and a client in front.

mod app;
mod client;
mod process;

use std::time::Duration;

pub use self::{app::*, client::*, process::*};

/// Long enough for a loaded machine. Tests wait for conditions, and never assert on speed.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// A policy named `test`, from the fields of its spec in YAML flow style.
pub fn policy(fields: &str) -> String {
    named_policy("test", fields)
}

pub fn named_policy(name: &str, fields: &str) -> String {
    format!(
        "---\napiVersion: headgate.dev/v1alpha1\nkind: RateLimitPolicy\nmetadata: {{name: {name}}}\nspec: {{selector: {{}}, {fields}}}\n"
    )
}

pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let wait = async {
        while !holds().await {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    assert!(tokio::time::timeout(PATIENCE, wait).await.is_ok(), "never happened: {what}");
}
