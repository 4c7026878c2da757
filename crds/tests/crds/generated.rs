//! The CRDs and the field reference come from the types. This test fails when a committed file
//! has drifted; `make generate` runs it with `UPDATE_GENERATED` set, which rewrites the files.

use std::{env, fs, path::Path};

use headgate_crds::{
    ClusterRateLimitPolicy, RateLimitAdjustment, RateLimitConsumer, RateLimitPolicy,
};
use kube::CustomResourceExt;
use serde_json::{Value, json};

use crate::reference;

const BANNER: &str = "Generated from the types in crds/src by `make generate`. Do not edit.";
const SCHEMA: &str = "/spec/versions/0/schema/openAPIV3Schema";

#[test]
fn committed_files_follow_the_types() {
    let namespaced = definition(json!(RateLimitPolicy::crd()), POLICY_COLUMNS);
    let cluster = definition(json!(ClusterRateLimitPolicy::crd()), POLICY_COLUMNS);
    let consumer = definition(json!(RateLimitConsumer::crd()), CONSUMER_COLUMNS);
    let adjustment = definition(json!(RateLimitAdjustment::crd()), ADJUSTMENT_COLUMNS);
    let schemas = [&cluster, &consumer, &adjustment].map(|crd| crd.pointer(SCHEMA).unwrap());
    let kept = |crd: &Value| {
        let mut crd = crd.clone();
        crd["metadata"]["annotations"] = json!({"helm.sh/resource-policy": "keep"});
        yaml(&crd)
    };
    let files = [
        ("crds/ratelimitpolicies.yaml", yaml(&namespaced)),
        ("crds/clusterratelimitpolicies.yaml", yaml(&cluster)),
        ("crds/ratelimitconsumers.yaml", yaml(&consumer)),
        ("crds/ratelimitadjustments.yaml", yaml(&adjustment)),
        (
            "charts/headgate/templates/crds.yaml",
            [&namespaced, &cluster, &consumer, &adjustment].map(kept).join("---\n"),
        ),
        ("docs/reference.md", format!("<!-- {BANNER} -->\n{}", reference::page(schemas))),
    ];
    for (name, expected) in files {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(name);
        if env::var_os("UPDATE_GENERATED").is_some() {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(&path, &expected).unwrap();
        }
        assert!(
            fs::read_to_string(&path).is_ok_and(|found| found == expected),
            "{name} is stale; run `make generate`"
        );
    }
}

fn yaml(crd: &Value) -> String {
    format!("# {BANNER}\n{}", serde_saphyr::to_string(crd).unwrap())
}

/// The columns of `kubectl get`, as name, type and JSONPath.
type Columns = &'static [(&'static str, &'static str, &'static str)];

const POLICY_COLUMNS: Columns = &[
    ("Mode", "string", ".status.mode"),
    ("Accepted", "string", ".status.conditions[?(@.type==\"Accepted\")].status"),
    ("Programmed", "string", ".status.conditions[?(@.type==\"Programmed\")].status"),
    ("Sidecars", "string", ".status.sidecars"),
    ("Refused", "integer", ".status.refused"),
    ("Would-Refuse", "integer", ".status.wouldRefuse"),
    ("Warning", "string", ".status.conditions[?(@.type==\"Warning\")].reason"),
    ("Age", "date", ".metadata.creationTimestamp"),
];

const CONSUMER_COLUMNS: Columns = &[
    ("Labels", "string", ".spec.labels"),
    ("Limits", "string", ".spec.limits"),
    ("Problem", "string", ".status.conditions[0].reason"),
    ("Age", "date", ".metadata.creationTimestamp"),
];

const ADJUSTMENT_COLUMNS: Columns = &[
    ("Action", "string", ".spec.action"),
    ("Policy", "string", ".spec['policy','clusterPolicy']"),
    ("Limit", "string", ".spec.limit"),
    ("Key", "string", ".spec.key[0]"),
    ("Fingerprint", "string", ".status.fingerprint"),
    ("Phase", "string", ".status.phase"),
    ("Age", "date", ".metadata.creationTimestamp"),
];

fn definition(mut crd: Value, columns: Columns) -> Value {
    let is_namespaced = crd["spec"]["scope"] == "Namespaced";
    crd["spec"]["versions"][0]["additionalPrinterColumns"] = columns
        .iter()
        .map(|(name, kind, path)| json!({"name": name, "type": kind, "jsonPath": path}))
        .collect();
    let root = crd.pointer_mut(SCHEMA).unwrap();
    root["x-kubernetes-preserve-unknown-fields"] = json!(true);
    let spec = &mut root["properties"]["spec"];
    keep_unknown_fields(spec);
    if is_namespaced {
        spec["properties"].as_object_mut().unwrap().remove("namespaceSelector");
    }
    crd
}

/// Helm lets the API server drop an unknown field with only a warning, so `mdoe: DryRun` would
/// enforce. Kept, the field reaches the validator, which refuses it.
fn keep_unknown_fields(schema: &mut Value) {
    let Some(node) = schema.as_object_mut() else { return };
    if let Some(properties) = node.get_mut("properties").and_then(Value::as_object_mut) {
        properties.values_mut().for_each(keep_unknown_fields);
        node.remove("additionalProperties");
        node.insert("x-kubernetes-preserve-unknown-fields".into(), json!(true));
    }
    if let Some(items) = node.get_mut("items") {
        keep_unknown_fields(items);
    }
    if let Some(values) = node.get_mut("enum").and_then(Value::as_array_mut) {
        values.retain(|value| !value.is_null());
    }
    // Without it, the API server drops a null, as `PolicySpec::parse` does.
    node.remove("nullable");
}
