//! Queues, concurrency slots and shedding.

use tokio::{io::AsyncReadExt, net::TcpListener};

use super::*;

async fn wait_for_waiters(sidecar: &Sidecar, count: f64) {
    eventually("requests wait", async || {
        sidecar.metric("headgate_waiting_requests", &[]).await == count
    })
    .await;
}

#[tokio::test]
async fn excess_calls_queue_up_to_max_delay_and_a_cancelled_one_frees_its_place() {
    for limit in [
        "burst: 1, maxDelay: 210s",
        "burst: 1, maxDelay: 1h, maxQueued: 3",
        "burst: 3, algorithm: LeakyBucket",
    ] {
        let sidecar = sidecar(&format!("limits: [{{name: a, limit: 1, per: 1m, {limit}}}]")).await;
        assert_eq!(Call::get("/").to(sidecar.inbound()).await.status, 200);
        let mut waiters = Vec::new();
        for count in 1..=3 {
            waiters.push(send(&sidecar, "GET /", "").await);
            wait_for_waiters(&sidecar, count.into()).await;
        }
        assert_eq!(Call::get("/").to(sidecar.inbound()).await.status, 429, "{limit}");
        waiters.pop();
        wait_for_waiters(&sidecar, 2.0).await;
        waiters.push(send(&sidecar, "GET /", "").await);
        wait_for_waiters(&sidecar, 3.0).await;
    }
}

#[tokio::test]
async fn held_calls_pass_in_the_end() {
    let sidecar = sidecar("limits: [{name: a, limit: 5, per: 1s, burst: 1, maxDelay: 20s}]").await;
    let replies =
        futures_util::future::join_all((0..6).map(|_| Call::get("/").to(sidecar.inbound()))).await;
    assert!(replies.iter().all(|reply| reply.status == 200));
    assert!(sidecar.metric("headgate_waits_total", &[]).await > 0.0);
}

#[tokio::test]
async fn a_slot_comes_back_on_finish_and_on_cancel() {
    let mut app = SlowApp::start().await;
    let sidecar =
        Sidecar::before(app.address, &policy("limits: [{name: a, limit: 1, unit: Concurrent}]"))
            .await;
    let is_free = async || Call::get("/").to(sidecar.inbound()).await.status == 200;

    let mut held = app.hold(&sidecar, "GET /", "").await;
    let refusal = Call::get("/").to(sidecar.inbound()).await;
    assert_eq!(
        (refusal.status, refusal.header("headgate-reason"), refusal.header("retry-after")),
        (429, "concurrency_limited", "1")
    );
    app.releases.add_permits(1);
    held.read_exact(&mut [0; 12]).await.unwrap();
    assert!(is_free().await);

    let held = app.hold(&sidecar, "GET /", "").await;
    assert!(!is_free().await);
    drop(held);
    eventually("the cancelled slot is free", is_free).await;
}

#[tokio::test]
async fn a_slot_comes_back_when_the_app_fails() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let sidecar = Sidecar::before(
        listener.local_addr().unwrap(),
        &policy("limits: [{name: a, limit: 1, unit: Concurrent}]"),
    )
    .await;
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            let _ = stream.read(&mut [0; 1024]).await;
        }
    });
    for _ in 0..3 {
        assert_eq!(Call::get("/").to(sidecar.inbound()).await.status, 502);
    }
}

#[tokio::test]
async fn a_dry_run_policy_neither_holds_nor_sheds() {
    let mut app = SlowApp::start().await;
    let limits = "limits: [{name: a, limit: 1, per: 1h, maxDelay: 1h}, {name: b, limit: 1, unit: Concurrent}]";
    let sidecar = Sidecar::before(
        app.address,
        &policy(&format!("mode: DryRun, shedding: {{maxInFlight: 1}}, {limits}")),
    )
    .await;
    let _held = app.hold(&sidecar, "GET /", "").await;
    assert_eq!(admitted(3, sidecar.inbound(), || Call::get("/")).await, 3);
    assert_eq!(sidecar.metric("headgate_shed_requests_total", &["would_refuse"]).await, 3.0);
    assert_eq!(sidecar.metric("headgate_decisions_total", &["test/b", "would_refuse"]).await, 3.0);
}
