//! The mutating webhook: adds the sidecar to pods that opted in.
//!
//! It edits the pod as plain JSON, so fields newer than our Kubernetes types pass through
//! untouched. Running it on its own output changes nothing.

mod containers;
mod mesh;
mod obstacles;
mod options;
mod ports;
mod probes;
mod quantity;
mod resources;
#[cfg(test)]
mod tests;
mod tls;

use std::collections::BTreeMap;

use headgate_crds::mesh::{Mesh, MeshKind};
use headgate_crds::pod::{self, Capture, DECLINED_ANNOTATION, PodPlan};
use headgate_ledger::query::new_token;
use k8s_openapi::api::core::v1::{LimitRangeItem, Pod, ResourceQuotaSpec, ResourceRequirements};
use kube::ResourceExt;
use kube::core::DynamicObject;
use kube::core::admission::{AdmissionRequest, AdmissionResponse};
use serde::Deserialize;
use serde_json::{Value, json};

use options::Options;
pub use options::Settings;

/// What the injector needs to know of the cluster.
pub struct Context<'a> {
    pub namespace: &'a Namespace,
    /// `host:port` of the control stream.
    pub operator: &'a str,
    /// PEM of the authorities that sign the operator's certificate.
    pub roots: &'a str,
}

/// The pod's namespace, and the rules by which it admits pods.
#[derive(Default)]
pub struct Namespace {
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    pub limit_ranges: Vec<LimitRangeItem>,
    pub quotas: Vec<ResourceQuotaSpec>,
    /// Each Service's selector, and the pod ports that its `appProtocol` declares to be TLS.
    pub tls_services: Vec<(BTreeMap<String, String>, Vec<String>)>,
}

impl Namespace {
    /// OpenShift admits only user IDs from a range that it gives each namespace.
    fn is_on_openshift(&self) -> bool {
        self.annotations.contains_key("openshift.io/sa.scc.uid-range")
    }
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
    response.warnings = inject(&mut after, settings, context, &new_token())?.map(|w| vec![w]);
    response.with_patch(json_patch::diff(&before, &after)).map_err(|error| error.to_string())
}

/// Edits `pod`, and returns a warning for whoever created it. An error refuses the pod.
fn inject(
    pod: &mut Value,
    settings: &Settings,
    context: &Context,
    token: &str,
) -> Result<Option<String>, String> {
    let typed = Pod::deserialize(&*pod).map_err(|error| format!("unreadable pod: {error}"))?;
    let namespace = context.namespace;
    let Some(spec) = &typed.spec else { return Ok(None) };
    if !pod::opted_in(typed.labels(), &namespace.labels) {
        return Ok(None);
    }
    let mut options = Options::read(&typed, settings, namespace)?;
    let earlier = PodPlan::of(&typed);

    let mesh = mesh::find(pod, &options.identity_ports);
    if mesh.as_ref().is_some_and(|mesh| mesh.kind == MeshKind::Unsupported) {
        options.capture = Capture::Ports;
    }
    let mut declared = pod.clone();
    tls::leave_uncaptured(&mut options, app_containers(&mut declared), typed.labels(), namespace)?;
    declared = mesh::with_original_probes(pod, &options);
    let newer_probe = probes::newer_field(app_containers(&mut declared), &options.skip_ports);
    let newer_probe = newer_probe.filter(|_| options.capture == Capture::Redirect);
    if newer_probe.is_some() && !options.capture_is_explicit {
        options.capture = Capture::Ports;
    }
    let mut injected = mesh::with_original_probes(pod, &options);
    let plan = plan(&mut injected, &options, mesh, earlier.clone(), token);
    let obstacle = obstacles::find(&typed, &plan, &options, &namespace.labels).or(newer_probe
        .clone()
        .filter(|_| options.capture_is_explicit)
        .map(|problem| format!("{problem}; annotate it headgate.dev/capture: ports")));
    let resources = match obstacle {
        Some(reason) => Err(reason),
        // On a second call, keep the sidecar's resources. Fitting again would count them as the
        // app's.
        None if earlier.is_some() => Ok(sidecar_resources(&typed)),
        None => resources::fit(spec, &settings.sidecar_resources, &options.resources, namespace),
    };
    match resources {
        Ok(resources) => containers::add(&mut injected, &plan, &resources, settings, context),
        // A later webhook may have built on our edits, so they cannot safely be taken back.
        Err(reason) if earlier.is_some() => {
            return Err(format!("this pod cannot keep its Headgate sidecar: {reason}"));
        }
        Err(reason) => {
            pod["metadata"]["annotations"][DECLINED_ANNOTATION] = json!(reason);
            return Ok(Some(format!("Headgate added no sidecar, so no limit applies: {reason}")));
        }
    }
    mesh::accommodate(&mut injected);
    if let Some(Value::Object(annotations)) = injected.pointer_mut("/metadata/annotations") {
        annotations.remove(DECLINED_ANNOTATION);
    }
    *pod = injected;
    Ok(newer_probe.map(|problem| format!("Headgate chose ports capture: {problem}")))
}

fn sidecar_resources(pod: &Pod) -> ResourceRequirements {
    let mut containers = pod.spec.iter().flat_map(|spec| spec.init_containers.iter().flatten());
    let sidecar = containers.find(|container| container.name == pod::SIDECAR_CONTAINER);
    sidecar.and_then(|sidecar| sidecar.resources.clone()).unwrap_or_default()
}

/// Points the app's ports and probes at the sidecar, and notes what they were.
fn plan(
    pod: &mut Value,
    options: &Options,
    mesh: Option<Mesh>,
    earlier: Option<PodPlan>,
    token: &str,
) -> PodPlan {
    let earlier = earlier.unwrap_or_default();
    let mut plan = PodPlan {
        capture: options.capture,
        gossip_version: pod::GOSSIP_VERSION,
        skip_ports: options.skip_ports.clone(),
        tls: options.tls.clone(),
        probe_token: if earlier.probes.is_empty() { token } else { &earlier.probe_token }.into(),
        mesh,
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
    main.retain(|container| {
        container["name"] != pod::SIDECAR_CONTAINER && !mesh::is_proxy(container)
    });
    main
}

/// The items of a list that may be absent.
fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn port_number(value: &Value) -> Option<u16> {
    value.as_u64()?.try_into().ok()
}
