//! The operator: status, what it stores, whom it trusts, and what happens without it.

mod alone;
mod isolation;
mod quotas;
mod reach;
mod status;
mod synthetic;

use serde_json::{Value, json};

use crate::harness::{
    KILLABLE, Test, ensure, eventually, kill_sidecar, kubectl, load, policy, text, yaml,
};

/// A quota that does not refill during a test.
fn quota(limit: u32) -> String {
    format!("limits: [{{name: quota, limit: {limit}, per: 1y}}]")
}

fn admitted(url: &str, count: u32) -> u64 {
    load(&format!("{url} --count {count}")).admitted
}

fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

/// Returns the status of the policy's first limit once it has these counts.
#[track_caller]
fn wait_for_counts(test: &Test, policy: &str, counts: &str) -> Value {
    let counts = yaml(counts);
    eventually(&format!("the counts {counts}"), || {
        let limit = test.get(&format!("hrlp {policy}"))["status"]["limits"][0].take();
        ensure(limit, |limit| counts.as_object().unwrap().iter().all(|(k, v)| limit[k] == *v))
    })
}

/// Returns the message, once the condition has this reason.
#[track_caller]
fn wait_for_reason(test: &Test, policy: &str, kind: &str, reason: &str) -> String {
    let condition = eventually(&format!("{kind} to give the reason {reason}"), || {
        ensure(test.condition(policy, kind)?, |condition| condition["reason"] == reason)
    });
    text(&condition["message"]).into()
}

/// The name of the operator's pod that holds the Lease.
fn leader() -> Result<String, String> {
    let get = "--namespace headgate get lease headgate --output jsonpath={.spec.holderIdentity}";
    ensure(kubectl(get).result()?, |holder| !holder.is_empty())
}

/// A cluster policy over the test's namespace and its siblings. It goes when this is dropped.
struct ClusterPolicy(String);

impl ClusterPolicy {
    fn apply(test: &Test, others: &[&Test], spec: &str) -> Self {
        let all: Vec<_> = others.iter().chain([&test]).map(|test| &test.namespace).collect();
        let within = json!({"key": "kubernetes.io/metadata.name", "operator": "In", "values": all});
        let mut policy = policy("api", spec);
        policy["kind"] = "ClusterRateLimitPolicy".into();
        policy["metadata"]["name"] = test.namespace.clone().into();
        policy["spec"]["namespaceSelector"] = json!({"matchExpressions": [within]});
        test.apply(policy);
        Self(test.namespace.clone())
    }

    fn wait_for_status(&self, what: &str, test: impl Fn(&Value) -> bool) {
        eventually(what, || {
            let mut policy: Value = kubectl(&format!("get chrlp {} --output json", self.0)).json();
            ensure(policy["status"].take(), &test)
        });
    }
}

impl Drop for ClusterPolicy {
    fn drop(&mut self) {
        kubectl(&format!("delete chrlp {}", self.0));
    }
}
