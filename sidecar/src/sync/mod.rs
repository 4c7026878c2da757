//! The async shell around the limiter: its clock, its waiting requests and its links to peers.

mod callers;
mod codec;
mod engine;
mod links;
mod peers;
mod server;

use std::{net::SocketAddr, time::Duration};

use anyhow::Context;
use headgate_limiter::PodId;

pub use self::{
    engine::Engine,
    peers::{Peers, Tls},
};
use crate::{Sidecar, workers};

mod proto {
    tonic::include_proto!("headgate.gossip.v1");
}

/// The metadata in which a peer says who it is. Under TLS, its certificate must agree.
const PEER_HEADER: &str = "headgate-peer";

/// From a new connection until each side knows who the other is.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);

pub fn pod_id(name: &str) -> PodId {
    PodId(headgate_crds::stable_hash(&name))
}

/// Starts the gossip thread. With `needs_tls`, no link is made until there is a certificate.
pub fn start(
    sidecar: &'static Sidecar,
    address: Option<SocketAddr>,
    needs_tls: bool,
) -> anyhow::Result<()> {
    sidecar.metrics.registry.lock().register(
        "wait_seconds",
        "How long requests waited for an arbiter or their turn, if they did",
        sidecar.engine.waits.clone(),
    );
    let runtime = workers::start_thread("gossip")?;
    if let Some(address) = address {
        let _entered = runtime.enter();
        let listener = workers::listen_here(address)
            .with_context(|| format!("cannot listen on {address} for gossip"))?;
        runtime.spawn(server::serve(sidecar, listener, needs_tls));
    }
    let source = address.map(|address| address.ip()).filter(|ip| !ip.is_unspecified());
    let mut links = links::Links::new(sidecar, source, needs_tls);
    runtime.spawn(sidecar.engine.run(move |peer, message| links.send(peer, message)));
    Ok(())
}
