//! TCP to clients and to the app, with the kernel's buffers bounded.
//!
//! Left alone, Linux grows each buffer to megabytes, and a cgroup counts them as the process's own.

mod tuning;

use std::{
    io::{self, IoSlice},
    net::{IpAddr, Ipv4Addr, SocketAddr},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use futures_util::future::BoxFuture;
use socket2::SockRef;
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt, Interest, ReadBuf},
    net::{TcpSocket, TcpStream},
};

use crate::{
    app::App,
    socket::{FAST_UNSENT_BYTES, THROTTLED_RECEIVE_BUFFER, Transport, UNSENT_BYTES},
};

/// Receive buffers as the kernel counts them, which is twice the `SO_RCVBUF` that is asked for. An
/// app on this host is microseconds away, so a small window keeps up with it.
const LOCAL_RECEIVE_BUFFER: usize = 24 * 1024;
const FAST_LOCAL_RECEIVE_BUFFER: usize = 256 * 1024;
/// A peer across a network starts with Linux's default, which grows with the transfer's speed.
const REMOTE_RECEIVE_BUFFER: usize = 128 * 1024;
const FAST_REMOTE_RECEIVE_BUFFER: usize = 512 * 1024;
/// A write of this size or more ends its segment. See [`Tcp::poll_write_vectored`].
const LARGE_WRITE_BYTES: usize = 2048;

/// An app that is reached by TCP.
#[derive(Clone)]
pub struct Destination {
    pub host: Host,
    pub port: u16,
    /// Whether it is in the proxy's own pod.
    pub is_in_pod: bool,
}

#[derive(Clone)]
pub enum Host {
    Address(IpAddr),
    Name(Arc<str>),
}

pub struct Tcp {
    stream: TcpStream,
    receive_buffer: usize,
    fast_receive_buffer: usize,
    is_fast: bool,
}

impl Destination {
    pub fn in_pod(address: SocketAddr) -> Self {
        Self {
            host: Host::Address(address.ip().to_canonical()),
            port: address.port(),
            is_in_pod: true,
        }
    }

    async fn connect(&self) -> io::Result<Tcp> {
        let name = match &self.host {
            Host::Address(address) => return self.connect_to((*address, self.port).into()).await,
            Host::Name(name) => name,
        };
        let mut outcome = Err(io::ErrorKind::NotFound.into());
        for address in tokio::net::lookup_host((&**name, self.port)).await? {
            outcome = self.connect_to(address).await;
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    async fn connect_to(&self, address: SocketAddr) -> io::Result<Tcp> {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_nodelay(true)?;
        if !self.is_in_pod && !address.ip().is_loopback() {
            return Ok(Tcp::new(socket.connect(address).await?));
        }
        // Set before connecting, since TCP cannot shrink a window that it has advertised.
        socket.set_recv_buffer_size(LOCAL_RECEIVE_BUFFER as u32 / 2)?;
        tuning::keep_window_scalable(&SockRef::from(&socket));
        let stream = socket.connect(address).await?;
        tuning::fix_receive_buffer(&SockRef::from(&stream), LOCAL_RECEIVE_BUFFER);
        Ok(Tcp {
            receive_buffer: LOCAL_RECEIVE_BUFFER,
            fast_receive_buffer: FAST_LOCAL_RECEIVE_BUFFER,
            ..Tcp::new(stream)
        })
    }
}

impl App for Destination {
    fn address(&self) -> SocketAddr {
        match self.host {
            Host::Address(address) => (address, self.port).into(),
            Host::Name(_) => (Ipv4Addr::UNSPECIFIED, self.port).into(),
        }
    }

    fn ends_clients(&self) -> bool {
        self.is_in_pod
    }

    fn dial<'a>(&'a self, preamble: &'a [u8]) -> BoxFuture<'a, io::Result<Box<dyn Transport>>> {
        Box::pin(async move {
            let mut tcp = self.connect().await?;
            tcp.write_all(preamble).await?;
            Ok(Box::new(tcp) as _)
        })
    }
}

impl Tcp {
    pub fn new(stream: TcpStream) -> Self {
        tuning::limit_unsent(&SockRef::from(&stream), UNSENT_BYTES);
        Self {
            stream,
            receive_buffer: REMOTE_RECEIVE_BUFFER,
            fast_receive_buffer: FAST_REMOTE_RECEIVE_BUFFER,
            is_fast: false,
        }
    }
}

impl Transport for Tcp {
    fn reset_on_close(&self) {
        let _ = self.stream.set_zero_linger();
    }

    fn has_failed(&self) -> bool {
        !matches!(self.stream.take_error(), Ok(None))
    }

    fn throttle(&self) {
        tuning::fix_receive_buffer(&SockRef::from(&self.stream), THROTTLED_RECEIVE_BUFFER);
    }

    fn receive_buffer(&self) -> usize {
        self.receive_buffer
    }

    /// A receive buffer never shrinks, since the peer may fill the window that it has been offered.
    fn fit_buffers(&mut self, is_fast: bool) {
        let socket = SockRef::from(&self.stream);
        self.is_fast = is_fast;
        if is_fast {
            self.receive_buffer = self.fast_receive_buffer;
            tuning::allow_window(&socket, self.receive_buffer);
        }
        tuning::fix_receive_buffer(&socket, self.receive_buffer);
        tuning::limit_unsent(&socket, if is_fast { FAST_UNSENT_BYTES } else { UNSENT_BYTES });
    }
}

impl AsyncRead for Tcp {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Tcp {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    /// Linux checks `TCP_NOTSENT_LOWAT` only when it starts a segment, and adds to the last one up to
    /// 64 KiB. `MSG_EOR` ends the segment, so that the mark is checked at the next write.
    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let length: usize = slices.iter().map(|slice| slice.len()).sum();
        let ends_segment = length >= LARGE_WRITE_BYTES && !self.is_fast;
        let flags = tuning::send_flags(ends_segment);
        let send = || match slices {
            [only] => SockRef::from(&self.stream).send_with_flags(only, flags),
            _ => SockRef::from(&self.stream).send_vectored_with_flags(slices, flags),
        };
        loop {
            ready!(self.stream.poll_write_ready(cx))?;
            match self.stream.try_io(Interest::WRITABLE, send) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                sent => return Poll::Ready(sent),
            }
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
