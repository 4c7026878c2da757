//! What a policy can express.
