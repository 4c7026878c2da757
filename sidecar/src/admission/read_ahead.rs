//! Reads a body before it is forwarded, within a cap for each and the memory budget for all.

use std::{
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use headgate_base::{
    body::{Body, BoxError},
    memory::{Budget, Reservation, Share},
};
use headgate_llm::Encoding;
use http::{Response, StatusCode, header::CONTENT_LENGTH};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper::body::{Body as HttpBody, Frame, SizeHint};
use tokio::{
    sync::Mutex,
    time::{sleep, timeout},
};

use super::{Gate, Rejection, buffer::Buffer, covering::Need};

/// A body up to this size that declares its length queues for memory. A larger one reserves memory
/// as it arrives, and may not use the minimum that is guaranteed to bodies.
const MAX_SMALL_BODY: usize = 1 << 20;
/// The percentage of the memory limit that a waiting body leaves free for new connections.
const CONNECTIONS_PERCENT: usize = 15;
const ROOM_POLL_INTERVAL: Duration = Duration::from_millis(2);
/// A dry-run limit must not hold up a slow upload.
const DRY_RUN_PATIENCE: Duration = Duration::from_millis(50);

/// How much of a server's error is read, and for how long.
const MAX_ERROR_BYTES: usize = 64 << 10;
const ERROR_PATIENCE: Duration = Duration::from_secs(2);

/// Held by the body that has waited longest for room. The lock is fair, so the others queue on it.
static FIRST_IN_LINE: Mutex<()> = Mutex::const_new(());

pub struct ReadAhead {
    /// What was read. It counts against the budget until the last copy is dropped.
    pub start: Bytes,
    pub end: End,
    /// All of the body again, `start` included.
    pub body: Body,
}

/// Why reading stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Whole,
    TooLarge,
    TooSlow,
    /// Other requests hold the whole budget.
    NoRoom,
}

/// Reads for a limit. Only one that is enforced may turn the request away for want of time or room.
pub async fn read_for(
    need: Need,
    gate: &Gate,
    body: Body,
    cap: usize,
    patience: Duration,
) -> Result<ReadAhead, Rejection> {
    turn_away(need, read_ahead(gate, body, cap, patience_for(need, patience)).await)
}

/// As [`read_for`], but reads only the first frame of a body that has declared too great a length.
pub async fn read_start_for(
    need: Need,
    mut body: Body,
    patience: Duration,
) -> Result<ReadAhead, Rejection> {
    let read = match timeout(patience_for(need, patience), body.frame()).await {
        Ok(frame) => frame.transpose().map(|frame| {
            let start = frame.and_then(|frame| frame.into_data().ok()).unwrap_or_default();
            let body = Body::boxed(Replay { start: start.clone(), trailers: None, rest: body });
            ReadAhead { start, end: End::TooLarge, body }
        }),
        Err(_) => Ok(ReadAhead { start: Bytes::new(), end: End::TooSlow, body }),
    };
    turn_away(need, read)
}

fn patience_for(need: Need, patience: Duration) -> Duration {
    if need.is_enforced { patience } else { DRY_RUN_PATIENCE }
}

fn turn_away(need: Need, read: Result<ReadAhead, BoxError>) -> Result<ReadAhead, Rejection> {
    let read = read.map_err(|_| Rejection::broken_body())?;
    match read.end {
        End::TooSlow if need.is_enforced => Err(Rejection::failed(
            StatusCode::REQUEST_TIMEOUT,
            "the request body did not arrive in time",
        )),
        End::NoRoom if need.is_enforced => Err(no_room()),
        _ => Ok(read),
    }
}

fn no_room() -> Rejection {
    Rejection::failed(StatusCode::SERVICE_UNAVAILABLE, "too many request bodies are being read")
}

/// Waits up to `patience` for room, and as long again for the body. Fails if the body is malformed
/// or cut short.
pub async fn read_ahead(
    gate: &Gate,
    mut body: Body,
    cap: usize,
    patience: Duration,
) -> Result<ReadAhead, BoxError> {
    let declared = body.size_hint().lower();
    let expected = if declared <= cap.min(MAX_SMALL_BODY) as u64 { declared as usize } else { 0 };
    let Ok(room) = timeout(patience, await_room(gate, expected)).await else {
        return Ok(ReadAhead { start: Bytes::new(), end: End::NoRoom, body });
    };
    let bytes = match expected {
        0 => Buffer::with_capacity(if declared <= cap as u64 { declared as usize } else { 0 }),
        reserved => Buffer::resident(reserved, gate.process.memory.used(Share::Bodies)),
    };
    let mut held = Held { bytes, room };
    let mut trailers = None;
    let read = async {
        while body.size_hint().lower().saturating_add(held.bytes.len() as u64) <= cap as u64 {
            match body.frame().await.transpose()?.map(Frame::into_data) {
                Some(Ok(data)) => {
                    // The data is kept even without room, since it cannot be put back.
                    held.bytes.push(&data);
                    if !held.reserve(gate) {
                        return Ok(End::NoRoom);
                    }
                }
                Some(Err(last)) => trailers = Some(last),
                None => return Ok(End::Whole),
            }
        }
        Ok::<_, BoxError>(End::TooLarge)
    };
    let end = timeout(patience, read).await.unwrap_or(Ok(End::TooSlow))?;
    let start = Bytes::from_owner(held);
    let body = match trailers {
        None if end == End::Whole => Body::Bytes(start.clone()),
        trailers => Body::boxed(Replay { start: start.clone(), trailers, rest: body }),
    };
    Ok(ReadAhead { start, end, body })
}

/// Returns a server's error as it came, and the start of its text.
pub async fn read_error(gate: &Gate, response: Response<Body>) -> (Response<Body>, Vec<u8>) {
    let (mut head, body) = response.into_parts();
    // With its length hidden, an error that quotes a long prompt is still read in part.
    let body = Body::boxed(StreamBody::new(BodyStream::new(body)));
    let Ok(read) = read_ahead(gate, body, MAX_ERROR_BYTES, ERROR_PATIENCE).await else {
        head.headers.remove(CONTENT_LENGTH);
        return (Response::from_parts(head, Body::default()), Vec::new());
    };
    let text = match Encoding::of(&head.headers) {
        Encoding::Identity => read.start.to_vec(),
        encoding => encoding.decode(&read.start, MAX_ERROR_BYTES).unwrap_or_default(),
    };
    (Response::from_parts(head, read.body), text)
}

/// Counts a copy that replaces a body which was read ahead.
pub fn hold(budget: &'static Budget, bytes: Vec<u8>) -> Bytes {
    let mut room = budget.empty(Share::Bodies);
    room.resize(bytes.len());
    Bytes::from_owner(Held { bytes: Buffer::Heap(bytes), room })
}

/// Reserves a body's memory all at once. Bodies that each held a part could deadlock.
async fn await_room(gate: &Gate, bytes: usize) -> Reservation {
    let budget = &gate.process.memory;
    if bytes == 0 {
        return budget.empty(Share::Bodies);
    }
    let _turn = FIRST_IN_LINE.lock().await;
    loop {
        gate.spares.give_way_until(|| has_room(budget, bytes));
        if has_room(budget, bytes)
            && let Some(room) = budget.try_reserve(Share::Bodies, bytes)
        {
            return room;
        }
        budget.note_shortage(Share::Bodies);
        sleep(ROOM_POLL_INTERVAL).await;
    }
}

/// Bodies can wait for memory and new connections cannot. Beyond their guaranteed minimum, bodies
/// therefore leave `CONNECTIONS_PERCENT` of the limit free.
fn has_room(budget: &Budget, bytes: usize) -> bool {
    let is_within_floor = budget.used(Share::Bodies) + bytes <= budget.floor(Share::Bodies);
    let left = budget.limit() / 100 * CONNECTIONS_PERCENT;
    is_within_floor
        || (budget.room(Share::Bodies) >= bytes && budget.room(Share::Connections) >= bytes + left)
}

struct Held {
    bytes: Buffer,
    room: Reservation,
}

impl Held {
    /// Grows the reservation to what is held. False if the budget has no room for that.
    fn reserve(&mut self, gate: &Gate) -> bool {
        let budget = &gate.process.memory;
        let more = self.bytes.len().saturating_sub(self.room.bytes());
        let is_large = self.bytes.len() > MAX_SMALL_BODY;
        let wanted = more + if is_large { budget.floor(Share::Bodies) } else { 0 };
        gate.spares.give_way_until(|| budget.room(Share::Bodies) >= wanted);
        if is_large && budget.room(Share::Bodies) < wanted {
            budget.note_shortage(Share::Bodies);
            return false;
        }
        self.room.try_grow(more)
    }
}

impl AsRef<[u8]> for Held {
    fn as_ref(&self) -> &[u8] {
        self.bytes.as_ref()
    }
}

struct Replay {
    start: Bytes,
    trailers: Option<Frame<Bytes>>,
    rest: Body,
}

impl HttpBody for Replay {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        if !self.start.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.start)))));
        }
        match self.trailers.take() {
            Some(trailers) => Poll::Ready(Some(Ok(trailers))),
            None => Pin::new(&mut self.rest).poll_frame(cx),
        }
    }

    fn size_hint(&self) -> SizeHint {
        let left = self.rest.size_hint().exact().filter(|_| self.trailers.is_none());
        left.map(|left| SizeHint::with_exact(left + self.start.len() as u64)).unwrap_or_default()
    }
}
