//! The buckets of one limit that a request is charged to.

use std::ops::Deref;

use headgate_limiter::KeyId;
use smallvec::SmallVec;

/// There is usually one bucket. A batch may have one for each call. A request that repeats a key
/// source with different values is charged to three: those of its first value and its last, and the
/// shared one, since the app may read any of the values.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Buckets {
    keys: SmallVec<KeyId, 3>,
    /// For a batch, how many of its calls each key is charged for. Otherwise empty.
    calls: Vec<u32>,
}

impl Buckets {
    #[inline]
    pub(crate) fn of(keys: &[KeyId]) -> Self {
        Self { keys: SmallVec::from(keys), calls: Vec::new() }
    }

    /// Each bucket, with the number of calls that it is charged for.
    #[inline]
    pub fn charges(&self) -> impl Iterator<Item = (KeyId, u32)> {
        let calls = |place| self.calls.get(place).copied().unwrap_or(1);
        self.keys.iter().enumerate().map(move |(place, key)| (*key, calls(place)))
    }

    /// Charges `calls` more to each of `keys`. Only for buckets that began empty.
    pub(crate) fn add(&mut self, keys: &[KeyId], calls: u32) {
        for key in keys {
            match self.keys.iter().position(|known| known == key) {
                Some(place) => self.calls[place] = self.calls[place].saturating_add(calls),
                None => {
                    self.keys.push(*key);
                    self.calls.push(calls);
                }
            }
        }
    }
}

impl Deref for Buckets {
    type Target = [KeyId];

    #[inline]
    fn deref(&self) -> &[KeyId] {
        &self.keys
    }
}
