//! Ends a client's connection so that its last reply arrives.

use std::time::Duration;

use headgate_base::counters::Fault;
use http::StatusCode;
use tokio::{io::AsyncWriteExt, time::timeout};

use crate::{
    connection::Connection,
    sniff::{self, Protocol},
    socket::Socket,
};

/// Closing with unread input resets the connection, which can destroy a reply in transit. Input is
/// therefore discarded until it pauses for `LINGER_PAUSE`, or for `LINGER_TOTAL` in all.
const LINGER_PAUSE: Duration = Duration::from_secs(2);
pub const LINGER_TOTAL: Duration = Duration::from_secs(30);

/// A client that is turned away has this long to show its protocol, and then to stop sending.
const TURN_AWAY_PATIENCE: Duration = Duration::from_millis(200);
/// HTTP/2's empty SETTINGS, and a GOAWAY which says that no stream was processed.
const HTTP2_REFUSAL: &[u8] = b"\0\0\0\x04\0\0\0\0\0\0\0\x08\x07\0\0\0\0\0\0\0\0\0\0\0\0\0";

/// Sends a last HTTP/1 reply on a connection that hyper is not serving.
pub async fn refuse(client: &Socket, status: StatusCode) {
    let _ = timeout(LINGER_PAUSE, client.clone().write_all(&last_reply(status))).await;
    linger(client).await;
}

/// Refuses a client in its own protocol when memory is short, without starting hyper or h2.
pub async fn turn_away(connection: &Connection) {
    let (client, proxy) = (&connection.client, connection.proxy);
    let Ok(_permit) = proxy.refusals.try_acquire() else {
        return proxy.process.counters.fault(Fault::TooManyConnections);
    };
    // An upload would otherwise keep a whole receive buffer full, which the permit does not cover.
    client.set_throttled(true);
    let sent = timeout(TURN_AWAY_PATIENCE, client.receive()).await.ok().flatten();
    let refusal = match sniff::classify(&{ sent }.unwrap_or_default(), connection.port_kind()) {
        Some(Protocol::Http1) => &last_reply(StatusCode::SERVICE_UNAVAILABLE),
        Some(Protocol::Http2) => HTTP2_REFUSAL,
        _ => return client.reset_on_close(),
    };
    let _ = timeout(TURN_AWAY_PATIENCE, async {
        let _ = client.clone().write_all(refusal).await;
        linger(client).await;
    })
    .await;
}

fn last_reply(status: StatusCode) -> Vec<u8> {
    let retry = if status == StatusCode::SERVICE_UNAVAILABLE { "retry-after: 1\r\n" } else { "" };
    format!("HTTP/1.1 {status}\r\n{retry}connection: close\r\ncontent-length: 0\r\n\r\n").into()
}

pub async fn linger(client: &Socket) {
    let discard = async {
        client.shut().await;
        while let Ok(Some(_)) = timeout(LINGER_PAUSE, client.receive()).await {}
    };
    let _ = timeout(LINGER_TOTAL, discard).await;
}
