//! What refusals and quota headers say.

use serde_json::json;

use super::*;

#[tokio::test]
async fn a_call_made_when_retry_after_says_passes() {
    let retry = async |algorithm| {
        let limits = format!(
            "{{name: short, limit: 2, per: 2s, algorithm: {algorithm}}}, {{name: year, limit: 100000, per: 1y}}"
        );
        let sidecar = sidecar(&format!("limits: [{limits}]")).await;
        let refusal = loop {
            let reply = Call::get("/").to(sidecar.inbound()).await;
            if reply.status == 429 {
                break reply;
            }
        };
        assert!((1..=4).contains(&retry_after(&refusal).as_secs()), "{algorithm}: {refusal:?}");
        tokio::time::sleep(retry_after(&refusal)).await;
        assert_eq!(Call::get("/").to(sidecar.inbound()).await.status, 200, "{algorithm}");
    };
    futures_util::future::join_all(
        ["TokenBucket", "SlidingWindow", "SlidingLog", "FixedWindow"].map(retry),
    )
    .await;
}

#[tokio::test]
async fn the_wait_is_the_longest_among_broken_limits() {
    let sidecar =
        sidecar("limits: [{name: minute, limit: 1, per: 1m}, {name: hour, limit: 1, per: 1h}]")
            .await;
    Call::get("/").to(sidecar.inbound()).await;
    let refusal = Call::get("/").to(sidecar.inbound()).await;
    assert_eq!(refusal.json()["violated-policies"], json!(["test/minute", "test/hour"]));
    assert!(retry_after(&refusal).as_secs() > 3500);
    assert_eq!(refusal.header("x-should-retry"), "false");
}

#[tokio::test]
async fn refusals_in_a_row_each_give_their_own_keys_limit() {
    let limit =
        "{name: plan, limit: 1, per: 1h, key: [{header: k}], overrides: [{key: [paid], limit: 2}]}";
    let sidecar = sidecar(&format!("limits: [{limit}]")).await;
    let call = |key| Call::get("/").header("k", key).to(sidecar.inbound());
    for key in ["free", "paid", "paid"] {
        assert_eq!(call(key).await.status, 200);
    }
    for (key, limit) in [("free", 1), ("paid", 2)].repeat(8) {
        let detail = format!("test/plan allows {limit} requests per 1h");
        assert_eq!(call(key).await.json()["detail"], detail);
    }
}

#[tokio::test]
async fn reply_log_and_metric_name_the_limit_but_not_the_key() {
    let limit =
        |name, limit| format!("{{name: {name}, limit: {limit}, per: 1h, key: [{{header: k}}]}}");
    let sidecar = sidecar(&format!(
        "limits: [{}, {}, {}]",
        limit("first", 9),
        limit("middle", 1),
        limit("last", 9)
    ))
    .await;
    let call = || Call::get("/").header("k", "sk-secret");
    call().to(sidecar.inbound()).await;
    let refusal = call().to(sidecar.inbound()).await;
    assert_eq!(refusal.json()["violated-policies"], json!(["test/middle"]));
    assert_eq!(
        sidecar.metric("headgate_decisions_total", &["test/middle", "\"refused"]).await,
        1.0
    );
    assert_eq!(sidecar.metric("headgate_decisions_total", &["\"refused"]).await, 1.0);
    eventually("it is logged", async || sidecar.log().contains(r#""limit":"test/middle""#)).await;
    let inspected = Call::get("/inspect").to(sidecar.address("admin")).await.text();
    for text in [format!("{refusal:?}"), sidecar.log(), sidecar.metrics().await, inspected] {
        assert!(text.contains("middle") && !text.contains("sk-secret"), "{text}");
    }
}

#[tokio::test]
async fn what_can_never_fit_is_told_not_to_retry() {
    let sidecar = sidecar(
        "limits: [{name: big, limit: 5, per: 1s, cost: 6, match: [{path: {exact: /big}}]},
                  {name: off, limit: 0, per: 1s, match: [{path: {exact: /off}}]}]",
    )
    .await;
    for path in ["/big", "/off"] {
        let refusal = Call::get(path).to(sidecar.inbound()).await;
        let headers =
            ["headgate-reason", "retry-after", "x-should-retry"].map(|name| refusal.header(name));
        assert_eq!((refusal.status, headers), (429, ["too_large", "", "false"]));
        assert!(refusal.json()["detail"].as_str().unwrap().contains("never"));
    }
}

#[tokio::test]
async fn the_policy_that_shows_least_chooses_the_headers() {
    let all = policy(
        "response: {status: 503, headers: [Standard, Draft6, Legacy]}, limits: [{name: a, limit: 2, per: 1h}]",
    );
    let sidecar = Sidecar::before(echo_app().await, &all).await;
    let reply = Call::get("/").to(sidecar.inbound()).await;
    for prefix in ["ratelimit", "x-ratelimit"] {
        assert_eq!(
            ["limit", "remaining", "reset"].map(|name| reply.header(&format!("{prefix}-{name}"))),
            ["2", "1", "1800"]
        );
    }
    sidecar
        .rewrite(
            &(all
                + &named_policy(
                    "quiet",
                    "response: {headers: []}, limits: [{name: b, limit: 9, per: 1h}]",
                )),
        )
        .await;
    for status in [200, 503] {
        let reply = Call::get("/").to(sidecar.inbound()).await;
        assert_eq!(reply.status, status);
        assert!(!reply.headers.keys().any(|name| name.as_str().contains("ratelimit")), "{reply:?}");
    }
}

#[tokio::test]
async fn a_window_under_a_second_is_stated_in_whole_seconds() {
    let sidecar = sidecar(
        "limits: [{name: a, limit: 50, per: 500ms}, {name: b, limit: 8, unit: Concurrent}]",
    )
    .await;
    let reply = Call::get("/").to(sidecar.inbound()).await;
    assert_eq!(
        reply.header("ratelimit-policy"),
        r#""test/a";q=100;w=1, "test/b";q=8;qu="concurrent-requests""#
    );
}
