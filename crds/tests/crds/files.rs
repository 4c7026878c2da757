use headgate_crds::manifest::{self, Manifest};
use serde_json::{Value, json};

const CLEAN: &str = "\
apiVersion: headgate.dev/v1alpha1
kind: RateLimitPolicy
metadata:
  name: api
spec:
  selector: {}
  limits:
    - name: total
      limit: 100
      per: 1s
";

fn policies(bytes: impl AsRef<[u8]>) -> Result<Vec<Manifest>, String> {
    manifest::read(bytes.as_ref()).into_policies("f")
}

#[test]
fn every_way_of_saving_a_file_gives_the_same_policy() {
    let expected = policies(CLEAN).unwrap();
    let object: Value = serde_saphyr::from_str(CLEAN).unwrap();
    let others = "apiVersion: kuadrant.io/v1\nkind: RateLimitPolicy\n---\n# nothing\n---\napiVersion: v1\nkind: Service\n";
    for text in [
        CLEAN.replace('\n', "\r\n"),
        format!("\u{feff}{CLEAN}"),
        format!("---\n{others}---\n{CLEAN}---\n"),
        format!("{CLEAN}  ports:\nstatus: {{}}\n"),
        format!("{object:#}").replace("  ", "\t"),
        json!({"apiVersion": "v1", "kind": "List", "items": [object]}).to_string(),
    ] {
        assert_eq!(policies(&text).as_ref(), Ok(&expected), "{text}");
    }
    let utf16: Vec<u8> =
        format!("\u{feff}{CLEAN}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(policies(utf16), Ok(expected));
}

#[test]
fn a_finding_points_to_its_line() {
    for (text, start) in [
        (CLEAN.replace("per: 1s", "per: 1x"), "f:10: policy api: spec.limits[0].per: "),
        (CLEAN.replace("      per: 1s\n", ""), "f:8: policy api: spec.limits[0].per: "),
        (
            format!("kind: Service\n---\n---\n{}", CLEAN.replace("limit:", "limt:")),
            "f:12: policy api: spec.limits[0].limt",
        ),
        (format!("{CLEAN}mode: DryRun\n"), "f:11: policy api: mode: "),
        (CLEAN.replace("v1alpha1", "v1"), "f:1: policy api: apiVersion: "),
        (format!("{CLEAN}---\n{CLEAN}"), "f:15: policy api: metadata.name: "),
        (format!("{CLEAN}      per: 2s\n"), "f:11: file: "),
        ("kind: Service\n".into(), "f: holds no RateLimitPolicy"),
    ] {
        let message = policies(&text).unwrap_err();
        assert!(message.starts_with(start), "{message}");
    }
}
