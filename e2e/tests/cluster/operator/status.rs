//! What status says of traffic.

use std::thread::sleep;
use std::time::Duration;

use super::{KILLABLE, kill_sidecar, name, wait_for_counts, wait_for_reason};
use crate::harness::{Test, ensure, eventually, items, load, text};

fn per_key(mode: &str, limit: u64) -> String {
    let key = "key: [{header: x-api-key}]";
    format!("{{mode: {mode}, limits: [{{name: per-key, limit: {limit}, per: 1y, {key}}}]}}")
}

/// Sends 25 requests with one key and 8 with another, and returns how many were refused.
fn replay(test: &Test, round: u32) -> u64 {
    let send = |key, count| {
        load(&format!("{} --count {count} --header x-api-key:sk-{key}-{round}", test.url("api")))
    };
    send("heavy", 25).refused + send("light", 8).refused
}

#[test]
fn a_dry_run_suggests_the_smallest_limit_that_refuses_none() {
    let test = Test::start("suggest");
    test.deploy("api", 3);
    let gate =
        |wait| test.kubectl(&format!("wait hrlp/api --for condition=WouldLimit=false {wait}"));
    test.program("api", &per_key("DryRun", 10));
    gate("--timeout 1s").refusal();

    assert_eq!(replay(&test, 1), 0);
    let limit = wait_for_counts(&test, "api", "{allowed: 18, wouldRefuse: 15, suggestedLimit: 25}");
    let [top] = items(&limit["topKeys"]) else { panic!("one key is over the limit: {limit}") };
    assert_eq!(top["refused"], 15);
    let message = test.wait_for_condition("api", "WouldLimit", "True");
    assert!(
        message.starts_with("per-key would have refused 15 of 33 requests (45.5%)"),
        "{message}"
    );
    assert!(message.contains(text(&top["key"])) && message.contains("limit 25"), "{message}");
    gate("--timeout 1s").refusal();
    let table = test.kubectl("get hrlp --no-headers").ok();
    let row: Vec<_> = table.split_whitespace().take(7).collect();
    assert_eq!(row, ["api", "DryRun", "True", "True", "3/3", "0", "15"]);
    let described = eventually("the event", || {
        ensure(test.kubectl("describe hrlp api").ok(), |all| all.contains("WouldLimit is True"))
    });
    assert!(!described.contains("sk-"), "{described}");

    test.program("api", &per_key("DryRun", 25));
    gate("--timeout 1s").refusal();
    replay(&test, 2);
    wait_for_counts(&test, "api", "{allowed: 33, wouldRefuse: 0}");
    gate("--timeout 60s").ok();

    test.program("api", &per_key("Enforce", 25));
    assert_eq!(replay(&test, 3), 0);
    test.program("api", &per_key("Enforce", 20));
    assert!(replay(&test, 4) > 0);
}

#[test]
fn counts_outlive_their_pods_and_an_idle_policy_is_not_written() {
    let test = Test::start("counts");
    test.deploy_with("api", 2, KILLABLE);
    test.program("api", "limits: [{name: total, limit: 1000, per: 1h}]");
    let send = || load(&format!("{} --count 20", test.pod_urls("api").join(" ")));
    send();
    wait_for_counts(&test, "api", "allowed: 20");
    let pods = test.pods("api");
    kill_sidecar(&test, name(&pods[0]));
    // No pause: what this pod has not reported yet must go out with its last report.
    send();
    test.kubectl(&format!("delete pod {}", name(&pods[1]))).ok();
    test.wait_for_rollout("api");
    send();
    wait_for_counts(&test, "api", "allowed: 60");

    wait_for_reason(&test, "api", "Synced", "Synced");
    let version = || test.get("hrlp api")["metadata"]["resourceVersion"].take();
    eventually("status to rest for two of its periods", || {
        let before = version();
        sleep(Duration::from_secs(11));
        ensure(version(), |after| *after == before)
    });
    wait_for_counts(&test, "api", "allowed: 60");
}

#[test]
fn a_policy_that_misses_its_aim_gets_a_warning_until_it_is_fixed() {
    let test = Test::start("warning");
    test.deploy("api", 1);
    let send =
        || load(&format!("{} --count 20 --header x-forwarded-for:192.0.2.7", test.url("api")));
    let limits = |key| format!("limits: [{{name: a, limit: 100, per: 1s, key: [{key}]}}]");

    test.program("api", &limits("{header: x-api-kye}"));
    send();
    wait_for_reason(&test, "api", "Warning", "MissingKey");

    test.program("api", &limits("{from: ClientIP}"));
    send();
    assert!(
        wait_for_reason(&test, "api", "Warning", "SharedClientAddress").contains("trustedHops")
    );

    test.program("api", &format!("trustedHops: 1\n{}", limits("{from: ClientIP}")));
    send();
    wait_for_counts(&test, "api", "allowed: 40");
    test.condition("api", "Warning").unwrap_err();

    let (namespace, pods) = (&test.namespace, test.pods("api"));
    let over_tls = format!("namespaces/{namespace}/pods/https:{}:8443/proxy/", name(&pods[0]));
    test.kubectl(&format!("get --raw /api/v1/{over_tls}")).ok();
    assert!(wait_for_reason(&test, "api", "Warning", "TLSPort").contains("8443"));
}
