//! A shard's copies, and what this pod owes on each.

use std::mem;

use super::records::{Flag, Record};
use super::table::{Table, reserve};
use crate::KeyId;
use crate::hash::Seed;
use crate::usage::Debt;

static NO_DEBT: Debt = Debt::NONE;

pub(super) struct Copies {
    /// Remove records only through [`Self::remove`] and [`Self::retain`], which move their debts too.
    pub records: Table<Record>,
    /// By the index of the record. Records past its end owe nothing, so it is empty at rest.
    debts: Vec<Debt>,
}

impl Copies {
    pub fn new(seed: &Seed) -> Self {
        Self { records: Table::new(seed), debts: Vec::new() }
    }

    pub fn bytes(&self) -> usize {
        self.records.bytes() + self.debts.capacity() * size_of::<Debt>()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Record, &Debt)> {
        self.records.iter().enumerate().map(|(at, record)| (record, self.debt(at)))
    }

    #[inline(always)]
    pub fn debt(&self, at: usize) -> &Debt {
        self.debts.get(at).unwrap_or(&NO_DEBT)
    }

    pub fn take_debt(&mut self, at: usize) -> Debt {
        self.debts.get_mut(at).map(mem::take).unwrap_or_default()
    }

    /// Adds to `grown` the bytes that it takes to make room for the debt.
    #[inline(always)]
    pub fn with_debt(&mut self, at: usize, grown: &mut usize) -> (&mut Record, &mut Debt) {
        if at >= self.debts.len() {
            let added = at + 1 - self.debts.len();
            *grown += added * size_of::<Debt>();
            reserve(&mut self.debts, added);
            self.debts.resize_with(at + 1, Debt::default);
        }
        (&mut self.records[at], &mut self.debts[at])
    }

    pub fn has_news(&self, at: usize) -> bool {
        has_news(&self.records[at], self.debt(at))
    }

    pub fn remove(&mut self, key: KeyId) -> Option<(Record, Debt)> {
        let at = self.records.find(key)?;
        let (debt, last) = (self.take_debt(at), self.records.len() - 1);
        // The table moves its last record into the gap.
        if last < self.debts.len() {
            self.debts.swap_remove(at);
        }
        Some((self.records.remove(key)?, debt))
    }

    /// `keep` is told whether the copy [has news](has_news).
    pub fn retain(&mut self, mut keep: impl FnMut(&mut Record, bool) -> bool) {
        let mut kept = Vec::with_capacity(self.debts.len());
        let mut debts = mem::take(&mut self.debts).into_iter();
        self.records.retain(|record| {
            let debt = debts.next();
            let stays = keep(record, has_news(record, debt.as_ref().unwrap_or(&NO_DEBT)));
            kept.extend(debt.filter(|_| stays));
            stays
        });
        let end = kept.iter().rposition(|debt| !debt.is_empty()).map_or(0, |last| last + 1);
        self.debts = kept.drain(..end).collect();
    }
}

/// Whether there is anything to report to the owner.
pub(super) fn has_news(copy: &Record, debt: &Debt) -> bool {
    !debt.is_empty() || copy.is(Flag::Paused) || copy.is(Flag::Due)
}
