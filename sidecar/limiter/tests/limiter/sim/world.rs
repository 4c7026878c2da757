//! Pods, the network between them, and the clock.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap, HashSet};

use headgate_limiter::*;
use prost::Message as _;

use super::{EPOCH, LIMIT, MS, SECOND};

pub const GROUP: GroupId = GroupId(7);

#[derive(Clone, Copy, Debug)]
pub struct Network {
    /// One way. Each message adds up to `jitter`, so they overtake each other.
    pub delay: u64,
    pub jitter: u64,
    pub loss: f64,
    pub duplication: f64,
    /// The most that two pods' wall clocks differ by.
    pub skew: u64,
}

impl Network {
    pub const HEALTHY: Self =
        Self { delay: 4 * MS / 10, jitter: MS / 5, loss: 0.0, duplication: 0.0, skew: 0 };
    pub const ROUGH: Self =
        Self { delay: MS, jitter: 4 * MS, loss: 0.05, duplication: 0.05, skew: 200 * MS };
}

/// What became of one request.
#[derive(Clone, Copy, Debug)]
pub struct Outcome {
    pub pod: usize,
    /// Its first charge, and the reading for that.
    pub charge: Charge,
    pub reading: Reading,
    pub arrived: u64,
    pub decided: u64,
    pub admitted: bool,
}

impl Outcome {
    pub fn retry_after(&self) -> u64 {
        let Some(Refusal::RetryAfter(wait)) = self.reading.refusal else {
            panic!("no retry-after in {self:?}")
        };
        wait.as_nanos() as u64
    }
}

#[derive(Default)]
pub struct Pod {
    pub id: PodId,
    /// `None` while the process is not running.
    pub limiter: Option<Limiter>,
    booted: u64,
    skew: u64,
    paused_until: u64,
    wake: Option<u64>,
    leaving: bool,
    pending: HashMap<Ticket, (Charge, u64)>,
    pub sent: u64,
    pub bytes: u64,
    pub links: HashSet<usize>,
}

enum Event {
    Deliver { from: usize, to: usize, message: Message },
    Configure(usize),
}

pub struct World {
    pub now: u64,
    pub pods: Vec<Pod>,
    pub limits: Vec<LimitSpec>,
    /// The pods that the operator lists.
    pub listed: Vec<usize>,
    pub network: Network,
    /// Whether a message from one pod to another is dropped.
    pub cut: Box<dyn Fn(usize, usize) -> bool>,
    pub tamper: Box<dyn FnMut(Message) -> Message>,
    pub outcomes: Vec<Outcome>,
    /// Every message sent, if wanted.
    pub tape: Option<Vec<(usize, usize, Message)>>,
    pub random: fastrand::Rng,
    by_id: HashMap<PodId, usize>,
    events: BTreeMap<(u64, u64), Event>,
    wakes: BinaryHeap<Reverse<(u64, usize)>>,
    sequence: u64,
}

impl World {
    /// A cluster that has been up for three seconds.
    pub fn new(pods: usize, limits: &[LimitSpec], network: Network, seed: u64) -> Self {
        let mut world = Self::cold(pods, limits, network, seed);
        (0..pods).for_each(|pod| world.start(pod));
        world.run(3 * SECOND);
        world
    }

    /// Pods that are listed, but not started.
    pub fn cold(pods: usize, limits: &[LimitSpec], network: Network, seed: u64) -> Self {
        let mut world = Self {
            now: 0,
            pods: Vec::new(),
            limits: limits.to_vec(),
            listed: Vec::new(),
            network,
            cut: Box::new(|_, _| false),
            tamper: Box::new(|message| message),
            outcomes: Vec::new(),
            tape: None,
            random: fastrand::Rng::with_seed(seed),
            by_id: HashMap::new(),
            events: BTreeMap::new(),
            wakes: BinaryHeap::new(),
            sequence: 0,
        };
        (0..pods).for_each(|_| _ = world.list_new_pod());
        world
    }

    pub fn list_new_pod(&mut self) -> usize {
        let (pod, id) = (self.pods.len(), PodId(self.random.u64(1..)));
        self.pods.push(Pod { id, skew: self.random.u64(0..=self.network.skew), ..Pod::default() });
        self.by_id.insert(id, pod);
        self.listed.push(pod);
        pod
    }

    pub fn clock(&self, pod: usize) -> Now {
        Now { mono: self.now - self.pods[pod].booted, wall: EPOCH + self.now + self.pods[pod].skew }
    }

    /// Pods that take requests.
    pub fn serving(&self) -> Vec<usize> {
        let serves =
            |pod: &Pod| pod.limiter.is_some() && !pod.leaving && pod.paused_until <= self.now;
        (0..self.pods.len()).filter(|pod| serves(&self.pods[*pod])).collect()
    }

    /// Does something on a pod as its request path would.
    pub fn on<T>(&mut self, pod: usize, act: impl FnOnce(&mut Limiter, Now) -> T) -> T {
        let now = self.clock(pod);
        let limiter = self.pods[pod].limiter.as_mut().expect("the pod is not running");
        let result = act(limiter, now);
        if limiter.take_wake() {
            self.schedule_wake(pod);
        }
        result
    }

    pub fn start(&mut self, pod: usize) {
        let limiter = Limiter::new(self.pods[pod].id, self.random.u64(..));
        let old = std::mem::take(&mut self.pods[pod]);
        self.pods[pod] = Pod {
            id: old.id,
            skew: old.skew,
            limiter: Some(limiter),
            booted: self.now,
            ..Pod::default()
        };
        self.configure(pod);
    }

    pub fn kill(&mut self, pod: usize) {
        self.pods[pod].limiter = None;
        self.pods[pod].pending.clear();
    }

    /// The process exits once it has handed over.
    pub fn stop(&mut self, pod: usize) {
        self.on(pod, Limiter::leave);
        self.pods[pod].leaving = true;
    }

    pub fn pause(&mut self, pod: usize, time: u64) {
        self.pods[pod].paused_until = self.now + time;
    }

    pub fn unlist(&mut self, pods: std::ops::Range<usize>) {
        self.listed.retain(|pod| !pods.contains(pod));
        self.push_config();
    }

    /// Each pod gets the present limits and list within 20 ms.
    pub fn push_config(&mut self) {
        for pod in self.listed.clone() {
            let at = self.now + self.random.u64(..20 * MS);
            self.schedule(at, Event::Configure(pod));
        }
    }

    pub fn configure(&mut self, pod: usize) {
        let peers = self.listed.iter().map(|pod| self.pods[*pod].id).collect();
        let group = GroupSpec { id: GROUP, peers, limits: self.limits.clone() };
        self.on(pod, |limiter, now| limiter.configure(&[group], now));
    }

    pub fn arbiter(&mut self, key: KeyId) -> usize {
        let id = self.on(self.serving()[0], |limiter, _| limiter.arbiter(LIMIT, key));
        self.by_id[&id.expect("no arbiter can be reached")]
    }

    /// What a key's arbiter has counted.
    pub fn used(&mut self, charge: Charge) -> u64 {
        let id = self.on(self.serving()[0], |limiter, _| limiter.arbiter(charge.limit, charge.key));
        let usage = self.on(self.by_id[&id.unwrap()], |limiter, now| {
            limiter.key_usage(charge.limit, charge.key, now)
        });
        usage.map_or(0, |usage| usage.used)
    }

    /// The last pod that takes requests, which is another than the first if there are several.
    pub fn last(&self) -> usize {
        *self.serving().last().unwrap()
    }

    pub fn health(&mut self, pod: usize) -> GroupHealth {
        self.on(pod, |limiter, now| limiter.group_health(GROUP, now)).unwrap()
    }

    /// Of each running pod.
    pub fn stats(&mut self, limit: LimitId) -> Vec<LimitStats> {
        let serving = self.serving();
        let stats = |pod| self.on(pod, |limiter, now| limiter.limit_stats(limit, now));
        serving.into_iter().filter_map(stats).collect()
    }

    /// Makes a request. Its outcome goes into `outcomes`, now or later.
    pub fn call(&mut self, pod: usize, charges: &[Charge]) -> Decision {
        let mut readings = Readings::new();
        let decision = self.on(pod, |limiter, now| limiter.decide(charges, &mut readings, now));
        let (charge, now) = (charges[0], self.now);
        if let Decision::Pending(ticket) = decision {
            self.pods[pod].pending.insert(ticket, (charge, now));
        } else {
            let admitted = decision == Decision::Admit;
            self.outcomes.push(Outcome {
                pod,
                charge,
                reading: readings[0],
                arrived: now,
                decided: now,
                admitted,
            });
        }
        decision
    }

    /// Makes one request, and waits for its outcome.
    pub fn call_and_wait(&mut self, pod: usize, charges: &[Charge]) -> Outcome {
        if let Decision::Pending(ticket) = self.call(pod, charges) {
            while self.pods[pod].pending.contains_key(&ticket) {
                self.run(MS / 10);
            }
        }
        let own = self.outcomes.iter().rposition(|outcome| outcome.pod == pod).unwrap();
        self.outcomes.remove(own)
    }

    pub fn cancel(&mut self, pod: usize, ticket: Ticket) {
        assert!(self.on(pod, |limiter, now| limiter.cancel(ticket, now)));
        self.pods[pod].pending.remove(&ticket);
    }

    pub fn settle(&mut self, outcome: &mut Outcome, actual: u64) {
        self.on(outcome.pod, |limiter, now| {
            limiter.settle(&mut outcome.reading.receipt, actual, now)
        });
    }

    /// Runs until no request waits, and takes all outcomes.
    pub fn finish(&mut self) -> Vec<Outcome> {
        let deadline = self.now + 120 * SECOND;
        while self.pods.iter().any(|pod| !pod.pending.is_empty()) {
            assert!(self.now < deadline, "a request never got its verdict");
            self.run(5 * MS);
        }
        std::mem::take(&mut self.outcomes)
    }

    /// How many of `calls` made at one instant, spread over the pods, are admitted.
    pub fn at_once(&mut self, calls: usize, charges: &[Charge]) -> usize {
        for pod in self.serving().into_iter().cycle().take(calls) {
            _ = self.call(pod, charges);
        }
        self.finish().iter().filter(|outcome| outcome.admitted).count()
    }

    /// The same, each call 2 ms after the one before is answered.
    pub fn in_turn(&mut self, calls: usize, charges: &[Charge]) -> usize {
        let pods = self.serving().into_iter().cycle().take(calls);
        let admitted = |pod: &usize| {
            let outcome = self.call_and_wait(*pod, charges);
            self.run(2 * MS);
            outcome.admitted
        };
        pods.filter(admitted).count()
    }

    pub fn run(&mut self, time: u64) {
        self.run_until(self.now + time);
    }

    pub fn run_until(&mut self, end: u64) {
        loop {
            let event_at = self.events.first_key_value().map_or(u64::MAX, |(key, _)| key.0);
            let wake_at = self.wakes.peek().map_or(u64::MAX, |wake| wake.0.0);
            if event_at.min(wake_at) > end {
                break;
            }
            self.now = self.now.max(event_at.min(wake_at));
            if wake_at < event_at {
                let Reverse((at, pod)) = self.wakes.pop().unwrap();
                if self.pods[pod].wake.take_if(|wake| *wake == at).is_some() {
                    self.tick(pod);
                }
            } else {
                let event = self.events.pop_first().unwrap().1;
                self.handle(event);
            }
        }
        self.now = self.now.max(end);
    }

    fn schedule(&mut self, at: u64, event: Event) {
        self.sequence += 1;
        self.events.insert((at, self.sequence), event);
    }

    fn schedule_wake(&mut self, index: usize) {
        let pod = &mut self.pods[index];
        let Some(limiter) = &mut pod.limiter else { return };
        let at = limiter.next_wake().saturating_add(pod.booted).max(self.now).max(pod.paused_until);
        if pod.wake.is_none_or(|wake| at < wake) {
            pod.wake = Some(at);
            self.wakes.push(Reverse((at, index)));
        }
    }

    fn handle(&mut self, event: Event) {
        let (Event::Deliver { to: pod, .. } | Event::Configure(pod)) = event;
        match event {
            _ if self.pods[pod].limiter.is_none() => {}
            // After the pod's own overdue timers, which is the harder order.
            _ if self.pods[pod].paused_until > self.now => {
                self.schedule(self.pods[pod].paused_until + 1, event)
            }
            Event::Configure(_) => self.configure(pod),
            Event::Deliver { from, message, .. } => self.deliver(self.pods[from].id, pod, message),
        }
    }

    pub fn deliver(&mut self, from: PodId, to: usize, message: Message) {
        let now = self.clock(to);
        self.pods[to].limiter.as_mut().unwrap().receive(from, message, now);
        self.tick(to);
    }

    fn tick(&mut self, index: usize) {
        let now = self.clock(index);
        let pod = &mut self.pods[index];
        let Some(limiter) = &mut pod.limiter else { return };
        if pod.paused_until <= self.now {
            limiter.tick(now);
        }
        while let Some(Verdict { ticket, admitted, readings }) = limiter.poll_verdict() {
            let (charge, arrived) = pod.pending.remove(&ticket).expect("a verdict for no request");
            self.outcomes.push(Outcome {
                pod: index,
                charge,
                reading: readings[0],
                arrived,
                decided: self.now,
                admitted,
            });
        }
        let gone = pod.leaving && pod.pending.is_empty() && limiter.has_left();
        while let Some((to, message)) =
            self.pods[index].limiter.as_mut().and_then(Limiter::poll_transmit)
        {
            self.send(index, self.by_id[&to], message);
        }
        if gone {
            self.kill(index);
        }
        self.schedule_wake(index);
    }

    fn send(&mut self, from: usize, to: usize, message: Message) {
        let size = message.encoded_len();
        assert!(size < 1 << 20, "a message of {size} bytes");
        let pod = &mut self.pods[from];
        pod.sent += 1;
        pod.bytes += size as u64;
        pod.links.insert(to);
        if let Some(tape) = &mut self.tape {
            tape.push((from, to, message.clone()));
        }
        if (self.cut)(from, to) || self.random.f64() < self.network.loss {
            return;
        }
        let message = (self.tamper)(message);
        let copy = (self.random.f64() < self.network.duplication).then(|| message.clone());
        for message in copy.into_iter().chain([message]) {
            let at = self.now + self.network.delay + self.random.u64(0..=self.network.jitter);
            self.schedule(at, Event::Deliver { from, to, message });
        }
    }
}
