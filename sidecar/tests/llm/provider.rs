//! A provider that records what it gets, and answers as a test tells it to.

use std::{
    convert::Infallible,
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::Instant,
};

use bytes::Bytes;
use futures_util::StreamExt;
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, Full, StreamBody, combinators::BoxBody};
use hyper::body::{Frame, Incoming};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::{
    net::{TcpSocket, TcpStream},
    sync::mpsc,
    task::JoinHandle,
    time::timeout,
};
use tokio_stream::wrappers::UnboundedReceiverStream;

use crate::support::{PATIENCE, eventually, serve_app};

pub type Answer = Response<BoxBody<Bytes, Infallible>>;

#[derive(Clone, Debug)]
pub struct Seen {
    /// From 0.
    pub number: usize,
    pub at: Instant,
    pub uri: String,
    pub headers: HeaderMap,
    pub body: Bytes,
}

pub struct Provider {
    pub address: SocketAddr,
    seen: Arc<Mutex<Vec<Seen>>>,
}

impl Provider {
    pub async fn start(answer: impl Fn(&Seen) -> Answer + Send + Sync + 'static) -> Self {
        let (answer, seen) = (Arc::new(answer), Arc::new(Mutex::new(Vec::new())));
        let log = seen.clone();
        let address = serve_app(move |request: Request<Incoming>| {
            let (answer, log) = (answer.clone(), log.clone());
            async move {
                let (head, body) = request.into_parts();
                let body = body.collect().await.unwrap().to_bytes();
                let mut log = log.lock().unwrap();
                let (number, at, uri) = (log.len(), Instant::now(), head.uri.to_string());
                log.push(Seen { number, at, uri, headers: head.headers, body });
                answer(&log[number])
            }
        });
        Self { address: address.await, seen }
    }

    /// Reports this usage for every call.
    pub async fn using(input: u64, output: u64) -> Self {
        Self::start(move |_| answer(200, &[], usage(input, output))).await
    }

    /// Answers each call with a body that the test writes, piece by piece.
    pub async fn feeding(headers: &'static [(&'static str, &'static str)]) -> (Self, Feeds) {
        let (feeds, receiver) = mpsc::unbounded_channel();
        let provider = Self::start(move |_| {
            let (feed, pieces) = mpsc::unbounded_channel::<Vec<u8>>();
            feeds.send(feed).unwrap();
            let frames =
                UnboundedReceiverStream::new(pieces).map(|piece| Ok(Frame::data(piece.into())));
            answer(200, headers, "").map(|_| BodyExt::boxed(StreamBody::new(frames)))
        });
        (provider.await, Feeds(receiver))
    }

    pub fn seen(&self) -> Vec<Seen> {
        self.seen.lock().unwrap().clone()
    }

    pub fn calls(&self) -> usize {
        self.seen.lock().unwrap().len()
    }

    pub async fn await_calls(&self, count: usize) {
        eventually("the provider is called", async || self.calls() >= count).await;
    }

    /// This provider as an egress target, with `more` fields.
    pub fn target(&self, name: &str, more: &str) -> String {
        format!("{{name: {name}, url: 'http://{}', {more}}}", self.address)
    }
}

/// A port that is held, and refuses connections.
pub struct Down(TcpSocket);

impl Down {
    pub fn new() -> Self {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        Self(socket)
    }

    pub fn target(&self, name: &str) -> String {
        format!("{{name: {name}, url: 'http://{}'}}", self.0.local_addr().unwrap())
    }
}

pub struct Feeds(mpsc::UnboundedReceiver<mpsc::UnboundedSender<Vec<u8>>>);

impl Feeds {
    /// The body of the next call's reply. Dropping it ends the reply.
    pub async fn next(&mut self) -> mpsc::UnboundedSender<Vec<u8>> {
        timeout(PATIENCE, self.0.recv()).await.expect("no call came").unwrap()
    }
}

pub fn answer(status: u16, headers: &[(&str, &str)], body: impl ToString) -> Answer {
    let head = Response::builder().status(status);
    let head = headers.iter().fold(head, |head, (name, value)| head.header(*name, *value));
    head.body(BodyExt::boxed(Full::from(body.to_string()))).unwrap()
}

pub fn usage(input: u64, output: u64) -> Value {
    json!({"choices": [], "usage": {"prompt_tokens": input, "completion_tokens": output}})
}

pub fn event(data: Value) -> Vec<u8> {
    format!("data: {data}\n\n").into()
}

/// A client that reads its reply as it arrives, and hangs up when dropped.
pub struct Listener {
    pub headers: HeaderMap,
    body: Incoming,
    connection: JoinHandle<hyper::Result<()>>,
}

impl Listener {
    pub async fn call(address: SocketAddr, path: &str, body: &Value) -> Self {
        let stream = TokioIo::new(TcpStream::connect(address).await.unwrap());
        let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await.unwrap();
        let connection = tokio::spawn(connection);
        let request =
            Request::post(path).header("host", "app.test").header("accept-encoding", "gzip");
        let request = request.body(Full::<Bytes>::from(body.to_string())).unwrap();
        let reply = timeout(PATIENCE, sender.send_request(request)).await.expect("no reply");
        let (head, body) = reply.unwrap().into_parts();
        assert_eq!(head.status, 200);
        Self { headers: head.headers, body, connection }
    }

    /// Reads until `length` bytes have come, or the reply ends.
    pub async fn read(&mut self, length: usize) -> Vec<u8> {
        let mut bytes = Vec::new();
        while bytes.len() < length {
            let frame = timeout(PATIENCE, self.body.frame()).await.expect("the stream is held up");
            let Some(frame) = frame else { break };
            bytes.extend(frame.unwrap().into_data().unwrap());
        }
        bytes
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.connection.abort();
    }
}
