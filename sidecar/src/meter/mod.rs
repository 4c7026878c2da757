//! Counts the tokens and spend of LLM calls.

use http::{Request, Response, request::Parts};

use crate::{
    admission::Admission,
    body::{Body, BoxError},
    inbound,
};

/// Serves an inbound request that a limit on tokens, cost or models may apply to.
pub async fn serve<F: Future<Output = Result<Response<Body>, BoxError>>>(
    admission: &Admission,
    head: Parts,
    body: Body,
    forward: impl FnOnce(Request<Body>) -> F,
) -> Result<Response<Body>, BoxError> {
    match inbound::admit(admission, &head, body).await {
        Ok((permit, body)) => Ok(permit.attach(forward(Request::from_parts(head, body)).await?)),
        Err(refusal) => Ok(*refusal),
    }
}
