//! Consumers and adjustments, through the API server and the `headgate` command.

use serde_json::{Value, json};

use crate::cli::headgate;
use crate::harness::{Test, call, ensure, eventually, kubectl_with, load, policy, text, yaml};

pub const SPEC: &str = "
consumerSelector: {}
limits:
- {name: strangers, limit: 0, per: 1s, match: [{authenticated: false}]}
- {name: yearly, limit: 2, per: 1y, timeZone: Asia/Singapore, key: [{from: Consumer}]}";

pub fn key_hash(key: &str) -> String {
    let digest = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, key.as_bytes());
    headgate_crds::show_key_hash(digest.as_ref().try_into().unwrap())
}

pub fn consumer(name: &str, keys: &[&str], yearly: u64) -> Value {
    let hashes: Vec<_> = keys.iter().map(|key| key_hash(key)).collect();
    let spec =
        json!({"keySha256": hashes, "labels": {"plan": "pro"}, "limits": {"yearly": yearly}});
    json!({"apiVersion": "headgate.dev/v1alpha1", "kind": "RateLimitConsumer", "metadata": {"name": name}, "spec": spec})
}

/// How many calls pass, of `count` that go to the pods in turn.
pub fn spend(test: &Test, key: &str, count: u32) -> u64 {
    load(&format!("{} --count {count} --header x-api-key:{key}", test.pod_urls("api").join(" ")))
        .admitted
}

/// Waits until every pod's sidecar has all that the operator has seen so far.
pub fn wait_for_keys(test: &Test, keys: u64) {
    eventually(&format!("{keys} keys"), || {
        ensure(test.get("hrlp api")["status"]["consumerKeys"].take(), |count| *count == keys)
    });
    // It goes down each stream after them.
    headgate(test, "block api/yearly --fingerprint 0000000000000001 --for 1h").ok();
}

#[test]
fn consumers_are_pushed_and_a_key_stays_with_its_first_owner_in_its_own_namespace() {
    let test = Test::start("consumers");
    let elsewhere = test.sibling("other");
    test.deploy("api", 2);
    elsewhere.apply(consumer("outsider", &["a", "o"], 50));
    test.program("api", SPEC);
    test.apply(consumer("acme", &["a"], 5));
    let thief = test.try_apply(consumer("aaa", &["t", "a"], 99));
    assert!(thief.succeeded && thief.stderr.contains("belongs to acme"), "{thief:?}");
    wait_for_keys(&test, 2);
    assert_eq!([spend(&test, "a", 9), spend(&test, "o", 2)], [5, 0]);
    eventually("the conflict to show", || {
        ensure(test.get("hrlc aaa")["status"].take(), |status| {
            status["contestedKeys"] == json!([key_hash("a")])
        })
    });
    assert!(test.wait_for_condition("api", "Warning", "True").contains("aaa"));
    assert!(test.get("hrlc acme")["status"].is_null());

    test.apply(consumer("acme", &["b"], 8));
    wait_for_keys(&test, 3);
    assert_eq!([spend(&test, "b", 9), spend(&test, "a", 9)], [3, 9]);
    eventually("the conflict to end", || {
        ensure(test.get("hrlc aaa")["status"]["conditions"].take(), Value::is_null)
    });
    test.kubectl("delete hrlc aaa").ok();
    wait_for_keys(&test, 1);
    assert_eq!(spend(&test, "t", 2), 0);
}

#[test]
fn the_commands_reset_grant_and_block_one_key_once() {
    let test = Test::start("adjust");
    test.deploy("api", 2);
    test.apply(consumer("acme", &["a"], 4));
    test.program("api", SPEC);
    test.wait_for_condition("api", "Synced", "True");
    wait_for_keys(&test, 1);
    assert_eq!(spend(&test, "a", 9), 4);

    let granted = headgate(&test, "grant api/yearly 3 --key acme --name ticket").ok();
    assert!(granted.contains("granted 3 more") && granted.contains("2 of 2 pods"), "{granted}");
    assert_eq!(spend(&test, "a", 9), 3);
    let reset = headgate(&test, "reset api/yearly --key acme --name once --dry-run").ok();
    let apply_reset = || {
        test.apply(&reset);
        test.kubectl("wait hrla/once --for condition=Applied --timeout 60s").ok();
    };
    apply_reset();
    assert_eq!(spend(&test, "a", 5), 5);
    let table = test.kubectl("get hrla once --no-headers").ok();
    assert!(table.split_whitespace().take(4).eq(["once", "Reset", "api", "yearly"]), "{table}");
    test.kubectl("delete hrla once ticket").ok();
    apply_reset();
    headgate(&test, "grant api/yearly 3 --key acme --name ticket").ok();

    headgate(&test, "block api/yearly --key acme --for 1h").ok();
    for pod in test.pod_urls("api") {
        let reply = call(&format!("{pod} --header x-api-key:a"));
        assert!(reply.status == 429 && reply.body.contains("is blocked"), "{reply:?}");
    }
    headgate(&test, "unblock api/yearly --key acme").ok();
    assert_eq!(spend(&test, "a", 9), 2);
    assert!(headgate(&test, "unblock api/yearly --key acme").stdout.contains("is not blocked"));
    headgate(&test, "reset api/yearly --key acme").ok();
    assert_eq!(spend(&test, "a", 9), 7);
    let removed = test.kubectl("delete hrla --field-selector status.phase=Expired").ok();
    assert_eq!(removed.lines().count(), 1, "{removed}");

    let pod = text(&test.pods("api")[0]["metadata"]["name"]).to_owned();
    let explained = headgate(&test, &format!("explain --pod {pod} / -H x-api-key:a")).ok();
    assert!(
        explained.contains("own amount, 4") && explained.contains("ticket grants 3"),
        "{explained}"
    );
}

#[test]
fn a_secret_key_is_adjusted_by_its_fingerprint_and_never_stored() {
    let test = Test::start("secret-key");
    test.deploy("api", 2);
    test.program("api", "limits: [{name: per-key, limit: 3, per: 1h, key: [{header: x-api-key}]}]");
    test.wait_for_condition("api", "Synced", "True");
    assert_eq!(spend(&test, "sk-abuser", 5), 3);
    headgate(&test, "reset api/per-key --key sk-abuser").ok();
    assert_eq!(spend(&test, "sk-abuser", 1), 1);

    let top: Value = headgate(&test, "top api --interval 100ms -o json").json();
    let fingerprint = text(&top["policies"][0]["limits"][0]["busiestKeys"][0]["fingerprint"]);
    headgate(&test, &format!("block api/per-key --fingerprint {fingerprint} --for 1h")).ok();
    assert_eq!([spend(&test, "sk-abuser", 2), spend(&test, "sk-other", 2)], [0, 2]);
    headgate(&test, "unblock api/per-key --key sk-abuser").ok();
    assert_eq!(spend(&test, "sk-abuser", 4), 2);

    let mut by_value = yaml(&headgate(&test, "reset api/per-key --key sk-abuser --dry-run").ok());
    by_value["spec"]["key"] = json!(["sk-abuser"]);
    by_value["spec"]["fingerprint"].take();
    assert!(test.try_apply(by_value).refusal().contains("use fingerprint"));
    assert!(!test.get("hrla").to_string().contains("sk-abuser"));
}

#[test]
fn inline_lists_of_the_stated_sizes_apply_and_a_dead_override_is_warned_of() {
    let test = Test::start("inline");
    let with_consumers = |count: usize| {
        let one = |n| json!({"name": format!("customer-{n}"), "keySha256": [format!("{n:064x}")], "labels": {"plan": "pro"}});
        let mut policy = policy(&format!("of-{count}"), "limits: [{name: a, limit: 1, per: 1s}]");
        policy["spec"]["consumers"] = (0..count).map(one).collect();
        policy
    };
    test.apply(with_consumers(2000));
    let server_side = ["--namespace", &test.namespace, "apply", "--server-side", "-f", "-"];
    kubectl_with(&server_side, &with_consumers(7000).to_string()).ok();

    let limit = "{name: a, limit: 1, per: 1s, key: [{from: ServiceAccount}], overrides: [{key: [billing], limit: 2}]}";
    let applied = test.try_apply(policy("api", &format!("limits: [{limit}]")));
    assert!(applied.succeeded && applied.stderr.contains("namespace/name"), "{applied:?}");
    assert!(test.wait_for_condition("api", "Warning", "True").contains("can never match"));
}
