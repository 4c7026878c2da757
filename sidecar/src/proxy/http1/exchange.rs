//! One request and its reply.

use std::{
    convert::Infallible,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use hyper::{
    body::{Body as _, Incoming},
    upgrade::OnUpgrade,
};
use hyper_util::rt::TokioIo;
use tokio::sync::Notify;

use super::{
    Session,
    activity::ClientIo,
    app::{self, App},
};
use crate::{
    body::{Body, BoxError, Watched, Watcher},
    inbound, problem,
    proxy::tunnel,
};

/// How long an app has to answer `Expect: 100-continue` before the client is asked for the body.
const CONTINUE_PATIENCE: Duration = Duration::from_secs(1);

/// Counts as an exchange until hyper has taken the whole reply.
pub(super) struct Exchange(Arc<Session>);

impl Watcher for Exchange {}

impl Drop for Exchange {
    fn drop(&mut self) {
        let mut activity = self.0.activity.lock();
        activity.exchanges -= 1;
        activity.is_replying = false;
    }
}

pub(super) type Upload = Watched<Uploading>;

/// Counts as an upload until the request's body has been forwarded.
#[derive(Default)]
pub(super) struct Uploading {
    session: Option<Arc<Session>>,
    /// Reading the body makes hyper say `100 Continue`, so that waits until the app has said it.
    consent: Option<Pin<Box<dyn Future<Output = ()> + Send>>>,
}

impl Watcher for Uploading {
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if let Some(consent) = &mut self.consent {
            ready!(consent.as_mut().poll(cx));
            self.consent = None;
        }
        Poll::Ready(())
    }
}

impl Drop for Uploading {
    fn drop(&mut self) {
        if let Some(session) = &self.session {
            session.activity.lock().uploads -= 1;
        }
    }
}

pub(super) fn start(
    session: &Arc<Session>,
    request: Request<Incoming>,
) -> impl Future<Output = Result<Response<Watched<Exchange>>, Infallible>> + use<> {
    let mut activity = session.activity.lock();
    activity.exchanges += 1;
    activity.had_request = true;
    let ambiguity = ambiguity(&request, &activity.head);
    activity.head.clear();
    let exchange = Exchange(session.clone());
    async move {
        let session = &exchange.0;
        let mut response = match ambiguity {
            None => respond(session, request).await,
            Some(detail) => problem::plain(StatusCode::BAD_REQUEST, detail),
        };
        let is_last = ambiguity.is_some() || session.connection.sidecar.drain.has_begun();
        if is_last && response.status() != StatusCode::SWITCHING_PROTOCOLS {
            response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        session.activity.lock().is_replying = true;
        Ok(response.map(|body| Watched { body, watcher: exchange }))
    }
}

/// Why the app might read this request differently. hyper itself refuses the other such cases.
fn ambiguity(request: &Request<Incoming>, raw_head: &[u8]) -> Option<&'static str> {
    if request.headers().get_all(header::HOST).iter().nth(1).is_some() {
        return Some("the request has more than one Host header");
    }
    // hyper drops a Content-Length that stands beside Transfer-Encoding, so only the raw head shows it.
    let lines = raw_head.trim_ascii_start().split(|byte| *byte == b'\n');
    let mut lines = lines.take_while(|line| !line.trim_ascii().is_empty());
    let is_length = |line: &[u8]| {
        line.get(..15).is_some_and(|name| name.eq_ignore_ascii_case(b"content-length:"))
    };
    let is_chunked = request.body().size_hint().exact().is_none();
    (is_chunked && lines.any(is_length))
        .then_some("the request has both Content-Length and Transfer-Encoding")
}

async fn respond(session: &Arc<Session>, mut request: Request<Incoming>) -> Response<Body> {
    let upgrade =
        request.extensions_mut().remove::<OnUpgrade>().filter(|_| allow_upgrade(&mut request));
    let is_connect = request.method() == Method::CONNECT;
    let mut response =
        match inbound::serve(&session.connection, request, |request| forward(session, request))
            .await
        {
            Ok(response) => response,
            Err(error) => {
                // The 502 says that the connection stays open.
                session.activity.lock().app_closed = false;
                return problem::bad_gateway(session.connection.sidecar, &*error, false);
            }
        };
    let status = response.status();
    if let Some(upgrade) = upgrade
        && (status == StatusCode::SWITCHING_PROTOCOLS || (is_connect && status.is_success()))
    {
        // The body is empty, but holds the request's concurrency slots.
        let slots = std::mem::take(response.body_mut());
        let app = session.app.lock().take();
        session.connection.sidecar.drain.spawn(async move {
            relay(upgrade, app).await;
            drop(slots);
        });
    }
    response
}

/// Declines an offer of HTTP/2, as any server may: the requests after it would pass unseen.
fn allow_upgrade(request: &mut Request<Incoming>) -> bool {
    let headers = request.headers_mut();
    let offers = headers
        .get_all(header::UPGRADE)
        .iter()
        .flat_map(|line| line.as_bytes().split(|byte| *byte == b','));
    let offers_http2 = { offers }.any(|offer| {
        offer.trim_ascii().get(..2).is_some_and(|name| name.eq_ignore_ascii_case(b"h2"))
    });
    if offers_http2 {
        headers.remove(header::UPGRADE);
        headers.remove("http2-settings");
        headers.remove(header::CONNECTION);
    }
    !offers_http2
}

async fn relay(upgrade: OnUpgrade, app: Option<App>) -> Option<()> {
    let App::Awake(link) = app? else { return None };
    let parts = upgrade.await.ok()?.downcast::<TokioIo<ClientIo>>().ok()?;
    let (client, from_client) = parts.io.into_inner().into_parts(&parts.read_buf);
    drop(parts.read_buf);
    let (app, from_app) = link.into_socket().await.map(|(app, unread)| (app, unread.to_vec()))?;
    tunnel::upgraded((client, &from_client), (app, &from_app)).await;
    Some(())
}

async fn forward(
    session: &Arc<Session>,
    mut request: Request<Body>,
) -> Result<Response<Body>, BoxError> {
    session.connection.add_forwarded_for(request.headers_mut());
    let mut uploading = Uploading::default();
    let mut spare = None;
    if !request.body().is_end_stream() {
        session.activity.lock().uploads += 1;
        uploading.session = Some(session.clone());
        if request.headers().contains_key(header::EXPECT)
            && matches!(request.body(), Body::Incoming(_))
        {
            uploading.consent = Some(await_continue(&mut request));
        }
    } else if request.method().is_idempotent() {
        spare = Some((
            request.method().clone(),
            request.uri().clone(),
            request.version(),
            request.headers().clone(),
        ));
    }
    let rebuild = || {
        let mut again =
            Request::new(Watched { body: Body::default(), watcher: Uploading::default() });
        (*again.method_mut(), *again.uri_mut(), *again.version_mut(), *again.headers_mut()) =
            spare?;
        Some(again)
    };
    let response =
        app::send(session, request.map(|body| Watched { body, watcher: uploading }), rebuild)
            .await?;
    Ok(response.map(Body::Incoming))
}

fn await_continue(request: &mut Request<Body>) -> Pin<Box<dyn Future<Output = ()> + Send>> {
    let heard = Arc::new(Notify::new());
    let hear = heard.clone();
    hyper::ext::on_informational(request, move |reply| {
        if reply.status() == StatusCode::CONTINUE {
            hear.notify_one();
        }
    });
    Box::pin(async move {
        let _ = tokio::time::timeout(CONTINUE_PATIENCE, heard.notified()).await;
    })
}
