//! One limit on one pod: its keys, and its part in the protocol as a copy and as an arbiter.

mod account;
mod allowance;
mod arbiter;
mod checkpoint;
mod counts;
mod decide;
mod demand;
mod eviction;
mod judge;
mod level;
mod question;
mod ramp;
mod spends;
mod table;

pub(crate) use arbiter::Notice;
pub use checkpoint::{Checkpoint, SavedKey};
pub(crate) use decide::Step;
pub(crate) use judge::Ruling;
pub(crate) use level::Adopt;
pub(crate) use spends::Spend;

use self::{account::Accounts, counts::Counts, demand::Demand, judge::Marks, table::Table};
use crate::group::{Route, Routes};
use crate::hash::{Map, Seed, Set, shard_of};
use crate::output::Output;
use crate::usage::Rule;
use crate::{KeyId, LimitSpec, Now, PodId, Scope, wire};

/// What a limit needs of its surroundings for one call.
pub(crate) struct Context<'a> {
    pub routes: &'a Routes,
    pub out: &'a mut Output,
    pub now: Now,
}

pub(crate) struct Limit {
    pub spec: LimitSpec,
    base: Rule,
    overrides: Map<KeyId, Rule>,
    table: Table,
    marks: Marks,
    growth: Map<KeyId, ramp::Growth>,
    pub accounts: Accounts,
    /// Keys that the backup has yet to hear about.
    changed: Set<KeyId>,
    /// What to tell other pods at once.
    pub notices: Vec<Notice>,
    /// For pods with bookings. They must go before any answer that already counts the refund.
    pub advances: Vec<(PodId, KeyId, wire::Advance)>,
    pub counts: Counts,
    demand: Demand,
    /// The smallest cost seen. A key with too little left for any pod to admit it alone needs no
    /// announcing.
    smallest_cost: u64,
    /// With refunds about, a copy that has no room may soon be wrong.
    has_refunds: bool,
    /// An arbiter's windows are not this pod's, so the same holds.
    clocks_differ: bool,
    /// Until then, a key that is not in the table may be one that was evicted.
    crowded_until: u64,
    random: fastrand::Rng,
}

impl Limit {
    pub fn new(spec: &LimitSpec, seed: u64) -> Self {
        let hasher = Seed::with_seed(seed);
        let mut limit = Self {
            spec: spec.clone(),
            base: Rule::new(spec, spec.limit, spec.burst),
            overrides: Map::with_hasher(hasher.clone()),
            table: Table::new(spec.id, hasher.clone()),
            marks: Marks::new(&hasher),
            growth: Map::with_hasher(hasher.clone()),
            accounts: Accounts::new(&hasher),
            changed: Set::with_hasher(hasher.clone()),
            notices: Vec::new(),
            advances: Vec::new(),
            counts: Counts::new(),
            demand: Demand::new(&hasher),
            smallest_cost: u64::MAX,
            has_refunds: false,
            clocks_differ: false,
            crowded_until: 0,
            random: fastrand::Rng::with_seed(seed),
        };
        limit.set_rules();
        limit
    }

    /// Whether usage counted under this limit's spec means the same under `spec`.
    pub fn continues_as(&self, spec: &LimitSpec) -> bool {
        (self.spec.id, self.spec.algorithm, self.spec.per) == (spec.id, spec.algorithm, spec.per)
    }

    /// Takes new numbers, and keeps the usage.
    pub fn edit(&mut self, spec: &LimitSpec, now: Now) {
        if *spec == self.spec {
            return;
        }
        if spec.revision != self.spec.revision {
            self.counts.restart();
            self.demand.restart();
        }
        let rules = |limit: &Self| -> Vec<Rule> {
            limit.table.iter().map(|slot| limit.rule(slot.key)).collect()
        };
        let old = rules(self);
        self.spec = spec.clone();
        self.set_rules();
        let new = rules(self);
        for ((slot, old), new) in self.table.iter_mut().zip(&old).zip(&new) {
            slot.usage.rebase(old, new, now);
        }
        self.marks.clear_for_edit();
    }

    fn set_rules(&mut self) {
        let spec = &self.spec;
        self.base = Rule::new(spec, spec.limit, spec.burst);
        self.overrides.clear();
        let rules =
            spec.overrides.iter().map(|one| (one.key, Rule::new(spec, one.limit, one.burst)));
        self.overrides.extend(rules);
    }

    /// Before the ramp.
    #[inline(always)]
    fn stated_rule(&self, key: KeyId) -> Rule {
        *self.overrides.get(&key).unwrap_or(&self.base)
    }

    #[inline(always)]
    fn rule(&self, key: KeyId) -> Rule {
        match self.spec.ramp {
            None => self.stated_rule(key),
            Some(ramp) => self.ramped_rule(key, ramp),
        }
    }

    pub fn is_shared(&self) -> bool {
        self.spec.scope == Scope::Cluster
    }

    #[inline]
    pub fn route(&self, key: KeyId, routes: &Routes) -> Route {
        if self.is_shared() { routes.shards[shard_of(self.spec.id, key)] } else { Route::Alone }
    }

    /// Whether this pod's level is the one that counts.
    fn arbitrates(&self, key: KeyId, routes: &Routes) -> bool {
        matches!(self.route(key, routes), Route::Alone | Route::Arbiter | Route::StandIn)
    }
}
