//! What each limit needs to know of a request, and whether the log had it. A key that the log
//! lacks or hides would put every caller in one bucket, so it is left out rather than replayed
//! wrongly.

use headgate::access_log::{Fields, Slot, State, is_placeholder, slot};
use headgate_crds::{KeySource, Limit, Match, NamedMatch, PolicySpec, Property, Unit};
use headgate_rules::{CREDENTIAL_HEADERS, Policy, View, X_FORWARDED_FOR};

/// Something that any of some slots supplies.
struct Need {
    /// Its name in `--field`.
    what: String,
    slots: Vec<Slot>,
    reads: Reads,
}

/// Which part of its slot a need reads.
enum Reads {
    /// The value, which a request may lack.
    Value,
    /// A value that every request has, even if the log does not.
    RequiredValue,
    /// Only whether there is a value, which a placeholder tells as well.
    Presence,
    Query(String),
    Cookie(String),
    BodyField(String),
}

#[derive(Default)]
pub struct Needs {
    /// Why no access log could be used to replay the limit.
    impossible: Option<&'static str>,
    /// What a charge needs. Each inner list is an `orElse` chain, of which the first that a request
    /// has is used.
    essential: Vec<Vec<Need>>,
    /// What `match` reads. If the log lacks these, the limit is replayed as if no request had them.
    matches: Vec<Need>,
    /// What `except` reads. If the log lacks these, the replay errs toward refusing.
    exceptions: Vec<Need>,
    /// `X-Forwarded-For`, if it decides the key. A proxy's own log has no need of it.
    forwarding: Option<Need>,
}

/// Something that a limit needs, and that the log does not tell of a request.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Unknown<'a> {
    what: &'a str,
    /// The parameter, cookie or field within that.
    part: Option<&'a str>,
    state: State,
}

/// The requests that a limit could not judge for one reason.
pub struct LeftOut<'a> {
    pub unknown: Unknown<'a>,
    pub requests: u64,
    /// The file and line of the first.
    pub first: String,
}

/// How far the log falls short of what a limit needs.
pub struct Gap {
    pub is_replayed: bool,
    /// Whether the replay shows every request that the limit would have refused.
    pub is_complete: bool,
    pub left_out: u64,
    pub notes: Vec<String>,
}

/// One for each rule. Tells `fields` which headers to read.
pub fn of(policies: &[Policy], fields: &mut Fields) -> Vec<Needs> {
    let mut all = Vec::new();
    for Policy { spec, .. } in policies {
        if trusts_proxies(spec) {
            fields.header(&X_FORWARDED_FOR);
        }
        all.extend(spec.limits.iter().map(|limit| Needs::of(limit, spec, fields)));
    }
    all
}

fn trusts_proxies(spec: &PolicySpec) -> bool {
    spec.trusted_hops > 0 || !spec.trusted_proxies.is_empty()
}

impl Needs {
    fn of(limit: &Limit, spec: &PolicySpec, fields: &mut Fields) -> Self {
        let impossible = if spec.envoy.is_some() {
            Some("it is for Envoy's descriptors, which no log has")
        } else if spec.check.as_ref().is_some_and(|check| check.forward_auth.is_none()) {
            Some("it is for workers' asks, which no access log has")
        } else if spec.egress.is_some() {
            Some("it is for calls out of the pod")
        } else if limit.reads_calling_pod() {
            Some("it turns on the calling pod, which an access log lacks")
        } else if limit.unit.is_metered() {
            Some("it counts tokens or their cost, which an access log lacks")
        } else if limit.charge_on.as_ref().is_some_and(|on| !on.grpc_codes.is_empty()) {
            Some("it is charged by gRPC status, which an access log lacks")
        } else {
            None
        };
        let mut needs = Self { impossible, ..Self::default() };
        for first in limit.key.iter().chain(limit.share.iter().flat_map(|share| &share.by)) {
            let chain = first.chain().filter_map(|source| key_need(source, fields));
            needs.essential.push(chain.collect());
        }
        let own_amounts = limit.limit_from.as_ref().map(|source| match source.jwt_claim {
            Some(_) => &["authorization"][..],
            None => &CREDENTIAL_HEADERS,
        });
        let own_amounts = own_amounts.map(|headers| Need::headers(headers, fields));
        let keys_by_client = needs.essential.iter().flatten().any(|it| it.slots == [slot::CLIENT]);
        if keys_by_client && trusts_proxies(spec) {
            needs.forwarding = Some(Need::headers(&[X_FORWARDED_FOR.as_str()], fields));
        }
        if limit.charge_on.is_some() {
            needs.essential.push(vec![Need::slot("status", slot::STATUS)]);
        }
        if limit.unit == Unit::Concurrent {
            needs
                .essential
                .push(vec![Need::slot("millis", slot::MILLIS).reading(Reads::RequiredValue)]);
        }
        let priorities = limit.share.iter().flat_map(|share| &share.priorities);
        let matches = limit.matches.iter().chain(priorities.flat_map(|it| &it.matches));
        needs.matches = matches.flat_map(|it| match_needs(it, fields)).collect();
        needs.matches.extend(own_amounts);
        needs.exceptions = limit.except.iter().flat_map(|it| match_needs(it, fields)).collect();
        needs
    }

    /// What keeps the replay from telling whether the limit applies to a request.
    pub fn unknown_in_match(&self, states: &[State], view: &View<'_>) -> Option<Unknown<'_>> {
        let mut needs = self.matches.iter().chain(&self.exceptions);
        needs.find_map(|need| need.is_met(states, view).err())
    }

    /// What keeps the replay from charging a request that the limit applies to.
    pub fn unknown_in_charge<'n>(
        &'n self,
        states: &[State],
        view: &View<'_>,
    ) -> Option<Unknown<'n>> {
        let first_used = |chain: &'n [Need]| {
            chain.iter().map(|need| need.is_met(states, view)).find(|is_met| *is_met != Ok(false))
        };
        let in_key = self.essential.iter().find_map(|chain| first_used(chain)?.err());
        in_key.or_else(|| self.forwarding.as_ref()?.is_met(states, view).err())
    }

    /// `seen` says of each slot whether any request had it, and `has_charges` whether the limit
    /// could tell the key of any.
    pub fn gap(&self, seen: &[bool], left_out: &[LeftOut<'_>], has_charges: bool) -> Gap {
        let is_missing = |need: &&Need| !need.slots.iter().any(|slot| seen[*slot]);
        let lacking = self.essential.iter().find(|any| any.iter().all(|need| is_missing(&need)));
        let obstacle = self.impossible.map(String::from).or_else(|| {
            let what = &lacking?.first()?.what;
            Some(format!("the log has no {}; {}", noun(what), fix("a", what)))
        });
        if let Some(obstacle) = obstacle {
            return Gap {
                is_replayed: false,
                is_complete: false,
                left_out: 0,
                notes: vec![obstacle],
            };
        }
        let is_replayed = has_charges || left_out.is_empty();
        let deciding = || self.essential.iter().flatten().chain(&self.matches);
        let missing = deciding().chain(&self.exceptions).filter(is_missing).filter(|_| is_replayed);
        let as_if = |Need { what, .. }: &Need| {
            format!("replayed as if no request had {}; {}", noun(what), fix("a", what))
        };
        let mut notes: Vec<_> = missing.map(as_if).chain(left_out.iter().map(describe)).collect();
        notes.sort();
        notes.dedup();
        Gap {
            is_replayed,
            is_complete: left_out.is_empty() && !deciding().any(|need| is_missing(&need)),
            left_out: left_out.iter().map(|it| it.requests).sum(),
            notes,
        }
    }
}

fn describe(LeftOut { unknown, requests, first }: &LeftOut<'_>) -> String {
    let Unknown { what, part, state } = unknown;
    let subject = part.map_or(noun(what).into(), |part| format!("{part} in the {what}"));
    let cause = match state {
        State::Placeholder => "is a placeholder, such as REDACTED",
        State::Absent => "is not in the log",
        _ if *what == "millis" => "is not a plain number such as 1.5 or 1500, or has no known unit",
        _ => "is not understood",
    };
    let (requests, fix) = (crate::output::counted(*requests, "request"), fix("another", what));
    format!("left out {requests}, from {first} on, whose {subject} {cause}; {fix}")
}

fn noun(what: &str) -> &str {
    if what == "millis" { "duration" } else { what }
}

fn fix(article: &str, what: &str) -> String {
    match what {
        "millis" => "name its field and unit with --field millis=FIELD or seconds=FIELD".into(),
        _ => format!("if {article} field holds it, add --field {what}=FIELD"),
    }
}

impl Need {
    fn slot(what: &str, slot: Slot) -> Self {
        Self { what: what.into(), slots: vec![slot], reads: Reads::Value }
    }

    fn headers(names: &[&str], fields: &mut Fields) -> Self {
        let slots = names.iter().filter_map(|name| Some(fields.header(&name.parse().ok()?)));
        Self { what: names[0].to_lowercase(), slots: slots.collect(), reads: Reads::Value }
    }

    fn reading(self, reads: Reads) -> Self {
        Self { reads, ..self }
    }

    /// Whether the request has a value for it, unless the log does not tell.
    fn is_met(&self, states: &[State], view: &View<'_>) -> Result<bool, Unknown<'_>> {
        let unknown = |part, state| Err(Unknown { what: &self.what, part, state });
        let state = self.slots.iter().map(|slot| states[*slot]).max().unwrap_or(State::Absent);
        let (part, is_hidden) = match &self.reads {
            Reads::Presence => return Ok(state != State::Absent),
            Reads::RequiredValue if state == State::Absent => return unknown(None, state),
            Reads::Value | Reads::RequiredValue => (None, None),
            Reads::Query(name) => {
                (Some(name), view.query(name).next().map(|it| is_placeholder(&it)))
            }
            Reads::Cookie(name) => {
                let value = view.cookie(name).next();
                (Some(name), value.map(|it| str::from_utf8(&it).is_ok_and(is_placeholder)))
            }
            Reads::BodyField(name) => {
                let mut is_hidden = None;
                view.body_field(name, &mut |value| is_hidden = Some(is_placeholder(&value)));
                (Some(name), is_hidden)
            }
        };
        match (is_hidden, state) {
            (Some(true), _) => unknown(part.map(String::as_str), State::Placeholder),
            (Some(false), _) => Ok(true),
            (None, State::Known) => Ok(part.is_none()),
            (None, State::Absent) => Ok(false),
            (None, _) => unknown(None, state),
        }
    }
}

/// `None` for the sources that no log has.
fn key_need(source: &KeySource, fields: &mut Fields) -> Option<Need> {
    let required = |what, slot| Need::slot(what, slot).reading(Reads::RequiredValue);
    Some(match (source, source.from) {
        (KeySource { header: Some(name), .. }, _) => Need::headers(&[name], fields),
        (KeySource { cookie: Some(name), .. }, _) => {
            Need::headers(&["cookie"], fields).reading(Reads::Cookie(name.clone()))
        }
        (KeySource { jwt_claim: Some(_), .. }, _) => Need::headers(&["authorization"], fields),
        (KeySource { body_field: Some(name), .. }, _) => {
            Need::slot("body", slot::BODY).reading(Reads::BodyField(name.clone()))
        }
        (KeySource { query: Some(name), .. }, _) => {
            Need::slot("url", slot::URL).reading(Reads::Query(name.clone()))
        }
        (KeySource { consumer_label: Some(_), .. }, _) | (_, Some(Property::Consumer)) => {
            Need::headers(&CREDENTIAL_HEADERS, fields)
        }
        (_, Some(Property::Path)) => required("url", slot::URL),
        (_, Some(Property::ClientIp)) => required("client", slot::CLIENT),
        (_, Some(Property::Method)) => required("method", slot::METHOD),
        (_, Some(Property::Host)) => Need::headers(&["host"], fields),
        (_, Some(Property::Model)) => Need::slot("model", slot::MODEL),
        _ => return None,
    })
}

fn match_needs(entry: &Match, fields: &mut Fields) -> Vec<Need> {
    let reads = |test: &NamedMatch, value| match (&test.exact, &test.prefix, &test.regex) {
        (None, None, None) => Reads::Presence,
        _ => value,
    };
    let header =
        |it: &NamedMatch| Need::headers(&[&it.name], fields).reading(reads(it, Reads::Value));
    let parameter = |it: &NamedMatch| {
        Need::slot("url", slot::URL).reading(reads(it, Reads::Query(it.name.clone())))
    };
    let mut needs: Vec<_> = entry.headers.iter().map(header).collect();
    needs.extend(entry.query.iter().map(parameter));
    let body_field =
        |it: &NamedMatch| Need::slot("body", slot::BODY).reading(Reads::BodyField(it.name.clone()));
    needs.extend(entry.body.iter().map(body_field));
    let in_headers: [(bool, &[&str]); 3] = [
        (entry.host.is_some(), &["host"]),
        (!entry.jwt_claims.is_empty(), &["authorization"]),
        (!entry.consumer_labels.is_empty() || entry.authenticated.is_some(), &CREDENTIAL_HEADERS),
    ];
    needs.extend(in_headers.iter().filter(|it| it.0).map(|it| Need::headers(it.1, fields)));
    let in_slots = [
        (entry.path.is_some(), "url", slot::URL),
        (!entry.methods.is_empty(), "method", slot::METHOD),
        (!entry.client_cidrs.is_empty() || !entry.callers.is_empty(), "client", slot::CLIENT),
        (entry.model.is_some(), "model", slot::MODEL),
    ];
    needs.extend(in_slots.iter().filter(|it| it.0).map(|it| Need::slot(it.1, it.2)));
    needs
}
