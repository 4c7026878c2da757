//! Life with the leader gone, and with no operator at all.

use serde_json::json;

use super::{Restore, in_release, stop_operator};
use crate::harness::{Background, Test, ensure, eventually, kubectl, load, pod, policy};
use crate::operator::{KILLABLE, kill_sidecar, leader, name, wait_for_counts, wait_for_reason};

fn per_key(limit: u32) -> String {
    format!("limits: [{{name: per-key, limit: {limit}, per: 1y, key: [{{header: key}}]}}]")
}

#[test]
fn limits_and_counts_hold_while_the_leader_is_killed_or_loses_its_lease() {
    let test = Test::alone("failover");
    test.deploy("api", 2);
    test.program("api", &per_key(30));
    let traffic = Background::start(&format!("{} --rate 20 --header key:a", test.url("api")));
    wait_for_counts(&test, "api", "allowed: 30");

    let first = eventually("a leader", leader);
    in_release(&format!("delete pod {first} --force --grace-period 0")).ok();
    eventually("another leader", || ensure(leader()?, |leader| *leader != first));
    // Only a new leader with both sidecars' streams can report on this edit.
    test.program("api", &format!("whenIsolated: Share\n{}", per_key(30)));

    // As when the leader's node dies: nobody frees the Lease.
    let taken = json!({"spec": {"holderIdentity": "gone"}});
    in_release(&format!("patch lease headgate --type merge --patch {taken}")).ok();
    eventually("the Lease to lapse", || ensure(leader()?, |leader| leader != "gone"));
    test.program("api", &per_key(30));

    let tally = traffic.stop();
    assert_eq!(tally.admitted, 30);
    let limit =
        wait_for_counts(&test, "api", &format!("{{allowed: 30, refused: {}}}", tally.refused));
    // One entry: the key kept its fingerprint under each leader.
    assert_eq!(limit["topKeys"].as_array().unwrap().len(), 1, "{limit}");
    in_release("rollout status deployment headgate --timeout 90s").ok();
}

#[test]
fn with_no_operator_limits_hold_and_its_successor_knows_the_last_good_spec() {
    let test = Test::alone("outage");
    test.deploy_with("api", 2, KILLABLE);
    test.program("api", &per_key(10));
    let spend = |key: &str, count: u32| {
        load(&format!("{} --count {count} --header key:{key}", test.pod_urls("api").join(" ")))
            .admitted
    };
    assert_eq!(spend("a", 4), 4);
    wait_for_counts(&test, "api", "allowed: 4");

    let restore = Restore("");
    let steady = Background::start(&format!("{} --rate 10 --header key:b", test.url("api")));
    stop_operator();
    let steady = steady.stop();
    let unlimited = "metadata: {labels: {headgate.dev/inject: disabled}}";
    test.apply(pod("unrelated", unlimited));
    let late = pod("late", "metadata: {labels: {app: api}}");
    assert!(test.try_apply(&late).refusal().contains("inject.headgate.dev"));
    assert!(
        test.try_apply(policy("api", &per_key(99))).refusal().contains("validate.headgate.dev")
    );

    kill_sidecar(&test, name(&test.pods("api")[0]));
    assert_eq!(spend("a", 20), 6);

    for kind in ["mutating", "validating"] {
        let ignore = json!([{"op": "add", "path": "/webhooks/0/failurePolicy", "value": "Ignore"}]);
        kubectl(&format!("patch {kind}webhookconfiguration headgate --type json --patch {ignore}"))
            .ok();
    }
    eventually("pods to be let in", || test.try_apply(&late).result());
    let mistake = policy("api", &format!("mdoe: DryRun\n{}", per_key(99)));
    eventually("policies to be let in", || test.try_apply(&mistake).result());
    drop(restore);

    let message = wait_for_reason(&test, "api", "Stalled", "Invalid");
    assert!(
        message.contains("mdoe") && message.contains("generation 1 stays in force"),
        "{message}"
    );
    eventually("the pod without a sidecar to show", || {
        ensure(test.wait_for_condition("api", "Programmed", "False"), |message| {
            message.starts_with("2 of 3 pods have generation 1") && message.contains("/late")
        })
    });
    // What the killed sidecar had not reported is lost; the rest of the outage is counted.
    let counted = eventually("the outage's requests", || {
        let allowed = test.get("hrlp api")["status"]["limits"][0]["allowed"].as_u64();
        ensure(allowed.unwrap_or_default(), |allowed| *allowed >= 10)
    });
    assert!(counted <= 10 + steady.admitted);

    test.kubectl("delete pod late --wait=false").ok();
    test.kubectl("rollout restart deployment api").ok();
    test.wait_for_rollout("api");
    assert_eq!((spend("a", 4), spend("c", 20)), (0, 10));
}
