//! A policy as it is read from the cluster.

use std::sync::Arc;

use headgate_crds::manifest::stray_fields;
use headgate_crds::{
    ClusterRateLimitPolicy, Kind, PolicySpec, PolicyStatus, Problem, Problems, RateLimitPolicy,
    check_stored_size,
};
use jiff::Timestamp;
use kube::api::{ApiResource, DynamicObject};
use kube::{Api, Client};
use serde::Deserialize;
use serde_json::Value;

use super::Key;
use crate::api_time::from_api;

pub struct Policy {
    pub key: Key,
    pub created: Timestamp,
    pub generation: i64,
    /// This generation's spec, or what is wrong with it.
    pub spec: Result<Arc<Accepted>, String>,
    /// The status that the cluster holds.
    pub status: PolicyStatus,
}

/// A valid generation of a policy.
#[derive(Debug)]
pub struct Accepted {
    pub generation: i64,
    /// As the user wrote it, so that it holds no field that they did not ask for.
    pub json: String,
    pub spec: PolicySpec,
    /// Parts of the spec that are valid, but have no effect.
    pub warnings: Vec<Problem>,
}

impl Policy {
    pub fn read(object: DynamicObject) -> Option<Self> {
        let key = Key::of(&object.metadata);
        let generation = object.metadata.generation?;
        Some(Self {
            created: from_api(&object.metadata.creation_timestamp?),
            generation,
            spec: Accepted::parse(key.policy_kind(), generation, &object.data),
            status: PolicyStatus::deserialize(&object.data["status"]).unwrap_or_default(),
            key,
        })
    }

    /// Cluster policies first, then the oldest.
    pub fn precedence(&self) -> impl Ord + '_ {
        (!self.key.namespace.is_empty(), self.created, &self.key.namespace, &self.key.name)
    }
}

impl Key {
    pub fn policy_kind(&self) -> Kind {
        if self.namespace.is_empty() { Kind::Cluster } else { Kind::Namespaced }
    }
}

impl Accepted {
    /// `resource` has the spec under `spec`.
    pub fn parse(kind: Kind, generation: i64, resource: &Value) -> Result<Arc<Self>, String> {
        let strays = stray_fields(resource);
        if !strays.is_empty() {
            return Err(Problems(strays).to_string());
        }
        let spec = &resource["spec"];
        if spec.is_null() {
            return Err("spec: is missing; add one, with a selector and limits".into());
        }
        let mut json = spec.clone();
        headgate_crds::drop_nulls(&mut json);
        let json = json.to_string();
        check_stored_size(json.len()).map_err(|problem| problem.to_string())?;
        let spec = PolicySpec::parse(kind, spec).map_err(|problems| problems.to_string())?;
        let warnings = headgate_rules::ineffective_settings(&spec);
        Ok(Arc::new(Self { generation, json, spec, warnings }))
    }
}

pub fn policy_api(client: &Client, kind: Kind, namespace: Option<&str>) -> Api<DynamicObject> {
    let namespace = namespace.filter(|namespace| !namespace.is_empty());
    match kind {
        Kind::Namespaced => untyped_api::<RateLimitPolicy>(client, namespace),
        Kind::Cluster => untyped_api::<ClusterRateLimitPolicy>(client, namespace),
    }
}

/// Headgate's own kinds are read untyped, so that one bad object cannot fail a list.
pub fn untyped_api<K: kube::Resource<DynamicType = ()>>(
    client: &Client,
    namespace: Option<&str>,
) -> Api<DynamicObject> {
    let resource = ApiResource::erase::<K>(&());
    match namespace {
        Some(namespace) => Api::namespaced_with(client.clone(), namespace, &resource),
        None => Api::all_with(client.clone(), &resource),
    }
}
