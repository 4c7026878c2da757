//! A policy's warnings about its consumers, and about settings that have no effect.

use super::Facts;
use crate::index::Accepted;
use crate::text::some_of;

/// Each warning is a reason and a message.
pub fn warnings(facts: &Facts, good: &Accepted) -> impl Iterator<Item = (&'static str, String)> {
    let consumers = facts.index.consumers_in(facts.index.home_of(facts.entry));
    let contested = consumers.filter(|_| facts.entry.selects_consumers()).map(|consumers| {
        let losers = consumers.troubled().filter(|it| consumers.contested(it).next().is_some());
        some_of(losers.map(|consumer| &consumer.key.name), ", ")
    });
    let contested = contested.filter(|names| !names.is_empty()).map(|names| {
        format!("RateLimitConsumer {names} lists a key that another has: see its status")
    });
    let ineffective = (!good.warnings.is_empty()).then(|| some_of(&good.warnings, "; "));
    [("IneffectiveSetting", ineffective), ("ContestedKey", contested)]
        .into_iter()
        .filter_map(|(reason, message)| Some((reason, message?)))
}
