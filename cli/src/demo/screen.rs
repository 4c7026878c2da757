//! What the demo shows. It fits 80 columns, and needs no colour.

use std::time::Duration;

use console::{Style, style};
use headgate_crds::Mode;

use super::{
    Measure, OVERLOAD, STEPS, Step,
    load::{Counts, Spread},
};
use crate::output::{Cell, Table, counted, grouped, percent};

/// The limit's length on a bar, in characters.
const LIMIT_WIDTH: usize = 8;
const BAR_WIDTH: usize = LIMIT_WIDTH * OVERLOAD as usize;
const PROGRESS_WIDTH: usize = 12;

pub fn introduction(limit: u32) -> Vec<String> {
    let [limit, load] = [limit, limit * OVERLOAD].map(|rate| style(grouped(rate.into())).bold());
    vec![
        format!("{}: one rate limit across pods, with no Redis", style("Headgate").bold()),
        String::new(),
        "           ┌─ pod-1 ─┐          Each pod is a real sidecar process.".into(),
        format!("  clients ─┼─ pod-2 ─┼─ app     They gossip, to share {limit} requests a second."),
        format!("           └─ pod-3 ─┘          The clients send {load} a second."),
        String::new(),
    ]
}

/// Averages since the step's measuring began.
pub fn step(index: usize, measure: &Measure, length: Duration, limit: u32) -> Vec<String> {
    let step = &STEPS[index];
    let rate = |count: u64| count as f64 / measure.elapsed.as_secs_f64().max(f64::EPSILON);
    let scale = |count| (rate(count) / f64::from(limit) * LIMIT_WIDTH as f64).round() as usize;
    let marker = format!("{}┌ limit {}", " ".repeat(LIMIT_WIDTH), grouped(limit.into()));
    let mut table =
        Table::new(["a second", ">offered", ">admitted", ">refused", ">would refuse", &marker]);
    let total = Counts::sum(&measure.pods);
    let pods =
        (1..).zip(measure.pods).map(|(n, counts)| (format!("pod-{n}"), counts, Style::new()));
    for (name, counts, weight) in pods.chain([("total".into(), total, Style::new().bold())]) {
        let number = |count, colour: Style| {
            let colour = if count == 0 { Style::new().dim() } else { colour };
            Cell::styled(grouped(rate(count).round() as u64), &colour)
        };
        // The sidecar and the clients are not read at quite the same moment.
        let would_refuse = counts.would_refuse.min(counts.admitted);
        table.row([
            Cell::styled(name, &weight),
            number(counts.offered(), weight.clone()),
            number(counts.admitted, weight.clone().green()),
            number(counts.refused, weight.clone().red()),
            match step.mode {
                Mode::DryRun => number(would_refuse, weight.clone().yellow()),
                Mode::Enforce => Cell::styled("-", &Style::new().dim()),
            },
            bar(scale(counts.admitted - would_refuse), scale(counts.offered()), step.mode),
        ]);
    }

    let title = style(format!("{}/{} {}", index + 1, STEPS.len(), step.title)).bold().cyan();
    let done = (measure.elapsed.div_duration_f64(length) * PROGRESS_WIDTH as f64) as usize;
    let (title, findings) = if done < PROGRESS_WIDTH {
        let rest = style("─".repeat(PROGRESS_WIDTH - done)).dim();
        (format!("{title}  {}{rest}", style("━".repeat(done)).cyan()), Vec::new())
    } else {
        (title.to_string(), findings(step, total, f64::from(limit) * measure.elapsed.as_secs_f64()))
    };
    let body = table.lines().into_iter().chain(findings).map(|line| format!("  {line}"));
    [title].into_iter().chain(body).chain([String::new()]).collect()
}

/// Solid for what fits the limit and shaded for the rest, with a line at the limit.
fn bar(passed: usize, offered: usize, mode: Mode) -> Cell {
    let excess = if mode == Mode::DryRun { Style::new().yellow() } else { Style::new().red() };
    let cell = |at: usize| match at {
        _ if at < passed => Cell::styled("█", &Style::new().green()),
        _ if at < offered => Cell::styled("░", &excess),
        _ => " ".into(),
    };
    let stretch = |from, to| (from..to).map(cell).fold(Cell::from(""), Cell::and);
    let line = Cell::styled("│", &Style::new().dim());
    stretch(0, LIMIT_WIDTH).and(line).and(stretch(LIMIT_WIDTH, BAR_WIDTH))
}

/// `allowed` is how many requests the limit comes to over the step.
fn findings(step: &Step, total: Counts, allowed: f64) -> Vec<String> {
    let share = |count: u64| 100.0 * count as f64 / allowed;
    let admitted = style(format!("{:.1}% of the limit", share(total.admitted))).bold();
    let refused = percent(total.refused, total.offered());
    let mut lines = vec![match (step.mode, step.spread) {
        (Mode::DryRun, _) => format!(
            "The pods refused {refused}, and report that enforcing would refuse {}.",
            style(percent(total.would_refuse, total.offered())).bold(),
        ),
        (_, Spread::Even) => format!("Together the pods admitted {admitted}; {refused} got 429."),
        (_, Spread::OnePod) => format!("pod-1 alone admitted {admitted}, not just its third."),
    }];
    let sent = share(total.offered()) / f64::from(OVERLOAD);
    if sent < 90.0 {
        let note = format!("This machine is busy: the clients managed {sent:.0}% of their load.");
        lines.push(style(note).yellow().to_string());
    }
    if total.failed > 0 {
        let failed = counted(total.failed, "request");
        lines.push(style(format!("{failed} got neither 200 nor 429.")).red().to_string());
    }
    lines
}

pub fn ending() -> Vec<String> {
    let bold = |text| style(text).bold();
    vec![
        format!(
            "Next: {} tries a limit on your own access log,",
            bold("headgate replay POLICY LOG")
        ),
        format!("      and {} plays this demo on Kubernetes.", bold("make demo-cluster")),
    ]
}
