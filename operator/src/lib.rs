//! The Headgate operator.
