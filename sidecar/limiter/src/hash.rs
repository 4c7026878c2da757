//! Hashing: seeded for tables, and fixed where pods must agree.

use crate::{KeyId, LimitId};

/// Seeded from the boot id, so that outsiders cannot aim at a bucket and simulations repeat.
pub(crate) type Seed = foldhash::fast::FixedState;
pub(crate) type Map<K, V> = hashbrown::HashMap<K, V, Seed>;
pub(crate) type Set<K> = hashbrown::HashSet<K, Seed>;

/// Keys are arbitrated, handed over and swept a shard at a time.
pub(crate) const SHARDS: usize = 64;

const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;

/// Part of the protocol: every release must give the same result.
pub(crate) fn shard_of(limit: LimitId, key: KeyId) -> usize {
    ((limit.0 ^ key.0).wrapping_mul(GOLDEN) >> 58) as usize
}

/// SplitMix64's output function over two values. Part of the protocol too.
pub(crate) fn mix(a: u64, b: u64) -> u64 {
    let mut x = a.wrapping_add(b.wrapping_add(1).wrapping_mul(GOLDEN));
    x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

/// Drops what `keep` rejects, and gives the memory back once most of it is unused.
pub(crate) fn prune<V>(map: &mut Map<KeyId, V>, mut keep: impl FnMut(KeyId, &mut V) -> bool) {
    map.retain(|key, value| keep(*key, value));
    if map.capacity() > 1024 + 4 * map.len() {
        map.shrink_to(2 * map.len());
    }
}
