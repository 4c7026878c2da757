//! The path of a call into the pod: identify, shed, decide, forward, settle.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use bytes::Bytes;
use http::{Request, Response, StatusCode, request::Parts};

use crate::{
    admission::{Admission, Call, Permit},
    body::{Body, BoxError},
    meter, problem,
    proxy::Connection,
    read_ahead::{End, read_ahead},
};

/// A longer body is not searched for a `bodyField`, so it shares the bucket of those without one.
const MAX_KEYED_BODY: usize = 1 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(10);
/// A dry-run limit must not hold up a slow upload.
const DRY_RUN_BODY_PATIENCE: Duration = Duration::from_millis(50);

/// Fails only if `forward` does.
pub async fn serve<F: Future<Output = Result<Response<Body>, BoxError>>>(
    connection: &Connection,
    request: Request<impl Into<Body>>,
    forward: impl FnOnce(Request<Body>) -> F,
) -> Result<Response<Body>, BoxError> {
    let (head, body) = request.map(Into::into).into_parts();
    let port = connection.destination.port;
    let mut admission =
        Admission::new(connection.sidecar, connection.peer, |policy| policy.covers_inbound(port));
    admission.identify(&head).await;
    let place = match admission.take_place(&head) {
        Ok(place) => place,
        Err(refusal) => return Ok(refusal.reply(&head.headers)),
    };
    connection.holds_capacity.store(true, Relaxed);
    let response = if admission.needs(&head, |rule| rule.reads_llm_call).is_some() {
        Box::pin(meter::serve(&admission, head, body, forward)).await?
    } else {
        let (permit, body) = match admit(&admission, &head, body).await {
            Ok(admitted) => admitted,
            Err(refusal) => return Ok(*refusal),
        };
        connection.holds_capacity.store(permit.holds_slots() || place.is_enforced(), Relaxed);
        let response = forward(Request::from_parts(head, body)).await?;
        permit.attach(response)
    };
    Ok(place.attach(response))
}

/// Decides a request that is no LLM call, reading its body first if a key needs that.
pub async fn admit(
    admission: &Admission,
    head: &Parts,
    mut body: Body,
) -> Result<(Permit, Body), Box<Response<Body>>> {
    let mut whole_body = Bytes::new();
    if let Some(need) = admission.needs(head, |rule| rule.reads_body) {
        let patience = if need.is_enforced { BODY_TIMEOUT } else { DRY_RUN_BODY_PATIENCE };
        let read = Box::pin(read_ahead(body, MAX_KEYED_BODY, patience))
            .await
            .map_err(|_| problem::broken_body())?;
        match read.end {
            End::Whole => whole_body = read.start,
            End::TooSlow if need.is_enforced => {
                return Err(problem::plain(
                    StatusCode::REQUEST_TIMEOUT,
                    "the request body did not arrive within 10 s",
                )
                .into());
            }
            End::NoRoom if need.is_enforced => {
                return Err(problem::plain(
                    StatusCode::SERVICE_UNAVAILABLE,
                    "too many request bodies are being read",
                )
                .into());
            }
            _ => {}
        }
        body = read.body;
    }
    match admission.admit(Call { body: &whole_body, ..Call::new(head) }).await {
        Ok(permit) => Ok((permit, body)),
        Err(refusal) => Err(refusal.reply(&head.headers).into()),
    }
}
