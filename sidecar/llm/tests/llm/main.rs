//! The crate's behaviour, through its public interface.

mod accounting;
mod apis;
mod estimates;
mod json;
mod prices;
mod providers;
mod replies;

use headgate_llm::{APIS, Api, Input, Outcome, UNKNOWN_API, Usage};
use http::{HeaderMap, HeaderName};

fn headers(pairs: &[(&'static str, &str)]) -> HeaderMap {
    let value = |value: &str| value.parse().expect("a header value");
    pairs.iter().map(|(name, text)| (HeaderName::from_static(name), value(text))).collect()
}

fn api(name: &str) -> &'static Api {
    APIS.iter().chain([&UNKNOWN_API]).find(|api| api.name == name).expect("a row of the table")
}

fn usage(fresh: u64, cached: u64, cache_write: u64, output: u64) -> Usage {
    let input = Some(Input { fresh, cached, cache_write });
    Usage { input, output: Some(output), ..Usage::default() }
}

fn used(fresh: u64, cached: u64, cache_write: u64, output: u64) -> Outcome {
    Outcome::Used(usage(fresh, cached, cache_write, output))
}

/// The body in two at every byte, and one byte at a time.
fn splits(body: &[u8]) -> impl Iterator<Item = Vec<&[u8]>> {
    let halves = (0..body.len()).map(|at| vec![&body[..at], &body[at..]]);
    halves.chain([body.chunks(1).collect()])
}

/// One message of an AWS event stream. The checksums, which are not read, are left at zero.
fn frame(kind: &str, payload: &str) -> Vec<u8> {
    let headers = [b"\x0d:message-type\x07\x00", &[kind.len() as u8][..], kind.as_bytes()].concat();
    let lengths = [16 + headers.len() + payload.len(), headers.len(), 0];
    let prelude = lengths.map(|length| (length as u32).to_be_bytes()).concat();
    [&prelude, &headers, payload.as_bytes(), &[0; 4]].concat()
}
