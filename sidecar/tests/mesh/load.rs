//! An open-loop load generator and an app, both lean enough to leave the CPU to the sidecars.

use std::{net::SocketAddr, sync::Arc};

use parking_lot::Mutex;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::Semaphore,
    time::{Duration, Instant, sleep_until, timeout},
};

use crate::support::PATIENCE;

/// Past this, requests are sent late.
const MAX_IN_FLIGHT: u32 = 256;

pub struct Shot {
    /// Seconds from the start.
    pub due: f64,
    pub pod: usize,
    pub path: String,
}

/// Times are seconds from the start.
#[derive(Clone)]
pub struct Outcome {
    pub pod: usize,
    pub path: String,
    pub sent: f64,
    pub answered: f64,
    pub status: u16,
}

impl Outcome {
    pub fn is_admitted(&self) -> bool {
        self.status == 200
    }
}

/// Sends each shot when it is due, whether or not earlier ones are answered. The outcomes are in
/// the order sent.
pub async fn fire(
    pods: &[SocketAddr],
    start: Instant,
    shots: impl Iterator<Item = Shot>,
) -> Vec<Outcome> {
    let idle: Vec<Arc<Mutex<Vec<TcpStream>>>> = pods.iter().map(|_| Arc::default()).collect();
    let places = Arc::new(Semaphore::new(MAX_IN_FLIGHT as usize));
    let mut calls = Vec::new();
    for Shot { due, pod, path } in shots {
        let due = start + Duration::from_secs_f64(due);
        if due > Instant::now() {
            sleep_until(due).await;
        }
        let place = places.clone().acquire_owned().await.unwrap();
        let (idle, address) = (idle[pod].clone(), pods[pod]);
        calls.push(tokio::spawn(async move {
            let reused = idle.lock().pop();
            let mut stream = match reused {
                Some(stream) => stream,
                None => TcpStream::connect(address).await.unwrap(),
            };
            let request = head_request(&path);
            stream.writable().await.unwrap();
            let sent = start.elapsed().as_secs_f64();
            assert_eq!(stream.try_write(request.as_bytes()).unwrap(), request.len());
            let reply = timeout(PATIENCE, read_head(&mut stream)).await.unwrap().unwrap();
            let answered = start.elapsed().as_secs_f64();
            idle.lock().push(stream);
            drop(place);
            let status = str::from_utf8(&reply[9..12]).unwrap().parse().unwrap();
            assert!(matches!(status, 200 | 429 | 503), "status {status}");
            Outcome { pod, path, sent, answered, status }
        }));
    }
    let mut outcomes = Vec::new();
    for call in calls {
        outcomes.push(call.await.unwrap());
    }
    outcomes.sort_by(|a, b| a.sent.total_cmp(&b.sent));
    outcomes
}

/// Requests each path as fast as one connection allows, and counts the 200s.
pub async fn pour(pod: SocketAddr, paths: impl Iterator<Item = String>) -> usize {
    let mut stream = TcpStream::connect(pod).await.unwrap();
    let requests: Vec<_> = paths.map(|path| head_request(&path)).collect();
    let mut admitted = 0;
    for batch in requests.chunks(100) {
        stream.write_all(batch.concat().as_bytes()).await.unwrap();
        let mut answered = 0;
        while answered < batch.len() {
            let heads = timeout(PATIENCE, read_head(&mut stream)).await.unwrap().unwrap();
            for head in str::from_utf8(&heads).unwrap().split_terminator("\r\n\r\n") {
                answered += 1;
                admitted += usize::from(head.starts_with("HTTP/1.1 200"));
            }
        }
    }
    admitted
}

/// A reply to HEAD has no body, so it ends with its first blank line.
fn head_request(path: &str) -> String {
    format!("HEAD {path} HTTP/1.1\r\nhost: app\r\n\r\n")
}

/// Answers 200 to requests without bodies.
pub async fn lean_app() -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            tokio::spawn(async move {
                while read_head(&mut stream).await.is_some() {
                    let _ = stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n").await;
                }
            });
        }
    });
    address
}

async fn read_head(stream: &mut TcpStream) -> Option<Vec<u8>> {
    let mut head = Vec::with_capacity(1024);
    while !head.ends_with(b"\r\n\r\n") {
        stream.read_buf(&mut head).await.ok().filter(|&bytes| bytes > 0)?;
    }
    Some(head)
}
