//! Whose request it is, and how urgent, under a limit with `share`.

use headgate_crds as crds;
use headgate_limiter::{KeyId, ShareSpec, TenantId};

use crate::{
    Error, SHARED_KEY, Secret, View, key::Key, matcher::Entry, patterns::Patterns, show_key,
};

pub struct Share {
    by: Key,
    priorities: Vec<Vec<Entry>>,
}

impl Share {
    pub(crate) fn new(share: &crds::Share, patterns: &mut Patterns) -> Result<Self, Error> {
        let priorities = share.priorities.iter().map(|one| Entry::list(&one.matches, patterns));
        Ok(Self { by: Key::new(&share.by)?, priorities: priorities.collect::<Result<_, _>>()? })
    }

    pub(crate) fn spec(&self, share: &crds::Share, secret: &Secret) -> ShareSpec {
        let weigh = |one: &crds::Weight| (tenant(self.by.bucket_of(&one.key, secret)), one.weight);
        ShareSpec {
            weights: share.weights.iter().map(weigh).collect(),
            lowest_priority: self.priorities.len() as u8,
            only_counts: false,
        }
    }

    /// Requests that lack a source, or repeat one with different values, are all one tenant.
    pub fn tenant(&self, view: &View<'_>) -> TenantId {
        tenant(if let [only] = self.by.buckets(view, view.request.body)[..] {
            only
        } else {
            SHARED_KEY
        })
    }

    /// Whether the request repeats a source with different values.
    pub fn has_several_tenants(&self, view: &View<'_>) -> bool {
        self.by.buckets(view, view.request.body).len() > 1
    }

    /// The index of the first entry of `priorities` that the request matches, or their count if it
    /// matches none. Every reading of the request must match, or a client could jump the queue by
    /// spelling a path oddly.
    pub fn priority(&self, view: &View<'_>) -> u8 {
        let misses = |entries: &&Vec<Entry>| !entries.iter().any(|entry| entry.surely_fits(view));
        self.priorities.iter().take_while(misses).count() as u8
    }

    /// Whether [`Self::describe_tenant`] can ever answer.
    pub fn has_public_tenants(&self) -> bool {
        self.by.can_be_described()
    }

    /// The request's tenant in words, unless part of it is a secret.
    pub fn describe_tenant(&self, view: &View<'_>) -> Option<String> {
        self.by
            .describe(view, view.request.body)
            .filter(|_| self.tenant(view) != tenant(SHARED_KEY))
    }
}

fn tenant(key: KeyId) -> TenantId {
    TenantId((key.0 >> 32) as u32)
}

/// How a tenant appears to people where its name is a secret, or not known.
pub fn show_tenant(id: TenantId) -> String {
    if id == tenant(SHARED_KEY) { show_key(SHARED_KEY) } else { format!("{:08x}", id.0) }
}

/// The key under which a tenant's name is kept, among the names of its limit's keys.
pub fn tenant_key(tenant: TenantId) -> headgate_limiter::KeyId {
    headgate_limiter::KeyId(tenant.0.into())
}
