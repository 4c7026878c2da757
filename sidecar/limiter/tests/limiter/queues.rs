//! Holding requests rather than refusing them.

use std::collections::VecDeque;
use std::time::Duration;

use headgate_limiter::*;

use crate::sim::*;

fn delayed(limit: LimitSpec, seconds: u64) -> LimitSpec {
    LimitSpec { max_delay: Some(Duration::from_secs(seconds)), ..limit }
}

/// When each admitted request started, in tenths of a second after it came, and the number refused
/// at once.
fn starts(world: &mut World) -> (Vec<u64>, usize) {
    let (admitted, refused): (Vec<_>, Vec<_>) =
        world.finish().into_iter().partition(|outcome| outcome.admitted);
    let tenths = |outcome: &Outcome| (outcome.decided - outcome.arrived + 50 * MS) / (100 * MS);
    (
        admitted.iter().map(tenths).collect(),
        refused.iter().filter(|outcome| tenths(outcome) == 0).count(),
    )
}

#[test]
fn excess_calls_are_paced_and_a_cancelled_place_is_freed() {
    alone_and_shared(&[delayed(bucket(1, SECOND), 3)], |world| {
        let decisions: Vec<_> = (0..10).map(|_| world.call(0, &[charge(1)])).collect();
        world.run(10 * MS);
        let Decision::Pending(second) = decisions[1] else { panic!("{decisions:?}") };
        world.cancel(0, second);
        world.run(100 * MS);
        _ = world.call(world.last(), &[charge(1)]);
        assert_eq!(starts(world), (vec![0, 10, 20, 29], 6));
    });
}

#[test]
fn a_leaky_bucket_spaces_calls_and_queues_its_burst() {
    for (burst, expected) in [(0, vec![0]), (3, vec![0, 5, 10, 15])] {
        alone_and_shared(
            &[LimitSpec { burst: Some(burst), ..spec(Algorithm::LeakyBucket, 2, SECOND) }],
            |world| {
                (0..9).for_each(|nth| _ = world.call(nth % world.pods.len(), &[charge(1)]));
                assert_eq!(starts(world), (expected.clone(), 9 - expected.len()));
            },
        );
    }
}

#[test]
fn a_full_queue_refuses_at_once_and_charges_nothing() {
    alone_and_shared(&[LimitSpec { max_queued: 2, ..delayed(bucket(1, SECOND), 60) }], |world| {
        (0..10).for_each(|_| _ = world.call(0, &[charge(1)]));
        assert_eq!(starts(world), (vec![0, 10, 20], 7));
        assert_eq!(world.used(charge(0)), 1);
    });
}

#[test]
fn a_caller_may_decline_the_delay() {
    let mut world = cluster(1, delayed(bucket(1, SECOND), 60));
    let hurry = |limiter: &mut Limiter, now| {
        limiter.decide_without_delay(&[charge(1)], &mut Readings::new(), now)
    };
    assert_eq!([world.on(0, hurry), world.on(0, hurry)], [Decision::Admit, Decision::Refuse]);
}

#[test]
fn a_window_holds_calls_until_the_next() {
    alone_and_shared(&[delayed(spec(Algorithm::FixedWindow, 2, 2 * SECOND), 4)], |world| {
        (0..9).for_each(|nth| _ = world.call(nth % world.pods.len(), &[charge(1)]));
        assert_eq!(starts(world).0, [0, 0, 10, 10, 30, 30]);
    });
}

#[test]
fn a_held_call_gets_a_slot_when_one_is_released() {
    alone_and_shared(&[delayed(spec(Algorithm::Concurrent, 1, SECOND), 2)], |world| {
        let mut held = world.call_and_wait(0, &[charge(1)]);
        (0..2).for_each(|_| _ = world.call(world.last(), &[charge(1)]));
        world.run(SECOND);
        world.settle(&mut held, 0);
        assert_eq!(starts(world), (vec![10], 0));
    });
}

/// Ten pods offer five times a provider's tokens a minute, in calls of mixed size that reserve
/// three times what they use. The provider has a bucket of its own, which calls reach within 2 ms.
#[test]
fn mixed_calls_fill_a_providers_quota_and_large_ones_are_not_starved() {
    for_seeds(2, |seed| {
        let quota = 600_000;
        let mut world =
            World::new(10, &[delayed(bucket(quota, MINUTE), 20)], Network::HEALTHY, seed);
        let (mut provider, mut last) = (quota as f64, world.now);
        let mut running = VecDeque::<Outcome>::new();
        let (mut used, mut passed, mut offered) = (0, [0.0; 2], [0.0; 2]);
        for _ in 0..4 * MINUTE / (20 * MS) {
            let (pod, large) = (world.random.usize(..10), world.random.u8(..10) == 0);
            _ = world.call(pod, &[charge(if large { 24_000 } else { 600 })]);
            world.run(20 * MS);
            for outcome in std::mem::take(&mut world.outcomes) {
                let class = usize::from(outcome.charge.cost > 600);
                offered[class] += 1.0;
                if outcome.admitted {
                    let refill = (outcome.decided - last) as f64 * quota as f64 / MINUTE as f64;
                    (provider, last) = (
                        (provider + refill).min(quota as f64) - outcome.charge.cost as f64,
                        outcome.decided,
                    );
                    assert!(provider >= -20.0, "the provider would refuse: {provider}");
                    passed[class] += 1.0;
                    running.push_back(outcome);
                }
            }
            while let Some(mut done) =
                running.pop_front_if(|call| call.decided + SECOND <= world.now)
            {
                let actual = done.charge.cost / 3;
                (provider, used) = (provider + (done.charge.cost - actual) as f64, used + actual);
                world.settle(&mut done, actual);
            }
        }
        assert!(used as f64 >= 0.97 * 5.0 * quota as f64, "{used} used");
        let (small, large) = (passed[0] / offered[0], passed[1] / offered[1]);
        assert!(large > 0.7 * small, "small calls pass at {small}, large ones at {large}");
    });
}
