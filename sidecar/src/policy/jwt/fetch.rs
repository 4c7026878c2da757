//! Fetches an issuer's JWKS.

use std::time::Duration;

use bytes::Bytes;
use headgate_base::body::BoxError;
use http::{StatusCode, Uri, header::LOCATION};
use http_body_util::{BodyExt, Limited};

use super::BadKeySet;
use crate::https;

const MAX_JWKS_BYTES: usize = 1 << 20;
const MAX_REDIRECTS: usize = 5;
/// For all the redirects together.
const TIMEOUT: Duration = Duration::from_secs(10);

/// None of these repeats a URL, which may hold a secret.
#[derive(Debug, thiserror::Error)]
pub enum Unfetched {
    #[error("jwksUrl is not a URL")]
    Url(#[from] http::uri::InvalidUri),
    #[error(transparent)]
    Client(#[from] https::Error),
    #[error("it did not answer in {} s", TIMEOUT.as_secs())]
    TooSlow,
    #[error(transparent)]
    Request(#[from] hyper_util::client::legacy::Error),
    #[error("it answered {0}")]
    Status(StatusCode),
    #[error("it redirects more than {MAX_REDIRECTS} times")]
    TooManyRedirects,
    #[error("it redirects from https to http, where anyone on the way could replace the keys")]
    Downgrade,
    #[error("it redirects to something that is not an http or https URL")]
    BadRedirect,
    #[error("its reply broke off, or is over {} MiB", MAX_JWKS_BYTES >> 20)]
    Body(#[source] BoxError),
    #[error(transparent)]
    Keys(#[from] BadKeySet),
}

pub struct KeySource {
    pub(super) url: Uri,
    client: https::Client,
}

impl KeySource {
    pub fn new(url: &str) -> Result<Self, Unfetched> {
        Ok(Self { url: url.parse()?, client: https::client(None)? })
    }

    pub async fn fetch(&self) -> Result<Bytes, Unfetched> {
        tokio::time::timeout(TIMEOUT, self.follow()).await.map_err(|_| Unfetched::TooSlow)?
    }

    async fn follow(&self) -> Result<Bytes, Unfetched> {
        let mut url = self.url.clone();
        for _ in 0..=MAX_REDIRECTS {
            let (head, body) = self.client.get(url.clone()).await?.into_parts();
            match (head.status.as_u16(), head.headers.get(LOCATION)) {
                (200..=299, _) => {
                    let body = Limited::new(body, MAX_JWKS_BYTES).collect().await;
                    return Ok(body.map_err(Unfetched::Body)?.to_bytes());
                }
                (301..=303 | 307 | 308, Some(location)) => {
                    url = redirect(&url, location.to_str().map_err(|_| Unfetched::BadRedirect)?)?;
                }
                _ => return Err(Unfetched::Status(head.status)),
            }
        }
        Err(Unfetched::TooManyRedirects)
    }
}

fn redirect(from: &Uri, location: &str) -> Result<Uri, Unfetched> {
    let to = https::resolve(from, location).ok_or(Unfetched::BadRedirect)?;
    match (from.scheme_str(), to.scheme_str()) {
        (Some("https"), Some("http")) => Err(Unfetched::Downgrade),
        _ => Ok(to),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_redirect_may_be_relative_and_never_leaves_https() {
        let from = Uri::from_static("https://a.example/realm/keys?v=1");
        for (location, expected) in [
            ("https://b.example/k", "https://b.example/k"),
            ("//b.example/k", "https://b.example/k"),
            ("/k?at=1:2", "https://a.example/k?at=1:2"),
            ("keys/", "https://a.example/realm/keys/"),
            ("?v=2", "https://a.example/realm/keys?v=2"),
        ] {
            assert_eq!(redirect(&from, location).unwrap(), expected);
        }
        for location in ["http://a.example/k", "HTTP://a.example/k"] {
            assert!(matches!(redirect(&from, location), Err(Unfetched::Downgrade)), "{location}");
        }
        for location in ["ftp://a.example/k", "file:///k", "a.example:80", "/a b"] {
            assert!(matches!(redirect(&from, location), Err(Unfetched::BadRedirect)), "{location}");
        }
    }
}
