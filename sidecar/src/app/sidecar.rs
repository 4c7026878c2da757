//! The sidecar's parts, put together.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use headgate_base::{Process, memory::Budget};
use headgate_proxy::Proxy;

use crate::{
    admission::Gate,
    control::Control,
    engine::Engine,
    fronts::{egress::Egress, envoy, inbound::Inbound},
    peers::{self, Peers},
    policy::{InForce, PortLookup, callers::Callers},
};

/// The hook that holds the app back fails after a minute. Shards go on arriving afterwards.
const LONGEST_WAIT_FOR_SHARDS: Duration = Duration::from_secs(45);

pub struct Settings {
    /// What peers know this sidecar as: its pod's UID, or its gossip address.
    pub name: String,
    /// Log lines a second for each limit.
    pub log_refusals: u32,
    pub app_port: Box<PortLookup>,
    /// In bytes.
    pub memory_limit: usize,
}

pub struct Sidecar {
    pub process: &'static Process,
    pub proxy: &'static Proxy,
    pub engine: &'static Engine,
    pub config: &'static InForce,
    pub callers: &'static Callers,
    pub gate: &'static Gate,
    pub inbound: Inbound,
    pub egress: &'static Egress,
    pub envoy: envoy::Service,
    pub peers: &'static Peers,
    pub control: &'static Control,
    /// Whether config has been awaited and all listeners are bound.
    pub has_started: AtomicBool,
    has_been_ready: AtomicBool,
}

impl Sidecar {
    pub fn new(settings: Settings) -> &'static Self {
        let Settings { name, log_refusals, app_port, memory_limit } = settings;
        let process = for_ever(Process { memory: Budget::new(memory_limit), ..Process::default() });
        let proxy = for_ever(Proxy::new(process));
        let engine = for_ever(Engine::new(peers::pod_id(&name), process));
        let config = for_ever(InForce::default());
        let callers = for_ever(Callers::new(&process.memory));
        let gate = for_ever(Gate::new(process, engine, config, callers, log_refusals));
        let egress = for_ever(Egress::new(gate));
        let peers = for_ever(Peers::new(name, process, engine));
        let shortages = Default::default();
        let consumer_memory = process.memory.empty(headgate_base::memory::Share::Config).into();
        let control = Control {
            process,
            proxy,
            engine,
            journal: &gate.journal,
            config,
            egress,
            peers,
            app_port,
            shortages,
            consumer_memory,
        };
        for_ever(Self {
            process,
            proxy,
            engine,
            config,
            callers,
            gate,
            inbound: Inbound(gate),
            egress,
            envoy: envoy::Service::new(gate),
            peers,
            control: for_ever(control),
            has_started: AtomicBool::new(false),
            has_been_ready: AtomicBool::new(false),
        })
    }

    /// Ready means that this pod has been sent its shards. Once true, only draining makes it false.
    pub fn is_ready(&self) -> bool {
        let is_ready = self.has_started.load(Ordering::Relaxed)
            && (self.engine.uptime() > LONGEST_WAIT_FOR_SHARDS
                || self.engine.read(|limiter, _| limiter.is_ready()));
        let was_ready = self.has_been_ready.fetch_or(is_ready, Ordering::Relaxed);
        (is_ready || was_ready) && !self.process.drain.has_begun()
    }
}

/// Each part lives as long as the process, so requests share it without counting references.
fn for_ever<T>(part: T) -> &'static T {
    Box::leak(Box::new(part))
}

#[cfg(test)]
mod tests {
    use headgate_proto::control::{Config, LimitLevels, Policy, PolicyReport};

    use super::*;
    use crate::control::operator::Host;

    fn control() -> &'static Control {
        let app_port = Box::new(|_: &_| None);
        Sidecar::new(Settings {
            name: "a".into(),
            log_refusals: 0,
            app_port,
            memory_limit: 1 << 30,
        })
        .control
    }

    /// `extra` goes at the end of the spec.
    fn policy(generation: i64, extra: &str) -> Policy {
        let limits = r#"[{"name":"total","limit":5,"per":"1s"}]"#;
        Policy {
            namespace: "shop".into(),
            spec: format!(r#"{{"selector":{{}},"limits":{limits}{extra}}}"#),
            fingerprint_key: vec![0; 16],
            uid: "p".into(),
            generation,
            ..Policy::default()
        }
    }

    fn apply(control: &'static Control, policy: Policy) -> PolicyReport {
        let config = Config { policies: vec![policy], ..Config::default() };
        Host::apply(&control, config, Default::default());
        Host::report(&control).policies.remove(0)
    }

    #[tokio::test]
    async fn a_sidecar_names_a_field_it_does_not_know_and_keeps_the_last_generation() {
        let control = control();
        apply(control, policy(1, ""));
        let report = apply(control, policy(2, r#","fromNextRelease":1"#));
        assert_eq!((report.generation, report.limits.len()), (1, 1));
        assert!(report.error.contains("fromNextRelease"), "{}", report.error);
    }

    #[tokio::test]
    async fn a_relay_stays_confirmed_through_an_edit_and_through_stored_levels() {
        let control = control();
        for (generation, relay) in [(1, 7), (2, 0)] {
            let levels = vec![LimitLevels { relay, ..LimitLevels::default() }];
            assert_eq!(apply(control, Policy { levels, ..policy(generation, "") }).last_relay, 7);
        }
    }
}
