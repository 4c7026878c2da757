//! Keeps the kubelet's probes and hooks clear of the limits.
//!
//! `redirect` captures them like any connection, and they come from the same address as NodePort
//! traffic. So they are sent to the admin port, which makes only the call that the pod declared.

use headgate_crds::pod::{
    ADMIN_PORT, Capture, PROBE_HEADER, PROBE_PREFIX, PodPlan, Probe, ProbeProtocol,
};
use serde_json::{Value, json};

use super::{items, port_number};

const HANDLERS: [(&str, &str); 5] = [
    ("startup", "/startupProbe"),
    ("readiness", "/readinessProbe"),
    ("liveness", "/livenessProbe"),
    ("post-start", "/lifecycle/postStart"),
    ("pre-stop", "/lifecycle/preStop"),
];

pub(super) fn rewrite(container: &mut Value, plan: &mut PodPlan, earlier: &PodPlan) {
    let (name, ports) = (text(&container["name"]), container["ports"].clone());
    for (kind, pointer) in HANDLERS {
        let Some(Value::Object(handler)) = container.pointer_mut(pointer) else { continue };
        let mut actions = ["httpGet", "grpc", "tcpSocket"].into_iter();
        let Some(action) = actions.find(|action| handler.contains_key(*action)) else { continue };
        let Some(probe) = declared(action, &handler[action], &ports) else { continue };
        let key = format!("{name}/{kind}");

        if probe.port == ADMIN_PORT {
            let forwarded = probe.target.strip_prefix(PROBE_PREFIX);
            let known = forwarded.and_then(|key| earlier.probes.get_key_value(key));
            plan.probes.extend(known.map(|(key, probe)| (key.clone(), probe.clone())));
        } else if plan.capture == Capture::Ports {
            // The port's name is about to move to the sidecar.
            handler[action]["port"] = json!(probe.port);
        } else if !plan.skip_ports.contains(&probe.port)
            && text(&handler[action]["host"]).is_empty()
        {
            handler.remove(action);
            let forwarded = json!({
                "port": ADMIN_PORT,
                "path": format!("{PROBE_PREFIX}{key}"),
                "httpHeaders": [{"name": PROBE_HEADER, "value": plan.probe_token}],
            });
            handler.insert("httpGet".into(), forwarded);
            plan.probes.insert(key, probe);
        }
    }
}

/// `None` if the probe names a port that its container lacks, which the kubelet will report.
fn declared(action: &str, call: &Value, ports: &Value) -> Option<Probe> {
    let port = port_number(&call["port"]).or_else(|| {
        port_number(&items(ports).find(|port| port["name"] == call["port"])?["containerPort"])
    })?;
    let (protocol, target) = match action {
        "grpc" => (ProbeProtocol::Grpc, text(&call["service"])),
        "tcpSocket" => (ProbeProtocol::Tcp, String::new()),
        _ if call["scheme"] == "HTTPS" => (ProbeProtocol::Https, text(&call["path"])),
        _ => (ProbeProtocol::Http, text(&call["path"])),
    };
    let headers = items(&call["httpHeaders"]).map(|h| (text(&h["name"]), text(&h["value"])));
    Some(Probe { protocol, port, target, headers: headers.collect() })
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}
