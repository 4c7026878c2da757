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
use tokio::{io::ReadBuf, net::TcpStream, task::JoinHandle};

use super::{MAX_BUFFER_BYTES, MAX_HEAD_BYTES, Session, activity::AppIo, exchange::Upload};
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
            .max_header_size(MAX_HEAD_BYTES)
            .max_buf_size(MAX_BUFFER_BYTES)
            .handshake(TokioIo::new(AppIo { stream, session: session.clone() }))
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

/// Sends on the session's connection, or on a new one if the app has closed that.
///
/// The app may close an idle connection just as a request is on its way. `spare` is a copy to
/// send again in that case, for requests where that is safe.
pub(super) async fn send(
    session: &Arc<Session>,
    mut request: Request<Upload>,
    spare: impl FnOnce() -> Option<Request<Upload>>,
) -> Result<Response<Incoming>, BoxError> {
    let reused = session.app.lock().take();
    let reused = match reused {
        Some(App::Awake(link)) => Some(link),
        Some(App::Parked(stream)) => Some(Box::pin(Link::wake(session, stream)).await?),
        None => None,
    };
    if let Some(mut link) = reused
        && link.sender.ready().await.is_ok()
    {
        match link.sender.try_send_request(request).await {
            Ok(response) => {
                *session.app.lock() = Some(App::Awake(link));
                return Ok(response);
            }
            Err(mut failure) => match failure.take_message().or_else(spare) {
                Some(again) if !failure.error().is_parse() => request = again,
                _ => return Err(failure.into_error().into()),
            },
        }
    }
    Box::pin(async {
        let mut link = Link::wake(session, session.connection.destination.dial().await?).await?;
        let response = link.sender.send_request(request).await?;
        session.connection.sidecar.protocols.app_spoke_http(session.connection.destination.port);
        *session.app.lock() = Some(App::Awake(link));
        Ok(response)
    })
    .await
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
