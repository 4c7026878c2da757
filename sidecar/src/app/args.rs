//! The command line.

use std::{
    net::{IpAddr, SocketAddr},
    num::NonZeroUsize,
    path::PathBuf,
};

use clap::Parser;
use headgate_crds::{
    mesh::POD_IPS_ENV,
    pod::{PLAN_ENV, PodPlan},
};
use headgate_proxy::{Destination, Host};
use http::Uri;

use super::pod;
use crate::control::operator;

/// The Headgate proxy. In a pod the operator configures it; anywhere else, give it a policy file.
#[derive(Parser)]
#[command(name = "headgate-sidecar", version, subcommand_negates_reqs = true)]
pub struct Args {
    #[command(subcommand)]
    pub(crate) command: Option<pod::Command>,
    /// Policies as one would `kubectl apply` them. Selectors are ignored. Read again when it changes
    #[arg(
        long,
        value_name = "FILE",
        required_unless_present = "operator",
        conflicts_with = "operator"
    )]
    pub(crate) policy: Option<PathBuf>,
    /// Serves /metrics, /readyz and /livez
    #[arg(long, value_name = "ADDR", value_parser = address, default_value = "[::]:4741")]
    pub(crate) admin: SocketAddr,
    /// Takes the calls to limit
    #[arg(long, value_name = "ADDR", value_parser = address, requires = "upstream")]
    pub(crate) listen: Option<SocketAddr>,
    /// The app, as http://HOST:PORT, or as https://HOST:PORT if it has --tls-certificate too
    #[arg(long, value_name = "URL", value_parser = upstream, requires = "listen")]
    pub(crate) upstream: Option<Upstream>,
    /// A PEM certificate and its chain, for terminating TLS on --listen. Repeat it for several
    #[arg(long = "tls-certificate", value_name = "FILE", requires_all = ["listen", "tls_keys"])]
    pub(crate) tls_certificates: Vec<PathBuf>,
    /// Its PEM private key, once for each certificate. Both are read again when they change
    #[arg(long = "tls-key", value_name = "FILE", requires = "tls_certificates")]
    pub(crate) tls_keys: Vec<PathBuf>,
    /// Takes the app's calls out. Loopback only
    #[arg(long, value_name = "ADDR", value_parser = loopback)]
    pub(crate) egress: Option<SocketAddr>,
    /// Serves Envoy's rate limit API
    #[arg(long, value_name = "ADDR", value_parser = address)]
    pub(crate) envoy: Option<SocketAddr>,
    /// Where peers reach this sidecar. Loopback only, without --gossip-certificate
    #[arg(long, value_name = "ADDR", value_parser = address)]
    pub(crate) gossip: Option<SocketAddr>,
    /// The --gossip address of another sidecar that shares the limits. Repeat it for each
    #[arg(long = "peer", value_name = "ADDR", value_parser = address, requires = "gossip", num_args = 1.., value_delimiter = ',')]
    pub(crate) peers: Vec<SocketAddr>,
    /// A PEM certificate that names the IP of --gossip, for servers and clients
    #[arg(long, value_name = "FILE", requires_all = ["gossip", "gossip_key", "gossip_roots"])]
    pub(crate) gossip_certificate: Option<PathBuf>,
    /// Its PEM private key
    #[arg(long, value_name = "FILE", requires = "gossip_certificate")]
    pub(crate) gossip_key: Option<PathBuf>,
    /// The PEM certificates of the CA that signs the peers' certificates
    #[arg(long, value_name = "FILE", requires = "gossip_certificate")]
    pub(crate) gossip_roots: Option<PathBuf>,
    /// With --policy: the secret from which keys' fingerprints are derived. Peers need the same
    /// one, and must be given it unless they are on loopback. Default: random, or fixed with --gossip
    #[arg(long, value_name = "TEXT", env = "HEADGATE_SECRET", hide_env_values = true)]
    pub(crate) secret: Option<String>,
    /// Request threads. Default: the cores this process may use, up to 16
    #[arg(long, value_name = "COUNT", env = "HEADGATE_THREADS")]
    pub(crate) threads: Option<NonZeroUsize>,
    /// The memory limit, such as 512Mi. Default: the cgroup's limit, or 256Mi if there is none
    #[arg(long, value_name = "SIZE", env = "HEADGATE_MEMORY", value_parser = memory)]
    pub(crate) memory: Option<usize>,
    /// Log up to this many refusals a second for each limit
    #[arg(long, value_name = "COUNT", env = "HEADGATE_LOG_REFUSALS", default_value_t = 1)]
    pub(crate) log_refusals: u32,
    /// error, warn, info or debug
    #[arg(long, value_name = "LEVEL", env = "HEADGATE_LOG_LEVEL", default_value = "info")]
    pub(crate) log_level: tracing::Level,
    #[command(flatten, next_help_heading = "In a pod")]
    pub(crate) link: operator::Settings,
    /// The UID of the pod, by which its peers know it
    #[arg(long, value_name = "UID", env = "HEADGATE_POD_UID", required_unless_present = "policy")]
    pub(crate) pod_uid: Option<String>,
    /// The pod's addresses, from which a service mesh's proxy may call
    #[arg(long, value_name = "IP", env = POD_IPS_ENV, value_delimiter = ',')]
    pub(crate) pod_ips: Vec<IpAddr>,
    /// The injector's plan for this pod
    #[arg(long, value_name = "JSON", env = PLAN_ENV, hide_env_values = true, value_parser = pod::plan, default_value = "{}")]
    pub(crate) plan: PodPlan,
}

#[derive(Clone)]
pub struct Upstream {
    pub destination: Destination,
    pub speaks_tls: bool,
}

fn address(text: &str) -> Result<SocketAddr, String> {
    let text = match text.split_once(':') {
        Some(("localhost", port)) => format!("127.0.0.1:{port}"),
        Some(("", port)) => format!("[::]:{port}"),
        _ => text.into(),
    };
    text.parse().map_err(|_| "write IP:PORT, such as 127.0.0.1:8080".into())
}

fn loopback(text: &str) -> Result<SocketAddr, String> {
    let fix = "egress lends credentials to its callers, so use a loopback address, such as 127.0.0.1:4740";
    Some(address(text)?).filter(|address| address.ip().is_loopback()).ok_or_else(|| fix.into())
}

/// In bytes, from a quantity as Kubernetes writes it.
fn memory(text: &str) -> Result<usize, &'static str> {
    let units = [("Mi", 1 << 20), ("Gi", 1 << 30), ("M", 1_000_000), ("G", 1_000_000_000), ("", 1)];
    let read = |(unit, bytes): (&str, u32)| {
        Some(text.strip_suffix(unit)?.parse::<f64>().ok()? * f64::from(bytes))
    };
    let bytes = units
        .into_iter()
        .find_map(read)
        .filter(|bytes| (16.0 * 1024.0 * 1024.0..1e15).contains(bytes));
    bytes.map(|bytes| bytes as usize).ok_or("write a size of 16Mi or more, such as 512Mi or 2Gi")
}

fn upstream(text: &str) -> Result<Upstream, &'static str> {
    let fix =
        "write http://HOST:PORT or https://HOST:PORT with no path, such as http://127.0.0.1:8080";
    let uri: Uri = text.parse().map_err(|_| fix)?;
    let (speaks_tls, usual_port) = match uri.scheme_str() {
        None | Some("http") => (false, 80),
        Some("https") => (true, 443),
        _ => return Err(fix),
    };
    let host = uri.host().filter(|_| matches!(uri.path(), "" | "/")).ok_or(fix)?;
    let host = host.trim_matches(['[', ']']);
    let host = host.parse().map_or_else(|_| Host::Name(host.into()), Host::Address);
    let port = uri.port_u16().unwrap_or(usual_port);
    Ok(Upstream { destination: Destination { host, port, is_in_pod: false }, speaks_tls })
}
