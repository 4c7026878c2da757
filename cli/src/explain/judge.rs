//! Judges an HTTP request.
//!
//! The verdict is always the sidecar's own rule. The reasons come from trying the parts of that
//! rule one at a time, each as a limit of its own.

use std::sync::Arc;

use headgate_crds::{KeySource, Limit, Match, PolicySpec, Port};
use headgate_rules::{
    Buckets, Calls, ConsumerSet, MAX_BODY_BYTES, Policy, Request, Rule, SHARED_KEY, Skip, Source,
    UNCOUNTABLE, View, calls_in_long_body,
};
use serde_json::Value;

use super::{
    Candidate,
    http_call::Call,
    report::{KeyPart, Share, Verdict, Verdicts},
    token,
};
use crate::{output, request::source_name};

struct Judge<'a> {
    /// The policy without its limits.
    bare: PolicySpec,
    consumers: Arc<ConsumerSet>,
    request: Request<'a>,
    claims: Option<Value>,
}

pub fn judge(
    call: &Call,
    candidate: &Candidate,
    notes: &mut Vec<String>,
) -> anyhow::Result<Verdicts> {
    let (name, spec) = (&candidate.manifest.name, &candidate.manifest.spec);
    let first_target = spec.egress.iter().flat_map(|egress| &egress.targets).next();
    let mut note = |text: String| notes.push(format!("{name}: {text}."));
    // A sidecar reads a longer body only if it is an LLM call that it meters.
    let has_unread_body = call.body.len() > MAX_BODY_BYTES && call.model.is_none();
    let mut judge = Judge {
        bare: PolicySpec { limits: Vec::new(), ..spec.clone() },
        consumers: candidate.consumers.clone(),
        request: Request {
            caller: call
                .caller
                .as_ref()
                .or((call.egress.is_some() || call.check.is_some()).then_some(&*candidate.pod)),
            body: if has_unread_body { &[] } else { &call.body },
            unread_calls: has_unread_body
                .then(|| calls_in_long_body(&call.body, &call.head.headers)),
            model: call.model.as_deref(),
            target: call.target.as_deref().or(first_target.map(|target| target.name.as_str())),
            ..Request::new(&call.head, call.peer)
        },
        claims: None,
    };
    let policy = judge.compile(spec.limits.clone())?;
    if !policy.covers(call.traffic(spec)) {
        return Ok(Err(what_it_covers(call, spec)));
    }
    if let Some(jwt) = &spec.jwt {
        judge.claims = token::claims(call, jwt, &mut note)?;
    }
    let view = judge.view(&policy);
    let verdicts = policy.own_rules().iter().map(|rule| judge.verdict(rule, &view));
    let verdicts = verdicts.collect::<anyhow::Result<_>>()?;

    if spec.has_consumers() {
        let consumer = view.consumer().map(|it| format!("the consumer {}", it.name()));
        note(format!("the caller is {}", consumer.unwrap_or("no known consumer".into())));
    }
    if judge.request.caller.is_none() && spec.limits.iter().any(Limit::reads_calling_pod) {
        note("the caller is no known pod; name one with --caller".into());
    }
    if let Some(Rule { limit, .. }) = policy.preflight_rule().filter(|it| it.test(&view).is_ok()) {
        let amount = output::amount(limit.limit, limit.unit, limit.per);
        note(format!("a preflight also meets a bucket for its address, of {amount} on each pod"));
    }
    if view.ignored_forwarding() {
        note(format!("X-Forwarded-For is ignored, as {} is not a trusted proxy", call.peer));
    }
    if call.port.is_none() && !spec.ports.is_empty() {
        note(format!("it covers only the ports {}", ports(spec)));
    }
    if let Some(tier) = policy.tier(&view) {
        let is_auto = spec
            .shedding
            .as_ref()
            .is_some_and(|it| it.max_in_flight == headgate_crds::MaxInFlight::Auto);
        let when = match tier.shed_at_percent {
            percent @ 1.. if is_auto => format!("shed before those above {percent}"),
            percent => format!("shed at {percent}%"),
        };
        note(format!("its shedding tier is {}, {when}", tier.name));
    }
    Ok(Ok(verdicts))
}

/// For a policy that does not cover the call.
fn what_it_covers(call: &Call, spec: &PolicySpec) -> String {
    if let Some(check) = &spec.check {
        return match check.forward_auth {
            Some(_) => "it is for an ingress's clients; give the URL that a client calls".into(),
            None => format!("it is for asks, at http://127.0.0.1:4740/_check/{}", check.name),
        };
    }
    match &spec.egress {
        _ if spec.envoy.is_some() => "it is for Envoy's calls; use --descriptor".into(),
        Some(egress) => format!("it is for calls out, to http://127.0.0.1:4740/{}/", egress.name),
        None if call.egress.is_some() || call.check.is_some() => {
            "it is for calls into the pod".into()
        }
        None => format!("it is for the ports {}", ports(spec)),
    }
}

fn ports(spec: &PolicySpec) -> String {
    spec.ports.iter().map(Port::to_string).collect::<Vec<_>>().join(", ")
}

impl Judge<'_> {
    fn verdict(&self, rule: &Rule, view: &View<'_>) -> anyhow::Result<Verdict> {
        let limit = &rule.limit;
        let reasons = match rule.test(view) {
            Ok(buckets) => return self.charged(rule, view, &buckets),
            Err(Skip::Unmatched(_)) => self.misses(&limit.matches)?,
            Err(Skip::Excepted) => self.exceptions(&limit.except)?,
            Err(Skip::Unlabelled) => vec!["the consumer lacks the label that is the key".into()],
            Err(Skip::Preflight) => {
                vec!["it turns on a credential, which a preflight does not carry".into()]
            }
            Err(Skip::OtherTarget) => {
                vec![format!("it is for the targets {}; use --target", limit.targets.join(", "))]
            }
        };
        Ok(Verdict { reasons, ..Verdict::default() })
    }

    fn charged(&self, rule: &Rule, view: &View<'_>, buckets: &Buckets) -> anyhow::Result<Verdict> {
        let request = Request { body: rule.keyed_body(view), ..self.request };
        let key = rule.limit.key.iter().map(|source| self.key_part(source, &request));
        let calls = rule.limit.matches_body().then(|| view.calls());
        let is_batch = matches!(calls, Some(Calls::Batch(_) | Calls::Unreadable(2..)));
        let mut verdict = Verdict::applies(rule, buckets[0], key.collect::<anyhow::Result<_>>()?);
        let own = rule.own_amount(buckets[0], view).filter(|_| verdict.override_limit.is_none());
        verdict.own_limit = own.map(|amount| rule.limit.unit.to_quantity(amount));
        let remarks = [
            (
                rule.limit.limit_from.is_some()
                    && verdict.override_limit.or(verdict.own_limit).is_none(),
                "limitFrom finds no amount, so limit applies",
            ),
            (
                verdict.key.iter().any(|part| !part.present),
                "all requests that lack their key share one bucket",
            ),
            (
                matches!(calls, Some(Calls::Unreadable(_))),
                "the body cannot be read as JSON, or is too long, so it meets the limit",
            ),
            (
                buckets.len() > 1 && !is_batch,
                "the key is sent with several values, so the first, the last and the shared bucket are all charged",
            ),
            (
                rule.limit.charge_on.is_some(),
                "the charge is given back unless the reply is in chargeOn",
            ),
        ];
        verdict.reasons.extend(remarks.iter().filter(|it| it.0).map(|it| it.1.to_owned()));
        if matches!(calls, Some(Calls::Unreadable(UNCOUNTABLE))) && !rule.limit.unit.is_metered() {
            verdict.reasons.push("it may be a batch of any size, so it is refused".into());
        } else if is_batch {
            let calls = buckets.charges().map(|(_, calls)| u64::from(calls)).sum();
            verdict.reasons.push(format!(
                "the batch is charged for {} in {}; the first key is shown",
                output::counted(calls, "call"),
                output::counted(buckets.len() as u64, "bucket")
            ));
        }
        if rule.limit.cost.is_some() {
            verdict.reasons.push(format!("each request takes {}", output::grouped(rule.cost)));
        }
        verdict.share = self.share(rule, view)?;
        if rule.share.as_ref().is_some_and(|share| share.has_several_tenants(view)) {
            let remark = "the tenant is sent with several values, which counts as sending none";
            verdict.reasons.push(remark.into());
        }
        Ok(verdict)
    }

    fn share(&self, rule: &Rule, view: &View<'_>) -> anyhow::Result<Option<Share>> {
        let (Some(compiled), Some(share), Some(spec)) =
            (&rule.share, &rule.limit.share, &rule.spec.share)
        else {
            return Ok(None);
        };
        let weight = spec.weights.iter().find(|(tenant, _)| *tenant == compiled.tenant(view));
        let priority = share.priorities.get(usize::from(compiled.priority(view)));
        let part = |source| {
            let part = self.key_part(source, &self.request)?;
            Ok(match compiled.has_several_tenants(view) {
                true => KeyPart { present: false, value: None, ..part },
                false => part,
            })
        };
        Ok(Some(Share {
            tenant: share.by.iter().map(part).collect::<anyhow::Result<_>>()?,
            weight: weight.map_or(1, |(_, weight)| *weight),
            priority: priority.map(|priority| priority.name.clone()),
        }))
    }

    /// The first source of the `orElse` chain that the request has.
    fn key_part(&self, first: &KeySource, request: &Request<'_>) -> anyhow::Result<KeyPart> {
        for source in first.chain() {
            let key = vec![KeySource { or_else: None, ..source.clone() }];
            let policy = self.compile(vec![Limit { key, ..Limit::default() }])?;
            let (rule, view) = (&policy.rules[0], policy.view(request, self.claims.as_ref()));
            if rule.test(&view).is_ok_and(|buckets| buckets[0] != SHARED_KEY) {
                let value = rule.describe_key(&view);
                return Ok(KeyPart { source: source_name(source), present: true, value });
            }
        }
        let source = first.chain().map(source_name).collect::<Vec<_>>().join(" or ");
        Ok(KeyPart { source, present: false, value: None })
    }

    /// For each entry, the first field that does not fit.
    fn misses(&self, entries: &[Match]) -> anyhow::Result<Vec<String>> {
        let mut reasons = Vec::new();
        for (index, entry) in entries.iter().enumerate() {
            let alone = Limit { matches: vec![entry.clone()], ..Limit::default() };
            if let Err(Skip::Unmatched(field)) = self.test(alone)? {
                let wanted = &serde_json::to_value(entry)?[field];
                reasons.push(format!("match[{index}] needs {field}: {}", flow_style(wanted)));
            }
        }
        Ok(reasons)
    }

    fn exceptions(&self, entries: &[Match]) -> anyhow::Result<Vec<String>> {
        let mut reasons = Vec::new();
        for (index, entry) in entries.iter().enumerate() {
            let alone = Limit { except: vec![entry.clone()], ..Limit::default() };
            if self.test(alone)? == Err(Skip::Excepted) {
                let entry = flow_style(&serde_json::to_value(entry)?);
                reasons.push(format!("except[{index}] fits: {entry}"));
            }
        }
        if reasons.is_empty() {
            reasons.push("except fits each call of the batch that match does".into());
        }
        Ok(reasons)
    }

    fn test(&self, limit: Limit) -> anyhow::Result<Result<Buckets, Skip>> {
        let policy = self.compile(vec![limit])?;
        Ok(policy.rules[0].test(&self.view(&policy)))
    }

    fn compile(&self, limits: Vec<Limit>) -> Result<Policy, headgate_rules::Error> {
        let spec = PolicySpec { limits, ..self.bare.clone() };
        let policy = Policy::new(Source { spec, ..Source::default() })?;
        policy.set_consumers(self.consumers.clone());
        Ok(policy)
    }

    fn view<'a>(&'a self, policy: &'a Policy) -> View<'a> {
        policy.view(&self.request, self.claims.as_ref())
    }
}

/// Part of a policy, much as its author would write it on one line.
fn flow_style(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(items) => {
            format!("[{}]", items.iter().map(flow_style).collect::<Vec<_>>().join(", "))
        }
        Value::Object(fields) => {
            let fields =
                fields.iter().map(|(name, value)| format!("{name}: {}", flow_style(value)));
            format!("{{{}}}", fields.collect::<Vec<_>>().join(", "))
        }
        other => other.to_string(),
    }
}
