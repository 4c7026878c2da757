//! The state that every thread shares.

use std::sync::atomic::{AtomicBool, Ordering};

use arc_swap::ArcSwap;
use headgate_crds::Port;

use crate::{
    config::Config,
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
}
