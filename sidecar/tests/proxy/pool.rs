//! Connections to the app are handed on when clients come fast, and only when that is safe.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use futures_util::future::join_all;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

use super::rig::*;
use crate::support::*;

const LAST_GET: &str = "GET / HTTP/1.1\r\nConnection: close\r\n\r\n";

/// Answers each head with the first line of the one before it on the connection, in `x-after`.
async fn converse(stream: TcpStream) -> Option<()> {
    let (mut peer, mut previous) = (Peer::from(stream), String::from("none"));
    loop {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            peer.0.read_line(&mut head).await.ok().filter(|count| *count > 0)?;
        }
        let reply = format!("HTTP/1.1 200 OK\r\nx-after: {previous}\r\ncontent-length: 0\r\n\r\n");
        peer.0.write_all(reply.as_bytes()).await.ok()?;
        previous = head.lines().next()?.into();
    }
}

/// A sidecar with one thread, and the number of connections that the app has open.
async fn start(serves_one_at_a_time: bool) -> (Sidecar, Arc<AtomicUsize>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let upstream = format!("http://{}", listener.local_addr().unwrap());
    let open = Arc::new(AtomicUsize::new(0));
    let count = open.clone();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let count = count.clone();
            count.fetch_add(1, Relaxed);
            let served = tokio::spawn(async move {
                converse(stream).await;
                count.fetch_sub(1, Relaxed);
            });
            if serves_one_at_a_time {
                served.await.unwrap();
            }
        }
    });
    let args = ["--listen", "127.0.0.1:0", "--upstream", &upstream, "--threads", "1"];
    (Sidecar::start(&limits(), &args).await, open)
}

/// Whether the app had served another client on the connection.
async fn is_shared(address: SocketAddr, request: &str) -> bool {
    let mut client = Peer::connect(address, request).await;
    let head = client.reply(200).await;
    assert!(!head.contains("/private"), "{head}");
    client.expect_close().await;
    !head.contains("x-after: none")
}

/// A crowd that the sidecar refuses by itself, since one client at a time is too slow on a loaded machine.
async fn make_busy(address: SocketAddr) {
    let refused = async |_| Call::get("/never").to(address).await;
    eventually("a connection is handed on", async || {
        join_all((0..200).map(refused)).await;
        is_shared(address, LAST_GET).await || is_shared(address, LAST_GET).await
    })
    .await;
}

#[tokio::test]
async fn only_a_busy_sidecar_shares_connections_and_never_private_ones() {
    let (sidecar, open) = start(false).await;
    let address = sidecar.inbound();
    for _ in 0..50 {
        assert!(!is_shared(address, LAST_GET).await);
    }
    for private in [
        "Authorization: NTLM a\r\n\r\n",
        "Authorization: negotiate a\r\n\r\n",
        "Content-Length: 1\r\n\r\na",
    ] {
        make_busy(address).await;
        let request = format!("GET /private HTTP/1.1\r\nConnection: close\r\n{private}");
        assert!(!is_shared(address, &request).await);
        is_shared(address, LAST_GET).await;
    }
    eventually("the pool is empty", async || open.load(Relaxed) == 0).await;
}

#[tokio::test]
async fn an_app_that_serves_one_connection_at_a_time_starves_no_client() {
    let (sidecar, _) = start(true).await;
    let address = sidecar.inbound();
    make_busy(address).await;
    let keeps_borrowing = async {
        loop {
            is_shared(address, LAST_GET).await;
        }
    };
    tokio::select! {
        _ = keeps_borrowing => {}
        _ = join_all((0..8).map(|_| is_shared(address, LAST_GET))) => {}
    }
}
