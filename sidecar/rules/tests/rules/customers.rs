//! Consumers, the amounts that they and claims bring, and keys as people write them.

use std::collections::BTreeMap;

use headgate_crds::{ConsumerProfile, KeyedConsumer, Selector};
use headgate_rules::{ConsumerSet, Policy, ineffective_settings};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::{Call, get, limit};

const JWT: &str = "jwt: {issuer: a, audiences: [b], jwksUrl: 'https://a.example'}";

fn sha256(key: &str) -> String {
    hex::encode(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, key.as_bytes()))
}

/// Its API key is its name.
fn consumer(name: &str, mut spec: Value) -> KeyedConsumer {
    spec["keySha256"] = json!([sha256(name)]);
    KeyedConsumer::parse(name, BTreeMap::new(), &spec).unwrap()
}

fn amount(policy: &Policy, call: &Call) -> Option<u64> {
    let key = call.test(policy).unwrap()[0];
    call.view(policy, |view| policy.rules[0].own_amount(key, view))
}

#[test]
fn a_consumers_own_amount_comes_before_its_label_and_needs_a_key_of_its_own() {
    let consumers = [
        consumer("own", json!({"limits": {"a": "2k"}, "labels": {"quota": "7", "team": "x"}})),
        consumer(
            "labelled",
            json!({"limits": {"other": 5}, "labels": {"quota": "1.5M", "team": "x"}}),
        ),
        consumer("garbled", json!({"labels": {"quota": "lots", "team": "x"}})),
    ];
    for (key, expected) in [
        ("{from: Consumer}", [Some(2000), Some(1_500_000), None, None]),
        ("{consumerLabel: team}", [Some(7), Some(1_500_000), None, None]),
        ("{header: absent}", [None; 4]),
    ] {
        let fields = format!("key: [{key}], limitFrom: {{consumerLabel: quota}}");
        let policy = limit(&fields, "consumerSelector: {}");
        policy.set_consumers(ConsumerSet::select(&consumers, &Selector::default()).into());
        let amounts = ["own", "labelled", "garbled", "stranger"]
            .map(|key| amount(&policy, &get("/").header("x-api-key", key)));
        assert_eq!(amounts, expected, "{key}");
    }
}

#[test]
fn a_claim_gives_an_amount_in_the_limits_unit_or_none() {
    let fields = "key: [{jwtClaim: sub}], limitFrom: {jwtClaim: plan.quota}";
    let prices = format!("{JWT}, llm: {{prices: [{{model: '*', input: 1, output: 1}}]}}");
    let (requests, money) = (limit(fields, JWT), limit(&format!("unit: Cost, {fields}"), &prices));
    for (policy, quota, expected) in [
        (&requests, json!(250), Some(250)),
        (&requests, json!("3k"), Some(3000)),
        (&requests, json!(0), Some(0)),
        (&requests, json!(-1), None),
        (&requests, json!({"a": 1}), None),
        (&requests, json!(null), None),
        (&money, json!(12.5), Some(12_500_000_000)),
        (&money, json!(3), Some(3_000_000_000)),
    ] {
        let call =
            Call { claims: Some(json!({"sub": "ada", "plan": {"quota": quota}})), ..get("/") };
        assert_eq!(amount(policy, &call), expected, "{quota}");
    }
}

#[test]
fn an_inline_consumer_keeps_its_key_and_shares_its_bucket_with_an_object_of_its_name() {
    let inline = format!(
        "consumers: [{{name: acme, keySha256: [{}]}}], consumerSelector: {{}}",
        sha256("thief")
    );
    let policy = limit("key: [{from: Consumer}]", &inline);
    let objects = [consumer("thief", json!({})), consumer("acme", json!({}))];
    policy.set_consumers(ConsumerSet::select(&objects, &Selector::default()).into());
    for key in ["thief", "acme"] {
        let buckets = get("/").header("x-api-key", key).test(&policy).unwrap();
        assert_eq!(buckets[0], policy.rules[0].bucket_of(&["acme".into()]));
    }
}

#[test]
fn an_override_that_can_never_match_is_named_with_its_fix() {
    let inline =
        format!("consumers: [{{name: acme, keySha256: [{}], labels: {{team: x}}}}]", sha256("k"));
    for (source, good, bad, fix) in [
        ("from: ServiceAccount", "shop/billing", "billing", "namespace/name"),
        (
            "from: ServiceAccount",
            "shop/billing",
            "system:serviceaccount:shop:billing",
            "namespace/name",
        ),
        ("from: Namespace", "shop", "shop/billing", "name alone"),
        ("from: ClientIP", "2001:db8::/64", "10.0.0.0/8", "clientCIDRs"),
        ("from: Host", "A.example:443", "https://a.example", "one host"),
        ("from: Consumer", "acme", "acne", "spec.consumers"),
        ("from: Consumer, orElse: {from: ClientIP}", "192.0.2.1", "acne", "spec.consumers"),
        ("consumerLabel: team", "x", "z", "spec.consumers"),
        ("header: k", "a b", "a ", "space"),
        ("query: k", "a", "", "empty"),
    ] {
        let overrides =
            format!("overrides: [{{key: ['{good}'], limit: 2}}, {{key: ['{bad}'], limit: 2}}]");
        let policy = limit(&format!("key: [{{{source}}}], {overrides}"), &inline);
        let [warning] = &ineffective_settings(&policy.spec)[..] else { panic!("{source}") };
        assert_eq!(warning.field, "spec.limits[0].overrides[1].key");
        assert!(warning.message.contains(fix), "{warning}");
    }
}

#[test]
fn parts_of_a_share_that_have_no_effect_are_warned_of() {
    let fields = |more: &str| -> Vec<String> {
        let warnings = ineffective_settings(&limit(more, "").spec);
        warnings.iter().map(|it| it.field.replace("spec.limits[0].share.", "")).collect()
    };
    let weights = "weights: [{key: [shop/billing], weight: 2}, {key: [billing], weight: 2}]";
    assert_eq!(
        fields(&format!("share: {{by: [{{from: ServiceAccount}}], {weights}}}")),
        ["weights[1].key"]
    );
    assert_eq!(fields("key: [{query: a}], share: {by: [{query: a, reveal: true}]}"), ["by"]);
    assert_eq!(fields("key: [{query: a}], share: {by: [{query: a}, {query: b}]}"), [""; 0]);
    let priorities = "{name: a, match: [{methods: [GET]}]},
                      {name: b, match: [{methods: [GET]}, {methods: [PUT]}]},
                      {name: c, match: [{methods: [PUT]}]}";
    assert_eq!(fields(&format!("share: {{priorities: [{priorities}]}}")), ["priorities[2]"]);
}

#[test]
fn overrides_do_not_change_the_revision_that_counts_belong_to() {
    let revision = |more| limit(&format!("key: [{{query: k}}], {more}"), "").rules[0].spec.revision;
    assert_eq!(revision(""), revision("overrides: [{key: [a], limit: 2}]"));
    assert_ne!(revision(""), revision("burst: 2"));
}

fn edit(set: &mut ConsumerSet, edits: &[(u8, Option<u8>)]) {
    for (key, name) in edits {
        set.set(
            &[*key; 32],
            name.map(|name| ConsumerProfile::from_text(&name.to_string())).as_ref(),
        );
    }
}

proptest! {
    #[test]
    fn the_difference_of_two_sets_is_exactly_the_keys_that_differ(
        first in prop::collection::vec((any::<u8>(), prop::option::of(0..3_u8)), 0..300),
        second in prop::collection::vec((any::<u8>(), prop::option::of(0..3_u8)), 0..30),
        is_related: bool,
    ) {
        let mut old = ConsumerSet::default();
        edit(&mut old, &first);
        let mut new = if is_related { old.clone() } else { ConsumerSet::default() };
        edit(&mut new, &second);
        let text = |set: &ConsumerSet, key| set.get(&[key; 32]).map(|it| it.as_text().to_owned());
        let differing = (0..=255).filter(|key| text(&old, *key) != text(&new, *key));
        let expected: Vec<_> = differing.map(|key| (key, text(&new, key))).collect();
        let changes = new.changes_since(Some(&old)).map(|(hash, text)| (hash[0], text.map(String::from)));
        let mut changes: Vec<_> = changes.collect();
        changes.sort();
        prop_assert_eq!(changes, expected);
        prop_assert_eq!(new.len(), (0..=255).filter_map(|key| text(&new, key)).count());
    }
}
