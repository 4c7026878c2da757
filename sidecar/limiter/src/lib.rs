//! Rate limits shared between pods, as a pure state machine: no sockets, clock or async.
//!
//! The request path calls [`Limiter::decide`] and [`Limiter::settle`]. A gossip task feeds
//! [`Limiter::receive`], calls [`Limiter::tick`] at [`Limiter::next_wake`], and after either
//! drains [`Limiter::poll_transmit`] and [`Limiter::poll_verdict`].
#![allow(dead_code)]

mod decision;
mod limiter;
mod spec;
mod stats;

/// The messages of `gossip.proto`.
pub mod wire {
    include!(concat!(env!("OUT_DIR"), "/headgate.gossip.v1.rs"));
}

pub use decision::{Charge, Decision, Lower, Reading, Readings, Receipt, Refusal, Ticket, Verdict};
pub use limiter::Limiter;
pub use spec::*;
pub use stats::{Budget, GroupHealth, KeyUsage, LimitStats, NodeStats};
pub use wire::Message;
