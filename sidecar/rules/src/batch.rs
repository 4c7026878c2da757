//! A body as the calls that it makes: one, or a JSON-RPC batch of several.

use std::fmt;

use http::{
    HeaderMap,
    header::{CONTENT_ENCODING, CONTENT_TYPE},
};
use serde::{
    Deserializer,
    de::{IgnoredAny, SeqAccess, Visitor},
};
use serde_json::value::RawValue;

/// The calls of a longer batch are counted, and not read.
pub const MAX_BATCH_CALLS: usize = 1000;
/// Stands for the number of calls in a body that may be a batch of any size. No limit admits it.
pub const UNCOUNTABLE: u32 = u32::MAX;

pub enum Calls<'a> {
    /// Valid JSON, or nothing for a request without a body.
    One(&'a str),
    Batch(Vec<&'a str>),
    /// Up to this many calls, which may be anything.
    Unreadable(u32),
}

impl<'a> Calls<'a> {
    pub(crate) fn read(body: &'a [u8], headers: &HeaderMap) -> Self {
        if body.is_empty() {
            return Self::One("");
        }
        if !is_plain_text(headers) {
            return Self::Unreadable(UNCOUNTABLE);
        }
        let text = str::from_utf8(body).ok();
        text.and_then(|text| Self::parse(text.trim_start_matches('\u{feff}').trim_ascii()).ok())
            .unwrap_or_else(|| Self::Unreadable(calls_in_invalid_json(body)))
    }

    fn parse(json: &'a str) -> serde_json::Result<Self> {
        if !json.starts_with('[') {
            return serde_json::from_str(json).map(|IgnoredAny| Self::One(json));
        }
        let mut reader = serde_json::Deserializer::from_str(json);
        let calls = reader.deserialize_seq(Split)?;
        reader.end().map(|()| calls)
    }
}

/// The most calls that a body may hold, if it is too long to read and begins with `start`.
pub fn calls_in_long_body(start: &[u8], headers: &HeaderMap) -> u32 {
    if is_plain_text(headers) && !may_begin_array(start) { 1 } else { UNCOUNTABLE }
}

/// An app may accept what is not JSON, such as `NaN` or UTF-16. Each call is still an object.
fn calls_in_invalid_json(body: &[u8]) -> u32 {
    let objects = body.iter().filter(|byte| **byte == b'{').count();
    if may_begin_array(body) { objects.max(1).try_into().unwrap_or(UNCOUNTABLE) } else { 1 }
}

/// Lenient parsers skip byte order marks and comments, and detect UTF-16 by its zero bytes.
fn may_begin_array(start: &[u8]) -> bool {
    let is_skipped = |byte: &u8| byte.is_ascii_whitespace() || !(1..0x80).contains(byte);
    matches!(start.iter().find(|byte| !is_skipped(byte)), None | Some(b'[' | b'/'))
}

/// Whether the app will take the bytes as they are. In UTF-7, other text can pass for valid JSON.
fn is_plain_text(headers: &HeaderMap) -> bool {
    const LIKE_ASCII: [&str; 4] = ["utf-8", "utf8", "us-ascii", "iso-8859-1"];
    let is_like_ascii = |parameter: &str| match parameter.split_once('=') {
        Some((name, charset)) if name.trim().eq_ignore_ascii_case("charset") => {
            LIKE_ASCII.iter().any(|it| charset.trim_matches([' ', '"']).eq_ignore_ascii_case(it))
        }
        _ => true,
    };
    let (mut encodings, mut types) =
        (headers.get_all(CONTENT_ENCODING).iter(), headers.get_all(CONTENT_TYPE).iter());
    encodings.all(|encoding| encoding.as_bytes().eq_ignore_ascii_case(b"identity"))
        && types.all(|kind| kind.to_str().is_ok_and(|kind| kind.split(';').all(is_like_ascii)))
}

struct Split;

impl<'de> Visitor<'de> for Split {
    type Value = Calls<'de>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut array: A) -> Result<Self::Value, A::Error> {
        let (mut calls, mut count) = (Vec::new(), 0u32);
        while let Some(call) = array.next_element::<&RawValue>()? {
            count = count.saturating_add(1);
            if calls.len() < MAX_BATCH_CALLS {
                calls.push(call.get());
            }
        }
        Ok(match calls.len() {
            0 => Calls::One(""),
            kept if kept < count as usize => Calls::Unreadable(count),
            _ => Calls::Batch(calls),
        })
    }
}
