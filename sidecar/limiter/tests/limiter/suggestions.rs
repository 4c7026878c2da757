//! The limit that a dry run suggests, checked by replaying the traffic.

use headgate_limiter::*;
use proptest::prelude::*;

use crate::algorithms::Alone;
use crate::sim::*;

fn needed(world: &mut World) -> u64 {
    world.run(SECOND);
    world.stats(LIMIT).iter().filter_map(|stats| stats.needed_limit).max().unwrap()
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn on_one_pod_it_is_the_smallest_limit_that_refuses_nothing(
        algorithm in prop::sample::select(&RATES),
        burst in prop::option::of(3..40_u64),
        calls in prop::collection::vec((prop_oneof![5 => 1..40_u64, 1 => 1..3000_u64], 0..3_u64, 1..4_u64), 1..150),
    ) {
        let replay = |limit, dry_run| {
            let limit = LimitSpec { burst, dry_run, max_queued: u32::MAX, ..spec(algorithm, limit, SECOND) };
            let mut alone = Alone::new(limit, EPOCH);
            for &(gap, key, cost) in &calls {
                alone.sleep(gap * MS);
                alone.refusal(Charge { key: KeyId(key), ..charge(cost) });
            }
            alone.limiter.limit_stats(LIMIT, alone.now).unwrap()
        };
        let needed = replay(5, true).needed_limit.unwrap();
        prop_assert_eq!(replay(needed, false).refused, 0);
        prop_assert!(replay(needed - 1, false).refused > 0);
    }
}

#[test]
fn across_pods_it_refuses_nothing_and_four_fifths_of_it_refuses_some() {
    for algorithm in RATES {
        for (pods, spread, burst) in [
            (3, Spread::Even, None),
            (10, Spread::MovingHotSpot, None),
            (10, Spread::Zipf, Some(30)),
        ] {
            let limit = LimitSpec {
                burst,
                dry_run: true,
                max_queued: u32::MAX,
                ..spec(algorithm, 50, SECOND)
            };
            let mut scenario =
                Scenario { duration: 20 * SECOND, ..Scenario::new(pods, limit, 3.0, spread, 1) };
            scenario.load.keys = 3;
            let needed = needed(&mut scenario.run().world);
            let mut refused = |limit: u64| {
                scenario.limit = LimitSpec { limit, dry_run: false, ..scenario.limit.clone() };
                // The same requests at the same times.
                scenario.load.factor = 3.0 * 50.0 / limit as f64;
                scenario.run().outcomes.iter().filter(|outcome| !outcome.admitted).count()
            };
            assert_eq!(refused(needed), 0, "{algorithm:?} on {pods} pods at {needed}");
            assert!(refused(needed * 4 / 5) > 0, "{algorithm:?} on {pods} pods at {needed}");
        }
    }
}

#[test]
fn for_concurrency_it_is_the_most_in_use_at_once() {
    alone_and_shared(
        &[LimitSpec { dry_run: true, ..spec(Algorithm::Concurrent, 2, SECOND) }],
        |world| {
            for at_once in [4, 7, 3] {
                let mut held: Vec<_> = (0..at_once)
                    .map(|nth| world.call_and_wait(nth % world.pods.len(), &[charge(1)]))
                    .collect();
                world.run(50 * MS);
                held.iter_mut().for_each(|outcome| world.settle(outcome, 0));
                world.run(50 * MS);
            }
            assert_eq!(needed(world), 7);
        },
    );
}

#[test]
fn refunded_calls_do_not_raise_it() {
    for algorithm in [Algorithm::TokenBucket, Algorithm::FixedWindow] {
        alone_and_shared(&[LimitSpec { dry_run: true, ..spec(algorithm, 2, HOUR) }], |world| {
            for nth in 0..40 {
                let mut outcome = world.call_and_wait(nth % world.pods.len(), &[charge(1)]);
                world.run(20 * MS);
                world.settle(&mut outcome, u64::from(nth % 10 == 0));
                world.run(20 * MS);
            }
            assert_eq!(needed(world), 5, "{algorithm:?}");
        });
    }
}

#[test]
fn a_call_of_unknown_cost_does_not_raise_it() {
    let mut world = cluster(1, LimitSpec { dry_run: true, ..bucket(5, SECOND) });
    let mut unpriced = world.call_and_wait(0, &[charge(u64::MAX)]);
    world.at_once(3, &[charge(1)]);
    world.settle(&mut unpriced, 0);
    assert_eq!(needed(&mut world), 3);
}

#[test]
fn there_is_none_without_traffic_or_if_the_burst_is_too_small() {
    let mut world = cluster(1, LimitSpec { dry_run: true, burst: Some(2), ..bucket(5, SECOND) });
    assert_eq!(world.stats(LIMIT)[0].needed_limit, None);
    world.at_once(3, &[charge(1)]);
    assert_eq!(world.stats(LIMIT)[0].needed_limit, None);
}
