//! A ceiling below the limit that rises, step by step, with what a key really uses.

use super::table::Place;
use super::{Adopt, Limit};
use crate::time::{nanos, scale};
use crate::usage::Rule;
use crate::{KeyId, Now, Ramp, wire};

#[derive(Clone, Copy, Debug)]
pub(super) struct Growth {
    ceiling: u64,
    /// When this step began, and what has been spent in it.
    started: u64,
    spent: u64,
}

impl Growth {
    pub fn to_wire(self, now: Now) -> wire::Growth {
        wire::Growth { ceiling: self.ceiling, age: now.since(self.started), spent: self.spent }
    }
}

impl Limit {
    pub(super) fn ramped_rule(&self, key: KeyId, ramp: Ramp) -> Rule {
        let stated = self.stated_rule(key);
        let reached = self.growth.get(&key).map_or(0, |growth| growth.ceiling);
        let ceiling = reached.max(ramp.above).max(1).min(stated.limit);
        let burst = scale(stated.capacity, ceiling, stated.limit).max(stated.capacity.min(1));
        Rule::new(&self.spec, ceiling, Some(burst))
    }

    pub(super) fn step_ramp(&mut self, place: Place, ramp: Ramp, now: Now) {
        let key = self.table[place].key;
        let step = nanos(ramp.per).max(1);
        let mut next = Growth { ceiling: 0, started: now.mono, spent: 0 };
        if let Some(last) = self.growth.get(&key) {
            match now.since(last.started) / step {
                0 => return,
                1 => {
                    let rule = self.rule(key);
                    let used = scale(last.spent, rule.per, step).min(rule.limit);
                    let raise = scale(used, ramp.percent.into(), 100).max(1);
                    next = Growth {
                        ceiling: used.saturating_add(raise),
                        started: last.started + step,
                        spent: 0,
                    };
                }
                _ => {}
            }
        }
        self.set_growth(place, next, now);
    }

    pub(super) fn adopt_growth(
        &mut self,
        place: Place,
        growth: &wire::Growth,
        how: Adopt,
        sent: Now,
        now: Now,
    ) {
        let known = self.growth.get(&self.table[place].key);
        let further =
            known.is_none_or(|known| (known.ceiling, known.spent) < (growth.ceiling, growth.spent));
        if self.spec.ramp.is_some() && (how == Adopt::Replace || further) {
            let started = sent.mono.saturating_sub(growth.age);
            self.set_growth(
                place,
                Growth { ceiling: growth.ceiling, started, spent: growth.spent },
                now,
            );
        }
    }

    fn set_growth(&mut self, place: Place, growth: Growth, now: Now) {
        let key = self.table[place].key;
        let old = self.rule(key);
        self.growth.insert(key, growth);
        let new = self.rule(key);
        self.table[place].usage.rebase(&old, &new, now);
        if old != new {
            self.marks.shares.remove(&key);
        }
    }

    #[inline]
    pub(super) fn note_growth(&mut self, key: KeyId, amount: i64) {
        if let Some(growth) = self.growth.get_mut(&key) {
            growth.spent = growth.spent.saturating_add_signed(amount);
        }
    }

    /// Whether the key's place on the ramp still matters.
    pub(super) fn is_growing(&self, key: KeyId, now: Now) -> bool {
        let current =
            |(growth, ramp): (&Growth, Ramp)| now.since(growth.started) < 2 * nanos(ramp.per);
        self.growth.get(&key).zip(self.spec.ramp).is_some_and(current)
    }
}
