//! Limits that match a JSON body.

use headgate_crds::manifest::read_documents;
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;

use super::*;

const TOOLS: &str = "limits: [{name: tools, match: [{body: [{name: method, exact: tools/call}]}],
                               key: [{bodyField: params.name}], limit: 3, per: 1y}]";

fn tool(name: &str) -> Value {
    json!({"jsonrpc": "2.0", "method": "tools/call", "params": {"name": name}})
}

fn ping(padding: usize) -> Value {
    json!({"jsonrpc": "2.0", "method": "ping", "params": {"pad": "x".repeat(padding)}})
}

#[tokio::test]
async fn a_batch_pays_for_each_call_or_for_none() {
    let sidecar = sidecar(TOOLS).await;
    for (body, reason) in [
        (json!([tool("a"), ping(0), tool("a"), tool("b")]), ""),
        (json!([tool("b"), tool("a"), tool("a")]), "request_limited"),
        (json!(vec![tool("c"); 4]), "too_large"),
        (json!(vec![ping(0); 10_000]), "too_large"),
        (json!([tool("b"), tool("b"), tool("a")]), ""),
        (tool("a"), "request_limited"),
        (tool("b"), "request_limited"),
        (ping(1_000_000), ""),
    ] {
        let reply = Call::post("/", body.to_string()).to(sidecar.inbound()).await;
        assert_eq!(reply.header("headgate-reason"), reason);
        assert!(!reason.is_empty() || reply.json()["body"] == body.to_string().as_str());
    }
    assert_eq!(admitted(5, sidecar.inbound(), || Call::get("/")).await, 5);
}

#[tokio::test]
async fn a_body_that_is_too_long_meets_the_limit_and_a_dry_run_only_counts_it() {
    let long = ping(1 << 20).to_string();
    let sidecar = sidecar(TOOLS).await;
    assert_eq!(admitted(4, sidecar.inbound(), || Call::post("/", long.clone())).await, 3);
    let trial = super::sidecar(&format!("mode: DryRun, {TOOLS}")).await;
    assert_eq!(admitted(4, trial.inbound(), || Call::post("/", long.clone())).await, 4);
    assert_eq!(trial.metric("headgate_decisions_total", &["would_refuse"]).await, 1.0);
}

#[tokio::test]
async fn a_batch_that_is_too_long_to_count_is_refused_and_one_long_call_arrives_whole() {
    let (call, batch) = (ping(1 << 20).to_string(), json!([ping(1 << 20), tool("a")]).to_string());
    let sidecar = sidecar(TOOLS).await;
    let refusal = Call::post("/", batch.clone()).to(sidecar.inbound()).await;
    assert_eq!((refusal.status, refusal.header("headgate-reason")), (429, "too_large"));
    assert!(refusal.text().contains("cannot count the calls"), "{refusal:?}");
    let seen = Call::post("/", call.clone()).to(sidecar.inbound()).await.json();
    assert!(seen["body"] == call.as_str());
    assert_eq!(seen["headers"]["content-length"], call.len().to_string());

    let trial = super::sidecar(&format!("mode: DryRun, {TOOLS}")).await;
    assert!(
        Call::post("/", batch.clone()).to(trial.inbound()).await.json()["body"] == batch.as_str()
    );
}

#[tokio::test]
async fn a_stream_is_not_held_for_a_body_that_will_not_end() {
    let app = SlowApp::start().await;
    let sidecar = Sidecar::before(app.address, &policy(TOOLS)).await;
    let headers = "content-type: application/connect+json\r\ntransfer-encoding: chunked\r\n";
    let mut stream = send(&sidecar, "POST /a.B/C", headers).await;
    let mut start = [0; 12];
    stream.read_exact(&mut start).await.unwrap();
    assert_eq!(&start, b"HTTP/1.1 200");
    assert_eq!(sidecar.metric("headgate_decisions_total", &["test/tools"]).await, 1.0);
}

#[tokio::test]
async fn the_manuals_limit_refuses_only_what_cannot_be_read() {
    let manual = include_str!("../../../docs/agents.md");
    let limit = manual.split("```").find(|block| block.contains("readable-only")).unwrap();
    let limit =
        read_documents::<Value>(limit.trim_start_matches("yaml").as_bytes()).unwrap().remove(0);
    let sidecar = sidecar(&format!("limits: {limit}")).await;
    for (body, status) in [(json!([ping(9), tool("a")]), 200), (json!([ping(1 << 20)]), 429)] {
        assert_eq!(Call::post("/mcp", body.to_string()).to(sidecar.inbound()).await.status, status);
    }
}
