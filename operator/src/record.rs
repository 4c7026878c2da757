//! The ConfigMaps in which the operator keeps something of a policy: their form, and the calls
//! that read and write them.

use k8s_openapi::{ByteString, api::core::v1::ConfigMap};
use kube::api::{DeleteParams, ListParams, ObjectMeta, Patch, PatchParams};
use kube::{Api, ResourceExt};

use crate::index::Key;

pub const KIND_LABEL: &str = "headgate.dev/record";
pub const UID_LABEL: &str = "headgate.dev/policy-uid";
pub const POLICY_ANNOTATION: &str = "headgate.dev/policy";
pub const LEDGER_KIND: &str = "ledger";
/// Each ConfigMap may hold a megabyte.
const PAGE_SIZE: u32 = 50;

pub fn config_map(
    name: String,
    kind: &str,
    policy: &Key,
    format: &str,
    bytes: Vec<u8>,
) -> ConfigMap {
    let labels = [(KIND_LABEL, kind), (UID_LABEL, &policy.uid)];
    ConfigMap {
        metadata: ObjectMeta {
            name: Some(name),
            labels: Some(labels.map(|(name, value)| (name.into(), value.into())).into()),
            annotations: Some([(POLICY_ANNOTATION.into(), policy.to_string())].into()),
            ..ObjectMeta::default()
        },
        data: Some([("version".into(), format.into())].into()),
        binary_data: Some([("record".into(), ByteString(bytes))].into()),
        ..ConfigMap::default()
    }
}

/// `None` if it is in another format.
pub fn bytes<'a>(map: &'a ConfigMap, format: &str) -> Option<&'a [u8]> {
    map.data.as_ref()?.get("version").filter(|version| *version == format)?;
    Some(&map.binary_data.as_ref()?.get("record")?.0)
}

/// Gives `read` each ConfigMap that `labels` selects. It returns `None` for one that it cannot use.
pub async fn load_all(
    maps: &Api<ConfigMap>,
    labels: &str,
    mut read: impl FnMut(&ConfigMap) -> Option<()>,
) -> kube::Result<()> {
    let mut params = ListParams::default().labels(labels).limit(PAGE_SIZE);
    loop {
        let page = maps.list(&params).await?;
        for map in page.items.iter().filter(|map| read(map).is_none()) {
            let name = map.name_any();
            tracing::warn!(name, "ignored a record that is damaged or from a later release");
        }
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(());
        }
    }
}

/// Creates the ConfigMap, or replaces what the operator last wrote in it.
pub async fn store(maps: &Api<ConfigMap>, map: ConfigMap) -> kube::Result<()> {
    let params = PatchParams::apply("headgate-operator").force();
    maps.patch_metadata(&map.name_any(), &params, &Patch::Apply(&map)).await.map(drop)
}

/// Succeeds if it is gone already.
pub async fn delete(maps: &Api<ConfigMap>, name: &str) -> kube::Result<()> {
    match maps.delete(name, &DeleteParams::default()).await {
        Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
        other => other.map(drop),
    }
}
