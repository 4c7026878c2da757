//! Reads a request's body for the limits that match or are keyed by its fields.

use std::time::Duration;

use bytes::Bytes;
use headgate_base::body::Body;
use headgate_rules::{MAX_BODY_BYTES, calls_in_long_body};
use http::HeaderMap;

use super::{
    Gate, Rejection,
    covering::Need,
    read_ahead::{End, read_for, read_start_for},
};

const BODY_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct KeyedBody {
    /// Empty unless all of it was read.
    pub whole: Bytes,
    /// If there is a body that was not read, the most calls that it may hold.
    pub unread_calls: Option<u32>,
}

impl KeyedBody {
    /// A body that nothing waits for, such as a stream, counts as one call.
    pub fn unread(has_body: bool) -> Self {
        Self { whole: Bytes::new(), unread_calls: has_body.then_some(1) }
    }
}

/// Also returns the body to forward.
pub async fn read(
    gate: &Gate,
    headers: &HeaderMap,
    body: Body,
    need: Need,
) -> Result<(KeyedBody, Body), Rejection> {
    // Metering may have read it already, and prompts are often longer than the cap.
    if let Body::Bytes(whole) = &body {
        return Ok((KeyedBody { whole: whole.clone(), unread_calls: None }, body));
    }
    let mut read = read_for(need, gate, body, MAX_BODY_BYTES, BODY_TIMEOUT).await?;
    if read.end == End::TooLarge && read.start.is_empty() {
        // Its first bytes tell a batch from one call.
        read = read_start_for(need, read.body, BODY_TIMEOUT).await?;
    }
    let keyed = match read.end {
        End::Whole => KeyedBody { whole: read.start, unread_calls: None },
        End::TooLarge => {
            let unread_calls = Some(calls_in_long_body(&read.start, headers));
            KeyedBody { whole: Bytes::new(), unread_calls }
        }
        End::TooSlow | End::NoRoom => KeyedBody::unread(true),
    };
    Ok((keyed, read.body))
}
