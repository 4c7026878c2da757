//! Calls out of the pod. The app calls `/NAME/PATH`, and `PATH` goes to one of that name's targets.

mod attempt;
mod aws;
mod call;
mod choice;
mod client;
mod counts;
mod credentials;
mod links;
mod pauses;
mod retry;
mod route;

use std::{
    collections::BTreeMap,
    convert::Infallible,
    net::IpAddr,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use arc_swap::ArcSwap;
use headgate_base::{body::Body, problem};
use headgate_proxy::{Exchange, Handler, Verdict};
use http::{
    HeaderMap, HeaderName, Method, Request, Response, StatusCode, Uri,
    header::{CONNECTION, HOST, TE, UPGRADE},
};
use percent_encoding::percent_decode_str;

use self::route::Route;
use crate::{admission::Gate, policy::Policy};

const HOP_BY_HOP: [&str; 7] = [
    "connection",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "transfer-encoding",
    "upgrade",
];

/// The egress routes in force, by name.
pub struct Egress {
    gate: &'static Gate,
    shared: route::Shared,
    routes: ArcSwap<BTreeMap<String, Arc<Route>>>,
}

impl Egress {
    pub fn new(gate: &'static Gate) -> Self {
        Self { gate, shared: route::Shared::new(&gate.process.memory), routes: ArcSwap::default() }
    }

    /// Gets all of the pod's policies, in order of precedence, whenever any changes.
    pub fn configure(&self, policies: &[Arc<Policy>]) {
        let (old, mut routes) = (self.routes.load(), BTreeMap::new());
        for policy in policies {
            let Some(spec) = policy.spec.egress.as_ref().filter(|spec| !spec.targets.is_empty())
            else {
                continue;
            };
            let previous = old.get(&spec.name).map(Arc::as_ref);
            (routes.entry(spec.name.clone()))
                .or_insert_with(|| Arc::new(Route::new(policy, spec, previous, &self.shared)));
        }
        self.routes.store(Arc::new(routes));
    }
}

impl Handler for &'static Egress {
    type Guard = Infallible;

    async fn admit(self, call: &Exchange, request: Request<Body>) -> Verdict<Infallible> {
        // Any call may hold a slot or a reservation of tokens.
        call.holds_capacity.store(true, Relaxed);
        Verdict::Answer(exchange(self, call.peer, request).await)
    }
}

async fn exchange(egress: &'static Egress, peer: IpAddr, request: Request<Body>) -> Response<Body> {
    let (mut head, body) = request.into_parts();
    let wants_websocket = head
        .headers
        .get(UPGRADE)
        .is_some_and(|to| to.as_bytes().eq_ignore_ascii_case(b"websocket"));
    // A reply to TRACE would show the app the target's credential.
    if wants_websocket || matches!(head.method, Method::CONNECT | Method::TRACE) {
        let detail = "egress carries no WebSocket, CONNECT or TRACE; set it as the client's base \
                      URL, not as its proxy, and use plain HTTP calls";
        return problem::plain(StatusCode::NOT_IMPLEMENTED, detail);
    }
    let routes = egress.routes.load_full();
    let Some((route, rest)) =
        split_name(&head.uri).and_then(|(name, rest)| Some((routes.get(name)?, rest)))
    else {
        let names = routes.keys().map(String::as_str).collect::<Vec<_>>().join(", ");
        let detail = format!("the path must start with an egress name; this pod has [{names}]");
        return problem::plain(StatusCode::NOT_FOUND, &detail);
    };
    if climbs(rest.path()) {
        return problem::plain(StatusCode::BAD_REQUEST, "the path has a `..` segment; remove it");
    }
    // HTTP/2 has no `Host`, and a link back through the sidecar needs it.
    if let Some(Ok(host)) = head.uri.authority().map(|host| host.as_str().parse()) {
        head.headers.insert(HOST, host);
    }
    head.uri = rest;
    call::serve(egress.gate, route, peer, head, body).await
}

/// The first segment, and the rest of the path with its query.
fn split_name(uri: &Uri) -> Option<(&str, Uri)> {
    let whole = uri.path_and_query()?.as_str().strip_prefix('/')?;
    let (name, rest) = whole.split_at(whole.find(['/', '?']).unwrap_or(whole.len()));
    let rest = format!("/{}", rest.strip_prefix('/').unwrap_or(rest));
    Some((name, Uri::builder().path_and_query(rest).build().ok()?))
}

/// Whether the path could take a target's credential outside the target's base path.
fn climbs(path: &str) -> bool {
    let path = percent_decode_str(path).decode_utf8_lossy();
    path.split(['/', '\\']).any(|segment| segment.split(';').next() == Some(".."))
}

/// Removes the headers that concern only one connection.
fn strip_hop_by_hop(headers: &mut HeaderMap) {
    let lines = headers.get_all(CONNECTION).iter().filter_map(|value| value.to_str().ok());
    let listed =
        lines.flat_map(|names| names.split(',')).filter_map(|name| name.trim().parse().ok());
    let fixed = headers.keys().filter(|name| HOP_BY_HOP.contains(&name.as_str())).cloned();
    let names: Vec<HeaderName> = fixed.chain(listed).collect();
    // gRPC servers insist on `TE: trailers`.
    let te = headers.remove(TE).filter(|value| value == "trailers");
    for name in names {
        headers.remove(name);
    }
    headers.extend(te.map(|te| (TE, te)));
}
