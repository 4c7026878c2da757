//! The gRPC definitions.

/// The stream between a sidecar and the operator.
pub mod control {
    tonic::include_proto!("headgate.control.v1");
}
