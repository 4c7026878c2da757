use std::{
    io::{BufRead, BufReader, Write},
    net::TcpListener,
};

use serde_json::{Value, json};

use crate::support::{Desk, policy};

fn desk(spec: &str) -> Desk {
    Desk::with(&[("p.yaml", &policy(spec))])
}

#[test]
fn each_entry_that_misses_says_what_it_needs() {
    let desk = desk(
        "limits:
- {name: login, limit: 5, per: 1m, match: [{path: {exact: /login}, methods: [POST]}, {host: {exact: a.test}}]}
- {name: total, limit: 9, per: 1s, except: [{methods: [PUT]}, {path: {prefix: /login}}]}",
    );
    desk.run("explain -f p.yaml http://b.test/login --exit-code").says(
        1,
        &[
            "meets 0 of 2 limits",
            "match[0] needs methods: [POST]",
            "match[1] needs host: {exact: a.test}",
            "except[1] fits: {path: {prefix: /login}}",
        ],
    );
    for call in ["post /x/../%6cogin", "-X POST /login", "-d a=1 /LOGIN/", "b.test/ -H host:A.test"]
    {
        desk.run(&format!("explain -f p.yaml {call}")).says(0, &["applies  api/login"]);
    }
}

#[test]
fn a_key_names_its_source_and_shows_a_secret_only_when_asked() {
    let desk = desk(
        "trustedProxies: [10.0.0.0/8]
limits:
- {name: caller, limit: 5, per: 1m, key: [{query: token, orElse: {from: ClientIP}}], overrides: [{key: [sk-vip], limit: 50}]}
- {name: session, limit: 5, per: 1m, key: [{cookie: sid}]}",
    );
    let explain = |call: &str| desk.run(&format!("explain -f p.yaml {call}"));
    explain("/?token=sk-vip")
        .says(0, &["key: query token (hidden)", "gives this key 50", "cookie sid (missing)"])
        .hides("sk-vip");
    explain("/?token=sk-vip -o json").says(0, &[]).hides("sk-vip");
    explain("/?token=%1b[2J --reveal").says(0, &[r"query token = \u{1b}[2J"]);
    explain("/?token=a&token=b").says(0, &["several values"]);
    let forwarded = "/ -H x-forwarded-for:203.0.113.9";
    explain(&format!("{forwarded} --client-ip 10.0.0.1")).says(0, &["ClientIP = 203.0.113.9"]);
    explain(forwarded).says(0, &["ClientIP = 192.0.2.1", "not a trusted proxy"]);
}

/// A JWKS, which also holds tokens of `issuer` for the audience `api` and the plan `pro`.
const TOKENS: &str = include_str!("../../../sidecar/tests/limits/tokens.json");

/// Serves the JWKS at `/keys`, and answers 404 elsewhere. Gives its URL.
fn issuer() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let head: String = lines.take_while(|line| !line.is_empty()).collect();
            let status = if head.starts_with("GET /keys ") { 200 } else { 404 };
            write!(stream, "HTTP/1.1 {status} \r\nconnection: close\r\n\r\n{TOKENS}").ok();
        }
    });
    url
}

#[test]
fn a_token_is_verified_and_claims_from_flags_are_not() {
    let token = serde_json::from_str::<Value>(TOKENS).unwrap()["tokens"]["ES512"].clone();
    let (token, url) = (token.as_str().unwrap(), issuer());
    let forged = format!("{}.AAAA", token.rsplit_once('.').unwrap().0);
    let right = "issuer: issuer, audiences: [api]";
    for (jwt, path, call, code, said) in [
        (right, "keys", "-H @valid", 0, "the token is valid"),
        (right, "keys", "-H @forged", 1, "its signature does not verify"),
        (
            right,
            "gone",
            "-H @forged",
            0,
            "signature is not checked, as jwksUrl cannot be fetched (it answered 404",
        ),
        (right, "gone", "-H @forged --jwks keys", 1, "its signature does not verify"),
        ("issuer: issuer/, audiences: [api]", "keys", "-H @valid", 1, r#"its iss is "issuer""#),
        ("issuer: issuer, audiences: [web]", "gone", "-H @valid", 1, r#"its aud is "api""#),
        (right, "keys", "--claim plan=free --claim plan=pro", 0, "taken as valid"),
        (right, "keys", "-H @valid --claim plan=free", 1, "taken as valid"),
    ] {
        let desk = desk(&format!(
            "jwt: {{{jwt}, jwksUrl: '{url}/{path}'}}
limits: [{{name: pro, limit: 5, per: 1m, match: [{{jwtClaims: [{{name: plan, exact: pro}}]}}]}}]"
        ));
        desk.write("valid", format!("Authorization: Bearer {token}\r\n"));
        desk.write("forged", format!("Authorization: Bearer {forged}"));
        desk.write("keys", TOKENS);
        desk.run(&format!("explain -f p.yaml / --exit-code {call}"))
            .says(code, &[said])
            .hides(&token[..40]);
    }
}

#[test]
fn an_egress_call_is_known_by_its_url_and_its_model_by_its_body() {
    let desk = desk(
        "egress: {name: openai, targets: [{name: main, url: 'http://127.0.0.1:1'}, {name: spare, url: 'http://127.0.0.1:2'}]}
limits:
- {name: tpm, unit: Tokens, limit: 2M, per: 1m, key: [{from: Model}], match: [{path: {prefix: /v1}}]}
- {name: spare, targets: [spare], limit: 5, per: 1m}",
    );
    desk.run(r#"explain -f p.yaml 127.0.0.1:4740/openai/v1/responses -d {"model":"gpt-4o"}"#).says(
        0,
        &["key: Model = gpt-4o", "2,000,000 Tokens per 1m", "it is for the targets spare"],
    );
    desk.run("explain -f p.yaml /v1/responses").says(0, &["meets 0", "for calls out"]);
}

#[test]
fn a_descriptor_meets_only_the_most_specific_limit() {
    let desk = desk(
        "envoy: {domain: edge}
limits:
- {name: any, descriptor: [{key: user}], limit: 5, per: 1m}
- {name: bots, descriptor: [{key: user, prefix: bot-, reveal: true}], limit: 1, per: 1m}
- {name: path, descriptor: [{key: path, value: /a}], limit: 1, per: 1m}",
    );
    desk.run("explain -f p.yaml --descriptor user=bot-7").says(
        0,
        &["meets 1 of 3", "key: user = bot-7", "more specific", "needs the descriptor path=/a"],
    );
    desk.run("explain -f p.yaml --descriptor user=a --domain other").says(0, &["meets 0"]);
}

#[test]
fn a_mistake_names_its_fix() {
    let desk = desk("limits: [{name: total, limit: 9, per: 1s}]");
    desk.run("explain -f p.yaml GET").says(2, &["is not a URL"]);
    desk.run("explain -f p.yaml / -H sk-secret").says(2, &["NAME: VALUE"]).hides("sk-secret");
    desk.run("explain --pod api /").says(2, &["cannot run kubectl"]);
}

#[test]
fn a_caller_is_named_on_the_command_line() {
    let desk = desk(
        "limits: [{name: a, limit: 5, per: 1s, key: [{from: Workload}], match: [{callers: [{labels: {team: pay}}]}]}]",
    );
    desk.run("explain -f p.yaml /").says(0, &["match[0] needs callers", "name one with --caller"]);
    desk.run("explain -f p.yaml / --caller shop/billing --caller-label team=pay")
        .says(0, &["meets 1 of 1", "Workload = shop/billing"]);
}

#[test]
fn a_pod_that_calls_out_is_known_by_its_workload() {
    let policies = json!({"items": [{"metadata": {"name": "out", "namespace": "shop"}, "spec": {
        "selector": {},
        "egress": {"name": "openai", "targets": [{"name": "main", "url": "http://127.0.0.1:1"}]},
        "limits": [{"name": "each", "limit": 5, "per": "1s", "key": [{"from": "Workload"}]}],
    }}]});
    let desk = Desk::with(&[("policies.json", &policies.to_string())]).with_kubectl(
        r#"case $* in
*" pod "*) cat pod.json ;;
*" ratelimitpolicies."*) cat policies.json ;;
*" namespace "*) echo '{"metadata": {}, "spec": {}}' ;;
*) echo '{"items": []}' ;;
esac"#,
    );
    let replica_set = json!({"kind": "ReplicaSet", "name": "billing-5d4f", "controller": true});
    for (owners, workload) in [(json!([replica_set]), "billing"), (json!([]), "billing-5d4f-x7")] {
        let pod = json!({
            "metadata": {
                "name": "billing-5d4f-x7",
                "namespace": "shop",
                "labels": {"pod-template-hash": "5d4f"},
                "ownerReferences": owners,
            },
            "spec": {"initContainers": [{"name": "headgate-sidecar"}]},
        });
        desk.write("pod.json", pod.to_string());
        desk.run("explain --pod billing-5d4f-x7 127.0.0.1:4740/openai/v1")
            .says(0, &[&format!("Workload = shop/{workload}\n")]);
    }
}

#[test]
fn a_worker_is_judged_by_its_ask_and_an_ingress_by_its_clients_url() {
    let limit = "limits: [{name: a, limit: 5, per: 1s, match: [{path: {exact: /export}}]}]";
    let worker = desk(&format!("check: {{name: jobs}}\n{limit}"));
    for url in ["127.0.0.1:4740/_check/jobs/export?cost=2", "rls:4743/_check/shop/jobs/export"] {
        worker.run(&format!("explain -f p.yaml {url}")).says(0, &["meets 1 of 1"]);
    }
    worker.run("explain -f p.yaml /export").says(0, &["it is for asks"]);
    let ingress = desk(&format!("check: {{name: jobs, forwardAuth: Caddy}}\n{limit}"));
    ingress.run("explain -f p.yaml https://shop.test/export").says(0, &["meets 1 of 1"]);
}

#[test]
fn a_body_a_batch_and_a_preflight_are_explained() {
    let tool = |name| format!(r#"{{"method":"tools/call","params":{{"name":"{name}"}}}}"#);
    let desk = desk(
        "limits:
- {name: tools, limit: 5, per: 1m, match: [{body: [{name: method, exact: tools/call}]}], key: [{bodyField: params.name}]}",
    );
    let explain = |call: &str| desk.run(&format!("explain -f p.yaml --reveal / {call}"));
    let ping = r#"{"method":"ping"}"#;
    explain(&format!("-d {ping}")).says(0, &["needs body: [{", "exact: tools/call"]);
    explain(&format!("-d [{ping},{},{},{}]", tool("a"), tool("b"), tool("a")))
        .says(0, &["bodyField params.name = a", "charged for 3 calls in 2 buckets"])
        .hides("several values");
    explain("-d {").says(0, &["applies  api/tools", "cannot be read as JSON"]);
    explain("-d {} -H content-encoding:gzip").says(0, &["a batch of any size, so it is refused"]);
    explain("-X OPTIONS -H origin:null -H access-control-request-method:POST")
        .says(0, &["a preflight does not carry", "a bucket for its address, of 100"]);
}

#[test]
fn a_shared_limit_names_the_tenant_its_weight_and_the_priority() {
    let desk = desk(
        "limits:
- name: all
  limit: 5
  per: 1s
  share:
    by: [{query: team, reveal: true}]
    weights: [{key: [search], weight: 3}]
    priorities: [{name: chat, match: [{path: {prefix: /chat}}, {body: [{name: stream, exact: 'true'}]}]}]",
    );
    for (call, expected) in [
        ("/chat?team=search", "tenant: query team = search, weight 3, priority chat"),
        ("/batch?team=ads", "tenant: query team = ads, weight 1, priority last"),
        (r#"/ -d {"stream":true}"#, "priority chat"),
        (r#"/ -d [{"stream":true},{"stream":false}]"#, "priority last"),
        // An app may read these as a batch call, and as the other team's.
        ("/chat/../batch", "tenant: query team (missing), weight 1, priority last"),
        ("/?team=search&team=ads", "tenant: query team (missing), weight 1"),
        ("/?team=search&team=ads", "the tenant is sent with several values"),
    ] {
        desk.run(&format!("explain -f p.yaml {call}")).says(0, &[expected]);
    }
}
