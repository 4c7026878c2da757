//! What is going on in an awake connection, which hyper does not tell. It is learnt from the
//! sockets and from the lifetimes of bodies.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker, ready},
};

use bytes::{Bytes, BytesMut};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};

use super::{MAX_HEAD_BYTES, Session};

#[derive(Default)]
pub(super) struct Activity {
    /// Requests whose reply has not been handed to hyper in full.
    pub(super) exchanges: u32,
    /// Request bodies still being forwarded.
    pub(super) uploads: u32,
    pub(super) is_replying: bool,
    pub(super) had_request: bool,
    had_bytes: bool,
    /// The last write to that side would have blocked.
    client_is_slow: bool,
    pub(super) app_is_slow: bool,
    pub(super) client_closed: bool,
    close_is_due: bool,
    pub(super) app_closed: bool,
    pub(super) client_task: Option<Waker>,
    pub(super) app_task: Option<Waker>,
    /// The bytes read since the last exchange ended: the next head, as it was sent.
    pub(super) head: Vec<u8>,
}

impl Activity {
    pub(super) fn is_idle(&self) -> bool {
        self.exchanges == 0 && self.uploads == 0 && !self.client_is_slow
    }

    pub(super) fn awaits_upload(&self) -> bool {
        self.uploads > 0 && self.exchanges > 0 && !self.is_replying && !self.app_is_slow
    }

    /// Whether a request, and whether any bytes, came since the last call.
    pub(super) fn take_news(&mut self) -> (bool, bool) {
        (std::mem::take(&mut self.had_request), std::mem::take(&mut self.had_bytes))
    }

    /// Closes the sending side toward the app, once all that is buffered for it has been written.
    pub(super) fn pass_on_close(&mut self) {
        self.close_is_due = true;
        self.app_task.iter().for_each(Waker::wake_by_ref);
    }
}

pub(super) struct ClientIo {
    stream: TcpStream,
    /// Read while the connection was parked.
    unread: Bytes,
    session: Arc<Session>,
}

pub(super) struct AppIo {
    pub(super) stream: TcpStream,
    pub(super) session: Arc<Session>,
}

impl ClientIo {
    pub(super) fn new(stream: TcpStream, unread: Bytes, session: Arc<Session>) -> Self {
        Self { stream, unread, session }
    }

    /// `buffered` is what hyper has read and not used.
    pub(super) fn into_parts(self, buffered: &[u8]) -> (TcpStream, BytesMut) {
        (self.stream, BytesMut::from(&[buffered, &self.unread].concat()[..]))
    }
}

impl AsyncRead for ClientIo {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let start = buffer.filled().len();
        if self.unread.is_empty() {
            ready!(Pin::new(&mut self.stream).poll_read(cx, buffer))?;
        } else {
            let length = self.unread.len().min(buffer.remaining());
            buffer.put_slice(&self.unread.split_to(length));
        }
        let bytes = &buffer.filled()[start..];
        let mut activity = self.session.activity.lock();
        if bytes.is_empty() && activity.exchanges > 0 {
            // hyper would drop the request. The supervisor runs right after this, and decides.
            activity.client_closed = true;
            return Poll::Pending;
        }
        activity.had_bytes = true;
        if activity.is_idle() && activity.head.len() < MAX_HEAD_BYTES {
            activity.head.extend_from_slice(bytes);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncRead for AppIo {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buffer)
    }
}

/// Forwards writes to `stream`, noting in `$is_slow` whether the last one would have blocked.
macro_rules! watched_writes {
    ($is_slow:ident) => {
        fn poll_write(
            self: Pin<&mut Self>,
            cx: &mut Context<'_>,
            bytes: &[u8],
        ) -> Poll<io::Result<usize>> {
            self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
        }

        fn poll_write_vectored(
            mut self: Pin<&mut Self>,
            cx: &mut Context<'_>,
            slices: &[IoSlice<'_>],
        ) -> Poll<io::Result<usize>> {
            let written = poll_send(&mut self.stream, cx, slices);
            self.session.activity.lock().$is_slow = written.is_pending();
            written
        }

        fn is_write_vectored(&self) -> bool {
            true
        }

        fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
            Pin::new(&mut self.stream).poll_shutdown(cx)
        }
    };
}

/// A small message is joined first, since the kernel's `send` is cheaper than its `writev`.
fn poll_send(
    stream: &mut TcpStream,
    cx: &mut Context<'_>,
    slices: &[IoSlice<'_>],
) -> Poll<io::Result<usize>> {
    const SMALL: usize = 2048;
    match slices {
        [only] => Pin::new(stream).poll_write(cx, only),
        _ if slices.iter().map(|slice| slice.len()).sum::<usize>() <= SMALL => {
            let mut joined = smallvec::SmallVec::<[u8; SMALL]>::new();
            slices.iter().for_each(|slice| joined.extend_from_slice(slice));
            Pin::new(stream).poll_write(cx, &joined)
        }
        _ => Pin::new(stream).poll_write_vectored(cx, slices),
    }
}

impl AsyncWrite for ClientIo {
    watched_writes!(client_is_slow);

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for AppIo {
    watched_writes!(app_is_slow);

    /// hyper flushes whenever it has nothing left to write.
    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if std::mem::take(&mut self.session.activity.lock().close_is_due) {
            // If the app has gone already, the next read says so.
            let _ = self.poll_shutdown(cx);
        }
        Poll::Ready(Ok(()))
    }
}
