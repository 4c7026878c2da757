//! Certificates, the CA and the webhooks' trust in it.

use serde_json::{Value, json};

use super::{Restore, in_release, stop_operator, upgrade};
use crate::harness::{Background, Test, ensure, eventually, kubectl, kubectl_with, pod};
use crate::operator::admitted;
use crate::operator::synthetic::roots;

const USUAL: &str =
    "--set operator.caLifetimeSeconds=157680000 --set operator.certificateLifetimeSeconds=259200";
/// A successor signs after 20 s, and the first CA goes 15 s later.
const SHORT: &str =
    "--set operator.caLifetimeSeconds=80 --set operator.certificateLifetimeSeconds=15";

/// Goes through admission as any pod does, but stores nothing.
fn try_to_inject(test: &Test) -> Result<String, String> {
    let create = ["--namespace", &test.namespace, "create", "--dry-run=server", "-o=json", "-f=-"];
    let created = kubectl_with(&create, &pod("probe", "{}").to_string()).result()?;
    ensure(created, |pod| pod.contains("headgate-sidecar"))
}

#[test]
fn the_ca_rotates_through_an_upgrade_with_no_failed_request_or_injection() {
    let test = Test::alone("rotation");
    test.deploy("api", 2);
    test.program("api", "limits: [{name: a, limit: 9, per: 1y, key: [{from: Path}]}]");
    let first = roots();
    let restore = Restore(USUAL);
    let traffic = Background::start(&format!("{} --rate 10", test.url("api")));

    std::thread::scope(|threads| {
        let upgrade = threads.spawn(|| upgrade(SHORT).ok());
        while !upgrade.is_finished() {
            try_to_inject(&test).unwrap();
        }
    });
    eventually("the first CA to be retired", || {
        try_to_inject(&test).unwrap();
        ensure(roots(), |roots| !roots.contains(&first))
    });

    // A new pod knows only the new CA, and the old pods' first certificates are from the old one.
    test.kubectl("scale deployment api --replicas 3").ok();
    test.wait_for_rollout("api");
    let new: Vec<_> = test.pod_urls("api").iter().map(|pod| format!("{pod}/new")).collect();
    assert_eq!(admitted(&new.join(" "), 30), 9);
    test.wait_for_condition("api", "Synced", "True");
    assert_eq!(traffic.stop().admitted, 9);

    // Starts the next test on a long-lived CA, in the way that one replaces a leaked CA.
    let rotated = roots();
    stop_operator();
    in_release("delete secret headgate-ca").ok();
    drop(restore);
    assert!(!rotated.contains(&roots()));
    eventually("injection under the new CA", || try_to_inject(&test));
}

#[test]
fn a_lost_ca_bundle_or_secret_is_put_back() {
    let test = Test::alone("repair");
    let before = roots();
    in_release("delete secret headgate-ca").ok();
    eventually("the Secret", || in_release("get secret headgate-ca").result());
    assert_eq!(roots(), before);

    let configuration = "mutatingwebhookconfiguration headgate";
    let bundle = || {
        let mut found: Value = kubectl(&format!("get {configuration} --output json")).json();
        found["webhooks"][0]["clientConfig"]["caBundle"].take()
    };
    let before = bundle();
    let remove = json!([{"op": "remove", "path": "/webhooks/0/clientConfig/caBundle"}]);
    kubectl(&format!("patch {configuration} --type json --patch {remove}")).ok();
    eventually("the caBundle", || ensure(bundle(), |bundle| *bundle == before));
    eventually("injection", || try_to_inject(&test));
}
