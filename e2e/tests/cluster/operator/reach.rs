//! Which pods a policy reaches, and which policies reach them.

use super::{ClusterPolicy, admitted, quota, wait_for_reason};
use crate::harness::{Test, helm, kubectl, policy};

#[test]
fn a_cluster_policy_is_one_limit_across_namespaces_that_a_tenant_cannot_loosen() {
    let test = Test::start("cluster");
    let (other, outside) = (test.sibling("other"), test.sibling("outside"));
    std::thread::scope(|threads| {
        for test in [&test, &other, &outside] {
            threads.spawn(|| test.deploy("api", 1));
        }
    });
    let shared = ClusterPolicy::apply(&test, &[&other], &quota(10));
    shared.wait_for_status("both sidecars", |status| status["sidecars"] == "2/2");
    other.program("api", &format!("{{mode: DryRun, {}}}", quota(1000)));
    assert_eq!(admitted(&test.url("api"), 6), 6);
    assert_eq!(admitted(&other.url("api"), 20), 4);
    assert_eq!(admitted(&outside.url("api"), 20), 20);
    shared.wait_for_status("the refusals", |status| status["refused"] == 16);

    other.kubectl("create rolebinding tenant --clusterrole admin --user tenant").ok();
    other.kubectl("--as tenant delete hrlp api").ok();
    let refusal = kubectl(&format!("--as tenant delete chrlp {}", shared.0)).refusal();
    assert!(refusal.contains("forbidden"), "{refusal}");
}

#[test]
fn one_policy_owns_an_egress_name_and_the_next_takes_over_when_it_goes() {
    let test = Test::start("owner");
    test.deploy("api", 1);
    let egress = |credential| {
        let target = format!("{{name: main, url: 'http://provider.e2e-client', {credential}}}");
        format!(
            "{{selector: {{matchLabels: {{app: api}}}}, egress: {{name: llm, targets: [{target}]}}}}"
        )
    };
    test.program("first", &egress(""));
    test.apply(policy("second", &egress("credential: {secretRef: {name: key, key: token}}")));
    let message = wait_for_reason(&test, "second", "Accepted", "Conflicted");
    assert!(message.contains("/first owns the egress name llm"), "{message}");
    test.wait_for_condition("second", "Stalled", "True");

    let platform = ClusterPolicy::apply(&test, &[], &egress(""));
    let message = wait_for_reason(&test, "first", "Accepted", "Conflicted");
    assert!(message.starts_with("ClusterRateLimitPolicy"), "{message}");

    drop(platform);
    test.kubectl("delete hrlp first").ok();
    let message = wait_for_reason(&test, "second", "Programmed", "CredentialUnavailable");
    assert!(message.contains("secretNamespaces"), "{message}");
}

#[test]
fn a_misspelt_or_misplaced_field_cannot_slip_past_the_operator() {
    let test = Test::start("helm");
    let mut typo = policy("api", &format!("{{mdoe: DryRun, {}}}", quota(1)));
    typo["metadata"]["namespace"] = test.namespace.clone().into();
    let chart = tempfile::tempdir().unwrap();
    let write = |file, text: &str| std::fs::write(chart.path().join(file), text).unwrap();
    std::fs::create_dir(chart.path().join("templates")).unwrap();
    write("Chart.yaml", "{apiVersion: v2, name: typo, version: 1.0.0}");
    write("templates/policy.yaml", &serde_saphyr::to_string(&typo).unwrap());

    let release = &test.namespace;
    let install =
        helm(&format!("install {release} {} --server-side=false", chart.path().display()));
    helm(&format!("uninstall {release}"));
    let message = install.refusal();
    assert!(message.contains("denied the request") && message.contains("spec.mdoe"), "{message}");

    let mut outdented = policy("api", &quota(1));
    outdented["mode"] = "DryRun".into();
    let message = test.try_apply(outdented).refusal();
    assert!(message.contains("mode: is not a field of the resource"), "{message}");
}
