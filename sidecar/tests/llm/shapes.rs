//! Calls that are not a plain OpenAI chat, and servers that are not OpenAI.

use serde_json::{Value, json};

use super::{
    CHAT, TOKENS, charged, chat, egress_sidecar, post,
    provider::{Provider, answer, event, usage},
};
use crate::support::{Call, Sidecar, admitted, policy};

const BUDGET: &str = "llm: {prices: [{model: m, input: 100, output: 100}]},
    limits: [{name: spend, unit: Cost, limit: 1, per: 1y}]";

/// Refuses `stream_options` for the models `strict` and `terse`, everything for the model `broken`,
/// and any call with a `temperature`.
async fn strict_provider() -> Provider {
    Provider::start(|seen| {
        let body: Value = serde_json::from_slice(&seen.body).unwrap();
        let asks = body.get("stream_options").is_some();
        let text = event(json!({"choices": [{"delta": {"content": "a"}}]}));
        let reply = [text, if asks { event(usage(5, 5)) } else { Vec::new() }].concat();
        match body["model"].as_str().unwrap() {
            // As pydantic does, it quotes the request.
            "strict" if asks => answer(422, &[], json!({"at": "stream_options", "input": body})),
            "broken" => answer(400, &[], "stream_options or some other field is wrong"),
            "terse" if asks => answer(400, &[], "bad request"),
            "down" => answer(500, &[], "try later"),
            _ if body["temperature"].is_number() => answer(400, &[], "too hot"),
            _ => answer(
                200,
                &[("content-type", "text/event-stream")],
                String::from_utf8(reply).unwrap(),
            ),
        }
    })
    .await
}

#[tokio::test]
async fn a_server_that_refuses_stream_options_gets_the_call_again_as_it_was() {
    for listener in ["inbound", "egress"] {
        let provider = strict_provider().await;
        let limits = format!("llm: {{tokenizer: Fast}}, limits: [{TOKENS}]");
        let egress =
            format!("egress: {{name: ai, targets: [{}]}}, {limits}", provider.target("a", ""));
        let (sidecar, path) = match listener {
            "inbound" => (Sidecar::before(provider.address, &policy(&limits)).await, CHAT.into()),
            _ => (egress_sidecar(&policy(&egress)).await, format!("/ai{CHAT}")),
        };
        let prompt = json!([{"content": "word ".repeat(20_000)}]);
        for (model, status, asked) in [
            ("strict", 200, &[true, false][..]),
            ("strict", 200, &[false]),
            ("lenient", 200, &[true]),
            // The server is known to take the field, so that is not what it refuses.
            ("lenient", 400, &[true]),
            // The call may have run.
            ("down", 500, &[true]),
            // A failure of the second try teaches nothing.
            ("broken", 400, &[true, false]),
            ("broken", 400, &[true, false]),
            ("terse", 200, &[true, false]),
            ("terse", 200, &[false]),
        ] {
            let temperature = (status == 400).then_some(9);
            let body = json!({"model": model, "stream": true, "messages": prompt, "temperature": temperature});
            let before = provider.calls();
            let reply = post(&path, &body).to(sidecar.address(listener)).await;
            assert!(
                reply.status == status && !reply.text().contains("usage"),
                "{listener} {model}"
            );
            let as_sent: Vec<_> = provider.seen()[before..]
                .iter()
                .map(|seen| seen.body != body.to_string())
                .collect();
            assert_eq!(as_sent, asked, "{listener} {model}");
        }
        // Each of the four unreported streams is charged its estimate once.
        let total = charged(sidecar.address(listener), &path).await;
        assert!((80_000..90_000).contains(&total), "{total}");
    }
}

#[tokio::test]
async fn a_body_with_a_digest_is_sent_as_it_came() {
    let provider = strict_provider().await;
    let sidecar = Sidecar::before(provider.address, &policy(&format!("limits: [{TOKENS}]"))).await;
    let body = chat(json!({"stream": true}));
    let call = post(CHAT, &body).header("content-digest", "sha-256=:AAAA:");
    assert_eq!(call.to(sidecar.inbound()).await.status, 200);
    assert_eq!(provider.seen()[0].body, body.to_string());
}

#[tokio::test]
async fn usage_of_all_zeros_is_no_report() {
    let provider = Provider::using(0, 0).await;
    let sidecar = Sidecar::before(provider.address, &policy(BUDGET)).await;
    let call = || post(CHAT, &chat(json!({"model": "m", "max_tokens": 3000})));
    assert_eq!(admitted(9, sidecar.inbound(), call).await, 3);
    assert_eq!(sidecar.metric("headgate_llm_unknown_total", &["kind=\"usage\""]).await, 3.0);
}

#[tokio::test]
async fn an_unknown_api_is_charged_for_its_text_and_meets_a_spent_budget() {
    let provider =
        Provider::start(|_| answer(200, &[], json!({"said": "word ".repeat(3000)}))).await;
    let sidecar = Sidecar::before(provider.address, &policy(BUDGET)).await;
    let ask = |kind| Call::post("/ask", r#"{"q": "hi"}"#).header("content-type", kind);
    assert_eq!(
        admitted(9, sidecar.inbound(), || ask("application/x-www-form-urlencoded")).await,
        3
    );
    assert_eq!(ask("application/octet-stream").to(sidecar.inbound()).await.status, 402);
    assert_eq!(sidecar.metric("headgate_llm_unknown_total", &["kind=\"usage\""]).await, 3.0);

    let count = "/v1/publishers/anthropic/models/count-tokens:rawPredict";
    for free in [count, "/v1/batches/b/cancel", "/v1/files"] {
        assert_eq!(post(free, &chat(json!({}))).to(sidecar.inbound()).await.status, 200, "{free}");
    }
}

#[tokio::test]
async fn a_batch_skips_token_limits_but_not_a_budget() {
    let provider = Provider::start(|_| answer(200, &[], json!({"type": "message_batch"}))).await;
    let spec =
        BUDGET.replace("limits: [", "limits: [{name: t, unit: Tokens, limit: 10, per: 1m}, ");
    let sidecar = Sidecar::before(provider.address, &policy(&spec)).await;
    let calls = vec![json!({"params": {"model": "m", "max_tokens": 4}}); 1000];
    let batch = || post("/v1/messages/batches", &json!({"requests": calls}));
    assert_eq!(admitted(4, sidecar.inbound(), batch).await, 2);
    assert_eq!(sidecar.metric("headgate_llm_spend_total", &[]).await, 0.8);
}

#[tokio::test]
async fn a_batch_in_a_file_cannot_get_round_a_budget() {
    let provider = Provider::start(|_| answer(200, &[], json!({"object": "batch"}))).await;
    let call = async |spec: &str| {
        let sidecar = Sidecar::before(provider.address, &policy(spec)).await;
        post("/v1/batches", &json!({"input_file_id": "file-1"})).to(sidecar.inbound()).await
    };
    let refusal = call(BUDGET).await;
    assert!(refusal.status == 400 && refusal.text().contains("a batch in a file"));
    assert_eq!(provider.calls(), 0);
    for spec in [
        BUDGET.replace("llm: {", "llm: {onUnknown: Allow, "),
        BUDGET.replace("per: 1y", "per: 1y, except: [{path: {exact: /v1/batches}}]"),
        format!("limits: [{TOKENS}]"),
    ] {
        assert_eq!(call(&spec).await.status, 200, "{spec}");
    }
}

#[tokio::test]
async fn a_dry_run_counts_all_that_enforcing_would_refuse_with_its_reason() {
    let provider = Provider::using(1, 1).await;
    let websocket =
        || Call::get("/v1/realtime").header("connection", "upgrade").header("upgrade", "websocket");
    let calls = || {
        [
            ("UnpricedModel", post(CHAT, &chat(json!({"model": "m-new"})))),
            ("UnreadableBody", Call::post(CHAT, "{")),
            ("UnsupportedEncoding", Call::post(CHAT, "{}").header("content-encoding", "br")),
            ("CallTooLarge", post(CHAT, &chat(json!({"model": "m", "max_tokens": 1e6})))),
            ("WebSocket", websocket()),
            ("BatchFile", post("/v1/batches", &json!({"input_file_id": "file-1"}))),
        ]
    };
    let budget = BUDGET.replace("per: 1y", "per: 1y, match: [{model: {prefix: m}}]");
    let dry = Sidecar::before(provider.address, &policy(&format!("mode: DryRun, {budget}"))).await;
    for (reason, call) in calls() {
        assert_eq!(call.to(dry.inbound()).await.status, 200, "{reason}");
        assert_eq!(dry.metric("headgate_llm_would_refuse_total", &[reason]).await, 1.0, "{reason}");
    }
    assert_eq!(post(CHAT, &chat(json!({"model": "m"}))).to(dry.inbound()).await.status, 200);
    let decisions = async |outcome| dry.metric("headgate_decisions_total", &[outcome]).await;
    assert_eq!((decisions("would_refuse").await, decisions("allowed").await), (6.0, 1.0));

    let enforcing = Sidecar::before(provider.address, &policy(&budget)).await;
    for (reason, call) in calls() {
        assert!(call.to(enforcing.inbound()).await.status >= 400, "{reason}");
    }
}
