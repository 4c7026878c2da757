//! The time of one decision and the memory of one key, beside `governor`.
//!
//! Both do the same work: they hash a 35-byte key with SipHash-1-3, take a lock, charge the key and
//! say what is left. The keys come in random order, and the clock costs nothing to read.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::hint::black_box;
use std::num::NonZeroU32;
use std::thread;
use std::time::{Duration, Instant};

use governor::clock::FakeRelativeClock;
use governor::middleware::StateInformationMiddleware;
use governor::{Quota, RateLimiter};
use headgate_limiter::*;
use parking_lot::Mutex;

const DECISIONS: usize = 2_000_000;
const ROUNDS: usize = 7;
const LIMIT: NonZeroU32 = NonZeroU32::new(1_000_000).unwrap();
const QUOTA: Quota = Quota::per_hour(LIMIT);
const ID: LimitId = LimitId(1);

type Decide = Box<dyn Fn(&String) -> bool + Sync>;

fn governor() -> Decide {
    let limiter = RateLimiter::dashmap_with_clock(QUOTA, FakeRelativeClock::default())
        .with_middleware::<StateInformationMiddleware>();
    Box::new(move |key| {
        limiter.check_key(key).map(|state| black_box(state.remaining_burst_capacity())).is_ok()
    })
}

/// With peers, it takes the path of a pod that admits within its allowance, or owns the key.
fn limiter(pods: u64) -> Limiter {
    let per = Period::Every(Duration::from_secs(3600));
    let limit = LimitSpec::new(ID, Algorithm::TokenBucket, LIMIT.get().into(), per);
    let group =
        [GroupSpec { id: GroupId(1), peers: (0..pods).map(PodId).collect(), limits: vec![limit] }];
    let now = Now::default();
    let mut limiters: Vec<_> = (0..pods).map(|pod| Limiter::new(PodId(pod), pod + 1)).collect();
    limiters.iter_mut().for_each(|limiter| limiter.configure(&group, now));
    for from in (0..limiters.len()).cycle().take(3 * limiters.len()) {
        limiters[from].tick(now);
        while let Some((to, message)) = limiters[from].poll_transmit() {
            limiters[to.0 as usize].receive(PodId(from as u64), message, now);
        }
    }
    limiters.swap_remove(0)
}

/// With the sidecar's hash function, and behind one lock as in the sidecar.
fn headgate(pods: u64) -> Decide {
    let limiter = Mutex::new(limiter(pods));
    Box::new(move |key| {
        let key = KeyId(BuildHasherDefault::<DefaultHasher>::new().hash_one(key));
        let (charges, mut readings) = ([Charge::new(ID, key, 1)], Readings::new());
        limiter.lock().decide(&charges, black_box(&mut readings), Now::default()) == Decision::Admit
    })
}

/// Prints the decisions a second of one thread and of two, which do nothing else.
fn compare_threads(name: &str, calls: &[String], decide: Decide) {
    let millions = |threads: usize| {
        let time = |_| {
            let start = Instant::now();
            thread::scope(|scope| {
                for part in calls.chunks(calls.len() / threads) {
                    scope.spawn(|| assert!(part.iter().all(&decide)));
                }
            });
            start.elapsed()
        };
        calls.len() as f64 / (0..ROUNDS).map(time).min().unwrap_or_default().as_secs_f64() / 1e6
    };
    let (one, two) = (millions(1), millions(2));
    println!("| {name} | {one:.1} | {two:.1} | {:.2}× |", two / one);
}

fn main() {
    compare_keys();
    println!(
        "\n| Limiter | Millions a second, one thread | Two threads | Ratio |\n|---|---|---|---|"
    );
    let (_, calls) = keys_and_calls(10_000);
    compare_threads("governor", &calls, governor());
    compare_threads("Headgate", &calls, headgate(1));
}

/// The calls are laid out in the order of use, as a request's key would be in the cache.
fn keys_and_calls(count: usize) -> (Vec<String>, Vec<String>) {
    let keys: Vec<_> = (0..count).map(|key| format!("sk-{key:032}")).collect();
    let mut random = fastrand::Rng::with_seed(1);
    let calls = (0..DECISIONS).map(|_| keys[random.usize(..count)].clone()).collect();
    (keys, calls)
}

fn compare_keys() {
    println!("| Keys | Limiter | ns a decision | Bytes a key |\n|---|---|---|---|");
    for count in [10_000, 1_000_000] {
        let (keys, calls) = keys_and_calls(count);
        let mut limiters = vec![("governor", governor()), ("Headgate", headgate(1))];
        // A million keys with a report due at once are beyond any pod's traffic.
        limiters.extend((count == 10_000).then(|| ("Headgate, one of 3 pods", headgate(3))));
        let fill = |(_, decide): &(_, Decide)| {
            allocation_counter::measure(|| assert!(keys.iter().all(decide))).bytes_current
        };
        let bytes: Vec<_> = limiters.iter().map(fill).collect();
        let mut fastest = vec![Duration::MAX; limiters.len()];
        for _ in 0..ROUNDS {
            for ((_, decide), fastest) in limiters.iter().zip(&mut fastest) {
                // In short stretches, so that some go by with no other process in between.
                for stretch in calls.chunks(DECISIONS / 100) {
                    let start = Instant::now();
                    assert!(stretch.iter().all(decide));
                    *fastest = start.elapsed().min(*fastest);
                }
            }
        }
        for (((name, _), fastest), bytes) in limiters.iter().zip(fastest).zip(bytes) {
            let nanos = fastest.as_nanos() as f64 / (DECISIONS / 100) as f64;
            println!("| {count} | {name} | {nanos:.0} | {:.0} |", bytes as f64 / count as f64);
        }
    }
}
