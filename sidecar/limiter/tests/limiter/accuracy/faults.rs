//! Cases with a broken network, failing pods and rollouts.

use headgate_limiter::{Algorithm, Charge, KeyId, LimitSpec, Refusal, WhenIsolated};

use super::{Figure, Setting};
use crate::sim::*;

pub fn rough_network(setting: Setting) -> Vec<Figure> {
    let error = |spread| {
        100.0 * Scenario { network: Network::ROUGH, ..setting.scenario(2.0, spread) }.run().error()
    };
    let name = "2× with 5% loss, 5% duplicates, 1–5 ms delay and clocks 200 ms apart: error";
    vec![Figure::at_most(name, 2.0, "%", [Spread::Even, Spread::MovingHotSpot].map(error))]
}

pub fn failed_owner(setting: Setting) -> Vec<Figure> {
    let who = Who::Owner;
    let measure = |fault| {
        let faults = vec![(5 * SECOND + 300 * MS, fault)];
        let run =
            Scenario { faults, duration: 25 * SECOND, ..setting.scenario(10.0, Spread::Even) }
                .run();
        // A paused pod's own requests wait for it, whatever the limiter does.
        let waits = run.outcomes.iter().map(|one| (one.decided - one.arrived, one.decided));
        let resumed = if let Fault::Pause(_, time) = fault { 5300 * MS + time } else { 0 };
        let longest = waits
            .filter(|(_, decided)| !(resumed..=resumed + 1).contains(decided))
            .max()
            .unwrap()
            .0;
        let shortfall = 1.0 - run.admitted(0..u64::MAX) / run.judge_admitted(0..u64::MAX);
        (longest as f64 / MS as f64, (run.worst_excess(), 100.0 * shortfall.max(0.0)))
    };
    let faults = [
        Fault::Pause(who, 300 * MS),
        Fault::Pause(who, 5 * SECOND),
        Fault::Kill(who),
        Fault::LoseNode(who),
        Fault::Restart(who),
    ];
    let (waits, (excesses, shortfalls)): (Vec<_>, (Vec<_>, Vec<_>)) =
        faults.map(measure).into_iter().unzip();
    vec![
        Figure::at_most(
            "Owner paused, killed, restarted or lost at 10×: longest wait",
            300.0,
            " ms",
            waits,
        ),
        Figure::at_most("The same: worst excess", 1.0, " bursts", excesses),
        Figure::at_most("The same: admitted too few, over 25 s", 5.0, "%", shortfalls),
    ]
}

/// The owner is lost as a window begins, so its stand-in halves what is left many times over.
#[test]
fn a_stand_in_for_a_fixed_window_adds_little_to_the_wait() {
    let setting = Setting { pods: 3, algorithm: Algorithm::FixedWindow, seed: 1, long: false };
    let figures = failed_owner(setting);
    assert!(figures.iter().all(Figure::is_met), "{figures:?}");
}

/// The largest minority is cut off, and after healing the load drops to half the limit.
fn partitioned(
    setting: Setting,
    when_isolated: WhenIsolated,
    with_owner: bool,
    one_way: bool,
) -> (Run, u64) {
    let full = setting.long && with_owner && !one_way && when_isolated == WhenIsolated::Share;
    let full = full && (setting.pods <= 10 || setting.algorithm == Algorithm::TokenBucket);
    let healed = 2 * SECOND + if full { 10 * MINUTE } else { 40 * SECOND };
    let faults = vec![
        (2 * SECOND, Fault::Partition { size: (setting.pods - 1) / 2, with_owner, one_way }),
        (healed, Fault::Heal),
        (healed + 6 * SECOND, Fault::SetLoad(Load::new(0.5, Spread::Even))),
    ];
    let limit = LimitSpec { when_isolated, ..spec(setting.algorithm, 250, SECOND) };
    let scenario = Scenario {
        limit,
        faults,
        duration: healed + 12 * SECOND,
        ..setting.scenario(4.0, Spread::Even)
    };
    (scenario.run(), healed)
}

pub fn partition(setting: Setting) -> Vec<Figure> {
    let measure = |(with_owner, one_way)| {
        let (run, healed) = partitioned(setting, WhenIsolated::Share, with_owner, one_way);
        let ratio = |from, to| run.admitted(from..to) / run.judge_admitted(from..to);
        // A short run would be mostly the seconds it takes to notice.
        let from = if healed > 5 * MINUTE { 2 * SECOND } else { 17 * SECOND };
        let locked_out =
            run.during(healed + 8 * SECOND..u64::MAX).filter(|outcome| !outcome.admitted).count();
        [
            ratio(from, healed),
            100.0 * (ratio(healed + 2 * SECOND, healed + 6 * SECOND) - 1.0).abs(),
            locked_out as f64,
        ]
    };
    let runs = [(true, false), (false, false), (true, true)].map(measure);
    vec![
        Figure::at_most(
            "10-minute partition, one-way or two-way, `Share`: rate, of the limit",
            1.5,
            "×",
            runs.map(|run| run[0]),
        ),
        Figure::at_most("The same: error from 2 s after healing", 5.0, "%", runs.map(|run| run[1])),
        Figure::at_most(
            "The same: refused once the load is back under the limit",
            0.0,
            " calls",
            runs.map(|run| run[2]),
        ),
    ]
}

pub fn allow_and_deny(setting: Setting) -> Vec<Figure> {
    let wrong = |when_isolated| {
        let (run, healed) = partitioned(setting, when_isolated, true, false);
        let as_told = |outcome: &Outcome| match when_isolated {
            WhenIsolated::Allow => outcome.admitted,
            _ => outcome.reading.refusal == Some(Refusal::Isolated),
        };
        let (cut_off, others): (Vec<&Outcome>, Vec<_>) = run
            .during(17 * SECOND..healed)
            .partition(|outcome| run.minority.contains(&outcome.pod));
        let majority_rate = others.iter().filter(|outcome| outcome.admitted).count() as f64
            / run.judge_admitted(17 * SECOND..healed);
        assert!(
            (majority_rate - 1.0).abs() < 0.02,
            "the majority admitted {majority_rate} of the rate: {setting:?}"
        );
        assert!(!cut_off.is_empty());
        let locked_out =
            run.during(healed + 8 * SECOND..u64::MAX).filter(|outcome| !outcome.admitted);
        cut_off.into_iter().filter(|outcome| !as_told(outcome)).chain(locked_out).count() as f64
    };
    let name = "The same with `Allow` and `Deny`: decided otherwise, from 15 s in";
    vec![Figure::at_most(name, 0.0, " calls", [WhenIsolated::Allow, WhenIsolated::Deny].map(wrong))]
}

const KEYS: u64 = 100;

/// Spends part of a year's quota on many keys through `faults`, and some keys go idle early. Gives
/// how much the owners' counts then differ from what was admitted.
fn usage_lost(setting: Setting, pods: usize, mut faults: Vec<(u64, Fault)>, duration: u64) -> f64 {
    let limit = spec(setting.algorithm, 100_000, 36_500 * DAY);
    // 500 requests a second in all.
    let factor = |keys| 500.0 * (36_500 * DAY / SECOND) as f64 / (100_000 * keys) as f64;
    let load = |keys| Load { keys, ..Load::new(factor(keys), Spread::Even) };
    faults.insert(0, (SECOND, Fault::SetLoad(load(KEYS / 2))));
    let mut run = Scenario {
        pods,
        limit,
        load: load(KEYS),
        faults,
        duration,
        ..setting.scenario(0.0, Spread::Even)
    }
    .run();
    run.world.run(3 * SECOND);
    assert!(run.outcomes.iter().all(|outcome| outcome.admitted), "{setting:?}");
    let difference = |key| {
        let charge = Charge { key: KeyId(key), ..charge(1) };
        let spent = run.outcomes.iter().filter(|outcome| outcome.charge == charge).count() as u64;
        let used = run.world.used(charge);
        if used != spent {
            println!("{pods} pods: key {key} has {used}, not {spent}");
        }
        used.abs_diff(spent)
    };
    (0..KEYS).map(difference).sum::<u64>() as f64
}

pub fn rollouts(setting: Setting) -> Vec<Figure> {
    let pods = setting.pods;
    // As a Deployment does, a quarter at a time.
    let mut replace = Vec::new();
    let mut at = 2 * SECOND;
    for wave in (0..pods).collect::<Vec<_>>().chunks(pods.div_ceil(4)) {
        replace.push((at, Fault::List(wave.len())));
        let spaced = |start: u64| {
            wave.iter()
                .zip(0..)
                .map(move |(old, nth)| (start + nth * SECOND / wave.len() as u64, *old))
        };
        replace.extend(spaced(at + SECOND).map(|(at, old)| (at, Fault::Start(pods + old))));
        replace.extend(spaced(at + 4 * SECOND).map(|(at, old)| (at, Fault::Stop(Who::Pod(old)))));
        replace.push((at + 6 * SECOND, Fault::Unlist(wave[0], wave[0] + wave.len())));
        replace.push((at + 6 * SECOND, Fault::SetLimit(100_000 + at / SECOND)));
        at += 7 * SECOND;
    }
    let lost = [usage_lost(setting, pods, replace, at), lost_in_scaling(setting)];
    let name =
        "Replacing every pod, scaling 1, 10, 2, and edits, at 500 calls a second: usage miscounted";
    vec![Figure::at_most(name, 0.0, " calls", lost)]
}

/// The nine start a millisecond apart, so a shard may change hands several times on its way.
fn lost_in_scaling(setting: Setting) -> f64 {
    let mut scale = vec![(2 * SECOND, Fault::List(9))];
    scale.extend((1..10).map(|pod| (3 * SECOND + pod as u64 * MS, Fault::Start(pod))));
    scale.extend((0..8).map(|pod| (7 * SECOND, Fault::Stop(Who::Pod(pod)))));
    scale.push((9 * SECOND, Fault::Unlist(0, 8)));
    usage_lost(setting, 1, scale, 11 * SECOND)
}

#[test]
fn scaling_counts_each_call_once_however_hand_overs_race() {
    for_seeds(200, |seed| {
        let setting = Setting { pods: 1, algorithm: Algorithm::TokenBucket, seed, long: false };
        assert_eq!(lost_in_scaling(setting), 0.0);
    });
}

pub fn crash(setting: Setting) -> Vec<Figure> {
    let lost = |faults| usage_lost(setting, setting.pods, faults, 8 * SECOND) / 500.0 * 1000.0;
    let crashes = [
        vec![(2 * SECOND, Fault::Kill(Who::Pod(0))), (5 * SECOND, Fault::Unlist(0, 1))],
        vec![(2 * SECOND, Fault::LoseNode(Who::Pod(0))), (7 * SECOND, Fault::Unlist(0, 1))],
        vec![(2 * SECOND, Fault::Restart(Who::Owner))],
    ];
    vec![Figure::at_most(
        "A crash: usage miscounted, as time at that rate",
        100.0,
        " ms",
        crashes.map(lost),
    )]
}
