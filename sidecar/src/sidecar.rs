//! The state that every thread shares, and how config gets into it.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use arc_swap::ArcSwap;
use headgate_crds::Port;
use headgate_proto::control;
use headgate_rules::Pod;

use crate::{
    config::{Config, Policy},
    drain::Drain,
    egress::Egress,
    metrics::{Fault, Metrics},
    proxy::Protocols,
    sync::{self, Engine, Peers},
};

pub struct Settings {
    /// What peers know this sidecar as: its pod's UID, or its gossip address.
    pub name: String,
    /// Log lines a second for each limit.
    pub log_refusals: u32,
    /// The app's port that an entry of a policy's `ports` means.
    pub app_port: Box<PortLookup>,
}

pub type PortLookup = dyn Fn(&Port) -> Option<u16> + Send + Sync;

/// There is one in a process, and it lives as long.
pub struct Sidecar {
    pub settings: Settings,
    pub boot_id: u64,
    pub config: ArcSwap<Config>,
    pub engine: Engine,
    pub peers: Peers,
    pub egress: Egress,
    pub protocols: Protocols,
    pub metrics: Metrics,
    pub drain: Drain,
    /// Whether config has been awaited and all listeners are bound.
    pub has_started: AtomicBool,
    has_been_ready: AtomicBool,
}

impl Sidecar {
    pub fn start(settings: Settings) -> &'static Self {
        let boot_id = fastrand::u64(1..);
        let metrics = Metrics::default();
        Box::leak(Box::new(Self {
            engine: Engine::new(
                sync::pod_id(&settings.name),
                boot_id,
                metrics.fault_counter(Fault::Limiter),
            ),
            settings,
            boot_id,
            config: ArcSwap::default(),
            peers: Peers::default(),
            egress: Egress::default(),
            protocols: Protocols::default(),
            metrics,
            drain: Drain::default(),
            has_started: AtomicBool::new(false),
            has_been_ready: AtomicBool::new(false),
        }))
    }

    /// Once true, only draining makes it false: the limiter is briefly unready in any hand-over.
    pub fn is_ready(&self) -> bool {
        let is_ready = self.has_started.load(Ordering::Relaxed)
            && self.engine.read(|limiter, _| limiter.is_ready());
        let was_ready = self.has_been_ready.fetch_or(is_ready, Ordering::Relaxed);
        (is_ready || was_ready) && !self.drain.has_begun()
    }

    /// Puts a config in force, and returns what is wrong with it. A policy that cannot be used
    /// keeps its last good generation and disturbs no other. Only the control thread calls this.
    pub fn apply(&self, wanted: control::Config) -> Vec<String> {
        let old = self.config.load_full();
        let pod = wanted.pod.unwrap_or_default();
        let pod = Arc::new(Pod {
            namespace: pod.namespace,
            service_account: pod.service_account,
            labels: pod.labels,
        });
        let (mut policies, mut groups, mut refused) = (Vec::new(), Vec::new(), BTreeMap::new());
        let mut errors = Vec::new();
        for source in &wanted.policies {
            let previous = old.policies.iter().find(|policy| policy.uid == source.uid);
            let policy = match previous
                .filter(|policy| old.pod == pod && policy.is_made_from(source))
            {
                Some(unchanged) => Ok(unchanged.clone()),
                None => Policy::new(source, pod.clone(), previous.map(Arc::as_ref), &self.settings)
                    .map(Arc::new)
                    .inspect(|_| {
                        tracing::info!(
                            policy = source.name,
                            generation = source.generation,
                            "a policy is in force"
                        );
                    }),
            };
            let policy = policy.map(Some).unwrap_or_else(|error| {
                errors.push(format!("policy {}: {error:#}", source.name));
                refused.insert(source.uid.clone(), format!("{error:#}"));
                previous.cloned()
            });
            if let Some(policy) = policy {
                groups.push(
                    policy.group_spec(
                        source.peers.iter().map(|peer| sync::pod_id(&peer.uid)).collect(),
                    ),
                );
                policies.push(policy);
            }
        }
        let peers = wanted.policies.iter().flat_map(|policy| &policy.peers);
        if let Err(error) = self.peers.configure(peers, wanted.identity) {
            errors.push(format!("the gossip certificate cannot be used: {error:#}"));
        }
        self.engine.change(|limiter, now| limiter.configure(&groups, now));
        for source in wanted.policies.iter().filter(|source| !source.checkpoints.is_empty()) {
            let in_force = policies.iter().filter(|policy| policy.uid == source.uid);
            in_force.for_each(|policy| self.restore(policy, source));
        }
        self.egress.configure(&policies);
        self.config.store(Arc::new(Config { policies, refused, pod }));
        errors
    }
}
