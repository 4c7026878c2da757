//! Puts the CA into the webhook configurations, and back whenever it is lost.

use std::time::Duration;

use futures_util::StreamExt;
use k8s_openapi::ByteString;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams};
use kube::runtime::{WatchStreamExt, watcher::watch_object};
use kube::{Api, Client};
use serde_json::{Value, json};

use super::Current;
use crate::admin::Pending;

pub const KINDS: [&str; 2] = ["MutatingWebhookConfiguration", "ValidatingWebhookConfiguration"];
const RETRY: Duration = Duration::from_secs(2);

/// Drops `pending` once the configuration first holds the CA.
pub async fn keep(client: Client, kind: &str, name: String, mut trust: Current, pending: Pending) {
    let gvk = GroupVersionKind::gvk("admissionregistration.k8s.io", "v1", kind);
    let api = Api::<DynamicObject>::all_with(client, &ApiResource::from_gvk(&gvk));
    let mut edits = watch_object(api.clone(), &name).default_backoff().boxed();
    let mut pending = Some(pending);
    let mut configuration = None;
    let mut failed = false;
    loop {
        tokio::select! {
            Some(edit) = edits.next() => match edit {
                Ok(object) => configuration = object,
                Err(error) => {
                    tracing::warn!(kind, name, %error, "cannot watch");
                    continue;
                }
            },
            Ok(()) = trust.changed() => {}
            () = tokio::time::sleep(RETRY), if failed => {}
        }
        failed = false;
        let Some(object) = &configuration else { continue };
        let Some(repair) = repair(object, &trust.borrow_and_update().roots) else {
            pending.take();
            continue;
        };
        match api.patch(&name, &PatchParams::default(), &Patch::Strategic(repair)).await {
            Ok(_) => tracing::info!(kind, name, "set caBundle"),
            // The watch is about to bring the newer version.
            Err(kube::Error::Api(status)) if status.is_conflict() => {}
            Err(error) => {
                tracing::warn!(kind, name, %error, "cannot set caBundle");
                failed = true;
            }
        }
    }
}

fn repair(configuration: &DynamicObject, roots: &str) -> Option<Value> {
    let bundle = json!(ByteString(roots.into()));
    let wrong: Vec<_> = (configuration.data["webhooks"].as_array()?.iter())
        .filter(|webhook| webhook["clientConfig"]["caBundle"] != bundle)
        .map(|webhook| json!({"name": webhook["name"], "clientConfig": {"caBundle": bundle}}))
        .collect();
    let version = &configuration.metadata.resource_version;
    (!wrong.is_empty())
        .then(|| json!({"metadata": {"resourceVersion": version}, "webhooks": wrong}))
}
