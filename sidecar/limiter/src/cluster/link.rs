//! What passes between this pod and one peer. The stream keeps messages in order; the link numbers
//! its batches so that a new stream can start where the last one broke, and tells when the peer has
//! stopped answering.

use std::collections::VecDeque;
use std::mem;

use prost::Message as _;
use prost::bytes::Bytes;

use crate::keys::Report;
use crate::time::{Clock, Nanos, ROUND, SECOND, Time};
use crate::{KeyId, LimitId, Message, wire};

/// Longer than a pod under a CPU quota is paused for, and with a round trip still under 300 ms.
const ANSWER_TIMEOUT: Nanos = Nanos::millis(280);
/// For a batch with no question, whose acknowledgement may be put off for a round.
const ACK_TIMEOUT: Nanos = SECOND;
/// A peer that has been suspect this long no longer counts as on this pod's side.
pub(super) const UNREACHABLE_AFTER: Nanos = Nanos::seconds(2);
/// The wait before a failed stream is opened again. It doubles with each failure.
const FIRST_REDIAL: Nanos = Nanos::millis(10);

/// Background traffic is sent only while less than this is unacknowledged.
const WINDOW_BYTES: usize = 64 << 10;
const BATCH_BYTES: usize = WINDOW_BYTES / 4;
/// Room for a few questions or answers, so that writing them does not grow the buffer each time.
const KEPT_DRAFT_BYTES: usize = 512;

/// How the stream to a peer ended. Either way, what was sent on it may not have arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StreamEnd {
    /// Nothing is wrong with the peer: the stream was idle, say.
    Closed,
    /// It was reset, or timed out.
    Failed,
    /// Nothing listens at the peer's address.
    Refused,
}

/// How a peer answers this pod, whatever other pods say of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Health {
    /// Questions go to the next pod in line.
    pub suspect_since: Option<Time>,
    /// Its process is not running, so it holds nothing and can be given nothing.
    pub refuses: bool,
    pub is_unreachable: bool,
    pub is_leaving: bool,
}

/// A question that has no answer yet.
pub(super) struct Asked {
    pub limit: LimitId,
    pub key: KeyId,
    /// The debt in the question, once the key has given up waiting for the answer.
    pub abandoned: Option<Report>,
}

struct Sent {
    number: u64,
    items: Bytes,
    written: Clock,
    is_prompt: bool,
}

#[derive(Default)]
pub(super) struct Link {
    pub session: u64,
    /// 0 until the peer is heard.
    pub peer_session: u64,
    pub health: Health,
    pub has_said_goodbye: bool,
    /// Oldest first, as the answers come.
    pub asked: VecDeque<Asked>,
    /// Items that are not yet in a batch.
    draft: Vec<u8>,
    is_draft_prompt: bool,
    heartbeats: Vec<wire::Heartbeat>,
    unacked: VecDeque<Sent>,
    unacked_bytes: usize,
    /// How many of them are on the present stream.
    transmitted: usize,
    /// Whether the present stream has carried a message, which the peer answers with its session.
    has_greeted: bool,
    sealed: u64,
    received: u64,
    ack_at: Option<Time>,
    sent_at: Time,
    /// When the peer becomes suspect, unless it makes progress first.
    deadline: Option<Time>,
    failures: u32,
    redial_at: Option<Time>,
    round_trip: Nanos,
    /// When this link's entry in the timer heap is due.
    pub timer: Option<Time>,
}

impl Link {
    pub fn new(session: u64) -> Self {
        Self { session: session.max(1), ..Self::default() }
    }

    pub fn push(&mut self, item: &wire::Item, now: Clock) {
        // Only a buffer of fixed size can be too small.
        let _ = item.encode_length_delimited(&mut self.draft);
        if self.draft.len() >= BATCH_BYTES {
            self.ping();
            self.seal(now);
        }
    }

    pub fn note_asked(&mut self, asked: Asked, now: Time) {
        self.asked.push_back(asked);
        self.ping();
        self.expect_by(now + ANSWER_TIMEOUT);
    }

    /// Makes the next batch ask for an immediate acknowledgement, and sends it even if it is empty.
    pub fn ping(&mut self) {
        self.is_draft_prompt = true;
    }

    /// A heartbeat is not sent again if it is lost, so a newer one takes its place.
    pub fn push_heartbeat(&mut self, new: wire::Heartbeat) {
        let kind = |one: &wire::Heartbeat| (one.group, one.probe, one.reply);
        self.heartbeats.retain(|old| kind(old) != kind(&new));
        self.heartbeats.push(new);
    }

    fn expect_by(&mut self, time: Time) {
        self.deadline = Some(self.deadline.map_or(time, |deadline| deadline.min(time)));
    }

    fn seal(&mut self, now: Clock) {
        if !self.draft.is_empty() || self.is_draft_prompt {
            self.sealed += 1;
            self.unacked_bytes += self.draft.len() + size_of::<Sent>();
            self.unacked.push_back(Sent {
                number: self.sealed,
                items: Bytes::copy_from_slice(&self.draft),
                written: now,
                is_prompt: mem::take(&mut self.is_draft_prompt),
            });
            self.draft.clear();
            self.draft.shrink_to(KEPT_DRAFT_BYTES);
            self.expect_by(now.mono + ACK_TIMEOUT);
        }
    }

    /// Whether there is room for background traffic, which no request waits for.
    pub fn has_room(&self) -> bool {
        self.unacked_bytes + self.draft.len() < WINDOW_BYTES && self.health.suspect_since.is_none()
    }

    pub fn is_flushed(&self) -> bool {
        self.unacked.is_empty() && self.draft.is_empty() && self.asked.is_empty()
    }

    pub fn bytes(&self) -> usize {
        size_of::<Self>()
            + self.draft.capacity()
            + self.unacked_bytes
            + self.asked.capacity() * size_of::<Asked>()
    }

    /// The round trip, or the age of the oldest batch if that is overdue.
    pub fn lag(&self, now: Time) -> Nanos {
        let age = self.unacked.front().map_or(Nanos::ZERO, |sent| now - sent.written.mono);
        if age > ROUND * 2 { age } else { self.round_trip }
    }

    /// True if `ack` covers a batch that was still unacknowledged.
    pub fn on_ack(&mut self, ack: u64, now: Time) -> bool {
        let before = self.unacked.len();
        while let Some(sent) =
            self.unacked.pop_front_if(|sent| sent.number <= ack && ack <= self.sealed)
        {
            self.unacked_bytes -= sent.items.len() + size_of::<Sent>();
            self.transmitted = self.transmitted.saturating_sub(1);
            if sent.is_prompt {
                self.round_trip =
                    (self.round_trip * 7 + (now - sent.written.mono).min(ROUND * 2)) / 8;
            }
        }
        self.unacked.len() < before
    }

    /// The peer has acknowledged or answered something, so it has the full time for the rest.
    pub fn note_progress(&mut self, now: Time) {
        self.health = Health { is_leaving: self.health.is_leaving, ..Health::default() };
        (self.failures, self.redial_at) = (0, None);
        self.deadline = match (self.asked.is_empty(), self.unacked.is_empty()) {
            (false, _) => Some(now + ANSWER_TIMEOUT),
            (true, false) => Some(now + ACK_TIMEOUT),
            (true, true) => None,
        };
        if self.asked.is_empty() {
            self.asked.shrink_to(16);
        }
    }

    /// Whether the batch is the next one to act on.
    pub fn accepts(&mut self, batch: &wire::Batch, now: Time) -> bool {
        let is_next = batch.number == self.received + 1;
        self.received += u64::from(is_next);
        self.ack_by(if batch.prompt || !is_next { now } else { now + ROUND });
        is_next
    }

    pub fn ack_by(&mut self, time: Time) {
        self.ack_at = Some(self.ack_at.map_or(time, |due| due.min(time)));
    }

    /// `slowest` is the longest wait before the next attempt.
    pub fn on_stream_end(&mut self, end: StreamEnd, slowest: Nanos, now: Time) {
        (self.transmitted, self.has_greeted) = (0, false);
        // Its last acknowledgement may be lost, unless the stream has long been idle.
        if self.received > 0 && (end != StreamEnd::Closed || now - self.sent_at < ACK_TIMEOUT) {
            self.ack_by(now);
        }
        if end != StreamEnd::Closed {
            self.redial_at = Some(now + (FIRST_REDIAL * (1 << self.failures.min(16))).min(slowest));
            self.health.refuses = end == StreamEnd::Refused;
            self.failures = self.failures.saturating_add(1);
            self.suspect(now);
        }
    }

    /// There is news of the peer, so the next attempt need not wait.
    pub fn redial_soon(&mut self, now: Time) {
        self.redial_at = self.redial_at.map(|time| time.min(now + FIRST_REDIAL));
    }

    fn suspect(&mut self, now: Time) {
        self.health.suspect_since.get_or_insert(now);
        if self.unacked.is_empty() {
            // So that there is something for it to acknowledge when it is back.
            self.ping();
        }
    }

    /// Time in which this process did not run does not count against the peer.
    pub fn extend_deadlines(&mut self, stall: Nanos) {
        self.deadline = self.deadline.map(|deadline| deadline + stall);
    }

    fn health_check_at(&self) -> Option<Time> {
        match self.health.suspect_since {
            None => self.deadline,
            Some(since) => (!self.health.is_unreachable).then(|| since + UNREACHABLE_AFTER),
        }
    }

    pub fn next_timer(&self) -> Option<Time> {
        [self.health_check_at(), self.redial_at.or(self.ack_at)].into_iter().flatten().min()
    }

    pub fn on_timer(&mut self, now: Time) {
        if self.health_check_at().is_some_and(|time| time <= now) {
            self.health.is_unreachable = self.health.suspect_since.is_some();
            self.suspect(now);
        }
    }

    /// The link's part of the next message, if it has anything to say and a stream to say it on.
    pub fn transmit(&mut self, now: Clock) -> Option<Message> {
        self.seal(now);
        self.redial_at.take_if(|time| *time <= now.mono);
        // A batch is for one session of the peer's, or a restart could have it acted on twice.
        let is_known = self.peer_session != 0;
        let next = self.unacked.get(self.transmitted).filter(|_| is_known);
        let is_due = next.is_some()
            || !(is_known || self.has_greeted || self.unacked.is_empty())
            || !self.heartbeats.is_empty()
            || self.ack_at.is_some_and(|time| time <= now.mono);
        if !is_due || self.redial_at.is_some() {
            return None;
        }
        self.transmitted += usize::from(next.is_some());
        self.has_greeted = true;
        (self.ack_at, self.sent_at) = (None, now.mono);
        Some(Message {
            session: self.session,
            peer_session: self.peer_session,
            ack: self.received,
            batch: next.map(|sent| wire::Batch {
                number: sent.number,
                age: (now.mono - sent.written.mono).0,
                wall: sent.written.wall,
                prompt: sent.is_prompt,
                items: sent.items.clone(),
            }),
            heartbeats: mem::take(&mut self.heartbeats),
            leaving: false,
        })
    }
}
