//! Taking one request through all of its limits.

use smallvec::SmallVec;

use super::Limiter;
use super::waiting::Request;
use crate::decision::Standing;
use crate::limit::{Ruling, Spend, Step};
use crate::{Charge, Decision, MAX_AMOUNT, Now, Reading, Readings, Receipt, Refusal};

/// How far a request has come, apart from its readings.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Progress {
    /// It is a dry-run limit's one charge, run in the background as if it were enforced.
    pub trial: bool,
    /// It must not be held.
    pub hurried: bool,
    /// When it was first held, for a limit with no bookings.
    pub held_since: Option<u64>,
    /// It has a place in a queue, so a full queue does not turn it away.
    pub queued: bool,
    /// Times that an arbiter has failed it.
    pub failures: u8,
}

/// After this many, a request is decided on this pod's own share.
const MAX_FAILURES: u8 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Next {
    /// Every limit is charged. The request may start at this time.
    Start(u64),
    Refuse,
    /// Put this charge to its arbiter.
    Ask(usize),
    /// Try this charge again at this time.
    Sleep(usize, u64),
    /// The same, but it is not being held, so it takes no place in a queue.
    Retry(usize, u64),
}

impl Limiter {
    /// Charges every enforcing limit or none. `readings` is refilled with one per charge, unless
    /// the decision is pending: then the verdict has them.
    pub fn decide(&mut self, charges: &[Charge], readings: &mut Readings, now: Now) -> Decision {
        self.decide_as(charges, readings, Progress::default(), now)
    }

    /// Like [`Self::decide`], as if no limit had a `max_delay`. It may still wait for an arbiter.
    pub fn decide_without_delay(
        &mut self,
        charges: &[Charge],
        readings: &mut Readings,
        now: Now,
    ) -> Decision {
        self.decide_as(charges, readings, Progress { hurried: true, ..Progress::default() }, now)
    }

    fn decide_as(
        &mut self,
        charges: &[Charge],
        readings: &mut Readings,
        progress: Progress,
        now: Now,
    ) -> Decision {
        let now = self.clock(now);
        readings.clear();
        charges.iter().for_each(|_| readings.push(Reading::default()));
        // Most requests have one limit, and nobody ahead of them.
        if let (&[charge], [reading], false) = (charges, &mut readings[..], progress.hurried)
            && self.waiting.queued(charge) == 0
            && let Some((limit, mut cx)) =
                self.limit_mut(charge.limit, now).filter(|(limit, _)| !limit.spec.dry_run)
        {
            let step = limit.take(charge, 0, false, reading, &mut cx);
            if step == Step::Ruled(Ruling::Pass(0)) {
                limit.counts.allowed += 1;
                reading.receipt = Receipt::new(charge, now.mono, Standing::Charged);
                return Decision::Admit;
            }
            let next = self
                .follow(0, charge, reading, step, now.mono)
                .unwrap_or(Next::Start(reading.receipt.at));
            let decision = self.conclude(charges, readings, progress, next, now);
            self.run_events(now);
            return decision;
        }
        let decision = self.begin(charges, readings, progress, now);
        self.run_events(now);
        decision
    }

    #[inline]
    fn begin(
        &mut self,
        charges: &[Charge],
        readings: &mut Readings,
        progress: Progress,
        now: Now,
    ) -> Decision {
        let next = self.advance(charges, readings, progress, now);
        self.conclude(charges, readings, progress, next, now)
    }

    fn conclude(
        &mut self,
        charges: &[Charge],
        readings: &mut Readings,
        progress: Progress,
        next: Next,
        now: Now,
    ) -> Decision {
        let trial = progress.trial;
        if next == Next::Start(now.mono) {
            self.admit(charges, readings, trial, now);
            return Decision::Admit;
        }
        if let Next::Refuse = next {
            self.refuse(charges, readings, trial, now);
            return Decision::Refuse;
        }
        if self.waiting.is_full() {
            let blamed = if let Next::Ask(at) | Next::Sleep(at, _) | Next::Retry(at, _) = next {
                at
            } else {
                0
            };
            readings[blamed].refusal = Some(Refusal::RetryAfter(std::time::Duration::from_secs(1)));
            self.refuse(charges, readings, trial, now);
            return Decision::Refuse;
        }
        let request = Request::new(SmallVec::from_slice(charges), readings.clone(), progress);
        Decision::Pending(self.wait(request, next, now))
    }

    /// Charges what it can. Where that takes more than this pod, it goes one limit at a time, the
    /// narrowest first, so that a doomed request does not drain the wider ones meanwhile.
    #[inline]
    pub(super) fn advance(
        &mut self,
        charges: &[Charge],
        readings: &mut [Reading],
        progress: Progress,
        now: Now,
    ) -> Next {
        let mut all_fit = charges.len() == 1;
        let mut from = 0;
        loop {
            let at = if all_fit {
                (from..charges.len())
                    .find(|at| self.is_open(charges[*at], &readings[*at], progress))
            } else {
                match self.survey(charges, readings, progress, now) {
                    Survey::Refused => return Next::Refuse,
                    Survey::Narrowest(at) => Some(at),
                    Survey::AllFit => {
                        all_fit = true;
                        continue;
                    }
                }
            };
            let Some(at) = at else {
                return Next::Start(
                    readings.iter().fold(now.mono, |start, reading| start.max(reading.receipt.at)),
                );
            };
            let step = self.take(charges[at], &mut readings[at], progress, now);
            if let Some(next) = self.follow(at, charges[at], &mut readings[at], step, now.mono) {
                return next;
            }
            from = if all_fit { at + 1 } else { 0 };
        }
    }

    #[inline]
    fn is_open(&self, charge: Charge, reading: &Reading, progress: Progress) -> bool {
        reading.receipt.standing == Standing::Void
            && self
                .limit(charge.limit)
                .is_some_and(|(limit, _)| progress.trial || !limit.spec.dry_run)
    }

    /// Looks at every open charge without taking any.
    pub(super) fn survey(
        &mut self,
        charges: &[Charge],
        readings: &mut [Reading],
        progress: Progress,
        now: Now,
    ) -> Survey {
        let (mut refused, mut all_fit) = (false, true);
        let mut narrowest = (u64::MAX, 0);
        for (at, (&charge, reading)) in charges.iter().zip(readings).enumerate() {
            if reading.refusal.is_some() || !self.is_open(charge, reading, progress) {
                continue;
            }
            let waited = self.waited(charge, progress, now);
            let Some((limit, mut cx)) = self.limit_mut(charge.limit, now) else { continue };
            let step = limit.peek(charge, waited, reading, &mut cx);
            if let Step::Denied(_) | Step::Ruled(Ruling::Refuse(_)) = step {
                // For real, as a refusal may start a block.
                let step = self.take(charge, reading, progress, now);
                refused |= self.follow(at, charge, reading, step, now.mono) == Some(Next::Refuse);
            }
            all_fit &= step == Step::Ruled(Ruling::Pass(0));
            if reading.receipt.standing == Standing::Void {
                narrowest = narrowest.min((reading.remaining / charge.cost.max(1), at));
            }
        }
        match (refused, all_fit || narrowest.0 == u64::MAX) {
            (true, _) => Survey::Refused,
            (false, true) => Survey::AllFit,
            (false, false) => Survey::Narrowest(narrowest.1),
        }
    }

    #[inline]
    fn take(
        &mut self,
        charge: Charge,
        reading: &mut Reading,
        progress: Progress,
        now: Now,
    ) -> Step {
        let waited = self.waited(charge, progress, now);
        let Some((limit, mut cx)) = self.limit_mut(charge.limit, now) else {
            return Step::Ruled(Ruling::Pass(0));
        };
        limit.take(charge, waited, progress.failures >= MAX_FAILURES, reading, &mut cx)
    }

    /// How much of a limit's delay is no longer to be had: all of it, if the key's queue is full.
    #[inline]
    pub(super) fn waited(&self, charge: Charge, progress: Progress, now: Now) -> u64 {
        if progress.hurried || (!progress.queued && self.queue_is_full(charge)) {
            return u64::MAX;
        }
        progress.held_since.map_or(0, |since| now.since(since))
    }

    #[inline]
    pub(super) fn queue_is_full(&self, charge: Charge) -> bool {
        let queued = self.waiting.queued(charge);
        queued > 0
            && self
                .limit(charge.limit)
                .is_some_and(|(limit, _)| queued >= limit.spec.max_queued as usize)
    }

    /// Writes down a step that was ruled at `ruled`. `None` if the request goes on.
    #[inline]
    pub(super) fn follow(
        &self,
        at: usize,
        charge: Charge,
        reading: &mut Reading,
        step: Step,
        ruled: u64,
    ) -> Option<Next> {
        let refusal = match step {
            Step::Ruled(Ruling::Pass(delay)) => {
                reading.receipt = Receipt::new(charge, ruled + delay, Standing::Charged);
                return None;
            }
            Step::Ruled(Ruling::Later(wait)) => return Some(Next::Sleep(at, ruled + wait)),
            Step::Ruled(Ruling::Unsure(wait)) => return Some(Next::Retry(at, ruled + wait)),
            Step::Ask => return Some(Next::Ask(at)),
            Step::Denied(refusal) => refusal,
            Step::Ruled(Ruling::Refuse(wait)) => self.limit(charge.limit)?.0.retry_after(wait),
        };
        reading.refusal = Some(refusal);
        Some(Next::Refuse)
    }

    /// Counts an admitted request, and starts its dry-run limits.
    #[inline]
    pub(super) fn admit(
        &mut self,
        charges: &[Charge],
        readings: &mut [Reading],
        trial: bool,
        now: Now,
    ) {
        for (&charge, reading) in charges.iter().zip(readings) {
            let Some((limit, mut cx)) = self.limit_mut(charge.limit, now) else { continue };
            if trial || reading.receipt.standing == Standing::Charged {
                limit.counts.allowed += 1;
            } else if limit.spec.dry_run {
                limit.offer(charge.key, Spend::charge(charge.cost, now), &mut cx);
                *reading = self.start_trial(charge, now);
            }
        }
    }

    fn start_trial(&mut self, charge: Charge, now: Now) -> Reading {
        let mut readings = Readings::from_elem(Reading::default(), 1);
        let trial = Progress { trial: true, ..Progress::default() };
        let standing = match self.begin(&[charge], &mut readings, trial, now) {
            Decision::Admit => Standing::Charged,
            Decision::Refuse => Standing::WouldRefuse,
            Decision::Pending(ticket) => Standing::OnTrial(ticket),
        };
        Reading { refusal: None, receipt: Receipt::new(charge, now.mono, standing), ..readings[0] }
    }

    /// Counts a refused request, and gives back what it took.
    pub(super) fn refuse(
        &mut self,
        charges: &[Charge],
        readings: &mut [Reading],
        trial: bool,
        now: Now,
    ) {
        for (charge, reading) in charges.iter().zip(readings) {
            let receipt = std::mem::take(&mut reading.receipt);
            let Some((limit, mut cx)) = self.limit_mut(charge.limit, now) else { continue };
            if reading.refusal.is_some() {
                limit.counts.refuse(charge.key, trial);
            }
            if receipt.standing == Standing::Charged && receipt.cost > 0 {
                limit.adjust(charge.key, Spend::refund(receipt.cost, now.at(receipt.at)), &mut cx);
                limit.read(charge.key, reading, now);
            }
        }
    }
}

pub(super) enum Survey {
    Refused,
    /// Each open charge can be taken here and now.
    AllFit,
    Narrowest(usize),
}

impl Receipt {
    #[inline]
    fn new(charge: Charge, at: u64, standing: Standing) -> Self {
        Self {
            limit: charge.limit,
            key: charge.key,
            cost: charge.cost.min(MAX_AMOUNT),
            at,
            standing,
        }
    }
}
