//! Real sidecars between clients and scripted LLM providers, all on loopback.

mod bodies;
mod connections;
mod early_replies;
mod egress;
mod examples;
mod failover;
mod metering;
mod provider;
mod refusals;
mod room;
mod shapes;
mod tls;

use std::net::{SocketAddr, TcpListener};

use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::support::{Call, Sidecar, eventually};

const CHAT: &str = "/v1/chat/completions";

/// A limit that does not refill while a test runs.
const TOKENS: &str = "{name: tokens, unit: Tokens, limit: 100000, per: 1y}";

/// A chat whose input is estimated at 8 tokens.
fn chat(more: Value) -> Value {
    let mut body = json!({"model": "gpt-4o", "messages": [{"role": "user", "content": "hi"}]});
    body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    body
}

fn post(path: &str, body: &Value) -> Call {
    Call::post(path, body.to_string()).header("content-type", "application/json")
}

/// What the limit on tokens has been charged, as shown to a call that can never fit it.
async fn charged(address: SocketAddr, path: &str) -> u64 {
    let reply = post(path, &chat(json!({"max_tokens": 1_000_000}))).to(address).await;
    let number = |name| reply.header(name).parse::<u64>().unwrap_or_else(|_| panic!("{reply:?}"));
    number("x-ratelimit-limit-tokens") - number("x-ratelimit-remaining-tokens")
}

async fn egress_sidecar(policies: &str) -> Sidecar {
    Sidecar::start(policies, &["--egress", "127.0.0.1:0"]).await
}

/// Sidecars that share their limits, once all hear each other.
async fn egress_fleet(size: usize, policies: &str) -> Vec<Sidecar> {
    // Peers must know each other's ports in advance. An address of the fleet's own keeps other
    // tests from taking them.
    let host = format!("127.{}.{}.1:0", fastrand::u8(1..), fastrand::u8(..));
    let ports: Vec<_> = (0..size).map(|_| TcpListener::bind(&host).unwrap()).collect();
    let peers: Vec<_> =
        ports.into_iter().map(|port| port.local_addr().unwrap().to_string()).collect();
    let fleet = join_all(peers.iter().map(async |own| {
        let mut args = vec!["--egress", "127.0.0.1:0", "--gossip", own];
        args.extend(peers.iter().filter(|peer| *peer != own).flat_map(|peer| ["--peer", peer]));
        Sidecar::start(policies, &args).await
    }))
    .await;
    for sidecar in &fleet {
        let hears_all = async || sidecar.metric("headgate_gossip_links", &[]).await >= 1.0;
        eventually("the sidecars have met", hears_all).await;
    }
    fleet
}
