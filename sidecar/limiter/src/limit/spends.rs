//! Charges and refunds on their way to the arbiter.

use smallvec::SmallVec;

use crate::time::{CENTURY, SECOND};
use crate::usage::{Rule, Usage};
use crate::{Algorithm, MAX_AMOUNT, MAX_LOG_ENTRIES, Now, wire};

/// Spending that waited this long was done without the arbiter, under a limit of its own.
const LATE: u64 = 3 * SECOND / 2;

/// Past this many, a new entry joins one of its sign.
const MAX_SPENDS: usize = 32;
pub(crate) const MAX_WIRE_SPENDS: usize = 1024;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Spend {
    /// Negative for a refund.
    pub amount: i64,
    /// When the charge was made, also for its refund.
    pub at: Now,
}

impl Spend {
    pub fn charge(amount: u64, at: Now) -> Self {
        Self { amount: amount.min(MAX_AMOUNT) as i64, at }
    }

    pub fn refund(amount: u64, at: Now) -> Self {
        Self { amount: -(amount.min(MAX_AMOUNT) as i64), at }
    }

    pub fn size(self) -> u64 {
        self.amount.unsigned_abs()
    }

    pub fn apply(self, usage: &mut Usage, rule: &Rule, now: Now) {
        if self.amount > 0 {
            usage.charge(rule, self.size(), self.at, now);
        } else {
            usage.refund(rule, self.size(), self.at, now);
        }
    }

    pub fn to_wire(self, rule: &Rule, now: Now) -> wire::Spend {
        let bound = rule.plausible() as i64;
        wire::Spend {
            amount: self.amount.clamp(-bound, bound),
            age: now.mono.wrapping_sub(self.at.mono) as i64,
        }
    }

    /// `sent` has this pod's monotonic clock and the sender's wall clock.
    pub fn from_wire(spend: &wire::Spend, rule: &Rule, sent: Now) -> Option<Self> {
        let sane =
            spend.amount.unsigned_abs() <= rule.plausible() && spend.age.unsigned_abs() <= CENTURY;
        sane.then(|| Self {
            amount: spend.amount,
            at: Now {
                mono: sent.mono.saturating_add_signed(-spend.age),
                wall: sent.wall.saturating_add_signed(-spend.age),
            },
        })
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Spends {
    list: SmallVec<[Spend; 1]>,
    /// When the first was added.
    since: u64,
    late: bool,
}

impl Spends {
    pub fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = Spend> {
        self.list.iter().copied()
    }

    /// Charges and refunds alike: how far the arbiter may be from the truth.
    pub fn volume(&self) -> u64 {
        self.iter().fold(0, |sum, spend| sum.saturating_add(spend.size()))
    }

    pub fn charged(&self) -> u64 {
        self.iter().fold(0, |sum, spend| sum.saturating_add(spend.amount.max(0) as u64))
    }

    #[inline]
    pub fn add(&mut self, new: Spend, rule: &Rule, now: Now) {
        if self.list.is_empty() {
            (self.since, self.late) = (now.mono, false);
        } else if self.join(new, rule) {
            return;
        }
        if self.list.len() >= MAX_SPENDS {
            // Only windows long past can be left unjoined.
            self.list.remove(0);
        }
        self.list.push(new);
    }

    fn join(&mut self, new: Spend, rule: &Rule) -> bool {
        let crowded = self.list.len() >= MAX_SPENDS - 4;
        // The arbiter need never hear of a charge that is given back before it is reported.
        let unreported = (self.since..=self.latest()).contains(&new.at.mono);
        let joins = |old: &Spend| {
            let close = || old.at.mono.abs_diff(new.at.mono) <= rule.per / MAX_LOG_ENTRIES;
            let timeless = rule.algorithm != Algorithm::SlidingLog;
            rule.same_window(old.at.wall, new.at.wall)
                && match (old.amount > 0, new.amount > 0) {
                    (true, true) => timeless || crowded || close(),
                    (true, false) => {
                        unreported && old.size() >= new.size() && (timeless || close())
                    }
                    (false, false) => crowded || (timeless && !rule.is_bucket()),
                    (false, true) => false,
                }
        };
        let Some(place) = self.list.iter().rposition(joins) else { return false };
        let old = &mut self.list[place];
        old.amount = old.amount.saturating_add(new.amount).max(-i64::MAX);
        if new.at.mono > old.at.mono {
            old.at = new.at;
        }
        if old.amount == 0 {
            self.list.remove(place);
        }
        true
    }

    fn latest(&self) -> u64 {
        self.iter().map(|spend| spend.at.mono).max().unwrap_or(0)
    }

    pub fn extend(&mut self, other: &Self, rule: &Rule, now: Now) {
        other.iter().for_each(|spend| self.add(spend, rule, now));
        self.late |= other.late;
    }

    fn is_late(&self, now: Now) -> bool {
        self.late || now.since(self.since) > LATE
    }

    /// Of a bucket's late spending, only what has not refilled since still counts.
    pub fn forgive_refilled(&mut self, copy: &Usage, rule: &Rule, now: Now) {
        if rule.is_bucket() && !self.is_empty() && self.is_late(now) {
            let net = self.iter().fold(0, |sum: i64, spend| sum.saturating_add(spend.amount));
            if net > 0 {
                self.list.clear();
                let owed = (net as u64).min(copy.used(rule, now));
                self.list.extend((owed > 0).then(|| Spend::charge(owed, now)));
            }
        }
    }

    /// Late spending takes what is left and no more, or a healed partition would lock users out.
    /// A fixed window takes it all: that money is spent.
    pub fn capped(&self, spend: Spend, usage: &Usage, rule: &Rule, now: Now) -> Spend {
        if self.is_late(now) && rule.algorithm != Algorithm::FixedWindow {
            return Spend { amount: spend.amount.min(usage.left(rule, now) as i64), ..spend };
        }
        spend
    }

    /// Puts these into a level that lacks them. Slots are counted apart, by holder.
    pub fn apply(&self, usage: &mut Usage, rule: &Rule, now: Now) {
        if rule.algorithm != Algorithm::Concurrent {
            for spend in self.iter() {
                self.capped(spend, usage, rule, now).apply(usage, rule, now);
            }
        }
    }

    /// Takes these out of a copy that has them.
    pub fn undo(&self, usage: &mut Usage, rule: &Rule, now: Now) {
        if rule.algorithm != Algorithm::Concurrent {
            for spend in self.iter().rev() {
                Spend { amount: -spend.amount, ..spend }.apply(usage, rule, now);
            }
        }
    }

    pub fn to_wire(&self, rule: &Rule, now: Now) -> Option<wire::Spends> {
        let wanted = !self.is_empty() && rule.algorithm != Algorithm::Concurrent;
        wanted.then(|| wire::Spends {
            list: self.iter().map(|spend| spend.to_wire(rule, now)).collect(),
            late: self.is_late(now),
        })
    }

    pub fn from_wire(spends: Option<&wire::Spends>, rule: &Rule, sent: Now) -> Option<Self> {
        let Some(spends) = spends else { return Some(Self::default()) };
        if spends.list.len() > MAX_WIRE_SPENDS {
            return None;
        }
        let list = spends.list.iter().map(|spend| Spend::from_wire(spend, rule, sent));
        Some(Self { list: list.collect::<Option<_>>()?, since: sent.mono, late: spends.late })
    }
}
