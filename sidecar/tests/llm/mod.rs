//! LLM metering and egress.
