//! What one call costs under each policy that meters it.

use std::sync::{Arc, LazyLock};

use headgate_crds::{Llm, OnUnknown, Unit};
use headgate_limiter::GroupId;
use headgate_llm::{Bill, Call, Estimate, Outcome, Reservation};
use headgate_rules::Rule;
use smallvec::SmallVec;

use super::totals;
use crate::{
    admission::{Permit, entry::DENIED, usage::LlmCall},
    policy::Policy,
};

static DEFAULTS: LazyLock<Llm> = LazyLock::new(Llm::default);

pub struct Charges {
    pub call: Call,
    /// The end of the call's path, for status.
    pub(super) endpoint: Box<str>,
    /// Why the call could not be read. Any estimate then comes from its length alone.
    pub(super) unread: Option<Unknown>,
    /// Empty if the call is read only for its model, or is no LLM call.
    pub(super) accounts: SmallVec<Account, 1>,
    /// The policy whose `llm` settings apply to policies that have none of their own.
    pub(super) inherited: Option<Arc<Policy>>,
}

/// One policy's estimate of the call.
pub(super) struct Account {
    pub(super) policy: Arc<Policy>,
    pub(super) estimate: Estimate,
}

/// What keeps a call from being metered.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Unknown {
    UnpricedModel,
    UnreadableBody,
    UnsupportedEncoding,
    BodyTooLarge,
    WebSocket,
    /// A batch whose calls are in a file, and not in the request.
    BatchFile,
    /// No policy refuses this: the API may take any body, or the fault was the sidecar's own.
    Excused,
}

impl Unknown {
    /// As status shows it.
    pub fn name(self) -> &'static str {
        match self {
            Self::UnpricedModel => "UnpricedModel",
            Self::UnreadableBody | Self::Excused => "UnreadableBody",
            Self::UnsupportedEncoding => "UnsupportedEncoding",
            Self::BodyTooLarge => "BodyTooLarge",
            Self::WebSocket => "WebSocket",
            Self::BatchFile => "BatchFile",
        }
    }

    /// Whether this rule would turn the call away, given `onUnknown: Deny`.
    pub(super) fn concerns(self, rule: &Rule) -> bool {
        match self {
            Self::UnpricedModel | Self::BatchFile => rule.limit.unit == Unit::Cost,
            Self::WebSocket => rule.limit.unit.is_metered(),
            Self::Excused => false,
            _ => rule.reads_llm_call,
        }
    }
}

pub(super) fn settings<'a>(policy: &'a Policy, inherited: Option<&'a Arc<Policy>>) -> &'a Llm {
    let inherited = inherited.and_then(|owner| owner.spec.llm.as_ref());
    policy.spec.llm.as_ref().or(inherited).unwrap_or(&DEFAULTS)
}

impl Charges {
    /// `None` if the call skips the policy's limits of this unit.
    pub fn reserve(&self, policy: &Policy, unit: Unit) -> Option<Reservation> {
        let reservation = self.bill_under(policy.group)?.reserve(unit)?;
        Some(Reservation { least: reservation.least.min(DENIED - 1), ..reservation })
    }

    /// Why the rule refuses the call however much quota is left, if it does.
    pub fn denial(&self, policy: &Policy, rule: &Rule) -> Option<Unknown> {
        let unpriced = || {
            let is_unpriced = Unknown::UnpricedModel.concerns(rule)
                && self.bill_under(policy.group)?.is_unpriced();
            is_unpriced.then_some(Unknown::UnpricedModel)
        };
        let unknown = self.unread.filter(|why| why.concerns(rule)).or_else(unpriced)?;
        (settings(policy, self.inherited.as_ref()).on_unknown == OnUnknown::Deny).then_some(unknown)
    }

    pub fn is_batch_file(&self) -> bool {
        self.unread == Some(Unknown::BatchFile)
    }

    pub fn settle(&self, policy: &Policy, unit: Unit, outcome: &Outcome) -> Option<u64> {
        self.bill_under(policy.group)?.settle(unit, outcome)
    }

    /// Settles a call that has ended, and adds it to the totals. `is_whole` says that all of its
    /// reply was read.
    pub fn close(&self, permit: &mut Permit, outcome: &Outcome, is_whole: bool) {
        permit.settle(|policy, unit| self.settle(policy, unit, outcome));
        totals::record(permit, self, outcome, is_whole);
        permit.record_usage(|entry| {
            let bill =
                self.bill_under(entry.policy.group).filter(|_| *outcome != Outcome::Failed)?;
            let (tokens, spend) = totals::used(&bill, outcome, |unit| entry.charged_in(unit));
            Some(LlmCall { model: self.call.model.as_deref().unwrap_or_default(), tokens, spend })
        });
    }

    /// The running total of a stream, for the limits that are charged as it is produced.
    pub(super) fn so_far(&self, policy: &Policy, unit: Unit, outcome: &Outcome) -> Option<u64> {
        let bill = self.bill_under(policy.group)?;
        (unit != Unit::Cost && bill.charges_as_produced()).then(|| bill.settle(unit, outcome))?
    }

    pub(super) fn bill<'a>(&'a self, account: &'a Account) -> Bill<'a> {
        let terms = settings(&account.policy, self.inherited.as_ref());
        Bill { terms, call: &self.call, estimate: account.estimate }
    }

    fn bill_under(&self, policy: GroupId) -> Option<Bill<'_>> {
        Some(self.bill(self.accounts.iter().find(|account| account.policy.group == policy)?))
    }
}
