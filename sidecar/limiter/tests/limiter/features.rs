//! What a limit can be told to do, alone and across pods.

use std::time::Duration;

use headgate_limiter::*;

use crate::sim::*;

const OTHER: LimitId = LimitId(2);

fn other(cost: u64) -> Charge {
    Charge { limit: OTHER, ..charge(cost) }
}

#[test]
fn a_loose_limit_does_not_mask_a_tight_one() {
    alone_and_shared(
        &[bucket(100, MINUTE), LimitSpec { id: OTHER, ..bucket(3000, MINUTE) }],
        |world| {
            let mut first = world.call_and_wait(0, &[charge(10), other(10)]);
            world.settle(&mut first, 120);
            world.run(10 * MS);
            assert!(
                world.call_and_wait(world.last(), &[charge(1), other(1)]).reading.refusal.is_some()
            );
            let reversed = world.call_and_wait(world.last(), &[other(1), charge(1)]);
            assert_eq!((reversed.admitted, reversed.reading.refusal), (false, None));
            let refused = |world: &mut World, limit| {
                world.stats(limit).iter().map(|stats| stats.refused).sum::<u64>()
            };
            assert_eq!((refused(world, LIMIT), refused(world, OTHER)), (2, 0));
        },
    );
}

#[test]
fn each_broken_limit_gives_its_own_wait() {
    alone_and_shared(&[bucket(5, MINUTE), LimitSpec { id: OTHER, ..bucket(5, HOUR) }], |world| {
        assert_eq!(world.in_turn(5, &[charge(1), other(1)]), 5);
        let pod = 4 % world.pods.len();
        let seconds = |outcome: Outcome| outcome.retry_after().div_ceil(SECOND);
        assert_eq!(seconds(world.call_and_wait(pod, &[charge(1), other(1)])), 12);
        assert_eq!(seconds(world.call_and_wait(pod, &[other(1), charge(1)])), 720);
        world.run(720 * SECOND);
        assert!(world.call_and_wait(pod, &[charge(1), other(1)]).admitted);
    });
}

#[test]
fn a_dry_run_limit_counts_beside_a_live_one() {
    let trial = LimitSpec { id: OTHER, dry_run: true, ..bucket(50, MINUTE) };
    alone_and_shared(&[bucket(100, MINUTE), trial], |world| {
        assert_eq!(world.in_turn(120, &[charge(1), other(1)]), 100);
        world.run(SECOND);
        let stats = world.stats(OTHER);
        let sum = |count: fn(&LimitStats) -> u64| stats.iter().map(count).sum::<u64>();
        assert_eq!(
            (sum(|one| one.allowed), sum(|one| one.would_refuse), sum(|one| one.refused)),
            (50, 50, 0)
        );
        assert_eq!(stats[0].most_refused, [(KEY, stats[0].would_refuse)]);
        world.limits[1].revision += 1;
        world.configure(0);
        assert_eq!(world.stats(OTHER)[0].would_refuse, 0);
    });
}

#[test]
fn settling_a_dry_run_gives_back_only_what_it_took() {
    for wait in [0, SECOND] {
        alone_and_shared(
            &[LimitSpec { dry_run: true, ..spec(Algorithm::FixedWindow, 1000, HOUR) }],
            |world| {
                let mut outcomes: Vec<_> = (0..9)
                    .map(|nth| world.call_and_wait(nth % world.pods.len(), &[charge(300)]))
                    .collect();
                world.run(wait);
                outcomes.iter_mut().for_each(|outcome| world.settle(outcome, 250));
                world.run(SECOND);
                let allowed: u64 = world.stats(LIMIT).iter().map(|stats| stats.allowed).sum();
                assert_eq!((allowed, world.used(charge(0))), (3, 750));
            },
        );
    }
}

#[test]
fn reservations_hold_parallel_calls_back_and_refunds_let_more_in() {
    for algorithm in [
        Algorithm::TokenBucket,
        Algorithm::SlidingWindow,
        Algorithm::SlidingLog,
        Algorithm::FixedWindow,
    ] {
        alone_and_shared(&[spec(algorithm, 1000, HOUR)], |world| {
            (0..20).for_each(|nth| _ = world.call(nth % world.pods.len(), &[charge(300)]));
            let mut admitted: Vec<_> =
                world.finish().into_iter().filter(|outcome| outcome.admitted).collect();
            assert_eq!(admitted.len(), 3);
            world.run(2 * SECOND);
            admitted.iter_mut().for_each(|outcome| world.settle(outcome, 100));
            world.run(10 * MS);
            assert_eq!(
                (world.used(charge(0)), world.at_once(20, &[charge(300)])),
                (300, 2),
                "{algorithm:?}"
            );
        });
    }
}

#[test]
fn a_refund_is_dropped_if_the_bucket_has_been_full_since() {
    alone_and_shared(&[bucket(100, SECOND)], |world| {
        let mut early = world.call_and_wait(0, &[charge(100)]);
        world.run(2 * SECOND);
        assert!(world.call_and_wait(world.last(), &[charge(100)]).admitted);
        world.settle(&mut early, 0);
        world.run(10 * MS);
        assert_eq!(world.at_once(3, &[charge(50)]), 0);
    });
}

#[test]
fn a_refund_needs_no_receipt_and_stops_at_a_full_bucket() {
    alone_and_shared(&[bucket(5, HOUR)], |world| {
        assert_eq!(world.in_turn(3, &[charge(1)]), 3);
        world.on(0, |limiter, now| limiter.refund(charge(100), now));
        world.run(10 * MS);
        assert_eq!(world.at_once(10, &[charge(1)]), 5);
    });
}

#[test]
fn a_cost_of_zero_checks_without_charging() {
    alone_and_shared(&[bucket(1000, HOUR)], |world| {
        let mut stream = world.call_and_wait(0, &[charge(0)]);
        assert_eq!((world.at_once(10, &[charge(0)]), world.used(charge(0))), (10, 0));
        for produced in [400, 800, 1200] {
            world.settle(&mut stream, produced);
            world.run(10 * MS);
        }
        assert_eq!((world.at_once(10, &[charge(0)]), world.used(charge(0))), (0, 1200));
    });
}

#[test]
fn an_override_gives_one_key_other_numbers() {
    let overrides = vec![
        Override { key: KEY, limit: 8, burst: None },
        Override { key: KeyId(1), limit: 0, burst: None },
    ];
    alone_and_shared(&[LimitSpec { overrides, ..bucket(2, HOUR) }], |world| {
        let admitted =
            [0, 1, 2].map(|key| world.at_once(20, &[Charge { key: KeyId(key), ..charge(1) }]));
        assert_eq!((admitted, world.call_and_wait(0, &[charge(1)]).reading.limit), ([8, 0, 2], 8));
    });
}

#[test]
fn a_limit_of_pod_scope_is_each_pods_own() {
    let mut world = cluster(
        3,
        LimitSpec { scope: Scope::Pod, when_isolated: WhenIsolated::Deny, ..bucket(4, HOUR) },
    );
    world.cut = Box::new(|_, _| true);
    world.run(20 * SECOND);
    assert_eq!(world.at_once(30, &[charge(1)]), 12);
}

#[test]
fn a_block_holds_on_every_pod_and_retries_do_not_extend_it() {
    for limit in [2, 100] {
        alone_and_shared(
            &[LimitSpec { block_for: Duration::from_secs(30), ..bucket(limit, SECOND) }],
            |world| {
                while world.call_and_wait(0, &[charge(1)]).admitted {}
                for seconds in (1..30).rev() {
                    world.run(SECOND);
                    let outcome = world.call_and_wait(seconds % world.pods.len(), &[charge(1)]);
                    assert!(outcome.retry_after().abs_diff(seconds as u64 * SECOND) < 100 * MS);
                }
                world.run(SECOND + 10 * MS);
                assert_eq!(world.at_once(2, &[charge(1)]), 2);
            },
        );
    }
}

#[test]
fn a_block_ends_on_every_pod_if_the_charges_that_caused_it_are_refunded() {
    let block_for = Duration::from_secs(600);
    let limit = LimitSpec { block_for, refunds_end_block: true, ..bucket(20, 60 * SECOND) };
    alone_and_shared(&[limit], |world| {
        let pods = world.pods.len();
        let pending: Vec<_> = (0..20).map(|_| world.call_and_wait(0, &[charge(1)])).collect();
        assert_eq!(world.in_turn(2 * pods, &[charge(1)]), 0);
        for mut call in pending {
            assert!(call.admitted);
            world.settle(&mut call, 0);
        }
        world.run(SECOND);
        for pod in 0..pods {
            assert!(world.call_and_wait(pod, &[charge(1)]).admitted, "pod {pod}");
        }

        // These charges stand, so the block outlasts the refill.
        while world.call_and_wait(0, &[charge(1)]).admitted {}
        world.run(120 * SECOND);
        assert_eq!(world.in_turn(2 * pods, &[charge(1)]), 0);
    });
}

#[test]
fn a_pause_reaches_pods_that_never_used_the_key() {
    alone_and_shared(&[bucket(1_000_000, SECOND)], |world| {
        world.on(0, |limiter, now| limiter.pause(LIMIT, KEY, Duration::from_secs(5), now));
        world.run(5 * MS);
        let left = world.on(world.last(), |limiter, now| limiter.paused_for(LIMIT, KEY, now));
        assert!(left.is_some_and(|left| left.as_millis().abs_diff(4995) < 5), "{left:?}");
        assert_eq!(world.at_once(9, &[charge(1)]), 0);
        world.run(5 * SECOND);
        assert_eq!(world.at_once(9, &[charge(1)]), 9);
    });
}

#[test]
fn a_ramp_grows_with_use_and_falls_back_when_idle() {
    let ramp = Some(Ramp { percent: 50, per: Duration::from_secs(10), above: 40 });
    alone_and_shared(&[LimitSpec { ramp, ..bucket(200, SECOND) }], |world| {
        let rate = |world: &mut World| {
            for nth in 0..4000 {
                _ = world.call(nth % world.pods.len(), &[charge(1)]);
                world.run(10 * SECOND / 4000);
            }
            world.finish().iter().filter(|outcome| outcome.admitted).count() as f64 / 10.0
        };
        for expected in [44.0, 62.0, 93.0, 140.0, 206.0, 200.0] {
            let rate = rate(world);
            assert!((rate / expected - 1.0).abs() < 0.03, "{rate}, not {expected}");
        }
        world.run(30 * SECOND);
        assert!(rate(world) < 45.0);
    });
}

fn slots(limit: u64) -> LimitSpec {
    spec(Algorithm::Concurrent, limit, SECOND)
}

#[test]
fn a_slot_is_held_until_released_however_long() {
    alone_and_shared(&[slots(1)], |world| {
        for holder in world.serving() {
            let mut held = world.call_and_wait(holder, &[charge(1)]);
            assert!(held.admitted);
            world.run(MINUTE);
            assert_eq!(world.at_once(6, &[charge(1)]), 0);
            world.settle(&mut held, 0);
            world.settle(&mut held, 0);
            world.run(2 * MS);
        }
        assert_eq!(world.at_once(6, &[charge(1)]), 1);
    });
}

#[test]
fn a_dead_pods_slots_return_within_ten_seconds_and_the_livings_stay() {
    for_seeds(3, |seed| {
        for dead in 0..4 {
            let mut world = World::new(4, &[slots(2)], Network::HEALTHY, seed);
            assert!(
                [dead, (dead + 1) % 4]
                    .iter()
                    .all(|pod| world.call_and_wait(*pod, &[charge(1)]).admitted)
            );
            world.run(SECOND);
            world.kill(dead);
            assert_eq!(world.at_once(6, &[charge(1)]), 0);
            world.run(10 * SECOND);
            assert_eq!(world.at_once(6, &[charge(1)]), 1, "pod {dead}");
        }
    });
}

#[test]
fn slots_in_use_stay_within_the_limit_and_near_it() {
    for (pods, limit) in [(3, 5), (10, 20), (10, 400), (50, 400)] {
        let mut world = cluster(pods, slots(limit));
        let (mut held, mut most, mut total) = (Vec::<(u64, Outcome)>::new(), 0, 0);
        let step = 100 * MS / limit;
        for _ in 0..10 * SECOND / step {
            let pod = world.random.usize(..pods);
            _ = world.call(pod, &[charge(1)]);
            world.run(step);
            for outcome in
                std::mem::take(&mut world.outcomes).into_iter().filter(|outcome| outcome.admitted)
            {
                held.push((world.now + world.random.u64(100 * MS..700 * MS), outcome));
            }
            (most, total) = (most.max(held.len() as u64), total + held.len() as u64);
            let now = world.now;
            held.extract_if(.., |(ends, _)| *ends <= now)
                .for_each(|(_, mut outcome)| world.settle(&mut outcome, 0));
        }
        let mean = total / (10 * SECOND / step);
        assert!(
            most <= limit + limit / 20 && mean >= limit * 8 / 10,
            "{pods} pods: at most {most}, on average {mean}"
        );
    }
}

#[test]
fn the_busiest_keys_come_first() {
    let mut world = cluster(1, bucket(10, HOUR));
    (1..=5)
        .for_each(|key| _ = world.call(0, &[Charge { key: KeyId(key), ..charge(key * 7 % 10) }]));
    let mut ranking = Ranking::busiest(LIMIT, 2);
    while !world.on(0, |limiter, now| limiter.rank(&mut ranking, now)) {}
    assert_eq!(ranking.into_keys(), [KeyId(4), KeyId(1)]);
}

#[test]
fn slots_taken_before_a_limit_was_removed_free_none_when_it_is_back() {
    let slots = [spec(Algorithm::Concurrent, 1, SECOND)];
    alone_and_shared(&slots, |world| {
        let mut old = world.call_and_wait(0, &[charge(1)]);
        for limits in [&[][..], &slots] {
            world.limits = limits.to_vec();
            world.push_config();
            world.run(SECOND);
        }
        assert!(old.admitted && world.call_and_wait(0, &[charge(1)]).admitted);
        world.settle(&mut old, 0);
        world.run(SECOND);
        assert_eq!(world.in_turn(3, &[charge(1)]), 0);
    });
}
