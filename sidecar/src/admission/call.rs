//! The admission steps of an HTTP request, inbound or egress.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    net::IpAddr,
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use headgate_base::{body::Body, rpc};
use headgate_limiter::TenantId;
use headgate_llm::Estimate;
use headgate_rules::{Request, SHARED_KEY, Traffic};
use http::{Response, request::Parts};
use hyper::body::Body as _;

use super::{
    Admitted, Entry, Gate, Payload, Permit, Reason, Refusal, Rejection, Seat, cors,
    covering::Covering,
    entry::DENIED,
    keyed_body::{self, KeyedBody},
    meter::{self, Caller, Charges, Metered},
    read_ahead::read_ahead,
    shedding::{self, Place},
};
use crate::policy::Policy;

/// A request, and what has been learnt of it. A front calls [`Self::examine`], then [`Self::admit`].
pub struct Call<'a> {
    pub head: Parts,
    /// How many requests it counts as.
    pub count: u64,
    pub(super) covering: Covering,
    context: meter::Context<'a>,
    /// `None` unless something needs the request's model or size.
    metered: Option<Box<Metered>>,
    /// The body is read only if a limit reads its fields.
    keyed_body: KeyedBody,
    /// The size of the body, if it is in memory.
    held_bytes: usize,
}

/// A request that was not shed, and whose facts are all known. Only this can be admitted.
pub struct Examined {
    body: Body,
    place: Place,
}

impl Examined {
    pub fn body(&self) -> &Body {
        &self.body
    }
}

impl<'a> Call<'a> {
    pub fn new(
        gate: &'static Gate,
        traffic: Traffic<'_>,
        peer: IpAddr,
        head: Parts,
        context: meter::Context<'a>,
    ) -> Self {
        let covering = Covering::select(gate, traffic, peer);
        Self {
            head,
            count: 1,
            covering,
            context,
            metered: None,
            keyed_body: KeyedBody::default(),
            held_bytes: 0,
        }
    }

    /// Identifies the caller, sheds, and only then reads what the limits need of the body.
    pub async fn examine(&mut self, mut body: Body) -> Result<Examined, Rejection> {
        let Self { head, covering, context, .. } = self;
        covering.identify(&head.headers).await;
        let place = shedding::take_place(covering, head)?;
        // Both body reads are boxed, so that a request which needs neither has a small future.
        if let Some(need) = context.need(covering, head) {
            let metered;
            (metered, body) = Box::pin(meter::intake(covering, head, body, *context, need)).await?;
            self.metered = metered.map(Box::new);
        }
        // A framed RPC body is neither JSON nor a form, and waiting for its end would stall a
        // stream.
        if let Some(need) = covering.needs(head, |_, rule| rule.reads_body)
            && !rpc::Protocol::of(head).is_some_and(|protocol| protocol.is_framed())
        {
            let read = keyed_body::read(covering.gate, &head.headers, body, need);
            (self.keyed_body, body) = Box::pin(read).await?;
        } else {
            self.keyed_body = KeyedBody::unread(!body.is_end_stream());
        }
        Ok(self.examined(body, place))
    }

    /// Reads the body into memory, so that it can be sent again, if it is within `cap` and comes
    /// in time.
    pub async fn buffer(
        &mut self,
        examined: Examined,
        cap: usize,
        patience: Duration,
    ) -> Result<Examined, Rejection> {
        let read = Box::pin(read_ahead(self.covering.gate, examined.body, cap, patience)).await;
        Ok(self.examined(read.map_err(|_| Rejection::broken_body())?.body, examined.place))
    }

    fn examined(&mut self, body: Body, place: Place) -> Examined {
        self.held_bytes = if let Body::Bytes(whole) = &body { whole.len() } else { 0 };
        Examined { body, place }
    }

    /// Charges the limits that do not depend on an egress target. Returns the body to forward.
    pub async fn admit(&mut self, examined: Examined) -> Result<(Admitted, Payload), Rejection> {
        let permit = self.charge(None, true).await?;
        let is_needed = |policy: &Arc<Policy>| {
            policy.rules.iter().any(|rule| rule.is_per_target && rule.reads_body)
        };
        if !self.keyed_body.whole.is_empty() && !self.covering.policies().any(is_needed) {
            self.keyed_body.whole = Bytes::new();
        }
        let charges = self.metered.as_ref().map(|metered| metered.charges.clone());
        let edit = self.metered.as_mut().and_then(|metered| metered.edit.take());
        let edit = edit.map(|edit| (edit, self.model().map(str::to_owned)));
        let payload = Payload::new(self.covering.gate, examined.body, edit);
        Ok((Admitted::new(permit, examined.place, charges), payload))
    }

    /// Charges the limits of one egress target, for a call that has been admitted.
    pub async fn admit_to(&self, target: &str, may_wait: bool) -> Result<Permit, Refusal> {
        self.charge(Some(target), may_wait).await
    }

    /// The reply to a request that goes no further, in the shape of the caller's own API.
    pub fn reject(&self, rejection: impl Into<Rejection>) -> Response<Body> {
        let is_batch_file = self.metered.as_ref().is_some_and(|it| it.charges.is_batch_file());
        let rejection = match rejection.into() {
            // The refusal's own words would blame a missing price.
            Rejection::Refused(refusal)
                if is_batch_file && refusal.reason == Reason::UnknownModel =>
            {
                let detail = "a batch in a file has no known cost, so a budget cannot admit it; \
                              list its calls in the request, or set llm.onUnknown: Allow";
                Rejection::denied(refusal.reason, refusal.status(), detail)
            }
            rejection => rejection,
        };
        let mut response = match (&rejection, rpc::Protocol::of(&self.head)) {
            (Rejection::Refused(refusal), Some(protocol)) => refusal.reply_in(protocol),
            (Rejection::Refused(refusal), None) if refusal.has_own_body() => refusal.reply(),
            _ => Caller::of(&self.covering, &self.head, self.context).reject(&rejection),
        };
        cors::allow(&self.covering, &self.head.headers, response.headers_mut());
        response
    }

    pub fn model(&self) -> Option<&str> {
        self.metered.as_ref()?.charges.call.model.as_deref()
    }

    pub fn estimate(&self) -> Estimate {
        self.metered.as_ref().map(|metered| metered.estimate).unwrap_or_default()
    }

    /// The longest that an enforcing limit which may apply would hold the request.
    pub fn longest_delay(&self) -> Duration {
        self.covering.longest_delay(&self.head)
    }

    /// Reserves memory for the body while the call waits, unless `tenant` already holds its share.
    pub fn seat(&self, tenant: impl Hash) -> Option<Seat<'static>> {
        let (gate, mut hasher) = (self.covering.gate, DefaultHasher::new());
        tenant.hash(&mut hasher);
        gate.waiting_room.seat(&gate.process.memory, hasher.finish(), self.held_bytes)
    }

    async fn charge(&self, target: Option<&str>, may_wait: bool) -> Result<Permit, Refusal> {
        let (body, model) = (&self.keyed_body.whole[..], self.model());
        let unread_calls = self.keyed_body.unread_calls;
        let request =
            Request { body, unread_calls, model, target, ..self.covering.request(&self.head) };
        let charges = self.metered.as_ref().map(|metered| &*metered.charges);
        let entries = self.covering.entries(&request, self.count, charges);
        let holds_body_in_queue =
            may_wait && self.held_bytes > 0 && entries.iter().any(Entry::may_queue);
        let seat = holds_body_in_queue.then(|| {
            let names = entries.iter().map(|entry| (entry.key, entry.tenant));
            self.seat(names.filter(|name| *name != (SHARED_KEY, TenantId(0))).collect::<Vec<_>>())
        });
        let may_wait = may_wait && seat.as_ref().is_none_or(Option::is_some);
        let permit = self
            .covering
            .charge(entries, may_wait, |entries| self.name_keys(&request, entries))
            .await?;
        charges.inspect(|charges| note_denials(charges, &permit.entries));
        Ok(permit)
    }

    fn name_keys(&self, request: &Request<'_>, entries: &[Entry]) {
        // A rule has several entries for a batch, or when its key was sent twice. Only the first
        // entry's key is named.
        let by_rule = entries.chunk_by(|a, b| a.rule().spec.id == b.rule().spec.id);
        for entry in by_rule.map(|same| &same[0]) {
            let (rule, notes) = (entry.rule(), entry.notes());
            let is_its_policy = |policy: &_| std::ptr::eq(policy, Arc::as_ptr(&entry.policy));
            let view = || Some(self.covering.views(request, is_its_policy).next()?.1);
            if rule.has_public_key {
                let describe = || rule.describe_key(&view()?);
                notes.remember(entry.key, &entry.reading, describe);
                if entry.is_in_ledger() && entries.iter().all(|it| it.reading.refusal.is_none()) {
                    entry.name_in_ledger(self.covering.gate, describe);
                }
            }
            if let Some(share) = rule.share.as_ref().filter(|it| it.has_public_tenants()) {
                notes.remember_name(headgate_rules::tenant_key(entry.tenant), || {
                    share.describe_tenant(&view()?)
                });
            }
        }
    }
}

/// Counts the LLM calls that a dry-run limit would refuse however much quota were left, by reason.
fn note_denials(charges: &Charges, entries: &[Entry]) {
    for entry in entries.iter().filter(|entry| entry.rule().spec.dry_run) {
        let denial =
            (entry.requested == DENIED).then(|| charges.denial(&entry.policy, entry.rule()));
        let reason = match denial.flatten() {
            Some(denial) => denial.name(),
            None if entry.requested
                > entry.rule().capacity(entry.key, entry.amount).max(entry.reading.limit) =>
            {
                "CallTooLarge"
            }
            None => continue,
        };
        *entry.notes().would_deny.lock().entry(reason).or_default() += 1;
    }
}
