//! Admitted against time, beside the two usual ways to share a limit without a store.

use std::fmt::Write;

use headgate_limiter::LimitSpec;

use crate::sim::*;

const PODS: usize = 10;
const RATE: u64 = 100;
const SECONDS: usize = 24;
const BIN: u64 = SECOND;

const WIDTH: f64 = 860.0;
const LEFT: f64 = 48.0;
const PANEL: f64 = 150.0;
const GAP: f64 = 40.0;
const TOP: f64 = 84.0;

const PHASES: [(usize, &str, f64, Spread); 4] = [
    (0, "Half the limit", 0.5, Spread::Even),
    (4, "Twice the limit, all on one pod", 2.0, Spread::OnePod),
    (11, "Half the limit", 0.5, Spread::Even),
    (15, "A flood of 100× on every pod", 100.0, Spread::Even),
];

fn bins(admitted: impl Iterator<Item = u64>) -> [f64; SECONDS] {
    let mut bins = [0.0; SECONDS];
    admitted.for_each(|at| bins[(at / BIN) as usize] += 1.0);
    bins
}

/// Each pod has a bucket for its part of the limit.
fn divided(calls: &[Outcome], limit: &LimitSpec) -> [f64; SECONDS] {
    let mut buckets =
        vec![Judge::new(&LimitSpec { limit: RATE / PODS as u64, ..limit.clone() }); PODS];
    bins(
        calls
            .iter()
            .filter(|call| buckets[call.pod].admits(1, EPOCH + call.arrived))
            .map(|call| call.arrived),
    )
}

/// Each pod has a bucket for the whole limit, and every 100 ms takes off what the others spent.
fn gossip_alone(calls: &[Outcome], limit: &LimitSpec) -> [f64; SECONDS] {
    let (mut buckets, mut spent, mut round) = (vec![Judge::new(limit); PODS], [0; PODS], 0);
    let admits = |call: &&Outcome| {
        let wall = EPOCH + call.arrived;
        if std::mem::replace(&mut round, call.arrived / (100 * MS)) != round {
            let total: u64 = spent.iter().sum();
            buckets
                .iter_mut()
                .zip(spent)
                .for_each(|(bucket, own)| _ = bucket.excess(total - own, wall));
            spent = [0; PODS];
        }
        let admitted = buckets[call.pod].admits(1, wall);
        spent[call.pod] += u64::from(admitted);
        admitted
    };
    bins(calls.iter().filter(admits).map(|call| call.arrived))
}

pub fn svg() -> String {
    let limit = bucket(RATE, SECOND);
    let faults = PHASES.map(|(at, _, factor, spread)| {
        (at as u64 * SECOND, Fault::SetLoad(Load::new(factor, spread)))
    });
    let scenario = Scenario::new(PODS, limit.clone(), 0.5, Spread::Even, 1);
    let mut run =
        Scenario { faults: faults.to_vec(), duration: SECONDS as u64 * SECOND, ..scenario }.run();
    run.outcomes.sort_by_key(|outcome| outcome.arrived);
    let central = bins(run.judged.iter().filter(|call| call.1).map(|call| call.0));
    let panels = [
        (
            "Headgate",
            "#1a7f64",
            bins(run.outcomes.iter().filter(|call| call.admitted).map(|call| call.arrived)),
        ),
        ("The limit divided by pods", "#c2710c", divided(&run.outcomes, &limit)),
        ("Gossip alone, every 100 ms", "#b23a6b", gossip_alone(&run.outcomes, &limit)),
    ];
    let height = TOP + 3.0 * (PANEL + GAP);
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{WIDTH}' height='{height}' font-family='sans-serif' font-size='12'>\n\
         <rect width='100%' height='100%' fill='white'/>\n\
         <text x='{LEFT}' y='22' font-size='15'>Requests admitted each second by {PODS} pods sharing {RATE} a second. \
         The line is one central bucket.</text>\n"
    );
    for (at, name, ..) in PHASES {
        let x = x(at);
        writeln!(svg, "<path d='M{x:.0} 36V{}' stroke='#ccc'/><text x='{:.0}' y='48' fill='#555'>{name}</text>", height - GAP, x + 5.0).unwrap();
    }
    for (nth, (name, colour, admitted)) in panels.iter().enumerate() {
        panel(&mut svg, TOP + nth as f64 * (PANEL + GAP), name, colour, admitted, &central);
    }
    for second in (0..=SECONDS).step_by(4) {
        writeln!(
            svg,
            "<text x='{:.0}' y='{}' text-anchor='middle' fill='#555'>{second} s</text>",
            x(second),
            height - GAP + 18.0
        )
        .unwrap();
    }
    svg + "</svg>\n"
}

fn x(second: usize) -> f64 {
    LEFT + second as f64 * (WIDTH - LEFT - 20.0) / SECONDS as f64
}

/// A bar that is off the scale is cut, and labelled.
fn panel(svg: &mut String, top: f64, name: &str, colour: &str, admitted: &[f64], central: &[f64]) {
    let most = 3.0 * RATE as f64;
    let y = |count: f64| top + PANEL * (1.0 - count.min(most) / most);
    writeln!(
        svg,
        "<text x='{}' y='{}' font-weight='bold' fill='{colour}'>{name}</text>",
        LEFT + 5.0,
        top - 8.0
    )
    .unwrap();
    for count in [0.0, 100.0, 200.0, most] {
        let (y, label) = (y(count), LEFT - 6.0);
        writeln!(svg, "<path d='M{LEFT} {y}H{:.0}' stroke='#e4e4e4'/><text x='{label}' y='{}' text-anchor='end' fill='#555'>{count}</text>", x(SECONDS), y + 4.0).unwrap();
    }
    let mut line = String::new();
    for (second, (&count, &judged)) in admitted.iter().zip(central).enumerate() {
        let (left, right) = (x(second), x(second + 1));
        writeln!(
            svg,
            "<path d='M{:.1} {}V{:.1}H{:.1}V{}' fill='{colour}' opacity='.6'/>",
            left + 1.0,
            y(0.0),
            y(count),
            right - 1.0,
            y(0.0)
        )
        .unwrap();
        if count > most {
            writeln!(
                svg,
                "<text x='{:.0}' y='{}' text-anchor='middle'>{count}</text>",
                (left + right) / 2.0,
                top - 4.0
            )
            .unwrap();
        }
        write!(line, "{left:.1},{0:.1} {right:.1},{0:.1} ", y(judged)).unwrap();
    }
    writeln!(svg, "<polyline points='{line}' fill='none' stroke='#222' stroke-width='1.5'/>")
        .unwrap();
}
