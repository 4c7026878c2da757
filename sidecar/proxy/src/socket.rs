//! One end of a proxied connection.

use std::{
    future::poll_fn,
    io::{self, IoSlice},
    mem::MaybeUninit,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker, ready},
    time::Duration,
};

use bytes::{Buf, Bytes};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf},
    time::Instant,
};

use crate::memory::{Charge, NoMemory};

/// The kernel's structures for a TCP socket and its descriptor, and ours.
pub const SOCKET_BYTES: usize = 4608;
/// What the kernel may hold unsent for a socket, before its last write.
pub const UNSENT_BYTES: usize = 8 * 1024;
/// Linux's receive buffer for a new socket.
const DEFAULT_RECEIVE_BUFFER: usize = 128 * 1024;
pub const THROTTLED_RECEIVE_BUFFER: usize = 24 * 1024;

/// A socket starts with small buffers, so that thousands of slow transfers fit in memory. One that
/// carries this much in a second has a fast reader, and gets large buffers to save system calls.
const FAST_BYTES_PER_SECOND: u64 = 1 << 20;
const FAST_READ_BYTES: usize = 128 * 1024 - 1;
pub const FAST_UNSENT_BYTES: usize = 128 * 1024;
/// One less than a power of two, since hyper doubles its buffer whenever a read fills it.
const CLIENT_READ_BYTES: usize = 16 * 1024 - 1;
const APP_READ_BYTES: usize = 8 * 1024 - 1;

/// A byte stream to a client or to the app. The methods are for what TCP has beyond that.
pub trait Transport: AsyncRead + AsyncWrite + Unpin + Send + 'static {
    /// Makes the coming close a reset, so that the peer cannot take it for a clean end.
    fn reset_on_close(&self) {}

    /// Whether the peer has reset the connection or stopped answering keepalives.
    fn has_failed(&self) -> bool {
        false
    }

    /// About how much the kernel holds for this stream if nobody reads it.
    fn receive_buffer(&self) -> usize {
        DEFAULT_RECEIVE_BUFFER
    }

    /// Fixes the kernel's buffers at sizes that suit a fast stream, or else stops their growth.
    fn fit_buffers(&mut self, _is_fast: bool) {}

    /// Shrinks the receive buffer to [`THROTTLED_RECEIVE_BUFFER`], until the buffers are next fitted.
    /// The kernel drops what no longer fits, and the peer sends that again.
    fn throttle(&self) {}
}

impl Transport for tokio::io::DuplexStream {}
impl Transport for tokio::io::Empty {}

/// A shared handle to a [`Transport`]. hyper or h2 reads and writes through one clone, and the
/// connection's task uses another to see how the peer keeps up and to decide how it ends.
#[derive(Clone)]
pub struct Socket(Arc<Mutex<State>>);

/// What has happened on a socket so far.
#[derive(Clone, Copy, Default)]
pub struct Traffic {
    pub received: u64,
    pub sent: u64,
    /// What `received` was at the last write.
    pub answered: u64,
    /// The last read found nothing.
    pub is_silent: bool,
    /// The last write or flush could not finish.
    pub is_blocked: bool,
    /// Our sending side has been closed.
    pub is_shut: bool,
    /// The most that one read returns.
    pub read_bytes: usize,
    /// About how much the kernel holds if nobody reads.
    pub receive_buffer: usize,
}

struct State {
    transport: Box<dyn Transport>,
    traffic: Traffic,
    /// Returned by reads before anything new.
    unread: Bytes,
    /// When the socket's speed was last measured, and what it had carried.
    speed_mark: (Instant, u64),
    slow_read_bytes: usize,
    ignores_write_errors: bool,
    awaits_unblocking: Option<Waker>,
    charge: Charge,
}

impl Traffic {
    pub fn is_fast(&self) -> bool {
        self.read_bytes == FAST_READ_BYTES
    }

    /// What piles up when the other side does not take this socket's data: the kernel's receive
    /// buffer, two reads on their way through the proxy, and what the other side has not sent.
    pub fn backlog_bytes(&self) -> usize {
        let unsent = if self.is_fast() { FAST_UNSENT_BYTES } else { UNSENT_BYTES * 3 / 2 };
        self.receive_buffer + 2 * self.read_bytes + unsent
    }
}

impl Socket {
    /// `charge` is for [`SOCKET_BYTES`].
    pub fn client(transport: Box<dyn Transport>, charge: Charge) -> Self {
        Self::new(transport, CLIENT_READ_BYTES, charge)
    }

    pub fn app(transport: Box<dyn Transport>, charge: Charge) -> Self {
        Self::new(transport, APP_READ_BYTES, charge)
    }

    fn new(transport: Box<dyn Transport>, read_bytes: usize, charge: Charge) -> Self {
        let receive_buffer = transport.receive_buffer();
        Self(Arc::new(Mutex::new(State {
            transport,
            traffic: Traffic { read_bytes, receive_buffer, ..Traffic::default() },
            unread: Bytes::new(),
            speed_mark: (Instant::now(), 0),
            slow_read_bytes: read_bytes,
            ignores_write_errors: false,
            awaits_unblocking: None,
            charge,
        })))
    }

    pub fn traffic(&self) -> Traffic {
        self.0.lock().traffic
    }

    /// Charges the socket for more that it will keep.
    pub fn reserve_more(&self, bytes: usize) -> Result<(), NoMemory> {
        self.0.lock().charge.reserve_more(bytes)
    }

    /// The transport, and what has been read from it and not used. Until it is given another, the
    /// socket is at its end.
    pub fn take_transport(&self) -> (Box<dyn Transport>, Bytes) {
        let mut state = self.0.lock();
        let transport = std::mem::replace(&mut state.transport, Box::new(tokio::io::empty()));
        (transport, std::mem::take(&mut state.unread))
    }

    pub fn set_transport(&self, transport: Box<dyn Transport>) {
        let mut state = self.0.lock();
        state.traffic.receive_buffer = transport.receive_buffer();
        state.traffic.answered = state.traffic.received;
        state.transport = transport;
    }

    /// Gives up the large buffers of a fast socket, until it proves fast again.
    pub fn slow_down(&self) {
        let mut state = self.0.lock();
        if state.traffic.is_fast() {
            state.fit_buffers(false);
        }
    }

    /// Makes `bytes` the next to be read.
    pub fn put_back(&self, bytes: &[u8]) {
        if !bytes.is_empty() {
            let mut state = self.0.lock();
            state.unread = [bytes, &state.unread].concat().into();
        }
    }

    /// Waits for data without taking it, and holds no buffer meanwhile. Empty at the end of input.
    pub fn poll_peek(&self, cx: &mut Context<'_>) -> Poll<io::Result<Bytes>> {
        let mut state = self.0.lock();
        if state.unread.is_empty() {
            let mut space = [MaybeUninit::uninit(); 4096];
            let mut buffer = ReadBuf::uninit(&mut space);
            ready!(state.poll_receive(cx, &mut buffer))?;
            state.unread = Bytes::copy_from_slice(buffer.filled());
        }
        Poll::Ready(Ok(state.unread.clone()))
    }

    pub async fn peek(&self) -> io::Result<Bytes> {
        poll_fn(|cx| self.poll_peek(cx)).await
    }

    /// The next bytes, or `None` if the peer has closed or failed.
    pub async fn receive(&self) -> Option<Bytes> {
        self.peek().await.ok().filter(|bytes| !bytes.is_empty())?;
        Some(std::mem::take(&mut self.0.lock().unread))
    }

    /// Ready unless a write is blocked. A body that waits for this is read no faster than it is sent.
    pub fn poll_unblocked(&self, cx: &mut Context<'_>) -> Poll<()> {
        let mut state = self.0.lock();
        if !state.traffic.is_blocked {
            return Poll::Ready(());
        }
        state.awaits_unblocking = Some(cx.waker().clone());
        Poll::Pending
    }

    /// While set, a failed write counts as done. An app may reply and close without reading the whole
    /// request, and hyper would give up on that reply. The next read finds it, or the failure.
    pub fn ignore_write_errors(&self, ignores: bool) {
        self.0.lock().ignores_write_errors = ignores;
    }

    /// Closes the sending side. If the peer has gone already, the next read says so.
    pub fn poll_shut(&self, cx: &mut Context<'_>) -> Poll<()> {
        let mut state = self.0.lock();
        if !state.traffic.is_shut {
            let _ = ready!(Pin::new(&mut state.transport).poll_shutdown(cx));
            state.traffic.is_shut = true;
        }
        Poll::Ready(())
    }

    pub async fn shut(&self) {
        poll_fn(|cx| self.poll_shut(cx)).await;
    }

    pub fn reset_on_close(&self) {
        self.0.lock().transport.reset_on_close();
    }

    pub fn set_throttled(&self, is_throttled: bool) {
        let mut state = self.0.lock();
        state.fit_buffers(false);
        if is_throttled {
            state.transport.throttle();
        }
    }

    pub fn has_failed(&self) -> bool {
        self.0.lock().transport.has_failed()
    }
}

impl State {
    fn poll_receive(
        &mut self,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let mut limited = (&mut self.transport).take(self.traffic.read_bytes as u64);
        let start = buffer.filled().len();
        let polled = Pin::new(&mut limited).poll_read(cx, buffer);
        self.traffic.is_silent = polled.is_pending();
        self.traffic.received += (buffer.filled().len() - start) as u64;
        self.measure_speed();
        polled
    }

    fn measure_speed(&mut self) {
        let carried = self.traffic.received + self.traffic.sent;
        let (time, earlier) = self.speed_mark;
        if carried - earlier >= FAST_BYTES_PER_SECOND && !self.traffic.is_fast() {
            self.speed_mark = (Instant::now(), carried);
            if time.elapsed() <= Duration::from_secs(1) {
                self.fit_buffers(self.charge.is_budget_ample());
            }
        }
    }

    fn fit_buffers(&mut self, is_fast: bool) {
        self.transport.fit_buffers(is_fast);
        self.traffic.receive_buffer = self.transport.receive_buffer();
        self.traffic.read_bytes = if is_fast { FAST_READ_BYTES } else { self.slow_read_bytes };
    }

    fn note_blocked(&mut self, is_blocked: bool) {
        self.traffic.is_blocked = is_blocked;
        if !is_blocked && let Some(waker) = self.awaits_unblocking.take() {
            waker.wake();
        }
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let mut state = self.0.lock();
        if state.unread.is_empty() {
            return state.poll_receive(cx, buffer);
        }
        let mut unread = std::mem::take(&mut state.unread);
        let length = unread.len().min(buffer.remaining());
        buffer.put_slice(&unread[..length]);
        if length < unread.len() {
            unread.advance(length);
            state.unread = unread;
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let mut state = self.0.lock();
        let Poll::Ready(written) = Pin::new(&mut state.transport).poll_write_vectored(cx, slices)
        else {
            state.note_blocked(true);
            return Poll::Pending;
        };
        let count = match written {
            Err(_) if state.ignores_write_errors => slices.iter().map(|slice| slice.len()).sum(),
            written => written?,
        };
        state.traffic.sent += count as u64;
        state.traffic.answered = state.traffic.received;
        state.measure_speed();
        Poll::Ready(Ok(count))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut state = self.0.lock();
        let flushed = Pin::new(&mut state.transport).poll_flush(cx);
        state.note_blocked(flushed.is_pending());
        if state.ignores_write_errors { flushed.map(|_| Ok(())) } else { flushed }
    }

    /// The connection may outlive hyper or h2, so only [`Socket::shut`] closes it.
    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_flush(cx)
    }
}
