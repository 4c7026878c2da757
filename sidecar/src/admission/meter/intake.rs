//! Reads a request far enough to know its model and its size.

use std::{borrow::Cow, sync::Arc, time::Duration};

use headgate_base::{body::Body, problem};
use headgate_crds::{OnUnknown, Tokenizer};
use headgate_llm::{Call, Encoding, Estimate, Route, Undecodable, Work};
use headgate_rules::{Rule, normalise_path};
use http::{
    HeaderMap, HeaderValue, Method, StatusCode,
    header::{ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_TYPE, UPGRADE},
    request::Parts,
};
use hyper::body::Body as _;
use smallvec::SmallVec;

use super::{
    Charges, Metered,
    charges::{Account, Unknown, settings},
    inspect::{Findings, Job, MAX_BODY_BYTES, Unread},
};
use crate::{
    admission::{
        Reason, Rejection,
        covering::{Covering, Need},
        read_ahead::{End, hold, read_for},
    },
    policy::Policy,
};

/// Headers that carry a digest of the body. The server would refuse a body that the sidecar
/// changed.
const BODY_DIGESTS: [&str; 4] = ["content-digest", "content-md5", "digest", "repr-digest"];

/// Enough for the largest body at 10 Mbit/s.
const BODY_TIMEOUT: Duration = Duration::from_secs(30);

/// A longer segment of a path is taken for an ID.
const MAX_ENDPOINT_BYTES: usize = 24;

/// What egress adds to a request.
#[derive(Clone, Copy, Default)]
pub struct Context<'a> {
    /// What the target will see in front of the request's path. `None` for a call into the pod.
    pub base_path: Option<&'a str>,
    /// The policy whose `llm` settings apply to policies that have none of their own.
    pub inherited: Option<&'a Arc<Policy>>,
    /// The model or the size is needed to pick a target, whatever the limits need.
    pub routes_by_call: bool,
    /// Provider pauses are kept by model, so the model is read if possible. That alone never delays
    /// or refuses a call.
    pub pauses_by_model: bool,
}

impl Context<'_> {
    /// Whether the request's model or size may be needed.
    pub(in crate::admission) fn need(&self, covering: &Covering, head: &Parts) -> Option<Need> {
        if self.routes_by_call {
            return Some(Need { is_enforced: true });
        }
        covering.needs(head, |_, rule| rule.reads_llm_call).or_else(|| {
            let is_wanted = self.pauses_by_model
                && head.method == Method::POST
                && Route::of(&self.path(head)).api.must_be_readable();
            is_wanted.then_some(Need { is_enforced: false })
        })
    }

    /// The path as the server will read it.
    pub(super) fn path<'h>(&self, head: &'h Parts) -> Cow<'h, str> {
        let path = normalise_path(head.uri.path());
        match self.base_path {
            Some(base) => [base, &path].concat().into(),
            None => path,
        }
    }
}

/// Returns the metered call, or `None` if it spends no tokens, and the body to forward. Under an
/// enforcing token or cost limit, it also makes the request ask for an uncompressed reply that
/// reports usage.
pub(in crate::admission) async fn intake(
    covering: &Covering,
    head: &mut Parts,
    body: Body,
    context: Context<'_>,
    need: Need,
) -> Result<(Option<Metered>, Body), Rejection> {
    let path = context.path(head);
    let (route, endpoint) = (Route::of(&path), endpoint(&path));
    let mut intake = Intake {
        covering,
        context,
        charges: Charges {
            call: route.clone().into(),
            endpoint,
            unread: None,
            accounts: SmallVec::new(),
            inherited: context.inherited.cloned(),
        },
    };
    if head.method == Method::POST && !problem::is_grpc(&head.headers) {
        return intake.read(route, need, head, body).await.map(|(call, body)| (Some(call), body));
    }
    if !head.headers.contains_key(UPGRADE) || !Route::generates_over_websocket(&path) {
        return Ok((None, body));
    }
    intake.give_up(
        head,
        Unknown::WebSocket,
        "tokens cannot be counted over a WebSocket; use HTTP",
    )?;
    let charges = intake.charges.into();
    Ok((Some(Metered { estimate: Estimate::default(), charges, edit: None }), body))
}

struct Intake<'a> {
    covering: &'a Covering,
    context: Context<'a>,
    charges: Charges,
}

impl Intake<'_> {
    async fn read(
        mut self,
        route: Route,
        need: Need,
        head: &mut Parts,
        body: Body,
    ) -> Result<(Metered, Body), Rejection> {
        let (covering, inherited) = (self.covering, self.context.inherited);
        let metering = covering.needs(head, |_, rule| is_metered(rule));
        let metering = metering.filter(|_| route.api.work != Work::Free);
        let is_sealed = BODY_DIGESTS.iter().any(|name| head.headers.contains_key(*name));
        let may_edit = !is_sealed && metering.is_some_and(|need| need.is_enforced);
        let policies = || {
            let policies = covering.policies().filter(|_| metering.is_some());
            policies.filter(|policy| policy.rules.iter().any(is_metered))
        };
        let mut tokenizers = SmallVec::<Tokenizer, 2>::new();
        for tokenizer in policies().map(|policy| settings(policy, inherited).tokenizer) {
            if !tokenizers.contains(&tokenizer) {
                tokenizers.push(tokenizer);
            }
        }
        if tokenizers.is_empty() && self.context.routes_by_call {
            tokenizers.push(Tokenizer::Fast);
        }

        let encoding = Encoding::of(&head.headers);
        let job = Job { route, encoding, tokenizers: tokenizers.clone(), may_edit };
        let (Findings { call, estimates, edit, decoded }, mut body) =
            self.examine(job, need, head, body).await?;
        if call.api.work == Work::Batch && call.batch.is_empty() && self.charges.unread.is_none() {
            self.charges.unread = Some(Unknown::BatchFile);
        }
        let estimate_by = |wanted: Tokenizer| {
            estimates[tokenizers.iter().position(|known| *known == wanted).unwrap_or_default()]
        };
        let accounts = policies().map(|policy| Account {
            estimate: estimate_by(settings(policy, inherited).tokenizer),
            policy: policy.clone(),
        });
        let charges = Charges { call, accounts: accounts.collect(), ..self.charges }.into();
        if may_edit {
            head.headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        }
        if let Some(decoded) = decoded {
            head.headers.remove(CONTENT_ENCODING);
            body = hold(&covering.gate.process.memory, decoded).into();
        }
        // A body with trailers is passed on as it came.
        let edit = edit.filter(|_| matches!(body, Body::Bytes(_)));
        Ok((
            Metered { estimate: estimates.first().copied().unwrap_or_default(), charges, edit },
            body,
        ))
    }

    async fn examine(
        &mut self,
        job: Job,
        need: Need,
        head: &Parts,
        body: Body,
    ) -> Result<(Findings, Body), Rejection> {
        let (api, gate, count) = (job.route.api, self.covering.gate, job.tokenizers.len());
        let guess = |call: &Call, length| Findings {
            call: call.clone(),
            estimates: smallvec::from_elem(Estimate::from_length(api, length), count),
            edit: None,
            decoded: None,
        };
        // An upload that is not to a model is not held in memory, and is no prompt.
        if matches!(api.work, Work::Free | Work::Unknown) && !may_be_json(&head.headers) {
            return Ok((guess(&self.charges.call, 0), body));
        }
        let declared_length = body.size_hint().lower();
        let read = read_for(need, gate, body, MAX_BODY_BYTES, BODY_TIMEOUT).await?;
        let length = declared_length.max(read.start.len() as u64);
        let findings = match read.end {
            End::Whole => job.run(gate, read.start).await,
            End::TooLarge => Err(Unread::TooLarge),
            End::TooSlow | End::NoRoom => Err(Unread::Skipped),
        };
        let why = match findings {
            Ok(findings) => return Ok((findings, read.body)),
            Err(why) => why,
        };
        let unknown = match why {
            _ if !api.must_be_readable() => Unknown::Excused,
            Unread::Skipped => Unknown::Excused,
            Unread::TooLarge | Unread::Undecodable(Undecodable::TooLarge(_)) => {
                Unknown::BodyTooLarge
            }
            Unread::Undecodable(Undecodable::Unsupported) => Unknown::UnsupportedEncoding,
            _ => Unknown::UnreadableBody,
        };
        self.give_up(head, unknown, &why.to_string())?;
        Ok((guess(&self.charges.call, length), read.body))
    }

    /// Notes that the call cannot be read. Fails if an enforcing limit does not let such calls by.
    fn give_up(&mut self, head: &Parts, why: Unknown, detail: &str) -> Result<(), Rejection> {
        self.charges.unread = Some(why);
        let denies = |policy: &Policy, rule: &Rule| {
            why.concerns(rule)
                && settings(policy, self.context.inherited).on_unknown == OnUnknown::Deny
        };
        if !self.covering.needs(head, denies).is_some_and(|need| need.is_enforced) {
            return Ok(());
        }
        let (reason, status) = match why {
            Unknown::BodyTooLarge => (Reason::TooLarge, StatusCode::PAYLOAD_TOO_LARGE),
            Unknown::UnsupportedEncoding => {
                (Reason::UnknownModel, StatusCode::UNSUPPORTED_MEDIA_TYPE)
            }
            _ => (Reason::UnknownModel, StatusCode::BAD_REQUEST),
        };
        Err(Rejection::denied(reason, status, detail))
    }
}

fn is_metered(rule: &Rule) -> bool {
    rule.limit.unit.is_metered()
}

/// `curl -d` labels JSON as a form, and a browser's `fetch` as plain text.
fn may_be_json(headers: &HeaderMap) -> bool {
    headers.get(CONTENT_TYPE).is_none_or(|kind| {
        let kind = kind.to_str().unwrap_or_default().to_ascii_lowercase();
        ["json", "x-www-form-urlencoded", "text/plain"].iter().any(|word| kind.contains(word))
    })
}

/// The last word of a path, unless it could be an ID or a key.
fn endpoint(path: &str) -> Box<str> {
    let last = path.trim_end_matches('/').rsplit(['/', ':']).next().unwrap_or_default();
    let is_word = last.bytes().all(|byte| byte.is_ascii_alphabetic() || b"-_".contains(&byte));
    if is_word && last.len() <= MAX_ENDPOINT_BYTES { last } else { "*" }.into()
}
