//! The proxy that runs beside an app.
//!
//! A request goes one way: `proxy` accepts it, `admission` identifies, matches and decides,
//! `proxy` forwards it, and its permit settles. Config comes from `link` or `file`, and `sync`
//! keeps the limiter in step with its peers. Requests, gossip and control each have their own threads.

mod admin;
mod admission;
mod args;
mod body;
mod config;
mod drain;
mod egress;
mod envoy;
mod file;
mod https;
mod inbound;
mod jwt;
mod link;
mod meter;
mod metrics;
mod pod;
mod problem;
mod proxy;
mod read_ahead;
mod reconfigure;
mod report;
mod run;
mod sidecar;
mod sync;
mod workers;

pub use admin::inspect;
pub use args::Args;
pub use run::run;
use sidecar::Sidecar;
