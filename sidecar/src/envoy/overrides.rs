//! Limits that Envoy sends with a descriptor.
//!
//! Peers can share only limits that all of them know. So each policy has one very large fixed
//! window for each unit of time, and a hit under an override of N takes an Nth of it.

use std::{sync::Arc, time::Duration};

use headgate_crds::{self as crds, Algorithm, Limit, Period, PolicySpec, Quantity};
use headgate_limiter::{KeyId, MAX_AMOUNT};
use headgate_proto::envoy::{RateLimitDescriptor, Unit};

use crate::{admission::Entry, config::Policy};

pub(super) const fn every(seconds: u64) -> Period {
    Period::Fixed(crds::Duration(Duration::from_secs(seconds)))
}

pub(super) const UNITS: [(Unit, Period); 7] = [
    (Unit::Second, every(1)),
    (Unit::Minute, every(60)),
    (Unit::Hour, every(3600)),
    (Unit::Day, every(86_400)),
    (Unit::Week, every(7 * 86_400)),
    (Unit::Month, Period::Months(1)),
    (Unit::Year, Period::Months(12)),
];

pub fn internal_limits(spec: &PolicySpec) -> Vec<Limit> {
    let window = |(_, per): &(Unit, Period)| Limit {
        name: format!("_override-{per}"),
        limit: Quantity::from_whole(MAX_AMOUNT / 2),
        per: Some(*per),
        algorithm: Some(Algorithm::FixedWindow),
        ..Limit::default()
    };
    spec.envoy.iter().flat_map(|_| UNITS.iter().map(window)).collect()
}

pub(super) struct Override {
    limit: u64,
    /// A position in [`UNITS`].
    unit: usize,
}

impl Override {
    pub(super) fn of(descriptor: &RateLimitDescriptor) -> Option<Self> {
        let sent = descriptor.limit?;
        Some(Self {
            limit: sent.requests_per_unit.into(),
            unit: UNITS.iter().position(|(unit, _)| *unit == sent.unit())?,
        })
    }

    pub(super) fn entry(&self, policy: &Arc<Policy>, key: KeyId, hits: u64) -> Entry {
        Entry::new(
            policy,
            policy.spec.limits.len() + self.unit,
            key,
            hits.saturating_mul(self.share()),
        )
    }

    /// Turns a decided entry's amounts back into hits.
    pub(super) fn rescale(&self, entry: &mut Entry) {
        entry.reading.limit = self.limit;
        entry.reading.remaining /= self.share();
        entry.requested /= self.share();
    }

    /// Under an override of 0, more than the whole window.
    fn share(&self) -> u64 {
        (MAX_AMOUNT / 2).checked_div(self.limit).unwrap_or(MAX_AMOUNT)
    }
}
