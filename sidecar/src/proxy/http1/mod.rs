//! HTTP/1.0 and 1.1.
//!
//! A connection is *awake*, with hyper and its buffers on both sides, or *parked* as two bare
//! sockets. Parking keeps idle connections small, and gives a slow request head its deadline
//! without a timer for each request.

mod activity;
mod app;
mod exchange;

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::Poll,
    time::Duration,
};

use bytes::BytesMut;
use hyper::{server::conn::http1 as server, service::service_fn};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::{Instant, sleep, timeout},
};

use self::{
    activity::{Activity, ClientIo},
    app::App,
};
use super::{Connection, MAX_HEAD_BYTES, sniff};

/// From the first byte of a request's head to its last.
pub(super) const HEAD_TIMEOUT: Duration = Duration::from_secs(10);
const IDLE_TIMEOUT: Duration = Duration::from_secs(3600);
/// A connection with no request for one whole tick is parked.
const TICK: Duration = Duration::from_secs(1);
/// A request whose body stops for this many ticks, before any reply, is refused.
const MAX_STALLED_TICKS: u32 = 60;
/// A client that closes its sending side may be gone, or may await the reply. It is waited for
/// this long; then the app is told, or the request is dropped if it holds capacity.
const HALF_CLOSE_PATIENCE: Duration = Duration::from_millis(200);
/// Closing with unread input resets the connection, which can destroy a refusal on its way.
const LINGER: Duration = Duration::from_secs(2);
/// With more connections awake than this, each parks as soon as it is idle.
const MAX_AWAKE: usize = 1024;
/// What each direction may buffer, when the other side is slower.
const MAX_BUFFER_BYTES: usize = 256 * 1024;

static AWAKE: AtomicUsize = AtomicUsize::new(0);

struct Session {
    connection: Connection,
    activity: Mutex<Activity>,
    /// Empty while a request uses it, until the reply's head has come.
    app: Mutex<Option<App>>,
}

enum End {
    Idle,
    Finished,
    Abandoned,
    Stalled,
}

pub(super) async fn serve(
    connection: Connection,
    mut client: TcpStream,
    mut sent: BytesMut,
    app: Option<TcpStream>,
) {
    let session = Arc::new(Session {
        connection,
        activity: Mutex::default(),
        app: Mutex::new(app.map(App::Parked)),
    });
    while session.receive_head(&mut client, &mut sent).await {
        AWAKE.fetch_add(1, Relaxed);
        let outcome = Box::pin(session.clone().run_awake(client, sent)).await;
        AWAKE.fetch_sub(1, Relaxed);
        let Some((end, stream, unread)) = outcome else { return };
        (client, sent) = (stream, unread);
        match end {
            End::Idle => app::park(&session).await,
            End::Stalled => return time_out(&mut client).await,
            End::Finished => return linger(&mut client).await,
            End::Abandoned => return,
        }
    }
}

impl Session {
    /// Waits, parked, until `sent` holds a head that hyper will accept or refuse at once.
    async fn receive_head(&self, client: &mut TcpStream, sent: &mut BytesMut) -> bool {
        // Some clients send a stray line end after a body.
        while sent.iter().all(|byte| matches!(byte, b'\r' | b'\n')) {
            *sent = BytesMut::new();
            tokio::select! {
                biased;
                received = sniff::receive(client, sent) => if !received { return false },
                () = app::release_when_closed(self) => if self.connection.destination.ends_with_app { return false },
                () = self.connection.sidecar.drain.begun() => return false,
                () = sleep(IDLE_TIMEOUT) => return false,
            }
        }
        let rest = async {
            while is_partial(sent) {
                if !sniff::receive(client, sent).await {
                    return false;
                }
            }
            true
        };
        let outcome = timeout(HEAD_TIMEOUT, rest).await;
        if outcome.is_err() {
            time_out(client).await;
        }
        outcome == Ok(true)
    }

    /// Returns the socket and its unread bytes, unless an upgrade has taken them.
    async fn run_awake(
        self: Arc<Self>,
        client: TcpStream,
        sent: BytesMut,
    ) -> Option<(End, TcpStream, BytesMut)> {
        let io = TokioIo::new(ClientIo::new(client, sent.freeze(), self.clone()));
        let mut server = server::Builder::new()
            .auto_date_header(false)
            .preserve_header_case(true)
            .header_read_timeout(None)
            .max_header_size(MAX_HEAD_BYTES)
            .max_buf_size(MAX_BUFFER_BYTES)
            .serve_connection(io, service_fn(|request| exchange::start(&self, request)))
            .with_upgrades();
        let end = self.supervise(&mut server).await;
        let parts = server.into_parts()?;
        let (client, unread) = parts.io.into_inner().into_parts(&parts.read_buf);
        self.activity.lock().head = Vec::new();
        Some((end, client, unread))
    }

    async fn supervise(&self, server: &mut (impl Future + Unpin)) -> End {
        let drain = &self.connection.sidecar.drain;
        let mut tick = pin!(sleep(TICK));
        let mut drain_begun = pin!(drain.begun());
        let (mut is_first_poll, mut saw_close, mut stalled_ticks) = (true, false, 0);
        poll_fn(|cx| {
            if std::mem::take(&mut is_first_poll) {
                // Only to be woken: the task's waker never changes, and `has_begun` is cheaper to read.
                let _ = drain_begun.as_mut().poll(cx);
                self.activity.lock().client_task = Some(cx.waker().clone());
            }
            if Pin::new(&mut *server).poll(cx).is_ready() {
                return Poll::Ready(End::Finished);
            }
            let mut activity = self.activity.lock();
            if activity.is_idle() && activity.app_closed {
                return Poll::Ready(End::Abandoned);
            }
            if activity.is_idle()
                && (activity.client_closed || drain.has_begun() || AWAKE.load(Relaxed) > MAX_AWAKE)
            {
                return Poll::Ready(End::Idle);
            }
            if activity.client_closed && !std::mem::replace(&mut saw_close, true) {
                tick.as_mut().reset(Instant::now() + HALF_CLOSE_PATIENCE);
            }
            while tick.as_mut().poll(cx).is_ready() {
                tick.as_mut().reset(Instant::now() + TICK);
                let (had_request, had_bytes) = activity.take_news();
                stalled_ticks =
                    if activity.awaits_upload() && !had_bytes { stalled_ticks + 1 } else { 0 };
                if activity.is_idle() && !had_request {
                    return Poll::Ready(End::Idle);
                } else if stalled_ticks >= MAX_STALLED_TICKS {
                    return Poll::Ready(End::Stalled);
                } else if saw_close && !activity.app_is_slow {
                    if activity.uploads > 0 || self.connection.holds_capacity.load(Relaxed) {
                        return Poll::Ready(End::Abandoned);
                    }
                    activity.pass_on_close();
                }
            }
            Poll::Pending
        })
        .await
    }
}

fn is_partial(head: &[u8]) -> bool {
    let mut headers = [const { std::mem::MaybeUninit::uninit() }; 100];
    let parsed = httparse::Request::new(&mut []).parse_with_uninit_headers(head, &mut headers);
    head.len() < MAX_HEAD_BYTES && parsed == Ok(httparse::Status::Partial)
}

pub(super) async fn time_out(client: &mut TcpStream) {
    let _ = client.try_write(
        b"HTTP/1.1 408 Request Timeout\r\nconnection: close\r\ncontent-length: 0\r\n\r\n",
    );
    let _ = client.shutdown().await;
    linger(client).await;
}

async fn linger(client: &mut TcpStream) {
    let mut scrap = Vec::with_capacity(4096);
    let discard = async {
        while client.read_buf(&mut scrap).await.is_ok_and(|count| count > 0) {
            scrap.clear();
        }
    };
    let _ = timeout(LINGER, discard).await;
}
