//! An app that answers before it has read the prompt, as one does when it refuses a key.

use std::{net::SocketAddr, time::Duration};

use serde_json::json;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpSocket, TcpStream},
    time::{sleep, timeout},
};

use super::{CHAT, chat};
use crate::support::{Sidecar, policy};

/// The head in lower case, or `None` if the peer has closed the connection.
async fn read_head(stream: &mut BufReader<TcpStream>) -> Option<String> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        stream.read_line(&mut head).await.ok().filter(|length| *length > 0)?;
    }
    Some(head.to_ascii_lowercase())
}

/// Its small window keeps the end of each body in the sidecar until after the reply.
fn hasty_app() -> SocketAddr {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_recv_buffer_size(16 << 10).unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let listener = socket.listen(8).unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let mut stream = BufReader::new(stream);
            while let Some(head) = read_head(&mut stream).await {
                let length = head.lines().find_map(|line| line.strip_prefix("content-length: "));
                let mut body = vec![0; length.unwrap().parse().unwrap()];
                stream.write_all(b"HTTP/1.1 401 No\r\ncontent-length: 0\r\n\r\n").await.unwrap();
                sleep(Duration::from_millis(20)).await;
                stream.read_exact(&mut body).await.unwrap();
            }
        }
    });
    address
}

#[tokio::test]
async fn the_next_call_on_the_connection_is_still_sent() {
    let limits = "llm: {tokenizer: Fast}, limits: [{name: t, unit: Tokens, limit: 1M, per: 1y}]";
    let sidecar = Sidecar::before(hasty_app(), &policy(limits)).await;
    let mut client = BufReader::new(TcpStream::connect(sidecar.inbound()).await.unwrap());
    for kilobytes in (50..=500).step_by(50) {
        let body = chat(json!({"system": "word ".repeat(200 * kilobytes)})).to_string();
        let length = body.len();
        let call =
            format!("POST {CHAT} HTTP/1.1\r\nhost: a\r\ncontent-length: {length}\r\n\r\n{body}");
        client.write_all(call.as_bytes()).await.unwrap();
        let reply = timeout(Duration::from_secs(20), read_head(&mut client)).await;
        assert!(reply.expect("a reply").unwrap().starts_with("http/1.1 401"), "{kilobytes} KB");
    }
}
