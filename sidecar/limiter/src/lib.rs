//! Rate limits shared between pods, as a pure state machine: no sockets, clock or async.
//!
//! The request path calls [`Limiter::decide`] and [`Limiter::settle`]. A gossip task feeds
//! [`Limiter::receive`], calls [`Limiter::tick`] at [`Limiter::next_wake`], and after either
//! drains [`Limiter::poll_transmit`] and [`Limiter::poll_verdict`].
//!
//! Keys fall into 64 shards, and each shard has an *arbiter* and a *backup* among the pods. The
//! arbiter's level is the truth, and every other pod holds a copy. A pod refuses by itself when its
//! copy has no room, admits by itself within a small *allowance*, and otherwise *asks*. Whatever a
//! pod charges to a copy, it owes to the arbiter.
//!
//! From the bottom up: `usage` counts one key, `limit` decides for all keys of one limit, `group`
//! syncs the limits of one policy between its pods, and `limiter` takes a request through them.

mod decision;
mod group;
mod hash;
mod limit;
mod limiter;
mod output;
mod spec;
mod stats;
mod time;
mod usage;

/// The messages of `gossip.proto`.
pub mod wire {
    include!(concat!(env!("OUT_DIR"), "/headgate.gossip.v1.rs"));
}

pub use decision::{Charge, Decision, Reading, Readings, Receipt, Refusal, Ticket, Verdict};
pub use limit::{Checkpoint, SavedKey};
pub use limiter::Limiter;
pub use spec::*;
pub use stats::{Budget, GroupHealth, KeyUsage, LimitStats, NodeStats};
pub use wire::Message;
