//! The public face. For now it has the signatures only, and admits everything.
#![allow(unused_variables)]

use crate::*;

/// Every limit of one pod.
pub struct Limiter {}

impl Limiter {
    /// `boot` is random, and different each time the process starts.
    pub fn new(me: PodId, boot: u64) -> Self {
        Self {}
    }
    /// Replaces all groups and limits. Usage follows each [`LimitId`].
    pub fn configure(&mut self, groups: &[GroupSpec], now: Now) {}
    /// Charges every enforcing limit or none. `readings` is refilled with one per charge, unless
    /// the decision is pending: then the verdict has them.
    pub fn decide(&mut self, charges: &[Charge], readings: &mut Readings, now: Now) -> Decision {
        *readings = charges.iter().map(|_| Reading::default()).collect();
        Decision::Admit
    }
    /// Gives up a wait, and gives back what it took. False if the verdict has already been
    /// polled: then settle its receipts to 0.
    pub fn cancel(&mut self, ticket: Ticket, now: Now) -> bool {
        false
    }
    /// Makes the request's total cost `actual`, which may put the key in debt. May be repeated.
    /// 0 is a full refund, and releases a concurrency slot.
    pub fn settle(&mut self, receipt: &mut Receipt, actual: u64, now: Now) {}
    /// Gives back `cost` with no receipt, up to a full bucket.
    pub fn refund(&mut self, charge: Charge, now: Now) -> Reading {
        Reading::default()
    }
    /// Lowers what is left of a key, on every pod.
    pub fn lower(&mut self, limit: LimitId, key: KeyId, lower: Lower, now: Now) {}
    /// Whether the gossip task must be woken, because something is due before the time that
    /// [`Self::next_wake`] last gave. Call it after anything done outside that task.
    pub fn take_wake(&mut self) -> bool {
        false
    }
    /// When to call [`Self::tick`], on the monotonic clock. It may be in the past.
    pub fn next_wake(&mut self) -> u64 {
        u64::MAX
    }
    /// Does a bounded amount of what is due.
    pub fn tick(&mut self, now: Now) {}
    /// Takes a message from an authenticated peer. Call [`Self::tick`] after one or several.
    pub fn receive(&mut self, from: PodId, message: Message, now: Now) {}
    /// The next message to send. It may be dropped if its link is down or full.
    pub fn poll_transmit(&mut self) -> Option<(PodId, Message)> {
        None
    }
    /// The next request whose wait is over.
    pub fn poll_verdict(&mut self) -> Option<Verdict> {
        None
    }
    /// Whether every group has been handed its usage, or has waited 2 s for it. Until then
    /// requests may wait, so report readiness after it.
    pub fn is_ready(&self) -> bool {
        true
    }
    /// Says goodbye and hands usage over. Requests are still decided afterwards.
    pub fn leave(&mut self, now: Now) {}
    /// Whether, after [`Self::leave`], every peer that answers has all that this pod knows.
    pub fn has_left(&self) -> bool {
        true
    }
    pub fn limit_stats(&self, limit: LimitId, now: Now) -> Option<LimitStats> {
        None
    }
    pub fn node_stats(&self) -> NodeStats {
        NodeStats::default()
    }
    pub fn group_health(&self, group: GroupId, now: Now) -> Option<GroupHealth> {
        None
    }
    /// The `count` most used keys that this pod holds. Reads the limit's whole table.
    pub fn busiest_keys(&self, limit: LimitId, count: usize, now: Now) -> Vec<KeyUsage> {
        Vec::new()
    }
}
