//! Answering for an Envoy.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::is_default;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Envoy {
    /// The `domain` of Envoy's rate limit filter.
    pub domain: String,
    /// Descriptors that have no limit, and win over less specific ones that do.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unlimited: Vec<Unlimited>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Unlimited {
    /// Entries match in order, at equal depth.
    pub descriptor: Vec<DescriptorEntry>,
    /// Limits that are skipped for a call that carries this descriptor.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub replaces: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DescriptorEntry {
    /// The entry's key.
    pub key: String,
    /// The entry's value. It wins over `prefix`, and both over an entry with neither, which gives each value its own bucket.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub value: Option<String>,
    /// The start of the entry's value. Each value that fits has its own bucket. The longest prefix wins.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prefix: Option<String>,
    /// All values that fit share one bucket.
    #[serde(default, skip_serializing_if = "is_default")]
    pub shared: bool,
    /// Show the value in status and logs, instead of a fingerprint.
    #[serde(default, skip_serializing_if = "is_default")]
    pub reveal: bool,
}

impl DescriptorEntry {
    /// Whether each value of the entry has its own bucket.
    pub fn forms_key(&self) -> bool {
        self.value.is_none() && !self.shared
    }
}
