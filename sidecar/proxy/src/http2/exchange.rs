//! One stream: its request and its reply.

use std::{
    future::poll_fn,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll},
};

use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use h2::{Reason, RecvStream, server::SendResponse};
use headgate_base::{body::Body, problem, rpc};
use http::{Method, Request, Response, StatusCode, header::CONTENT_LENGTH, request::Parts};
use hyper::body::Body as _;
use parking_lot::Mutex;

use super::{
    Session,
    inbox::Inbox,
    pump::{Pump, reset_code},
    settings::{REPLY_WINDOW, UPLOAD_WINDOW},
    upload::Upload,
};
use crate::{
    caps::READER_TIMEOUT,
    connection::Failure,
    handler::Handler,
    memory::{Charge, NoMemory, head_bytes},
};

/// A stream's task, and h2's state for it on both sides.
const STREAM_BYTES: usize = 2560;
/// The handler's state and the request's own, until the reply begins.
const PENDING_BYTES: usize = 4096;

/// The parts of a stream that run beside its reply.
#[derive(Default)]
struct Flows {
    from_client: Option<Inbox>,
    /// From when the request is forwarded until its body has been, which may be after the reply.
    to_app: Option<Pump>,
    from_app: Option<Inbox>,
}

enum Reply<'a> {
    /// Resolves to the reply and whether it holds a slot, or to a code to reset the stream with.
    Awaited(BoxFuture<'a, Result<(Response<Body>, bool), Reason>>),
    Sending(Pump),
    Sent,
}

/// Starts the stream's task, or refuses the stream if there is no memory for it.
pub fn start(
    session: &Arc<Session>,
    handler: impl Handler,
    request: Request<RecvStream>,
    mut client: SendResponse<Bytes>,
) {
    let mut charge = session.connection.charge();
    if let Err(error) = charge.reserve(STREAM_BYTES + PENDING_BYTES + head_bytes(&request)) {
        let refusal = session.connection.explain(error.into(), problem::is_grpc(request.headers()));
        let _ = client.send_response(refusal.map(drop), true);
        return;
    }
    let (session, request) = (session.clone(), Box::new(request));
    tokio::spawn(async move { run(&session, handler, request, &mut client, &mut charge).await });
}

/// Returning drops the app's stream, which cancels it if it is still open.
async fn run(
    session: &Session,
    handler: impl Handler,
    request: Box<Request<RecvStream>>,
    client: &mut SendResponse<Bytes>,
    charge: &mut Charge,
) {
    let is_head = request.method() == Method::HEAD;
    let flows = Mutex::new(Flows::default());
    let mut reply = Reply::Awaited(Box::pin(respond(session, handler, request, &flows)));
    let outcome = poll_fn(|cx| {
        if let Reply::Awaited(response) = &mut reply {
            // Check for a reset first, so that a cancelled request is not forwarded.
            if client.poll_reset(cx).is_ready() {
                return Poll::Ready(Ok(()));
            }
            if let Poll::Ready(outcome) = response.poll_unpin(cx) {
                charge.lower(STREAM_BYTES);
                reply = send_head(session, client, outcome?, is_head)?;
            }
        }
        if let Reply::Sending(pump) = &mut reply {
            match pump.poll_unpin(cx) {
                Poll::Ready(true) => reply = Reply::Sent,
                Poll::Ready(false) => return Poll::Ready(Ok(())),
                Poll::Pending => {}
            }
        }
        let mut flows = flows.lock();
        flows.to_app.take_if(|pump| pump.poll_unpin(cx).is_ready());
        if matches!(reply, Reply::Sent) && flows.to_app.is_none() {
            return Poll::Ready(Ok(()));
        }
        flows.collect(cx).map_err(|NoMemory| Reason::ENHANCE_YOUR_CALM)?;
        Poll::Pending
    });
    if let Err(code) = outcome.await {
        client.send_reset(code);
    }
}

impl Flows {
    fn collect(&self, cx: &mut Context<'_>) -> Result<(), NoMemory> {
        self.from_client.iter().chain(&self.from_app).try_for_each(|inbox| inbox.collect(cx))
    }
}

fn send_head<'a>(
    session: &Session,
    client: &mut SendResponse<Bytes>,
    (response, holds_slot): (Response<Body>, bool),
    is_head: bool,
) -> Result<Reply<'a>, Reason> {
    let (mut head, body) = response.into_parts();
    if let Body::Bytes(bytes) = &body
        && !bytes.is_empty()
    {
        let _ = head.headers.try_insert(CONTENT_LENGTH, bytes.len().into());
    }
    let is_all = is_head || body.is_end_stream();
    let stream = client.send_response(Response::from_parts(head, ()), is_all);
    let stream = stream.map_err(|_| Reason::INTERNAL_ERROR)?;
    let (patience, charge) = (holds_slot.then_some(READER_TIMEOUT), session.connection.charge());
    Ok(if is_all { Reply::Sent } else { Reply::Sending(Pump::new(body, stream, patience, charge)) })
}

async fn respond(
    session: &Session,
    handler: impl Handler,
    request: Box<Request<RecvStream>>,
    flows: &Mutex<Flows>,
) -> Result<(Response<Body>, bool), Reason> {
    let connection = &session.connection;
    let is_grpc = problem::is_grpc(request.headers());
    let (head, stream) = request.into_parts();
    let (inbox, mut body) = Inbox::open(stream, &head.headers, connection.charge());
    // gRPC bodies get no timeout and are not drained: the streams may never end, and gRPC clients
    // handle a reset well.
    let timed_out = (!is_grpc && inbox.is_some()).then(Arc::<AtomicBool>::default);
    if let Some(timed_out) = &timed_out {
        body = Body::boxed(Upload::new(body, timed_out.clone()));
    }
    // An upload that there is no room to buffer is refused now, rather than cut later.
    if let Some(inbox) = inbox.as_ref().filter(|_| !is_grpc)
        && let Err(error) =
            inbox.reserve_if_long(UPLOAD_WINDOW, is_rpc_stream(&head), Charge::reserve)
    {
        return Ok((connection.explain(error.into(), false), false));
    }
    flows.lock().from_client = inbox;
    let (exchange, request) = (connection.new_exchange(), Request::from_parts(head, body));
    let forward = |request| forward(session, request, flows);
    let response = match connection.respond(handler, &exchange, request, forward).await {
        Ok(response) => response,
        Err(_) if timed_out.is_some_and(|timed_out| timed_out.load(Relaxed)) => {
            problem::plain(StatusCode::REQUEST_TIMEOUT, "the request body paused for 60 s")
        }
        Err(Failure::Http2(error)) if was_never_seen(&error) => {
            session.app.say_leaving();
            return Err(Reason::REFUSED_STREAM);
        }
        Err(Failure::Http2(error)) if let Some(code) = reset_code(&error) => return Err(code),
        Err(Failure::Http2(error)) if was_cut_for_memory(&error) => {
            connection.explain(NoMemory.into(), is_grpc)
        }
        Err(failure) => connection.explain(failure, is_grpc),
    };
    Ok((response, exchange.holds_capacity.load(Relaxed)))
}

async fn forward(
    session: &Session,
    request: Request<Body>,
    flows: &Mutex<Flows>,
) -> Result<Response<Body>, Failure> {
    let Session { connection, app } = session;
    let (head, body) = request.into_parts();
    let (is_all, is_safe) = (body.is_end_stream(), head.method.is_safe());
    let (response, stream) = app.open(connection, Request::from_parts(head, ()), is_all).await?;
    if !is_all {
        flows.lock().to_app = Some(Pump::new(body, stream, None, connection.charge()));
    }
    let (head, stream) = response.await?.into_parts();
    let (inbox, body) = Inbox::open(stream, &head.headers, connection.charge());
    // A download that there is no room to buffer is refused now, rather than cut later.
    if let Some(inbox) = &inbox
        && is_safe
    {
        inbox.reserve_if_long(REPLY_WINDOW, true, Charge::begin_download)?;
    }
    flows.lock().from_app = inbox;
    Ok(Response::from_parts(head, body))
}

fn is_rpc_stream(head: &Parts) -> bool {
    rpc::Protocol::of(head).is_some_and(|protocol| protocol.is_framed())
}

/// The app sent `GOAWAY` before it saw the request, so the client may safely send it again.
fn was_never_seen(error: &h2::Error) -> bool {
    error.is_go_away() && error.is_remote() && error.reason() == Some(Reason::NO_ERROR)
}

/// The upload's pump reset the app's stream.
fn was_cut_for_memory(error: &h2::Error) -> bool {
    error.is_reset() && !error.is_remote() && error.reason() == Some(Reason::ENHANCE_YOUR_CALM)
}
