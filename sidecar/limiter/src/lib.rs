//! Rate limiting algorithms and the sync protocol, as a pure state machine.
