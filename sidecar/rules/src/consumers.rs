//! Recognises callers by their API keys.

use std::collections::HashMap;

use aws_lc_rs::digest::{SHA256, digest};
use headgate_crds::Consumer;
use http::{HeaderMap, HeaderName, header::AUTHORIZATION};

/// The headers that a consumer's key may be in. The last has a scheme before it.
pub const CREDENTIAL_HEADERS: [&str; 3] = ["x-api-key", "x-goog-api-key", "authorization"];

static KEY_HEADERS: [HeaderName; 2] = [
    HeaderName::from_static(CREDENTIAL_HEADERS[0]),
    HeaderName::from_static(CREDENTIAL_HEADERS[1]),
];

/// The position of each key's consumer in the spec, by the key's SHA-256.
pub(crate) struct Consumers(HashMap<Vec<u8>, usize>);

impl Consumers {
    pub(crate) fn new(consumers: &[Consumer]) -> Self {
        let digests = consumers.iter().enumerate().flat_map(|(position, consumer)| {
            consumer
                .key_sha256
                .iter()
                .filter_map(move |hex| Some((hex::decode(hex).ok()?, position)))
        });
        Self(digests.collect())
    }

    /// Keys of two consumers in one request identify neither, since the app may read either.
    pub(crate) fn identify(&self, headers: &HeaderMap) -> Option<usize> {
        if self.0.is_empty() {
            return None;
        }
        let plain =
            KEY_HEADERS.iter().flat_map(|name| headers.get_all(name)).map(|value| value.as_bytes());
        let keys = bearer_tokens(headers).chain(plain);
        let mut known = keys.filter_map(|key| self.0.get(digest(&SHA256, key).as_ref()).copied());
        let first = known.next()?;
        known.all(|other| other == first).then_some(first)
    }
}

/// The token of each `Authorization: Bearer` header.
pub fn bearer_tokens(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    headers.get_all(AUTHORIZATION).into_iter().filter_map(|value| {
        let (scheme, token) = split_scheme(value.as_bytes());
        scheme.eq_ignore_ascii_case(b"bearer").then_some(token)
    })
}

/// Splits `Bearer abc` into its two parts. A bare credential has an empty scheme.
pub(crate) fn split_scheme(value: &[u8]) -> (&[u8], &[u8]) {
    let (scheme, credential) =
        value.split_at(value.iter().position(u8::is_ascii_whitespace).unwrap_or(0));
    (scheme, credential.trim_ascii())
}
