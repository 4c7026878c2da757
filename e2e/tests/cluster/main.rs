//! Headgate on real Kubernetes. `e2e/run` sets the cluster up and runs these.
#![allow(clippy::unwrap_used)]

mod harness;
mod policy;
