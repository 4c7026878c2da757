//! HTTP/1 connections, each of which carries one call at a time.

use std::{sync::Arc, time::Duration};

use headgate_base::{
    body::{Body, Watched, Watcher},
    memory::{Budget, Reservation, Share},
};
use http::{
    HeaderValue, Request, Response, Uri,
    header::{CONTENT_TYPE, HOST},
};
use hyper::{
    body::Body as _,
    client::conn::http1::{Builder, SendRequest},
};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use super::{Error, IDLE_TIME, dial::Stream};

/// The longest head of a reply, and the most that one read takes.
const BUFFER_BYTES: usize = 64 << 10;

/// What piles up, here and in the kernel, when the app is slow to read a long reply.
const BACKLOG_BYTES: u64 = 256 << 10;

/// hyper's buffers, while there is no call to be charged for them.
const IDLE_BYTES: usize = 16 << 10;

/// llama.cpp closes its connection after each event stream, though it promises keep-alive. A queued
/// call starts just then, so such a connection is not reused until a close would have been seen.
const WAIT_AFTER_STREAM: Duration = Duration::from_millis(500);

/// The idle connections, with when each became so. The last is the newest.
#[derive(Default)]
pub(super) struct Pool(Mutex<Vec<(Connection, Instant, Reservation)>>);

pub(super) struct Connection(SendRequest<Body>);

pub(super) enum Sent {
    Answered(Response<Body>),
    /// The connection had closed, and none of the request was written.
    Returned(Request<Body>),
}

impl Pool {
    pub(super) fn take(&self) -> Option<Connection> {
        let mut idle = self.0.lock();
        std::iter::from_fn(|| idle.pop()).map(|(one, ..)| one).find(|one| one.0.is_ready())
    }

    pub(super) fn close_idle(&self) {
        self.0.lock().retain(|(one, since, _)| one.0.is_ready() && since.elapsed() < IDLE_TIME);
    }
}

impl Connection {
    pub(super) async fn open(Stream { io, room, .. }: Stream) -> Result<Self, Error> {
        let handshake = Builder::new().max_buf_size(BUFFER_BYTES).handshake(TokioIo::new(io)).await;
        let (sender, connection) = handshake.map_err(|error| Error::Connect(error.into()))?;
        tokio::spawn(async move {
            // An error also reaches the call that it concerns.
            let _ = connection.await;
            drop(room);
        });
        Ok(Self(sender))
    }

    /// The connection returns to `pool` once the reply has been read to its end.
    pub(super) async fn send(
        mut self,
        mut request: Request<Body>,
        pool: &Arc<Pool>,
        budget: &'static Budget,
    ) -> Result<Sent, Error> {
        let url = std::mem::take(request.uri_mut());
        let host = url.authority().and_then(|host| HeaderValue::from_str(host.as_str()).ok());
        request.headers_mut().extend(host.map(|host| (HOST, host)));
        *request.uri_mut() = url.path_and_query().cloned().map(Uri::from).unwrap_or_default();
        let response = match self.0.try_send_request(request).await {
            Ok(response) => response,
            Err(mut failure) => {
                let unsent = failure.take_message();
                let mut unsent =
                    unsent.ok_or_else(|| Error::Broken(failure.into_error().into()))?;
                unsent.headers_mut().remove(HOST);
                *unsent.uri_mut() = url;
                return Ok(Sent::Returned(unsent));
            }
        };
        let pool = Arc::downgrade(pool);
        let is_stream = (response.headers().get(CONTENT_TYPE))
            .is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"));
        tokio::spawn(async move {
            // hyper may never say that it is ready if the reply came before the body's end was
            // sent. Giving up closes the connection, but only once its reply has ended.
            timeout(IDLE_TIME, self.0.ready()).await.ok()?.ok()?;
            let room = budget.reserve_spare(Share::Connections, IDLE_BYTES)?;
            if is_stream {
                sleep(WAIT_AFTER_STREAM).await;
            }
            pool.upgrade()?.0.lock().push((self, Instant::now(), room));
            Some(())
        });
        Ok(Sent::Answered(response.map(|body| match body.size_hint().lower() {
            length if length <= BUFFER_BYTES as u64 => body.into(),
            length => {
                let mut room = budget.empty(Share::Connections);
                room.resize(length.min(BACKLOG_BYTES) as usize);
                Body::boxed(Watched { body: body.into(), watcher: Backlog { _room: room } })
            }
        })))
    }
}

struct Backlog {
    _room: Reservation,
}

impl Watcher for Backlog {}
