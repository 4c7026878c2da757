//! The policies in examples/ do what their comments say.

use super::*;

#[tokio::test]
async fn login_counts_failures_by_account_and_by_address() {
    let sidecar =
        Sidecar::before(echo_app().await, include_str!("../../../examples/login.yaml")).await;
    let login = async |user: &str, client: &str, status: &str| {
        let call = Call::post("/login", format!("username={user}&password=x"));
        call.header("x-forwarded-for", client)
            .header("x-status", status)
            .to(sidecar.inbound())
            .await
            .status
    };
    for _ in 0..8 {
        assert_eq!(login("ann", "192.0.2.1", "200").await, 200);
    }
    for attempt in 0..6 {
        assert_eq!(
            login("Bob", &format!("192.0.2.{attempt}"), "401").await,
            if attempt < 5 { 401 } else { 429 }
        );
    }
    for attempt in 0..21 {
        let forged = format!("10.0.0.{attempt}, 198.51.100.1");
        assert_eq!(
            login(&format!("user{attempt}"), &forged, "401").await,
            if attempt < 20 { 401 } else { 429 }
        );
    }
    assert_eq!(login("ann", "192.0.2.1", "200").await, 200);
}

#[tokio::test]
async fn a_crowd_of_correct_logins_does_not_lock_its_address_out() {
    let (finish, is_finished) = tokio::sync::watch::channel(false);
    let app = serve_app(move |_| {
        let mut is_finished = is_finished.clone();
        async move {
            is_finished.wait_for(|is_finished| *is_finished).await.unwrap();
            http::Response::new(String::new())
        }
    });
    let sidecar = Sidecar::before(app.await, include_str!("../../../examples/login.yaml")).await;
    let login = async |user: usize| {
        let call = Call::post("/login", format!("username={user}"));
        let status = call.header("x-forwarded-for", "192.0.2.1").to(sidecar.inbound()).await.status;
        // The app answers only once a login has been refused.
        finish.send_replace(true);
        status
    };
    let statuses = futures_util::future::join_all((0..21).map(&login)).await;
    assert_eq!(statuses.iter().filter(|status| **status == 429).count(), 1);
    assert_eq!(login(21).await, 200);
}

#[tokio::test]
async fn plans_give_each_tier_its_rate() {
    let sidecar =
        Sidecar::before(echo_app().await, include_str!("../../../examples/plans.yaml")).await;
    for (key, quota) in [
        ("unknown", r#""plans/anonymous";q=3;w=60"#),
        ("free-key", r#""plans/free";q=10;w=60, "plans/free-daily";q=1000;w=86400"#),
        ("pro-key", r#""plans/pro";q=600;w=60"#),
        ("big-key", r#""plans/pro";q=6000;w=60"#),
    ] {
        assert_eq!(
            Call::get("/")
                .header("x-api-key", key)
                .to(sidecar.inbound())
                .await
                .header("ratelimit-policy"),
            quota
        );
    }
    assert_eq!(
        admitted(5, sidecar.inbound(), || Call::get("/").header("x-api-key", "invented")).await,
        2
    );
}

#[tokio::test]
async fn the_public_api_tells_customers_apart_by_key_and_strangers_by_address() {
    let example = include_str!("../../../examples/public-api.yaml");
    let sidecar = Sidecar::before(echo_app().await, example).await;
    let stranger =
        |address: &'static str| move || Call::get("/").header("x-forwarded-for", address);
    assert_eq!(admitted(12, sidecar.inbound(), stranger("192.0.2.1")).await, 12);

    sidecar.rewrite(&example.replace("DryRun", "Enforce")).await;
    for address in ["192.0.2.2", "192.0.2.3"] {
        assert_eq!(admitted(12, sidecar.inbound(), stranger(address)).await, 10);
    }
    for (key, quota) in [
        ("acme-key", r#""public-api/pro";q=600;w=60, "public-api/monthly";q=2000000;"#),
        ("globex-key", r#""public-api/free";q=60;w=60, "public-api/monthly";q=10000;"#),
    ] {
        let reply = Call::get("/").header("x-api-key", key).to(sidecar.inbound()).await;
        assert!(reply.header("ratelimit-policy").starts_with(quota), "{key}");
    }
}

#[tokio::test]
async fn grpc_limits_a_method_for_each_tenant() {
    let sidecar =
        Sidecar::before(echo_app().await, include_str!("../../../examples/grpc.yaml")).await;
    let call = async |path, tenant| {
        Call::post(path, "")
            .header("content-type", "application/grpc")
            .header("tenant", tenant)
            .to(sidecar.inbound())
            .await
    };
    for (tenant, status) in [("a", ""), ("a", ""), ("a", "8"), ("b", "")] {
        let reply = call("/shop.Search/Reindex", tenant).await;
        assert_eq!(
            (reply.header("grpc-status"), reply.header("grpc-retry-pushback-ms").is_empty()),
            (status, status.is_empty())
        );
    }
    assert_eq!(call("/grpc.health.v1.Health/Check", "a").await.header("ratelimit"), "");
}

#[tokio::test]
async fn four_limiters_cap_a_user_and_shed_test_traffic_first() {
    let mut app = SlowApp::start().await;
    let sidecar =
        Sidecar::before(app.address, include_str!("../../../examples/four-limiters.yaml")).await;
    let call = async |key| {
        Call::get("/v1/charges").header("authorization", key).to(sidecar.inbound()).await
    };
    assert_eq!(call("Bearer test_b").await.status, 200);
    let mut held = Vec::new();
    for _ in 0..20 {
        held.push(app.hold(&sidecar, "GET /", "authorization: Bearer live_a\r\n").await);
    }
    assert_eq!(call("Bearer live_a").await.header("headgate-reason"), "concurrency_limited");
    assert_eq!(call("Bearer live_b").await.status, 200);
    let shed = call("Bearer test_b").await;
    assert_eq!(
        (shed.status, shed.header("headgate-reason"), shed.header("retry-after")),
        (503, "shed", "1")
    );
    assert_eq!(shed.json()["violated-policies"][0], "payments/test-mode");
    held.clear();
    eventually("test traffic passes again", async || call("Bearer test_b").await.status == 200)
        .await;
}
