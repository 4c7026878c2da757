//! An ordered, exactly-once stream of items to and from one peer, over messages that may be lost,
//! duplicated or reordered. It also tells when the peer has stopped answering.

use std::collections::{BTreeMap, VecDeque};
use std::mem;

use crate::time::{MS, NEVER, ROUND, SECOND};
use crate::wire::{self, item::Kind};
use crate::{KeyId, LimitId, Message, Now};

/// How long an arbiter has to answer before its backup is asked, on a fast network.
const ANSWER_TIMEOUT: u64 = 80 * MS;
/// The same just after another peer has failed. Two at once is more often a busy node than two
/// deaths, and giving up on both means deciding alone.
const SECOND_TIMEOUT: u64 = 500 * MS;
/// The same for anything that no request waits on.
const ACK_TIMEOUT: u64 = SECOND;
const LEAVING_TIMEOUT: u64 = 400 * MS;
/// A peer that acknowledges a question has this long to answer it, as it may await a snapshot.
const QUESTION_TIMEOUT: u64 = 3 * SECOND;
const RESEND_AFTER: u64 = 20 * MS;

/// Sizes are in weight: one is up to about 200 bytes.
const BATCH_WEIGHT: usize = 256;
const MESSAGE_WEIGHT: usize = 2048;
/// Snapshots go on only while less than this is unacknowledged.
const SNAPSHOT_WINDOW: usize = 1024;
/// A peer that leaves this much unacknowledged is not listened to until it catches up.
const MAX_BACKLOG: usize = 65_536;
const MAX_EARLY: usize = 16;

struct Sent {
    batch: wire::Batch,
    written: Now,
    weight: usize,
    /// A request may be waiting on it.
    timed: bool,
}

#[derive(Default)]
pub(super) struct Link {
    /// The peer's boot id, or 0, and the one before it.
    pub boot: u64,
    pub old_boot: u64,
    /// So that a message from before the goodbye, arriving after it, does not bring the peer back.
    pub said_goodbye: bool,
    next_number: u64,
    /// Items not yet in a batch.
    draft: Vec<wire::Item>,
    draft_weight: usize,
    draft_prompt: bool,
    draft_timed: bool,
    unacked: VecDeque<Sent>,
    /// How many of them have been transmitted.
    transmitted: usize,
    backlog: usize,
    last_sent: u64,
    last_resent: u64,
    resends: u32,
    ask_resend: bool,
    received: u64,
    /// Set when this pod leaves: what it acknowledges from then on.
    final_ack: Option<u64>,
    early: BTreeMap<u64, (wire::Batch, u64)>,
    ack_at: Option<u64>,
    pub heartbeat: Option<wire::Heartbeat>,
    /// Open questions by id, and when they were asked.
    pub questions: BTreeMap<u64, (LimitId, KeyId, u64)>,
    pub suspect_since: Option<u64>,
    pub round_trip: u64,
    fastest_trip: Option<u64>,
    /// The time for which the group has a timer.
    pub timer: Option<u64>,
}

fn weight(item: &wire::Item) -> usize {
    let level = |level: &Option<wire::Level>| level.as_ref().map_or(0, |level| level.entries.len());
    let parts = match &item.kind {
        Some(Kind::Question(one)) => {
            one.asks.len() + level(&one.floor) + one.spends.as_ref().map_or(0, |all| all.list.len())
        }
        Some(Kind::Answer(one)) => one.rulings.len() + level(&one.level),
        Some(Kind::Level(one) | Kind::Snapshot(one)) => one.entries.len(),
        Some(Kind::Demand(all)) => all.list.len(),
        _ => 0,
    };
    1 + parts / 8
}

impl Link {
    /// Numbers start from the clock, so that they only rise even if the link is made anew.
    pub fn new(now: Now) -> Self {
        Self { next_number: now.mono / 1000 + 1, ..Self::default() }
    }

    pub fn push(&mut self, item: wire::Item, now: Now) {
        match &item.kind {
            Some(Kind::Question(question)) => {
                self.questions
                    .insert(question.id, (LimitId(item.limit), KeyId(item.key), now.mono));
                (self.draft_prompt, self.draft_timed) = (true, true);
            }
            Some(Kind::Snapshot(_) | Kind::HandedOver(_)) => self.draft_prompt = true,
            _ => {}
        }
        self.draft_weight += weight(&item);
        self.draft.push(item);
        if self.draft_weight >= BATCH_WEIGHT {
            self.draft_prompt = true;
            self.seal(now);
        }
    }

    /// Sends something, if need be nothing, that the peer must acknowledge at once.
    pub fn ping(&mut self) {
        self.draft_prompt = true;
    }

    fn seal(&mut self, now: Now) {
        if self.draft.is_empty() && !self.draft_prompt {
            return;
        }
        let (prompt, items) = (mem::take(&mut self.draft_prompt), mem::take(&mut self.draft));
        let batch = wire::Batch { number: self.next_number, age: 0, wall: now.wall, prompt, items };
        let weight = mem::take(&mut self.draft_weight) + 1;
        self.next_number += 1;
        self.backlog += weight;
        self.unacked.push_back(Sent {
            batch,
            written: now,
            weight,
            timed: mem::take(&mut self.draft_timed),
        });
    }

    pub fn has_room_for_snapshot(&self) -> bool {
        self.backlog + self.draft_weight < SNAPSHOT_WINDOW
    }

    pub fn is_congested(&self) -> bool {
        self.backlog > MAX_BACKLOG / 2
    }

    pub fn is_flushed(&self) -> bool {
        self.unacked.is_empty() && self.draft.is_empty() && !self.draft_prompt
    }

    /// The age of the oldest batch that is overdue.
    pub fn lag(&self, now: Now) -> u64 {
        let age = self.unacked.front().map_or(0, |sent| now.since(sent.written.mono));
        if age > 2 * ROUND { age } else { self.round_trip }
    }

    /// How long a message takes, at best.
    pub fn latency(&self) -> u64 {
        self.fastest_trip.unwrap_or(0) / 2
    }

    pub fn freeze_ack(&mut self) {
        self.final_ack.get_or_insert(self.received);
    }

    pub fn ack_now(&mut self) {
        self.ack_at = Some(0);
    }

    /// True if it is progress.
    pub fn on_ack(&mut self, ack: u64, now: Now) -> bool {
        let before = self.unacked.len();
        while let Some(sent) =
            self.unacked.pop_front_if(|sent| sent.batch.number <= ack && ack < self.next_number)
        {
            self.backlog -= sent.weight;
            self.transmitted = self.transmitted.saturating_sub(1);
            if sent.batch.prompt {
                // Capped, so that one pause does not slow the next failover.
                let trip = now.since(sent.written.mono).min(2 * ROUND);
                self.round_trip = (7 * self.round_trip + trip) / 8;
                if sent.timed && self.resends == 0 {
                    self.fastest_trip = Some(self.fastest_trip.unwrap_or(2 * MS).min(trip));
                }
            }
        }
        let progress = self.unacked.len() < before;
        if progress {
            (self.resends, self.last_sent) = (0, now.mono);
        }
        progress
    }

    /// Stores a message's batches, with the time they came.
    pub fn on_batches(&mut self, base: u64, batches: Vec<wire::Batch>, now: Now) {
        self.received = self.received.max(base.saturating_sub(1));
        self.early.retain(|number, _| *number > self.received);
        let mut expected = self.received.saturating_add(1);
        for batch in batches {
            let due =
                if batch.prompt || batch.number <= self.received { 0 } else { now.mono + ROUND };
            self.ack_at = Some(self.ack_at.unwrap_or(NEVER).min(due));
            if batch.number == expected || (batch.number > expected && self.early.len() < MAX_EARLY)
            {
                expected = expected.saturating_add((batch.number == expected).into());
                self.early.entry(batch.number).or_insert((batch, now.mono));
            }
        }
    }

    /// The next batch in order, and when it came.
    pub fn next_batch(&mut self) -> Option<(wire::Batch, u64)> {
        if self.backlog > MAX_BACKLOG {
            self.early.clear();
        }
        let next = self.early.remove(&self.received.checked_add(1)?)?;
        self.received += 1;
        Some(next)
    }

    /// Transmits everything unacknowledged again, unless that was just done.
    pub fn resend(&mut self, now: Now) {
        if now.since(self.last_resent) >= RESEND_AFTER / 4 && !self.unacked.is_empty() {
            (self.transmitted, self.last_resent) = (0, now.mono);
        }
    }

    /// Gives up on delivering, and returns what the peer never acknowledged.
    pub fn take_unacked(&mut self, now: Now) -> Vec<(wire::Batch, Now)> {
        self.seal(now);
        (self.backlog, self.transmitted, self.resends) = (0, 0, 0);
        self.unacked.drain(..).map(|sent| (sent.batch, sent.written)).collect()
    }

    /// For a peer with a new boot id, whose numbers start again.
    pub fn restart(&mut self, boot: u64) {
        self.old_boot = mem::replace(&mut self.boot, boot);
        (self.received, self.said_goodbye) = (0, false);
        self.final_ack = self.final_ack.map(|_| 0);
        self.early.clear();
    }

    /// When the peer is suspect, unless it answers first.
    pub fn suspect_at(&self, second_failure: bool) -> u64 {
        let timeout =
            if second_failure { SECOND_TIMEOUT } else { ANSWER_TIMEOUT }.max(3 * self.round_trip);
        let timed =
            self.unacked.iter().find(|sent| sent.timed).map(|sent| sent.written.mono + timeout);
        let patience = if self.final_ack.is_some() { LEAVING_TIMEOUT } else { ACK_TIMEOUT };
        let any = self.unacked.front().map(|sent| sent.written.mono + patience);
        let unanswered =
            self.questions.first_key_value().map(|(_, question)| question.2 + QUESTION_TIMEOUT);
        [timed, any, unanswered].into_iter().flatten().min().unwrap_or(NEVER)
    }

    fn resend_at(&self, slowest: u64) -> u64 {
        let first = RESEND_AFTER.max(2 * self.round_trip);
        let wait = match self.unacked.back() {
            None if self.questions.is_empty() => return NEVER,
            _ if !self.questions.is_empty() => first,
            Some(last) if last.batch.prompt => ((2 * first) << self.resends.min(10)).min(slowest),
            _ => ((3 * ROUND) << self.resends.min(10)).min(slowest),
        };
        self.last_sent + wait
    }

    /// `slowest` is the longest wait between attempts.
    pub fn next_timer(&self, slowest: u64) -> u64 {
        self.resend_at(slowest).min(self.ack_at.unwrap_or(NEVER))
    }

    pub fn on_timer(&mut self, slowest: u64, now: Now) {
        if self.resend_at(slowest) > now.mono {
            return;
        }
        if self.unacked.is_empty() {
            // The answer was lost, or the arbiter is not ready. Make sure that it is still there.
            (self.draft_prompt, self.draft_timed) = (true, true);
        }
        (self.transmitted, self.last_sent) = (0, now.mono);
        self.resends += 1;
        self.ask_resend = !self.questions.is_empty();
    }

    /// The link's part of the next message, if it has anything to say.
    pub fn transmit(&mut self, now: Now) -> Option<Message> {
        self.seal(now);
        // A peer that is not answering gets only enough to answer.
        let mut room = if self.suspect_since.is_some() { 1 } else { MESSAGE_WEIGHT };
        let mut batches = Vec::new();
        while let Some(sent) = self.unacked.get(self.transmitted).filter(|_| room > 0) {
            if self.suspect_since.is_some() && self.transmitted > 0 {
                break;
            }
            room = room.saturating_sub(sent.weight);
            batches.push(wire::Batch { age: now.since(sent.written.mono), ..sent.batch.clone() });
            if self.transmitted == 0
                || (sent.timed && self.questions.len() <= sent.batch.items.len())
            {
                self.last_sent = now.mono;
            }
            self.transmitted += 1;
        }
        if batches.is_empty()
            && self.heartbeat.is_none()
            && self.ack_at.is_none_or(|at| at > now.mono)
        {
            return None;
        }
        self.ack_at = None;
        Some(Message {
            peer_boot: self.boot,
            ack: self.final_ack.unwrap_or(self.received),
            base: self.unacked.front().map_or(self.next_number, |sent| sent.batch.number),
            batches,
            resend: mem::take(&mut self.ask_resend),
            heartbeat: self.heartbeat.take(),
            ..Message::default()
        })
    }
}
