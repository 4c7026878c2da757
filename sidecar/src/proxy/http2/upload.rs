//! The body of a request that is not gRPC. One with a length may not pause for long. And it is read
//! to its end even if nobody wants it: otherwise the stream is reset after the reply, and some
//! clients, such as curl 7, then lose the reply.

use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use tokio::time::{Sleep, sleep};

use crate::{body::BoxError, proxy::BODY_TIMEOUT};

const DISCARD_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct Upload {
    /// `None` only while it is dropped.
    body: Option<Incoming>,
    pause: Option<Pin<Box<Sleep>>>,
    /// hyper does not tell why a request failed.
    timed_out: Arc<AtomicBool>,
}

impl Upload {
    pub(super) fn new(body: Incoming, timed_out: Arc<AtomicBool>) -> Self {
        Self { body: Some(body), pause: None, timed_out }
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let Some(body) = &mut self.body else { return Poll::Ready(None) };
        let polled = Pin::new(body).poll_frame(cx).map_err(Into::into);
        // A body without a length may be a conversation, as in gRPC.
        if polled.is_ready() || self.size_hint().exact().is_none() {
            self.pause = None;
            return polled;
        }
        ready!(self.pause.get_or_insert_with(|| Box::pin(sleep(BODY_TIMEOUT))).as_mut().poll(cx));
        self.timed_out.store(true, Relaxed);
        Poll::Ready(Some(Err("the request body paused for too long".into())))
    }

    fn is_end_stream(&self) -> bool {
        self.body.as_ref().is_none_or(Incoming::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.body.as_ref().map(Incoming::size_hint).unwrap_or_default()
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        if let Some(mut body) = self.body.take().filter(|body| !body.is_end_stream()) {
            let discard = async move { while let Some(Ok(_)) = body.frame().await {} };
            tokio::spawn(tokio::time::timeout(DISCARD_TIMEOUT, discard));
        }
    }
}
