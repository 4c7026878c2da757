use serde_json::json;

use super::{CHAT, chat, post, provider::Provider};
use crate::support::{Call, Sidecar, admitted, policy};

const BUDGET: &str = "limits: [{name: spend, unit: Cost, limit: '0.01', per: 1y}]";
const PRICES: &str = "prices: [{model: 'gpt-4o*', input: '2.50', output: '10'}]";

#[tokio::test]
async fn each_api_is_refused_in_its_own_shape_with_its_own_headers() {
    let provider = Provider::using(500, 500).await;
    let limits = "limits: [{name: tpm, unit: Tokens, limit: 1000, per: 1d, algorithm: TokenBucket},
        {name: rpm, limit: 50, per: 1y}]";
    let sidecar = Sidecar::before(provider.address, &policy(limits)).await;
    let call =
        async |path| post(path, &chat(json!({"max_tokens": 92}))).to(sidecar.inbound()).await;
    assert_eq!(call(CHAT).await.status, 200);

    let openai = call(CHAT).await;
    assert_eq!((openai.status, openai.header("headgate-reason")), (429, "token_limited"));
    assert_eq!(
        openai.json()["error"],
        json!({"message": "Headgate: test/tpm allows 1000 tokens per 1d", "type": "tokens",
            "param": null, "code": "rate_limit_exceeded"})
    );
    assert_eq!(openai.header("x-ratelimit-limit-tokens"), "1000");
    assert_eq!(openai.header("x-ratelimit-remaining-requests"), "49");
    assert!(openai.header("x-ratelimit-reset-tokens").starts_with("23h59m"));
    assert!((8500..=8640).contains(&openai.header("retry-after").parse::<u32>().unwrap()));
    assert_eq!(openai.header("x-should-retry"), "false");

    let anthropic = call("/v1/messages").await;
    assert_eq!(anthropic.json()["error"]["type"], "rate_limit_error");
    assert_eq!(anthropic.header("anthropic-ratelimit-tokens-limit"), "1000");

    let gemini = call("/v1beta/models/g:generateContent").await;
    let error = &gemini.json()["error"];
    assert_eq!(error["status"], "RESOURCE_EXHAUSTED");
    assert_eq!(error["details"][0]["retryDelay"], format!("{}s", gemini.header("retry-after")));

    assert_eq!(call("/v2/novel").await.header("content-type"), "application/problem+json");
}

#[tokio::test]
async fn a_limit_on_requests_alone_refuses_a_chat_in_its_shape_and_an_ordinary_app_in_none() {
    let provider = Provider::using(1, 1).await;
    let sidecar =
        Sidecar::before(provider.address, &policy("limits: [{name: r, limit: 0, per: 1s}]")).await;
    let refusal = async |path| post(path, &chat(json!({}))).to(sidecar.inbound()).await.json();
    assert_eq!(refusal(CHAT).await["error"]["type"], "requests");
    assert_eq!(refusal("/survey/responses").await["violated-policies"], json!(["test/r"]));
}

#[tokio::test]
async fn only_what_a_call_asks_for_can_make_it_too_large() {
    let provider = Provider::using(8, 2).await;
    let limit = policy("limits: [{name: t, unit: Tokens, limit: 100, per: 1y}]");
    let sidecar = Sidecar::before(provider.address, &limit).await;
    let reply = post(CHAT, &chat(json!({"max_tokens": 50, "n": 2}))).to(sidecar.inbound()).await;
    assert_eq!((reply.status, reply.header("headgate-reason")), (429, "too_large"));
    assert_eq!((reply.header("retry-after"), reply.header("x-should-retry")), ("", "false"));
    assert!(reply.text().contains("which needs 108"), "{reply:?}");
    // Each uses 10 tokens, and reserves its input and a tenth of the limit.
    assert_eq!(admitted(12, sidecar.inbound(), || post(CHAT, &chat(json!({})))).await, 9);
}

#[tokio::test]
async fn a_budget_is_spent_to_the_billionth_and_then_answers_402() {
    // 0.00125 a call, of which 0.00102 is reserved.
    let provider = Provider::using(100, 100).await;
    let sidecar =
        Sidecar::before(provider.address, &policy(&format!("llm: {{{PRICES}}}, {BUDGET}"))).await;
    let call = || post(CHAT, &chat(json!({"max_tokens": 100})));
    assert_eq!(admitted(10, sidecar.inbound(), call).await, 8);
    assert_eq!(sidecar.metric("headgate_llm_spend_total", &[]).await, 0.01);

    let reply = call().to(sidecar.inbound()).await;
    assert_eq!((reply.status, reply.header("headgate-reason")), (402, "budget_exceeded"));
    assert_eq!((reply.header("retry-after"), reply.header("x-should-retry")), ("", "false"));
    assert_eq!(reply.json()["error"]["type"], "insufficient_quota");
    assert_eq!(Call::get("/v1/models").to(sidecar.inbound()).await.status, 200);
}

#[tokio::test]
async fn an_unpriced_model_is_refused_unless_the_policy_allows_it() {
    let provider = Provider::using(1, 1).await;
    let unpriced = || post(CHAT, &chat(json!({"model": "o3"})));
    let sidecar =
        Sidecar::before(provider.address, &policy(&format!("llm: {{{PRICES}}}, {BUDGET}"))).await;
    let reply = unpriced().to(sidecar.inbound()).await;
    assert_eq!((reply.status, reply.header("headgate-reason")), (400, "unknown_model"));
    assert!(reply.text().contains("add it to the policy's llm.prices"), "{reply:?}");
    let websocket =
        Call::get("/v1/realtime").header("connection", "upgrade").header("upgrade", "websocket");
    assert_eq!(websocket.to(sidecar.inbound()).await.header("headgate-reason"), "unknown_model");
    assert_eq!(provider.calls(), 0);
    assert_eq!(
        post("/v1/vector_stores", &json!({"name": "a"})).to(sidecar.inbound()).await.status,
        200
    );

    sidecar.rewrite(&policy(&format!("llm: {{{PRICES}, onUnknown: Allow}}, {BUDGET}"))).await;
    assert_eq!(unpriced().to(sidecar.inbound()).await.status, 200);
    assert_eq!(sidecar.metric("headgate_llm_unknown_total", &["kind=\"model\""]).await, 1.0);
}
