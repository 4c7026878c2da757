//! One condition in the status of any of Headgate's kinds.

use headgate_crds::text::printable_within;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;

use crate::api_time::to_api;

const MAX_MESSAGE_CHARS: usize = 4096;

/// A condition's status, reason and message. `None` is Unknown.
pub struct Verdict(pub Option<bool>, pub &'static str, pub String);

impl Verdict {
    /// The same cause, for a condition that is True when something is wrong.
    pub(super) fn holding(&self) -> Self {
        Self(Some(true), self.1, self.2.clone())
    }

    /// It keeps the time of the condition in `shown`, unless its status has changed.
    pub fn condition(
        self,
        name: &str,
        generation: i64,
        shown: &[Condition],
        now: Timestamp,
    ) -> Condition {
        let Self(holds, reason, message) = self;
        let status = holds.map_or("Unknown", |holds| if holds { "True" } else { "False" });
        let old = shown.iter().find(|old| old.type_ == name && old.status == status);
        Condition {
            type_: name.into(),
            status: status.into(),
            reason: reason.into(),
            message: printable_within(&message, MAX_MESSAGE_CHARS),
            observed_generation: Some(generation),
            last_transition_time: old.map_or(to_api(now), |old| old.last_transition_time.clone()),
        }
    }
}
