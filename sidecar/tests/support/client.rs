use std::net::SocketAddr;

use bytes::Bytes;
use http::{HeaderMap, Request, request::Builder};
use http_body_util::{BodyExt, Full};
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::net::TcpStream;

use super::PATIENCE;

/// One HTTP/1.1 request, on a connection of its own.
pub struct Call {
    head: Builder,
    body: Bytes,
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Call {
    pub fn new(method: &str, path: &str) -> Self {
        Self { head: Request::builder().method(method).uri(path), body: Bytes::new() }
    }

    pub fn get(path: &str) -> Self {
        Self::new("GET", path)
    }

    pub fn post(path: &str, body: impl Into<Bytes>) -> Self {
        Self { body: body.into(), ..Self::new("POST", path) }
    }

    /// Adds a line, even if the name is there already.
    pub fn header(self, name: &str, value: &str) -> Self {
        Self { head: self.head.header(name, value), ..self }
    }

    pub async fn to(self, address: SocketAddr) -> Reply {
        let mut request = self.head.body(Full::new(self.body)).unwrap();
        request.headers_mut().entry("host").or_insert("app.test".parse().unwrap());
        let exchange = async {
            let stream = TokioIo::new(TcpStream::connect(address).await.unwrap());
            let (mut sender, connection) =
                hyper::client::conn::http1::handshake(stream).await.unwrap();
            tokio::spawn(connection);
            let (head, body) = sender.send_request(request).await.unwrap().into_parts();
            Reply {
                status: head.status.as_u16(),
                headers: head.headers,
                body: body.collect().await.unwrap().to_bytes(),
            }
        };
        tokio::time::timeout(PATIENCE, exchange).await.expect("no reply")
    }
}

impl Reply {
    /// Empty if there is none.
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap()
    }
}

/// How many of `count` calls, made one after another, get a 200.
pub async fn admitted(count: usize, address: SocketAddr, call: impl Fn() -> Call) -> usize {
    let mut admitted = 0;
    for _ in 0..count {
        admitted += usize::from(call().to(address).await.status == 200);
    }
    admitted
}
