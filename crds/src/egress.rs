//! Calls out of a pod.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Duration, is_default};

/// On a Secret, names the one host that its entries may be sent to.
pub const HOST_ANNOTATION: &str = "headgate.dev/host";

const MAX_CREDENTIAL_BYTES: usize = 16 << 10;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Egress {
    /// The app calls `http://127.0.0.1:4740/NAME/...`.
    pub name: String,
    /// Tried in order; all speak the same API. With none, this policy adds its limits to the one that owns the name. At most 32.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub targets: Vec<Target>,
    /// Retries failed calls. Default: none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retry: Option<Retry>,
    /// Also obey the provider's own remaining-quota headers. Default: false.
    #[serde(default, skip_serializing_if = "is_default")]
    pub follow_headers: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Target {
    /// Names the target in a limit's `targets`.
    pub name: String,
    /// The base URL, `https://` or `http://`.
    pub url: String,
    /// The models that this target serves; each may end in `*`. Default: all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub models: Vec<String>,
    /// Replaces the caller's credential, which otherwise goes only to the first target's host.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub credential: Option<Credential>,
    /// PEM certificates of a private CA, trusted for this target instead of the public ones.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ca_bundle: Option<String>,
}

impl Target {
    /// The credential in entry `key` of the Secret called `name`. `secret` is its host annotation
    /// and that entry, or `None` if there is no such Secret. No error quotes the entry.
    pub fn read_credential(
        &self,
        name: &str,
        key: &str,
        secret: Option<(&str, Option<&[u8]>)>,
    ) -> Result<String, String> {
        let url = self.url.parse::<http::Uri>().unwrap_or_default();
        let host = url.host().unwrap_or_default();
        let spellings = [host, url.authority().map_or(host, |authority| authority.as_str())];
        let (_, entry) = secret
            .filter(|(allowed, _)| spellings.iter().any(|s| s.eq_ignore_ascii_case(allowed.trim())))
            .ok_or_else(|| {
                format!("there is no Secret {name} with the annotation {HOST_ANNOTATION}={host}; create or annotate it")
            })?;
        let bytes = entry.ok_or_else(|| format!("Secret {name} has no entry {key:?}; add it"))?;
        // A file or `echo` leaves a line end that is no part of the credential.
        let value = str::from_utf8(bytes).unwrap_or_default().trim_start_matches('\u{feff}').trim();
        let is_plain = value.bytes().all(|byte| byte == b' ' || byte.is_ascii_graphic());
        if is_plain && (1..=MAX_CREDENTIAL_BYTES).contains(&value.len()) {
            Ok(value.into())
        } else {
            Err(format!(
                "entry {key:?} of Secret {name} cannot go in a header; use one line of ASCII, at most {MAX_CREDENTIAL_BYTES} bytes"
            ))
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Credential {
    /// The Secret must carry the annotation `headgate.dev/host`, naming the URL's host.
    pub secret_ref: SecretRef,
    /// The header that carries it. Default: `Authorization`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub header: Option<String>,
    /// Put before the value. Default: `"Bearer "` in `Authorization`, and nothing in other headers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prefix: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SecretRef {
    /// The Secret's name.
    pub name: String,
    /// The entry that holds the credential.
    pub key: String,
    /// The Secret's namespace. Only in a ClusterRateLimitPolicy, which requires it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Retry {
    /// Tries in all, the first included, from 1 to 10. Default: 3.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub attempts: Option<u8>,
    /// The statuses that are retried. Default: 429, 503 and 529.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub statuses: Vec<u16>,
    /// The longest first wait. It doubles with each try, and the wait is drawn at random below it. Default: 500ms.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backoff: Option<Duration>,
    /// Where the doubling stops. Default: 5s.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_backoff: Option<Duration>,
    /// No retry starts later than this after the call. Default: 60s.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeout: Option<Duration>,
}
