//! The link's pure parts and its files. The cluster tests cover the stream itself.

use std::{os::unix::fs::PermissionsExt, path::Path};

use headgate_proto::control::{
    Commit, ConsumerChange, ConsumerKey, Peer, PeerChange, Policy, PolicyReport, update::Change,
};
use parking_lot::Mutex;

use super::{cache::Cache, consumer_log::ConsumerLog, staging::Staging, *};

fn policy(uid: &str, generation: i64) -> Policy {
    Policy { uid: uid.into(), generation, ..Policy::default() }
}

fn peer(uid: &str) -> Peer {
    Peer { uid: uid.into(), address: "10.0.0.1:4742".into() }
}

fn peers(joined: &[&str], left: &[&str]) -> Change {
    Change::Peers(PeerChange {
        policy: "p".into(),
        joined: joined.iter().map(|uid| peer(uid)).collect(),
        left: left.iter().map(|uid| uid.to_string()).collect(),
    })
}

fn commit(staging: &mut Staging, changes: Vec<Change>, order: &[&str]) -> Vec<Policy> {
    assert!(changes.into_iter().all(|change| staging.take(change).is_none()));
    let policies = order.iter().map(|uid| uid.to_string()).collect();
    staging.take(Change::Commit(Commit { policies })).unwrap().policies
}

#[test]
fn updates_add_up_to_a_config_and_stored_usage_comes_only_once() {
    let mut staging = Staging::default();
    let stored = LimitLevels { policy: "p".into(), ..LimitLevels::default() };
    let first = vec![
        Change::Policy(policy("p", 1)),
        peers(&["b", "c"], &[]),
        Change::FirstLevels(stored.clone()),
        Change::Policy(policy("q", 1)),
    ];
    let p = Policy { peers: vec![peer("b"), peer("c")], levels: vec![stored], ..policy("p", 1) };
    assert_eq!(commit(&mut staging, first, &["q", "p"]), [policy("q", 1), p]);

    let edit = vec![Change::Policy(policy("p", 2)), peers(&["a"], &["b"])];
    let p = Policy { peers: vec![peer("a"), peer("c")], ..policy("p", 2) };
    assert_eq!(commit(&mut staging, edit, &["p"]), [p]);
    assert_eq!(commit(&mut staging, vec![], &["q"]), []);
}

#[derive(Default)]
struct Applied(Mutex<Vec<Config>>);

impl Host for Applied {
    fn apply(&self, config: Config, _: ConsumerSets) {
        self.0.lock().push(config);
    }

    fn max_consumer_bytes(&self) -> usize {
        usize::MAX
    }

    fn report(&self) -> Report {
        Report::default()
    }

    fn take_usage(&self, _: &dyn Fn(&str) -> bool) -> Usage {
        Usage::default()
    }

    fn note_unstored(&self, _: usize) {}

    fn restore(&self, _: LimitLevels) {}

    fn expose(&self, _: Gauge) {}
}

/// With no token it never dials.
async fn start_with_no_operator(dir: &Path, host: Arc<Applied>) -> Link {
    let settings = Settings {
        operator: Some("localhost:4744".into()),
        roots: None,
        token_path: dir.join("token"),
        state_dir: dir.into(),
    };
    let callers = Box::leak(Box::new(Callers::new(Box::leak(Box::default()))));
    Link::start(settings, host, callers).await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn with_no_operator_a_new_pod_waits_20_s_and_starts_with_no_policies() {
    let (dir, host) = (tempfile::tempdir().unwrap(), Arc::new(Applied::default()));
    let began = tokio::time::Instant::now();
    let start = start_with_no_operator(dir.path(), host.clone());
    timeout(Duration::from_secs(60), start).await.unwrap();
    assert_eq!(began.elapsed().as_secs(), 20);
    assert_eq!(*host.0.lock(), []);
}

#[tokio::test]
async fn with_no_operator_a_restart_resumes_the_generation_that_was_in_force() {
    let dir = tempfile::tempdir().unwrap();
    let config = |policy| Config { policies: vec![policy], ..Config::default() };
    let mut cache = Cache::new(dir.path());
    cache.store(config(policy("p", 1)), ConsumerSets::default(), &Report::default()).await;
    let refusal = PolicyReport { uid: "p".into(), error: "new".into(), ..PolicyReport::default() };
    let refused = Policy { peers: vec![peer("a")], ..policy("p", 2) };
    cache
        .store(
            config(refused),
            ConsumerSets::default(),
            &Report { policies: vec![refusal], ..Report::default() },
        )
        .await;
    let mode = std::fs::metadata(dir.path().join("config.v1")).unwrap().permissions().mode();
    assert_eq!(mode & 0o077, 0);

    let host = Arc::new(Applied::default());
    start_with_no_operator(dir.path(), host.clone()).await.finish().await;
    assert_eq!(*host.0.lock(), [config(Policy { peers: vec![peer("a")], ..policy("p", 1) })]);
}

/// Gives each numbered key to the consumer `name`, or with "" removes it.
fn consumers(keys: std::ops::Range<u32>, name: &str) -> ConsumerChange {
    let key =
        |number: u32| ConsumerKey { hash: number.to_be_bytes().repeat(8), profile: name.into() };
    ConsumerChange { set: "s".into(), keys: keys.map(key).collect() }
}

fn owner(sets: &ConsumerSets, number: u32) -> Option<&str> {
    Some(sets.get("s")?.get(&number.to_be_bytes().repeat(8).try_into().unwrap())?.name())
}

#[test]
fn consumers_past_the_budget_are_counted_and_keys_can_still_be_revoked() {
    let mut staging = Staging::new(1000);
    let selecting = Change::Policy(Policy { consumer_set: "s".into(), ..policy("p", 1) });
    let changes =
        [consumers(0..50, "a"), consumers(50..53, "b"), consumers(0..1, ""), consumers(1..2, "c")];
    commit(
        &mut staging,
        changes.into_iter().map(Change::Consumers).chain([selecting]).collect(),
        &["p"],
    );
    let owners = [0, 1, 2, 50].map(|number| owner(&staging.consumers, number));
    assert_eq!((owners, staging.consumers.left_out("s")), ([None, Some("c"), Some("a"), None], 3));
    assert!(!staging.consumers.could_take_more(1000));
    staging.take(Change::Consumers(consumers(0..50, "")));
    assert!(staging.consumers.could_take_more(1000));
    commit(&mut staging, vec![], &[]);
    assert_eq!(staging.consumers.bytes(), 0);
}

#[test]
fn the_cache_of_consumers_takes_only_differences_stays_bounded_and_survives_a_torn_write() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("consumers.v1");
    let size = || std::fs::metadata(&path).unwrap().len();
    let (mut log, mut sets) = (ConsumerLog::new(dir.path()), ConsumerSets::default());
    let mut store = |change| {
        sets.change(change, usize::MAX);
        log.store(sets.clone());
    };
    store(consumers(0..10_000, "a"));
    let whole = size();
    store(consumers(0..1, ""));
    assert!(size() - whole < 100);
    for round in 0..40 {
        store(consumers(1000..2000, &format!("r{round}")));
        assert!(size() < 2 * whole);
    }
    store(consumers(1..2, "b"));
    store(consumers(2..3, "torn"));
    std::fs::File::options().write(true).open(&path).unwrap().set_len(size() - 3).unwrap();

    let mut restarted = ConsumerLog::new(dir.path());
    restarted.load();
    let owners = [0, 1, 2, 1500].map(|number| owner(&restarted.sets, number));
    assert_eq!(owners, [None, Some("b"), Some("a"), Some("r39")]);
}
