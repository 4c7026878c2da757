//! What replies look like.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ResponseStyle {
    /// The status of a refusal, from 400 to 599. Default: 429.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub status: Option<u16>,
    /// Which quota headers replies carry: `Standard` (the default: IETF `RateLimit` and
    /// `RateLimit-Policy`), `Draft6` (`RateLimit-Limit` and so on), `Legacy` (`X-RateLimit-Limit`
    /// and so on). `[]` is none. When several enforcing policies cover a request, the one that
    /// lists the fewest styles is used.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub headers: Option<Vec<HeaderStyle>>,
    /// The body of a refusal, up to 8 KiB. `${reason}`, `${limit}` (its name), `${retryAfter}` and `${detail}` are filled in, escaped for the content type. Default: an RFC 9457 problem.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub body: Option<String>,
    /// The type of `body`. Default: `application/json` if it starts with `{` or `[`, and otherwise `text/plain`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub content_type: Option<String>,
    /// Up to 16 more headers for a refusal. Values are filled in as `body` is.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub add_headers: BTreeMap<String, String>,
    /// The origins whose pages may read a refusal of a request with cookies, such as
    /// `https://shop.example`. Pages of any other origin can read a refusal only if they send no
    /// cookies.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cors_origins: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum HeaderStyle {
    Standard,
    Draft6,
    Legacy,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct LimitResponse {
    /// In place of the policy's `response.status`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub status: Option<u16>,
    /// In place of the policy's `response.body`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub body: Option<String>,
    /// The type of this `body`. Default: as for the policy's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub content_type: Option<String>,
    /// Added to the policy's `response.addHeaders`, and in place of any with the same name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub add_headers: BTreeMap<String, String>,
}

/// A refusal's body as its author wrote it.
#[derive(Clone, Copy)]
pub struct OwnBody<'a> {
    pub template: &'a str,
    pub content_type: &'a str,
}

impl ResponseStyle {
    /// The limit's body, or else the policy's.
    pub fn body_for<'a>(&'a self, limit: Option<&'a LimitResponse>) -> Option<OwnBody<'a>> {
        let template = limit.and_then(|own| own.body.as_deref()).or(self.body.as_deref())?;
        let stated = limit.and_then(|own| own.content_type.as_deref());
        let content_type =
            stated.or(self.content_type.as_deref()).unwrap_or_else(|| {
                match template.trim_start().starts_with(['{', '[']) {
                    true => "application/json",
                    false => "text/plain; charset=utf-8",
                }
            });
        Some(OwnBody { template, content_type })
    }
}
