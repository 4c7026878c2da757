//! Passes usage of long limits from sidecars of an older gossip version to those of the newest.
//! Pure.
//!
//! The two versions cannot gossip with each other, and only the newest has a journal. What the
//! older sidecars spend is therefore sent to a newest one as a difference, which it charges as its
//! own. It then confirms that delivery in its next report, which comes before any batch that holds
//! the charge. So a delivery that was never confirmed is not in the ledger, and can go out again.

use std::collections::BTreeMap;

use headgate_proto::control::{KeyUsage, LimitLevels, Relayed};

use crate::index::Uid;
use crate::ledger::MAX_STATE_BYTES;

/// Several times what an older sidecar reports. Further keys are not passed on.
const MAX_KEYS: usize = 100_000;
const MAX_KEY_BYTES: usize = 32;
/// The stream number for usage that was read from the store. Real streams are numbered from 1.
const STORED: u64 = 0;

/// What the older sidecars of one policy have counted.
#[derive(Default)]
pub struct Relay {
    /// By the limit's name and shape, and then by key.
    limits: BTreeMap<(String, u64), BTreeMap<Vec<u8>, Counted>>,
    keys: usize,
    /// The delivery that each pod has been sent and has not confirmed, with its ID.
    unconfirmed: BTreeMap<Uid, (u64, Vec<LimitLevels>)>,
    /// Deliveries that did not arrive.
    returned: Vec<Vec<LimitLevels>>,
}

struct Counted {
    /// The usage that has been passed on to the newest sidecars.
    passed_on: Option<KeyUsage>,
    latest: KeyUsage,
    /// The stream that last reported this key.
    stream: u64,
}

impl Relay {
    /// `stored` is the usage that both versions already know, so it is not passed on.
    pub fn new(stored: impl Iterator<Item = LimitLevels>) -> Self {
        let mut relay = Self::default();
        stored.for_each(|levels| relay.record(STORED, levels));
        relay.take_changes();
        relay
    }

    pub fn record(&mut self, stream: u64, levels: LimitLevels) {
        let keys = self.limits.entry((levels.limit, levels.shape)).or_default();
        let fits =
            |key: &KeyUsage| key.key.len() <= MAX_KEY_BYTES && key.state.len() <= MAX_STATE_BYTES;
        for latest in levels.keys.into_iter().filter(fits) {
            let Some(old) = keys.get_mut(&latest.key) else {
                if self.keys < MAX_KEYS {
                    self.keys += 1;
                    keys.insert(latest.key.clone(), Counted { passed_on: None, latest, stream });
                }
                continue;
            };
            // A fall in usage is a refund only if the same sidecar reports it. Another sidecar may
            // just be behind.
            let is_less = (latest.expires, latest.used) < (old.latest.expires, old.latest.used);
            if is_less && old.stream == STORED {
                // The stored usage includes what the newest sidecars spent, so this is no refund.
                // Take the report as the new baseline.
                old.passed_on = Some(latest.clone());
            } else if is_less && old.stream != stream {
                continue;
            }
            (old.latest, old.stream) = (latest, stream);
        }
    }

    /// Whether there is something to deliver.
    fn has_news(&self) -> bool {
        let mut keys = self.limits.values().flat_map(BTreeMap::values);
        !self.returned.is_empty() || keys.any(|key| key.passed_on.as_ref() != Some(&key.latest))
    }

    /// Whether everything has been delivered and confirmed.
    pub fn is_done(&self) -> bool {
        self.unconfirmed.is_empty() && !self.has_news()
    }

    /// The next delivery for a pod, which gets no other until it confirms this one. `id` must be
    /// new to the pod, and not 0.
    pub fn take(&mut self, pod: &Uid, id: u64) -> Vec<LimitLevels> {
        if self.unconfirmed.contains_key(pod) {
            return Vec::new();
        }
        let mut delivery = self.returned.pop().unwrap_or_else(|| self.take_changes());
        delivery.iter_mut().for_each(|levels| levels.relay = id);
        if !delivery.is_empty() {
            self.unconfirmed.insert(pod.clone(), (id, delivery.clone()));
        }
        delivery
    }

    /// Says whether this was the delivery that the pod had yet to confirm.
    pub fn confirm(&mut self, pod: &str, id: u64) -> bool {
        self.unconfirmed.get(pod).is_some_and(|(sent, _)| *sent == id)
            && self.unconfirmed.remove(pod).is_some()
    }

    /// Takes back the deliveries that these pods will never confirm. Says whether there were any.
    pub fn take_back(&mut self, is_lost: impl Fn(&str) -> bool) -> bool {
        let before = self.returned.len();
        let lost = self.unconfirmed.extract_if(.., |pod, _| is_lost(pod));
        self.returned.extend(lost.map(|(_, (_, delivery))| delivery));
        self.returned.len() > before
    }

    /// What has changed since the last call.
    fn take_changes(&mut self) -> Vec<LimitLevels> {
        let changes = self.limits.iter_mut().map(|((limit, shape), keys)| {
            let changed =
                keys.values_mut().filter(|key| key.passed_on.as_ref() != Some(&key.latest));
            let relayed = changed.map(|key| Relayed {
                before: key.passed_on.replace(key.latest.clone()),
                after: Some(key.latest.clone()),
            });
            LimitLevels {
                limit: limit.clone(),
                shape: *shape,
                relayed: relayed.collect(),
                ..Default::default()
            }
        });
        changes.filter(|levels| !levels.relayed.is_empty()).collect()
    }

    /// The usage that an older sidecar restores. It leaves out what the newest sidecars spent,
    /// which the older one would report back as its own spending.
    pub fn levels(&self) -> impl Iterator<Item = LimitLevels> {
        self.limits.iter().map(|((limit, shape), keys)| LimitLevels {
            limit: limit.clone(),
            shape: *shape,
            keys: keys.values().map(|key| key.latest.clone()).collect(),
            ..Default::default()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn levels(shape: u64, keys: impl IntoIterator<Item = (u64, u64)>) -> LimitLevels {
        let key = |(key, used): (u64, u64)| KeyUsage {
            key: key.to_be_bytes().into(),
            expires: 100,
            used,
            state: vec![0; 16],
        };
        let keys = keys.into_iter().map(key).collect();
        LimitLevels { limit: "total".into(), shape, keys, ..LimitLevels::default() }
    }

    fn relay(stored: u64) -> Relay {
        Relay::new([levels(1, [(1, stored)])].into_iter())
    }

    fn sent_to(relay: &mut Relay, pod: &str, id: u64) -> Vec<i64> {
        let used = |key: Option<KeyUsage>| key.map_or(0, |key| key.used as i64);
        let relayed = relay.take(&pod.into(), id).into_iter().flat_map(|levels| levels.relayed);
        relayed.map(|key| used(key.after) - used(key.before)).collect()
    }

    fn differences(relay: &mut Relay) -> Vec<i64> {
        let differences = sent_to(relay, "new", 1);
        assert!(relay.confirm("new", 1));
        differences
    }

    #[test]
    fn a_delivery_that_is_not_confirmed_goes_to_another_pod_once() {
        let mut relay = relay(10);
        relay.record(1, levels(1, [(1, 12)]));
        assert_eq!(sent_to(&mut relay, "silent", 1), [2]);
        relay.record(1, levels(1, [(1, 15)]));
        assert!(sent_to(&mut relay, "silent", 2).is_empty());
        assert_eq!(sent_to(&mut relay, "well", 3), [3]);
        assert!(relay.confirm("well", 3) && !relay.confirm("silent", 0) && !relay.is_done());

        assert!(relay.take_back(|_| true));
        assert_eq!(sent_to(&mut relay, "well", 4), [2]);
        assert!(relay.confirm("well", 4) && relay.is_done());
    }

    #[test]
    fn spending_and_refunds_are_passed_on_once() {
        let mut relay = relay(10);
        relay.record(1, levels(1, [(1, 12), (2, 5)]));
        relay.record(1, levels(1, [(1, 13)]));
        assert!(relay.has_news());
        assert_eq!(differences(&mut relay), [3, 5]);
        relay.record(1, levels(1, [(1, 13), (2, 1)]));
        assert_eq!((differences(&mut relay), relay.has_news()), (vec![-4], false));
    }

    #[test]
    fn a_late_report_from_a_keys_last_owner_changes_nothing() {
        let mut relay = relay(10);
        for (stream, used) in [(2, 15), (1, 14), (2, 16)] {
            relay.record(stream, levels(1, [(1, used)]));
        }
        assert_eq!(differences(&mut relay), [6]);
    }

    #[test]
    fn a_new_leader_does_not_take_the_newer_sidecars_spending_for_a_refund() {
        let mut relay = relay(100);
        relay.record(1, levels(1, [(1, 60)]));
        relay.record(1, levels(1, [(1, 62)]));
        assert_eq!(differences(&mut relay), [2]);
    }
}
