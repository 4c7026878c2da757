//! The one limiter of the process, behind a lock, with the clock that it lacks.

mod memory;
mod scans;
#[cfg(test)]
mod tests;

use std::{
    collections::HashMap,
    panic::{AssertUnwindSafe, catch_unwind},
    time::{Duration, Instant, SystemTime},
};

use headgate_base::{Process, counters::Fault};
use headgate_limiter::{
    Charge, Decision, GroupSpec, Limiter, Message, Now, PodId, Readings, StreamEnd, Ticket, Verdict,
};
use parking_lot::Mutex;
use prometheus_client::metrics::histogram::Histogram;
use tokio::{
    sync::{Notify, oneshot},
    time::{sleep, timeout},
};

use self::memory::Memory;

/// Far longer than handing over millions of keys takes, so it expires only if a peer is stuck.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(60);
const LONGEST_SLEEP: Duration = Duration::from_secs(1);
const PAUSE_AFTER_FAULT: Duration = Duration::from_millis(10);
/// Bucket bounds in seconds. They separate a nearby owner, a slow owner, failover to the replica,
/// and queueing under `maxDelay`.
const WAIT_BUCKETS: [f64; 8] = [0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10.0, 60.0];

pub struct Engine {
    state: Mutex<State>,
    wake: Notify,
    started: Instant,
    process: &'static Process,
    me: PodId,
    /// How long requests waited, if they were not decided at once.
    waits: Histogram,
}

struct State {
    limiter: Limiter,
    /// Random, and new with each limiter.
    boot_id: u64,
    /// The current config, kept so that a rebuilt limiter can be given it.
    groups: Vec<GroupSpec>,
    is_leaving: bool,
    waiting: HashMap<Ticket, oneshot::Sender<Verdict>>,
    /// The wall clock less the monotonic one, in nanoseconds. The gossip task keeps it fresh,
    /// which saves each request a second clock read.
    wall_offset: u64,
    /// The latest time given to the limiter. Threads read the clock before they take the lock.
    mono: u64,
}

impl Engine {
    pub fn new(me: PodId, process: &'static Process) -> Self {
        let boot_id = fastrand::u64(1..);
        let state = State {
            limiter: Limiter::new(me, boot_id),
            boot_id,
            groups: Vec::new(),
            is_leaving: false,
            waiting: HashMap::new(),
            wall_offset: wall_clock(),
            mono: 0,
        };
        Self {
            state: Mutex::new(state),
            wake: Notify::new(),
            started: Instant::now(),
            process,
            me,
            waits: process.counters.register(
                "wait_seconds",
                "How long requests waited for a key's owner or their turn, if they did",
                Histogram::new(WAIT_BUCKETS),
            ),
        }
    }

    pub fn uptime(&self) -> Duration {
        self.started.elapsed()
    }

    /// The wall clock less the monotonic one, in nanoseconds, as the limiter has it.
    pub fn wall_offset(&self) -> u64 {
        self.state.lock().wall_offset
    }

    /// It changes when the limiter is rebuilt, and its counts with it.
    pub fn boot_id(&self) -> u64 {
        self.state.lock().boot_id
    }

    pub fn configure(&self, groups: Vec<GroupSpec>) {
        self.with_state(|state, now| {
            state.groups = groups;
            state.limiter.configure(&state.groups, now);
        });
    }

    pub fn read<T: Default>(&self, look: impl FnOnce(&Limiter, Now) -> T) -> T {
        self.change(|limiter, now| look(limiter, now))
    }

    pub fn change<T: Default>(&self, act: impl FnOnce(&mut Limiter, Now) -> T) -> T {
        self.with_state(|state, now| act(&mut state.limiter, now)).unwrap_or_default()
    }

    /// Whether the charges were admitted, and a reading for each.
    pub async fn decide(&self, charges: &[Charge], may_wait: bool) -> (bool, Readings) {
        let mut readings = Readings::new();
        let outcome = self.with_state(|state, now| {
            let decide = if may_wait { Limiter::decide } else { Limiter::decide_without_delay };
            match decide(&mut state.limiter, charges, &mut readings, now) {
                Decision::Admit => Ok(true),
                Decision::Refuse => Ok(false),
                Decision::Pending(ticket) => {
                    let (sender, verdict) = oneshot::channel();
                    state.waiting.insert(ticket, sender);
                    Err(Wait {
                        engine: self,
                        boot_id: state.boot_id,
                        ticket: Some(ticket),
                        verdict,
                    })
                }
            }
        });
        let mut wait = match outcome {
            Some(Ok(is_admitted)) => return (is_admitted, readings),
            Some(Err(wait)) => wait,
            None => return (true, Readings::new()),
        };
        let began = Instant::now();
        let verdict = (&mut wait.verdict).await;
        self.waits.observe(began.elapsed().as_secs_f64());
        wait.ticket = None;
        verdict.map_or((true, Readings::new()), |verdict| (verdict.admitted, verdict.readings))
    }

    pub fn receive(&self, from: PodId, message: Message) {
        self.change(|limiter, now| limiter.receive(from, message, now));
    }

    pub fn stream_ended(&self, peer: PodId, end: StreamEnd) {
        self.change(|limiter, now| limiter.stream_ended(peer, end, now));
    }

    /// Runs the limiter's timers, sends its messages and delivers its verdicts. Never returns.
    pub async fn run(&self, mut send: impl FnMut(PodId, Message)) {
        let (mut outbox, mut memory) = (Vec::new(), Memory::new(self.process));
        loop {
            let pause = self.with_state(|state, now| {
                state.wall_offset = wall_clock().saturating_sub(self.uptime().as_nanos() as u64);
                memory.reconcile(&mut state.limiter, now);
                state.limiter.tick(now);
                outbox.extend(std::iter::from_fn(|| state.limiter.poll_transmit()));
                while let Some(verdict) = state.limiter.poll_verdict() {
                    state.deliver(verdict);
                }
                Duration::from_nanos(state.limiter.next_wake().saturating_sub(now.mono))
            });
            outbox.drain(..).for_each(|(peer, message)| send(peer, message));
            let pause = pause.unwrap_or(PAUSE_AFTER_FAULT).min(LONGEST_SLEEP);
            if pause.is_zero() || timeout(pause, self.wake.notified()).await.is_err() {
                // Answers that came while this process had no CPU are read before the limiter
                // sees the time, or it would blame its peers for its own stall.
                tokio::task::yield_now().await;
            }
        }
    }

    /// Returns once peers have this pod's usage.
    pub async fn leave(&self) {
        self.with_state(|state, now| {
            state.is_leaving = true;
            state.limiter.leave(now);
        });
        let handed_over = async {
            while !self.read(|limiter, _| limiter.has_left()) {
                sleep(Duration::from_millis(5)).await;
            }
        };
        if timeout(LEAVE_TIMEOUT, handed_over).await.is_err() {
            tracing::warn!("some peers did not confirm the hand-over");
        }
    }

    /// `None` after a fault inside the limiter, which lets every waiting request through.
    fn with_state<T>(&self, act: impl FnOnce(&mut State, Now) -> T) -> Option<T> {
        let mono = self.uptime().as_nanos() as u64;
        let mut state = self.state.lock();
        state.mono = state.mono.max(mono);
        let now = Now { mono: state.mono, wall: state.wall_offset + state.mono };
        let outcome = catch_unwind(AssertUnwindSafe(|| act(&mut state, now))).ok();
        if outcome.is_none() {
            self.rebuild(&mut state, now);
        }
        let is_due = state.limiter.take_wake();
        drop(state);
        if is_due {
            self.wake.notify_one();
        }
        outcome
    }

    /// A limiter that has panicked may be in any state, so a new one takes its place. To its peers
    /// that is a restart, and they send it its shards again.
    #[cold]
    fn rebuild(&self, state: &mut State, now: Now) {
        self.process.counters.fault(Fault::Limiter);
        tracing::error!("the limiter has panicked, and is being rebuilt from its peers");
        state.waiting.clear();
        state.boot_id = fastrand::u64(1..);
        let start = |groups| {
            let mut limiter = Limiter::new(self.me, state.boot_id);
            limiter.configure(groups, now);
            if state.is_leaving {
                limiter.leave(now);
            }
            limiter
        };
        // If the config itself causes the panic, nothing is limited until the next config arrives.
        state.limiter =
            catch_unwind(AssertUnwindSafe(|| start(&state.groups))).unwrap_or_else(|_| start(&[]));
    }
}

impl State {
    fn deliver(&mut self, verdict: Verdict) {
        if let Some(waiter) = self.waiting.remove(&verdict.ticket) {
            drop(waiter.send(verdict));
        }
    }

    fn give_back(&mut self, verdict: Verdict, now: Now) {
        for mut reading in verdict.readings {
            self.limiter.settle(&mut reading.receipt, 0, now);
        }
    }
}

/// Dropped before its verdict is read, it gives back whatever the request took.
struct Wait<'a> {
    engine: &'a Engine,
    /// The limiter that issued the ticket. A rebuilt limiter reuses ticket numbers.
    boot_id: u64,
    ticket: Option<Ticket>,
    verdict: oneshot::Receiver<Verdict>,
}

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        let Some(ticket) = self.ticket else { return };
        self.engine.with_state(|state, now| {
            if state.boot_id != self.boot_id {
                return;
            }
            state.waiting.remove(&ticket);
            if !state.limiter.cancel(ticket, now)
                && let Ok(verdict) = self.verdict.try_recv()
            {
                state.give_back(verdict, now);
            }
        });
    }
}

fn wall_clock() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64
}
