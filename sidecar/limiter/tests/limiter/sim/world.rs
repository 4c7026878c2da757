//! Pods, the network between them, and the clock.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap, HashSet, VecDeque};

use headgate_limiter::*;

use super::audit::Audit;
use super::network::Stream;
use super::{EPOCH, LIMIT, MS, Network, SECOND};

pub const GROUP: GroupId = GroupId(7);

/// The kernel's period for CPU quotas.
const CPU_PERIOD: u64 = 100 * MS;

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
    /// Its node is gone, so what is sent to it is neither answered nor refused.
    pub is_lost: bool,
    /// Which of the pod's processes this is.
    pub(super) life: u64,
    booted: u64,
    skew: u64,
    paused_until: u64,
    wake: Option<u64>,
    pub(super) leaving: bool,
    /// What has come while it was paused.
    inbox: VecDeque<Input>,
    /// The period that it last ran in, and for how long.
    cpu_used: (u64, u64),
    pub(super) pending: HashMap<Ticket, (Charge, u64)>,
    pub sent: u64,
    pub bytes: u64,
    pub links: HashSet<usize>,
}

pub(super) enum Input {
    Message { from: usize, message: Message },
    StreamEnded { peer: usize, end: StreamEnd },
    Configure,
}

pub struct World {
    pub now: u64,
    pub pods: Vec<Pod>,
    pub limits: Vec<LimitSpec>,
    /// The pods that the operator lists.
    pub listed: Vec<usize>,
    pub network: Network,
    /// Thousandths of a core that each pod has for gossip. Past that, it waits for the next period.
    pub millicores: Option<u64>,
    /// Each pod's memory for keys.
    pub key_budget: usize,
    /// Whether the stream from one pod to another goes silent.
    pub cut: Box<dyn Fn(usize, usize) -> bool>,
    pub tamper: Box<dyn FnMut(Message) -> Message>,
    pub outcomes: Vec<Outcome>,
    /// Every message sent, if wanted.
    pub tape: Option<Vec<(usize, usize, Message)>>,
    pub random: fastrand::Rng,
    pub(super) audit: Audit,
    pub(super) streams: HashMap<(usize, usize), Stream>,
    by_id: HashMap<PodId, usize>,
    /// For a pod, if it is still in that life.
    events: BTreeMap<(u64, u64), (usize, u64, Input)>,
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
            millicores: None,
            key_budget: usize::MAX,
            audit: Audit::default(),
            streams: HashMap::new(),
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
        (0..self.pods.len()).filter(|pod| self.is_serving(*pod)).collect()
    }

    pub fn is_serving(&self, pod: usize) -> bool {
        let pod = &self.pods[pod];
        pod.limiter.is_some() && !pod.leaving && pod.paused_until <= self.now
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
        self.kill(pod);
        let mut limiter = Limiter::new(self.pods[pod].id, self.random.u64(..));
        limiter.set_key_budget(self.key_budget);
        let Pod { id, skew, life, .. } = self.pods[pod];
        self.pods[pod] =
            Pod { id, skew, life, limiter: Some(limiter), booted: self.now, ..Pod::default() };
        self.configure(pod);
    }

    /// A crash. The kernel resets its connections, and refuses new ones.
    pub fn kill(&mut self, pod: usize) {
        if self.pods[pod].limiter.is_some() {
            self.note_crash(pod);
            self.exit(pod);
        }
    }

    /// A crash that nobody is told of.
    pub fn lose_node(&mut self, pod: usize) {
        self.pods[pod].is_lost = true;
        self.kill(pod);
    }

    fn exit(&mut self, index: usize) {
        let pod = &mut self.pods[index];
        (pod.limiter, pod.life, pod.leaving) = (None, pod.life + 1, false);
        pod.pending.clear();
        self.close_streams(index);
    }

    pub fn set_key_budget(&mut self, bytes: usize) {
        self.key_budget = bytes;
        for pod in self.running() {
            self.on(pod, |limiter, _| limiter.set_key_budget(bytes));
        }
    }

    pub fn running(&self) -> Vec<usize> {
        (0..self.pods.len()).filter(|pod| self.pods[*pod].limiter.is_some()).collect()
    }

    /// Runs until `is_done`, and gives how long that took.
    pub fn run_until_true(&mut self, is_done: impl Fn(&Self) -> bool) -> u64 {
        let began = self.now;
        while !is_done(self) {
            assert!(self.now < began + 120 * SECOND, "it never happened");
            self.run(5 * MS);
        }
        self.now - began
    }

    /// Replaces a pod as a Deployment does: the old one is stopped once the new one is ready.
    pub fn replace(&mut self, old: usize) {
        let new = self.list_new_pod();
        self.push_config();
        self.run(SECOND);
        self.start(new);
        self.run_until_true(|world| world.pods[new].limiter.as_ref().unwrap().is_ready());
        self.stop(old);
        self.run_until_true(|world| world.pods[old].limiter.is_none());
        self.unlist(old..old + 1);
    }

    /// The process exits once it has handed over.
    pub fn stop(&mut self, pod: usize) {
        self.on(pod, Limiter::leave);
        self.pods[pod].leaving = true;
    }

    pub fn pause(&mut self, pod: usize, time: u64) {
        self.pods[pod].paused_until = self.pods[pod].paused_until.max(self.now + time);
    }

    pub fn unlist(&mut self, pods: std::ops::Range<usize>) {
        self.listed.retain(|pod| !pods.contains(pod));
        self.push_config();
    }

    /// Each pod gets the present limits and list within 20 ms.
    pub fn push_config(&mut self) {
        for pod in self.listed.clone() {
            let at = self.now + self.random.u64(..20 * MS);
            self.schedule(at, pod, Input::Configure);
        }
    }

    pub fn configure(&mut self, pod: usize) {
        let peers = self.listed.iter().map(|pod| self.pods[*pod].id).collect();
        let group = GroupSpec { id: GROUP, peers, limits: self.limits.clone() };
        self.on(pod, |limiter, now| limiter.configure(&[group], now));
    }

    pub fn owner(&mut self, key: KeyId) -> usize {
        let id = self.on(self.serving()[0], |limiter, _| limiter.decider(LIMIT, key));
        self.by_id[&id.expect("no owner can be reached")]
    }

    /// What a key's owner has counted.
    pub fn used(&mut self, charge: Charge) -> u64 {
        let id = self.on(self.serving()[0], |limiter, _| limiter.decider(charge.limit, charge.key));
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
            self.note_outcome(Outcome {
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
        self.run_until_true(|world| world.pods.iter().all(|pod| pod.pending.is_empty()));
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
                    // Its overdue timers come before what it was sent, which is the harder order.
                    self.tick(pod);
                    self.read_inbox(pod);
                }
            } else {
                let (pod, life, input) = self.events.pop_first().unwrap().1;
                if self.pods[pod].life == life && self.pods[pod].limiter.is_some() {
                    self.pods[pod].inbox.push_back(input);
                    self.read_inbox(pod);
                }
            }
            self.check_invariants();
        }
        self.now = self.now.max(end);
    }

    pub(super) fn schedule(&mut self, at: u64, pod: usize, input: Input) {
        self.sequence += 1;
        self.events.insert((at, self.sequence), (pod, self.pods[pod].life, input));
    }

    fn schedule_wake(&mut self, index: usize) {
        let pod = &mut self.pods[index];
        let Some(limiter) = &mut pod.limiter else { return };
        let wanted = limiter.next_wake().saturating_add(pod.booted);
        let at = if pod.inbox.is_empty() { wanted } else { 0 }.max(self.now).max(pod.paused_until);
        if pod.wake.is_none_or(|wake| at < wake) {
            pod.wake = Some(at);
            self.wakes.push(Reverse((at, index)));
        }
    }

    fn read_inbox(&mut self, pod: usize) {
        while self.pods[pod].paused_until <= self.now
            && self.pods[pod].limiter.is_some()
            && let Some(input) = self.pods[pod].inbox.pop_front()
        {
            match input {
                Input::Configure => {
                    self.configure(pod);
                    // New config may decide requests, which the audit must know of.
                    self.tick(pod);
                }
                Input::Message { from, message } => self.deliver(self.pods[from].id, pod, message),
                Input::StreamEnded { peer, end } => {
                    self.streams.entry((pod, peer)).or_default().reopen();
                    let peer = self.pods[peer].id;
                    self.on(pod, |limiter, now| limiter.stream_ended(peer, end, now));
                    self.tick(pod);
                }
            }
        }
        self.schedule_wake(pod);
    }

    pub fn deliver(&mut self, from: PodId, to: usize, message: Message) {
        self.use_cpu(to, &message);
        let now = self.clock(to);
        self.pods[to].limiter.as_mut().unwrap().receive(from, message, now);
        self.tick(to);
    }

    /// About what a real sidecar takes: 20 µs a message, and half a microsecond a key.
    fn use_cpu(&mut self, pod: usize, message: &Message) {
        let Some(millicores) = self.millicores else { return };
        let (pod, period) = (&mut self.pods[pod], self.now / CPU_PERIOD);
        let bytes = message.batch.as_ref().map_or(0, |batch| batch.items.len() as u64);
        let before = if pod.cpu_used.0 == period { pod.cpu_used.1 } else { 0 };
        pod.cpu_used = (period, before + 20_000 + 18 * bytes);
        if pod.cpu_used.1 >= CPU_PERIOD * millicores / 1000 {
            pod.paused_until = pod.paused_until.max((period + 1) * CPU_PERIOD);
        }
    }

    fn tick(&mut self, index: usize) {
        let now = self.clock(index);
        let pod = &mut self.pods[index];
        let Some(limiter) = &mut pod.limiter else { return };
        if pod.paused_until <= self.now {
            limiter.tick(now);
        }
        let verdicts: Vec<_> = std::iter::from_fn(|| limiter.poll_verdict()).collect();
        let messages: Vec<_> = std::iter::from_fn(|| limiter.poll_transmit()).collect();
        let has_left = pod.leaving && limiter.has_left();
        for Verdict { ticket, admitted, readings } in verdicts {
            let (charge, arrived) =
                self.pods[index].pending.remove(&ticket).expect("a verdict for no request");
            let (reading, decided) = (readings[0], self.now);
            self.note_outcome(Outcome { pod: index, charge, reading, arrived, decided, admitted });
        }
        for (to, message) in messages {
            self.use_cpu(index, &message);
            self.send(index, self.by_id[&to], message);
        }
        if has_left && self.pods[index].pending.is_empty() {
            self.exit(index);
        }
        self.schedule_wake(index);
    }

    fn note_outcome(&mut self, outcome: Outcome) {
        if outcome.admitted {
            self.audit.note_spent(outcome.charge);
        }
        self.outcomes.push(outcome);
    }
}
