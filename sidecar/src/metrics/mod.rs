//! Prometheus metrics. Labels come from config and fixed sets, never from requests.

mod snapshot;

use parking_lot::Mutex;
use prometheus_client::{
    metrics::{MetricType, counter::Counter, family::Family, gauge::Gauge},
    registry::Registry,
};

use crate::config::Policy;

pub type Labels = Vec<(&'static str, String)>;

/// Name, help and type, then each series.
pub type Metric = (&'static str, &'static str, MetricType, Vec<(Labels, f64)>);

#[derive(Clone, Copy)]
pub enum Fault {
    AppUnreachable,
    BadConfig,
    Limiter,
    PeerRefused,
    TooManyConnections,
}

const FAULT_KINDS: [&str; 5] =
    ["app_unreachable", "bad_config", "limiter", "peer_refused", "too_many_connections"];

pub struct Metrics {
    /// Other modules register their own metrics here, under the prefix `headgate_`.
    pub registry: Mutex<Registry>,
    pub gossip_bytes: Counter,
    pub gossip_links: Gauge,
    pub gossip_link_failures: Counter,
    pub unknown_domains: Counter,
    faults: [Counter; FAULT_KINDS.len()],
    shed: Family<Labels, Counter>,
}

impl Default for Metrics {
    fn default() -> Self {
        let faults = Family::<[(&str, &str); 1], Counter>::default();
        let metrics = Self {
            registry: Mutex::new(Registry::with_prefix("headgate")),
            gossip_bytes: Counter::default(),
            gossip_links: Gauge::default(),
            gossip_link_failures: Counter::default(),
            unknown_domains: Counter::default(),
            faults: FAULT_KINDS.map(|kind| faults.get_or_create_owned(&[("kind", kind)])),
            shed: Family::default(),
        };
        let mut registry = metrics.registry.lock();
        registry.register("faults", "Things that went wrong, by kind", faults);
        registry.register("shed_requests", "Requests shed, by tier", metrics.shed.clone());
        registry.register(
            "gossip_sent_bytes",
            "Gossip sent, before framing and TLS",
            metrics.gossip_bytes.clone(),
        );
        registry.register("gossip_links", "Open links to peers", metrics.gossip_links.clone());
        registry.register(
            "gossip_link_failures",
            "Links to peers that could not be opened, or broke",
            metrics.gossip_link_failures.clone(),
        );
        registry.register(
            "envoy_unknown_domains",
            "Envoy calls allowed because no policy has their domain",
            metrics.unknown_domains.clone(),
        );
        drop(registry);
        metrics
    }
}

impl Metrics {
    pub fn fault(&self, fault: Fault) {
        self.faults[fault as usize].inc();
    }

    pub fn fault_counter(&self, fault: Fault) -> Counter {
        self.faults[fault as usize].clone()
    }

    pub fn shed(&self, tier: &str, is_dry_run: bool) {
        let outcome = if is_dry_run { "would_refuse" } else { "refused" };
        self.shed.get_or_create(&vec![("tier", tier.into()), ("outcome", outcome.into())]).inc();
    }
}

impl Policy {
    /// Prometheus gives `namespace` to the pod's, which a cluster policy spans.
    pub fn metric_labels(&self) -> Labels {
        vec![("policy_namespace", self.namespace.clone()), ("policy", self.name.clone())]
    }
}
