//! Resuming a waiting request, when its timer is due or another pod has ruled.

use super::queue::Request;
use super::{Next, Requests};
use crate::decision::{Ruling, Standing};
use crate::keys::{Event, LocalResult};
use crate::time::{Nanos, SECOND, Time};
use crate::usage::Spend;
use crate::{Charge, KeyId, LimitId, Refusal, Ticket, Verdict};

/// The longest that a request waits for other pods, over all of its limits. That is time for an
/// owner and then its replica to stay silent.
const DEADLINE: Nanos = SECOND;

impl Requests<'_> {
    pub fn cancel(&mut self, ticket: Ticket) -> bool {
        let readings = if let Some(request) = self.queue.take(ticket) {
            self.release(ticket, &request);
            Some(request.readings)
        } else {
            let verdicts = &mut self.queue.verdicts;
            let unpolled = verdicts.iter().position(|verdict| verdict.ticket == ticket);
            unpolled.and_then(|at| verdicts.remove(at)).map(|verdict| verdict.readings)
        };
        let Some(readings) = readings else { return false };
        for mut reading in readings {
            self.settle(&mut reading.receipt, 0);
        }
        true
    }

    /// Takes a request that waits no longer out of every queue.
    fn release(&mut self, ticket: Ticket, request: &Request) {
        self.queue.release(ticket, request);
        if let Some(at) = request.progress.place.map(usize::from)
            && request.readings[at].receipt.standing != Standing::Charged
        {
            self.on_key(request.charges[at], |key| key.withdraw(ticket));
        }
    }

    pub(super) fn wait(&mut self, request: Box<Request>, next: Next) -> Ticket {
        let ticket = self.queue.new_ticket();
        self.out.grown += size_of::<Request>();
        self.proceed(ticket, request, next);
        ticket
    }

    /// Puts a request to wait for `next`, or ends it.
    fn proceed(&mut self, ticket: Ticket, mut request: Box<Request>, mut next: Next) {
        if let Next::Sleep(at, _) = next
            && self.is_scheduled(request.charges[at])
        {
            request.progress.place = at.try_into().ok();
        }
        if next != Next::Refuse && !self.hold(ticket, &mut request, next) {
            next = Next::Refuse;
        }
        let (now, progress) = (self.now.mono, &mut request.progress);
        let timer = match next {
            Next::Refuse => return self.finish(ticket, request, false),
            Next::Start(at) if at <= now => return self.finish(ticket, request, true),
            Next::Start(at) => at,
            Next::Sleep(_, at) => {
                progress.held_since.get_or_insert(now);
                progress.deadline = None;
                at.max(now + Nanos(1))
            }
            Next::Retry(_, at) => {
                let deadline = *progress.deadline.get_or_insert(now + DEADLINE);
                at.min(deadline).max(now + Nanos::millis(1))
            }
            Next::Ask(at) => {
                let deadline = *progress.deadline.get_or_insert(now + DEADLINE);
                let charge = request.charges[at];
                let waited = self.attempt(charge, request.progress).waited;
                self.on_key(charge, |key| key.ask(ticket, charge, waited));
                deadline
            }
        };
        request.next = next;
        self.set_timer(ticket, request, timer);
    }

    fn set_timer(&mut self, ticket: Ticket, mut request: Box<Request>, at: Time) {
        request.timer = Some(at);
        self.out.wake_at(at);
        self.queue.put(ticket, request);
    }

    /// Joins the queue of each key that holds the request back. False if one is full.
    fn hold(&mut self, ticket: Ticket, request: &mut Request, next: Next) -> bool {
        let now = self.now.mono;
        for (at, (&charge, reading)) in
            request.charges.iter().zip(&mut request.readings).enumerate()
        {
            let until = match next {
                Next::Sleep(sleeper, until) if sleeper == at => until.max(now + Nanos(1)),
                _ => reading.receipt.at,
            };
            let name = self.queue_of(charge);
            if until <= now || request.held_for.contains(&name) {
                continue;
            }
            if self.is_queue_full(charge) {
                reading.refusal = Some(Refusal::RetryAfter((until - now).into()));
                return false;
            }
            let progress = &mut request.progress;
            self.out.stats.waits += u64::from(!progress.is_queued && !progress.is_dry_run);
            progress.is_queued = true;
            request.held_for.push(name);
            self.queue.by_key.entry(name).or_default().push(ticket);
        }
        true
    }

    fn finish(&mut self, ticket: Ticket, mut request: Box<Request>, admitted: bool) {
        self.release(ticket, &request);
        let Request { charges, readings, progress, .. } = &mut *request;
        for (charge, reading) in charges.iter().zip(readings.iter_mut()) {
            self.on_key(*charge, |key| key.read(reading));
        }
        if admitted {
            self.admit(charges, readings, progress.is_dry_run);
        } else {
            // The client is told of every limit that it would break.
            self.survey(charges, readings, *progress);
            self.refuse(charges, readings, progress.is_dry_run);
        }
        if progress.is_dry_run {
            self.queue.end_dry_run(ticket, !admitted);
            let has_slots = admitted && self.is_slots(request.charges[0].limit);
            let since = request.progress.held_since.filter(|_| has_slots);
            request.waited_for_slots = since.map(|since| self.now.mono - since);
            request.next = Next::Start(self.now.mono);
            self.settle_dry_run(ticket, request);
        } else {
            self.queue.verdicts.push_back(Verdict { ticket, admitted, readings: request.readings });
            self.out.wake_at(Time::AT_ONCE);
        }
    }

    /// For a dry run that has its verdict. Its request did not really wait, so it ends too early: the
    /// slots are kept for as long after its end as it would have waited for them.
    pub(super) fn settle_dry_run(&mut self, ticket: Ticket, mut request: Box<Request>) {
        match (request.settled, request.waited_for_slots) {
            (Some((_, at)), Some(waited)) if at + waited > self.now.mono => {
                self.set_timer(ticket, request, at + waited);
            }
            (Some((actual, _)), _) if !self.is_forgotten(&request.readings[0].receipt) => {
                self.charge_difference(&request.readings[0].receipt, actual);
            }
            (None, Some(_)) => {
                request.timer = None;
                self.queue.put(ticket, request);
            }
            _ => {}
        }
    }

    fn resume(&mut self, ticket: Ticket) {
        let Some(mut request) = self.queue.take(ticket) else { return };
        if request.waited_for_slots.is_some() {
            return self.settle_dry_run(ticket, request);
        }
        let next = self.advance(&request.charges, &mut request.readings, request.progress);
        self.proceed(ticket, request, next);
    }

    pub fn run_timers(&mut self) {
        while let Some(ticket) = self.queue.first_due(self.now.mono) {
            self.resume(ticket);
        }
    }

    pub fn run_events(&mut self) {
        while let Some(event) = self.out.events.pop_front() {
            match event {
                Event::Ruled { ticket, charge, ruling, at } => {
                    self.on_ruling(ticket, charge, ruling, at)
                }
                Event::Retry(ticket) => self.resume(ticket),
                // A request that is not asleep is asking already, and the answer will admit it.
                Event::Turn(ticket) if self.is_asleep(ticket) => self.resume(ticket),
                Event::Turn(_) => {}
                Event::Advance { limit, key, by, after } => {
                    self.advance_bookings((limit, key), by, after)
                }
            }
        }
    }

    fn on_ruling(&mut self, ticket: Ticket, ruled_on: Charge, ruling: Ruling, ruled: Time) {
        let awaited = self.queue.requests.get(&ticket).and_then(|request| {
            let Next::Ask(at) = request.next else { return None };
            let charge = request.charges[at];
            ((charge.limit, charge.key) == (ruled_on.limit, ruled_on.key)).then_some((at, charge))
        });
        let Some(((at, charge), mut request)) =
            awaited.and_then(|one| Some((one, self.queue.take(ticket)?)))
        else {
            // It was cancelled while the question was out, or its deadline passed.
            self.on_key(ruled_on, |key| match ruling {
                Ruling::Pass(delay) => {
                    key.adjust_for(ruled_on, Spend::refund(ruled_on.cost, ruled + delay))
                }
                Ruling::Later(_) => key.withdraw(ticket),
                _ => {}
            });
            return;
        };
        let next =
            self.follow(at, charge, &mut request.readings[at], LocalResult::Ruled(ruling), ruled);
        let next = next.unwrap_or_else(|| {
            self.advance(&request.charges, &mut request.readings, request.progress)
        });
        self.proceed(ticket, request, next);
    }

    fn advance_bookings(&mut self, name: (LimitId, KeyId), by: Nanos, after: Time) {
        let now = self.now.mono;
        for ticket in self.queue.by_key.get(&name).cloned().unwrap_or_default() {
            let Some(mut request) = self.queue.take(ticket) else { continue };
            for receipt in request.readings.iter_mut().map(|reading| &mut reading.receipt) {
                if (receipt.limit, receipt.key) == name && receipt.at > after.max(now) {
                    receipt.at = (receipt.at - by).max(now);
                }
            }
            let timer = match request.next {
                Next::Start(_) => request.readings.iter().map(|reading| reading.receipt.at).max(),
                _ => request.timer,
            };
            self.set_timer(ticket, request, timer.unwrap_or(now));
        }
    }

    fn is_asleep(&self, ticket: Ticket) -> bool {
        self.queue.requests.get(&ticket).is_some_and(|one| matches!(one.next, Next::Sleep(..)))
    }

    /// Has the oldest request that sleeps on a key try again, as room has come back.
    pub(super) fn wake_sleeper(&mut self, name: (LimitId, KeyId)) {
        let sleeper =
            self.queue.by_key.get(&name).into_iter().flatten().find(|one| self.is_asleep(**one));
        self.out.events.extend(sleeper.map(|ticket| Event::Retry(*ticket)));
    }

    /// Lets requests go that were held by limits that are gone.
    pub fn release_orphans(&mut self) {
        let orphaned =
            self.queue.by_key.iter().filter(|((limit, _), _)| self.limit(*limit).is_none());
        let mut tickets: Vec<_> =
            orphaned.flat_map(|(_, tickets)| tickets.iter().copied()).collect();
        tickets.sort_unstable();
        for ticket in tickets {
            let Some(mut request) = self.queue.take(ticket) else { continue };
            for receipt in request.readings.iter_mut().map(|reading| &mut reading.receipt) {
                if self.limit(receipt.limit).is_none() {
                    (receipt.at, receipt.standing) = (Time::AT_ONCE, Standing::Void);
                }
            }
            let timer = request.timer.filter(|_| matches!(request.next, Next::Ask(_)));
            self.set_timer(ticket, request, timer.unwrap_or(self.now.mono));
        }
    }
}
