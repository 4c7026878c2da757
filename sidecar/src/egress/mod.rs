//! Calls out of the pod.

use std::{net::SocketAddr, sync::Arc};

use headgate_crds::{Limit, PolicySpec};
use tokio::net::TcpStream;

use crate::{Sidecar, config::Policy};

/// The egress routes in force.
#[derive(Default)]
pub struct Egress {}

impl Egress {
    /// Gets all of the pod's policies, in order of precedence, whenever any changes.
    pub fn configure(&self, _policies: &[Arc<Policy>]) {}
}

/// Limits that egress adds to a policy for its own ends.
pub fn internal_limits(_spec: &PolicySpec) -> Vec<Limit> {
    Vec::new()
}

/// Serves one connection from the app.
pub async fn serve(_sidecar: &'static Sidecar, _app: TcpStream, _peer: SocketAddr) {}

/// Without an operator, the Secrets that a policy's targets name stand in the same file.
pub fn credentials_in_file(
    _policy: &headgate_crds::manifest::Manifest,
    _file: &[u8],
) -> anyhow::Result<std::collections::BTreeMap<String, String>> {
    Ok(Default::default())
}
