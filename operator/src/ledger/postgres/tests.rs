//! The keeper and the store on a real PostgreSQL, which each test starts for itself.

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, fs};

use headgate_crds::BILLION;
use headgate_e2e::postgres;
use headgate_ledger::query::{Answer, Line, Period, Query};
use headgate_proto::control::{Batch, WantedLevels, update::Change};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::*;
use crate::ledger::examples::{DAY, LIMIT, batch, call, policy};
use crate::ledger::{Keeper, Ledger, Replies};
use crate::metrics::Metrics;

const PATIENCE: Duration = Duration::from_secs(120);

struct Server(postgres::Server);

impl Server {
    fn start() -> Self {
        Self(postgres::Server::start([127, 0, 0, 1].into()))
    }

    fn store(&self) -> Postgres {
        Postgres::new(Database::new(self.0.secret().into()), policy(), None)
    }

    /// The first column of the first row, as text.
    async fn ask(&self, sql: &str) -> String {
        let client = self.store().database.own_connection().await.unwrap();
        client.query_one(&format!("SELECT ({sql})::text"), &[]).await.unwrap().get(0)
    }

    async fn read(&self, query: Query, mut each: impl FnMut(Line)) {
        let (chunks, mut receiver) = mpsc::channel::<Vec<u8>>(1);
        let mut reading = Reading::new(query, chunks);
        let send = async {
            let outcome = self.store().read(&mut reading).await;
            reading.finish(outcome.map_err(|error| format!("{error:?}"))).await;
        };
        let receive = async {
            while let Some(chunk) = receiver.recv().await {
                for answer in serde_json::Deserializer::from_slice(&chunk).into_iter() {
                    match answer.unwrap() {
                        Answer::Line(line) => each(*line),
                        other => assert_eq!(other, Answer::End),
                    }
                }
            }
        };
        tokio::join!(send, receive);
    }

    /// Each line as `KEY MODEL COST`.
    async fn lines(&self, query: Query) -> Vec<String> {
        let mut lines = Vec::new();
        let show = |line: Line| format!("{} {} {}", line.name, line.model, line.spend / BILLION);
        self.read(query, |line| lines.push(show(line))).await;
        lines
    }
}

/// One term of a leader, with one sidecar.
struct Leader {
    ledger: Ledger,
    replies: Arc<Replies>,
    metrics: Metrics,
}

impl Leader {
    /// Runs a keeper while `work` does.
    async fn lead<T>(server: &Server, work: impl AsyncFnOnce(&Self) -> T) -> T {
        let (ledger, metrics, stop) =
            (Ledger::default(), Metrics::default(), CancellationToken::new());
        let leader = Self { ledger, metrics, replies: Arc::new(Replies::new(stop.clone())) };
        let (Self { ledger, metrics, .. }, notices) = (&leader, mpsc::channel(1).0);
        ledger.open();
        let keeper = Keeper { ledger, policy: &policy(), metrics, notices, stop: &stop };
        let working = async {
            let _stop = stop.drop_guard_ref();
            work(&leader).await
        };
        tokio::join!(keeper.run(server.store()), working).1
    }

    fn send(&self, batch: Batch) {
        self.ledger.deliver("pod", Batch { is_urgent: true, ..batch }, self.replies.clone());
    }

    /// Waits for a batch to be stored, and gives the costs of the levels that came before.
    async fn stored(&self, number: u64) -> Vec<u64> {
        let mut levels = Vec::new();
        loop {
            for change in tokio::time::timeout(PATIENCE, self.replies.next()).await.unwrap() {
                match change {
                    Change::Levels(part) => {
                        levels.extend(part.keys.iter().map(|it| it.used / BILLION))
                    }
                    Change::Stored(stored) if stored.number == number => return levels,
                    _ => {}
                }
            }
        }
    }
}

fn by_model(period: Period) -> Query {
    Query { period, by_model: true, ..Query::default() }
}

fn wanting(keys: Vec<u64>, batch: Batch) -> Batch {
    Batch { wanted: vec![WantedLevels { limit: LIMIT, keys }], ..batch }
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run make test-postgres"]
async fn every_batch_counts_once_through_an_outage_and_a_change_of_leader() {
    let (server, now) = (Server::start(), now());
    let batches =
        [1, 2, 3].map(|number| batch(number, now, vec![call(7, "acme", "m", 1 << number)]));
    Leader::lead(&server, async |leader| {
        leader.send(batches[0].clone());
        leader.stored(1).await;
        server.0.crash();
        leader.send(batches[1].clone());
        while leader.ledger.mail.lock().failing_since.is_none() {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        // A pod that starts meanwhile still gets its levels.
        assert_eq!(leader.ledger.levels(10).next().unwrap().keys[0].used, 6 * BILLION);
        server.0.resume();
        leader.stored(2).await;
    })
    .await;
    Leader::lead(&server, async |leader| {
        batches.iter().for_each(|batch| leader.send(batch.clone()));
        leader.stored(3).await;
    })
    .await;
    assert_eq!(server.ask("SELECT sum(spend) FROM headgate.usage").await, "14");
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run make test-postgres"]
async fn past_periods_stay_and_both_the_view_and_the_command_read_them() {
    let (server, now) = (Server::start(), now());
    let name = "o'brien\"; DROP TABLE headgate.rows; --";
    let today = vec![call(7, name, "small", 1), call(7, "", "large", 2), call(1 << 63, "", "", 9)];
    for (number, at, calls) in [
        (1, now - 400 * DAY, vec![call(7, "acme", "small", 30)]),
        (2, now, today),
        (3, now - 400 * DAY, vec![call(7, "", "small", 5)]),
    ] {
        Leader::lead(&server, async |leader| {
            leader.send(batch(number, at, calls));
            leader.stored(number).await;
        })
        .await;
    }
    let current = ["  9".into(), format!("{name} large 2"), format!("{name} small 1")];
    assert_eq!(server.lines(by_model(Period::Current)).await, current);
    let one_key = Query { period: Period::All, fingerprint: Some(7), ..Query::default() };
    assert_eq!(server.lines(one_key).await, [format!("{name}  3"), "acme  35".into()]);
    let other_limit = Query { limit: Some("other".into()), ..by_model(Period::All) };
    assert_eq!(server.lines(other_limit).await, [""; 0]);

    let columns = "namespace, policy, limit_name, unit, key, fingerprint, model, used, amount, \
                   requests, output_tokens, spend, period_end - period_start";
    let row = |which| format!("SELECT concat_ws('|', {columns}) FROM headgate.usage WHERE {which}");
    assert_eq!(
        server.ask(&row("period_end < now() - interval '1 year'")).await,
        "shop|llm|budget|Cost|acme|0000000000000007|small|35|100|2|20|35|1 day"
    );
    assert_eq!(
        server.ask(&row("key IS NULL")).await,
        "shop|llm|budget|Cost|8000000000000000|9|100|1|10|9|1 day"
    );
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run make test-postgres"]
async fn a_key_that_the_cache_has_dropped_is_added_to_and_restored() {
    let (server, now) = (Server::start(), now());
    Leader::lead(&server, async |leader| {
        leader.send(batch(1, now, vec![call(7, "", "", 40), call(8, "", "", 50)]));
        leader.stored(1).await;
        let head = leader.ledger.book.lock().head();
        *leader.ledger.book.lock() = Book::new(Capacity::CACHE, head);
        leader.send(wanting(vec![7, 8, 9], batch(2, now, vec![call(7, "", "", 1)])));
        assert_eq!(leader.stored(2).await, [41, 50]);
    })
    .await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run make test-postgres"]
async fn the_built_in_ledger_is_carried_over_once_and_an_earlier_writer_is_shut_out() {
    let (server, now) = (Server::start(), now());
    let first = batch(1, now, vec![call(7, "acme", "m", 40)]);
    let mut old = Book::new(Capacity::BUILT_IN, Head::default());
    old.add(headgate_crds::stable_hash(&"pod"), &first).unwrap();
    let mut earlier = server.store();
    let stale = Mutex::new(earlier.open().await.unwrap());
    for _ in 0..2 {
        let mut store = server.store();
        let book = store.claim().await.unwrap();
        store.carry_over(book, &old, "uid").await.unwrap();
    }
    assert!(matches!(earlier.commit(&stale).await, Err(Error::Overtaken)));
    Leader::lead(&server, async |leader| {
        leader.send(first);
        leader.send(wanting(vec![7], batch(2, now, vec![call(7, "", "m", 1)])));
        assert_eq!(leader.stored(2).await, [41]);
    })
    .await;
    assert_eq!(server.lines(by_model(Period::All)).await, ["acme m 41"]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run make test-postgres"]
async fn the_server_is_verified_and_no_error_has_the_password() {
    let server = Server::start();
    let refusal = async |expected: &str| {
        let error = anyhow::Error::new(server.store().open().await.err().unwrap());
        let error = format!("{error:#}");
        assert!(error.contains(expected) && !error.contains("p%40ss"), "{error}");
    };
    server.0.set_uri("localhost", "?sslmode=prefer");
    refusal("not valid for name").await;
    server.0.set_uri("127.0.0.1", "?sslrootcert=ca.pem");
    refusal("give a CA as the key").await;
    server.0.set_uri("127.0.0.1", "?sslmode=verify-full");
    server.ask("SELECT 1").await;
    let client = server.store().database.own_connection().await.unwrap();
    client.batch_execute("INSERT INTO headgate.migrations VALUES (99)").await.unwrap();
    refusal("later release").await;
    fs::remove_file(server.0.secret().join("ca.crt")).unwrap();
    refusal("invalid peer certificate").await;
    fs::remove_file(server.0.secret().join("uri")).unwrap();
    refusal("`uri` is not there").await;
}

#[tokio::test]
#[ignore = "a measurement; run make bench-ledger"]
async fn measure_many_keys() {
    let keys: u64 = env::var("KEYS").map_or(10_000_000, |keys| keys.parse().unwrap());
    let (server, now, mut began) = (Server::start(), now(), Instant::now());
    let mut lap = |what: &str| {
        let status = fs::read_to_string("/proc/self/status").unwrap();
        let peak = status.lines().find(|line| line.starts_with("VmHWM")).unwrap();
        println!("{what}: {:.1?}; {peak}", std::mem::replace(&mut began, Instant::now()).elapsed());
    };
    let fingerprint = |key: u64| key.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let batches = keys / 1000;
    Leader::lead(&server, async |leader| {
        for number in 1..=batches {
            let keys = (number * 1000..).take(1000);
            let calls = keys.map(|key| call(fingerprint(key), &format!("customer-{key}"), "m", 1));
            leader.send(batch(number, now, calls.collect()));
            if number % 20 == 0 || number == batches {
                leader.stored(number).await;
            }
        }
    })
    .await;
    lap(&format!("Writing {keys} keys"));
    Leader::lead(&server, async |leader| {
        leader.ledger.opened().await;
        lap("Opening under a new leader");
        let wanted = (1000..).step_by(batches as usize).take(1000).map(fingerprint).collect();
        leader.send(wanting(wanted, batch(batches + 1, now, Vec::new())));
        assert_eq!(leader.stored(batches + 1).await, [1; 1000]);
        lap("Restoring 1,000 keys");
    })
    .await;
    let mut total = 0;
    server.read(Query::default(), |line| total += line.requests).await;
    assert_eq!(total, keys);
    lap("Reading every row");
    println!(
        "Size: {}",
        server.ask("pg_size_pretty(pg_total_relation_size('headgate.rows'))").await
    );
}
