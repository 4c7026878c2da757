//! One central token bucket, fed requests at the times when they were really sent.

use crate::mesh::load::Outcome;

#[derive(Clone, Copy)]
pub struct Bucket {
    pub rate: f64,
    pub burst: f64,
}

impl Bucket {
    pub fn fields(self) -> String {
        format!("limit: {}, per: 1s, burst: {}", self.rate, self.burst)
    }

    /// How many of the requests it would admit.
    pub fn admits(self, outcomes: &[Outcome]) -> f64 {
        let (mut level, mut then, mut admitted) = (self.burst, 0.0, 0.0);
        for outcome in outcomes {
            level = self.burst.min(level + (outcome.sent - then) * self.rate);
            then = outcome.sent;
            if level >= 1.0 {
                level -= 1.0;
                admitted += 1.0;
            }
        }
        admitted
    }

    /// The most that any interval admitted beyond `burst + rate × length`, as a fraction of the
    /// burst. A request was decided at some time between its sending and its answer, so it counts
    /// in the intervals that hold both.
    pub fn worst_excess(self, outcomes: &[Outcome]) -> f64 {
        let mut passed: Vec<_> = outcomes.iter().filter(|outcome| outcome.is_admitted()).collect();
        passed.sort_by(|a, b| a.answered.total_cmp(&b.answered));
        let mut worst = 0.0_f64;
        for first in &passed {
            let mut count = 0.0;
            for last in &passed[passed.partition_point(|other| other.answered < first.sent)..] {
                if last.sent >= first.sent {
                    count += 1.0;
                    worst =
                        worst.max(count - self.burst - (last.answered - first.sent) * self.rate);
                }
            }
        }
        worst / self.burst
    }
}

pub fn admitted<'a>(outcomes: impl IntoIterator<Item = &'a Outcome>) -> f64 {
    outcomes.into_iter().filter(|outcome| outcome.is_admitted()).count() as f64
}

#[test]
fn the_judge_sees_a_second_burst() {
    let at = |sent| Outcome { pod: 0, path: String::new(), sent, answered: sent, status: 200 };
    let bucket = Bucket { rate: 1.0, burst: 2.0 };
    let (fair, greedy) = ([0.0, 0.0, 1.0, 9.0].map(at), [0.0, 9.0, 9.0, 9.0, 9.0].map(at));
    assert_eq!((bucket.admits(&fair), bucket.worst_excess(&fair)), (4.0, 0.0));
    assert_eq!((bucket.admits(&greedy), bucket.worst_excess(&greedy)), (3.0, 1.0));
}
