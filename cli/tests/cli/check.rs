use serde_json::json;

use crate::support::{Desk, EXAMPLES, Outcome, policy};

const GOOD: &str = "limits: [{name: total, limit: 100, per: 1s}]";
const SERVICE: &str = "apiVersion: v1\nkind: Service\nmetadata: {name: api}\n";

#[test]
fn every_example_is_valid() {
    Outcome::of(Desk::with(&[]).command("check").arg(EXAMPLES)).says(0, &["is valid"]);
}

#[test]
fn a_problem_is_named_by_file_line_and_field_and_hides_no_other_file() {
    let bad = policy("limits:\n- name: total\n  limit: 2m\n  per: 1s");
    let desk =
        Desk::with(&[("bad.yaml", &format!("{SERVICE}---\n{bad}")), ("good.yaml", &policy(GOOD))]);
    desk.run("check bad.yaml -f good.yaml").says(
        1,
        &[
            "bad.yaml:12: policy api: spec.limits[0].limit:",
            "\"2M\"",
            "good.yaml: RateLimitPolicy api is valid",
        ],
    );
    let report = desk.run("check - -o json < bad.yaml").says(1, &[]).json();
    let problem = &report["problems"][0];
    assert_eq!(
        json!([report["valid"], problem["file"], problem["line"], problem["field"]]),
        json!([false, "<stdin>", 12, "spec.limits[0].limit"])
    );
    desk.run("check absent.yaml good.yaml").says(2, &["cannot read absent.yaml", "is valid"]);
}

#[test]
fn a_folder_is_read_as_kubectl_reads_it_and_finding_no_policy_is_a_failure() {
    let desk = Desk::with(&[
        ("deploy/service.yml", SERVICE),
        ("deploy/README.md", "not: [yaml"),
        ("deploy/limits/api.yaml", &policy(GOOD)),
    ]);
    desk.run("check deploy").says(1, &["no RateLimitPolicy", "-R"]);
    desk.run("check -R deploy").says(0, &["deploy/limits/api.yaml"]);
}

#[test]
fn escapes_in_a_file_or_its_name_stay_text() {
    let desk = Desk::with(&[("a\u{1b}[2J.yaml", &policy("\"\\e[2J\\u009b\": 1"))]);
    for format in ["text", "json", "yaml"] {
        desk.run(&format!("check . -o {format}")).says(1, &["[2J"]);
    }
}
