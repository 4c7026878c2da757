//! The config file of envoyproxy/ratelimit.

use std::collections::BTreeMap;

use anyhow::{anyhow, ensure};
use headgate_crds::manifest::read_documents;
use serde::{Deserialize, Deserializer, de::IgnoredAny};

use super::Remarks;

/// The files of one domain are merged, as ratelimit does under `MERGE_DOMAIN_CONFIG`.
pub type Domains = BTreeMap<String, Vec<Descriptor>>;
type Unknown = BTreeMap<String, IgnoredAny>;

/// A config, or a Kubernetes object that may hold some.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Document {
    domain: Option<String>,
    #[serde(deserialize_with = "null_as_default")]
    descriptors: Vec<Descriptor>,
    kind: Option<String>,
    #[serde(deserialize_with = "null_as_default")]
    data: BTreeMap<String, Option<String>>,
    #[serde(deserialize_with = "null_as_default")]
    items: Vec<Document>,
    #[serde(flatten)]
    unknown: Unknown,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Descriptor {
    #[serde(deserialize_with = "null_as_default")]
    pub key: String,
    /// Empty is any value.
    #[serde(deserialize_with = "null_as_default")]
    pub value: String,
    pub rate_limit: Option<RateLimit>,
    #[serde(deserialize_with = "null_as_default")]
    pub descriptors: Vec<Descriptor>,
    #[serde(deserialize_with = "null_as_default")]
    pub shadow_mode: bool,
    #[serde(deserialize_with = "null_as_default")]
    pub share_threshold: bool,
    #[serde(deserialize_with = "null_as_default")]
    pub detailed_metric: bool,
    #[serde(deserialize_with = "null_as_default")]
    pub value_to_metric: bool,
    #[serde(deserialize_with = "null_as_default")]
    pub quota_mode: bool,
    #[serde(flatten)]
    pub unknown: Unknown,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct RateLimit {
    pub name: Option<String>,
    pub unit: Option<String>,
    pub requests_per_unit: u32,
    #[serde(deserialize_with = "null_as_default")]
    pub unlimited: bool,
    #[serde(deserialize_with = "null_as_default")]
    pub replaces: Vec<Replaced>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Replaced {
    pub name: String,
}

fn null_as_default<'de, D: Deserializer<'de>, T: Default + Deserialize<'de>>(
    deserializer: D,
) -> Result<T, D::Error> {
    Ok(Option::deserialize(deserializer)?.unwrap_or_default())
}

pub fn read(
    file: &str,
    bytes: &[u8],
    domains: &mut Domains,
    remarks: &mut Remarks,
) -> anyhow::Result<()> {
    let documents = read_documents::<Option<Document>>(bytes)
        .map_err(|finding| anyhow!("{file}:{}: {}", finding.line, finding.problem.message))?;
    documents.into_iter().flatten().try_for_each(|document| document.add(file, domains, remarks))
}

impl Document {
    fn add(self, file: &str, domains: &mut Domains, remarks: &mut Remarks) -> anyhow::Result<()> {
        match self.kind.as_deref() {
            None => {
                let domain = self.domain.unwrap_or_default();
                ensure!(
                    !domain.is_empty(),
                    "{file}: has no domain, so it is not a ratelimit config"
                );
                let unknown = self.unknown.keys();
                remarks
                    .lost
                    .extend(unknown.map(|field| format!("{domain}: the unknown field {field}")));
                domains.entry(domain).or_default().extend(self.descriptors);
            }
            Some("ConfigMap") => {
                // The same manifest often holds other programs' config too.
                let texts =
                    self.data.iter().filter_map(|(name, text)| Some((name, text.as_ref()?)));
                for (name, text) in texts
                    .filter(|(_, text)| text.contains("descriptors") && !text.contains("@type"))
                {
                    read(&format!("{file}[{name}]"), text.as_bytes(), domains, remarks)?;
                }
            }
            Some(_) => {
                self.items.into_iter().try_for_each(|item| item.add(file, domains, remarks))?
            }
        }
        Ok(())
    }
}
