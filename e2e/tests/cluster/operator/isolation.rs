//! What a pod can get from the operator, and tell it, when its sidecar is not ours.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use headgate_crds::PolicySpec;
use headgate_proto::control::{LimitReport, PolicyReport, Report};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use serde_json::Value;
use tokio::runtime::Runtime;
use tonic::{Code, Status};

use super::synthetic::{Sidecar, pod_with_stand_in, roots};
use super::{admitted, leader, quota, wait_for_counts, wait_for_reason};
use crate::harness::{Test, eventually, kubectl, pod, policy, text};

/// A port-forward to the leader, which also works on a cluster whose pods this machine cannot reach.
struct Leader {
    forward: Child,
    address: String,
    runtime: Runtime,
}

impl Leader {
    fn reach() -> Self {
        let mut forward = Command::new("kubectl")
            .args(["--kubeconfig", &std::env::var("E2E_KUBECONFIG").unwrap()])
            .args(["--namespace", "headgate", "port-forward", "--address", "127.0.0.1"])
            .args([&eventually("a leader", leader), ":4744"])
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut line = String::new();
        BufReader::new(forward.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        let address = line.split(' ').nth(2).unwrap().into();
        Self { forward, address, runtime: Runtime::new().unwrap() }
    }

    fn follow(&self, token: &str) -> Result<Sidecar, Status> {
        self.runtime.block_on(async {
            let mut sidecar = Sidecar::connect(&self.address, &roots(), token).await?;
            sidecar.next_config().await.map(|()| sidecar)
        })
    }
}

impl Drop for Leader {
    fn drop(&mut self) {
        let _ = self.forward.kill().and_then(|()| self.forward.wait());
    }
}

fn token(test: &Test, flags: &str) -> String {
    test.kubectl(&format!("create token default {flags}")).ok()
}

fn bound_to(pod: &str) -> String {
    format!("--bound-object-kind Pod --bound-object-name {pod}")
}

fn sidecar_token(test: &Test, pod: &str) -> String {
    token(test, &format!("--audience headgate.dev {}", bound_to(pod)))
}

fn uid(object: &Value) -> &str {
    text(&object["metadata"]["uid"])
}

#[test]
fn a_pod_gets_only_its_own_config_and_identity_and_reports_only_on_its_own_policies() {
    let test = Test::start("isolation");
    test.deploy("api", 1);
    test.program("api", &quota(10));
    test.apply(pod_with_stand_in("guest", "guest"));
    test.apply(pod("plain", "metadata: {labels: {headgate.dev/inject: disabled}}"));
    test.apply(policy("guest", &quota(10)));
    test.wait_for_condition("guest", "Accepted", "True");

    for (token, code) in [
        ("nonsense".into(), Code::Unauthenticated),
        // What is mounted in every app container.
        (token(&test, &bound_to("guest")), Code::Unauthenticated),
        (token(&test, "--audience headgate.dev"), Code::Unauthenticated),
        (sidecar_token(&test, "plain"), Code::PermissionDenied),
    ] {
        assert_eq!(Leader::reach().follow(&token).err().map(|status| status.code()), Some(code));
    }

    let leader = Leader::reach();
    let guest = leader.follow(&sidecar_token(&test, "guest")).unwrap();
    assert_eq!(guest.policies.values().map(|p| &p.name).collect::<Vec<_>>(), ["guest"]);
    let certificate =
        CertificateDer::from_pem_slice(guest.identity.certificate.as_bytes()).unwrap();
    let certificate = rustls::server::ParsedCertificate::try_from(&certificate).unwrap();
    let is_named = |name: String| {
        rustls::client::verify_server_name(&certificate, &name.try_into().unwrap()).is_ok()
    };
    assert!(is_named(format!("{}.pod.headgate", uid(&test.get("pod guest")))));
    assert!(!is_named(format!("{}.pod.headgate", uid(&test.pods("api")[0]))));
    assert!(!is_named("headgate.headgate.svc".into()));

    let claim = |name| {
        let policy = test.get(&format!("hrlp {name}"));
        let spec: PolicySpec = serde_json::from_value(policy["spec"].clone()).unwrap();
        let revision = spec.revision(&spec.limits[0]);
        let limit =
            LimitReport { name: "quota".into(), revision, allowed: 7, ..Default::default() };
        PolicyReport {
            uid: uid(&policy).into(),
            generation: 1,
            limits: vec![limit],
            ..Default::default()
        }
    };
    let report = Report { policies: vec![claim("api"), claim("guest")], ..Report::default() };
    guest.reports.blocking_send(report).unwrap();
    wait_for_counts(&test, "guest", "allowed: 7");
    assert_eq!(admitted(&test.url("api"), 2), 2);
    wait_for_counts(&test, "api", "allowed: 2");
}

#[test]
fn status_shows_the_one_sidecar_of_three_that_refuses_a_generation() {
    let test = Test::start("refuses");
    test.apply(policy("api", &quota(10)));
    wait_for_reason(&test, "api", "Programmed", "NoPods");
    test.apply(pod_with_stand_in("older", "api"));
    test.kubectl("wait pod older --for condition=Ready --timeout 90s").ok();
    test.deploy("api", 2);
    let leader = Leader::reach();
    let older = leader.follow(&sidecar_token(&test, "older")).unwrap();
    test.apply(policy("api", &quota(20)));
    let refusal = PolicyReport {
        uid: uid(&test.get("hrlp api")).into(),
        generation: 1,
        error: "spec.ramp: unknown field".into(),
        ..PolicyReport::default()
    };
    older.reports.blocking_send(Report { policies: vec![refusal], ..Report::default() }).unwrap();

    let message = wait_for_reason(&test, "api", "Programmed", "SidecarRefused");
    assert!(message.contains("/older refused it: spec.ramp: unknown field"), "{message}");
    test.kubectl("wait hrlp/api --for jsonpath={.status.sidecars}=2/3 --timeout 60s").ok();
    // The stand-in does not gossip either.
    assert!(wait_for_reason(&test, "api", "Synced", "PeersSilent").contains("/older"));
}

#[test]
fn the_operator_may_not_read_other_secrets_or_change_workloads() {
    let test = Test::start("rbac");
    let may = |what: &str| {
        kubectl(&format!("auth can-i {what} --as system:serviceaccount:headgate:headgate"))
            .succeeded
    };
    assert!(may("get secret/headgate-ca --namespace headgate"));
    for what in ["list secrets", "get configmaps", "create pods", "patch pods", "patch hrlp"] {
        assert!(!may(&format!("{what} --namespace {}", test.namespace)), "{what}");
    }
    assert!(!may("list secrets --namespace headgate"));
    assert!(!may("patch mutatingwebhookconfigurations/another"));
}
