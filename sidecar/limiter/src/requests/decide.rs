//! Charging a request's limits, as far as this pod can by itself.

use smallvec::SmallVec;

use super::queue::Request;
use super::{Next, Progress, Requests};
use crate::decision::{Ruling, Standing};
use crate::keys::{Attempt, Key, LocalResult};
use crate::time::{Nanos, SECOND, Time};
use crate::usage::Spend;
use crate::{Charge, Decision, Reading, Readings, Receipt, Refusal};

pub(super) enum Survey {
    Refused,
    /// Each open charge can be taken here and now.
    AllFit,
    Narrowest(usize),
}

impl Requests<'_> {
    #[inline(always)]
    pub fn decide(
        &mut self,
        charges: &[Charge],
        readings: &mut Readings,
        is_undelayable: bool,
    ) -> Decision {
        let now = self.now;
        let progress = || Progress { is_undelayable, ..Progress::default() };
        readings.clear();
        // Most requests have one limit, and nobody ahead of them.
        if let ([charge], false) = (charges, is_undelayable)
            && self.queue.held((charge.limit, charge.key)) == 0
            && let Some((state, mut cx)) = self.cluster.limit_mut(charge.limit, self.out, now)
            && !state.keys.spec().dry_run
            && state.keys.spec().share.is_none()
        {
            readings.push(Reading::default());
            let reading = &mut readings[0];
            let result = Key::with(&mut state.keys, charge, &mut cx, |key| {
                let result = key.take(charge.cost, Attempt::default());
                key.read(reading);
                result
            });
            if result == LocalResult::Ruled(Ruling::PASS) {
                state.keys.counts.allowed += 1;
                reading.receipt =
                    Receipt::new(*charge, now.mono, Standing::Charged, state.keys.incarnation);
                return Decision::Admit;
            }
            let next = self.follow(0, *charge, reading, result, now.mono);
            let next = next.unwrap_or(Next::Start(reading.receipt.at));
            return self.conclude(charges, readings, progress(), next);
        }
        readings.resize(charges.len(), Reading::default());
        self.begin(charges, readings, progress())
    }

    fn begin(
        &mut self,
        charges: &[Charge],
        readings: &mut Readings,
        progress: Progress,
    ) -> Decision {
        let next = self.advance(charges, readings, progress);
        self.conclude(charges, readings, progress, next)
    }

    fn conclude(
        &mut self,
        charges: &[Charge],
        readings: &mut Readings,
        progress: Progress,
        next: Next,
    ) -> Decision {
        let is_dry_run = progress.is_dry_run;
        let is_full = self.queue.is_full(is_dry_run);
        match next {
            // A dry run's booking holds nobody up, so it can do without its place in the queue.
            Next::Start(at) if at == self.now.mono || (is_dry_run && is_full) => {
                self.admit(charges, readings, is_dry_run);
                return Decision::Admit;
            }
            Next::Refuse => {}
            _ if !is_full => {
                let request = Request::new(SmallVec::from(charges), readings.clone(), progress);
                return Decision::Pending(self.wait(request, next));
            }
            Next::Start(_) => readings[0].refusal = Some(Refusal::RetryAfter(SECOND.into())),
            Next::Ask(at) | Next::Sleep(at, _) | Next::Retry(at, _) => {
                readings[at].refusal = Some(Refusal::RetryAfter(SECOND.into()));
            }
        }
        self.refuse(charges, readings, is_dry_run);
        Decision::Refuse
    }

    /// Charges what it can. Where that takes more than this pod, it goes one limit at a time, the
    /// narrowest first, so that a doomed request does not drain the wider ones meanwhile.
    pub(super) fn advance(
        &mut self,
        charges: &[Charge],
        readings: &mut [Reading],
        progress: Progress,
    ) -> Next {
        // A scheduler may be keeping room for this charge, so it goes first.
        if let Some(at) = progress.place.map(usize::from)
            && self.is_open(charges[at], &readings[at], progress)
            && let Some(next) = self.take(at, charges[at], &mut readings[at], progress)
        {
            return next;
        }
        let (mut all_fit, mut from) = (charges.len() == 1, 0);
        loop {
            let at = if all_fit {
                (from..charges.len())
                    .find(|at| self.is_open(charges[*at], &readings[*at], progress))
            } else {
                match self.survey(charges, readings, progress) {
                    Survey::Refused => return Next::Refuse,
                    Survey::Narrowest(at) => Some(at),
                    Survey::AllFit => {
                        all_fit = true;
                        continue;
                    }
                }
            };
            let Some(at) = at else {
                let starts = readings.iter().map(|reading| reading.receipt.at);
                return Next::Start(starts.fold(self.now.mono, Time::max));
            };
            if let Some(next) = self.take(at, charges[at], &mut readings[at], progress) {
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
                .is_some_and(|limit| progress.is_dry_run || !limit.spec().dry_run)
    }

    /// Looks at every open charge, and takes none that could pass.
    pub(super) fn survey(
        &mut self,
        charges: &[Charge],
        readings: &mut [Reading],
        progress: Progress,
    ) -> Survey {
        let (mut is_refused, mut all_fit, mut narrowest) = (false, true, None);
        for (at, (&charge, reading)) in charges.iter().zip(readings).enumerate() {
            if reading.refusal.is_some() || !self.is_open(charge, reading, progress) {
                continue;
            }
            let attempt = self.attempt(charge, progress);
            let result = self.on_key(charge, |key| {
                key.read(reading);
                key.peek(charge.cost, attempt)
            });
            if let Some(LocalResult::Denied(_) | LocalResult::Ruled(Ruling::Refuse(_))) = result {
                // A peek is not enough, because a refusal may start a block.
                is_refused |= self.take(at, charge, reading, progress) == Some(Next::Refuse);
            }
            all_fit &= result == Some(LocalResult::Ruled(Ruling::PASS));
            let room = (reading.remaining / charge.cost.max(1), at);
            if reading.receipt.standing == Standing::Void
                && narrowest.is_none_or(|least| room < least)
            {
                narrowest = Some(room);
            }
        }
        match narrowest {
            _ if is_refused => Survey::Refused,
            Some((_, at)) if !all_fit => Survey::Narrowest(at),
            _ => Survey::AllFit,
        }
    }

    /// `None` if the request goes on to its next charge.
    fn take(
        &mut self,
        at: usize,
        charge: Charge,
        reading: &mut Reading,
        progress: Progress,
    ) -> Option<Next> {
        let attempt = self.attempt(charge, progress);
        let result = self.on_key(charge, |key| {
            let result = key.take_for(charge, attempt);
            key.read(reading);
            result
        });
        self.follow(at, charge, reading, result?, self.now.mono)
    }

    /// A request has none of a limit's delay left if the key's queue is full.
    #[inline]
    pub(super) fn attempt(&self, charge: Charge, progress: Progress) -> Attempt {
        let waited = match progress.held_since {
            _ if progress.is_undelayable || (!progress.is_queued && self.is_queue_full(charge)) => {
                Nanos::MAX
            }
            since => since.map_or(Nanos::ZERO, |since| self.now.mono - since),
        };
        let is_overdue = progress.deadline.is_some_and(|deadline| deadline <= self.now.mono);
        let (has_place, is_behind) = (progress.place.is_some(), self.held(charge) > 0);
        Attempt {
            waited,
            is_approximate: progress.is_approximate,
            is_overdue,
            has_place,
            is_behind,
        }
    }

    #[inline]
    pub(super) fn is_queue_full(&self, charge: Charge) -> bool {
        let held = self.held(charge);
        held > 0
            && self
                .limit(charge.limit)
                .is_some_and(|limit| held >= limit.spec().max_queued as usize)
    }

    /// Records a charge's result in its reading. `None` if the request goes on to its next charge.
    #[inline]
    pub(super) fn follow(
        &self,
        at: usize,
        charge: Charge,
        reading: &mut Reading,
        result: LocalResult,
        ruled: Time,
    ) -> Option<Next> {
        let refusal = match result {
            LocalResult::Ruled(Ruling::Pass(delay)) => {
                reading.receipt = self.receipt(charge, ruled + delay, Standing::Charged);
                return None;
            }
            LocalResult::Ruled(Ruling::Later(wait)) => return Some(Next::Sleep(at, ruled + wait)),
            LocalResult::Ruled(Ruling::Retry(wait)) => return Some(Next::Retry(at, ruled + wait)),
            LocalResult::Ask => return Some(Next::Ask(at)),
            LocalResult::Denied(refusal) => refusal,
            LocalResult::Ruled(Ruling::Refuse(wait)) => self.limit(charge.limit)?.retry_after(wait),
        };
        reading.refusal = Some(refusal);
        Some(Next::Refuse)
    }

    /// Counts an admitted request, and starts its dry-run limits.
    pub(super) fn admit(&mut self, charges: &[Charge], readings: &mut [Reading], is_dry_run: bool) {
        for (&charge, reading) in charges.iter().zip(readings) {
            let Some((state, _)) = self.cluster.limit_mut(charge.limit, self.out, self.now) else {
                continue;
            };
            if is_dry_run || reading.receipt.standing == Standing::Charged {
                state.keys.counts.allowed += 1;
            } else if state.keys.spec().dry_run {
                self.note_demand(charge, Spend::charge(charge.cost, self.now.mono));
                *reading = self.start_dry_run(charge);
            }
        }
    }

    fn start_dry_run(&mut self, charge: Charge) -> Reading {
        let mut readings = Readings::from([Reading::default()]);
        let is_approximate = self.queue.is_full(true);
        let progress = Progress { is_dry_run: true, is_approximate, ..Progress::default() };
        let standing = match self.begin(&[charge], &mut readings, progress) {
            Decision::Admit => Standing::Charged,
            Decision::Refuse => Standing::WouldRefuse,
            Decision::Pending(ticket) => Standing::Undecided(ticket),
        };
        Reading {
            refusal: None,
            receipt: self.receipt(charge, self.now.mono, standing),
            ..readings[0]
        }
    }

    /// Counts a refused request, and gives back what it took.
    pub(super) fn refuse(
        &mut self,
        charges: &[Charge],
        readings: &mut [Reading],
        is_dry_run: bool,
    ) {
        for (&charge, reading) in charges.iter().zip(readings) {
            let receipt = std::mem::take(&mut reading.receipt);
            if reading.refusal.is_some()
                && let Some((state, _)) = self.cluster.limit_mut(charge.limit, self.out, self.now)
            {
                state.keys.counts.refuse(charge.key, is_dry_run);
                if let Some(Refusal::RetryAfter(_)) = reading.refusal {
                    state.keys.note_refused_demand(charge);
                }
            }
            if receipt.standing == Standing::Charged && receipt.cost > 0 {
                self.adjust(charge, Spend::refund(receipt.cost, receipt.at), reading);
            }
        }
    }
}
