//! How callers are recognised.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Jwt {
    /// The `iss` that a token must carry.
    pub issuer: String,
    /// A token's `aud` must include one of these.
    pub audiences: Vec<String>,
    /// Where each sidecar fetches the signing keys: every 5 minutes, and on seeing an unknown key ID.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub jwks_url: Option<String>,
    /// The public signing keys as a JWKS in JSON text, instead of `jwksUrl`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub jwks: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Consumer {
    /// The value of `{from: Consumer}`.
    pub name: String,
    /// The SHA-256 of each of the consumer's keys, in hex: `printf %s "$KEY" | sha256sum`.
    pub key_sha256: Vec<String>,
    /// For `consumerLabel` keys and `consumerLabels` matches, such as a team or a plan.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
}
