//! The smallest limit that would have refused nothing, worked out from all that a dry-run limit
//! was asked for. Each key's demand goes to its arbiter, which puts it back in order of time.

use std::collections::{BTreeMap, VecDeque};
use std::mem;

use super::spends::MAX_WIRE_SPENDS;
use super::{Context, Limit, Spend};
use crate::group::Route;
use crate::hash::{Map, Seed, prune};
use crate::time::{MS, ROUND, div_ceil};
use crate::usage::{Rule, Usage};
use crate::{Algorithm, KeyId, MAX_AMOUNT, Now, PodId, wire};

/// How long the arbiter waits for other pods' demand of the same moment.
const SORTING_DELAY: u64 = 3 * ROUND;
/// Calls closer than this are reported as one.
const RESOLUTION: u64 = MS / 4;
/// The most entries waiting to be sent or sorted, and the most keys followed.
const MAX_WAITING: usize = 50_000;
const MAX_CORNERS: usize = 64;

pub(super) struct Demand {
    needed: u64,
    /// No limit will do, as the stated burst is too small.
    hopeless: bool,
    /// Whether times from other pods went in, which are off by the network's jitter.
    blurred: bool,
    by_key: Map<KeyId, Shadow>,
    unsent: Map<KeyId, Vec<Offer>>,
    unsorted: BTreeMap<(u64, u64), (KeyId, Offer)>,
    arrivals: u64,
}

/// A charge, or at time `when` a refund.
#[derive(Clone, Copy)]
struct Offer {
    spend: Spend,
    when: Now,
}

enum Shadow {
    /// Usage with nothing refused. The limit needed is its peak.
    Count(Usage),
    Bucket(Arrivals),
}

/// A bucket refuses nothing if every stretch of time fits in its burst plus its rate. Only the
/// corners of the lower convex hull of the running total can start the tightest stretch.
#[derive(Default)]
struct Arrivals {
    total: u128,
    /// A time, and the total just before it.
    corners: VecDeque<(u64, u128)>,
}

impl Arrivals {
    /// Adds a call, and gives the rate that it needs if that is above `rate`. `burst` is `None`
    /// where it follows the limit.
    fn add(
        &mut self,
        cost: u64,
        at: u64,
        rate: u64,
        burst: Option<u64>,
        rule: &Rule,
    ) -> Option<u64> {
        let at = at.max(self.corners.back().map_or(0, |corner| corner.0));
        let slope = |from: (u64, u128), to: (u64, u128)| {
            to.1.saturating_sub(from.1) as f64 / (to.0 - from.0).max(1) as f64
        };
        let new = (at, self.total);
        if self.corners.back().is_none_or(|last| last.0 < at || last.1 > new.1) {
            while let (len @ 2.., Some(&last)) = (self.corners.len(), self.corners.back())
                && (slope(self.corners[len - 2], last) >= slope(last, new) || len >= MAX_CORNERS)
            {
                self.corners.pop_back();
            }
            self.corners.push_back(new);
        }
        // The rate only grows, so a corner that it has caught up with never matters again.
        while self.corners.len() > 1 && !owes(self.corners[0], self.corners[1], rate, rule) {
            self.corners.pop_front();
        }
        let queued_first = rule.algorithm == Algorithm::LeakyBucket;
        let counted = self.total + if queued_first { 0 } else { u128::from(cost) };
        self.total += u128::from(cost);
        self.corners.iter().try_fold(rate.max(1), |rate, &(start, before)| {
            let excess = counted.saturating_sub(before).saturating_sub(burst.unwrap_or(0).into());
            let time = at - start + if burst.is_none() { rule.per } else { 0 };
            let debt = excess.saturating_mul(rule.per.into());
            if debt <= u128::from(time) * u128::from(rate) {
                return Some(rate);
            }
            (time > 0).then(|| div_ceil(debt, time))
        })
    }
}

/// Whether more came between two corners than `rate` supplies.
fn owes(from: (u64, u128), to: (u64, u128), rate: u64, rule: &Rule) -> bool {
    to.1.saturating_sub(from.1).saturating_mul(rule.per.into())
        > u128::from(to.0.saturating_sub(from.0)) * u128::from(rate)
}

impl Demand {
    pub fn new(seed: &Seed) -> Self {
        Self {
            needed: 0,
            hopeless: false,
            blurred: false,
            by_key: Map::with_hasher(seed.clone()),
            unsent: Map::with_hasher(seed.clone()),
            unsorted: BTreeMap::new(),
            arrivals: 0,
        }
    }

    pub fn restart(&mut self) {
        *self = Self::new(self.by_key.hasher());
    }

    pub fn needed(&self) -> Option<u64> {
        let margin = if self.blurred { self.needed / 50 } else { 0 };
        (self.needed > 0 && !self.hopeless).then(|| (self.needed + margin).min(MAX_AMOUNT))
    }

    pub fn expire(&mut self, rule: &Rule, now: Now) {
        let (rate, then) = (self.needed, now.at(now.mono.saturating_sub(SORTING_DELAY)));
        prune(&mut self.by_key, |_, shadow| match shadow {
            Shadow::Count(usage) => usage.used(rule, then) > 0,
            Shadow::Bucket(calls) => calls
                .corners
                .iter()
                .any(|corner| owes(*corner, (then.mono, calls.total), rate, rule)),
        });
    }

    fn count(&mut self, key: KeyId, Offer { spend, when }: Offer, rule: &Rule, burst: Option<u64>) {
        if self.by_key.len() >= MAX_WAITING && !self.by_key.contains_key(&key) {
            self.make_room(rule, when);
        }
        let shadow = self.by_key.entry(key).or_insert_with(|| {
            if rule.is_bucket() {
                Shadow::Bucket(Arrivals::default())
            } else {
                Shadow::Count(Usage::new(rule.algorithm))
            }
        });
        let needed = match shadow {
            Shadow::Count(usage) => {
                // The log is exact only for a small limit, as is the one that is suggested.
                spend.apply(usage, &Rule { limit: self.needed, ..*rule }, when);
                Some(usage.used(rule, when))
            }
            Shadow::Bucket(calls) if spend.amount < 0 => {
                if calls
                    .corners
                    .front()
                    .is_some_and(|first| first.0 <= spend.at.mono + RESOLUTION + MS)
                {
                    calls.total = calls.total.saturating_sub(spend.size().into());
                }
                return;
            }
            Shadow::Bucket(calls) => {
                let least = if burst.is_none() { spend.size() } else { 0 };
                calls.add(spend.size(), when.mono, self.needed.max(least), burst, rule)
            }
        };
        self.hopeless |= needed.is_none();
        self.needed = self.needed.max(needed.unwrap_or(0)).min(MAX_AMOUNT);
    }

    /// Forgets the quieter half of the keys, which are the least likely to set the figure.
    fn make_room(&mut self, rule: &Rule, now: Now) {
        let size = |shadow: &Shadow| match shadow {
            Shadow::Count(usage) => u128::from(usage.used(rule, now)),
            Shadow::Bucket(calls) => {
                calls.total.saturating_sub(calls.corners.front().map_or(0, |first| first.1))
            }
        };
        let mut sizes: Vec<_> =
            self.by_key.iter().map(|(key, shadow)| (size(shadow), *key)).collect();
        let (quiet, ..) = sizes.select_nth_unstable(MAX_WAITING / 2);
        for (_, key) in quiet {
            self.by_key.remove(key);
        }
    }
}

impl Limit {
    /// Notes what a request wants of a dry-run limit, or gives back.
    pub fn offer(&mut self, key: KeyId, spend: Spend, cx: &mut Context) {
        // A cost that large stands for one that is unknown.
        if spend.amount == 0 || spend.size() > MAX_AMOUNT / 2 || self.overrides.contains_key(&key) {
            return;
        }
        let offer = Offer { spend, when: cx.now };
        match self.route(key, cx.routes) {
            Route::Alone => return self.demand.count(key, offer, &self.base, self.spec.burst),
            Route::Remote(_) if self.demand.unsent.len() < MAX_WAITING => {
                let offers = self.demand.unsent.entry(key).or_default();
                let full = offers.len() >= MAX_WIRE_SPENDS;
                match offers.last_mut() {
                    Some(last)
                        if full
                            || (cx.now.since(last.when.mono) < RESOLUTION
                                && spend.amount.min(last.spend.amount) > 0) =>
                    {
                        last.spend.amount =
                            last.spend.amount.saturating_add(spend.amount).max(-i64::MAX);
                    }
                    _ => offers.push(offer),
                }
            }
            _ => self.sort_in(key, offer),
        }
        self.accounts.schedule_round(cx);
    }

    fn sort_in(&mut self, key: KeyId, offer: Offer) {
        self.demand.arrivals += 1;
        self.demand.unsorted.insert((offer.when.mono, self.demand.arrivals), (key, offer));
        if self.demand.unsorted.len() > MAX_WAITING
            && let Some((_, (key, offer))) = self.demand.unsorted.pop_first()
        {
            self.demand.count(key, offer, &self.base, self.spec.burst);
        }
    }

    /// False if no honest pod could have written it.
    pub fn on_demand(
        &mut self,
        key: KeyId,
        demand: &wire::Spends,
        sent: Now,
        cx: &mut Context,
    ) -> bool {
        let spends = demand.list.iter().map(|spend| Spend::from_wire(spend, &self.base, sent));
        let Some(spends) =
            spends.collect::<Option<Vec<_>>>().filter(|all| all.len() <= MAX_WIRE_SPENDS)
        else {
            return false;
        };
        for spend in spends.into_iter().filter(|_| self.spec.dry_run).collect::<Vec<_>>() {
            // Dated by this pod's clocks, as its rulings were.
            let when = cx.now.at(spend.at.mono.min(cx.now.mono));
            self.demand.blurred |= self.base.algorithm != Algorithm::Concurrent;
            self.sort_in(key, Offer { spend: Spend { at: when, ..spend }, when });
        }
        self.accounts.schedule_round(cx);
        true
    }

    /// Once a round: counts what is old enough to be in order, and gives what to send.
    pub fn flush_demand(&mut self, cx: &mut Context) -> Vec<(PodId, KeyId, wire::Spends)> {
        while let Some(first) = self.demand.unsorted.first_entry() {
            if cx.now.since(first.key().0) < SORTING_DELAY {
                self.accounts.schedule_round(cx);
                break;
            }
            let (key, offer) = first.remove();
            self.demand.count(key, offer, &self.base, self.spec.burst);
        }
        let empty = Map::with_hasher(self.demand.unsent.hasher().clone());
        let unsent = mem::replace(&mut self.demand.unsent, empty);
        let report = |(key, offers): (KeyId, Vec<Offer>)| {
            let Route::Remote(arbiter) = self.route(key, cx.routes) else { return None };
            let list = offers
                .iter()
                .map(|offer| Spend { at: offer.when, ..offer.spend }.to_wire(&self.base, cx.now));
            Some((arbiter, key, wire::Spends { list: list.collect(), late: false }))
        };
        unsent.into_iter().filter_map(report).collect()
    }
}
