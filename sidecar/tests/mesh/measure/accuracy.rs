//! Healthy sidecars against a central bucket.

use futures_util::future::join_all;
use tokio::time::{Duration, Instant, sleep};

use super::{
    PODS, Table,
    judge::{Bucket, admitted},
    percent, seconds, start_group,
    traffic::{Spread, Traffic},
};
use crate::mesh::load::{Outcome, fire};

const USUAL: Bucket = Bucket { rate: 100.0, burst: 100.0 };

#[derive(Clone, Copy)]
struct Case {
    pods: usize,
    bucket: Bucket,
    /// As a multiple of the limit.
    load: f64,
    spread: Spread,
    mode: &'static str,
}

struct Run {
    case: Case,
    outcomes: Vec<Outcome>,
    waited: f64,
    would_refuse: f64,
    failovers: f64,
}

impl Case {
    fn new(bucket: Bucket, load: f64, spread: Spread) -> Self {
        Self { pods: PODS, bucket, load, spread, mode: "Enforce" }
    }

    async fn run(self) -> Run {
        let fields = format!("{}, mode: {}", self.bucket.fields(), self.mode);
        let group = start_group(self.pods, &fields).await;
        // Cases that run side by side start their processes at this time too.
        sleep(Duration::from_secs(3)).await;
        let failovers = group.failovers().await;
        let traffic = Traffic {
            per_second: self.bucket.rate * self.load,
            seconds: seconds("LOAD_SECONDS", 60.0),
            spread: self.spread,
        };
        let shots = traffic.shots(self.pods, |_| "/key".into());
        let outcomes = fire(&group.inbounds(), Instant::now(), shots).await;
        sleep(Duration::from_secs(1)).await;
        Run {
            case: self,
            waited: group.metric("headgate_wait_seconds_count", &[]).await / outcomes.len() as f64,
            would_refuse: group.metric("headgate_decisions_total", &["would_refuse"]).await,
            failovers: group.failovers().await - failovers,
            outcomes,
        }
    }
}

impl Run {
    fn name(&self) -> String {
        let Case { pods, bucket, load, spread, .. } = self.case;
        let place = if pods == 1 { "a lone sidecar".into() } else { format!("{spread:?}") };
        format!("{load}× of {}/s, burst {}, {place}", bucket.rate, bucket.burst)
    }

    fn judged(&self) -> f64 {
        self.case.bucket.admits(&self.outcomes)
    }
}

fn report_overload(runs: &[Run]) {
    let mut table = Table::new(&[
        "Load",
        "Sent",
        "Admitted",
        "Judge",
        "Error",
        "Worst excess",
        "Waited",
        "Failovers",
    ]);
    for run in runs {
        let Case { bucket, load, .. } = run.case;
        let (admitted, judged) = (admitted(&run.outcomes), run.judged());
        let (error, excess) = (admitted / judged - 1.0, bucket.worst_excess(&run.outcomes));
        let most_error = if bucket.burst == 1.0 { 0.06 } else { 0.01 };
        // Each flood meets pods that have never seen its key.
        let most_excess = if load >= 100.0 { 0.25 } else { 0.05 };
        table.row(
            &[
                run.name(),
                run.outcomes.len().to_string(),
                admitted.to_string(),
                judged.to_string(),
                percent(error),
                percent(excess),
                percent(run.waited),
                run.failovers.to_string(),
            ],
            error.abs() <= most_error && excess <= most_excess,
        );
    }
    table.finish();
}

#[tokio::test]
#[ignore = "takes a minute; run make accuracy-real"]
async fn twice_the_limit() {
    let mut cases = Vec::from(Spread::ALL.map(|spread| Case::new(USUAL, 2.0, spread)));
    cases.push(Case::new(Bucket { rate: 20.0, burst: 1.0 }, 2.0, Spread::Even));
    // It shows how much of the error is the method's.
    let alone = [cases[0], cases[4]].map(|case| Case { pods: 1, ..case });
    report_overload(&join_all(cases.into_iter().chain(alone).map(Case::run)).await);
}

#[tokio::test]
#[ignore = "takes four minutes; run make accuracy-real"]
async fn a_flood() {
    let mut runs = Vec::new();
    for spread in Spread::ALL {
        runs.push(Case::new(Bucket { rate: 50.0, burst: 50.0 }, 100.0, spread).run().await);
    }
    report_overload(&runs);
}

#[tokio::test]
#[ignore = "takes a minute; run make accuracy-real"]
async fn under_the_limit() {
    let cases = Spread::ALL.map(|spread| Case::new(USUAL, 0.8, spread));
    let halves = [Spread::Even, Spread::OnePod].map(|spread| Case::new(USUAL, 0.5, spread));
    let runs = join_all(cases.into_iter().chain(halves).map(Case::run)).await;
    let mut table = Table::new(&["Load", "Sent", "Wrongly refused", "Waited", "Failovers"]);
    for run in runs {
        let wrong = (run.judged() - admitted(&run.outcomes)).max(0.0) / run.outcomes.len() as f64;
        table.row(
            &[
                run.name(),
                run.outcomes.len().to_string(),
                percent(wrong),
                percent(run.waited),
                run.failovers.to_string(),
            ],
            wrong < 0.001 && (run.case.load > 0.5 || run.waited <= 0.01),
        );
    }
    table.finish();
}

#[tokio::test]
#[ignore = "takes a minute; run make accuracy-real"]
async fn a_dry_run() {
    let cases = Spread::ALL.map(|spread| Case { mode: "DryRun", ..Case::new(USUAL, 2.0, spread) });
    let runs = join_all(cases.map(Case::run)).await;
    let mut table = Table::new(&["Dry run", "Would refuse", "Judge refuses", "Error", "Waited"]);
    for run in runs {
        let sent = run.outcomes.len() as f64;
        let refused = sent - run.judged();
        let error = run.would_refuse / refused - 1.0;
        table.row(
            &[
                run.name(),
                run.would_refuse.to_string(),
                refused.to_string(),
                percent(error),
                percent(run.waited),
            ],
            error.abs() <= 0.02 && admitted(&run.outcomes) == sent && run.waited == 0.0,
        );
    }
    table.finish();
}
