//! Requests that wait, for an arbiter or for their turn.

use std::collections::BTreeSet;

use smallvec::SmallVec;

use super::Limiter;
use super::request::{Next, Progress};
use crate::decision::Standing;
use crate::hash::{Map, Seed};
use crate::limit::{Ruling, Spend, Step};
use crate::output::Event;
use crate::time::{MS, NEVER};
use crate::{Charge, KeyId, LimitId, Now, Readings, Refusal, Ticket, Verdict};

/// Past this many waiting on one pod, a request that would wait is refused.
const MAX_WAITING: usize = 50_000;

/// How many tickets back a dry-run verdict is remembered, for its receipt's sake.
const TRIAL_MEMORY: u64 = 1 << 20;

pub(super) struct Request {
    charges: SmallVec<[Charge; 2]>,
    readings: Readings,
    progress: Progress,
    next: Next,
    timer: Option<u64>,
    /// The queues that it is in.
    queues: SmallVec<[(LimitId, KeyId); 1]>,
    /// For a trial, what its request has settled to meanwhile.
    pub settled: Option<u64>,
}

impl Request {
    pub fn new(charges: SmallVec<[Charge; 2]>, readings: Readings, progress: Progress) -> Self {
        Self {
            charges,
            readings,
            progress,
            next: Next::Refuse,
            timer: None,
            queues: SmallVec::new(),
            settled: None,
        }
    }
}

pub(super) struct Waiting {
    pub requests: Map<Ticket, Request>,
    timers: BTreeSet<(u64, Ticket)>,
    /// Held requests by key, oldest first.
    queues: Map<(LimitId, KeyId), Vec<Ticket>>,
    next_ticket: u64,
    /// One bit for each recent ticket: set if it was a trial that would have been refused.
    failed_trials: Vec<u64>,
}

impl Waiting {
    pub fn new(seed: &Seed) -> Self {
        Self {
            requests: Map::with_hasher(seed.clone()),
            timers: BTreeSet::new(),
            queues: Map::with_hasher(seed.clone()),
            next_ticket: 0,
            failed_trials: Vec::new(),
        }
    }

    pub fn len(&self) -> usize {
        self.requests.len()
    }

    pub fn is_full(&self) -> bool {
        self.len() >= MAX_WAITING
    }

    pub fn next_timer(&self) -> u64 {
        self.timers.first().map_or(NEVER, |timer| timer.0)
    }

    #[inline]
    pub fn queued(&self, charge: Charge) -> usize {
        self.queues.get(&(charge.limit, charge.key)).map_or(0, Vec::len)
    }

    pub fn trial_failed(&self, ticket: Ticket) -> bool {
        let bit = ticket.0 % TRIAL_MEMORY;
        self.failed_trials.get(bit as usize / 64).is_some_and(|word| word >> (bit % 64) & 1 == 1)
    }

    fn end_trial(&mut self, ticket: Ticket, failed: bool) {
        let bit = ticket.0 % TRIAL_MEMORY;
        let word = bit as usize / 64;
        self.failed_trials.resize(self.failed_trials.len().max(word + 1), 0);
        self.failed_trials[word] =
            self.failed_trials[word] & !(1 << (bit % 64)) | u64::from(failed) << (bit % 64);
    }

    /// Takes a request out to work on it. It stays in its queues.
    fn take(&mut self, ticket: Ticket) -> Option<Request> {
        let request = self.requests.remove(&ticket)?;
        if let Some(at) = request.timer {
            self.timers.remove(&(at, ticket));
        }
        Some(request)
    }

    fn dequeue(&mut self, ticket: Ticket, request: &Request) {
        for name in &request.queues {
            if let Some(queue) = self.queues.get_mut(name) {
                queue.retain(|other| *other != ticket);
                if queue.is_empty() {
                    self.queues.remove(name);
                }
            }
        }
    }
}

impl Limiter {
    /// Gives up a wait, and gives back what it took. False if the verdict has already been
    /// polled: then settle its receipts to 0.
    pub fn cancel(&mut self, ticket: Ticket, now: Now) -> bool {
        let readings = if let Some(request) = self.waiting.take(ticket) {
            self.waiting.dequeue(ticket, &request);
            Some(request.readings)
        } else {
            let unpolled = self.verdicts.iter().position(|verdict| verdict.ticket == ticket);
            unpolled.and_then(|at| self.verdicts.remove(at)).map(|verdict| verdict.readings)
        };
        let Some(readings) = readings else { return false };
        for mut reading in readings {
            self.settle(&mut reading.receipt, 0, now);
        }
        true
    }

    pub(super) fn wait(&mut self, request: Request, next: Next, now: Now) -> Ticket {
        let ticket = Ticket(self.waiting.next_ticket);
        self.waiting.next_ticket += 1;
        self.proceed(ticket, request, next, now);
        ticket
    }

    /// Puts a request to wait for `next`, or ends it.
    fn proceed(&mut self, ticket: Ticket, mut request: Request, mut next: Next, now: Now) {
        if next != Next::Refuse && !self.enqueue(ticket, &mut request, next, now) {
            next = Next::Refuse;
        }
        (request.next, request.timer) = (next, None);
        match next {
            Next::Refuse => return self.finish(ticket, request, false, now),
            Next::Start(at) if at <= now.mono => return self.finish(ticket, request, true, now),
            Next::Start(at) => request.timer = Some(at),
            Next::Sleep(_, at) => {
                request.progress.held_since.get_or_insert(now.mono);
                request.timer = Some(at.max(now.mono + 1));
            }
            Next::Retry(_, at) => request.timer = Some(at.max(now.mono + MS)),
            Next::Ask(at) => {
                let charge = request.charges[at];
                let waited = self.waited(charge, request.progress, now);
                if let Some((limit, mut cx)) = self.limit_mut(charge.limit, now) {
                    limit.ask(ticket, charge, waited, &mut cx);
                }
            }
        }
        self.store(ticket, request);
    }

    fn store(&mut self, ticket: Ticket, request: Request) {
        if let Some(at) = request.timer {
            self.waiting.timers.insert((at, ticket));
            self.out.wake_at(at);
        }
        self.waiting.requests.insert(ticket, request);
    }

    /// Joins the queue of each key that holds the request back. False if one is full.
    fn enqueue(&mut self, ticket: Ticket, request: &mut Request, next: Next, now: Now) -> bool {
        for (at, (&charge, reading)) in
            request.charges.iter().zip(&mut request.readings).enumerate()
        {
            let until = match next {
                Next::Sleep(sleeper, until) if sleeper == at => until.max(now.mono + 1),
                _ => reading.receipt.at,
            };
            let name = (charge.limit, charge.key);
            if until <= now.mono || request.queues.contains(&name) {
                continue;
            }
            if self.queue_is_full(charge) {
                reading.refusal =
                    Some(Refusal::RetryAfter(std::time::Duration::from_nanos(now.until(until))));
                return false;
            }
            self.out.stats.waits += u64::from(!request.progress.queued && !request.progress.trial);
            request.progress.queued = true;
            request.queues.push(name);
            self.waiting.queues.entry(name).or_default().push(ticket);
        }
        true
    }

    fn finish(&mut self, ticket: Ticket, mut request: Request, admitted: bool, now: Now) {
        self.waiting.dequeue(ticket, &request);
        let Request { charges, readings, progress, .. } = &mut request;
        for (charge, reading) in charges.iter().zip(readings.iter_mut()) {
            if let Some((limit, _)) = self.limit(charge.limit) {
                limit.read(charge.key, reading, now);
            }
        }
        if admitted {
            self.admit(charges, readings, progress.trial, now);
        } else {
            // The client is told of every limit that it would break.
            self.survey(charges, readings, *progress, now);
            self.refuse(charges, readings, progress.trial, now);
        }
        if progress.trial {
            self.waiting.end_trial(ticket, !admitted);
            if let Some(actual) = request.settled {
                self.charge_difference(&request.readings[0].receipt, actual, now);
            }
        } else {
            self.verdicts.push_back(Verdict { ticket, admitted, readings: request.readings });
            self.out.wake_at(0);
        }
    }

    fn resume(&mut self, ticket: Ticket, mut request: Request, now: Now) {
        let next = self.advance(&request.charges, &mut request.readings, request.progress, now);
        self.proceed(ticket, request, next, now);
    }

    pub(super) fn run_timers(&mut self, now: Now) {
        while let Some(&(_, ticket)) =
            self.waiting.timers.first().filter(|timer| timer.0 <= now.mono)
        {
            if let Some(request) = self.waiting.take(ticket) {
                self.resume(ticket, request, now);
            }
        }
    }

    #[inline]
    pub(super) fn run_events(&mut self, now: Now) {
        while let Some(event) = self.out.events.pop_front() {
            self.on_event(event, now);
        }
    }

    fn on_event(&mut self, event: Event, now: Now) {
        match event {
            Event::Ruled { ticket, charge, ruling, at } => {
                self.on_ruling(ticket, charge, ruling, at, now)
            }
            Event::Retry(ticket) => {
                if let Some(request) = self.waiting.take(ticket) {
                    self.resume(ticket, request, now);
                }
            }
            Event::Failed { ticket, pause } => {
                if let Some(mut request) = self.waiting.take(ticket) {
                    request.progress.failures = request.progress.failures.saturating_add(1);
                    request.timer = Some(now.mono + pause);
                    self.store(ticket, request);
                }
            }
            Event::Advance { limit, key, by, after } => {
                self.advance_bookings((limit, key), by, after, now)
            }
        }
    }

    fn on_ruling(&mut self, ticket: Ticket, charge: Charge, ruling: Ruling, ruled: u64, now: Now) {
        let Some(mut request) = self.waiting.take(ticket) else {
            // It was cancelled while the question was out.
            if let (Ruling::Pass(delay), Some((limit, mut cx))) =
                (ruling, self.limit_mut(charge.limit, now))
            {
                limit.adjust(
                    charge.key,
                    Spend::refund(charge.cost, now.at(ruled + delay)),
                    &mut cx,
                );
            }
            return;
        };
        let Next::Ask(at) = request.next else { return self.resume(ticket, request, now) };
        match self.follow(at, charge, &mut request.readings[at], Step::Ruled(ruling), ruled) {
            Some(next) => self.proceed(ticket, request, next, now),
            None => self.resume(ticket, request, now),
        }
    }

    fn advance_bookings(&mut self, name: (LimitId, KeyId), by: u64, after: u64, now: Now) {
        for ticket in self.waiting.queues.get(&name).cloned().unwrap_or_default() {
            let Some(mut request) = self.waiting.take(ticket) else { continue };
            for receipt in request.readings.iter_mut().map(|reading| &mut reading.receipt) {
                if (receipt.limit, receipt.key) == name && receipt.at > after.max(now.mono) {
                    receipt.at = receipt.at.saturating_sub(by).max(now.mono);
                }
            }
            if let Next::Start(_) = request.next {
                request.timer = request.readings.iter().map(|reading| reading.receipt.at).max();
            }
            self.store(ticket, request);
        }
    }

    /// Has the oldest request that sleeps on a key try again, as room has come back.
    pub(super) fn wake_sleeper(&mut self, name: (LimitId, KeyId)) {
        let queue = self.waiting.queues.get(&name).into_iter().flatten();
        let asleep = |ticket: &&Ticket| {
            self.waiting
                .requests
                .get(*ticket)
                .is_some_and(|one| matches!(one.next, Next::Sleep(..)))
        };
        self.out.events.extend(queue.filter(asleep).take(1).map(|ticket| Event::Retry(*ticket)));
    }

    /// Lets requests go that were held by limits that are gone.
    pub(super) fn release_orphans(&mut self, now: Now) {
        let orphaned =
            self.waiting.queues.iter().filter(|((limit, _), _)| !self.index.contains_key(limit));
        let mut tickets: Vec<_> =
            orphaned.flat_map(|(_, tickets)| tickets.iter().copied()).collect();
        tickets.sort_unstable();
        for ticket in tickets {
            let Some(mut request) = self.waiting.take(ticket) else { continue };
            for receipt in request.readings.iter_mut().map(|reading| &mut reading.receipt) {
                if !self.index.contains_key(&receipt.limit) {
                    (receipt.at, receipt.standing) = (0, Standing::Void);
                }
            }
            request.timer = request.timer.map(|_| now.mono);
            self.store(ticket, request);
        }
    }
}
