//! The sidecar without Kubernetes.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::Response;
use http_body_util::Full;
use tokio::sync::Notify;

use crate::support::*;

fn total(limit: u32) -> String {
    policy(&format!("limits: [{{name: total, limit: {limit}, per: 1y}}]"))
}

#[tokio::test]
async fn a_refusal_says_which_limit_and_for_how_long() {
    let sidecar =
        Sidecar::before(echo_app().await, &policy("limits: [{name: total, limit: 2, per: 1h}]"))
            .await;
    let first =
        Call::post("/a?b", "c").header("x-forwarded-for", "192.0.2.1").to(sidecar.inbound()).await;
    assert_eq!(first.header("ratelimit-policy"), r#""test/total";q=2;w=3600"#);
    assert_eq!(first.header("ratelimit"), r#""test/total";r=1;t=1800"#);
    assert_eq!((&first.json()["uri"], &first.json()["body"]), (&"/a?b".into(), &"c".into()));
    assert_eq!(first.json()["headers"]["x-forwarded-for"], "192.0.2.1, 127.0.0.1");
    assert_eq!(admitted(3, sidecar.inbound(), || Call::get("/")).await, 1);

    let refusal = Call::get("/").to(sidecar.inbound()).await;
    assert_eq!((refusal.status, refusal.header("headgate-reason")), (429, "request_limited"));
    assert_eq!(refusal.header("content-type"), "application/problem+json");
    assert_eq!(refusal.json()["violated-policies"][0], "test/total");
    let wait: u64 = refusal.header("retry-after").parse().unwrap();
    assert!((1700..=1800).contains(&wait), "{wait}");
    assert_eq!(refusal.header("ratelimit"), format!(r#""test/total";r=0;t={wait}"#));
    assert_eq!(sidecar.metric("headgate_decisions_total", &[r#"outcome="refused""#]).await, 3.0);
}

#[tokio::test]
async fn an_edit_keeps_usage_and_a_bad_one_changes_nothing() {
    let sidecar = Sidecar::before(echo_app().await, &total(5)).await;
    assert_eq!(admitted(4, sidecar.inbound(), || Call::get("/")).await, 4);
    sidecar.rewrite(&total(7)).await;
    sidecar.rewrite(&total(100).replace("per:", "pre:")).await;
    assert!(
        sidecar.log().contains("policy.yaml:5: policy test: spec.limits[0].pre"),
        "{}",
        sidecar.log()
    );
    assert_eq!(admitted(10, sidecar.inbound(), || Call::get("/")).await, 3);
}

#[tokio::test]
async fn an_edit_of_the_same_length_is_seen_in_a_file_that_had_settled() {
    let sidecar = Sidecar::before(echo_app().await, &total(5)).await;
    tokio::time::sleep(std::time::Duration::from_secs(5)).await;
    sidecar.rewrite(&total(7)).await;
    assert_eq!(admitted(10, sidecar.inbound(), || Call::get("/")).await, 7);
}

#[tokio::test]
async fn a_file_is_refused_whole_for_a_fault_that_validation_lets_by() {
    let sidecar = Sidecar::before(echo_app().await, &total(5)).await;
    let jwt = r#"jwt: {issuer: i, audiences: [a], jwks: '{"keys":[{"kty":"RSA"}]}'}"#;
    let faulty = named_policy("other", &format!("{jwt}, limits: [{{name: a, limit: 9, per: 1s}}]"));
    sidecar.rewrite(&(total(100) + &faulty)).await;
    assert!(sidecar.log().contains("the JWKS has no"), "{}", sidecar.log());
    assert_eq!(admitted(10, sidecar.inbound(), || Call::get("/")).await, 5);
}

#[tokio::test]
async fn a_bad_start_names_its_cause() {
    let limit = total(1);
    for (policies, args, cause) in [
        (limit.replace("1y", "1x"), &[][..], "spec.limits[0].per"),
        (limit.clone(), &["--gossip", "0.0.0.0:4742"], "without certificates is refused"),
        (
            limit.clone(),
            &[
                "--gossip=0.0.0.0:4742",
                "--gossip-certificate=c",
                "--gossip-key=k",
                "--gossip-roots=r",
            ],
            "needs --secret",
        ),
        (limit.clone(), &["--egress", "0.0.0.0:4740"], "use a loopback address"),
        (
            limit.clone(),
            &["--listen", "127.0.0.1:0", "--upstream", "ftp://app"],
            "http://HOST:PORT",
        ),
        (
            limit.clone(),
            &["--listen", "127.0.0.1:0", "--upstream", "https://app"],
            "needs the app's own --tls-certificate",
        ),
    ] {
        let printed = Sidecar::try_start(&policies, args).await.err().unwrap();
        assert!(printed.contains(cause), "{printed}");
    }
}

#[tokio::test]
async fn sigterm_lets_a_request_finish() {
    let (arrived, release) = (Arc::new(Notify::new()), Arc::new(Notify::new()));
    let signals = (arrived.clone(), release.clone());
    let app = serve_app(move |_| {
        let (arrived, release) = signals.clone();
        async move {
            arrived.notify_one();
            release.notified().await;
            Response::new(Full::new(Bytes::from("done")))
        }
    });
    let mut sidecar = Sidecar::before(app.await, &total(5)).await;
    let call = tokio::spawn(Call::get("/").to(sidecar.inbound()));
    arrived.notified().await;
    sidecar.signal("TERM");
    eventually("it is unready", async || {
        Call::get("/readyz").to(sidecar.address("admin")).await.status == 503
    })
    .await;
    tokio::time::sleep(Duration::from_millis(100)).await;
    release.notify_one();
    let reply = call.await.unwrap();
    assert_eq!((reply.text().as_str(), reply.header("connection")), ("done", "close"));
    assert!(sidecar.exited().await.success());
}

fn with_regexes(count: usize, pattern: &str) -> String {
    let limit = |n| {
        format!(
            "{{name: l{n}, limit: 1, per: 1y, match: [{{path: {{regex: '^/{n}/{pattern}$'}}}}]}}"
        )
    };
    policy(&format!("limits: [{}]", (0..count).map(limit).collect::<Vec<_>>().join(",")))
}

#[tokio::test]
async fn config_has_a_share_of_the_memory_and_a_policy_past_it_is_refused() {
    let app = format!("http://{}", echo_app().await);
    let args = ["--listen", "127.0.0.1:0", "--upstream", &app, "--memory", "16Mi"];
    let sidecar = Sidecar::start(&with_regexes(255, r"[\w-]+/\w{32}"), &args).await;
    assert_eq!(sidecar.metric("headgate_memory_limit_bytes", &[]).await, f64::from(16 << 20));
    let config = async || sidecar.metric("headgate_memory_used_bytes", &["config"]).await;
    let large = config().await;
    assert!((0.5e6..4e6).contains(&large), "{large}");
    let order = || Call::get(&format!("/254/a-b/{}", "x".repeat(32)));
    assert_eq!(admitted(2, sidecar.inbound(), order).await, 1);

    sidecar.rewrite(&with_regexes(16, r"\pL{20}")).await;
    let log = sidecar.log();
    assert!(log.contains("left for config") && log.contains("headgate.dev/memory-limit"), "{log}");
    assert_eq!((config().await, admitted(1, sidecar.inbound(), order).await), (large, 0));

    sidecar.rewrite(&total(1)).await;
    assert!(config().await < large / 10.0);
}

#[tokio::test]
async fn a_size_that_cannot_be_meant_is_explained() {
    for size in ["256", "1MB", "lots", "NaN"] {
        let error = Sidecar::try_start(&total(1), &["--memory", size]).await.err().unwrap();
        assert!(error.contains(size) && error.contains("such as 512Mi"), "{error}");
    }
}
