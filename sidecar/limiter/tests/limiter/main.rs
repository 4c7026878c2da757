//! The limiter through its public API: alone, and as a simulated cluster in virtual time.
#![allow(clippy::unwrap_used)]

mod accuracy;
mod algorithms;
mod checkpoints;
mod cluster;
mod features;
mod hostile;
mod queues;
mod sim;
mod suggestions;
