//! TLS as a [`Transport`], over another.

use std::{
    cell::Cell,
    io::{self, IoSlice},
    pin::Pin,
    task::{Context, Poll, Waker, ready},
};

use bytes::{Buf, Bytes};
use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, ReadBuf};
use tokio_rustls::TlsStream;

use crate::socket::Transport;

/// What rustls holds on the way to a slow reader: a record as it came, that record decrypted, and
/// one read encrypted for the other side.
pub const BACKLOG_BYTES: usize = 40 * 1024;
/// What rustls may hold encrypted and unsent.
const UNSENT_BYTES: usize = 16 * 1024;
const FAST_UNSENT_BYTES: usize = 128 * 1024;
/// rustls reads 4 KiB at a time, so a fast stream is read this far ahead to save system calls.
const READ_AHEAD_BYTES: usize = 64 * 1024;

/// The encrypted bytes.
pub struct Wire {
    transport: Box<dyn Transport>,
    unread: Bytes,
    is_fast: bool,
    /// While set, reads fail once they have returned this much.
    pub allowance: Option<usize>,
}

pub struct Tls {
    stream: TlsStream<Wire>,
    ends_in_reset: Cell<bool>,
}

impl Wire {
    /// `unread` has been taken from `transport` already.
    pub fn new(transport: Box<dyn Transport>, unread: Bytes) -> Self {
        Self { transport, unread, is_fast: false, allowance: None }
    }
}

impl Tls {
    pub fn new(stream: impl Into<TlsStream<Wire>>) -> Self {
        let mut tls = Self { stream: stream.into(), ends_in_reset: Cell::new(false) };
        tls.limit_unsent(UNSENT_BYTES);
        tls
    }

    /// What ALPN chose.
    pub fn protocol(&self) -> Option<&[u8]> {
        self.stream.get_ref().1.alpn_protocol()
    }

    fn wire(&self) -> &Wire {
        self.stream.get_ref().0
    }

    fn limit_unsent(&mut self, bytes: usize) {
        match &mut self.stream {
            TlsStream::Client(stream) => stream.get_mut().1.set_buffer_limit(Some(bytes)),
            TlsStream::Server(stream) => stream.get_mut().1.set_buffer_limit(Some(bytes)),
        }
    }
}

impl Transport for Tls {
    fn reset_on_close(&self) {
        self.ends_in_reset.set(true);
        self.wire().transport.reset_on_close();
    }

    fn has_failed(&self) -> bool {
        self.wire().transport.has_failed()
    }

    fn throttle(&self) {
        self.wire().transport.throttle();
    }

    fn receive_buffer(&self) -> usize {
        let fast = if self.wire().is_fast { READ_AHEAD_BYTES + FAST_UNSENT_BYTES } else { 0 };
        self.wire().transport.receive_buffer() + BACKLOG_BYTES + fast
    }

    fn fit_buffers(&mut self, is_fast: bool) {
        self.limit_unsent(if is_fast { FAST_UNSENT_BYTES } else { UNSENT_BYTES });
        let wire = self.stream.get_mut().0;
        wire.is_fast = is_fast;
        wire.transport.fit_buffers(is_fast);
    }
}

impl Drop for Tls {
    /// Sends `close_notify` if that needs no wait. Without it, OpenSSL reports an error and forgets
    /// the session.
    fn drop(&mut self) {
        let cx = &mut Context::from_waker(Waker::noop());
        if let TlsStream::Client(app) = &mut self.stream {
            // If no request was forwarded, the ticket for the next connection is still unread.
            let _ = Pin::new(app).poll_fill_buf(cx);
        }
        if !self.ends_in_reset.get() {
            self.stream.get_mut().1.send_close_notify();
            let _ = Pin::new(&mut self.stream).poll_flush(cx);
        }
    }
}

impl AsyncRead for Tls {
    /// Many clients and apps close without `close_notify`, so that is an end of input like any other.
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Poll::Ready(match ready!(Pin::new(&mut self.stream).poll_read(cx, buffer)) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(()),
            read => read,
        })
    }
}

impl AsyncRead for Wire {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let (wire, start) = (self.get_mut(), buffer.filled().len());
        if wire.allowance == Some(0) {
            return Poll::Ready(Err(io::ErrorKind::QuotaExceeded.into()));
        }
        if !wire.unread.has_remaining() {
            let transport = Pin::new(&mut wire.transport);
            if wire.is_fast {
                let mut ahead = Vec::with_capacity(READ_AHEAD_BYTES);
                ready!(tokio_util::io::poll_read_buf(transport, cx, &mut ahead))?;
                wire.unread = ahead.into();
            } else {
                ready!(transport.poll_read(cx, buffer))?;
            }
        }
        let length = wire.unread.len().min(buffer.remaining());
        buffer.put_slice(&wire.unread[..length]);
        wire.unread.advance(length);
        if wire.unread.is_empty() {
            wire.unread = Bytes::new();
        }
        let count = buffer.filled().len() - start;
        wire.allowance = wire.allowance.map(|left| left.saturating_sub(count));
        Poll::Ready(Ok(()))
    }
}

macro_rules! write_to {
    ($type:ty, $field:ident) => {
        impl AsyncWrite for $type {
            fn poll_write(
                mut self: Pin<&mut Self>,
                cx: &mut Context<'_>,
                bytes: &[u8],
            ) -> Poll<io::Result<usize>> {
                Pin::new(&mut self.$field).poll_write(cx, bytes)
            }

            fn poll_write_vectored(
                mut self: Pin<&mut Self>,
                cx: &mut Context<'_>,
                slices: &[IoSlice<'_>],
            ) -> Poll<io::Result<usize>> {
                Pin::new(&mut self.$field).poll_write_vectored(cx, slices)
            }

            fn is_write_vectored(&self) -> bool {
                true
            }

            fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
                Pin::new(&mut self.$field).poll_flush(cx)
            }

            fn poll_shutdown(
                mut self: Pin<&mut Self>,
                cx: &mut Context<'_>,
            ) -> Poll<io::Result<()>> {
                Pin::new(&mut self.$field).poll_shutdown(cx)
            }
        }
    };
}

write_to!(Tls, stream);
write_to!(Wire, transport);
