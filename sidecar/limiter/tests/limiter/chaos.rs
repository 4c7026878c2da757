//! Faults at random, with the invariants checked after every step.

use headgate_limiter::*;

use crate::sim::*;

const KEYS: u64 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Trouble {
    Join,
    Leave,
    /// Shorter than it takes to be counted as down.
    Stutter,
    Freeze,
    Reset,
    Partition,
    CutLinks,
    Crash,
    LoseNode,
    Restart,
    Unlist,
}

use Trouble::*;

fn heal(world: &mut World) {
    world.cut = Box::new(|_, _| false);
}

fn inflict(world: &mut World, trouble: Trouble) {
    let (running, serving) = (world.running(), world.serving());
    let (pod, other) =
        (*world.random.choice(&running).unwrap(), *world.random.choice(&running).unwrap());
    let dead: Vec<_> = world.listed.iter().copied().filter(|pod| !running.contains(pod)).collect();
    let (dead, mask) = (world.random.choice(dead), world.random.u64(..));
    let can_spare = serving.len() > 2 && serving.contains(&pod);
    // A rollout waits for that. A pod that knows of no running peer has nobody to hand over to.
    let mut peers = serving.iter().filter(|other| **other != pod);
    let has_ready_peer =
        peers.any(|other| world.pods[*other].limiter.as_ref().is_some_and(Limiter::is_ready));
    match trouble {
        Join if running.len() < 7 => {
            let new = world.list_new_pod();
            world.push_config();
            world.start(new);
        }
        Leave if can_spare && has_ready_peer => world.stop(pod),
        Stutter => world.pause(pod, mask % (400 * MS)),
        Freeze => world.pause(pod, mask % (6 * SECOND)),
        Reset if pod != other => world.end_stream(pod, other, StreamEnd::Failed, 0),
        Partition => world.cut = Box::new(move |from, to| mask >> from & 1 != mask >> to & 1),
        CutLinks => world.cut = Box::new(move |from, to| mask >> ((7 * from + to) % 64) & 1 == 1),
        Crash if can_spare => world.kill(pod),
        LoseNode if can_spare => world.lose_node(pod),
        Restart => world.start(dead.unwrap_or(pod)),
        Unlist => _ = dead.inspect(|dead| world.unlist(*dead..dead + 1)),
        _ => heal(world),
    }
}

/// Whatever happens, requests get verdicts in time, and the group comes together afterwards.
fn survive(troubles: &[Trouble], seed: u64) {
    let algorithm =
        [Algorithm::FixedWindow, Algorithm::TokenBucket, Algorithm::SlidingLog][seed as usize % 3];
    // With and without an allowance. No key comes near its limit, where late spending is forgiven.
    let limit = LimitSpec { is_long: seed % 5 < 2, ..spec(algorithm, 1_000_000, 36_500 * DAY) };
    let network = if seed.is_multiple_of(2) { Network::HEALTHY } else { Network::ROUGH };
    let mut world = World::new(2 + seed as usize % 4, &[limit], network, seed);
    // Enough that a hand-over takes a while, and faults fall within it.
    for key in 0..1500 {
        _ = world.call(0, &[keyed(100 + key, 1)]);
    }
    world.finish();
    world.millicores = [None, Some(10)][seed as usize / 4 % 2];
    for key in 0..KEYS {
        world.watch(keyed(key, 0));
        assert!(world.call_and_wait(0, &[keyed(key, 1)]).admitted);
    }
    // A bucket drops a refund that is older than its first charge, so those must reach their owners.
    world.run_until_true(|world| world.is_settled());
    for nth in 0..25 {
        // No partition lasts so long that new pods would start the shards afresh.
        if nth % 6 == 0 || world.random.u8(..8) == 0 {
            heal(&mut world);
        }
        let trouble = *world.random.choice(troubles).unwrap();
        println!("{}: {trouble:?}", world.now);
        inflict(&mut world, trouble);
        let gap = *world.random.choice(&[MS / 4, 5 * MS, 100 * MS]).unwrap();
        for _ in 0..world.random.u8(..40) {
            if let Some(&pod) = world.random.choice(&world.serving()) {
                let charge = keyed(world.random.u64(..KEYS), world.random.u64(1..4));
                _ = world.call(pod, &[charge]);
            }
            world.run(gap);
        }
    }
    heal(&mut world);
    (world.network, world.millicores) = (Network::HEALTHY, None);
    world.run(10 * SECOND);
    let running = world.running();
    world.listed.retain(|pod| running.contains(pod));
    world.push_config();
    world.run(10 * SECOND);
    assert_eq!((world.serving(), world.is_settled()), (running.clone(), true));
    assert!(world.comparisons() > 1000, "the invariants were hardly checked");
    world.finish();
    for &pod in &running {
        let health = world.health(pod);
        assert_eq!((health.peers, health.silent), (running.len(), vec![]), "pod {pod}");
        assert!(
            world.on(pod, |limiter, _| limiter.is_ready() && limiter.node_stats().pending == 0)
        );
    }
    for key in 10..30 {
        assert_eq!(world.at_once(12, &[keyed(key, 190_000)]), 5);
    }
}

#[test]
fn partitions_and_pauses_neither_lose_nor_double_a_unit() {
    for_seeds(60, |seed| survive(&[Join, Stutter, Freeze, Reset, Partition, CutLinks], seed));
}

#[test]
fn rollouts_neither_lose_nor_double_a_unit() {
    for_seeds(60, |seed| survive(&[Join, Join, Leave, Leave, Unlist, Stutter, Reset], seed));
}

#[test]
fn crashes_double_no_unit_that_was_not_in_doubt() {
    let troubles = [Join, Stutter, Freeze, Reset, Partition, Crash, LoseNode, Restart, Unlist];
    for_seeds(60, |seed| survive(&troubles, seed));
}
