//! Usage of long limits, in a form that outlives every pod.

use std::cmp::Reverse;

use prost::Message;

use super::table::Slot;
use super::{Context, Limit};
use crate::group::Routes;
use crate::time::{HOUR, SECOND, scale};
use crate::usage::{Rule, Usage};
use crate::{Algorithm, KeyId, Now, wire};

const VERSION: u32 = 1;

/// A longer log is stored with neighbours joined, at the later one's time.
const MAX_ENTRIES: usize = 10;

/// The keys of one limit that one pod arbitrates. It stays the same while nothing is spent.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Checkpoint {
    /// In order of key.
    pub keys: Vec<SavedKey>,
    /// Keys that did not fit: the least used.
    pub omitted: u64,
}

/// One key's usage.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SavedKey {
    pub key: KeyId,
    /// When it stops mattering, in Unix seconds.
    pub expires: u64,
    /// Only to choose which keys to keep. For a bucket, it is brought up to date hourly.
    pub used: u64,
    /// Versioned, and at most 256 bytes.
    pub state: Vec<u8>,
}

/// The stored format. Every later release must read it.
#[derive(Message)]
struct State {
    #[prost(uint32, tag = "1")]
    version: u32,
    /// A window's number, its count and the count before.
    #[prost(uint32, tag = "2")]
    window: u32,
    #[prost(uint64, tag = "3")]
    current: u64,
    #[prost(uint64, tag = "4")]
    previous: u64,
    /// When a bucket is full again, in Unix nanoseconds, at this limit.
    #[prost(uint64, tag = "5")]
    full_at: u64,
    #[prost(uint64, tag = "6")]
    limit: u64,
    /// A log's entries: when each expires, in Unix seconds, and its amount.
    #[prost(uint64, repeated, tag = "7")]
    expiries: Vec<u64>,
    #[prost(uint64, repeated, tag = "8")]
    amounts: Vec<u64>,
}

impl Limit {
    fn is_saved(&self) -> bool {
        self.is_shared() && self.base.per >= HOUR && self.base.algorithm != Algorithm::Concurrent
    }

    pub fn reads_calendar(&self) -> bool {
        self.base.is_window()
    }

    /// `now.wall` must keep a steady distance from `now.mono`, or the bytes would never settle.
    pub fn checkpoint(&self, max_keys: usize, routes: &Routes, now: Now) -> Option<Checkpoint> {
        if !self.is_saved() {
            return None;
        }
        let own = self.table.iter().filter(|slot| self.arbitrates(slot.key, routes));
        let mut slots: Vec<_> = own
            .map(|slot| (Reverse(slot.usage.used(&self.rule(slot.key), now)), slot))
            .filter(|(used, _)| used.0 > 0)
            .collect();
        let omitted = slots.len().saturating_sub(max_keys);
        if omitted > 0 {
            slots.select_nth_unstable_by_key(max_keys, |(used, slot)| (*used, slot.key));
            slots.truncate(max_keys);
        }
        slots.sort_unstable_by_key(|(_, slot)| slot.key);
        let keys =
            slots.iter().map(|(_, slot)| save(slot, &self.rule(slot.key), routes, now)).collect();
        Some(Checkpoint { keys, omitted: omitted as u64 })
    }

    /// Keeps the higher usage. False if the state is unreadable.
    pub fn restore(&mut self, saved: &SavedKey, cx: &mut Context) -> bool {
        let Some(state) =
            State::decode(&*saved.state).ok().filter(|state| state.version == VERSION)
        else {
            return false;
        };
        if !self.is_saved() || saved.expires <= cx.now.wall / SECOND {
            return true;
        }
        let (rule, now) = (self.rule(saved.key), cx.now);
        let Some(usage) = Usage::from_wire(&load(&state, &rule, now), &rule, cx.routes.me, now)
        else {
            return false;
        };
        let (place, rule) = self.open(saved.key, cx);
        self.table[place].usage.merge(usage, &rule, now);
        if rule.algorithm == Algorithm::FixedWindow {
            self.note_fullest(place, now);
        }
        self.record(place, &rule, None, cx);
        true
    }
}

fn save(slot: &Slot, rule: &Rule, routes: &Routes, now: Now) -> SavedKey {
    let level = slot.usage.to_wire(rule, routes.me, now);
    let mut state = State { version: VERSION, ..State::default() };
    let mut expires = now.wall + slot.usage.reset(rule, now);
    let used = match rule.algorithm {
        Algorithm::FixedWindow | Algorithm::SlidingWindow => {
            (state.window, state.current, state.previous) =
                (level.window, level.used, level.previous);
            if rule.algorithm == Algorithm::SlidingWindow {
                expires = rule.period.span(expires).end;
            }
            level.used
        }
        Algorithm::SlidingLog => {
            for group in level.entries.chunks(level.entries.len().div_ceil(MAX_ENTRIES).max(1)) {
                let last = group.iter().map(|entry| entry.expires_in).max().unwrap_or(0);
                state.expiries.push((now.wall + last).div_ceil(SECOND));
                state
                    .amounts
                    .push(group.iter().fold(0, |sum, entry| entry.amount.saturating_add(sum)));
            }
            slot.usage.used(rule, now)
        }
        _ => {
            (state.full_at, state.limit) = (expires, rule.limit);
            scale(expires - now.wall / HOUR * HOUR, rule.limit, rule.per).min(rule.capacity)
        }
    };
    SavedKey {
        key: slot.key,
        expires: expires.div_ceil(SECOND),
        used,
        state: state.encode_to_vec(),
    }
}

fn load(state: &State, rule: &Rule, now: Now) -> wire::Level {
    let most = rule.plausible();
    let debt = u128::from(state.full_at.saturating_sub(now.wall)) * u128::from(state.limit);
    let whole = (debt / u128::from(rule.per)).min(most.into()) as u64;
    let entries = state.expiries.iter().zip(&state.amounts).map(|(expires, amount)| wire::Entry {
        amount: most.min(*amount),
        expires_in: expires.saturating_mul(SECOND).saturating_sub(now.wall),
        pod: 0,
    });
    wire::Level {
        used: whole.max(state.current.min(most)),
        fraction: (debt % u128::from(rule.per)) as u64,
        window: state.window,
        previous: state.previous.min(most),
        entries: entries.collect(),
        ..Default::default()
    }
}
