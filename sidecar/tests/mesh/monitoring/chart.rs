//! The chart carries the alerts and the dashboard unchanged, when it is asked to.

use std::process::Command;

use serde_json::Value;

use super::{in_repository, output_of, read};

fn render(values: &str) -> String {
    let chart = in_repository("charts/headgate");
    let mut helm = Command::new("helm");
    helm.args(["template", "headgate", "--values", "-"]).arg(chart).env("KUBECONFIG", "/dev/null");
    output_of(&mut helm, values)
}

fn documents<'a>(rendered: &'a str, kind: &str) -> Vec<&'a str> {
    let kind = format!("\nkind: {kind}\n");
    rendered.split("\n---").filter(|document| document.contains(&kind)).collect()
}

/// A field that the template writes as JSON, on one line.
fn field(document: &str, name: &str) -> Value {
    let value =
        document.lines().find_map(|line| line.trim().strip_prefix(name)?.strip_prefix(": "));
    serde_json::from_str(value.unwrap()).unwrap()
}

#[test]
#[ignore = "needs helm and promtool; run make test-monitoring"]
fn monitoring_is_off_until_it_is_asked_for() {
    let by_default = render("");
    assert!(!by_default.contains("monitoring.coreos.com") && !by_default.contains("headgate.json"));

    let rendered = render(
        "monitoring: {labels: {release: watcher}, podMonitor: {enabled: true, interval: 7s},
            alerts: {enabled: true}, dashboard: {enabled: true}}",
    );
    let monitors = documents(&rendered, "PodMonitor");
    assert_eq!(monitors.len(), 2);
    for monitor in monitors {
        assert_eq!(field(monitor, "labels")["release"], "watcher");
        assert!(monitor.contains("interval: 7s"));
    }

    let rules = documents(&rendered, "PrometheusRule")[0];
    assert_eq!(field(rules, "labels")["release"], "watcher");
    let checked = output_of(
        Command::new("promtool").args(["check", "rules", "/dev/stdin"]),
        &field(rules, "spec").to_string(),
    );
    let count = read("charts/headgate/files/alerts.yaml").matches("- alert:").count();
    assert!(checked.contains(&format!("{count} rules found")), "{checked}");

    let maps = documents(&rendered, "ConfigMap");
    let dashboard = maps.iter().find(|map| map.contains("headgate.json")).unwrap();
    assert_eq!(field(dashboard, "labels")["grafana_dashboard"], "1");
    assert_eq!(field(dashboard, "headgate.json"), read("charts/headgate/files/dashboard.json"));
}
