//! The Headgate proxy.
