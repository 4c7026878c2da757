//! Settings that have no effect. They are valid, as they do no harm and may be stored already.

use headgate_crds::{KeySource, Limit, PolicySpec, Problem, Share};

use crate::WrittenKey;

/// More would bury the first.
const MAX_WARNINGS: usize = 5;

/// A field under the limit, and what is wrong with it.
type Warning = (String, String);

pub fn ineffective_settings(spec: &PolicySpec) -> Vec<Problem> {
    let problems = spec.limits.iter().enumerate().flat_map(|(position, limit)| {
        let overrides = limit.overrides.iter().map(|found| &found.key);
        let of_share = limit.share.iter().flat_map(|share| of_share(share, limit, spec));
        unmatchable("overrides", overrides, limit, spec).into_iter().chain(of_share).map(
            move |(field, message)| {
                Problem::new(format_args!("spec.limits[{position}].{field}"), message)
            },
        )
    });
    problems.take(MAX_WARNINGS).collect()
}

/// The entries of `list` whose key no request can have under `limit`.
fn unmatchable<'a>(
    list: &str,
    keys: impl Iterator<Item = &'a Vec<String>>,
    limit: &Limit,
    spec: &PolicySpec,
) -> Vec<Warning> {
    let warnings = keys.enumerate().filter_map(|(at, values)| {
        let why = WrittenKey { limit, values }.why_unmatchable(spec)?;
        Some((format!("{list}[{at}].key"), format!("can never match: {why}")))
    });
    warnings.take(MAX_WARNINGS).collect()
}

fn of_share(share: &Share, limit: &Limit, spec: &PolicySpec) -> Vec<Warning> {
    let by_tenant = Limit { key: share.by.clone(), ..Limit::default() };
    let weights = share.weights.iter().map(|weight| &weight.key);
    let mut warnings = unmatchable("share.weights", weights, &by_tenant, spec);

    let plain = |source: &KeySource| KeySource { reveal: false, ..source.clone() };
    let is_in_key = |source| limit.key.iter().any(|part| plain(part) == plain(source));
    if !share.by.is_empty() && share.by.iter().all(is_in_key) {
        let message = "divides nothing, as the limit's key gives each tenant a bucket of its own; \
                       take those sources out of key";
        warnings.push(("share.by".into(), message.into()));
    }
    for (at, priority) in share.priorities.iter().enumerate() {
        let earlier = &share.priorities[..at];
        if priority.matches.iter().all(|it| earlier.iter().any(|one| one.matches.contains(it))) {
            let message =
                "is never used, as earlier priorities have all its entries; change its match";
            warnings.push((format!("share.priorities[{at}]"), message.into()));
        }
    }
    warnings
}
