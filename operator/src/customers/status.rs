//! The status of an adjustment and of a consumer. Pure.

use headgate_crds::{Action, AdjustmentStatus, ConsumerStatus, Phase, show_key_hash};
use headgate_rules::{AdjustmentBook, MAX_ADJUSTMENTS, Resolved, show_key};
use jiff::Timestamp;

use super::plan::Item;
use crate::index::{Consumer, Consumers, Index, Key};
use crate::status::{Ack, Verdict};
use crate::text::some_of;

/// A running pod, and the version of the book that its sidecar has in force.
pub type PodVersion = (Key, u64);

/// In order of name.
pub fn pod_versions<'a>(
    index: &Index,
    policy: &str,
    ack: impl Fn(&str, &str) -> Option<&'a Ack>,
) -> Vec<PodVersion> {
    let Some(entry) = index.policy(policy) else { return Vec::new() };
    let generation = entry.in_force().map(|good| good.generation);
    let running = entry.selected.values().filter(|pod| pod.is_running && pod.has_sidecar);
    let versions = running.map(|pod| {
        // Ignore an acknowledgement of another generation, which may give the limit another ID.
        let ack = ack(policy, &pod.key.uid).filter(|ack| Some(ack.generation) == generation);
        (pod.key.clone(), ack.map_or(0, |ack| ack.adjustments_version))
    });
    let mut versions: Vec<_> = versions.collect();
    versions.sort_by(|(a, _), (b, _)| (&a.namespace, &a.name).cmp(&(&b.namespace, &b.name)));
    versions
}

/// Equal to the status that the adjustment has, unless something has happened.
pub fn of_adjustment(
    item: &Item,
    book: Option<&AdjustmentBook>,
    pods: &[PodVersion],
    now: Timestamp,
) -> AdjustmentStatus {
    let (shown, generation) = (&item.adjustment.status, item.adjustment.generation);
    let fingerprint = item.outcome.as_ref().ok().map(|(_, resolved)| show_key(resolved.key));
    let was_applied = (shown.phase, shown.observed_generation, &shown.fingerprint)
        == (Phase::Applied, generation, &fingerprint);
    let (phase, message) = match &item.outcome {
        Err(problem) => (Phase::Invalid, problem.clone()),
        // It stays applied: pods that start later get the adjustment with the rest of their config.
        Ok((_, resolved)) if was_applied && now.as_second() < resolved.until => {
            return shown.clone();
        }
        Ok((_, resolved)) if was_applied => (Phase::Expired, ended(resolved)),
        Ok((_, resolved)) => progress(resolved, book, pods, now),
    };
    let holds = phase == Phase::Applied || (phase == Phase::Expired && was_applied);
    let verdict = Verdict(Some(holds), reason(phase), message);
    let conditions = vec![verdict.condition("Applied", generation, &shown.conditions, now)];
    AdjustmentStatus { observed_generation: generation, phase, fingerprint, conditions }
}

fn reason(phase: Phase) -> &'static str {
    match phase {
        Phase::Pending => "Pending",
        Phase::Applied => "Applied",
        Phase::Expired => "Expired",
        Phase::Invalid => "Invalid",
    }
}

fn progress(
    resolved: &Resolved,
    book: Option<&AdjustmentBook>,
    pods: &[PodVersion],
    now: Timestamp,
) -> (Phase, String) {
    let awaiting = |version: u64| {
        let behind = pods.iter().filter(|(_, held)| *held < version).map(|(pod, _)| pod);
        let names = some_of(behind, ", ");
        let advice = "if that lasts, see the policy's status, and re-create pods whose sidecar is older than the operator";
        (!names.is_empty())
            .then(|| (Phase::Pending, format!("no word of it yet from {names}; {advice}")))
    };
    if resolved.until <= now.as_second() {
        // A block that was ended early still holds until every pod has a book without it.
        let lifting = book.filter(|_| resolved.action == Action::Block);
        let pending =
            lifting.and_then(|book| awaiting(book.version + u64::from(book.has(resolved))));
        return pending.unwrap_or_else(|| (Phase::Expired, ended(resolved)));
    }
    let Some(since) = book.and_then(|book| book.since(resolved)) else {
        let message = if resolved.action == Action::Reset && now.as_second() < resolved.from {
            format!("its period begins at {}", time(resolved.from))
        } else if book.is_some_and(AdjustmentBook::is_full) {
            format!(
                "the policy has {MAX_ADJUSTMENTS} adjustments in force; it waits for one to end"
            )
        } else {
            "the operator cannot store it yet; see its log".into()
        };
        return (Phase::Pending, message);
    };
    awaiting(since).unwrap_or_else(|| {
        let (count, since) = (pods.len(), time((since / 1000) as i64));
        let until = time(resolved.until);
        let length = if resolved.action == Action::Reset {
            String::new()
        } else {
            format!(", until {until}")
        };
        (Phase::Applied, format!("{count} of {count} pods have it; recorded at {since}{length}"))
    })
}

fn ended(resolved: &Resolved) -> String {
    let what = if resolved.action == Action::Block { "the block" } else { "its period" };
    format!("{what} ended at {}", time(resolved.until))
}

fn time(seconds: i64) -> Timestamp {
    Timestamp::from_second(seconds).unwrap_or_default()
}

/// Empty for a consumer with no problem, so that 50,000 of them cost no writes.
pub fn of_consumer(all: &Consumers, consumer: &Consumer, now: Timestamp) -> ConsumerStatus {
    let (hashes, mut owners): (Vec<_>, Vec<_>) = all.contested(consumer).unzip();
    owners.dedup();
    let (reason, message) = match &consumer.content {
        Err(problems) => ("Invalid", format!("{problems} (none of its keys is known)")),
        Ok(_) if hashes.is_empty() => return ConsumerStatus::default(),
        Ok(_) => {
            let (owners, fix) = (some_of(owners, ", "), "remove them from one of the two");
            (
                "Conflicted",
                format!("{owners} listed the contestedKeys first, and keeps them; {fix}"),
            )
        }
    };
    let verdict = Verdict(Some(false), reason, message);
    let shown = consumer.status.as_ref().map_or(&[][..], |status| &status.conditions);
    ConsumerStatus {
        conditions: vec![verdict.condition("Accepted", consumer.generation, shown, now)],
        contested_keys: hashes.into_iter().map(show_key_hash).collect(),
    }
}
