//! The crate's behaviour, through its public interface.

mod accounting;
mod estimates;
mod providers;
mod replies;

use http::{HeaderMap, HeaderName};

fn headers(pairs: &[(&'static str, &str)]) -> HeaderMap {
    let value = |value: &str| value.parse().expect("a header value");
    pairs.iter().map(|(name, text)| (HeaderName::from_static(name), value(text))).collect()
}
