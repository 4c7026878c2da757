//! The policy types and their one validator.
