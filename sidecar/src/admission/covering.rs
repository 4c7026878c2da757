//! The policies that cover one call: who its caller is to each, and which of their limits it meets.

use std::{
    net::IpAddr,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use headgate_crds::{Port, mesh::HIDDEN_CALLER};
use headgate_limiter::Charge;
use headgate_rules::{CallerList, Pod, Request, Rule, SHARED_KEY, Traffic, UNCOUNTABLE, View};
use http::{HeaderMap, request::Parts};
use serde_json::Value;
use smallvec::SmallVec;

use super::{
    Entry, Gate, Permit, Refusal,
    entry::{DENIED, Entries},
    meter::Charges,
};
use crate::policy::{HeaderStyles, Policy};

/// The claims of the request's token, if the policy has verified it.
type Claims = Option<Arc<Value>>;

pub struct Covering {
    pub gate: &'static Gate,
    peer: IpAddr,
    /// The calling pod, once something has needed it and if it is known.
    caller: Option<Arc<Pod>>,
    /// Whether a mesh's proxy is sure to have named the caller in its header.
    is_named_by_mesh: bool,
    /// In order of precedence.
    policies: SmallVec<(Arc<Policy>, Claims), 2>,
}

/// Some limit needs more of the request than its head.
#[derive(Clone, Copy)]
pub struct Need {
    /// False if only dry-run limits need it. Those may not delay or change the request.
    pub is_enforced: bool,
}

impl Covering {
    pub fn select(gate: &'static Gate, traffic: Traffic<'_>, peer: IpAddr) -> Self {
        let config = gate.config.load();
        let policies = config.policies.iter().filter(|policy| policy.covers(traffic));
        let caller = traffic.is_from_own_pod().then(|| config.pod.clone());
        let peer = gate.callers.address_of(peer);
        let is_named_by_mesh = peer == HIDDEN_CALLER
            && matches!(traffic, Traffic::Inbound { port: Some(Port::Number(port)) }
                if config.identity_ports.contains(&u32::from(*port)));
        Self {
            gate,
            peer,
            caller,
            is_named_by_mesh,
            policies: policies.map(|policy| (policy.clone(), None)).collect(),
        }
    }

    /// Attributes the request to `client`, on whose behalf an ingress is asking.
    pub fn stand_for(&mut self, client: IpAddr) {
        (self.peer, self.caller) = (client, None);
    }

    pub fn policies(&self) -> impl Iterator<Item = &Arc<Policy>> {
        self.policies.iter().map(|(policy, _)| policy)
    }

    /// Whether the caller is in a list, which may take a lookup of its address.
    pub async fn is_caller_in(&self, list: &CallerList) -> bool {
        list.has(self.peer, self.caller.as_deref())
            || (list.describes_pods()
                && list
                    .has(self.peer, self.gate.callers.identify(self.peer, true).await.as_deref()))
    }

    /// Looks up the calling pod if anything reads it, and verifies the token for each policy with `jwt`.
    pub async fn identify(&mut self, headers: &HeaderMap) {
        let may_wait = self.policies().filter_map(|policy| policy.awaits_caller).max();
        if let Some(may_wait) = may_wait.filter(|_| self.caller.is_none()) {
            self.caller = match self.gate.callers.mesh.get().filter(|_| self.is_named_by_mesh) {
                Some(mesh) => mesh.caller(headers).map(Arc::new),
                None => self.gate.callers.identify(self.peer, may_wait).await,
            };
        }
        for (policy, claims) in &mut self.policies {
            if let Some(verifier) = &policy.verifier {
                *claims = verifier.verify(headers, !policy.is_dry_run()).await;
            }
        }
    }

    /// The request as far as its head tells.
    pub fn request<'a>(&'a self, head: &'a Parts) -> Request<'a> {
        Request { caller: self.caller.as_deref(), ..Request::new(head, self.peer) }
    }

    /// The request as each policy for which `wants` holds sees it.
    pub fn views<'a>(
        &'a self,
        request: &'a Request<'a>,
        wants: impl Fn(&Policy) -> bool,
    ) -> impl Iterator<Item = (&'a Arc<Policy>, View<'a>)> {
        let wanted = self.policies.iter().filter(move |(policy, _)| wants(policy));
        wanted.map(|(policy, claims)| (policy, policy.view(request, claims.as_deref())))
    }

    /// Whether a rule that reads bodies, and for which `wants` holds, may apply.
    pub fn needs(&self, head: &Parts, wants: impl Fn(&Policy, &Rule) -> bool) -> Option<Need> {
        let mut need = None;
        for (policy, view) in self.views(&self.request(head), |policy| policy.reads_bodies) {
            for rule in
                policy.rules.iter().filter(|rule| wants(policy, rule) && rule.may_apply(&view))
            {
                if !rule.spec.dry_run {
                    return Some(Need { is_enforced: true });
                }
                need = Some(Need { is_enforced: false });
            }
        }
        need
    }

    /// The longest that an enforcing limit which may apply would hold the request.
    pub fn longest_delay(&self, head: &Parts) -> Duration {
        let request = self.request(head);
        let delays = self.views(&request, |_| true).filter_map(|(policy, view)| {
            let rules =
                policy.rules.iter().filter(|rule| !rule.spec.dry_run && rule.may_apply(&view));
            rules.filter_map(|rule| rule.spec.max_delay).max()
        });
        delays.max().unwrap_or_default()
    }

    /// The buckets that `count` such requests would be charged to. With a target, only the limits that are
    /// decided for each target apply; without, only the others. Without `charges`, the request
    /// skips the limits on tokens and cost.
    pub fn entries(&self, request: &Request<'_>, count: u64, charges: Option<&Charges>) -> Entries {
        let mut entries = Entries::new();
        for (policy, view) in self.views(request, |_| true) {
            for (position, rule) in policy.rules.iter().enumerate() {
                if rule.is_per_target != request.target.is_some() {
                    continue;
                }
                let denial = charges.and_then(|charges| charges.denial(policy, rule));
                let buckets = rule.test(&view);
                if denial.is_some() {
                    // The model of an unread body is unknown, so a limit that matches on any model
                    // must refuse the call too.
                    let is_hidden = || request.model.is_none() && rule.may_apply(&view);
                    let key = buckets
                        .ok()
                        .map(|keys| keys[0])
                        .or_else(|| is_hidden().then_some(SHARED_KEY));
                    entries.extend(key.map(|key| Entry::new(policy, position, key, DENIED)));
                    continue;
                }
                let Ok(buckets) = buckets else { continue };
                let unit = rule.limit.unit;
                let metered = match unit.is_metered().then(|| charges?.reserve(policy, unit)) {
                    Some(None) => continue,
                    metered => metered.flatten(),
                };
                let cost = |key, own, calls: u32| match metered {
                    Some(amount) => amount.within(rule.capacity(key, own)),
                    None if calls == UNCOUNTABLE => DENIED,
                    None => rule.cost.saturating_mul(count).saturating_mul(calls.into()),
                };
                let is_verified = rule.has_verified_key(&view);
                let share = rule.share.as_ref();
                let (tenant, priority) =
                    share.map(|it| (it.tenant(&view), it.priority(&view))).unwrap_or_default();
                entries.extend(buckets.charges().map(|(key, calls)| {
                    let amount = rule.own_amount(key, &view);
                    let entry = Entry::new(policy, position, key, cost(key, amount, calls));
                    Entry { is_verified, amount, tenant, priority, ..entry }
                }));
                if buckets[0] == SHARED_KEY && !rule.limit.key.is_empty() {
                    policy.notes[position].keyless.fetch_add(1, Relaxed);
                }
            }
            if view.ignored_forwarding() {
                policy.untrusted_forwards.fetch_add(1, Relaxed);
            }
        }
        entries
    }

    /// Charges every entry, or none. Dropping the future gives up its place in any queue.
    ///
    /// Without `may_wait`, limits refuse what their `maxDelay` would have held. `name_keys` sees
    /// the decided entries before a refusal is logged, so that the log can name the key.
    pub async fn charge(
        &self,
        mut entries: Entries,
        may_wait: bool,
        name_keys: impl FnOnce(&[Entry]),
    ) -> Result<Permit, Refusal> {
        if !entries.is_empty() {
            let charges: SmallVec<Charge, 4> = entries.iter().map(Entry::charge).collect();
            let (is_admitted, readings) = self.gate.engine.decide(&charges, may_wait).await;
            entries.iter_mut().zip(readings).for_each(|(entry, reading)| entry.reading = reading);
            name_keys(&entries);
            if !is_admitted {
                return Err(Refusal::limited(self.gate, entries, self.header_styles()));
            }
        }
        Ok(Permit::new(self.gate, entries, self.header_styles()))
    }

    /// When several policies cover a request, the enforcing one with the fewest header styles
    /// decides, since it may be hiding its quotas on purpose.
    fn header_styles(&self) -> HeaderStyles {
        let enforcing = self.policies().filter(|policy| !policy.is_dry_run());
        let styles = enforcing.map(|policy| policy.header_styles);
        styles.min_by_key(|styles| styles.count()).unwrap_or_default()
    }
}
