//! Concurrency: how many slots each pod holds. Counts are absolute and expire, so none can leak.

use crate::time::{MS, SECOND};
use crate::{Now, PodId, wire};

/// A pod's slots come back this long after it last reported them.
pub(crate) const LEASE: u64 = 10 * SECOND;

/// How often a held request looks for a slot that another pod may have freed.
pub(crate) const SLOT_POLL: u64 = 20 * MS;

/// Stands for all other pods in a summary.
const OTHERS: PodId = PodId(0);
const MAX_HOLDERS: usize = 10_000;

#[derive(Clone, Debug, Default)]
pub(crate) struct Slots {
    pub mine: u64,
    /// Boxed to keep a key small: most have no other holder.
    #[expect(clippy::box_collection)]
    others: Option<Box<Vec<Holder>>>,
}

#[derive(Clone, Copy, Debug)]
struct Holder {
    pod: PodId,
    count: u64,
    expires: u64,
}

impl Slots {
    fn holders(&self) -> impl Iterator<Item = &Holder> {
        self.others.iter().flat_map(|holders| holders.iter())
    }

    fn live(&self, now: Now) -> impl Iterator<Item = &Holder> {
        self.holders().filter(move |holder| holder.expires > now.mono)
    }

    pub fn used(&self, now: Now) -> u64 {
        self.live(now).fold(self.mine, |sum, holder| sum.saturating_add(holder.count))
    }

    pub fn set(&mut self, pod: PodId, count: u64, now: Now) {
        let holders = self.others.get_or_insert_default();
        holders.retain(|held| held.pod != pod && held.pod != OTHERS && held.expires > now.mono);
        if count > 0 {
            holders.push(Holder { pod, count, expires: now.mono + LEASE });
        }
    }

    pub fn forget(&mut self, pod: PodId) {
        if let Some(holders) = &mut self.others {
            holders.retain(|holder| holder.pod != pod);
        }
    }

    pub fn merge(&mut self, other: &Self) {
        self.forget(OTHERS);
        for new in other.holders() {
            let holders = self.others.get_or_insert_default();
            let room = holders.len() < MAX_HOLDERS;
            match holders.iter_mut().find(|holder| holder.pod == new.pod) {
                Some(holder) if holder.expires < new.expires => *holder = *new,
                None if room => holders.push(*new),
                _ => {}
            }
        }
    }

    pub fn to_wire(&self, me: PodId, now: Now) -> wire::Level {
        let own = Holder { pod: me, count: self.mine, expires: now.mono + LEASE };
        let entries = self.live(now).chain([&own]).filter(|held| held.count > 0).map(|held| {
            wire::Entry { amount: held.count, expires_in: now.until(held.expires), pod: held.pod.0 }
        });
        wire::Level { entries: entries.collect(), ..Default::default() }
    }

    /// Only the backup needs to know who holds what; `to` gets the others as one sum.
    pub fn summarize(level: &mut wire::Level, to: PodId) {
        let others = level.entries.iter().filter(|entry| entry.pod != to.0);
        let amount = others.fold(0, |sum: u64, entry| sum.saturating_add(entry.amount));
        level.entries = vec![wire::Entry { amount, expires_in: SECOND, pod: OTHERS.0 }];
    }

    pub fn from_wire(level: &wire::Level, me: PodId, at: Now) -> Option<Self> {
        let too_far = |entry: &wire::Entry| entry.expires_in > LEASE;
        if level.entries.len() > MAX_HOLDERS || level.entries.iter().any(too_far) {
            return None;
        }
        let others = level.entries.iter().filter(|entry| entry.pod != me.0).map(|entry| Holder {
            pod: PodId(entry.pod),
            count: entry.amount,
            expires: at.mono + entry.expires_in,
        });
        Some(Self { mine: 0, others: Some(Box::new(others.collect())) })
    }
}
