//! The connection to the app.

use std::{
    future::poll_fn,
    sync::Arc,
    task::{Poll, Waker, ready},
};

use bytes::Bytes;
use http::{Request, Response};
use hyper::{body::Incoming, client::conn::http1 as client};
use hyper_util::rt::TokioIo;
use tokio::{io::ReadBuf, net::TcpStream, task::JoinHandle, time::Instant};

use super::{
    MAX_BUFFER_BYTES, MAX_HEAD_BYTES, MAX_HEADERS, Session,
    app_io::{AppIo, Resend},
    exchange::Upload,
    pool::{self, Pooled},
};
use crate::body::BoxError;

pub(super) enum App {
    Parked(TcpStream),
    Awake(Link),
}

pub(super) struct Link {
    sender: client::SendRequest<Upload>,
    /// Ends when `sender` is dropped or the protocol changes, with the socket and its unread bytes.
    task: JoinHandle<Option<(TcpStream, Bytes)>>,
}

impl Link {
    async fn wake(session: &Arc<Session>, stream: TcpStream) -> Result<Self, BoxError> {
        let (sender, mut link) = client::Builder::new()
            .preserve_header_case(true)
            .allow_obsolete_multiline_headers_in_responses(true)
            .allow_spaces_after_header_name_in_responses(true)
            .ignore_invalid_headers_in_responses(true)
            .max_headers(MAX_HEADERS)
            .max_header_size(MAX_HEAD_BYTES)
            .max_buf_size(MAX_BUFFER_BYTES)
            .handshake(TokioIo::new(AppIo::new(stream, session.clone())))
            .await?;
        let session = session.clone();
        session.activity.lock().app_closed = false;
        let task = tokio::spawn(async move {
            let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
            session.activity.lock().app_task = Some(waker);
            let outcome = poll_fn(|cx| link.poll_without_shutdown(cx)).await;
            if session.connection.destination.ends_with_app {
                let mut activity = session.activity.lock();
                activity.app_closed = true;
                activity.client_task.iter().for_each(Waker::wake_by_ref);
            }
            outcome.ok()?;
            let parts = link.into_parts();
            Some((parts.io.into_inner().stream, parts.read_buf))
        });
        Ok(Self { sender, task })
    }

    pub(super) async fn into_socket(self) -> Option<(TcpStream, Bytes)> {
        drop(self.sender);
        self.task.await.ok()?
    }
}

/// Sends on the session's connection, or on another if the app has closed that.
pub(super) async fn send(
    session: &Arc<Session>,
    mut request: Request<Upload>,
) -> Result<Response<Incoming>, BoxError> {
    let is_idempotent = request.method().is_idempotent();
    let used = session.app.lock().take();
    // A borrowed connection may be closing, so it takes only what can be sent again.
    let used = match used.or_else(|| is_idempotent.then(|| borrow(session))?) {
        Some(App::Awake(link)) => Some(link),
        Some(App::Parked(stream)) => Some(Box::pin(Link::wake(session, stream)).await?),
        None => None,
    };
    if let Some(mut link) = used
        && link.sender.ready().await.is_ok()
    {
        {
            let mut activity = session.activity.lock();
            activity.resend.begin(is_idempotent);
            activity.is_forwarded = true;
        }
        match link.sender.try_send_request(request).await {
            Ok(response) => {
                *session.app.lock() = Some(App::Awake(link));
                return Ok(response);
            }
            Err(mut failure) => match failure.take_message() {
                Some(unsent) => request = unsent,
                None => return Err(failure.into_error().into()),
            },
        }
    }
    Box::pin(async {
        let stream = session.connection.dial().await?;
        {
            let mut activity = session.activity.lock();
            activity.resend.end();
            activity.is_forwarded = true;
            activity.shareable_since = Some(Instant::now());
        }
        let mut link = Link::wake(session, stream).await?;
        let response = link.sender.send_request(request).await?;
        *session.app.lock() = Some(App::Awake(link));
        Ok(response)
    })
    .await
}

fn borrow(session: &Session) -> Option<App> {
    let mut activity = session.activity.lock();
    let pooled = activity.may_share.then(|| pool::take(&session.connection.destination))??;
    activity.shareable_since = Some(pooled.dialled);
    Some(App::Parked(pooled.stream))
}

/// Offers the connection to the next client, now that this one has finished.
pub(super) async fn hand_on(session: &Session) {
    let dialled = {
        let activity = session.activity.lock();
        activity.shareable_since.filter(|_| activity.may_share)
    };
    let Some(dialled) = dialled else { return };
    park(session).await;
    if let Some(App::Parked(stream)) = session.app.lock().take() {
        pool::put(Pooled { destination: session.connection.destination.clone(), stream, dialled });
    }
}

/// Takes hyper off the connection, if it can be used again.
pub(super) async fn park(session: &Session) {
    let app = session.app.lock().take();
    let socket = match app {
        Some(App::Awake(link)) if link.sender.is_ready() => link
            .into_socket()
            .await
            .filter(|(_, unread)| unread.is_empty())
            .map(|(stream, _)| stream),
        Some(App::Parked(stream)) => Some(stream),
        _ => None,
    };
    *session.app.lock() = socket.map(App::Parked);
    let mut activity = session.activity.lock();
    (activity.app_task, activity.app_closed) = (None, false);
    activity.resend = Resend::default();
}

/// Waits for the app to close a parked connection, and lets it go.
pub(super) async fn release_when_closed(session: &Session) {
    poll_fn(|cx| {
        let mut app = session.app.lock();
        let Some(App::Parked(stream)) = &*app else { return Poll::Pending };
        let _ = ready!(stream.poll_peek(cx, &mut ReadBuf::new(&mut [0])));
        *app = None;
        Poll::Ready(())
    })
    .await;
}
