//! Real sidecar processes on loopback, with real sockets on both sides.
#![cfg(test)]

mod envoy;
mod file_mode;
mod limits;
mod llm;
mod mesh;
mod proxy;
mod support;
