//! The policies in force, with what the sidecar keeps for each.

pub mod callers;
mod doubts;
mod header_styles;
pub mod jwt;
mod notes;
pub mod shedder;
pub mod tenants;

use std::{
    collections::BTreeMap,
    ops::Deref,
    sync::{Arc, atomic::AtomicU64},
};

use arc_swap::ArcSwap;
use headgate_base::{
    counters::Labels,
    memory::{Budget, Reservation, Share},
};
use headgate_crds::{Kind, Mode, PolicySpec, Port, RegexError};
use headgate_proto::control;
use headgate_rules::{self as rules, Pod};

use self::jwt::Verifier;
pub use self::{header_styles::HeaderStyles, notes::KeyNotes};

/// What a policy takes for each byte of its JSON: the text, the parsed spec and the compiled rules.
const BYTES_PER_SPEC_BYTE: usize = 12;

/// The config that requests meet. It is replaced whole.
pub type InForce = ArcSwap<Config>;

/// Gives the app's port that an entry of a policy's `ports` means.
pub type PortLookup = dyn Fn(&Port) -> Option<u16> + Send + Sync;

/// Why a policy cannot be put in force.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Invalid(#[from] headgate_crds::Problems),
    #[error("the fingerprint key is not 16 bytes")]
    FingerprintKey,
    #[error(transparent)]
    Rules(rules::Error),
    #[error(
        "it needs more than the {} MiB that the sidecar has left for config; use fewer regexes, overrides \
         or consumers, or raise the pod annotation headgate.dev/memory-limit",
        .0 >> 20
    )]
    TooLarge(usize),
    #[error("spec.jwt")]
    Jwt(#[from] jwt::Unfetched),
}

#[derive(Default)]
pub struct Config {
    /// In order of precedence.
    pub policies: Vec<Arc<Policy>>,
    /// Why the newest generation of a policy is not in force, by UID.
    pub refused: BTreeMap<String, String>,
    /// The version of the adjustments in force for each policy that has any, by UID.
    pub adjustments: BTreeMap<String, u64>,
    /// The pod that the sidecar runs in.
    pub pod: Arc<Pod>,
    /// The app's ports on which a mesh's identity header is believed.
    pub identity_ports: Vec<u32>,
}

pub struct Policy {
    compiled: rules::Policy,
    /// Empty for a cluster policy.
    pub namespace: String,
    pub generation: i64,
    /// The name of the consumers that it selects.
    pub consumer_set: String,
    /// The secret value of each egress target's credential, by target name.
    pub credentials: BTreeMap<String, String>,
    pub verifier: Option<Arc<Verifier>>,
    pub header_styles: HeaderStyles,
    /// Whether any rule needs more of a request than its head.
    pub reads_bodies: bool,
    /// `Some` if anything needs the calling pod, and true if that is enforced, so that a request
    /// waits for the lookup.
    pub awaits_caller: Option<bool>,
    /// One for each rule.
    pub notes: Vec<Arc<KeyNotes>>,
    pub shedder: Option<Arc<shedder::Shedder>>,
    pub untrusted_forwards: AtomicU64,
    /// The last delivery of older sidecars' usage that was charged, in any generation.
    pub last_relay: Arc<AtomicU64>,
    pub memory: Reservation,
    pub doubts: doubts::Doubts,
}

impl Policy {
    /// Slow for a large policy. It fails if the policy would take more than `max_bytes` of memory.
    pub fn new(
        source: &control::Policy,
        previous: Option<&Self>,
        app_port: &PortLookup,
        budget: &'static Budget,
        max_bytes: usize,
    ) -> Result<Self, Error> {
        let spec_bytes = source.spec.len() * BYTES_PER_SPEC_BYTE;
        let max_regex_bytes =
            max_bytes.checked_sub(spec_bytes).ok_or(Error::TooLarge(max_bytes))?;
        // Reserved even if the budget is full, and traffic then gets less. Otherwise heavy load
        // could block a policy edit.
        let mut memory = budget.empty(Share::Config);
        memory.resize(spec_bytes);
        let kind = if source.namespace.is_empty() { Kind::Cluster } else { Kind::Namespaced };
        let spec = PolicySpec::parse_json(kind, &source.spec)?;
        let mut compiled = rules::Policy::new(rules::Source {
            uid: source.uid.clone(),
            name: source.name.clone(),
            namespace: (kind == Kind::Namespaced).then(|| source.namespace.clone()),
            secret: source.fingerprint_key[..].try_into().map_err(|_| Error::FingerprintKey)?,
            spec,
            max_regex_bytes: Some(max_regex_bytes),
        })
        .map_err(|error| match error {
            rules::Error::Regex(RegexError::TooLarge(_)) => Error::TooLarge(max_bytes),
            error => Error::Rules(error),
        })?;
        memory.resize(spec_bytes + compiled.regex_bytes);
        compiled.resolve_ports(app_port);
        let spec = &compiled.spec;
        let verifier = match previous.filter(|previous| previous.spec.jwt == spec.jwt) {
            Some(previous) => previous.verifier.clone(),
            None => spec.jwt.as_ref().map(|jwt| Verifier::start(jwt, budget)).transpose()?,
        };
        let notes = compiled.rules.iter().map(|rule| {
            let mut earlier =
                previous.iter().flat_map(|previous| previous.rules.iter().zip(&previous.notes));
            earlier
                .find(|(old, _)| old.spec.revision == rule.spec.revision)
                .map(|(_, notes)| notes.clone())
                .unwrap_or_else(|| Arc::new(KeyNotes::new(budget)))
        });
        Ok(Self {
            namespace: source.namespace.clone(),
            generation: source.generation,
            consumer_set: source.consumer_set.clone(),
            credentials: source.credentials.clone(),
            verifier,
            header_styles: HeaderStyles::of(&spec.response),
            reads_bodies: compiled.rules.iter().any(|rule| rule.reads_body || rule.reads_llm_call),
            awaits_caller: awaits_caller(spec),
            notes: notes.collect(),
            shedder: shedder::Shedder::of(spec, previous.and_then(|it| it.shedder.as_ref())),
            untrusted_forwards: AtomicU64::new(0),
            last_relay: previous.map(|it| it.last_relay.clone()).unwrap_or_default(),
            doubts: doubts::Doubts::default(),
            compiled,
            memory,
        })
    }

    pub fn is_made_from(&self, source: &control::Policy) -> bool {
        self.generation == source.generation
            && self.credentials == source.credentials
            && self.secret()[..] == source.fingerprint_key
    }

    /// The label is `policy_namespace`, since Prometheus sets `namespace` to the pod's own.
    pub fn metric_labels(&self) -> Labels {
        vec![("policy_namespace", self.namespace.clone()), ("policy", self.name.clone())]
    }

    pub fn is_dry_run(&self) -> bool {
        self.spec.mode == Some(Mode::DryRun)
    }
}

fn awaits_caller(spec: &PolicySpec) -> Option<bool> {
    let limits = spec.limits.iter().filter(|limit| limit.reads_calling_pod());
    let tiers = spec.tier_callers().filter(|caller| caller.describes_pod());
    let tiers = tiers.map(|_| spec.mode != Some(Mode::DryRun));
    limits.map(|limit| !spec.is_dry_run(limit)).chain(tiers).max()
}

impl Deref for Policy {
    type Target = rules::Policy;

    fn deref(&self) -> &rules::Policy {
        &self.compiled
    }
}
