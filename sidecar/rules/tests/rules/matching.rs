use headgate_rules::Skip;
use proptest::prelude::*;
use serde_json::json;

use crate::{Call, get, limit, policy};

#[test]
fn every_spelling_of_a_path_meets_its_limit() {
    let spellings = [
        "/login",
        "/LOGIN",
        "/login/",
        "//login",
        "/x/../login",
        "/./login",
        "/%6cogin",
        "/%256cogin",
        "/login;a",
        "/login?a=1",
        "/x/..;/login",
        "/x%2f..%2flogin",
        "/x/%2e%2e/login",
        "/x%5c..%5clogin",
        "/../login",
        "/login%00",
        "http://app/login",
    ];
    for kind in ["exact: /login", "prefix: /Login/", "regex: '^/login$'"] {
        let policy = limit(&format!("match: [{{path: {{{kind}}}}}]"), "");
        for path in spellings {
            assert!(get(path).meets(&policy), "{path} dodges {kind}");
        }
        for path in ["/", "/logins", "/a/login", "/x?/login"] {
            assert_eq!(
                get(path).test(&policy),
                Err(Skip::Unmatched("path")),
                "{path} meets {kind}"
            );
        }
    }
}

#[test]
fn an_exception_needs_every_reading_to_fit() {
    let policy =
        limit("except: [{path: {prefix: /static}}, {headers: [{name: x-kind, exact: inner}]}]", "");
    assert!(!get("/static/a.css").meets(&policy));
    assert!(get("/static/../login").meets(&policy));
    assert!(get("/login/../static").meets(&policy));
    assert!(!get("/").header("x-kind", "inner").meets(&policy));
    assert!(get("/").header("x-kind", "inner").header("x-kind", "outer").meets(&policy));
}

#[test]
fn all_parts_of_an_entry_must_hold() {
    let policy = limit(
        "match: [{methods: [post], host: {exact: Shop.Example}, query: [{name: v, prefix: '2'}], clientCIDRs: [192.0.2.0/24],
                  headers: [{name: x-app, regex: '^i.s$'}, {name: x-inner, present: false}]}]",
        "",
    );
    let call = |target| {
        Call { method: "POST", ..get(target) }
            .header("host", "SHOP.example.:8080")
            .header("x_app", "ios")
    };
    assert!(call("/?v=1&%76=2.1").meets(&policy));
    for (other, field) in [
        (Call { method: "GET", ..call("/?v=2") }, "methods"),
        (call("/?v=1"), "query"),
        (call("/?v=2").header("x-inner", ""), "headers"),
        (Call { peer: "198.51.100.1", ..call("/?v=2") }, "clientCIDRs"),
        (Call { method: "POST", ..get("/") }.header("host", "shop.example.org"), "host"),
    ] {
        assert_eq!(other.test(&policy), Err(Skip::Unmatched(field)));
    }
}

#[test]
fn any_element_of_a_claim_may_fit() {
    let policy = limit(
        "match: [{authenticated: true, jwtClaims: [{name: realm.roles, exact: admin}, {name: 'https://a.example/tier', exact: '2'}]}]",
        "jwt: {issuer: a, audiences: [b], jwksUrl: 'https://a.example'}",
    );
    let with_roles = |roles| Call {
        claims: Some(json!({"realm": {"roles": roles}, "https://a.example/tier": 2})),
        ..get("/")
    };
    assert!(with_roles(json!(["user", "admin"])).meets(&policy));
    assert!(!with_roles(json!(["user"])).meets(&policy));
    assert!(!get("/").meets(&policy));
}

#[test]
fn an_odd_spelling_never_reaches_a_better_tier() {
    let policy = policy(
        "shedding: {maxInFlight: 10, tiers: [{name: pay, match: [{path: {prefix: /pay}}], shedAtPercent: 100}, {name: rest, shedAtPercent: 50}]}",
    );
    let tier = |path| get(path).view(&policy, |view| policy.tier(view).unwrap().name.clone());
    assert_eq!([tier("/pay/1"), tier("/list"), tier("/pay/../list")], ["pay", "rest", "rest"]);
}

proptest! {
    #[test]
    fn no_path_panics_and_noise_before_one_does_not_hide_it(path in "(/|\\.|;|%|2e|2f|5c|ff|c3|a|\\\\){0,12}", noise in "(/|/\\.|/a/\\.\\.|/a;b/%2e%2E){0,5}") {
        let policy = limit("match: [{path: {prefix: /login}}], key: [{from: Path}]", "");
        get(&format!("/{path}")).meets(&policy);
        prop_assert_eq!(get(&format!("{noise}/login")).test(&policy), get("/login").test(&policy));
    }
}
