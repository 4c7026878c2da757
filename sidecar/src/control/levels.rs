//! Restores the usage of long limits from the ledger into the limiter.

use std::{collections::BTreeMap, sync::atomic::Ordering::Relaxed};

use headgate_ledger::{Charged, from_stored};
use headgate_proto::control::{LimitLevels, Relayed, WantedLevels};
use headgate_rules::Rule;

use super::Control;
use crate::policy::Policy;

impl Control {
    /// The keys that this pod has begun to count from nothing, by the policy's UID.
    pub fn new_keys(
        &self,
        is_wanted: &dyn Fn(&str) -> bool,
    ) -> BTreeMap<String, Vec<WantedLevels>> {
        let mut wanted = BTreeMap::<_, Vec<_>>::new();
        for policy in self.config.load().policies.iter().filter(|policy| is_wanted(&policy.uid)) {
            for rule in policy.own_rules().iter().filter(|rule| rule.spec.is_long) {
                let limit = rule.spec.id;
                let keys = self.engine.change(|limiter, now| limiter.take_new_keys(limit, now));
                if !keys.is_empty() {
                    let keys = keys.into_iter().map(|key| key.0).collect();
                    let of_policy = wanted.entry(policy.uid.clone()).or_default();
                    of_policy.push(WantedLevels { limit: limit.0, keys });
                }
            }
        }
        wanted
    }

    /// Raises keys to their stored levels, and charges what was spent on sidecars that are not peers.
    /// The limiter must know the policy already.
    pub fn restore(&self, policy: &Policy, part: &LimitLevels) {
        if part.relay != 0 {
            policy.last_relay.store(part.relay, Relaxed);
        }
        let mut rules = policy.own_rules().iter();
        let Some(rule) = rules.find(|rule| rule.spec.id.0 == part.shape) else { return };
        let keys: Vec<_> = part.keys.iter().filter_map(from_stored).collect();
        let unreadable = part.keys.len() - keys.len() + self.engine.restore(rule.spec.id, &keys);
        part.relayed.iter().for_each(|relayed| _ = self.relay(policy, rule, relayed));
        if unreadable > 0 {
            let (policy, limit) = (&policy.name, &part.limit);
            tracing::warn!(policy, limit, keys = unreadable, "cannot read some stored usage");
        }
    }

    /// Charges what 0.1 sidecars have spent. They have no journal, so their usage reaches the
    /// ledger through this sidecar's.
    fn relay(&self, policy: &Policy, rule: &Rule, relayed: &Relayed) -> Option<()> {
        let before = relayed.before.as_ref().and_then(from_stored);
        let after = from_stored(relayed.after.as_ref()?)?;
        let (change, reading) = self.engine.relay(rule.spec.id, before.as_ref(), &after)?;
        let charged = Charged {
            policy: &policy.uid,
            limit: &rule.limit,
            spec: &rule.spec,
            key: after.key.0,
            reset: reading.reset_stamp,
            own_amount: None,
            is_verified: false,
            amount: reading.limit,
            at: self.journal.wall(None),
        };
        self.journal.adjust(&charged, change);
        Some(())
    }
}
