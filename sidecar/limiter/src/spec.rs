//! What the caller configures: groups of pods, and the limits they share.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use jiff::tz::TimeZone;

use crate::time::{MEAN_MONTH, Nanos, scale};

/// The largest limit, burst or cost. Larger values count as this one.
pub const MAX_AMOUNT: u64 = 4_000_000_000_000_000_000;

/// A sliding log is exact for limits up to this. Above it, calls close together share an entry,
/// which keeps them on the books at most 1/256 of the period too long.
pub const MAX_LOG_ENTRIES: u64 = 256;

/// The two clocks, read by the caller.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Now {
    /// Nanoseconds since any fixed moment, such as the start of the process.
    pub mono: u64,
    /// Nanoseconds since the Unix epoch. Only windows and stored levels read it.
    pub wall: u64,
}

/// A stable hash of a pod's UID or address. The caller authenticates it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PodId(pub u64);

/// A policy: some limits, and the pods that share them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GroupId(pub u64);

/// A hash of a limit's policy, name, key, unit, algorithm and period. Usage follows it through
/// edits of everything else.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LimitId(pub u64);

/// A keyed fingerprint of a request's key, the same on every pod of the group.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct KeyId(pub u64);

/// A keyed fingerprint of a request's tenant, on a limit with [`ShareSpec`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TenantId(pub u32);

/// Limits, and the pods that share them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GroupSpec {
    pub id: GroupId,
    /// Every pod, in any order: unready, not yet started and terminating ones too. This pod
    /// counts whether listed or not.
    pub peers: Vec<PodId>,
    pub limits: Vec<LimitSpec>,
}

/// One limit. Start from [`LimitSpec::new`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LimitSpec {
    pub id: LimitId,
    /// When it changes, the limit's statistics start again. Usage is kept.
    pub revision: u64,
    pub algorithm: Algorithm,
    /// Units per period, or slots. 0 refuses everything.
    pub limit: u64,
    /// Ignored by [`Algorithm::Concurrent`].
    pub per: Period,
    /// Where windows turn. `None` is UTC. With a zone, `per` is whole hours or months.
    pub zone: Option<Zone>,
    /// A token bucket's size or a leaky bucket's queue; `None` is `limit`.
    pub burst: Option<u64>,
    pub overrides: Vec<Override>,
    pub adjustments: Vec<Adjustment>,
    /// How long a request may be held rather than refused. `None` is a leaky bucket's drain
    /// time, and zero for the other algorithms.
    pub max_delay: Option<Duration>,
    /// Requests that one pod holds for one key.
    pub max_queued: u32,
    /// After a refusal, the key is refused this long on every pod. Retries do not extend it.
    pub block_for: Duration,
    /// Charges are provisional until their replies. A refund therefore shows that the refusal
    /// which began a block was premature, and ends the block.
    pub refunds_end_block: bool,
    pub ramp: Option<Ramp>,
    pub scope: Scope,
    /// Count what would be refused, but never refuse or delay.
    pub dry_run: bool,
    pub when_isolated: WhenIsolated,
    /// Decide on this pod's copy where an exact limit would wait for the key's owner.
    pub approximate: bool,
    /// The period is so long that clients watch what is left. So a stale copy admits nothing, and
    /// usage is stored in the ledger.
    pub is_long: bool,
    /// For a token bucket or slots.
    pub share: Option<Box<ShareSpec>>,
}

impl LimitSpec {
    #[inline]
    pub(crate) fn is_scheduled(&self) -> bool {
        self.share.as_ref().is_some_and(|share| !share.only_counts)
    }

    /// An enforcing, cluster-wide limit with every default.
    pub fn new(id: LimitId, algorithm: Algorithm, limit: u64, per: Period) -> Self {
        Self {
            id,
            revision: 0,
            algorithm,
            limit,
            per,
            zone: None,
            burst: None,
            overrides: Vec::new(),
            adjustments: Vec::new(),
            max_delay: None,
            max_queued: 100,
            block_for: Duration::ZERO,
            refunds_end_block: false,
            ramp: None,
            scope: Scope::Cluster,
            dry_run: false,
            when_isolated: WhenIsolated::Share,
            approximate: false,
            is_long: false,
            share: None,
        }
    }

    /// The limit and the burst of a key whose own amount is `limit`. The burst keeps its proportion.
    pub fn numbers_at(&self, limit: u64) -> (u64, Option<u64>) {
        let scaled = |burst| scale(burst, limit, self.limit).max(burst.min(1));
        (limit, self.burst.filter(|_| self.limit > 0).map(scaled))
    }
}

/// How each key's room is divided among tenants when it is short.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ShareSpec {
    /// Any other tenant has a weight of 1.
    pub weights: Vec<(TenantId, u32)>,
    /// Priorities run from 0, which goes first, to this.
    pub lowest_priority: u8,
    /// Divide nothing, and only count what each tenant gets, for a dry run to be compared with.
    pub only_counts: bool,
}

/// How usage is counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Algorithm {
    /// Refills steadily up to `burst`. GCRA is the same thing.
    TokenBucket,
    /// Lets requests out evenly spaced, and queues up to `burst`.
    LeakyBucket,
    /// This window's count, plus the part of the last window's that the period still covers.
    SlidingWindow,
    /// Every call of the last period; see [`MAX_LOG_ENTRIES`].
    SlidingLog,
    /// A count per window of the calendar.
    FixedWindow,
    /// Units in use at once, until they are released.
    Concurrent,
}

/// The time a limit is stated for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Period {
    /// Windows are counted from the Unix epoch, or from a Monday if they are whole weeks.
    Every(Duration),
    /// Calendar months; 12 is a year. Buckets and logs take a month as 1/12 of 365.25 days.
    Months(u32),
}

impl Period {
    pub(crate) fn nanos(self) -> Nanos {
        match self {
            Self::Every(duration) => Nanos::from(duration).max(Nanos(1)),
            Self::Months(months) => Nanos(u64::from(months.clamp(1, 1200)) * MEAN_MONTH),
        }
    }
}

/// A time zone of the IANA database, which is built into the program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Zone(pub &'static TimeZone);

impl Zone {
    /// Each zone is loaded once and then kept, so that the rule of a key can be copied freely.
    /// There are about 600.
    pub fn named(name: &str) -> Option<Self> {
        static LOADED: Mutex<Vec<&TimeZone>> = Mutex::new(Vec::new());
        let zone = TimeZone::get(name).ok()?;
        let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
        let known = loaded.iter().copied().find(|known| **known == zone);
        Some(Self(known.unwrap_or_else(|| {
            let kept = &*Box::leak(Box::new(zone));
            loaded.push(kept);
            kept
        })))
    }
}

/// Other numbers for one key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Override {
    pub key: KeyId,
    pub limit: u64,
    /// `None` is this override's `limit`.
    pub burst: Option<u64>,
}

/// A change to one key for a stretch of time. It is state and not a command, so a limiter may be
/// given it any number of times.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Adjustment {
    pub key: KeyId,
    pub effect: Effect,
    /// Unix nanoseconds.
    pub from: u64,
    pub until: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// Usage counted under a lower stamp is void. A key's resets have rising stamps, and each
    /// holds from when the limiter is given it.
    Reset { stamp: u64 },
    /// Adds to the limit of a [`Algorithm::FixedWindow`].
    Grant(u64),
    /// Refuses everything.
    Block,
}

/// How fast a key's use may grow: in each `per`, its limit is `percent` more than it used in the
/// one before, at least `above` and at most the limit itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ramp {
    pub percent: u32,
    pub per: Duration,
    /// In the limit's own units and period.
    pub above: u64,
}

/// Who shares a limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Scope {
    #[default]
    Cluster,
    Pod,
}

/// What a pod does while it is cut off from most of its group.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WhenIsolated {
    /// Keep to its side's fraction of the limit.
    #[default]
    Share,
    Allow,
    Deny,
}
