//! Browsers' CORS preflights, which carry none of the credentials of the call that follows.
//!
//! Under a limit that depends on a credential they would all count as one anonymous caller, so they
//! skip it. Anyone can forge a preflight, so they are limited by client address instead.

use headgate_crds::{KeySource, Limit, Match, Mode, PolicySpec, Property, Quantity, Scope};
use http::{
    Method,
    header::{ACCESS_CONTROL_REQUEST_METHOD, CONTENT_LENGTH, COOKIE, ORIGIN, TRANSFER_ENCODING},
};

use crate::{CREDENTIAL_HEADERS, Error, Request, View, built_in::every, request::Header};

/// What each pod allows one address in a second, unless a limit that is skipped allows more.
const LEAST_RATE: u64 = 100;
const GREATEST_RATE: u64 = 1_000_000;
const BURST_SECONDS: u64 = 10;
const BUCKET_NAME: &str = "_preflights";

impl Request<'_> {
    #[inline]
    pub fn is_preflight(&self) -> bool {
        self.head.method == Method::OPTIONS && self.is_bare_cors_request()
    }

    fn is_bare_cors_request(&self) -> bool {
        let headers = &self.head.headers;
        // Check the headers too: a call to the check API has the client's headers, but not its
        // body.
        let has_body = !self.body.is_empty()
            || self.unread_calls.is_some()
            || headers.contains_key(TRANSFER_ENCODING)
            || headers.get(CONTENT_LENGTH).is_some_and(|length| length != "0");
        headers.contains_key(ORIGIN)
            && headers.contains_key(ACCESS_CONTROL_REQUEST_METHOD)
            && !has_body
            && !headers.keys().any(|name| is_credential(name.as_str()))
    }
}

/// How a limit treats preflights.
pub(crate) enum Preflights {
    Meet,
    Skip,
    /// They skip it if they lack one of the headers in its key. A header that they do have, such as
    /// one that an ingress adds, is no credential.
    SkipWithout(Vec<Header>),
    /// The limit applies only to preflights.
    Only,
}

impl Preflights {
    pub(crate) fn under(limit: &Limit, spec: &PolicySpec) -> Result<Self, Error> {
        Ok(match limit {
            _ if limit.name == BUCKET_NAME => Self::Only,
            _ if !may_be_skipped(limit, spec) => Self::Meet,
            _ if needs_what_preflights_lack(limit) => Self::Skip,
            _ => Self::SkipWithout(key_headers(limit).map(Header::new).collect::<Result<_, _>>()?),
        })
    }

    /// Whether the request skips the limit because it is a preflight, or because it is not one.
    #[inline]
    pub(crate) fn spare(&self, view: &View<'_>) -> bool {
        match self {
            Self::Meet => false,
            Self::Only => !view.request.is_preflight(),
            Self::Skip => view.request.is_preflight(),
            Self::SkipWithout(headers) => {
                view.request.is_preflight()
                    && headers.iter().any(|header| view.header(header).all(<[u8]>::is_empty))
            }
        }
    }
}

/// The per-address limit on preflights, if they may skip any of the policy's limits.
///
/// Each pod counts it separately. Behind an ingress that hides addresses all clients share one
/// bucket, whose total rate then grows with the number of pods.
pub(crate) fn bucket(spec: &PolicySpec) -> Option<Limit> {
    let skipped = || spec.limits.iter().filter(|limit| may_be_skipped(limit, spec));
    let per_second = |limit: &Limit| match limit.per.filter(|_| !limit.unit.is_metered()) {
        Some(per) => (limit.limit.whole() as f64 / per.nominal().as_secs_f64()) as u64,
        None => 0,
    };
    let rate = skipped().map(per_second).max()?.clamp(LEAST_RATE, GREATEST_RATE);
    Some(Limit {
        name: BUCKET_NAME.into(),
        key: vec![KeySource { from: Some(Property::ClientIp), ..KeySource::default() }],
        limit: Quantity::from_whole(rate),
        burst: Some(Quantity::from_whole(rate * BURST_SECONDS)),
        per: Some(every(1)),
        scope: Scope::Pod,
        mode: skipped().all(|limit| spec.is_dry_run(limit)).then_some(Mode::DryRun),
        ..Limit::default()
    })
}

fn may_be_skipped(limit: &Limit, spec: &PolicySpec) -> bool {
    let serves_browsers = spec.is_inbound() || spec.is_for_ingress();
    let mut methods = limit.matches.iter().flat_map(|entry| &entry.methods);
    serves_browsers
        && !methods.any(|method| method.eq_ignore_ascii_case("OPTIONS"))
        && (needs_what_preflights_lack(limit) || key_headers(limit).next().is_some())
}

fn needs_what_preflights_lack(limit: &Limit) -> bool {
    let in_key = |source: &KeySource| {
        source.cookie.is_some()
            || source.body_field.is_some()
            || source.jwt_claim.is_some()
            || source.consumer_label.is_some()
            || source.from == Some(Property::Consumer)
    };
    let in_match = |entry: &Match| {
        entry.authenticated.is_some()
            || !entry.jwt_claims.is_empty()
            || !entry.consumer_labels.is_empty()
            || entry.headers.iter().any(|header| is_credential(&header.name))
    };
    limit.key.iter().flat_map(KeySource::chain).any(in_key)
        || limit.matches.iter().chain(&limit.except).any(in_match)
}

fn key_headers(limit: &Limit) -> impl Iterator<Item = &str> {
    limit.key.iter().flat_map(KeySource::chain).filter_map(|source| source.header.as_deref())
}

fn is_credential(header: &str) -> bool {
    CREDENTIAL_HEADERS.iter().any(|name| name.eq_ignore_ascii_case(header)) || COOKIE == header
}
