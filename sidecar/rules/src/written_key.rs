//! A key as a person writes it in an override or an adjustment, with one value for each part.

use headgate_crds::{KeySource, Limit, PolicySpec, Property};
use headgate_limiter::KeyId;

use crate::{
    Error, Secret,
    fingerprint::descriptor_bucket,
    key::{self, Key, written_address},
};

pub struct WrittenKey<'a> {
    pub limit: &'a Limit,
    pub values: &'a [String],
}

impl<'a> WrittenKey<'a> {
    pub fn bucket(&self, secret: &Secret) -> Result<KeyId, Error> {
        Ok(self.bucket_under(&Key::new(&self.limit.key)?, secret))
    }

    pub(crate) fn bucket_under(&self, key: &Key, secret: &Secret) -> KeyId {
        if self.limit.descriptor.is_empty() {
            key.bucket_of(self.values, secret)
        } else {
            descriptor_bucket(self.values.iter().map(String::as_str), secret)
        }
    }

    /// Whether no value stands for a secret.
    pub fn is_public(&self) -> bool {
        let mut entries = self.limit.descriptor.iter().filter(|entry| entry.forms_key());
        entries.all(|entry| entry.reveal) && self.parts().all(|(source, _)| key::is_public(source))
    }

    /// The value that stands for a consumer's name.
    pub fn consumer(&self) -> Option<&'a str> {
        let mut parts = self.parts();
        parts.find(|(source, _)| source.from == Some(Property::Consumer)).map(|(_, value)| value)
    }

    /// Why no request can have this key, with the fix. It never repeats a value.
    pub fn why_unmatchable(&self, spec: &PolicySpec) -> Option<&'static str> {
        let entries = self.limit.descriptor.iter().filter(|entry| entry.forms_key());
        if entries.zip(self.values).any(|(entry, value)| !entry.fits(value)) {
            return Some("it does not fit the descriptor; write a whole value that Envoy sends");
        }
        self.parts().find_map(|(source, value)| why_unmatchable(source, value, spec))
    }

    /// Each value, with the source that it stands for.
    fn parts(&self) -> impl Iterator<Item = (&'a KeySource, &'a str)> {
        self.limit.key.iter().zip(self.values).filter_map(|(first, value)| {
            let are_addresses = first.chain().map(|it| it.from == Some(Property::ClientIp));
            Some((first.chain().nth(key::written_source(are_addresses, value))?, value.as_str()))
        })
    }
}

fn why_unmatchable(source: &KeySource, value: &str, spec: &PolicySpec) -> Option<&'static str> {
    let is_name = |name: &str| {
        !name.is_empty()
            && name.bytes().all(|b| matches!(b, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'.'))
    };
    let has_all_consumers_inline = spec.consumer_selector.is_none();
    let (can_match, fix) = match (source.from, &source.consumer_label) {
        _ if value.is_empty() => {
            (false, "requests with an empty value share one bucket; remove it")
        }
        (Some(Property::ClientIp), _) => (
            written_address(value).is_some(),
            "it is not one address; write each on its own, or match a range with clientCIDRs",
        ),
        (Some(Property::ServiceAccount | Property::Workload), _) => (
            value.split_once('/').is_some_and(|(space, name)| is_name(space) && is_name(name)),
            "a service account or workload is written namespace/name",
        ),
        (Some(Property::Namespace), _) => (is_name(value), "write the namespace's name alone"),
        (Some(Property::Method), _) => {
            (value.parse::<http::Method>().is_ok(), "write one method, such as POST")
        }
        (Some(Property::Host), _) => {
            (!value.contains(['/', '*', ' ']), "write one host, such as api.example.com")
        }
        (Some(Property::Path), _) => (!value.contains('?'), "write the path without its query"),
        (Some(Property::Target), _) => {
            let targets = spec.egress.as_ref().map_or(&[][..], |egress| &egress.targets);
            (
                targets.is_empty() || targets.iter().any(|target| target.name == value),
                "use a name from spec.egress.targets",
            )
        }
        (Some(Property::Consumer), _) if has_all_consumers_inline => (
            spec.consumers.iter().any(|consumer| consumer.name == value),
            "use a name from spec.consumers",
        ),
        (_, Some(label)) if has_all_consumers_inline => (
            spec.consumers
                .iter()
                .any(|it| it.labels.get(label).is_some_and(|found| found == value)),
            "no consumer has this value of the label; check spec.consumers",
        ),
        _ if source.header.is_some() => {
            (value.trim_ascii() == value, "a header's value is trimmed; remove the space around it")
        }
        _ => (true, ""),
    };
    (!can_match).then_some(fix)
}
