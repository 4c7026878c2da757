//! What is charged, and what is given back.

use std::convert::Infallible;

use http::HeaderMap;
use http_body_util::BodyExt;
use hyper_util::rt::{TokioExecutor, TokioIo};

use super::*;

#[tokio::test]
async fn a_refused_request_is_charged_nowhere() {
    let (user, shared) = (
        "{name: user, limit: 2, per: 1h, key: [{header: user}]}",
        "{name: shared, limit: 5, per: 1h}",
    );
    for policies in [
        policy(&format!("limits: [{user}, {shared}]")),
        named_policy("a", &format!("limits: [{shared}]"))
            + &named_policy("b", &format!("limits: [{user}]")),
    ] {
        let sidecar = Sidecar::before(echo_app().await, &policies).await;
        for (name, expected) in [("a", 2), ("b", 2), ("c", 1)] {
            assert_eq!(
                admitted(10, sidecar.inbound(), || Call::get("/").header("user", name)).await,
                expected
            );
        }
        let refusal = Call::get("/").header("user", "c").to(sidecar.inbound()).await;
        assert!(refusal.json()["violated-policies"][0].as_str().unwrap().ends_with("/shared"));
    }
}

#[tokio::test]
async fn a_dry_run_limit_counts_beside_a_live_one_and_shows_nowhere() {
    let sidecar = sidecar("limits: [{name: live, limit: 100, per: 1y}, {name: trial, limit: 50, per: 1y, mode: DryRun}]").await;
    assert!(!format!("{:?}", Call::get("/").to(sidecar.inbound()).await).contains("trial"));
    assert_eq!(admitted(119, sidecar.inbound(), || Call::get("/")).await, 99);
    assert_eq!(
        sidecar.metric("headgate_decisions_total", &["test/trial", "would_refuse"]).await,
        50.0
    );
}

#[tokio::test]
async fn cost_overrides_and_ports_choose_the_amount() {
    let elsewhere =
        named_policy("other-port", "ports: [1], limits: [{name: off, limit: 0, per: 1s}]");
    let limit = "{name: a, limit: 6, cost: 3, per: 1h, key: [{query: k}], overrides: [{key: [big], limit: 90, burst: 15}, {key: [banned], limit: 0}]}";
    let sidecar = Sidecar::before(
        echo_app().await,
        &(policy(&format!("ports: [http], limits: [{limit}]")) + &elsewhere),
    )
    .await;
    for (path, expected) in
        [("/?k=a", 2), ("/?k=big", 5), ("/?k=banned", 0), ("/", 2), ("/?k=", 0), ("/?k=new&k=a", 0)]
    {
        assert_eq!(admitted(7, sidecar.inbound(), || Call::get(path)).await, expected, "{path}");
    }
}

#[tokio::test]
async fn a_ramp_starts_at_its_floor() {
    let sidecar = sidecar(
        "limits: [{name: a, limit: 1000, per: 1h, ramp: {percent: 50, per: 1d, above: 4}}]",
    )
    .await;
    assert_eq!(admitted(10, sidecar.inbound(), || Call::get("/")).await, 4);
}

#[tokio::test]
async fn a_block_outlasts_the_refill() {
    let sidecar = sidecar("limits: [{name: a, limit: 1, per: 200ms, blockFor: 1h}]").await;
    while Call::get("/").to(sidecar.inbound()).await.status == 200 {}
    tokio::time::sleep(Duration::from_millis(1200)).await;
    let refusal = Call::get("/").to(sidecar.inbound()).await;
    assert!((3500..3600).contains(&retry_after(&refusal).as_secs()), "{refusal:?}");
}

#[tokio::test]
async fn charge_on_keeps_only_the_listed_replies() {
    let sidecar =
        sidecar("limits: [{name: a, limit: 2, per: 1h, chargeOn: {statuses: [401]}}]").await;
    assert_eq!(admitted(5, sidecar.inbound(), || Call::get("/")).await, 5);
    for expected in [401, 401, 429] {
        assert_eq!(
            Call::get("/").header("x-status", "401").to(sidecar.inbound()).await.status,
            expected
        );
    }
}

#[tokio::test]
async fn charge_on_reads_a_grpc_status_from_the_trailers() {
    let app = serve_app(|request: Request<Incoming>| async move {
        let trailers = HeaderMap::from_iter([(
            "grpc-status".parse().unwrap(),
            request.headers()["x-code"].clone(),
        )]);
        let body = Full::new(Bytes::from("message"))
            .with_trailers(async { Some(Ok::<_, Infallible>(trailers)) });
        Response::builder().header("content-type", "application/grpc").body(body).unwrap()
    });
    let sidecar = Sidecar::before(
        app.await,
        &policy("limits: [{name: a, limit: 2, per: 1h, chargeOn: {grpcCodes: [16]}}]"),
    )
    .await;
    let stream = TokioIo::new(TcpStream::connect(sidecar.inbound()).await.unwrap());
    let (mut sender, connection) =
        hyper::client::conn::http2::handshake(TokioExecutor::new(), stream).await.unwrap();
    tokio::spawn(connection);
    for (code, expected) in
        [("0", "0"), ("0", "0"), ("0", "0"), ("16", "16"), ("16", "16"), ("0", "8")]
    {
        let request = Request::post("http://app/a.B/C")
            .header("content-type", "application/grpc")
            .header("x-code", code);
        let (head, body) = sender
            .send_request(request.body(Full::<Bytes>::default()).unwrap())
            .await
            .unwrap()
            .into_parts();
        assert_eq!(
            body.collect().await.unwrap().trailers().unwrap_or(&head.headers)["grpc-status"],
            expected
        );
    }
}

#[tokio::test]
async fn a_body_is_forwarded_whole_whether_or_not_its_key_is_read() {
    let sidecar = sidecar("limits: [{name: a, limit: 1, per: 1h, key: [{bodyField: user}]}]").await;
    let body = |user: &str, padding: usize| {
        format!(r#"{{"user": "{user}", "pad": "{}"}}"#, "x".repeat(padding))
    };
    for (user, padding, status) in [
        ("a", 100_000, 200),
        ("A", 0, 429),
        ("b", 2 << 20, 200),
        ("c", 2 << 20, 429),
        ("b", 0, 200),
    ] {
        let reply = Call::post("/", body(user, padding))
            .header("transfer-encoding", "chunked")
            .to(sidecar.inbound())
            .await;
        assert_eq!(reply.status, status, "{user} {padding}");
        assert!(status != 200 || reply.json()["body"] == body(user, padding));
    }
}
