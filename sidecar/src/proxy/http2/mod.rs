//! HTTP/2 without TLS, gRPC included.

mod deadline;
mod upload;

use std::{
    error::Error,
    io::Cursor,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::BytesMut;
use http::{Request, Response, StatusCode};
use hyper::{
    body::{Body as _, Incoming},
    client::conn::http2 as client,
    server::conn::http2 as server,
    service::service_fn,
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::{
    io::AsyncReadExt,
    net::TcpStream,
    sync::{Mutex, Notify},
    time::sleep,
};

use self::{deadline::HeadDeadline, upload::Upload};
use super::{Connection, MAX_HEAD_BYTES};
use crate::{
    body::{Body, BoxError, Watched, Watcher},
    inbound, problem,
};

const MAX_STREAMS: u32 = 4096;
/// A stream that nobody reads holds its window, so the connection's is many times larger.
const STREAM_WINDOW: u32 = 256 * 1024;
const CONNECTION_WINDOW: u32 = 16 * 1024 * 1024;
/// An HTTP/2 connection cannot be parked, and takes about 50 KB. With more than this many open,
/// those that have been idle for a whole tick are sent `GOAWAY`.
const MAX_KEPT_IDLE: usize = 1000;
const TICK: Duration = Duration::from_secs(2);

/// Connections that have not been sent `GOAWAY`.
static OPEN: AtomicUsize = AtomicUsize::new(0);

/// Each stream holds a reference until its reply has been handed to hyper in full.
struct Session {
    connection: Connection,
    app: Mutex<Option<client::SendRequest<Body>>>,
    /// The app's goodbye is passed on, so that the client moves to another pod.
    app_is_leaving: Arc<Notify>,
    had_request: AtomicBool,
}

impl Watcher for Arc<Session> {}

pub(super) async fn serve(connection: Connection, client: TcpStream, sent: BytesMut) {
    let session = Arc::new(Session {
        connection,
        app: Mutex::new(None),
        app_is_leaving: Arc::default(),
        had_request: AtomicBool::new(true),
    });
    let (from_client, to_client) = client.into_split();
    let from_client = HeadDeadline::new(Cursor::new(sent).chain(from_client));
    let io = TokioIo::new(tokio::io::join(from_client, to_client));
    let mut server = pin!(
        server::Builder::new(TokioExecutor::new())
            .auto_date_header(false)
            .max_concurrent_streams(MAX_STREAMS)
            .max_header_list_size(MAX_HEAD_BYTES as u32)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .serve_connection(io, service_fn(|request| session.clone().exchange(request)))
    );
    OPEN.fetch_add(1, Relaxed);
    let has_ended = tokio::select! {
        biased;
        _ = server.as_mut() => true,
        () = session.app_is_leaving.notified() => false,
        () = session.connection.sidecar.drain.begun_cheaply() => false,
        () = session.idle_in_a_crowd() => false,
    };
    OPEN.fetch_sub(1, Relaxed);
    if !has_ended {
        server.as_mut().graceful_shutdown();
        if Arc::strong_count(&session) == 1 {
            // The client may be slow to close, and a late request dials again.
            *session.app.lock().await = None;
        }
        let _ = server.await;
    }
}

impl Session {
    async fn idle_in_a_crowd(self: &Arc<Self>) {
        while self.had_request.swap(false, Relaxed)
            || Arc::strong_count(self) > 1
            || OPEN.load(Relaxed) <= MAX_KEPT_IDLE
        {
            sleep(TICK).await;
        }
    }

    async fn exchange(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> Result<Response<Watched<Arc<Self>>>, BoxError> {
        self.had_request.store(true, Relaxed);
        let response = self.respond(request).await?;
        Ok(response.map(|body| Watched { body, watcher: self }))
    }

    async fn respond(&self, request: Request<Incoming>) -> Result<Response<Body>, BoxError> {
        let is_grpc = problem::is_grpc(request.headers());
        // gRPC clients take a reset well, and their streams may never end.
        let timed_out =
            (!is_grpc && !request.body().is_end_stream()).then(Arc::<AtomicBool>::default);
        let request = request.map(|body| match &timed_out {
            Some(timed_out) => Body::boxed(Upload::new(body, timed_out.clone())),
            None => body.into(),
        });
        match inbound::serve(&self.connection, request, |request| self.forward(request)).await {
            Err(_) if timed_out.is_some_and(|timed_out| timed_out.load(Relaxed)) => {
                Ok(problem::plain(StatusCode::REQUEST_TIMEOUT, "the request body paused for 60 s"))
            }
            // The app said goodbye before it saw this request, so the client may safely send it again.
            Err(error) if was_never_seen(&*error) => {
                self.app_is_leaving.notify_one();
                Err(h2::Error::from(h2::Reason::REFUSED_STREAM).into())
            }
            // Returned as an error, the app's reset reaches the client with its own code.
            Err(error) if !is_reset(&*error) => {
                Ok(problem::bad_gateway(self.connection.sidecar, &*error, is_grpc))
            }
            outcome => outcome,
        }
    }

    async fn forward(&self, mut request: Request<Body>) -> Result<Response<Body>, BoxError> {
        self.connection.add_forwarded_for(request.headers_mut());
        let used = self.app.lock().await.clone();
        if let Some(mut sender) = used {
            match sender.try_send_request(request).await {
                Ok(response) => return Ok(response.map(Body::Incoming)),
                Err(mut failure) => match failure.take_message() {
                    Some(unsent) => request = unsent,
                    None => return Err(failure.into_error().into()),
                },
            }
        }
        let sending = {
            let mut app = self.app.lock().await;
            match app.as_mut().filter(|sender| !sender.is_closed()) {
                Some(sender) => sender.send_request(request),
                None => app.insert(Box::pin(self.dial()).await?).send_request(request),
            }
        };
        Ok(sending.await?.map(Body::Incoming))
    }

    async fn dial(&self) -> Result<client::SendRequest<Body>, BoxError> {
        let stream = self.connection.dial().await?;
        let (sender, link) = client::Builder::new(TokioExecutor::new())
            .max_header_list_size(MAX_HEAD_BYTES as u32)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .handshake(TokioIo::new(stream))
            .await?;
        let app_is_leaving = self.app_is_leaving.clone();
        tokio::spawn(async move {
            let _ = link.await;
            app_is_leaving.notify_one();
        });
        Ok(sender)
    }
}

fn was_never_seen(error: &(dyn Error + 'static)) -> bool {
    let is_goodbye = |cause: &h2::Error| {
        cause.is_go_away() && cause.is_remote() && cause.reason() == Some(h2::Reason::NO_ERROR)
    };
    error.downcast_ref().is_some_and(hyper::Error::is_canceled)
        || cause(error).is_some_and(is_goodbye)
}

fn is_reset(error: &(dyn Error + 'static)) -> bool {
    cause(error).is_some_and(|cause| cause.is_reset() && cause.is_remote())
}

fn cause<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a h2::Error> {
    std::iter::successors(Some(error), |error| (*error).source())
        .find_map(|error| error.downcast_ref())
}
