//! Tells HTTP from other protocols, from whichever side speaks first.

use std::{collections::BTreeSet, time::Duration};

use bytes::BytesMut;
use parking_lot::RwLock;
use tokio::{
    io::AsyncReadExt,
    net::TcpStream,
    time::{sleep, timeout},
};

use super::{Connection, http1};

/// How long a client has to speak before the app is dialled, in case the app speaks first.
const CLIENT_HEAD_START: Duration = Duration::from_millis(2);
/// How long a silent client is kept when the app cannot be reached, so that HTTP gets its 502.
const WAIT_WITHOUT_APP: Duration = Duration::from_secs(1);
const WAIT_FOR_FIRST_REQUEST: Duration = Duration::from_secs(300);
const MAX_REQUEST_LINE: usize = 8192;
const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0";
const METHODS: [&[u8]; 10] = [
    b"GET ",
    b"HEAD ",
    b"POST ",
    b"PUT ",
    b"DELETE ",
    b"CONNECT ",
    b"OPTIONS ",
    b"TRACE ",
    b"PATCH ",
    b"PRI ",
];

/// What has been seen on each of the app's ports.
#[derive(Default)]
pub struct Protocols {
    http: RwLock<BTreeSet<u16>>,
    tls: RwLock<BTreeSet<u16>>,
}

impl Protocols {
    pub fn tls_ports(&self) -> Vec<u16> {
        self.tls.read().iter().copied().collect()
    }

    /// From now on, all text sent to this port is treated as HTTP, however odd it looks.
    pub(super) fn app_spoke_http(&self, port: u16) {
        note(&self.http, port);
    }
}

fn note(ports: &RwLock<BTreeSet<u16>>, port: u16) {
    if !ports.read().contains(&port) {
        ports.write().insert(port);
    }
}

/// `sent` is what the client has sent so far, and `app` a connection that was opened early.
pub(super) enum Opening {
    Http1 { sent: BytesMut, app: Option<TcpStream> },
    Http2 { sent: BytesMut },
    Opaque { sent: BytesMut, app: Option<TcpStream> },
    Closed,
}

pub(super) async fn open(connection: &Connection, client: &mut TcpStream) -> Opening {
    let (protocols, port) = (&connection.sidecar.protocols, connection.destination.port);
    let mut sent = BytesMut::new();
    let mut app = None;
    let is_http_port = protocols.http.read().contains(&port);
    tokio::select! {
        biased;
        received = receive(client, &mut sent) => if !received { return Opening::Closed },
        speaks_first = listen_to_app(connection, is_http_port, &mut app) => {
            return if speaks_first { Opening::Opaque { sent, app } } else { Opening::Closed };
        }
        () = connection.sidecar.drain.begun() => return Opening::Closed,
    }
    let is_http_port = protocols.http.read().contains(&port);
    let decide = async {
        loop {
            match classify(&sent, is_http_port) {
                Some(protocol) => return protocol,
                None if receive(client, &mut sent).await => {}
                None => return Protocol::Other,
            }
        }
    };
    match timeout(http1::HEAD_TIMEOUT, decide).await {
        Ok(Protocol::Http1) => Opening::Http1 { sent, app },
        Ok(Protocol::Http2) => Opening::Http2 { sent },
        Ok(Protocol::Tls) => {
            note(&protocols.tls, port);
            Opening::Opaque { sent, app }
        }
        Ok(Protocol::Other) => Opening::Opaque { sent, app },
        Err(_) => {
            http1::time_out(client).await;
            Opening::Closed
        }
    }
}

/// Reads more, holding no buffer while it waits. False if the client has closed.
pub(super) async fn receive(client: &mut TcpStream, sent: &mut BytesMut) -> bool {
    if client.readable().await.is_err() {
        return false;
    }
    sent.reserve(1024);
    client.read_buf(sent).await.is_ok_and(|count| count > 0)
}

/// Runs while the client is silent. True if the app greets it, false if it is time to give up.
async fn listen_to_app(
    connection: &Connection,
    is_http_port: bool,
    app: &mut Option<TcpStream>,
) -> bool {
    if !is_http_port {
        sleep(CLIENT_HEAD_START).await;
        *app = Box::pin(connection.destination.dial()).await.ok();
        let mut greeting = [0; 9];
        let length = match app {
            Some(app) => app.peek(&mut greeting).await.unwrap_or(0),
            None => 0,
        };
        if length > 0 && !is_http_reply(&greeting[..length]) {
            return true;
        }
        *app = None;
        if length == 0 {
            sleep(WAIT_WITHOUT_APP).await;
            return false;
        }
        // gRPC servers send their settings unasked. A client must not get a tunnel by waiting for them.
        connection.sidecar.protocols.app_spoke_http(connection.destination.port);
    }
    sleep(WAIT_FOR_FIRST_REQUEST).await;
    false
}

/// Whether an app's first bytes are a status line or an HTTP/2 SETTINGS frame.
pub(super) fn is_http_reply(start: &[u8]) -> bool {
    start.starts_with(b"HTTP/1.")
        || matches!(start, [0, 0, length, 4, 0, 0, 0, 0, 0, ..] if length % 6 == 0)
}

#[derive(Debug, PartialEq)]
enum Protocol {
    Http1,
    Http2,
    Tls,
    Other,
}

/// `None` while more bytes are needed.
fn classify(sent: &[u8], is_http_port: bool) -> Option<Protocol> {
    if sent.starts_with(HTTP2_PREFACE) {
        return Some(Protocol::Http2);
    }
    if HTTP2_PREFACE.starts_with(sent) {
        return None;
    }
    if sent[0] == 0x16 {
        return Some(Protocol::Tls);
    }
    let text = sent.trim_ascii_start();
    let method = text.split(u8::is_ascii_whitespace).next().unwrap_or_default();
    if !method.iter().all(u8::is_ascii_graphic) {
        return Some(Protocol::Other);
    }
    let line = text.iter().position(|byte| *byte == b'\n').map(|end| &text[..end]);
    let names_http =
        |line: &[u8]| line.windows(5).any(|window| window.eq_ignore_ascii_case(b"HTTP/"));
    let may_become_http =
        METHODS.iter().any(|method| method.starts_with(text) || text.starts_with(method));
    match line {
        _ if is_http_port => Some(Protocol::Http1),
        // Redis also takes `GET key` on a line of its own.
        Some(line) if names_http(line) && method.first().is_some_and(u8::is_ascii_alphabetic) => {
            Some(Protocol::Http1)
        }
        None if may_become_http => (sent.len() > MAX_REQUEST_LINE).then_some(Protocol::Http1),
        _ => Some(Protocol::Other),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn first_bytes_name_the_protocol() {
        for (sent, expected) in [
            (&b"GET / HTTP/1.1\r\n"[..], Some(Protocol::Http1)),
            (b"\r\npropfind /a http/1.0\n", Some(Protocol::Http1)),
            (b"PRI * HTTP/2.0\r\n\r\nSM", Some(Protocol::Http2)),
            (b"\x16\x03\x01", Some(Protocol::Tls)),
            (b"*1\r\n$4\r\nPING\r\n", Some(Protocol::Other)),
            (b"GET key\r\n", Some(Protocol::Other)),
            (b"\0\0\0\x08\x04\xd2\x16\x2f", Some(Protocol::Other)),
            (b"hello", Some(Protocol::Other)),
            (b"P", None),
            (b"\r\n", None),
            (b"POST /log", None),
        ] {
            assert_eq!(classify(sent, false), expected, "{}", sent.escape_ascii());
        }
    }

    #[test]
    fn text_is_http_on_a_port_that_has_answered_http() {
        assert_eq!(classify(b"x", true), Some(Protocol::Http1));
        assert_eq!(classify(b"\x16\x03\x01", true), Some(Protocol::Tls));
    }
}
