//! The operator's metrics. Every label comes from a fixed set.

use prometheus_client::metrics::{counter::Counter, family::Family, gauge::Gauge};
use prometheus_client::registry::Registry;

type ByOutcome = Family<[(&'static str, &'static str); 2], Counter>;

#[derive(Default)]
pub struct Metrics {
    pub leader: Gauge,
    pub policies: Gauge,
    pub sidecars: Gauge,
    pub pushes: Counter,
    pub rejected_tokens: Counter,
    writes: ByOutcome,
    admissions: ByOutcome,
}

impl Metrics {
    pub fn registry(&self) -> Registry {
        let mut registry = Registry::with_prefix("headgate_operator");
        for (name, help, gauge) in [
            ("leader", "1 on the replica that leads", &self.leader),
            ("policies", "Policies in the cluster", &self.policies),
            ("sidecars", "Sidecars connected to this replica", &self.sidecars),
        ] {
            registry.register(name, help, gauge.clone());
        }
        for (name, help, counter) in [
            ("pushes", "Configs sent to sidecars", &self.pushes),
            ("rejected_tokens", "Streams refused for their token", &self.rejected_tokens),
        ] {
            registry.register(name, help, counter.clone());
        }
        for (name, help, family) in [
            ("writes", "Writes of status, events and records", &self.writes),
            ("admissions", "Admission reviews answered", &self.admissions),
        ] {
            registry.register(name, help, family.clone());
        }
        registry
    }

    pub fn count_write(&self, kind: &'static str, succeeded: bool) {
        let outcome = if succeeded { "ok" } else { "failed" };
        self.writes.get_or_create(&[("kind", kind), ("outcome", outcome)]).inc();
    }

    pub fn count_admission(&self, webhook: &'static str, allowed: bool) {
        let outcome = if allowed { "allowed" } else { "denied" };
        self.admissions.get_or_create(&[("webhook", webhook), ("outcome", outcome)]).inc();
    }
}
