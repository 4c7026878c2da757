//! The ways that shared limits are known to go wrong.

use headgate_limiter::*;

use crate::sim::*;

const ONE: &[Charge] = &[Charge::new(LIMIT, KEY, 1)];

#[test]
fn scaling_does_not_multiply_the_limit() {
    let mut faults = Vec::new();
    for (at, pods) in [(5 * SECOND, 1..3), (15 * SECOND, 3..10)] {
        faults.push((at, Fault::List(pods.len())));
        faults.extend(pods.map(|pod| (at + 3 * SECOND, Fault::Start(pod))));
    }
    faults.extend((0..8).map(|pod| (25 * SECOND, Fault::Stop(Who::Pod(pod)))));
    faults.push((35 * SECOND, Fault::Unlist(0, 8)));
    for spread in [Spread::Even, Spread::OnePod] {
        for_seeds(5, |seed| {
            let scenario = Scenario::new(1, bucket(100, SECOND), 10.0, spread, seed);
            let run = Scenario { faults: faults.clone(), duration: 40 * SECOND, ..scenario }.run();
            assert!(
                run.error() < 0.01 && run.worst_excess() < 0.25,
                "{} {}",
                run.error(),
                run.worst_excess()
            );
        });
    }
}

#[test]
fn idle_usage_survives_replacing_every_pod() {
    for network in [Network::HEALTHY, Network { loss: 0.0, ..Network::ROUGH }] {
        for_seeds(20, |seed| {
            let mut world = World::new(3, &[spec(Algorithm::FixedWindow, 10, HOUR)], network, seed);
            assert_eq!(world.in_turn(4, ONE), 4);
            (0..3).for_each(|old| world.replace(old));
            assert_eq!(world.at_once(20, ONE), 6);
        });
    }
}

#[test]
fn new_pods_start_no_shard_on_old_news_of_a_pod_that_does_not_answer() {
    let mut world = cluster(1, spec(Algorithm::FixedWindow, 10, HOUR));
    // Pods 1 to 3 meet while none of them knows of pod 0's shards.
    world.cut = Box::new(|from, to| (from == 0) != (to == 0));
    let new: Vec<_> = (0..3).map(|_| world.list_new_pod()).collect();
    world.push_config();
    new.into_iter().for_each(|pod| world.start(pod));
    world.run(3 * SECOND);
    // Pod 1 is given the shards, and then pod 0 refuses connections.
    world.cut = Box::new(|from, to| (from < 2) != (to < 2));
    world.run(2 * SECOND);
    world.kill(0);
    world.cut = Box::new(|from, to| (from == 1) != (to == 1));
    world.run(5 * SECOND);
    for (pod, key) in (2..4).flat_map(|pod| (0..200).map(move |key| (pod, KeyId(key)))) {
        assert_eq!(world.on(pod, |limiter, now| limiter.holding(LIMIT, key, now)).term, None);
    }
}

#[test]
fn a_leaver_passes_over_a_dead_replica() {
    for dead in 1..5 {
        let mut world = cluster(5, spec(Algorithm::FixedWindow, 10, HOUR));
        assert_eq!(world.in_turn(4, ONE), 4);
        let owner = world.owner(KEY);
        world.kill((owner + dead) % 5);
        world.stop(owner);
        world.run(500 * MS);
        assert!(world.pods[owner].limiter.is_none());
        assert_eq!(world.in_turn(20, ONE), 6);
    }
}

#[test]
fn reconfiguring_does_not_refill() {
    alone_and_shared(
        &[bucket(10, HOUR), LimitSpec { id: LimitId(2), ..bucket(5, SECOND) }],
        |world| {
            assert_eq!(world.at_once(20, ONE), 10);
            for _ in 0..20 {
                world.limits.reverse();
                world.push_config();
                world.run(50 * MS);
                assert_eq!(world.at_once(3, ONE), 0);
            }
        },
    );
}

#[test]
fn edited_numbers_apply_with_usage_kept_and_deleting_ends_the_limit() {
    for algorithm in [
        Algorithm::TokenBucket,
        Algorithm::SlidingWindow,
        Algorithm::SlidingLog,
        Algorithm::FixedWindow,
    ] {
        alone_and_shared(&[spec(algorithm, 5, HOUR)], |world| {
            for (limit, admitted) in [(5, 5), (10, 5), (3, 0), (12, 2)] {
                world.limits[0].limit = limit;
                world.push_config();
                world.run(200 * MS);
                assert_eq!(world.at_once(20, ONE), admitted, "{algorithm:?} at {limit}");
            }
            world.limits.clear();
            world.push_config();
            world.run(20 * MS);
            assert_eq!(world.at_once(20, ONE), 20);
        });
    }
}

#[test]
fn requests_waiting_on_a_deleted_policy_pass() {
    let mut world = cluster(3, spec(Algorithm::LeakyBucket, 10, HOUR));
    let pod = (world.owner(KEY) + 1) % 3;
    (0..3).for_each(|_| _ = world.call(pod, ONE));
    world.run(10 * MS);
    _ = world.call(pod, ONE);
    world.on(pod, |limiter, now| limiter.configure(&[], now));
    assert_eq!(world.finish().iter().filter(|outcome| outcome.admitted).count(), 4);
}

#[test]
fn a_limit_that_reaches_pods_at_different_times_is_exact() {
    for_seeds(10, |seed| {
        let mut world = World::new(3, &[], Network::HEALTHY, seed);
        world.limits.push(bucket(5, MINUTE));
        world.configure(0);
        (0..20).for_each(|_| _ = world.call(0, ONE));
        world.run(60 * MS);
        world.push_config();
        assert_eq!(world.finish().iter().filter(|outcome| outcome.admitted).count(), 5);
    });
}

#[test]
fn spaced_calls_on_two_pods_share_one_token() {
    let mut world = cluster(2, bucket(1, 30 * SECOND));
    let admitted = (0..29).filter(|nth| {
        world.run(SECOND);
        world.call_and_wait(nth % 2, ONE).admitted
    });
    assert_eq!(admitted.collect::<Vec<_>>(), [0]);
}

#[test]
fn replayed_misdelivered_and_reordered_gossip_counts_once() {
    for_seeds(20, |seed| {
        let network = Network { duplication: 0.5, skew: 2 * SECOND, ..Network::ROUGH };
        let mut world = World::new(3, &[spec(Algorithm::FixedWindow, 1000, HOUR)], network, seed);
        world.tape = Some(Vec::new());
        assert_eq!(world.in_turn(3, ONE), 3);
        world.run(3 * SECOND);
        let mut tape = world.tape.take().unwrap();
        world.start(seed as usize % 3);
        world.run(3 * SECOND);
        world.random.shuffle(&mut tape);
        for (from, to, message) in tape {
            world.deliver(world.pods[from].id, from, message.clone());
            world.deliver(world.pods[from].id, to, message);
        }
        world.run(3 * SECOND);
        assert_eq!(world.used(ONE[0]), 3);
    });
}

#[test]
fn one_stalled_link_is_reported_bounded_and_healed() {
    for_seeds(2, |seed| {
        let mut world =
            World::new(50, &[spec(Algorithm::FixedWindow, 100_000, HOUR)], Network::HEALTHY, seed);
        let owner = world.owner(KEY);
        let pod = (owner + 1) % 50;
        world.cut = Box::new(move |from, to| (from, to) == (pod, owner));
        for _ in 0..100 {
            assert!(world.call_and_wait(pod, ONE).admitted);
            world.run(50 * MS);
        }
        let health = world.health(pod);
        assert_eq!((health.silent, health.isolated), (vec![world.pods[owner].id], false));
        assert!(health.lag.as_secs() >= 4);
        world.cut = Box::new(|_, _| false);
        world.run(2 * SECOND);
        assert_eq!((world.health(pod).silent, world.used(ONE[0])), (vec![], 100));
    });
}

#[test]
fn a_replica_cut_from_its_owner_does_not_double_the_limit() {
    for other in 1..3 {
        let mut world = cluster(3, bucket(100, SECOND));
        let owner = world.owner(KEY);
        let pod = (owner + other) % 3;
        world.cut = Box::new(move |from, to| [(pod, owner), (owner, pod)].contains(&(from, to)));
        for nth in 0..30_000 {
            _ = world.call(nth % 3, ONE);
            world.run(MS);
        }
        let late =
            world.finish().into_iter().filter(|one| one.admitted && one.arrived > 13 * SECOND);
        let rate = late.count() / 20;
        assert!((95..=135).contains(&rate), "{rate} a second");
    }
}

#[test]
fn an_idle_group_is_in_sync_within_seconds_and_names_a_dead_pod() {
    for pods in [2, 3, 50, 200] {
        let mut world = cluster(pods, bucket(1, SECOND));
        for _ in 0..10 {
            assert!(
                (0..pods).all(|pod| world.health(pod).silent.is_empty()),
                "{pods} pods at {}",
                world.now
            );
            world.run(SECOND);
        }
        world.kill(0);
        world.run(11 * SECOND);
        assert!((1..pods).all(|pod| world.health(pod).silent == [world.pods[0].id]));
    }
}

#[test]
fn pods_that_have_not_started_take_no_share() {
    let mut world =
        cluster(1, LimitSpec { when_isolated: WhenIsolated::Deny, ..bucket(100, SECOND) });
    (0..9).for_each(|_| _ = world.list_new_pod());
    world.push_config();
    world.run(20 * SECOND);
    world.start(1);
    world.run(20 * SECOND);
    assert_eq!(world.health(1).peers, 2);
    assert!((100..=125).contains(&world.at_once(1000, ONE)));
}

#[test]
fn a_cold_start_is_exact_and_waits_only_for_missing_pods() {
    for_seeds(10, |seed| {
        for (started, longest) in [(3, 500 * MS), (2, 2500 * MS)] {
            let mut world = World::cold(3, &[bucket(5, MINUTE)], Network::HEALTHY, seed);
            for pod in 0..started {
                world.start(pod);
                world.run(20 * MS);
            }
            assert_eq!(world.at_once(50, ONE), 5, "{started} started");
            assert!(world.now < longest);
        }
    });
}

#[test]
fn a_drained_key_outlasts_a_table_full_of_new_ones() {
    alone_and_shared(&[bucket(20, HOUR)], |world| {
        world.set_key_budget(50_000);
        assert_eq!(world.in_turn(30, ONE), 20);
        for key in 1..=5000 {
            _ = world.call(key % world.pods.len(), &[Charge { key: KeyId(key as u64), ..ONE[0] }]);
            world.run(MS / 10);
        }
        world.finish();
        assert_eq!(world.at_once(30, ONE), 0);
        assert!(
            world.stats(LIMIT).iter().all(|stats| stats.bytes <= 50_000 && stats.evictions > 0)
        );
    });
}

#[test]
fn idle_keys_are_swept() {
    alone_and_shared(&[bucket(20, SECOND)], |world| {
        (0..5000).for_each(|key| _ = world.call(0, &[Charge { key: KeyId(key), ..ONE[0] }]));
        world.run(20 * SECOND);
        assert!(
            world
                .stats(LIMIT)
                .iter()
                .all(|stats| (stats.keys, stats.evictions) == (0, 0) && stats.bytes < 50_000)
        );
    });
}

#[test]
fn refused_calls_are_charged_nowhere() {
    let wide = Charge { limit: LimitId(2), ..ONE[0] };
    alone_and_shared(
        &[bucket(5, MINUTE), LimitSpec { id: wide.limit, ..bucket(100, HOUR) }],
        |world| {
            for (user, order) in [(1, [0, 1]), (2, [1, 0])] {
                let charges = order.map(|at| [Charge { key: KeyId(user), ..ONE[0] }, wide][at]);
                assert_eq!(world.at_once(200, &charges), 5);
                world.run(200 * MS);
                assert_eq!(world.used(wide), 5 * user);
            }
        },
    );
}

#[test]
fn a_budget_is_split_by_a_partition_and_added_up_after() {
    for with_owner in [true, false] {
        for_seeds(3, |seed| {
            let mut world =
                World::new(5, &[spec(Algorithm::FixedWindow, 1000, DAY)], Network::HEALTHY, seed);
            assert_eq!(world.in_turn(600, ONE), 600);
            world.run(SECOND);
            let first = world.owner(KEY) + usize::from(!with_owner);
            let inside = move |pod| [first % 5, (first + 1) % 5].contains(&pod);
            world.cut = Box::new(move |from, to| inside(from) != inside(to));
            world.run(10 * SECOND);
            let spent = world.in_turn(2000, ONE) as u64;
            // A side with neither keeper goes by its cached copies.
            assert!((395..=420).contains(&spent), "{spent}");
            world.cut = Box::new(|_, _| false);
            world.run(2 * SECOND);
            assert_eq!(world.used(ONE[0]), 600 + spent);
        });
    }
}

#[test]
fn a_budget_resets_once_and_late_gossip_stays_in_its_month() {
    for_seeds(5, |seed| {
        let budget = LimitSpec::new(LIMIT, Algorithm::FixedWindow, 1200, Period::Months(1));
        let mut world = World::cold(3, &[budget], Network::HEALTHY, seed);
        world.now = 28 * DAY - 5 * SECOND;
        (0..3).for_each(|pod| world.start(pod));
        world.run(4 * SECOND);
        let owner = world.owner(KEY);
        let pod = (owner + 1) % 3;
        let mut reserved = world.call_and_wait(pod, &[charge(600)]);
        world.run(500 * MS);
        // Spent in January, and heard of in February.
        world.pause(owner, 600 * MS);
        assert!(world.call_and_wait(pod, &[charge(20)]).admitted);
        world.run(SECOND);
        assert_eq!(world.used(ONE[0]), 0);
        assert_eq!(world.in_turn(3, &[charge(400)]), 3);
        world.settle(&mut reserved, 0);
        world.run(SECOND);
        assert_eq!((world.used(ONE[0]), world.at_once(10, ONE)), (1200, 0));
    });
}

#[test]
fn clocks_far_apart_do_not_loosen_a_window() {
    for_seeds(4, |seed| {
        let scenario =
            Scenario::new(5, spec(Algorithm::FixedWindow, 200, SECOND), 5.0, Spread::Even, seed);
        let network = Network { skew: 10 * SECOND, ..Network::HEALTHY };
        let run = Scenario { network, duration: 30 * SECOND, ..scenario }.run();
        assert!(run.error() < 0.06, "{}", run.error());
    });
}
