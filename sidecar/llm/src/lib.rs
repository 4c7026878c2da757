//! Token estimates, usage and errors of LLM APIs.
