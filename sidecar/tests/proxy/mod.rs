//! The proxy changes nothing about how an app behaves.
