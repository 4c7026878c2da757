//! The mutating webhook: adds the sidecar to pods that opted in.
//!
//! It edits the pod as plain JSON, so fields newer than our Kubernetes types pass through
//! untouched. Running it on its own output changes nothing.

mod containers;
mod obstacles;
mod options;
mod ports;
mod probes;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use headgate_crds::pod::{self, Capture, DECLINED_ANNOTATION, PodPlan};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::core::DynamicObject;
use kube::core::admission::{AdmissionRequest, AdmissionResponse};
use serde::Deserialize;
use serde_json::{Value, json};

use options::Options;
pub use options::Settings;

/// What the injector needs to know of the cluster.
pub struct Context<'a> {
    pub namespace_labels: &'a BTreeMap<String, String>,
    /// `host:port` of the control stream.
    pub operator: &'a str,
    /// PEM of the authorities that sign the operator's certificate.
    pub roots: &'a str,
}

/// Answers one pod CREATE.
pub fn respond(
    request: &AdmissionRequest<DynamicObject>,
    settings: &Settings,
    context: &Context,
) -> AdmissionResponse {
    let response = AdmissionResponse::from(request);
    let Some(object) = &request.object else { return response };
    patched(response.clone(), object, settings, context).unwrap_or_else(|e| response.deny(e))
}

fn patched(
    mut response: AdmissionResponse,
    object: &DynamicObject,
    settings: &Settings,
    context: &Context,
) -> Result<AdmissionResponse, String> {
    let before = json!(object);
    let mut after = before.clone();
    response.warnings = inject(&mut after, settings, context, &new_token()?)?.map(|w| vec![w]);
    response.with_patch(json_patch::diff(&before, &after)).map_err(|error| error.to_string())
}

fn new_token() -> Result<String, String> {
    let mut bytes = [0; 16];
    aws_lc_rs::rand::fill(&mut bytes).map_err(|_| "the operator has no source of randomness")?;
    Ok(format!("{:032x}", u128::from_le_bytes(bytes)))
}

/// Edits `pod`, and returns a warning for whoever created it. An error refuses the pod.
fn inject(
    pod: &mut Value,
    settings: &Settings,
    context: &Context,
    token: &str,
) -> Result<Option<String>, String> {
    let typed = Pod::deserialize(&*pod).map_err(|error| format!("unreadable pod: {error}"))?;
    if !pod::opted_in(typed.labels(), context.namespace_labels) {
        return Ok(None);
    }
    let options = Options::read(&typed, settings, context.namespace_labels)?;
    let earlier = PodPlan::of(&typed);

    let mut injected = pod.clone();
    let plan = plan(&mut injected, &options, earlier.clone(), token);
    if let Some(reason) = obstacles::find(&typed, &plan, &options, context.namespace_labels) {
        // A later webhook may have built on our edits, so they cannot safely be taken back.
        if earlier.is_some() {
            return Err(format!("this pod cannot keep its Headgate sidecar: {reason}"));
        }
        pod["metadata"]["annotations"][DECLINED_ANNOTATION] = json!(reason);
        return Ok(Some(format!("Headgate added no sidecar, so no limit applies: {reason}")));
    }
    containers::add(&mut injected, &plan, &options, settings, context);
    if let Some(Value::Object(annotations)) = injected.pointer_mut("/metadata/annotations") {
        annotations.remove(DECLINED_ANNOTATION);
    }
    *pod = injected;
    Ok(None)
}

/// Points the app's ports and probes at the sidecar, and notes what they were.
fn plan(pod: &mut Value, options: &Options, earlier: Option<PodPlan>, token: &str) -> PodPlan {
    let earlier = earlier.unwrap_or_default();
    let mut plan = PodPlan {
        capture: options.capture,
        skip_ports: options.skip_ports.clone(),
        probe_token: if earlier.probes.is_empty() { token } else { &earlier.probe_token }.into(),
        ..PodPlan::default()
    };
    for container in app_containers(pod) {
        ports::restore_names(container, &earlier);
        probes::rewrite(container, &mut plan, &earlier);
        ports::record(container, &mut plan);
        if plan.capture == Capture::Ports {
            ports::move_names(container, &mut plan);
        }
    }
    if plan.probes.is_empty() {
        plan.probe_token.clear();
    }
    plan
}

/// The containers that serve traffic, in the order in which Services search them for a port name.
fn app_containers(pod: &mut Value) -> Vec<&mut Value> {
    let (mut main, mut sidecars) = (Vec::new(), Vec::new());
    for (field, list) in pod["spec"].as_object_mut().into_iter().flatten() {
        let list = list.as_array_mut().into_iter().flatten();
        match field.as_str() {
            "containers" => main.extend(list),
            "initContainers" => sidecars.extend(list.filter(|c| c["restartPolicy"] == "Always")),
            _ => {}
        }
    }
    main.append(&mut sidecars);
    main.retain(|container| container["name"] != pod::SIDECAR_CONTAINER);
    main
}

/// The items of a list that may be absent.
fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn port_number(value: &Value) -> Option<u16> {
    value.as_u64()?.try_into().ok()
}
