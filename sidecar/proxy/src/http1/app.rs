//! The connection to the app.

use std::{
    future::poll_fn,
    pin::Pin,
    task::{Context, Poll, ready},
};

use futures_util::{FutureExt, future::BoxFuture};
use headgate_base::body::{Watched, Watcher};
use hyper::client::conn::http1 as client;
use hyper_util::rt::TokioIo;
use tokio::time::timeout;

use super::MAX_HEADERS;
use crate::{
    caps::MAX_HEAD_BYTES,
    close::LINGER_TOTAL,
    socket::{Socket, Traffic},
};

/// hyper passes requests through a channel that uses each of its slots in turn, 20 KB in all. A link
/// that is renewed after this many requests touches only the first few.
const REQUESTS_PER_LINK: u32 = 12;

#[derive(Default)]
pub struct App {
    socket: Option<Socket>,
    link: Option<Link>,
    /// The app has closed its connection, or hyper will not use it again.
    pub has_closed: bool,
    /// The request in progress asks for a tunnel, so the socket is kept when hyper lets go of it.
    pub may_upgrade: bool,
}

pub struct Link {
    sender: client::SendRequest<Watched<Pacer>>,
    driver: client::Connection<TokioIo<Socket>, Watched<Pacer>>,
    requests: u32,
}

/// Reads a request's body no faster than the app takes it.
pub struct Pacer {
    pub app: Option<Socket>,
    /// Resolves when the app has sent `100 Continue`. The body is not read before then, because
    /// reading it makes hyper send `100 Continue` to the client.
    pub consent: Option<BoxFuture<'static, ()>>,
}

impl Watcher for Pacer {
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if let Some(consent) = &mut self.consent {
            ready!(consent.poll_unpin(cx));
            self.consent = None;
        }
        self.app.as_ref().map_or(Poll::Ready(()), |app| app.poll_unblocked(cx))
    }
}

impl Link {
    pub async fn new(socket: Socket) -> hyper::Result<Self> {
        socket.ignore_write_errors(true);
        let (sender, driver) = client::Builder::new()
            .preserve_header_case(true)
            .allow_obsolete_multiline_headers_in_responses(true)
            .allow_spaces_after_header_name_in_responses(true)
            .ignore_invalid_headers_in_responses(true)
            .max_headers(MAX_HEADERS)
            .max_header_size(MAX_HEAD_BYTES)
            .max_buf_size(2 * MAX_HEAD_BYTES)
            .handshake(TokioIo::new(socket))
            .await?;
        Ok(Self { sender, driver, requests: 0 })
    }
}

impl App {
    pub fn new(socket: Option<Socket>) -> Self {
        Self { socket, ..Self::default() }
    }

    pub fn linked(socket: Socket, link: Link) -> Self {
        Self { socket: Some(socket), link: Some(link), ..Self::default() }
    }

    pub fn socket(&self) -> Option<&Socket> {
        self.socket.as_ref()
    }

    pub fn traffic(&self) -> Option<Traffic> {
        self.socket.as_ref().map(Socket::traffic)
    }

    fn is_blocked(&self) -> bool {
        self.traffic().is_some_and(|traffic| traffic.is_blocked)
    }

    pub fn sender(&mut self) -> Option<&mut client::SendRequest<Watched<Pacer>>> {
        self.link.as_mut().map(|link| &mut link.sender)
    }

    /// Counts a request. Returns the socket if it has no link yet, or its link is due to be renewed.
    pub fn begin_request(&mut self) -> Option<Socket> {
        let is_flushed = self.traffic().is_some_and(|traffic| !traffic.is_blocked);
        let is_due = self.link.as_mut().is_none_or(|link| {
            link.requests = link.requests.saturating_add(1);
            link.requests >= REQUESTS_PER_LINK && link.sender.is_ready() && is_flushed
        });
        if is_due && !self.has_closed { self.take_if_reusable() } else { None }
    }

    /// Lets hyper read and write what it can.
    pub fn drive(&mut self, cx: &mut Context<'_>) {
        let was_blocked = self.is_blocked();
        let Some(link) = self.link.take_if(|link| Pin::new(&mut link.driver).poll(cx).is_ready())
        else {
            // If the app has already replied when hyper writes the last of a body, hyper does not
            // look for the next request until it is polled again.
            if was_blocked && !self.is_blocked() {
                cx.waker().wake_by_ref();
            }
            return;
        };
        self.has_closed = true;
        match &self.socket {
            Some(socket) if self.may_upgrade => socket.put_back(&link.driver.into_parts().read_buf),
            _ => self.socket = None,
        }
    }

    pub fn take_upgraded(&mut self) -> Option<Socket> {
        let socket = self.socket.take_if(|_| self.may_upgrade)?;
        // hyper keeps the connection if the answer to `CONNECT` is a 204.
        if let Some(link) = self.link.take() {
            socket.put_back(&link.driver.into_parts().read_buf);
        }
        Some(socket)
    }

    /// Takes hyper off the connection, and returns the socket if it can carry another request.
    pub fn take_if_reusable(&mut self) -> Option<Socket> {
        let Self { socket, link, has_closed, .. } = std::mem::take(self);
        let is_clean = link.is_none_or(|link| {
            link.sender.is_ready() && link.driver.into_parts().read_buf.is_empty()
        });
        socket.filter(|socket| is_clean && !has_closed && !socket.traffic().is_shut)
    }

    /// Closes the connection, after sending the end of an upload that the app has already answered.
    pub async fn finish_upload(self) {
        if let Some((socket, Link { sender, mut driver, .. })) = self.socket.zip(self.link) {
            drop(sender);
            let flushed = poll_fn(|cx| match Pin::new(&mut driver).poll(cx) {
                Poll::Pending if socket.traffic().is_blocked => Poll::Pending,
                _ => Poll::Ready(()),
            });
            let _ = timeout(LINGER_TOTAL, flushed).await;
        }
    }
}
