//! Consumers, adjustments and time zones in the commands.

use std::fs;

use serde_json::json;

use crate::support::{Desk, EXAMPLES, policy};

fn example() -> String {
    fs::read_to_string(format!("{EXAMPLES}/customers.yaml")).unwrap()
}

fn adjustment(name: &str, fields: &str) -> String {
    let head = "---\napiVersion: headgate.dev/v1alpha1\nkind: RateLimitAdjustment";
    format!("{head}\nmetadata: {{name: {name}}}\nspec: {{policy: customers, {fields}}}\n")
}

#[test]
fn check_judges_adjustments_and_consumers_by_policies_in_other_files() {
    let typo = example().replace("{daily: 50000}", "{dialy: 50000}");
    let unfit =
        adjustment("more", "limit: rate, key: [acme], action: Grant, amount: 1, period: '2027'");
    let desk = Desk::with(&[("a.yaml", &typo), ("b.yaml", &unfit)]);
    desk.run("check b.yaml").says(0, &["1 adjustment is valid"]);
    desk.run("check a.yaml")
        .says(0, &["2 consumers are valid", "a.yaml: warning: consumer acme: spec.limits.dialy"]);
    desk.run("check .")
        .says(1, &["b.yaml: adjustment more: spec.action: Grant needs a FixedWindow"]);
    desk.write("c.yaml", example().replace("[\"", "[\"sk-live-"));
    desk.run("check c.yaml")
        .says(1, &["c.yaml:33: consumer acme: spec.keySha256[0]"])
        .hides("sk-live");
}

#[test]
fn check_tells_when_a_policy_is_too_large_for_kubectl_apply_or_for_the_cluster() {
    let with_consumers = |count: usize| {
        let one = |n| {
            format!("- {{name: customer-{n}, keySha256: ['{n:064x}'], labels: {{plan: pro}}}}\n")
        };
        let consumers: String = (0..count).map(one).collect();
        policy(&format!("limits: [{{name: a, limit: 1, per: 1s}}]\nconsumers:\n{consumers}"))
    };
    let desk = Desk::with(&[]);
    [2000, 7000, 8500]
        .iter()
        .for_each(|count| desk.write(&format!("{count}.yaml"), with_consumers(*count)));
    desk.run("check 2000.yaml").says(0, &["is valid"]).hides("warning");
    desk.run("check 7000.yaml").says(0, &["too large for `kubectl apply`", "--server-side"]);
    desk.run("check 8500.yaml").says(1, &["use at most 1000000", "RateLimitConsumer"]);
}

#[test]
fn explain_names_the_consumer_its_amounts_and_its_adjustments() {
    let block = adjustment(
        "unpaid",
        "limit: rate, key: [acme], action: Block, until: '2200-01-01T00:00:00Z'",
    );
    let desk = Desk::with(&[("a.yaml", &example()), ("b.yaml", &block)]);
    desk.run("explain -f a.yaml -f b.yaml / -H x-api-key:acme-key").says(
        0,
        &[
            "the consumer acme",
            "own amount, 600",
            "own amount, 50,000",
            "unpaid blocks this key until 2200",
        ],
    );
    desk.run("explain -f a.yaml -f b.yaml / -H x-api-key:globex-key")
        .says(0, &["limitFrom finds no amount"])
        .hides("unpaid");
}

#[test]
fn replay_follows_own_amounts_grants_and_local_midnight() {
    let grant = adjustment(
        "more",
        "limit: daily, key: [globex], action: Grant, amount: 2, period: '2027-01-05'",
    );
    let file = example().replace("limit: 1000", "limit: 1").replace("50000", "3") + &grant;
    let mut log = String::new();
    for time in ["2027-01-04T23:30:00+08:00", "2027-01-05T00:30:00+08:00"] {
        for key in ["acme-key", "globex-key"].repeat(5) {
            log += &format!("{{\"time\": \"{time}\", \"url\": \"/\", \"x-api-key\": \"{key}\"}}\n");
        }
    }
    let desk = Desk::with(&[("p.yaml", &file), ("log", &log)]);
    let report = desk.run("replay p.yaml log -o json").says(0, &[]).json();
    // Acme has 3 on each day, and Globex 1 and then 3.
    assert_eq!(report["refused"], 20 - 10, "{report}");
}

#[test]
fn a_fingerprint_given_as_a_secret_key_is_caught() {
    let limit = |name, source| json!({"name": name, "limit": 5, "per": "1d", "key": [source]});
    let limits = [
        limit("secret", json!({"header": "k"})),
        limit("public", json!({"header": "k", "reveal": true})),
    ];
    let policy = json!({"metadata": {"name": "api"}, "spec": {"selector": {}, "limits": limits}});
    let desk = Desk::with(&[("policy.json", &policy.to_string())]).with_kubectl("cat policy.json");
    let reset = |target| desk.run(&format!("reset {target} 12269c107ae3f95b --dry-run"));
    reset("api/secret --key").says(2, &["looks like a fingerprint; use --fingerprint"]);
    reset("api/secret --fingerprint").says(0, &["fingerprint:", "12269c107ae3f95b"]);
    reset("api/public --key").says(0, &["12269c107ae3f95b"]).hides("fingerprint");
}
