//! Conditions on a body, and batches.

use headgate_rules::{MAX_BATCH_CALLS, SHARED_KEY, UNCOUNTABLE, calls_in_long_body};
use proptest::prelude::*;

use super::*;

const TOOL_CALLS: &str = "match: [{body: [{name: method, exact: tools/call}]}]";

fn post(body: &str) -> Call {
    Call { method: "POST", body: body.into(), ..get("/") }
}

fn tool(name: impl std::fmt::Display) -> String {
    format!(r#"{{"method": "tools/call", "params": {{"name": "{name}"}}}}"#)
}

fn batch(calls: impl IntoIterator<Item = String>) -> Call {
    post(&format!("[{}]", calls.into_iter().collect::<Vec<_>>().join(",")))
}

fn per_tool() -> Policy {
    limit(&format!("{TOOL_CALLS}, key: [{{bodyField: params.name}}]"), "")
}

#[test]
fn a_body_meets_the_limit_if_any_app_could_read_it_so() {
    let matching = limit(TOOL_CALLS, "");
    let excepting = limit("except: [{body: [{name: method, exact: ping}]}]", "");
    for body in [
        r#"{"method": "tools/call"}"#,
        r#"{"\u006dethod": "tools\/call"}"#,
        r#"{"method": "ping", "METHOD": "tools/call"}"#,
        r#"{"method": "tools/call", "method": "ping"}"#,
        r#"{"\ud800": 1, "method": "tools/call"}"#,
        r#"{"method": "ping", "method": "\ud800"}"#,
        r#"{"method": "ping", "n": NaN}"#,
        r#"{"method": "ping"} {"method": "tools/call"}"#,
        r#"[{"method": "ping"}, {"method": "tools/call"}]"#,
        r#"[{"method": "ping"}] 1"#,
        "{\0\"\0m\0",
        "method=ping",
    ] {
        assert!(post(body).meets(&matching) && post(body).meets(&excepting), "{body}");
    }
    let ping = r#"{"method": "ping", "params": {"method": "tools/call"}}"#;
    for body in [ping.into(), format!("\u{feff} {ping}\r\n"), format!("[{ping}, {ping}]")] {
        let call = post(&body).header("content-type", "application/json; charset=\"UTF-8\"");
        assert_eq!(call.test(&matching), Err(Skip::Unmatched("body")), "{body}");
        assert_eq!(call.test(&excepting), Err(Skip::Excepted), "{body}");
    }
    for (name, value) in [("content-encoding", "br"), ("content-type", "text/json;charset=utf-7")] {
        let call = post(ping).header(name, value);
        assert!(call.meets(&matching) && call.meets(&excepting), "{value}");
    }
    for no_call in ["", "[]", "7", "[null, [1]]"] {
        assert!(!post(no_call).meets(&matching), "{no_call}");
    }
}

#[test]
fn values_of_every_type_can_be_matched() {
    for (condition, fitting, other) in [
        ("name: stream, exact: 'true'", r#"{"ſtream": true}"#, r#"{"stream": false}"#),
        (
            "name: a.b, regex: '^[0-9]{3,}$'",
            r#"{"a": {"b": 100}}"#,
            r#"{"a": {"b": 99}, "b": 100}"#,
        ),
        ("name: tools, present: true", r#"{"tools": [{}]}"#, r#"{"tools": null}"#),
        ("name: id, present: false", "{}", r#"{"id": 0}"#),
        ("name: a.b, prefix: X", r#"{"a": {"b": "Xy"}}"#, r#"{"a": "X"}"#),
    ] {
        let policy = limit(&format!("match: [{{body: [{{{condition}}}]}}]"), "");
        assert!(post(fitting).meets(&policy) && !post(other).meets(&policy), "{condition}");
    }
}

#[test]
fn all_parts_of_an_entry_must_hold_for_one_call() {
    let policy = limit(
        "match: [{body: [{name: a, exact: x}, {name: b, exact: x}]}, {path: {exact: /p}, body: [{name: c, exact: x}]}]",
        "",
    );
    assert!(!post(r#"[{"a": "x"}, {"b": "x"}, {"c": "x"}]"#).meets(&policy));
    assert!(post(r#"[{"a": "x", "b": "x"}]"#).meets(&policy));
    assert!(Call { target: "/p".into(), ..post(r#"{"c": "x"}"#) }.meets(&policy));
}

#[test]
fn a_batch_past_a_cap_is_still_charged_for_every_call() {
    let charges = |call: Call| call.test(&per_tool()).unwrap().charges().collect::<Vec<_>>();
    assert_eq!(charges(batch((0..64).map(tool))).len(), 64);
    assert_eq!(charges(batch((0..65).map(tool))), [(SHARED_KEY, 65)]);
    let own = post(&tool("a")).test(&per_tool()).unwrap()[0];
    assert_eq!(charges(batch(vec![tool("a"); MAX_BATCH_CALLS])), [(own, 1000)]);
    assert_eq!(charges(batch(vec![tool("a"); 10 * MAX_BATCH_CALLS])), [(SHARED_KEY, 10_000)]);
}

#[test]
fn a_body_that_cannot_be_read_is_charged_for_every_call_that_it_may_hold() {
    let calls = |call: Call| call.test(&limit(TOOL_CALLS, "")).unwrap().charges().next().unwrap().1;
    assert_eq!(calls(post(r#"{"a": {"b": NaN}}"#)), 1);
    assert_eq!(calls(post("[INFO] a line")), 1);
    for batch in [r#"[{"n": NaN}, {}, {}]"#, "\0[\0{\0}\0,\0{\0}\0,\0{\0}\0]", "/**/[{}, {}, {}]"] {
        assert_eq!(calls(post(batch)), 3, "{batch:?}");
    }
    assert_eq!(calls(post("{}").header("content-encoding", "gzip")), UNCOUNTABLE);
    for (start, count) in [(" {", 1), ("a=b", 1), ("\u{feff}\n[", UNCOUNTABLE), ("  ", UNCOUNTABLE)]
    {
        assert_eq!(calls_in_long_body(start.as_bytes(), &Default::default()), count, "{start:?}");
    }
}

#[test]
fn nesting_of_any_depth_is_read() {
    let deep =
        format!(r#"{{"a": {}{}, "method": "ping"}}"#, "[".repeat(200_000), "]".repeat(200_000));
    assert!(!post(&deep).meets(&per_tool()));
    assert!(!batch([deep]).meets(&per_tool()));
}

proptest! {
    #[test]
    fn a_batch_is_charged_as_its_calls_would_be_one_by_one(tools in prop::collection::vec(0..6, 0..40)) {
        let policy = per_tool();
        let calls = tools.iter().map(|name| if *name == 0 { r#"{"method": "ping"}"#.into() } else { tool(name) });
        let mut apart: Vec<_> = calls.clone().flat_map(|call| post(&call).test(&policy).unwrap_or_default().to_vec()).collect();
        let buckets = batch(calls).test(&policy).unwrap_or_default();
        let mut together: Vec<_> = buckets.charges().flat_map(|(key, calls)| vec![key; calls as usize]).collect();
        apart.sort();
        together.sort();
        prop_assert_eq!(apart.len(), tools.iter().filter(|name| **name > 0).count());
        prop_assert_eq!(apart, together);
    }
}
