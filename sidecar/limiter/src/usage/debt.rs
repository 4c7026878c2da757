//! Charges and refunds that the owner's level does not have yet.

use std::num::NonZeroI64;

use super::{Rule, Usage, boxed};
use crate::time::{CENTURY, Clock, ROUND, Time};
use crate::{Algorithm, MAX_AMOUNT, MAX_LOG_ENTRIES, wire};

/// Near this many entries, a new charge is merged into another charge, and a refund into a refund.
const MAX_SPENDS: usize = 32;
pub(crate) const MAX_WIRE_SPENDS: usize = 1024;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Spend {
    /// Negative for a refund.
    pub amount: i64,
    /// When the charge was made, also for its refund.
    pub at: Time,
}

impl Spend {
    pub fn charge(amount: u64, at: Time) -> Self {
        Self { amount: amount.min(MAX_AMOUNT) as i64, at }
    }

    pub fn refund(amount: u64, at: Time) -> Self {
        Self { amount: -(amount.min(MAX_AMOUNT) as i64), at }
    }

    pub fn size(self) -> u64 {
        self.amount.unsigned_abs()
    }

    /// `spender` is any reading of the clocks of the pod that made it, which name its window.
    pub fn apply(self, usage: &mut Usage, rule: &Rule, spender: Clock, now: Clock) {
        if self.amount > 0 {
            usage.charge(rule, self.size(), spender.at(self.at), now);
        } else {
            usage.refund(rule, self.size(), spender.at(self.at), now);
        }
    }

    /// Spending from while the owner was down takes what is left and no more, or a healed partition
    /// would lock users out. A quota takes it all: that money is spent.
    pub fn capped(self, is_late: bool, usage: &Usage, rule: &Rule, now: Clock) -> Self {
        if is_late && !rule.is_quota() {
            return Self { amount: self.amount.min(usage.left(rule, now) as i64), ..self };
        }
        self
    }

    pub fn to_wire(self, rule: &Rule, now: Time) -> wire::Spend {
        let bound = rule.plausible() as i64;
        let age = now.0.wrapping_sub(self.at.0) as i64;
        wire::Spend { amount: self.amount.clamp(-bound, bound), age }
    }

    /// `None` if no correct peer could have written the list, which it did at `sent`.
    pub fn from_wire(spends: &[wire::Spend], rule: &Rule, sent: Time) -> Option<Vec<Self>> {
        let read = |spend: &wire::Spend| {
            let is_sane = spend.amount.unsigned_abs() <= rule.plausible()
                && spend.age.unsigned_abs() <= CENTURY.0;
            is_sane.then(|| Self {
                amount: spend.amount,
                at: Time(sent.0.saturating_add_signed(-spend.age)),
            })
        };
        (spends.len() <= MAX_WIRE_SPENDS).then(|| spends.iter().map(read).collect())?
    }
}

/// One key's spends, in order, joined wherever that changes nothing. It takes 16 bytes, as a million
/// keys may be in debt, and nearly all for one spend.
#[derive(Clone, Debug)]
pub(crate) enum Debt {
    One {
        amount: NonZeroI64,
        at: Time,
    },
    /// `None` is no debt.
    #[expect(clippy::box_collection)]
    Many(Option<Box<Vec<Spend>>>),
}

impl Default for Debt {
    fn default() -> Self {
        Self::NONE
    }
}

impl From<Spend> for Debt {
    #[inline]
    fn from(Spend { amount, at }: Spend) -> Self {
        NonZeroI64::new(amount).map_or_else(Self::default, |amount| Self::One { amount, at })
    }
}

impl Debt {
    pub const NONE: Self = Self::Many(None);

    #[inline(always)]
    fn with_spends<T>(&self, look: impl FnOnce(&[Spend]) -> T) -> T {
        match self {
            &Self::One { amount, at } => look(&[Spend { amount: amount.get(), at }]),
            Self::Many(spends) => look(spends.as_deref().map_or(&[], Vec::as_slice)),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.with_spends(<[_]>::is_empty)
    }

    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = Spend> {
        (0..).map_while(|nth| self.with_spends(|spends| spends.get(nth).copied()))
    }

    #[inline]
    pub fn heap_bytes(&self) -> usize {
        let Self::Many(Some(spends)) = self else { return 0 };
        boxed(size_of::<Vec<Spend>>()) + boxed(spends.capacity() * size_of::<Spend>())
    }

    /// Charges and refunds alike: how far the owner may be from the truth.
    pub fn volume(&self) -> u64 {
        self.iter().fold(0, |sum, spend| sum.saturating_add(spend.size()))
    }

    pub fn charged(&self) -> u64 {
        self.iter().fold(0, |sum, spend| sum.saturating_add(spend.amount.max(0) as u64))
    }

    pub fn net(&self) -> i64 {
        self.iter().fold(0, |sum, spend| sum.saturating_add(spend.amount))
    }

    #[inline]
    pub fn add(&mut self, new: Spend, rule: &Rule, now: Clock) {
        let place = self.with_spends(|spends| Self::place_to_join(spends, new, rule, now));
        let joined = |old: Spend| Spend {
            amount: old.amount.saturating_add(new.amount).max(-i64::MAX),
            at: old.at.max(new.at),
        };
        match (&mut *self, place) {
            _ if new.amount == 0 => {}
            (Self::Many(None), _) => *self = new.into(),
            (&mut Self::One { amount, at }, _) => {
                let old = Spend { amount: amount.get(), at };
                *self = match place {
                    Some(_) => joined(old).into(),
                    None => Self::Many(Some(Box::new(vec![old, new]))),
                };
            }
            (Self::Many(Some(spends)), Some(place)) => {
                spends[place] = joined(spends[place]);
                spends.retain(|spend| spend.amount != 0);
            }
            (Self::Many(Some(spends)), None) => {
                // Only windows long past can be left unjoined.
                spends.drain(..spends.len().saturating_sub(MAX_SPENDS - 1));
                spends.push(new);
            }
        }
    }

    #[inline]
    fn place_to_join(spends: &[Spend], new: Spend, rule: &Rule, now: Clock) -> Option<usize> {
        let is_crowded = spends.len() >= MAX_SPENDS - 4;
        let joins = |old: &Spend| {
            let is_close = rule.algorithm != Algorithm::SlidingLog
                || old.at.0.abs_diff(new.at.0) <= rule.per.0 / MAX_LOG_ENTRIES;
            rule.same_window(now.at(old.at).wall, now.at(new.at).wall)
                && match (old.amount > 0, new.amount > 0) {
                    (true, true) => is_close || is_crowded,
                    // A bucket may ignore a refund, depending on its age.
                    (false, false) => is_crowded || (is_close && !rule.is_bucket()),
                    // The owner need never hear of a charge that is given back before it is sent.
                    (true, false) => {
                        old.size() >= new.size()
                            && is_close
                            && (!rule.is_bucket() || now.mono - new.at <= ROUND)
                    }
                    (false, true) => false,
                }
        };
        spends.iter().rposition(joins)
    }

    /// Of a bucket's late spending, only what `copy` has not refilled since still counts.
    pub fn forgive_refilled(&mut self, copy: &Usage, rule: &Rule, now: Clock) {
        if rule.is_bucket() && self.net() > 0 {
            let owed = (self.net() as u64).min(copy.used(rule, now));
            *self = Self::default();
            self.add(Spend::charge(owed, now.mono), rule, now);
        }
    }

    /// Puts it into a count that lacks it. Slots are counted by lease instead.
    pub fn apply(&self, is_late: bool, usage: &mut Usage, rule: &Rule, now: Clock) {
        for spend in self.iter().filter(|_| !rule.is_leased()) {
            spend.capped(is_late, usage, rule, now).apply(usage, rule, now, now);
        }
    }

    pub fn to_wire(&self, rule: &Rule, now: Time) -> Vec<wire::Spend> {
        self.iter().filter(|_| !rule.is_leased()).map(|spend| spend.to_wire(rule, now)).collect()
    }
}
