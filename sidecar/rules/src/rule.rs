//! One limit, compiled.

use headgate_crds::{
    Algorithm, DEFAULT_MAX_QUEUED, KeySource, Limit, Period, Property, Scope, SyncMode, Unit,
    WhenIsolated, stable_hash,
};
use headgate_limiter::{self as limiter, KeyId, LimitId, LimitSpec};
use smallvec::SmallVec;

use crate::{
    Buckets, Calls, Error, SHARED_KEY, Secret, Share, Source, View, WrittenKey, amount,
    key::Key,
    matcher::{Entry, Readings},
    patterns::Patterns,
    period,
    preflight::Preflights,
};

/// A batch whose calls have more keys than this is charged as one that cannot be read.
const MAX_BATCH_KEYS: usize = 64;

pub struct Rule {
    /// `policy/limit`, as replies and metrics name it.
    pub name: String,
    pub limit: Limit,
    /// What the limiter is told. Its overrides are sorted by key.
    pub spec: LimitSpec,
    /// What one request takes, unless the unit is metered.
    pub cost: u64,
    /// Whether it has a `bodyField` in its key, or conditions on the body.
    pub reads_body: bool,
    /// Whether it needs an LLM call's model or size.
    pub reads_llm_call: bool,
    /// Whether it is decided for each egress target that is tried.
    pub is_per_target: bool,
    /// Whether [`Self::describe_key`] can ever answer.
    pub has_public_key: bool,
    has_own_amounts: bool,
    pub share: Option<Share>,
    matches: Vec<Entry>,
    except: Vec<Entry>,
    matches_body: bool,
    preflights: Preflights,
    key: Key,
    secret: Secret,
}

/// Why a limit does not apply to a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Skip {
    /// No entry of `match` fits. Names the field at which the last one failed.
    Unmatched(&'static str),
    Excepted,
    /// The consumer lacks the label that the limit is keyed by.
    Unlabelled,
    OtherTarget,
    /// The request is a preflight and the limit depends on a credential, or the limit is only for
    /// preflights and the request is not one.
    Preflight,
}

/// How the app answered, as far as `chargeOn` asks.
#[derive(Clone, Copy)]
pub struct Reply {
    pub status: u16,
    pub grpc_code: Option<u8>,
}

impl Rule {
    pub(crate) fn new(
        limit: &Limit,
        source: &Source,
        patterns: &mut Patterns,
    ) -> Result<Self, Error> {
        let key = Key::new(&limit.key)?;
        let sources = || limit.all_sources();
        let is_keyed_by = |property| sources().any(|source| source.from == Some(property));
        let matches_model = limit.all_matches().any(|entry| entry.model.is_some());
        let mut rule = Self {
            name: format!("{}/{}", source.name, limit.name),
            limit: limit.clone(),
            spec: limit_spec(limit, source),
            cost: limit.cost.map_or(1, |cost| cost.whole()),
            reads_body: limit.all_matches().any(|entry| !entry.body.is_empty())
                || sources().any(|source| source.body_field.is_some()),
            reads_llm_call: limit.unit.is_metered()
                || matches_model
                || is_keyed_by(Property::Model),
            is_per_target: !limit.targets.is_empty() || is_keyed_by(Property::Target),
            has_public_key: key.can_be_described(),
            has_own_amounts: amount::may_vary(limit, &source.spec),
            matches: Entry::list(&limit.matches, patterns)?,
            except: Entry::list(&limit.except, patterns)?,
            matches_body: limit.matches_body(),
            preflights: Preflights::under(limit, &source.spec)?,
            share: limit.share.as_ref().map(|share| Share::new(share, patterns)).transpose()?,
            key,
            secret: source.secret,
        };
        let overrides = limit.overrides.iter().map(|found| limiter::Override {
            key: rule.bucket_of(&found.key),
            limit: limit.unit.to_base(found.limit),
            burst: found.burst.map(|burst| limit.unit.to_base(burst)),
        });
        rule.spec.overrides = overrides.collect();
        rule.spec.overrides.sort_by_key(|found| found.key);
        let share = rule.share.as_ref().zip(limit.share.as_ref());
        rule.spec.share =
            share.map(|(compiled, share)| compiled.spec(share, &source.secret).into());
        Ok(rule)
    }

    /// The buckets that the request is charged to, or why there are none.
    #[inline]
    pub fn test(&self, view: &View<'_>) -> Result<Buckets, Skip> {
        if self.preflights.spare(view) {
            return Err(Skip::Preflight);
        }
        let mut miss = None;
        if !self.matches.is_empty()
            && self.matches.iter().all(|entry| {
                miss = entry.miss(view, Readings::Any);
                miss.is_some()
            })
        {
            return Err(Skip::Unmatched(miss.unwrap_or_default()));
        }
        if Entry::any_fits(&self.except, view, Readings::All) {
            return Err(Skip::Excepted);
        }
        let targets = &self.limit.targets;
        if !targets.is_empty()
            && !targets.iter().any(|name| Some(name.as_str()) == view.request.target)
        {
            return Err(Skip::OtherTarget);
        }
        let buckets = match self.matches_body {
            true => self.test_calls(view)?.0,
            false => self.key.buckets(view, view.request.body),
        };
        if buckets.is_empty() { Err(Skip::Unlabelled) } else { Ok(buckets) }
    }

    /// Matches and keys each call in the body on its own. Also returns the part of the body that
    /// gave the first bucket.
    fn test_calls<'a>(&self, view: &View<'a>) -> Result<(Buckets, &'a [u8]), Skip> {
        let fitting = |entries, readings| -> SmallVec<&Entry, 2> {
            <[Entry]>::iter(entries).filter(|entry| entry.miss(view, readings).is_none()).collect()
        };
        let matches = fitting(&self.matches, Readings::Any);
        let except = fitting(&self.except, Readings::All);
        let as_unreadable = |count| {
            let mut buckets = Buckets::default();
            buckets.add(&self.key.buckets(view, view.request.body), count);
            (buckets, view.request.body)
        };
        let calls = match view.calls() {
            Calls::One(call) => std::slice::from_ref(call),
            Calls::Batch(calls) => calls,
            Calls::Unreadable(count) => return Ok(as_unreadable(*count)),
        };
        let is_matched = |call: &&str| {
            self.matches.is_empty() || matches.iter().any(|it| it.fits_call(call, Readings::Any))
        };
        let mut matched = calls.iter().copied().filter(is_matched).peekable();
        matched.peek().ok_or(Skip::Unmatched("body"))?;
        let is_excepted = |call: &str| except.iter().any(|it| it.fits_call(call, Readings::All));
        let charged: SmallVec<&str, 1> = matched.filter(|call| !is_excepted(call)).collect();
        let first = charged.first().ok_or(Skip::Excepted)?.as_bytes();
        let mut buckets = Buckets::default();
        for call in &charged {
            buckets.add(&self.key.buckets(view, call.as_bytes()), 1);
            if buckets.len() > MAX_BATCH_KEYS {
                return Ok(as_unreadable(charged.len() as u32));
            }
        }
        Ok((buckets, first))
    }

    /// The body that the request's first bucket is keyed by: for a batch, one of its calls.
    pub fn keyed_body<'a>(&self, view: &View<'a>) -> &'a [u8] {
        let tested = self.matches_body.then(|| self.test_calls(view).ok()).flatten();
        tested.map_or(view.request.body, |(_, call)| call)
    }

    /// Whether the limit may apply, before the request's body, model and target are known.
    pub fn may_apply(&self, view: &View<'_>) -> bool {
        let fits_so_far =
            |entry: &Entry| matches!(entry.miss(view, Readings::Any), None | Some("model"));
        (self.matches.is_empty() || self.matches.iter().any(fits_so_far))
            && !Entry::any_fits(&self.except, view, Readings::All)
    }

    /// Whether `chargeOn` gives the charge back. A request without a reply keeps its charge, so
    /// that hanging up early is no way round the limit.
    pub fn is_refunded(&self, reply: Option<Reply>) -> bool {
        self.limit.charge_on.as_ref().zip(reply).is_some_and(|(counted, reply)| {
            !counted.statuses.contains(&reply.status)
                && !reply.grpc_code.is_some_and(|code| counted.grpc_codes.contains(&code))
        })
    }

    /// Whether the request's key is made only of what a client cannot invent, such as a consumer.
    #[inline]
    pub fn has_verified_key(&self, view: &View<'_>) -> bool {
        self.key.is_verified(view)
    }

    /// The request's key in words, unless part of it is a secret.
    pub fn describe_key(&self, view: &View<'_>) -> Option<String> {
        self.key.describe(view, self.keyed_body(view))
    }

    /// The bucket of a key as a person writes it, with one value for each part.
    pub fn bucket_of(&self, values: &[String]) -> KeyId {
        WrittenKey { limit: &self.limit, values }.bucket_under(&self.key, &self.secret)
    }

    /// The amount that the request's consumer or claim gives one of its buckets, in the limit's
    /// base unit. The shared bucket never has one, or a single caller could set it for everyone.
    #[inline]
    pub fn own_amount(&self, key: KeyId, view: &View<'_>) -> Option<u64> {
        (self.has_own_amounts && key != SHARED_KEY)
            .then(|| amount::of_request(&self.limit, view))?
    }

    /// The most that `key` can be charged at once, before any grant. `amount` is the key's own
    /// limit, if it has one.
    pub fn capacity(&self, key: KeyId, amount: Option<u64>) -> u64 {
        let overrides = &self.spec.overrides;
        let (limit, burst) = match overrides.binary_search_by_key(&key, |found| found.key) {
            Ok(index) => (overrides[index].limit, overrides[index].burst),
            Err(_) => {
                amount.map_or((self.spec.limit, self.spec.burst), |own| self.spec.numbers_at(own))
            }
        };
        burst.unwrap_or(limit)
    }

    pub fn is_internal(&self) -> bool {
        self.limit.name.starts_with('_')
    }
}

/// What the limiter is told of a limit, but for its overrides and adjustments.
pub fn limit_spec(limit: &Limit, source: &Source) -> LimitSpec {
    let base = |amount| limit.unit.to_base(amount);
    let algorithm = match limit.effective_algorithm() {
        _ if limit.unit == Unit::Concurrent => limiter::Algorithm::Concurrent,
        Algorithm::TokenBucket | Algorithm::Gcra => limiter::Algorithm::TokenBucket,
        Algorithm::LeakyBucket => limiter::Algorithm::LeakyBucket,
        Algorithm::SlidingWindow => limiter::Algorithm::SlidingWindow,
        Algorithm::SlidingLog => limiter::Algorithm::SlidingLog,
        Algorithm::FixedWindow => limiter::Algorithm::FixedWindow,
    };
    LimitSpec {
        revision: source.spec.revision(limit),
        zone: period::zone(limit),
        burst: limit.burst.map(base),
        max_delay: limit.max_delay.map(|delay| delay.0),
        max_queued: limit.max_queued.unwrap_or(DEFAULT_MAX_QUEUED),
        block_for: limit.block_for.unwrap_or_default().0,
        refunds_end_block: limit.block_for.is_some() && limit.charge_on.is_some(),
        ramp: limit.ramp.as_ref().map(|ramp| limiter::Ramp {
            percent: ramp.percent,
            per: ramp.per.0,
            above: base(ramp.above),
        }),
        scope: match limit.scope {
            Scope::Cluster => limiter::Scope::Cluster,
            Scope::Pod => limiter::Scope::Pod,
        },
        approximate: limit.sync == SyncMode::Approximate,
        is_long: limit.per.is_some_and(Period::is_long),
        dry_run: source.spec.is_dry_run(limit),
        when_isolated: match limit.when_isolated.or(source.spec.when_isolated).unwrap_or_default() {
            WhenIsolated::Share => limiter::WhenIsolated::Share,
            WhenIsolated::Allow => limiter::WhenIsolated::Allow,
            WhenIsolated::Deny => limiter::WhenIsolated::Deny,
        },
        ..LimitSpec::new(
            limit_id(limit, &source.uid),
            algorithm,
            base(limit.limit),
            period::window_length(limit),
        )
    }
}

/// Usage follows this ID, in the ledger too, so what goes into it must not change between releases.
pub(crate) fn limit_id(limit: &Limit, policy_uid: &str) -> LimitId {
    let without_reveal = |source: &KeySource| KeySource {
        header: source.header.as_ref().map(|name| name.to_ascii_lowercase()),
        reveal: false,
        or_else: None,
        ..source.clone()
    };
    let key: Vec<Vec<_>> =
        limit.key.iter().map(|source| source.chain().map(without_reveal).collect()).collect();
    let entries: Vec<_> =
        limit.descriptor.iter().filter(|entry| entry.forms_key()).map(|entry| &entry.key).collect();
    LimitId(stable_hash(&(
        policy_uid,
        &limit.name,
        key,
        entries,
        limit.unit,
        limit.effective_algorithm(),
        limit.per,
    )))
}
