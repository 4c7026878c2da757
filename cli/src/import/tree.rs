//! A domain's descriptors as a tree in Headgate's terms, less what cannot be carried over.

use std::collections::HashSet;

use headgate_crds::{DescriptorEntry, Period};

use super::{
    Remarks,
    config::{Descriptor, RateLimit},
};
use crate::explain::descriptors::show;

/// ratelimit counts its windows from the Unix epoch, with 30 days to a month and 365 to a year.
const UNITS: [(&str, &str); 7] = [
    ("second", "1s"),
    ("minute", "1m"),
    ("hour", "1h"),
    ("day", "1d"),
    ("week", "1w"),
    ("month", "30d"),
    ("year", "365d"),
];

#[derive(Default)]
pub struct Node {
    pub entry: DescriptorEntry,
    pub rule: Option<Rule>,
    pub children: Vec<Node>,
}

pub struct Rule {
    pub name: Option<String>,
    /// `None` is unlimited.
    pub rate: Option<(u32, Period)>,
    pub is_shadow: bool,
    pub replaces: Vec<String>,
}

/// Whether every value that fits `inner` fits `outer`. Two entries that share a value always
/// have one inside the other.
pub fn covers(outer: &DescriptorEntry, inner: &DescriptorEntry) -> bool {
    outer.key == inner.key
        && match (&outer.value, &outer.prefix) {
            (Some(_), _) => outer.value == inner.value,
            (_, Some(prefix)) => {
                inner.value.iter().chain(&inner.prefix).any(|text| text.starts_with(prefix))
            }
            _ => true,
        }
}

pub fn build(domain: &str, descriptors: Vec<Descriptor>, remarks: &mut Remarks) -> Vec<Node> {
    Builder { domain, path: Vec::new(), remarks }.level(descriptors)
}

struct Builder<'a> {
    domain: &'a str,
    path: Vec<DescriptorEntry>,
    remarks: &'a mut Remarks,
}

impl Builder<'_> {
    fn level(&mut self, descriptors: Vec<Descriptor>) -> Vec<Node> {
        let (mut nodes, mut seen, mut wildcards) = (Vec::new(), HashSet::new(), Vec::new());
        for descriptor in descriptors {
            let entry = entry(&descriptor);
            self.path.push(entry.clone());
            let earlier = wildcards.iter().find(|it| entry.prefix.is_some() && covers(it, &entry));
            if !seen.insert((descriptor.key.clone(), descriptor.value.clone())) {
                self.lose("it is listed twice, which ratelimit refuses too; merge the two");
            } else if descriptor.key.is_empty() {
                self.lose("it has no key, which ratelimit refuses too");
            } else if entry.value.iter().chain(&entry.prefix).any(|text| text.contains('*')) {
                self.lose("Headgate has a * only at the end of a value; match on a prefix, or have Envoy send a fixed value for these requests");
            } else if let Some(earlier) = earlier {
                let earlier = show(std::slice::from_ref(earlier));
                self.note(&format!(
                    "left out: ratelimit never reaches it, as {earlier} comes first"
                ));
            } else {
                wildcards.extend(entry.prefix.is_some().then(|| entry.clone()));
                nodes.push(self.node(entry, descriptor));
            }
            self.path.pop();
        }
        nodes
    }

    fn node(&mut self, entry: DescriptorEntry, descriptor: Descriptor) -> Node {
        let in_limit = descriptor.rate_limit.iter().flat_map(|limit| limit.unknown.keys());
        for field in descriptor.unknown.keys().chain(in_limit) {
            self.lose(&format!("the unknown field {field}"));
        }
        if descriptor.quota_mode {
            self.lose("quota_mode; the limit is imported as an ordinary one, which refuses as soon as it is spent");
        }
        if descriptor.share_threshold && entry.prefix.is_none() {
            self.lose("share_threshold, which needs a value that ends in *");
        }
        if entry.reveal {
            self.note("values are shown in status and `headgate top`, not as metric labels");
        }
        let rule = descriptor.rate_limit.and_then(|it| self.rule(it, descriptor.shadow_mode));
        Node { entry, rule, children: self.level(descriptor.descriptors) }
    }

    fn rule(&mut self, limit: RateLimit, is_shadow: bool) -> Option<Rule> {
        let unit = limit.unit.unwrap_or_default().to_lowercase();
        let per =
            UNITS.iter().find(|(name, _)| *name == unit).and_then(|(_, per)| per.parse().ok());
        if per.is_some() == limit.unlimited {
            self.lose(&match per {
                Some(_) => "it has both a unit and unlimited, which ratelimit refuses too".into(),
                None => format!("its unit {unit:?} is none of {}", UNITS.map(|it| it.0).join(", ")),
            });
            return None;
        }
        match unit.as_str() {
            "week" => {
                self.note("weeks start on Monday; by default ratelimit starts them on Thursday")
            }
            "month" => {
                self.note("a month is 30d, as in ratelimit by default; 1mo follows the calendar")
            }
            "year" => {
                self.note("a year is 365d, as in ratelimit by default; 1y follows the calendar")
            }
            _ => {}
        }
        Some(Rule {
            name: limit.name.filter(|name| !name.is_empty()),
            rate: per.map(|per| (limit.requests_per_unit, per)),
            is_shadow,
            replaces: limit.replaces.into_iter().map(|replaced| replaced.name).collect(),
        })
    }

    fn lose(&mut self, what: &str) {
        self.remarks.lost.push(format!("{}: {}: {what}", self.domain, show(&self.path)));
    }

    fn note(&mut self, what: &str) {
        self.remarks.notes.push(format!("{}: {}: {what}", self.domain, show(&self.path)));
    }
}

fn entry(descriptor: &Descriptor) -> DescriptorEntry {
    let prefix = descriptor.value.strip_suffix('*').map(String::from);
    let value =
        Some(descriptor.value.clone()).filter(|value| !value.is_empty() && prefix.is_none());
    let shared = descriptor.share_threshold && prefix.is_some();
    let is_in_metrics = descriptor.detailed_metric || descriptor.value_to_metric;
    let reveal = is_in_metrics && value.is_none() && !shared;
    DescriptorEntry { key: descriptor.key.clone(), value, prefix, shared, reveal }
}
