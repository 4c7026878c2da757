//! The path of a call into the pod: identify, shed, decide, forward, settle.

use std::sync::atomic::Ordering::Relaxed;

use http::{Request, Response};

use crate::{
    admission::{Admission, Call},
    body::{Body, BoxError},
    meter,
    proxy::Connection,
};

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
        Err(refusal) => return Ok(meter::refuse(&admission, &head, &refusal)),
    };
    connection.holds_capacity.store(true, Relaxed);
    let response = if admission.needs(&head, |_, rule| rule.reads_llm_call).is_some() {
        Box::pin(meter::serve(&admission, head, body, forward)).await?
    } else {
        let (keyed_body, body) = match admission.read_keyed_body(&head, body).await {
            Ok(read) => read,
            Err(failure) => return Ok(*failure),
        };
        let permit = match admission.admit(Call { body: &keyed_body, ..Call::new(&head) }).await {
            Ok(permit) => permit,
            Err(refusal) => return Ok(meter::refuse(&admission, &head, &refusal)),
        };
        drop(keyed_body);
        connection.holds_capacity.store(permit.holds_slots() || place.is_enforced(), Relaxed);
        let response = forward(Request::from_parts(head, body)).await?;
        permit.attach(response)
    };
    Ok(place.attach(response))
}
