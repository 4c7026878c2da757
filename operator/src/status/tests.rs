use headgate_crds::Quantity;
use headgate_crds::pod::{self, Capture, PodPlan};
use headgate_proto::control::{KeyCount, LimitReport};
use serde_json::{Value, json};

use super::*;
use crate::api_time::to_api;
use crate::index::tests::{egress, key, labels, pod, spec};
use crate::index::{NetworkPolicy, Pod, Service};

/// The policy `shop/p`, and the pods `a`, `b` and `c`, which acknowledge each valid edit.
struct World {
    index: Index,
    acks: HashMap<Uid, Ack>,
    counts: PolicyCounts,
    now: Timestamp,
    status: PolicyStatus,
}

impl World {
    fn new(fields: Value) -> Self {
        let mut world = Self {
            index: Index::example(),
            acks: HashMap::new(),
            counts: PolicyCounts::default(),
            now: "2027-01-02T10:00:30Z".parse().unwrap(),
            status: PolicyStatus::default(),
        };
        for name in ["a", "b", "c"] {
            world.index.add(pod("shop", name));
        }
        world.edit(fields);
        world
    }

    fn edit(&mut self, fields: Value) {
        self.index.apply("shop", "p", spec(fields));
        let good = self.index.policy("p").unwrap().last_good.clone().unwrap();
        self.counts.follow(&good.spec, self.now);
        let ack = Ack { generation: good.generation, ..Ack::default() };
        self.acks = ["a", "b", "c"].map(|name| (name.into(), ack.clone())).into();
    }

    fn ack(&mut self, pod: &str) -> &mut Ack {
        self.acks.get_mut(pod).unwrap()
    }

    /// Counts for the policy's first limit.
    fn count(&mut self, pod: &str, boot: u64, report: LimitReport) {
        let spec = &self.index.policy("p").unwrap().last_good.as_ref().unwrap().spec;
        let (name, revision) = (spec.limits[0].name.clone(), spec.revision(&spec.limits[0]));
        self.counts.record(pod, boot, &LimitReport { name, revision, ..report });
    }

    fn status(&mut self) -> PolicyStatus {
        let facts = Facts {
            index: &self.index,
            entry: self.index.policy("p").unwrap(),
            acks: &self.acks,
            is_reporting: &|_| true,
            counts: &self.counts,
            ledger: Default::default(),
            now: self.now,
        };
        self.status = status(&facts, &self.status);
        self.status.clone()
    }

    /// `Status Reason: message`, or empty if the condition is absent.
    fn condition(&mut self, name: &str) -> String {
        let found = self.status().conditions.into_iter().find(|found| found.type_ == name);
        found.map(|c| format!("{} {}: {}", c.status, c.reason, c.message)).unwrap_or_default()
    }

    #[track_caller]
    fn expect(&mut self, name: &str, start: &str) {
        let condition = self.condition(name);
        assert!(condition.starts_with(start), "{condition}");
    }
}

fn allowed(allowed: u64) -> LimitReport {
    LimitReport { allowed, ..LimitReport::default() }
}

fn per_key(mode: &str, limit: u32, source: Value) -> Value {
    let limit = json!({"name": "per-key", "limit": limit, "per": "1s", "key": [source]});
    json!({"mode": mode, "limits": [limit]})
}

fn by_header(mode: &str, limit: u32) -> Value {
    per_key(mode, limit, json!({"header": "x-api-key"}))
}

#[test]
fn a_healthy_policy_has_three_true_conditions_and_time_alone_changes_nothing() {
    let mut world = World::new(json!({}));
    let first = world.status();
    let conditions: Vec<_> = first.conditions.iter().map(|c| (&*c.type_, &*c.status)).collect();
    assert_eq!(conditions, [("Accepted", "True"), ("Programmed", "True"), ("Synced", "True")]);
    world.now += jiff::SignedDuration::from_hours(1);
    assert_eq!(world.status(), first);
    assert_eq!(transitions(&first, &world.status).count(), 0);
}

#[test]
fn a_sidecar_that_refuses_the_spec_is_named_with_its_error() {
    let mut world = World::new(json!({}));
    world.edit(json!({"mode": "Enforce"}));
    *world.ack("b") = Ack { generation: 1, error: "unknown field `x`".into(), ..Ack::default() };
    assert_eq!(
        world.condition("Programmed"),
        "False SidecarRefused: 2 of 3 pods have generation 2; shop/b refused it: unknown field `x`"
    );
    assert_eq!(world.status().sidecars.unwrap(), "2/3");
}

#[test]
fn programmed_is_unknown_with_no_pods_and_false_until_all_have_answered() {
    let mut world = World::new(json!({"selector": {"matchLabels": {"app": "none"}}}));
    world.expect("Programmed", "Unknown NoPods");
    world.edit(json!({}));
    world.index.add(Pod { is_running: false, ..pod("shop", "d") });
    world.expect("Programmed", "True");
    world.index.add(pod("shop", "d"));
    world.expect("Programmed", "False AwaitingSidecars: 3 of 4");
    world.expect("Synced", "Unknown NotReporting: no report from shop/d");
}

#[test]
fn status_stays_small_however_many_pods_lack_a_sidecar() {
    let mut world = World::new(json!({}));
    for number in 0..500 {
        world.index.add(Pod { has_sidecar: false, ..pod("shop", &format!("x{number:03}")) });
    }
    let expected = "False MissingSidecar: 3 of 503 pods have generation 1; no sidecar in shop/x000, shop/x001, shop/x002, and 497 more";
    world.expect("Programmed", expected);
}

#[test]
fn a_service_that_targets_a_port_by_number_is_named_if_the_policy_covers_that_port() {
    let mut world = World::new(json!({}));
    let port = pod::Port { number: 8080, name: Some("http".into()), proxy: Some(4750) };
    let plan = PodPlan { capture: Capture::Ports, ports: vec![port], ..PodPlan::default() };
    world.index.add(Pod { ports_plan: Some(plan.into()), ..pod("shop", "a") });
    for (name, app, port) in
        [("direct", "api", 8080), ("else", "web", 8080), ("proxied", "api", 4750)]
    {
        let selector = labels(&[("app", app)]);
        let service = Service { selector, numbered_ports: vec![port], ..Service::default() };
        world.index.set_service(&key("shop", name), Some(service));
    }
    assert_eq!(
        world.condition("Programmed"),
        "False ServiceBypass: 3 of 3 pods have generation 1; Service shop/direct bypasses the sidecar on port 8080: set its targetPort to the name http"
    );
    world.edit(json!({"ports": [9090]}));
    world.expect("Programmed", "True");
}

#[test]
fn a_network_policy_is_named_until_the_sidecars_port_is_open_by_number() {
    let mut world = World::new(json!({}));
    let port = pod::Port { number: 8080, name: Some("http".into()), proxy: Some(4750) };
    let plan = PodPlan { capture: Capture::Ports, ports: vec![port], ..PodPlan::default() };
    world.index.add(Pod { ports_plan: Some(plan.into()), ..pod("shop", "a") });
    let mut warning = |name: &str, app: &str, mut port: Value| {
        port["protocol"] = "TCP".into();
        let spec =
            json!({"podSelector": {"matchLabels": {"app": app}}, "ingress": [{"ports": [port]}]});
        let policy = NetworkPolicy::trim(serde_json::from_value(json!({"spec": spec})).unwrap());
        world.index.set_network_policy(&key("shop", name), policy);
        world.condition("Warning")
    };
    assert_eq!(warning("in", "web", json!({"port": "http"})), "");
    assert_eq!(warning("in", "api", json!({"port": 9090})), "");
    assert_eq!(
        warning("in", "api", json!({"port": "http"})),
        "True NetworkPolicyPort: NetworkPolicy shop/in opens port http by name, which Cilium does not see on a sidecar: open 4750 instead"
    );
    assert!(warning("in", "api", json!({"port": 8080})).contains("opens port 8080, but"));
    assert_eq!(warning("more", "api", json!({"port": 4740, "endPort": 4759})), "");
}

#[test]
fn a_load_balancer_that_hides_clients_is_named_if_a_limit_needs_their_address() {
    let by_address = per_key("Enforce", 5, json!({"from": "ClientIP"}));
    let mut behind_a_proxy = by_address.clone();
    behind_a_proxy["trustedHops"] = 1.into();
    for (fields, traffic, expected) in [
        (&by_address, "Cluster", "True SharedClientAddress: clients of Service shop/edge arrive"),
        (&by_address, "Local", ""),
        (&behind_a_proxy, "Cluster", ""),
        (&by_header("Enforce", 5), "Cluster", ""),
    ] {
        let mut world = World::new(fields.clone());
        let spec = json!({
            "type": "LoadBalancer",
            "externalTrafficPolicy": traffic,
            "selector": {"app": "api"},
            "ports": [{"port": 80, "protocol": "TCP"}],
        });
        let service = Service::trim(serde_json::from_value(json!({"spec": spec})).unwrap());
        world.index.set_service(&key("shop", "edge"), service);
        let warning = world.condition("Warning");
        assert!(warning.starts_with(expected) && warning.is_empty() == expected.is_empty());
    }
}

#[test]
fn a_mesh_is_named_for_what_it_hides_from_the_limits() {
    use headgate_crds::mesh::{Mesh, MeshKind::*};

    let by = |from: &str| per_key("Enforce", 5, json!({"from": from}));
    let with = |mut fields: Value, name: &str, value: Value| {
        fields[name] = value;
        fields
    };
    let unknown = "True UnknownCallers: the mesh of shop/a";
    for (kind, identity_ports, fields, expected) in [
        (Unsupported, vec![], by("Path"), "True UnsupportedMesh: the mesh of shop/a"),
        (Linkerd, vec![], by("Path"), ""),
        (Istio, vec![], by("ClientIP"), "True SharedClientAddress: the mesh of shop/a"),
        (Istio, vec![], with(by("ClientIP"), "trustedHops", json!(1)), ""),
        (Linkerd, vec![], with(by("ClientIP"), "trustedProxies", json!(["127.0.0.6"])), ""),
        (Linkerd, vec![], by("ServiceAccount"), &format!("{unknown} may pass on")),
        (Linkerd, vec![8080], by("ServiceAccount"), ""),
        (Linkerd, vec![8080], with(by("Namespace"), "ports", json!([9000])), unknown),
        (Linkerd, vec![8080], by("Workload"), &format!("{unknown} tells only")),
    ] {
        let mut world = World::new(fields.clone());
        let mesh = Mesh { kind, identity_ports, ..Mesh::default() };
        world.index.add(crate::index::mesh::tests::meshed(mesh, Capture::Redirect));
        let warning = world.condition("Warning");
        let fits = warning.starts_with(expected) && warning.is_empty() == expected.is_empty();
        assert!(fits, "{kind:?} {fields}: {warning}");
    }
}

#[test]
fn only_the_lasting_silence_of_a_running_peer_unsyncs() {
    let mut world = World::new(json!({}));
    let report =
        PolicyReport { generation: 1, silent_peers: vec!["c".into()], ..Default::default() };
    for _ in 0..2 {
        *world.ack("a") = Ack::new(&report, world.acks.get("a"), world.now);
        world.expect("Synced", "Unknown Connecting");
        world.now += jiff::SignedDuration::from_secs(3);
    }
    world.expect("Synced", "False PeersSilent: shop/a does not hear shop/c");
    world.index.add(Pod { is_running: false, ..pod("shop", "c") });
    world.expect("Synced", "True");
}

#[test]
fn sidecars_that_cannot_share_with_the_newest_are_named() {
    let mut world = World::new(json!({}));
    assert!(world.condition("Synced").ends_with("hear their peers"));
    world.index.add(Pod { gossip_version: pod::GOSSIP_VERSION, ..pod("shop", "b") });
    assert!(world.condition("Synced").ends_with("restart shop/a, shop/c"));
}

#[test]
fn an_invalid_edit_stalls_and_closes_the_gate() {
    let mut world = World::new(json!({"mode": "DryRun"}));
    world.count("a", 1, allowed(5));
    world.edit(json!({"mdoe": "DryRun"}));
    let accepted = world.condition("Accepted");
    assert!(accepted.starts_with("False Invalid: spec.mdoe"), "{accepted}");
    assert!(accepted.ends_with("(generation 1 stays in force)"), "{accepted}");
    world.expect("Stalled", "True Invalid");
    world.expect("Programmed", "False NotAccepted");
    world.expect("WouldLimit", "Unknown");
}

#[test]
fn a_second_owner_of_an_egress_name_is_conflicted() {
    let mut world = World::new(egress(Value::Null));
    let mut cluster = egress(Value::Null);
    cluster["namespaceSelector"] = json!({});
    world.index.apply("", "all", cluster);
    world.expect("Accepted", "False Conflicted: ClusterRateLimitPolicy all owns");
    world.expect("Conflicted", "True");
    assert_eq!(world.status().sidecars.unwrap(), "0/3");
}

#[test]
fn would_limit_sums_the_pods_and_suggests_the_largest_need() {
    let mut world = World::new(by_header("DryRun", 100));
    let report = |allowed, would_refuse, needed_limit, keys: [(&str, u64); 2]| LimitReport {
        allowed,
        would_refuse,
        needed_limit,
        top_keys: keys.map(|(key, refused)| KeyCount { key: key.into(), refused }).into(),
        ..LimitReport::default()
    };
    world.count("a", 1, report(90, 3, 84, [("aaaa0000", 2), ("1f3a9c0e", 1)]));
    assert_eq!(world.status().limits[0].suggested_limit, None);
    world.count("a", 1, report(618, 212, 180, [("aaaa0000", 112), ("1f3a9c0e", 100)]));
    world.count("b", 2, report(500, 200, 150, [("bbbb0000", 110), ("1f3a9c0e", 90)]));
    assert_eq!(
        world.condition("WouldLimit"),
        "True WouldRefuse: per-key would have refused 412 of 1530 requests (26.9%) since 2027-01-02T10:00Z, most from key 1f3a9c0e; limit 180 would have refused none"
    );
    world.edit(by_header("Enforce", 100));
    assert_eq!(world.condition("WouldLimit"), "");
}

#[test]
fn the_gate_opens_only_on_traffic_since_the_last_change() {
    let limits = |second: u32| {
        json!({"mode": "DryRun", "limits": [
            {"name": "first", "limit": 5, "per": "1s"},
            {"name": "second", "limit": second, "per": "1s"},
        ]})
    };
    let mut world = World::new(limits(5));
    world.count("a", 1, allowed(0));
    world.expect("WouldLimit", "Unknown NoTraffic");
    world.count("a", 1, allowed(3));
    world.expect("WouldLimit", "False");
    assert!(world.condition("WouldLimit").ends_with("no request has matched second"));
    world.edit(limits(1));
    world.count("a", 1, allowed(3));
    world.expect("WouldLimit", "Unknown NoTraffic");
    assert_eq!(world.status().limits[0].allowed, 3);
}

#[test]
fn counts_hold_through_repeats_restarts_and_a_new_operator() {
    let mut world = World::new(json!({}));
    world.count("a", 1, allowed(10));
    world.count("a", 1, allowed(10));
    world.count("b", 2, allowed(20));
    world.count("c", 3, allowed(40));
    world.count("a", 4, allowed(100));
    world.counts.retire(|pod| pod == "b");
    assert_eq!(world.status().limits[0].allowed, 170);

    world.counts = serde_json::from_str(&world.counts.encode(usize::MAX)).unwrap();
    world.count("a", 4, allowed(101));
    world.counts.retire(|pod| pod == "c");
    assert_eq!(world.status().limits[0].allowed, 171);

    world.counts = serde_json::from_str(&world.counts.encode(0)).unwrap();
    world.count("a", 4, allowed(101));
    assert_eq!(world.status().limits[0].allowed, 171);
}

#[test]
fn an_edit_of_a_limit_starts_its_counts_afresh_and_late_reports_are_dropped() {
    let mut world = World::new(by_header("Enforce", 100));
    world.count("a", 1, allowed(10));
    let old = world.index.policy("p").unwrap().last_good.clone().unwrap();
    world.edit(by_header("Enforce", 50));
    let revision = old.spec.revision(&old.spec.limits[0]);
    world.counts.record("a", 1, &LimitReport { name: "per-key".into(), revision, ..allowed(11) });
    assert_eq!(world.status().limits[0].allowed, 0);
}

#[test]
fn a_sidecar_cannot_overflow_the_counts_or_put_control_codes_in_status() {
    let mut world = World::new(by_header("Enforce", 100));
    let key = |n| KeyCount { key: format!("\x1b[2J{n}{}", "k".repeat(999)), refused: u64::MAX };
    for pod in ["a", "b"] {
        let top_keys = (0..1000).map(key).collect();
        world.count(pod, 1, LimitReport { top_keys, refused: u64::MAX, ..allowed(u64::MAX) });
    }
    let status = serde_json::to_string(&world.status()).unwrap();
    assert!(status.len() < 2000 && !status.contains("\\u001b"), "{status}");
    assert_eq!(world.status().refused, Some(i64::MAX));
}

#[test]
fn a_budget_shows_what_is_used_until_its_window_ends() {
    let mut world = World::new(json!({
        "llm": {"prices": [{"model": "*", "input": 1, "output": 1}]},
        "limits": [{"name": "spend", "unit": "Cost", "limit": 900, "per": "1mo"}],
    }));
    let end: Timestamp = "2027-02-01T00:00:00Z".parse().unwrap();
    let spent = |used, resets_at| LimitReport { used, resets_at, ..allowed(1) };
    world.count("a", 1, spent(12_500_000_000, end.as_second()));
    world.count("b", 2, spent(800_000_000_000, end.as_second() - 31 * 86_400));
    world.counts.retire(|_| true);
    let budget = world.status().limits.remove(0);
    assert_eq!((budget.used, budget.resets_at), ("12.50".parse().ok(), Some(to_api(end))));
    world.now = end;
    assert_eq!(world.status().limits[0].used, Some(Quantity::default()));
}

#[test]
fn warnings_need_most_of_a_fair_sample() {
    let mut world = World::new(by_header("Enforce", 100));
    for (keyless, all, warns) in [(5, 5, false), (60, 100, true), (60, 200, false)] {
        world.count("a", 1, LimitReport { keyless, ..allowed(all) });
        assert_eq!(world.condition("Warning").starts_with("True MissingKey"), warns);
    }
    world.edit(per_key("Enforce", 100, json!({"from": "ClientIP"})));
    world.count("a", 1, allowed(100));
    world.ack("a").untrusted_forwards = 20;
    assert_eq!(world.condition("Warning"), "");
    world.ack("b").untrusted_forwards = 70;
    world.expect("Warning", "True SharedClientAddress");
    world.ack("a").tls.unlimited = vec![8443];
    world.expect("Warning", "True TLSPort: port 8443");
    for (asks_for_client_certificate, reason) in
        [(false, "TLSFailed"), (true, "TLSClientCertificate")]
    {
        let message = "calls get 502".into();
        let fault =
            headgate_proto::control::TlsFault { port: 443, message, asks_for_client_certificate };
        world.ack("a").tls.faults.push(fault);
        world.expect("Warning", &format!("True {reason}: on port 443, calls get 502"));
    }
    world.ack("a").tls.faults.clear();
    world.edit(json!({"ports": ["htpp"]}));
    world.expect("Warning", "True UnknownPort: no selected pod has a port named htpp");
}

#[test]
fn rejected_tokens_are_judged_by_the_latest_and_named_by_their_commonest_reason() {
    let mut world = World::new(json!({}));
    let report = |world: &mut World, counts: &[(&str, u64)], jwks_error: &str| {
        let traffic = headgate_proto::control::Traffic {
            tokens: counts.iter().map(|(outcome, count)| (outcome.to_string(), *count)).collect(),
            jwks_error: jwks_error.into(),
            ..Default::default()
        };
        let (now, ack) = (world.now, world.ack("a"));
        let report = PolicyReport {
            generation: ack.generation,
            traffic: Some(traffic),
            ..Default::default()
        };
        *ack = Ack::new(&report, Some(ack), now);
        world.condition("Warning")
    };
    assert_eq!(report(&mut world, &[("expired", 5)], ""), "");
    let cognito = report(&mut world, &[("expired", 5), ("no_audience", 30)], "");
    assert!(
        cognito.starts_with("True TokensRejected") && cognito.contains("audienceClaim"),
        "{cognito}"
    );
    assert_eq!(
        report(&mut world, &[("expired", 5), ("no_audience", 30), ("valid", 1 << 40)], ""),
        ""
    );
    let rotated = [("expired", 5), ("no_audience", 30), ("valid", 1 << 40), ("unknown_key", 200)];
    assert!(report(&mut world, &rotated, "").contains("`kid`"));
    // The sidecar has restarted.
    assert_eq!(report(&mut world, &[("valid", 3), ("made up", 900)], ""), "");
    let unreachable = report(&mut world, &[("valid", 3)], "it answered 404");
    assert!(
        unreachable.starts_with("True JWKSUnavailable") && unreachable.ends_with("404"),
        "{unreachable}"
    );

    assert!(report(&mut world, &[("not_jwt", 50)], "").contains("not a JWT"));
    world.edit(json!({"consumers": [{"name": "a", "keySha256": ["a".repeat(64)]}]}));
    assert_eq!(report(&mut world, &[("not_jwt", 50)], ""), "");
}

#[test]
fn a_shortage_of_memory_names_the_pods_and_the_annotation() {
    let mut world = World::new(by_header("Enforce", 100));
    for (pod, share) in [("b", "keys"), ("a", "connections")] {
        let shortage = MemoryShortage { limit_bytes: 256 << 20, shares: vec![share.into()] };
        world.ack(pod).memory_shortage = Some(shortage);
    }
    assert_eq!(
        world.condition("Warning"),
        "True MemoryShort: the sidecar of shop/a, shop/b ran short of memory for connections, keys \
         in the last 10 minutes: raise the pod annotation headgate.dev/memory-limit above 256Mi"
    );
}

#[test]
fn calls_that_cannot_be_metered_are_named_with_their_reason() {
    let mut world = World::new(by_header("DryRun", 100));
    for (pod, boot) in [("a", 1), ("b", 2)] {
        let would_refuse_reasons = [("UnpricedModel".into(), 3)].into();
        world.count(pod, boot, LimitReport { would_refuse: 3, would_refuse_reasons, ..allowed(7) });
    }
    assert_eq!(world.status().limits[0].would_refuse_reasons["UnpricedModel"], 6);
    assert!(world.condition("WouldLimit").ends_with("; 6 for UnpricedModel"));

    world.ack("a").guessed_prices = 2;
    world.expect("Warning", "True GuessedPrice: 2 calls");
    for pod in ["a", "b"] {
        world.ack(pod).calls_without_usage = vec![("ask".into(), 4)];
    }
    world.expect("Warning", "True UnknownUsage");
    assert!(world.condition("Warning").contains("(8 to .../ask)"));
}

#[test]
fn shedding_is_counted_beside_the_limits_and_its_dry_run_suggests_a_number() {
    let cases = [
        ("DryRun", json!(4), "; maxInFlight 13 would have shed none"),
        (
            "DryRun",
            json!("Auto"),
            "; a pod was overloaded, and can keep about 13 requests in flight",
        ),
        ("Enforce", json!(4), ""),
    ];
    for (mode, max, advice) in cases {
        let mut world = World::new(json!({"mode": mode, "shedding": {"maxInFlight": max}}));
        let spec = &world.index.policy("p").unwrap().last_good.as_ref().unwrap().spec;
        let (refused, would_refuse) = if mode == "Enforce" { (30, 0) } else { (0, 30) };
        for (pod, needed_limit) in [("a", 9), ("b", 13)] {
            let report = LimitReport {
                name: headgate_crds::SHEDDING.into(),
                revision: spec.shedding_revision().unwrap(),
                top_keys: vec![KeyCount { key: "batch".into(), refused: 30 }],
                refused,
                would_refuse,
                needed_limit,
                ..allowed(70)
            };
            world.counts.record(pod, 1, &report);
        }
        let status = world.status();
        assert_eq!(
            (status.refused, status.would_refuse),
            (Some(2 * refused as i64), Some(2 * would_refuse as i64))
        );
        let tier = &status.limits.last().unwrap().top_keys[0];
        assert_eq!((&*tier.key, tier.refused), ("batch", 60));
        let start = "True WouldRefuse: shedding would have refused up to 60 of 200 requests since 2027-01-02T10:00Z";
        let expected = if mode == "Enforce" { String::new() } else { format!("{start}{advice}") };
        assert_eq!(world.condition("WouldLimit"), expected);
    }
}
