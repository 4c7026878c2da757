use headgate_crds::{AdjustmentStatus, Phase};
use serde_json::{Value, json};

use super::*;
use crate::index::Adjustment;
use crate::index::tests::{key, spec};

/// One adjustment of a daily limit, taken through passes as the keeper would.
struct World {
    index: Index,
    book: AdjustmentBook,
    status: AdjustmentStatus,
    generation: i64,
    now: Timestamp,
}

impl World {
    fn new() -> Self {
        let mut index = Index::example();
        let limits =
            json!([{"name": "daily", "limit": 5, "per": "1d", "key": [{"from": "ClientIP"}]}]);
        index.apply("shop", "api", spec(json!({"limits": limits})));
        index.apply("", "all", spec(json!({"limits": limits, "namespaceSelector": {}})));
        let (book, status, generation) = Default::default();
        Self { index, book, status, generation, now: "2027-01-06T12:00:00Z".parse().unwrap() }
    }

    /// `is_behind` says whether the one pod still has the book as it was before this pass.
    fn pass(&mut self, namespace: &str, fields: &Value, is_behind: bool) -> (Phase, String) {
        let mut spec = json!({"policy": "api", "limit": "daily", "key": ["192.0.2.1"]});
        json_patch::merge(&mut spec, fields);
        let (key, spec) = (key(namespace, "a"), Adjustment::parse(&json!({"spec": spec})));
        let (generation, status) = (self.generation, self.status.clone());
        self.index
            .set_adjustment(&key, Some(Adjustment { key: key.clone(), generation, spec, status }));
        let plan = Plan::new(plan::targets(&self.index), |_| vec![7; 16]);
        let (before, wanted) = (self.book.version, plan.by_policy().into_values().flatten());
        self.book.follow(
            &wanted.collect::<Vec<_>>(),
            self.now.as_millisecond() as u64,
            Stamping::Now,
        );
        let pods = [(self::key("shop", "pod"), if is_behind { before } else { self.book.version })];
        self.status = status::of_adjustment(&plan.items[0], Some(&self.book), &pods, self.now);
        (self.status.phase, self.status.conditions[0].message.clone())
    }
}

#[test]
fn an_adjustment_is_pending_until_each_pod_has_it_and_expires_with_its_period() {
    let (mut world, grant) =
        (World::new(), json!({"action": "Grant", "amount": 3, "period": "2027-01-06"}));
    let (phase, message) = world.pass("shop", &grant, true);
    assert!(phase == Phase::Pending && message.contains("shop/pod"), "{message}");
    assert_eq!(world.pass("shop", &grant, false).0, Phase::Applied);
    let applied = world.status.clone();
    world.now += Duration::from_secs(3600);
    world.pass("shop", &grant, false);
    assert_eq!(world.status, applied);
    world.now += Duration::from_secs(12 * 3600);
    assert_eq!(world.pass("shop", &grant, false).0, Phase::Expired);
    assert!(world.book.is_empty() && world.status.conditions[0].status == "True");
}

#[test]
fn a_block_that_is_cut_short_has_ended_only_when_each_pod_knows() {
    let mut world = World::new();
    let until = |time| json!({"action": "Block", "until": time});
    assert_eq!(world.pass("shop", &until("2027-01-07T00:00:00Z"), false).0, Phase::Applied);
    world.generation += 1;
    assert_eq!(world.pass("shop", &until("2027-01-06T11:59:59Z"), true).0, Phase::Pending);
    assert_eq!(world.pass("shop", &until("2027-01-06T11:59:59Z"), false).0, Phase::Expired);
}

#[test]
fn an_adjustment_reaches_only_its_own_namespace_and_cluster_policies_only_from_the_operators() {
    let reset = json!({"action": "Reset", "period": "2027-01-06"});
    let of_cluster =
        json!({"action": "Reset", "period": "2027-01-06", "policy": null, "clusterPolicy": "all"});
    for (namespace, fields, phase) in [
        ("bank", &reset, Phase::Invalid),
        ("headgate", &reset, Phase::Invalid),
        ("shop", &of_cluster, Phase::Invalid),
        ("headgate", &of_cluster, Phase::Applied),
    ] {
        let mut world = World::new();
        assert_eq!(world.pass(namespace, fields, false).0, phase, "{namespace}");
        assert_eq!(world.book.is_empty(), phase == Phase::Invalid);
    }
}
