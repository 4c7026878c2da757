//! Ruling on a request as the authority for its key.

use smallvec::SmallVec;

use super::allowance::Pace;
use super::table::Place;
use super::{Context, Limit, Notice, Spend};
use crate::group::{Fraction, Route};
use crate::hash::{Map, Seed, prune};
use crate::time::{ROUND, nanos, scale};
use crate::usage::{Rule, SLOT_POLL, Usage};
use crate::{Algorithm, KeyId, Now, PodId};

/// All times are waits from the moment of the ruling.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ruling {
    /// Charged, to start after this long.
    Pass(u64),
    /// Not charged, but worth holding to try again.
    Later(u64),
    /// Not charged, as the arbiter cannot tell yet. Ask again, whatever the request's patience.
    Unsure(u64),
    Refuse(u64),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Ask {
    pub cost: u64,
    pub patience: u64,
    /// The asker's pod.
    pub pod: PodId,
    /// The part of the limit that may be used.
    pub fraction: Fraction,
}

/// State that only a few keys have at a time, kept out of the table to keep that small.
pub(super) struct Marks {
    /// When a block or a pause ends.
    pub blocks: Map<KeyId, u64>,
    pub holds: Map<KeyId, Hold>,
    pub queues: Map<KeyId, Queue>,
    pub shares: Map<KeyId, Share>,
    pub paces: Map<KeyId, Pace>,
    /// Until when a quarter of the burst is kept back.
    pub reserves: Map<KeyId, u64>,
}

/// After a refusal, the arbiter refuses a key for a moment while room builds up, and so does each pod
/// that it tells. That spares it a flood, and as the moment is the same for all, it favours none.
#[derive(Clone, Copy)]
pub(super) struct Hold {
    pub until: u64,
    /// Smaller costs may still fit.
    pub need: u64,
}

/// A key whose requests are being booked.
#[derive(Default)]
pub(super) struct Queue {
    largest: u64,
    largest_until: u64,
    /// Who has bookings, and when their last one starts.
    pub pods: SmallVec<[(PodId, u64); 2]>,
}

/// A second count for a key while only a fraction of its limit may be used. Each cost goes in
/// divided by the fraction, as if the pods out of reach spent alike.
pub(super) struct Share {
    usage: Usage,
    remainder: u64,
}

impl Marks {
    pub fn new(seed: &Seed) -> Self {
        Self {
            blocks: Map::with_hasher(seed.clone()),
            holds: Map::with_hasher(seed.clone()),
            queues: Map::with_hasher(seed.clone()),
            shares: Map::with_hasher(seed.clone()),
            paces: Map::with_hasher(seed.clone()),
            reserves: Map::with_hasher(seed.clone()),
        }
    }

    #[inline]
    pub fn blocked_for(&self, key: KeyId, now: Now) -> u64 {
        self.blocks.get(&key).map_or(0, |until| now.until(*until))
    }

    #[inline]
    fn held_for(&self, key: KeyId, cost: u64, now: Now) -> u64 {
        self.holds
            .get(&key)
            .filter(|hold| cost.max(1) >= hold.need)
            .map_or(0, |hold| now.until(hold.until))
    }

    /// How long `cost` is refused for, whatever room there is.
    pub fn closed_for(&self, key: KeyId, cost: u64, now: Now) -> u64 {
        self.blocked_for(key, now).max(self.held_for(key, cost, now))
    }

    pub fn hold(&mut self, key: KeyId, cost: u64, until: u64) {
        self.holds.insert(key, Hold { until, need: cost.max(1) });
    }

    pub fn block(&mut self, key: KeyId, until: u64) {
        let end = self.blocks.entry(key).or_default();
        *end = until.max(*end);
    }

    pub fn remove(&mut self, key: KeyId) {
        self.blocks.remove(&key);
        self.holds.remove(&key);
        self.queues.remove(&key);
        self.shares.remove(&key);
        self.paces.remove(&key);
        self.reserves.remove(&key);
    }

    pub fn clear_for_edit(&mut self) {
        self.holds.clear();
        self.shares.clear();
    }

    pub fn expire(&mut self, now: Now) {
        prune(&mut self.blocks, |_, until| *until > now.mono);
        prune(&mut self.reserves, |_, until| *until > now.mono);
        prune(&mut self.paces, |_, pace| pace.is_recent(now));
        prune(&mut self.holds, |_, hold| hold.until > now.mono);
        prune(&mut self.queues, |_, queue| {
            queue.pods.retain(|(_, last)| *last > now.mono);
            !queue.pods.is_empty() || queue.largest_until > now.mono
        });
    }
}

impl Limit {
    /// What [`Self::judge`] would rule, changing nothing.
    #[inline(always)]
    pub(super) fn consider(&self, place: Place, rule: &Rule, ask: Ask, now: Now) -> Ruling {
        let slot = &self.table[place];
        let need = ask.cost.max(1);
        let mut wait = slot.usage.wait(rule, need, now);
        if !ask.fraction.is_whole() {
            wait = wait.max(self.share_wait(place, rule, ask, now));
        }
        let blocked = self.marks.blocked_for(slot.key, now);
        if blocked > 0 {
            let wait = wait.max(blocked);
            let may_wait = wait <= ask.patience && self.spec.block_for.is_zero();
            return if may_wait { Ruling::Later(blocked) } else { Ruling::Refuse(wait) };
        }
        let held = self.marks.held_for(slot.key, ask.cost, now);
        if held > 0 {
            return Ruling::Refuse(held.max(wait.saturating_sub(ask.patience)));
        }
        let reserved =
            if wait <= ask.patience { self.reserved_for(place, rule, ask.cost, now) } else { 0 };
        if reserved > 0 {
            return Ruling::Unsure(reserved);
        }
        if wait == 0 {
            return Ruling::Pass(0);
        }
        // Tested as if it were the largest recent call, or small calls would take every gap.
        let largest =
            self.marks.queues.get(&slot.key).filter(|queue| queue.largest_until > now.mono);
        let tested = largest.map_or(0, |queue| slot.usage.wait(rule, queue.largest, now)).max(wait);
        match (tested <= ask.patience, rule.is_bucket()) {
            (true, true) => Ruling::Pass(wait),
            (true, false) => Ruling::Later(wait),
            (false, true) => Ruling::Refuse((tested - ask.patience).min(wait)),
            (false, false) => Ruling::Refuse(wait),
        }
    }

    /// Rules, and charges what passes.
    #[inline(always)]
    pub(super) fn judge(&mut self, place: Place, rule: &Rule, ask: Ask, cx: &Context) -> Ruling {
        let now = cx.now;
        let mut ruling = self.consider(place, rule, ask, now);
        let key = self.table[place].key;
        match ruling {
            Ruling::Pass(_) if ask.cost > 0 => {
                if !ask.fraction.is_whole() {
                    self.charge_share(place, rule, Spend::charge(ask.cost, now), ask.fraction, now);
                }
                self.table[place].usage.charge(rule, ask.cost, now, now);
                self.note_growth(key, ask.cost as i64);
            }
            Ruling::Refuse(wait)
                if !self.spec.block_for.is_zero() && self.marks.blocked_for(key, now) == 0 =>
            {
                let block = nanos(self.spec.block_for);
                self.marks.block(key, now.mono + block);
                self.notices.push(Notice::Blocked(key));
                ruling = Ruling::Refuse(wait.max(block));
            }
            Ruling::Refuse(wait)
                if ask.patience == rule.patience
                    && self.route(key, cx.routes) != Route::Alone
                    && self.marks.closed_for(key, ask.cost, now) == 0 =>
            {
                let time = harmless_hold(rule, ask.cost);
                if time > wait {
                    self.marks.hold(key, ask.cost, now.mono + time);
                    ruling = Ruling::Refuse(time);
                }
            }
            _ => {}
        }
        if ruling != Ruling::Pass(0) && rule.patience > 0 && rule.is_bucket() {
            self.note_queued(key, rule, ask, ruling, now);
        }
        ruling
    }

    fn note_queued(&mut self, key: KeyId, rule: &Rule, ask: Ask, ruling: Ruling, now: Now) {
        let queue = self.marks.queues.entry(key).or_default();
        // A call too large to be supplied within the delay gains nothing from the others waiting.
        let bookable = rule.time_for(ask.cost) <= rule.patience;
        if bookable && (ask.cost >= queue.largest || queue.largest_until <= now.mono) {
            (queue.largest, queue.largest_until) = (ask.cost, now.mono + 2 * rule.patience);
        }
        if let Ruling::Pass(delay) = ruling {
            let last = now.mono + delay;
            match queue.pods.iter_mut().find(|(pod, _)| *pod == ask.pod) {
                Some((_, known)) => *known = last.max(*known),
                None => queue.pods.push((ask.pod, last)),
            }
        }
    }

    fn share_wait(&self, place: Place, rule: &Rule, ask: Ask, now: Now) -> u64 {
        let slot = &self.table[place];
        let (part, whole) = (ask.fraction.part, ask.fraction.whole);
        if rule.algorithm == Algorithm::Concurrent {
            let fits = slot.usage.used(rule, now).saturating_add(ask.cost)
                <= scale(rule.capacity, part, whole).max(1);
            return if fits { 0 } else { SLOT_POLL };
        }
        let usage = self.marks.shares.get(&slot.key).map_or(&slot.usage, |share| &share.usage);
        usage.wait(rule, scale(ask.cost.max(1), whole, part).min(rule.capacity), now)
    }

    /// Call it before the spend goes into the key's own usage.
    pub(super) fn charge_share(
        &mut self,
        place: Place,
        rule: &Rule,
        spend: Spend,
        fraction: Fraction,
        now: Now,
    ) {
        if rule.algorithm == Algorithm::Concurrent {
            return;
        }
        let slot = &self.table[place];
        let share = self.marks.shares.entry(slot.key);
        let share = share.or_insert_with(|| Share { usage: slot.usage.clone(), remainder: 0 });
        let product =
            u128::from(spend.size()) * u128::from(fraction.whole) + u128::from(share.remainder);
        let part = u128::from(fraction.part);
        share.remainder = (product % part) as u64;
        let amount = (product / part).min(i64::MAX as u128) as i64 * spend.amount.signum();
        Spend { amount, ..spend }.apply(&mut share.usage, rule, now);
    }

    /// Whether a key that looks unused still has a share to repay.
    pub(super) fn share_in_use(&self, key: KeyId, rule: &Rule, now: Now) -> bool {
        self.marks.shares.get(&key).is_some_and(|share| share.usage.used(rule, now) > 0)
    }
}

/// How long room can go unused with none lost.
fn harmless_hold(rule: &Rule, cost: u64) -> u64 {
    let time = match rule.algorithm {
        Algorithm::TokenBucket => rule.time_for(rule.capacity.saturating_sub(cost.max(1))) / 4,
        Algorithm::LeakyBucket => rule.patience / 4,
        Algorithm::SlidingWindow => rule.per / 256,
        _ => 0,
    };
    time.min(ROUND)
}
