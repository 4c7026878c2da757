//! A request, and what one policy makes of it.

use std::{borrow::Cow, cell::OnceCell, net::IpAddr};

use headgate_crds::ConsumerProfile;
use http::{HeaderName, header, request::Parts};
use percent_encoding::percent_decode;
use regex_automata::{Input, PatternID, PatternSet, meta::Regex};
use serde_json::Value;
use smallvec::SmallVec;

use crate::{Calls, Pod, Secret, X_FORWARDED_FOR, body, client::Trust, consumers::Consumers, path};

#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub head: &'a Parts,
    /// The other end of the connection.
    pub peer: IpAddr,
    /// The pod that the call comes from, if a limit reads it and it is known.
    pub caller: Option<&'a Pod>,
    /// Empty unless a limit reads it.
    pub body: &'a [u8],
    /// If the request has a body that is not in `body`, the most calls that it may hold.
    pub unread_calls: Option<u32>,
    pub model: Option<&'a str>,
    /// The egress target being tried.
    pub target: Option<&'a str>,
}

impl<'a> Request<'a> {
    pub fn new(head: &'a Parts, peer: IpAddr) -> Self {
        Self { head, peer, caller: None, body: &[], unread_calls: None, model: None, target: None }
    }
}

/// A header under both its spellings: CGI and its heirs read `x_api_key` as `x-api-key`.
pub(crate) struct Header {
    pub(crate) name: HeaderName,
    alias: Option<HeaderName>,
}

impl Header {
    pub(crate) fn new(name: &str) -> Result<Self, http::header::InvalidHeaderName> {
        let alias =
            if name.contains('-') { name.replace('-', "_") } else { name.replace('_', "-") };
        Ok(Self {
            name: name.parse()?,
            alias: if alias == name { None } else { Some(alias.parse()?) },
        })
    }
}

/// What all of a policy's rules need in order to read a request.
pub(crate) struct Context {
    pub(crate) secret: Secret,
    pub(crate) trust: Trust,
    pub(crate) consumers: Consumers,
    pub(crate) path_patterns: Regex,
}

/// A request as one policy sees it. What is costly to work out is worked out once, when first needed.
pub struct View<'a> {
    pub(crate) context: &'a Context,
    pub(crate) request: &'a Request<'a>,
    pub(crate) claims: Option<&'a Value>,
    paths: OnceCell<path::Spellings<'a>>,
    /// The patterns that fit each spelling of the path, with or without its trailing slash.
    path_hits: OnceCell<SmallVec<PatternSet, 1>>,
    client: OnceCell<IpAddr>,
    consumer: OnceCell<Option<ConsumerProfile>>,
    calls: OnceCell<Calls<'a>>,
}

impl<'a> View<'a> {
    pub(crate) fn new(
        context: &'a Context,
        request: &'a Request<'a>,
        claims: Option<&'a Value>,
    ) -> Self {
        Self {
            context,
            request,
            claims,
            paths: OnceCell::new(),
            path_hits: OnceCell::new(),
            client: OnceCell::new(),
            consumer: OnceCell::new(),
            calls: OnceCell::new(),
        }
    }

    pub fn client(&self) -> IpAddr {
        *self.client.get_or_init(|| {
            self.context.trust.client(self.request.peer, &self.request.head.headers)
        })
    }

    /// Whether the client's address was used, though a proxy that nobody trusts named another.
    pub fn ignored_forwarding(&self) -> bool {
        self.client.get().is_some()
            && !self.context.trust.covers(0, self.request.peer.to_canonical())
            && self.request.head.headers.contains_key(&X_FORWARDED_FOR)
    }

    pub fn consumer(&self) -> Option<&ConsumerProfile> {
        let identify = || self.context.consumers.identify(&self.request.head.headers);
        self.consumer.get_or_init(identify).as_ref()
    }

    pub(crate) fn paths(&self) -> &[Cow<'a, str>] {
        self.paths.get_or_init(|| path::spellings(self.request.head.uri.path()))
    }

    /// For each spelling of the path, whether the policy's path pattern `index` fits it.
    /// All the patterns are tried in one pass.
    pub(crate) fn path_hits(&self, index: usize) -> impl Iterator<Item = bool> {
        let patterns = &self.context.path_patterns;
        let hits = self.path_hits.get_or_init(|| {
            let with_and_without_slash = |path: &Cow<str>| {
                let trimmed = path.strip_suffix('/').filter(|rest| !rest.is_empty());
                let mut hits = PatternSet::new(patterns.pattern_len());
                for path in [&**path].into_iter().chain(trimmed) {
                    patterns.which_overlapping_matches(&Input::new(path), &mut hits);
                }
                hits
            };
            self.paths().iter().map(with_and_without_slash).collect()
        });
        hits.iter().map(move |hits| PatternID::new(index).is_ok_and(|id| hits.contains(id)))
    }

    /// The host of the request's target and of each `Host` header; an app may read any of them.
    pub(crate) fn hosts(&self) -> impl Iterator<Item = String> {
        let head = self.request.head;
        let target = head.uri.authority().map(|authority| authority.as_str().as_bytes());
        let headers = head.headers.get_all(header::HOST).into_iter().map(|value| value.as_bytes());
        target.into_iter().chain(headers).map(path::canonical_host)
    }

    pub(crate) fn header(&self, header: &Header) -> impl Iterator<Item = &'a [u8]> {
        let head = self.request.head;
        // HTTP/2 carries the host in the target.
        let target = head.uri.authority().filter(|_| header.name == header::HOST);
        let values = [Some(&header.name), header.alias.as_ref()]
            .into_iter()
            .flatten()
            .flat_map(|name| head.headers.get_all(name));
        values
            .map(|value| value.as_bytes().trim_ascii())
            .chain(target.map(|authority| authority.as_str().as_bytes()))
    }

    pub fn query(&self, name: &str) -> impl Iterator<Item = Cow<'a, str>> {
        body::form_field(self.request.head.uri.query().unwrap_or_default().as_bytes(), name)
    }

    /// Calls `found` with each value that an app might take for a field of the body, or of the
    /// calls in it.
    pub fn body_field(&self, name: &str, found: &mut impl FnMut(String)) {
        match self.calls() {
            Calls::Batch(calls) => {
                calls.iter().for_each(|call| body::field(call.as_bytes(), name, found))
            }
            _ => body::field(self.request.body, name, found),
        }
    }

    pub fn calls(&self) -> &Calls<'a> {
        self.calls.get_or_init(|| match self.request {
            Request { unread_calls: Some(count), .. } => Calls::Unreadable(*count),
            Request { body, head, .. } => Calls::read(body, &head.headers),
        })
    }

    pub fn cookie(&self, name: &str) -> impl Iterator<Item = Cow<'a, [u8]>> {
        let lines = self.request.head.headers.get_all(header::COOKIE).into_iter();
        lines.flat_map(|line| line.as_bytes().split(|byte| *byte == b';')).filter_map(move |pair| {
            let (found, value) = pair.split_at(pair.iter().position(|byte| *byte == b'=')?);
            let value = value[1..].trim_ascii();
            let unquoted = value
                .strip_prefix(b"\"")
                .and_then(|rest| rest.strip_suffix(b"\""))
                .unwrap_or(value);
            found
                .trim_ascii()
                .eq_ignore_ascii_case(name.as_bytes())
                .then(|| percent_decode(unquoted).into())
        })
    }

    /// The claim's value, or each element of an array claim.
    pub(crate) fn claim(&self, name: &str) -> impl Iterator<Item = Cow<'a, str>> {
        // Names such as `https://example.com/plan` have dots of their own, so the whole name is tried first.
        let claim = self.claims.and_then(|claims| {
            claims
                .get(name)
                .or_else(|| name.split('.').try_fold(claims, |object, part| object.get(part)))
        });
        let values = claim.map_or(&[][..], |claim| {
            claim.as_array().map_or(std::slice::from_ref(claim), Vec::as_slice)
        });
        values
            .iter()
            .filter(|value| !value.is_null())
            .map(|value| value.as_str().map_or_else(|| value.to_string().into(), Cow::from))
    }
}
