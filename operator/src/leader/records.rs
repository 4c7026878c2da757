//! What must outlive the operator, kept in ConfigMaps of its own namespace, out of tenants' reach.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use headgate_proto::control::LimitLevels;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client, ResourceExt};
use prost::Message;
use serde_json::Value;

use crate::fleet::Tally;
use crate::index::{Accepted, Key, Uid};
use crate::record::{self, KIND_LABEL, LEDGER_KIND, POLICY_ANNOTATION, UID_LABEL};

const VERSION: &str = "1";
const MAX_COUNTS_BYTES: usize = 1_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Record {
    Spec,
    Counts,
    /// Only release 0.1.0 wrote it. It is deleted once its levels are in the ledger.
    Usage,
}

#[derive(Message)]
struct UsageRecord {
    #[prost(message, repeated, tag = 1)]
    checkpoints: Vec<LimitLevels>,
}

impl Record {
    pub const ALL: [Self; 3] = [Self::Spec, Self::Counts, Self::Usage];

    pub fn name(self) -> &'static str {
        match self {
            Self::Spec => "spec",
            Self::Counts => "counts",
            Self::Usage => "usage",
        }
    }

    /// Empty if there is nothing to keep, and `None` if it is to be left as it is.
    pub fn encode(self, good: &Accepted, tally: &Tally) -> Option<Vec<u8>> {
        match self {
            Self::Spec => {
                Some(format!(r#"{{"generation":{},"spec":{}}}"#, good.generation, good.json).into())
            }
            Self::Counts => Some(tally.counts.encode(MAX_COUNTS_BYTES).into()),
            Self::Usage => tally.has_migrated().then(Vec::new),
        }
    }
}

/// A hash of each record that a policy has in the cluster.
pub type Digests = HashMap<Record, u64>;

pub fn digest(bytes: &[u8]) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(bytes)
}

/// The records of all policies, by UID.
#[derive(Default)]
pub struct Loaded {
    pub specs: HashMap<Uid, Arc<Accepted>>,
    pub tallies: HashMap<Uid, Tally>,
    pub digests: HashMap<Uid, Digests>,
}

pub struct Records {
    maps: Api<ConfigMap>,
    prefix: String,
}

impl Records {
    pub fn new(client: Client, namespace: &str, prefix: &str) -> Self {
        Self { maps: Api::namespaced(client, namespace), prefix: prefix.into() }
    }

    pub async fn load(&self) -> kube::Result<Loaded> {
        let mut loaded = Loaded::default();
        let labels = format!("{KIND_LABEL},{KIND_LABEL}!={LEDGER_KIND}");
        record::load_all(&self.maps, &labels, |map| loaded.add(map)).await?;
        Ok(loaded)
    }

    pub async fn store(&self, policy: &Key, record: Record, bytes: Vec<u8>) -> kube::Result<()> {
        let name = self.name(&policy.uid, record);
        let map = record::config_map(name, record.name(), policy, VERSION, bytes);
        record::store(&self.maps, map).await
    }

    pub async fn delete(&self, policy: &str, record: Record) -> kube::Result<()> {
        record::delete(&self.maps, &self.name(policy, record)).await
    }

    fn name(&self, policy: &str, record: Record) -> String {
        format!("{}-{}-{policy}", self.prefix, record.name())
    }
}

impl Loaded {
    pub fn add(&mut self, map: &ConfigMap) -> Option<()> {
        let kind = map.labels().get(KIND_LABEL)?;
        let record = Record::ALL.into_iter().find(|record| record.name() == kind)?;
        let uid = Uid::from(map.labels().get(UID_LABEL)?.as_str());
        let bytes = record::bytes(map, VERSION);
        self.digests.entry(uid.clone()).or_default().insert(record, bytes.map_or(0, digest));
        let bytes = bytes?;
        let tally = self.tallies.entry(uid.clone()).or_default();
        match record {
            Record::Spec => {
                let mut stored: Value = serde_json::from_slice(bytes).ok()?;
                let kind = match map.annotations().get(POLICY_ANNOTATION)?.contains('/') {
                    true => headgate_crds::Kind::Namespaced,
                    false => headgate_crds::Kind::Cluster,
                };
                let generation = stored.as_object_mut()?.remove("generation")?.as_i64()?;
                let spec = Accepted::parse(kind, generation, &stored);
                self.specs.insert(uid, spec.ok()?);
            }
            Record::Counts => tally.counts = serde_json::from_slice(bytes).ok()?,
            Record::Usage => tally.unmigrated = UsageRecord::decode(bytes).ok()?.checkpoints,
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::ByteString;
    use serde_json::json;

    use super::*;

    fn load(version: &str, kind: &str, record: &[u8]) -> Option<Loaded> {
        let map = json!({
            "metadata": {
                "labels": {KIND_LABEL: kind, UID_LABEL: "p"},
                "annotations": {POLICY_ANNOTATION: "shop/api"},
            },
            "data": {"version": version},
            "binaryData": {"record": ByteString(record.into())},
        });
        let mut loaded = Loaded::default();
        loaded.add(&serde_json::from_value(map).unwrap()).map(|()| loaded)
    }

    #[test]
    fn a_damaged_or_later_record_is_ignored() {
        assert!(load("1", "counts", b"{").is_none());
        assert!(load("2", "usage", b"").is_none());
    }
}
