//! A policy's status, worked out from the index and the sidecars' reports. Pure.

mod condition;
mod counts;
mod customers;
mod mesh;
mod network;
mod pods;
mod tenants;
#[cfg(test)]
mod tests;
mod tls;
mod tokens;
mod traffic;

use std::collections::HashMap;

use headgate_crds::PolicyStatus;
use headgate_proto::control::{MemoryShortage, PolicyReport};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;

use crate::index::{Entry, Index, Uid};
use crate::ledger::Health;
use crate::text::short;
pub use condition::Verdict;
pub use counts::PolicyCounts;
pub use pods::is_awaiting_sidecars;

/// Enough to name a few in a message.
const MAX_LISTED: usize = 16;

/// What one sidecar last said of one policy.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ack {
    pub generation: i64,
    pub adjustments_version: u64,
    error: String,
    silent_peers: Vec<String>,
    /// When the sidecar last heard all its peers, or first reported.
    last_synced: Timestamp,
    untrusted_forwards: u64,
    tls: tls::Ports,
    tokens: tokens::Tokens,
    calls_without_usage: Vec<(String, u64)>,
    guessed_prices: u64,
    memory_shortage: Option<MemoryShortage>,
}

impl Ack {
    pub fn new(report: &PolicyReport, previous: Option<&Self>, now: Timestamp) -> Self {
        let unsynced = previous.filter(|previous| !previous.silent_peers.is_empty());
        let traffic = report.traffic.as_ref();
        // An edit starts a new sample of tokens.
        let earlier = previous.filter(|previous| previous.generation == report.generation);
        let tokens = traffic.map(|it| tokens::Tokens::new(it, earlier.map(|ack| &ack.tokens)));
        Self {
            generation: report.generation,
            adjustments_version: report.adjustments_version,
            error: short(&report.error),
            silent_peers: report.silent_peers.iter().take(MAX_LISTED).map(|s| short(s)).collect(),
            last_synced: unsynced.map_or(now, |previous| previous.last_synced),
            untrusted_forwards: traffic.map_or(0, |traffic| traffic.untrusted_forwards),
            calls_without_usage: (traffic.iter().flat_map(|traffic| &traffic.calls_without_usage))
                .take(MAX_LISTED)
                .map(|(endpoint, calls)| (short(endpoint), *calls))
                .collect(),
            guessed_prices: traffic.map_or(0, |traffic| traffic.guessed_prices),
            tls: traffic.map(tls::Ports::new).unwrap_or_default(),
            tokens: tokens.unwrap_or_default(),
            memory_shortage: report.memory_shortage.as_ref().map(|shortage| MemoryShortage {
                limit_bytes: shortage.limit_bytes,
                shares: shortage.shares.iter().take(MAX_LISTED).map(|s| short(s)).collect(),
            }),
        }
    }
}

pub struct Facts<'a> {
    pub index: &'a Index,
    pub entry: &'a Entry,
    /// By pod.
    pub acks: &'a HashMap<Uid, Ack>,
    /// Whether a pod's sidecar is connected, or was a moment ago.
    pub is_reporting: &'a dyn Fn(&str) -> bool,
    pub counts: &'a PolicyCounts,
    pub ledger: Health,
    pub now: Timestamp,
}

/// The result equals `previous` unless something has changed, so an idle policy causes no write.
pub fn status(facts: &Facts, previous: &PolicyStatus) -> PolicyStatus {
    let generation = facts.entry.policy.generation;
    let in_force = facts.entry.in_force();
    let limits = in_force.map(|good| traffic::limits(facts, &good.spec)).unwrap_or_default();
    let running = pods::Running::new(facts);

    let accepted = accepted(facts.entry);
    let stalled = (accepted.0 == Some(false)).then(|| accepted.holding());
    let conflicted = facts.entry.conflict.as_ref().map(|_| conflict(facts.entry).holding());
    let verdicts = [
        ("Accepted", Some(accepted)),
        ("Programmed", Some(running.programmed())),
        ("Synced", Some(running.synced())),
        ("WouldLimit", in_force.and_then(|good| traffic::would_limit(facts, good, &limits))),
        ("Warning", in_force.and_then(|good| traffic::warning(facts, good))),
        ("Stalled", stalled),
        ("Conflicted", conflicted),
    ];
    let conditions = verdicts.into_iter().filter_map(|(name, verdict)| {
        Some(verdict?.condition(name, generation, &previous.conditions, facts.now))
    });
    PolicyStatus {
        observed_generation: Some(generation),
        mode: in_force.map(|good| good.spec.mode.unwrap_or_default()),
        sidecars: Some(running.fraction()),
        consumer_keys: facts.entry.consumer_keys().map(|keys| keys as i64),
        refused: Some(limits.iter().map(|limit| limit.refused).fold(0, i64::saturating_add)),
        would_refuse: Some(limits.iter().map(|l| l.would_refuse).fold(0, i64::saturating_add)),
        conditions: conditions.collect(),
        limits,
    }
}

/// The conditions whose status or reason is new, and those that reject a new generation.
pub fn transitions<'a>(
    old: &'a PolicyStatus,
    new: &'a PolicyStatus,
) -> impl Iterator<Item = &'a Condition> {
    new.conditions.iter().filter(|new| {
        let rejects = new.type_ == "Accepted" && new.status == "False";
        !old.conditions.iter().any(|old| {
            (&old.type_, &old.status, &old.reason) == (&new.type_, &new.status, &new.reason)
                && (!rejects || old.observed_generation == new.observed_generation)
        })
    })
}

fn accepted(entry: &Entry) -> Verdict {
    match (&entry.policy.spec, entry.in_force()) {
        (Ok(_), Some(_)) => Verdict(Some(true), "Accepted", "the spec is valid".into()),
        (Ok(_), None) => conflict(entry),
        (Err(problems), good) => {
            let held = good.map_or("nothing is in force".into(), |good| {
                format!("generation {} stays in force", good.generation)
            });
            Verdict(Some(false), "Invalid", format!("{problems} ({held})"))
        }
    }
}

fn conflict(entry: &Entry) -> Verdict {
    let name = entry.egress().map_or("", |egress| &egress.name);
    let owner = entry.conflict.clone().unwrap_or_default();
    let message = format!(
        "{} {owner} owns the egress name {name}, so nothing of this policy is in force; choose another name, or remove `targets` to add limits to that egress",
        owner.policy_kind().name()
    );
    Verdict(Some(false), "Conflicted", message)
}
