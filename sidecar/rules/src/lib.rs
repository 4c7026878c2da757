//! Which limits a request meets, and under which keys. No sockets, clock or async.
//!
//! A [`Policy`] is a compiled spec. A [`View`] is one request as that policy sees it, and each
//! [`Rule`] tests the view. The sidecar, `headgate explain` and `headgate replay` share this code.

mod adjustments;
mod amount;
mod batch;
mod body;
mod buckets;
mod built_in;
mod callers;
mod client;
mod consumer_set;
mod consumers;
mod descriptor;
mod files;
mod fingerprint;
pub mod forwarded;
mod key;
mod matcher;
mod multipart;
mod path;
mod patterns;
mod period;
mod policy;
mod preflight;
mod request;
mod rule;
mod share;
mod source;
mod traffic;
mod warnings;
mod written_key;

pub use adjustments::{Adjusted, AdjustmentBook, MAX_ADJUSTMENTS, Resolved, Stamping};
pub use amount::unused_amounts;
pub use batch::{Calls, MAX_BATCH_CALLS, UNCOUNTABLE, calls_in_long_body};
pub use body::MAX_BODY_BYTES;
pub use buckets::Buckets;
pub use built_in::{SENT_LIMIT_PERIODS, SENT_LIMIT_WINDOW, every};
pub use callers::{CallerList, Pod};
pub use client::X_FORWARDED_FOR;
pub use consumer_set::ConsumerSet;
pub use consumers::{CREDENTIAL_HEADERS, bearer_tokens};
pub use descriptor::{Coverage, DescriptorEntries};
pub use files::{resolve_adjustments, selected_consumers};
pub use fingerprint::{SHARED_KEY, Secret, parse as parse_key, show as show_key};
pub use path::normalise as normalise_path;
pub use period::{NamedPeriod, local_time, period_at, period_named};
pub use policy::Policy;
pub use request::{Request, View};
pub use rule::{Reply, Rule, Skip, limit_spec};
pub use share::{Share, show_tenant, tenant_key};
pub use source::Source;
pub use traffic::Traffic;
pub use warnings::ineffective_settings;
pub use written_key::WrittenKey;

/// What validation should have caught.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("a regex cannot be used ({0}); use fewer or simpler ones")]
    Regex(#[from] headgate_crds::RegexError),
    #[error("a header name cannot be used")]
    Header(#[from] http::header::InvalidHeaderName),
    #[error("a key has no source")]
    NoSource,
}
