//! An admitted request's body, for as long as it may have to be sent.
//!
//! An OpenAI-style stream reports usage only if `stream_options` asks for it, and some servers
//! refuse that field. So it is added as the body goes out, and the body can go again without it.

use std::{
    collections::VecDeque,
    convert::Infallible,
    hash::{BuildHasher, RandomState},
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use headgate_base::body::Body;
use headgate_llm::Edit;
use http::{
    HeaderMap, Response, StatusCode,
    header::{CONTENT_LENGTH, TRANSFER_ENCODING},
};
use hyper::body::{Body as HttpBody, Frame, SizeHint};
use memchr::memmem;
use quick_cache::sync::Cache;
use tokio::time::Instant;

use super::{Gate, held::Spare, read_ahead::read_error};

/// A body up to this size takes less memory than its connection, and is simply kept.
const MAX_KEPT_BYTES: usize = 4096;

/// How long a server's answer to the field is remembered, and for how many servers and models.
const SUPPORT_MEMORY: Duration = Duration::from_mins(10);
const MAX_SERVERS: usize = 1024;

/// Whether each server takes `stream_options` for a model, and when that was learnt.
#[derive(Default)]
pub(super) struct StrictServers {
    hasher: RandomState,
    support: std::sync::OnceLock<Cache<u64, (bool, Instant)>>,
}

impl StrictServers {
    fn takes_field(&self, server: u64) -> Option<bool> {
        let (takes_field, learnt) = self.support.get()?.get(&server)?;
        (learnt.elapsed() < SUPPORT_MEMORY).then_some(takes_field)
    }

    fn learn(&self, server: u64, takes_field: bool) {
        if self.takes_field(server) != Some(takes_field) {
            let support = self.support.get_or_init(|| Cache::new(MAX_SERVERS));
            support.insert(server, (takes_field, Instant::now()));
        }
    }
}

pub struct Payload {
    gate: &'static Gate,
    source: Source,
    usage: Option<Box<UsageOption>>,
}

enum Source {
    /// Still arriving, so it can go only once.
    Streamed(Body),
    Whole(Bytes),
    Spare(Spare),
    Gone,
}

struct UsageOption {
    edit: Edit,
    model: Option<String>,
    /// A hash of the latest attempt's server and the model.
    server: u64,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Omitted,
    Added,
    /// The server has refused the field, and the call is going again without it.
    Withdrawn,
}

impl Payload {
    /// `edit` makes `body`, which must then be whole, ask for usage.
    pub(super) fn new(
        gate: &'static Gate,
        body: Body,
        edit: Option<(Edit, Option<String>)>,
    ) -> Self {
        let source = match body {
            Body::Bytes(whole) => Source::Whole(whole),
            body => Source::Streamed(body),
        };
        let usage =
            edit.map(|(edit, model)| UsageOption { edit, model, server: 0, stage: Stage::Omitted });
        Self { gate, source, usage: usage.map(Box::new) }
    }

    /// The body, if there is nothing to add to it and it goes only once.
    pub fn into_plain(self) -> Result<Body, Self> {
        match self.source {
            _ if self.usage.is_some() => Err(self),
            Source::Streamed(body) => Ok(body),
            Source::Whole(whole) => Ok(whole.into()),
            Source::Spare(_) | Source::Gone => Err(self),
        }
    }

    /// The body for one attempt at `server`. Sets its length in `headers`. A large body can then be
    /// evicted until [`Self::reclaim`] is called.
    pub fn send(&mut self, server: impl std::hash::Hash, headers: &mut HeaderMap) -> Sending {
        let whole = match std::mem::replace(&mut self.source, Source::Gone) {
            Source::Whole(whole) => whole,
            Source::Streamed(body) => return Sending::Streamed(body),
            Source::Spare(_) | Source::Gone => Bytes::new(),
        };
        self.source = match whole.len() {
            ..=MAX_KEPT_BYTES => Source::Whole(whole.clone()),
            _ => Source::Spare(self.gate.spares.keep(&self.gate.process.memory, whole.clone())),
        };
        let edit = self.usage.as_mut().and_then(|usage| usage.choose(&self.gate.strict, server));
        let pieces = match edit {
            Some(Edit { range, text }) => {
                vec![whole.slice(..range.start), text.clone().into(), whole.slice(range.end..)]
            }
            None => vec![whole],
        };
        let length = pieces.iter().map(Bytes::len).sum::<usize>();
        if length > 0 {
            headers.remove(TRANSFER_ENCODING);
            headers.insert(CONTENT_LENGTH, length.into());
        }
        Sending::Whole(pieces)
    }

    /// Whether the body can be sent again. If so, it is held until it has been.
    pub fn reclaim(&mut self) -> bool {
        if let Source::Spare(spare) = &self.source {
            self.source = spare.take().map_or(Source::Gone, Source::Whole);
        }
        !matches!(self.source, Source::Gone)
    }

    /// Whether the latest try asked for usage that the client did not.
    pub fn added_usage(&self) -> bool {
        self.usage.as_ref().is_some_and(|usage| usage.stage == Stage::Added)
    }

    /// The reply, or `None` if the server may have refused only what the sidecar had added, so that
    /// the call is to be sent again.
    pub async fn review(&mut self, response: Response<Body>) -> Option<Response<Body>> {
        let status = response.status();
        match self.usage.as_deref().map(|usage| (usage.stage, usage.server)) {
            Some((stage @ (Stage::Added | Stage::Withdrawn), server)) if status.is_success() => {
                self.gate.strict.learn(server, stage == Stage::Added);
                Some(response)
            }
            Some((Stage::Added, server)) if may_be_about_a_field(status) && self.reclaim() => {
                let (response, text) = Box::pin(read_error(self.gate, response)).await;
                let is_named = ["stream_options", "include_usage"]
                    .iter()
                    .any(|name| memmem::find(&text, name.as_bytes()).is_some());
                // Some servers do not say what they refuse. After a 4xx the call has not run, so it
                // is safe to find out.
                let is_suspect =
                    status.is_client_error() && self.gate.strict.takes_field(server) != Some(true);
                if !is_named && !is_suspect {
                    return Some(response);
                }
                self.usage.iter_mut().for_each(|usage| usage.stage = Stage::Withdrawn);
                None
            }
            _ => Some(response),
        }
    }
}

/// Gateways pass on a model's complaint as a 500.
fn may_be_about_a_field(status: StatusCode) -> bool {
    matches!(status.as_u16(), 400 | 422 | 500)
}

impl UsageOption {
    fn choose(&mut self, strict: &StrictServers, server: impl std::hash::Hash) -> Option<&Edit> {
        let server = strict.hasher.hash_one((server, &self.model));
        if self.stage != Stage::Withdrawn || self.server != server {
            let is_strict = strict.takes_field(server) == Some(false);
            (self.server, self.stage) =
                (server, if is_strict { Stage::Omitted } else { Stage::Added });
        }
        (self.stage == Stage::Added).then_some(&self.edit)
    }
}

/// The body of one try.
pub enum Sending {
    Streamed(Body),
    Whole(Vec<Bytes>),
}

impl From<Sending> for Body {
    fn from(sending: Sending) -> Self {
        match sending {
            Sending::Streamed(body) => body,
            Sending::Whole(mut pieces) if pieces.len() == 1 => pieces.remove(0).into(),
            Sending::Whole(pieces) => Self::boxed(Pieces(pieces.into())),
        }
    }
}

struct Pieces(VecDeque<Bytes>);

impl HttpBody for Pieces {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        Poll::Ready(self.0.pop_front().map(Frame::data).map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_empty()
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.0.iter().map(|piece| piece.len() as u64).sum())
    }
}
