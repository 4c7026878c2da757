//! The data that a stream has received and not yet passed on.
//!
//! h2 keeps a few hundred bytes for each frame that waits in it, and each frame pins the buffer that
//! it was read into. So a stream whose reader is slow moves its data here, where small messages are
//! joined and the memory is charged. The sender gets its window back only when the data is read.

use std::{
    collections::VecDeque,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker, ready},
};

use bytes::Bytes;
use h2::RecvStream;
use headgate_base::body::Body;
use http::{HeaderMap, header::CONTENT_LENGTH};
use hyper::body::{Body as HttpBody, Frame, SizeHint};
use parking_lot::Mutex;

use crate::memory::{Charge, NoMemory};

const BLOCK_BYTES: usize = 16 * 1024;
const LONG_BODY_BYTES: u64 = 64 * 1024;

/// Held by the stream's task, which must call [`Self::collect`] whenever it is polled.
pub struct Inbox(Arc<Mutex<State>>);

struct Reader(Arc<Mutex<State>>);

struct State {
    stream: RecvStream,
    blocks: VecDeque<Vec<u8>>,
    /// What is left of the `Content-Length`.
    left: Option<u64>,
    passed: usize,
    charge: Charge,
    /// For a long body, the charge, which is kept even while nothing waits.
    reserved: usize,
    /// The stream's task. h2 wakes only one task, and it must be this one while it lasts.
    collector: Option<Waker>,
    reader: Option<Waker>,
}

impl Inbox {
    /// The inbox and the body that reads from it, unless the message has no body.
    pub fn open(stream: RecvStream, headers: &HeaderMap, charge: Charge) -> (Option<Self>, Body) {
        if stream.is_end_stream() {
            return (None, Body::default());
        }
        let left = headers.get(CONTENT_LENGTH).and_then(|text| text.to_str().ok()?.parse().ok());
        let blocks = VecDeque::new();
        let state = State {
            stream,
            blocks,
            left,
            passed: 0,
            charge,
            reserved: 0,
            collector: None,
            reader: None,
        };
        let state = Arc::new(Mutex::new(state));
        (Some(Self(state.clone())), Body::boxed(Reader(state)))
    }

    /// For a long body, keeps room for as much of it as `window` lets the sender send ahead. A body of
    /// unknown length counts as long, unless it `may_trickle` and little of it has come with its head.
    pub fn reserve_if_long(
        &self,
        window: u32,
        may_trickle: bool,
        charge: fn(&mut Charge, usize) -> Result<(), NoMemory>,
    ) -> Result<(), NoMemory> {
        let state = &mut *self.0.lock();
        let arrived = state.stream.flow_control().used_capacity();
        state.reserved = match state.left {
            Some(length) if length > LONG_BODY_BYTES => length.min(window.into()) as usize,
            None if !may_trickle || arrived >= BLOCK_BYTES / 2 => window as usize,
            _ => return Ok(()),
        };
        charge(&mut state.charge, state.reserved)
    }

    /// Takes from h2 all that the reader has left there.
    pub fn collect(&self, cx: &mut Context<'_>) -> Result<(), NoMemory> {
        let state = &mut *self.0.lock();
        state.collector.get_or_insert_with(|| cx.waker().clone());
        let has_ended = loop {
            match state.stream.poll_data(cx) {
                Poll::Ready(Some(Ok(data))) => match state.blocks.back_mut() {
                    Some(last) if last.len() + data.len() <= BLOCK_BYTES => {
                        if last.capacity() < last.len() + data.len() {
                            last.reserve_exact(
                                (last.len() + data.len()).min(BLOCK_BYTES - last.len()),
                            );
                        }
                        last.extend_from_slice(&data);
                    }
                    _ => state.blocks.push_back(data.to_vec()),
                },
                polled => break polled.is_ready(),
            }
        };
        if (has_ended || !state.blocks.is_empty())
            && let Some(reader) = state.reader.take()
        {
            reader.wake();
        }
        if has_ended && state.blocks.is_empty() {
            state.reserved = 0;
        }
        let waiting: usize = state.blocks.iter().map(Vec::capacity).sum();
        let bytes = match state.reserved {
            // A backlog of several blocks is taken to fill the window. If stalled streams were
            // charged only as they grew, they would run out of memory together, and all be cut.
            0 if state.blocks.len() > 1 && !has_ended => {
                waiting.saturating_add_signed(state.stream.flow_control().available_capacity())
            }
            0 => waiting,
            // Flow control keeps a body within what was reserved for it, so it never asks for more.
            reserved => reserved,
        };
        if state.blocks.is_empty() {
            state.charge.lower(bytes);
        }
        state.charge.hold_stream(bytes, state.passed)
    }
}

impl Drop for Inbox {
    fn drop(&mut self) {
        let mut state = self.0.lock();
        state.collector = None;
        if let Some(reader) = state.reader.take() {
            reader.wake();
        }
    }
}

impl State {
    fn poll_frame(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Option<Frame<Bytes>>, h2::Error>> {
        let cx = &mut Context::from_waker(self.collector.as_ref().unwrap_or(cx.waker()));
        let data = match self.blocks.pop_front() {
            Some(block) => block.into(),
            None => match ready!(self.stream.poll_data(cx)) {
                Some(data) => data?,
                None => {
                    return self.stream.poll_trailers(cx).map_ok(|last| last.map(Frame::trailers));
                }
            },
        };
        self.stream.flow_control().release_capacity(data.len())?;
        self.passed = self.passed.saturating_add(data.len());
        self.left = self.left.map(|left| left.saturating_sub(data.len() as u64));
        Poll::Ready(Ok(Some(Frame::data(data))))
    }
}

impl HttpBody for Reader {
    type Data = Bytes;
    type Error = h2::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, h2::Error>>> {
        let mut state = self.0.lock();
        let polled = state.poll_frame(cx);
        state.reader = polled.is_pending().then(|| cx.waker().clone());
        polled.map(Result::transpose)
    }

    fn is_end_stream(&self) -> bool {
        let state = self.0.lock();
        state.blocks.is_empty() && state.stream.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.0.lock().left.map(SizeHint::with_exact).unwrap_or_default()
    }
}
