//! Real sidecar processes on loopback, with real sockets on both sides.
#![cfg(test)]

mod file_mode;
mod support;
