//! Why a request was refused, and the reply that says so.

use std::{cell::RefCell, fmt::Write, sync::Arc, time::Duration};

use bytes::Bytes;
use headgate_base::{
    body::Body,
    problem::{self, Problem},
    rpc,
};
use headgate_crds::{Unit, template::Facts};
use headgate_limiter::{LimitId, Refusal as Cause};
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode, header::RETRY_AFTER};
use smallvec::SmallVec;

use super::{
    Entry, Gate,
    entry::{DENIED, Entries},
    headers::{seconds, write_quota_headers},
    own_format::OwnFormat,
};
use crate::policy::{HeaderStyles, Policy};

pub static HEADGATE_REASON: HeaderName = HeaderName::from_static("headgate-reason");
/// Some SDKs would sleep through any `Retry-After`, however long, unless told not to retry.
const LONGEST_SDK_WAIT: u64 = 60;
/// For causes that end at no known time.
const SHORT_WAIT: Duration = Duration::from_secs(1);

/// Everything that the problem body for one exceeded limit depends on. The ID implies the limit's
/// name, unit and period.
type Wording = (LimitId, u64, Reason, StatusCode);

thread_local! {
    /// Caches the last problem body, since a flood is sent the same one repeatedly.
    static LAST_PROBLEM: RefCell<Option<(Wording, Bytes)>> = const { RefCell::new(None) };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    RequestLimited,
    TokenLimited,
    ConcurrencyLimited,
    ShareSpent,
    BudgetExceeded,
    Blocked,
    TooLarge,
    UnknownModel,
    Shed,
    Isolated,
}

impl Reason {
    /// The value of `Headgate-Reason`.
    pub fn name(self) -> &'static str {
        match self {
            Self::RequestLimited => "request_limited",
            Self::TokenLimited => "token_limited",
            Self::ConcurrencyLimited => "concurrency_limited",
            Self::ShareSpent => "share_spent",
            Self::BudgetExceeded => "budget_exceeded",
            Self::Blocked => "blocked",
            Self::TooLarge => "too_large",
            Self::UnknownModel => "unknown_model",
            Self::Shed => "shed",
            Self::Isolated => "isolated",
        }
    }

    fn is_unavailable(self) -> bool {
        matches!(self, Self::Shed | Self::Isolated)
    }
}

pub struct Refusal {
    pub reason: Reason,
    /// `None` if waiting will not help.
    pub retry_after: Option<Duration>,
    /// Every bucket that the request met, broken or not. Boxed, since refusals travel in futures.
    pub entries: Box<Entries>,
    styles: HeaderStyles,
    /// What refused, if no limit did: the `policy/tier` that was shed, or a paused `policy/target`.
    other: Option<String>,
    shed_by: Option<Arc<Policy>>,
}

impl Refusal {
    /// The reason and the wait come from a blocked key if there is one, and otherwise from the
    /// exceeded limit with the longest wait.
    pub fn limited(gate: &Gate, mut entries: Entries, styles: HeaderStyles) -> Self {
        // A tenant that has spent its share is shown 0 remaining: what the limit has left is for
        // other tenants.
        let is_for_others =
            |it: &Entry| it.rule().share.is_some() && judge(it).0 == Reason::ShareSpent;
        entries.iter_mut().filter(|it| is_for_others(it)).for_each(|it| it.reading.remaining = 0);
        let (reason, retry_after) =
            worst(&entries).map_or((Reason::RequestLimited, Some(SHORT_WAIT)), judge);
        let refusal = Self {
            reason,
            retry_after,
            entries: Box::new(entries),
            styles,
            other: None,
            shed_by: None,
        };
        let second = gate.engine.uptime().as_secs();
        for entry in
            refusal.broken().filter(|entry| entry.notes().log.allows(second, gate.log_refusals))
        {
            let (limit, key) = (&entry.rule().name, entry.notes().show(entry.key));
            tracing::info!(limit, key, reason = judge(entry).0.name(), "refused");
        }
        refusal
    }

    pub(super) fn shed(policy: &Arc<Policy>, tier: String) -> Self {
        Self {
            shed_by: Some(policy.clone()),
            ..Self::without_limit(Reason::Shed, tier, SHORT_WAIT)
        }
    }

    /// For an egress target whose provider has asked for a pause.
    pub fn paused(target: String, wait: Duration) -> Self {
        Self::without_limit(Reason::RequestLimited, target, wait)
    }

    fn without_limit(reason: Reason, name: String, wait: Duration) -> Self {
        let (entries, styles) = Default::default();
        Self { reason, retry_after: Some(wait), entries, styles, other: Some(name), shed_by: None }
    }

    pub fn broken(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter().filter(|entry| entry.reading.refusal.is_some())
    }

    /// The limit that gives the reason. `None` for a shed request or a paused target.
    pub fn worst(&self) -> Option<&Entry> {
        worst(&self.entries)
    }

    pub fn status(&self) -> StatusCode {
        let chosen = self.own_format().and_then(OwnFormat::status);
        match self.reason {
            Reason::Shed | Reason::Isolated => StatusCode::SERVICE_UNAVAILABLE,
            Reason::BudgetExceeded => StatusCode::PAYMENT_REQUIRED,
            Reason::UnknownModel => StatusCode::BAD_REQUEST,
            _ => chosen.unwrap_or(StatusCode::TOO_MANY_REQUESTS),
        }
    }

    /// One sentence for the caller, naming the limit and its unit.
    pub fn detail(&self) -> String {
        let Some(entry) = self.worst() else {
            return match self.other.as_ref().filter(|_| self.reason != Reason::Shed) {
                Some(target) => format!("target {target} is paused, as its provider has no room"),
                None => "the service is too busy for this request".into(),
            };
        };
        let rule = entry.rule();
        let (unit, name) = (rule.limit.unit, &rule.name);
        if self.reason == Reason::Blocked {
            return format!("this key is blocked under {name}");
        }
        let noun = match unit {
            Unit::Requests => "requests",
            Unit::Concurrent => "concurrent requests",
            Unit::Tokens => "tokens",
            Unit::InputTokens => "input tokens",
            Unit::OutputTokens => "output tokens",
            Unit::Cost => "in spend",
        };
        let mut detail = String::with_capacity(128);
        let _ = write!(detail, "{name} allows {} {noun}", unit.to_quantity(entry.reading.limit));
        if let Some(per) = rule.limit.per {
            let _ = write!(detail, " per {per}");
        }
        let _ = match self.reason {
            Reason::Isolated => {
                write!(detail, ", and cannot be checked while this pod is cut off from its peers")
            }
            Reason::TooLarge if entry.requested == DENIED && rule.limit.matches_body() => write!(
                detail,
                ", and cannot count the calls in this body; send up to 1 MiB of UTF-8, uncompressed"
            ),
            Reason::TooLarge if entry.reading.limit == 0 => {
                write!(detail, ", so it never admits a request that it matches")
            }
            Reason::TooLarge => write!(
                detail,
                ", and can never admit this request, which needs {}",
                unit.to_quantity(entry.requested)
            ),
            Reason::UnknownModel => write!(
                detail,
                ", and this request's model has no price; add it to the policy's llm.prices"
            ),
            Reason::ShareSpent => write!(detail, ", and this caller's share of that is spent"),
            Reason::BudgetExceeded => write!(detail, ", and too little of that budget is left"),
            _ => Ok(()),
        };
        detail
    }

    pub fn has_own_body(&self) -> bool {
        self.own_format().is_some_and(OwnFormat::has_body)
    }

    /// With the body that the policy gives, or else as a problem.
    pub fn reply(&self) -> Response<Body> {
        let format = self.own_format().filter(|format| format.has_body());
        let own = format.and_then(|it| it.reply(self.status(), &self.facts(&self.detail())));
        let mut response = own.unwrap_or_else(|| self.problem());
        self.write_headers(response.headers_mut());
        response
    }

    /// For an RPC client, which can read no other body.
    pub fn reply_in(&self, protocol: rpc::Protocol) -> Response<Body> {
        let failure = match self.reason.is_unavailable() {
            true => rpc::Failure::Unavailable,
            false => rpc::Failure::ResourceExhausted,
        };
        let is_grpc = protocol.is_grpc();
        let mut response = protocol.error(failure, &self.detail());
        if is_grpc {
            // A negative pushback tells the client not to retry.
            let millis = |wait: Duration| wait.as_nanos().div_ceil(1_000_000).try_into();
            let pushback = self.retry_after.map_or(-1, |wait| millis(wait).unwrap_or(i32::MAX));
            response.headers_mut().insert("grpc-retry-pushback-ms", pushback.into());
        }
        self.write_headers(response.headers_mut());
        response
    }

    /// The headers that go with any body.
    pub fn write_headers(&self, headers: &mut HeaderMap) {
        headers.insert(&HEADGATE_REASON, HeaderValue::from_static(self.reason.name()));
        let wait = self.wait_seconds();
        if let Some(wait) = wait {
            headers.insert(RETRY_AFTER, wait.into());
        }
        if wait.is_none_or(|wait| wait > LONGEST_SDK_WAIT) {
            headers.insert("x-should-retry", HeaderValue::from_static("false"));
        }
        if !self.reason.is_unavailable() {
            write_quota_headers(self.styles, &self.entries, true, headers);
        }
        if let Some(format) = self.own_format().filter(|format| format.has_headers()) {
            format.add_headers(&self.facts(&self.detail()), headers);
        }
    }

    fn wait_seconds(&self) -> Option<u64> {
        self.retry_after.map(|wait| seconds(wait).max(1))
    }

    /// The custom format of the limit that gives the reason, or of the policy that shed the
    /// request.
    fn own_format(&self) -> Option<OwnFormat<'_>> {
        let worst = self.worst();
        let policy = worst.map(|entry| &entry.policy).or(self.shed_by.as_ref())?;
        let limit = worst.and_then(|entry| entry.rule().limit.response.as_ref());
        Some(OwnFormat { policy: &policy.spec.response, limit })
    }

    fn facts<'a>(&'a self, detail: &'a str) -> Facts<'a> {
        let name = self.worst().map(|entry| &entry.rule().name).or(self.other.as_ref());
        Facts {
            reason: self.reason.name(),
            limit: name.map_or("", String::as_str),
            retry_after: self.wait_seconds(),
            detail,
        }
    }

    fn problem(&self) -> Response<Body> {
        let (status, mut broken) = (self.status(), self.broken());
        let json = match (broken.next(), broken.next()) {
            (Some(only), None) if self.reason != Reason::TooLarge => {
                let wording = (only.rule().spec.id, only.reading.limit, self.reason, status);
                LAST_PROBLEM.with_borrow_mut(|last| {
                    last.take_if(|(known, _)| *known != wording);
                    last.get_or_insert_with(|| (wording, self.problem_json())).1.clone()
                })
            }
            _ => self.problem_json(),
        };
        problem::reply(status, json)
    }

    fn problem_json(&self) -> Bytes {
        let (kind, title) = if self.reason.is_unavailable() {
            (
                "https://iana.org/assignments/http-problem-types#temporary-reduced-capacity",
                "Temporarily reduced capacity",
            )
        } else {
            ("https://iana.org/assignments/http-problem-types#quota-exceeded", "Quota exceeded")
        };
        let mut names: SmallVec<&str, 4> = self
            .broken()
            .map(|entry| entry.rule().name.as_str())
            .chain(self.other.as_deref())
            .collect();
        names.dedup();
        let (status, detail) = (self.status().as_u16(), &self.detail());
        Problem { kind, title, status, detail, violated_policies: &names }.to_json()
    }
}

fn worst(entries: &[Entry]) -> Option<&Entry> {
    let broken = entries.iter().filter(|entry| entry.reading.refusal.is_some());
    broken.rev().max_by_key(|entry| {
        let (reason, wait) = judge(entry);
        (reason == Reason::Blocked, wait.unwrap_or(Duration::MAX))
    })
}

/// A broken limit's reason and wait.
fn judge(entry: &Entry) -> (Reason, Option<Duration>) {
    let limit = &entry.rule().limit;
    match entry.reading.refusal {
        Some(Cause::Blocked(wait)) => (Reason::Blocked, Some(wait)),
        _ if limit.unit == Unit::Cost && entry.requested == DENIED => (Reason::UnknownModel, None),
        Some(Cause::RetryAfter(_)) if limit.is_budget() => (Reason::BudgetExceeded, None),
        Some(Cause::RetryAfter(wait)) if limit.share.is_some() => (Reason::ShareSpent, Some(wait)),
        Some(Cause::RetryAfter(wait)) if limit.unit == Unit::Requests => {
            (Reason::RequestLimited, Some(wait))
        }
        Some(Cause::RetryAfter(wait)) if limit.unit == Unit::Concurrent => {
            (Reason::ConcurrencyLimited, Some(wait))
        }
        Some(Cause::RetryAfter(wait)) => (Reason::TokenLimited, Some(wait)),
        Some(Cause::Isolated) => (Reason::Isolated, Some(SHORT_WAIT)),
        Some(Cause::NeverFits) | None => (Reason::TooLarge, None),
    }
}
