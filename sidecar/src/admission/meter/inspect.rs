//! Parses and estimates a request's body, on another thread unless that is sure to be quick.

use std::sync::LazyLock;

use bytes::Bytes;
use headgate_base::threads::{give_back_all_memory, start_thread};
use headgate_crds::Tokenizer;
use headgate_llm::{
    Call, Edit, Encoding, Estimate, Request, Route, Undecodable, Unreadable,
    loaded_vocabulary_bytes,
};
use smallvec::SmallVec;
use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;

use crate::admission::Gate;

/// The most that one body may hold, before and after decompression. Anthropic allows as much.
pub(super) const MAX_BODY_BYTES: usize = 32 << 20;

/// The worst text of this size takes a tokenizer about 3 ms, and ordinary text under 0.1 ms.
const MAX_INLINE_BYTES: usize = 16 << 10;

/// Larger bodies, and compressed ones, have a thread of their own, so that no ordinary prompt
/// queues behind them. It also means that only one is ever decompressed at a time.
const MAX_ORDINARY_BYTES: usize = 1 << 20;

static ORDINARY: LazyLock<Option<Handle>> = LazyLock::new(|| start_thread("prompts").ok());
static HUGE: LazyLock<Option<Handle>> = LazyLock::new(|| start_thread("huge-prompts").ok());

pub(super) struct Job {
    pub(super) route: Route,
    pub(super) encoding: Encoding,
    pub(super) tokenizers: SmallVec<Tokenizer, 2>,
    pub(super) may_edit: bool,
}

pub(super) struct Findings {
    pub(super) call: Call,
    /// One for each of the job's tokenizers.
    pub(super) estimates: SmallVec<Estimate, 2>,
    /// Makes the body ask for usage.
    pub(super) edit: Option<Edit>,
    /// A compressed body in the form that `edit` applies to.
    pub(super) decoded: Option<Vec<u8>>,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Unread {
    #[error("the body is larger than {} MiB; send less in one call", MAX_BODY_BYTES >> 20)]
    TooLarge,
    #[error(transparent)]
    Undecodable(#[from] Undecodable),
    #[error(transparent)]
    Unreadable(#[from] Unreadable),
    #[error("the body could not be examined")]
    Skipped,
}

impl Job {
    pub(super) async fn run(self, gate: &Gate, body: Bytes) -> Result<Findings, Unread> {
        let is_plain = self.encoding == Encoding::Identity;
        if is_plain && body.len() <= MAX_INLINE_BYTES {
            let request = Request::read(&self.route, &body)?;
            if !self.must_load(&request) {
                return Ok(self.examine(request));
            }
        }
        let is_ordinary = is_plain && body.len() <= MAX_ORDINARY_BYTES;
        let thread = if is_ordinary { &*ORDINARY } else { &*HUGE };
        let work = thread.as_ref().ok_or(Unread::Skipped)?.spawn(async move {
            let decoded = (!is_plain).then(|| self.encoding.decode(&body, MAX_BODY_BYTES));
            let decoded = decoded.transpose()?;
            let request = Request::read(&self.route, decoded.as_deref().unwrap_or(&body))?;
            let (loads, findings) = (self.must_load(&request), self.examine(request));
            // Building a vocabulary leaves over 10 MB of scratch space.
            if loads {
                give_back_all_memory();
            }
            Ok(Findings { decoded: decoded.filter(|_| findings.edit.is_some()), ..findings })
        });
        let findings = AbortOnDropHandle::new(work).await.unwrap_or(Err(Unread::Skipped));
        gate.vocabularies.lock().resize(loaded_vocabulary_bytes());
        findings
    }

    fn must_load(&self, request: &Request<'_>) -> bool {
        self.tokenizers.iter().any(|tokenizer| request.must_load(*tokenizer))
    }

    fn examine(&self, request: Request<'_>) -> Findings {
        Findings {
            estimates: self.tokenizers.iter().map(|kind| request.estimate(*kind)).collect(),
            edit: self.may_edit.then(|| request.asking_for_usage()).flatten(),
            decoded: None,
            call: request.call,
        }
    }
}
