//! Each policy's book of adjustments, in a ConfigMap of the operator's namespace.

use std::collections::HashMap;
use std::sync::Arc;

use headgate_rules::AdjustmentBook;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::ObjectMeta;
use kube::{Api, Client, ResourceExt};

use crate::index::{Key, Uid};
use crate::record::{self, POLICY_ANNOTATION};

const VERSION: &str = "1";
/// Its value is the policy's UID.
const LABEL: &str = "headgate.dev/adjustments-of";

pub struct Books {
    maps: Api<ConfigMap>,
    prefix: String,
}

pub fn encode(book: &AdjustmentBook) -> Arc<str> {
    serde_json::to_string(book).unwrap_or_default().into()
}

impl Books {
    pub fn new(client: Client, namespace: &str, prefix: &str) -> Self {
        Self { maps: Api::namespaced(client, namespace), prefix: prefix.into() }
    }

    pub async fn load(&self) -> kube::Result<HashMap<Uid, AdjustmentBook>> {
        let mut books = HashMap::new();
        let read =
            |map: &ConfigMap| decode(map).map(|(policy, book)| _ = books.insert(policy, book));
        record::load_all(&self.maps, LABEL, read).await?;
        Ok(books)
    }

    /// An empty book needs no record.
    pub async fn store(&self, policy: &Key, book: &AdjustmentBook) -> kube::Result<()> {
        if book.is_empty() {
            return self.delete(&policy.uid).await;
        }
        record::store(&self.maps, config_map(self.name(&policy.uid), policy, book)).await
    }

    pub async fn delete(&self, policy: &str) -> kube::Result<()> {
        record::delete(&self.maps, &self.name(policy)).await
    }

    fn name(&self, policy: &str) -> String {
        format!("{}-adjustments-{policy}", self.prefix)
    }
}

fn config_map(name: String, policy: &Key, book: &AdjustmentBook) -> ConfigMap {
    let data = [("version", VERSION), ("book", &encode(book))].map(|(k, v)| (k.into(), v.into()));
    ConfigMap {
        metadata: ObjectMeta {
            name: Some(name),
            labels: Some([(LABEL.into(), policy.uid.to_string())].into()),
            annotations: Some([(POLICY_ANNOTATION.into(), policy.to_string())].into()),
            ..ObjectMeta::default()
        },
        data: Some(data.into()),
        ..ConfigMap::default()
    }
}

fn decode(map: &ConfigMap) -> Option<(Uid, AdjustmentBook)> {
    let data =
        map.data.as_ref().filter(|data| data.get("version").is_some_and(|it| it == VERSION))?;
    Some((map.labels().get(LABEL)?.as_str().into(), serde_json::from_str(data.get("book")?).ok()?))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_stored_form_stays_the_same_and_reads_back() {
        let policy = Key { uid: "p".into(), namespace: "shop".into(), name: "api".into() };
        let book = AdjustmentBook::default();
        let map = config_map("headgate-adjustments-p".into(), &policy, &book);
        let stored = json!({
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {
                "name": "headgate-adjustments-p",
                "labels": {"headgate.dev/adjustments-of": "p"},
                "annotations": {"headgate.dev/policy": "shop/api"},
            },
            "data": {"version": "1", "book": *encode(&book)},
        });
        assert_eq!(json!(map), stored);
        assert!(decode(&map) == Some((policy.uid, book)));
    }
}
