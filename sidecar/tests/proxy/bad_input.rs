//! Bad requests are refused, and the app never sees them.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt},
    time::{sleep, timeout},
};

use super::{
    http2::{self, PREFACE},
    rig::*,
};
use crate::support::*;

async fn expect_refusal(mut client: Peer, status: u16) {
    assert!(client.reply(status).await.contains("connection: close"));
    client.expect_close().await;
}

#[tokio::test]
async fn ambiguous_requests_are_refused_first_or_later_on_a_connection() {
    let rig = Rig::start().await;
    let headers = [
        "Content-Length: 5\r\nTransfer-Encoding: chunked",
        "Transfer-Encoding: chunked\r\nContent-Length: 5",
        "Content-Length: 5\r\nContent-Length: 6",
        "Content-Length: 5, 5",
        "Content-Length: +5",
        "Content-Length: -1",
        "Content-Length: 0x5",
        "Content-Length:",
        "Content-Length: 99999999999999999999",
        "Content-Length : 5",
        "Transfer-Encoding : chunked",
        "Transfer-Encoding: xchunked",
        "Transfer-Encoding: identity",
        "Transfer-Encoding: gzip, chunked",
        "Transfer-Encoding: chunked, identity",
        "Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked",
        "Transfer-Encoding:\x0bchunked",
        "Transfer-Encoding:\r\n chunked",
        "A: b\rTransfer-Encoding: chunked",
        "A: b\0",
        "Host: a\r\nHost: b",
    ];
    let heads = headers.map(|headers| format!("POST / HTTP/1.1\r\n{headers}"));
    let others =
        ["POST / HTTP/1.0\r\nTransfer-Encoding: chunked", "GET /a b HTTP/1.1", "GET / HTTP/1.2"];
    for head in heads.iter().map(String::as_str).chain(others) {
        println!("{head:?}");
        let request = format!("{head}\r\n\r\n0\r\n\r\n{GET}");
        expect_refusal(rig.client(&request).await, 400).await;
        let (mut client, mut app) = rig.used().await;
        client.send(&request).await;
        expect_refusal(client, 400).await;
        app.expect_close().await;
    }
}

#[tokio::test]
async fn nothing_after_a_malformed_chunk_reaches_the_app() {
    let rig = Rig::start().await;
    let (mut client, mut app) =
        rig.pass("PUT / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n").await;
    client.send(format!("1;\nx\r\na\r\n0\r\n\r\n{GET}")).await;
    expect_refusal(client, 400).await;
    app.expect_close().await;
}

#[tokio::test]
async fn heads_pass_up_to_their_caps() {
    let rig = Rig::start().await;
    let sized = |bytes: usize| format!("GET / HTTP/1.1\r\nA: {}\r\n\r\n", "a".repeat(bytes - 23));
    let counted = |headers| format!("GET / HTTP/1.1\r\n{}\r\n", "A: a\r\n".repeat(headers));
    rig.pass(&sized(65_536)).await;
    rig.pass(&counted(256)).await;
    let endless_target = format!("GET /{}", "a".repeat(70_000));
    for request in [sized(65_537), sized(10_000_000), counted(257), endless_target] {
        expect_refusal(rig.client(request).await, 431).await;
    }
}

#[tokio::test]
async fn slow_heads_time_out_while_other_clients_are_served() {
    let sidecar = Sidecar::before(echo_app().await, &limits()).await;
    let address = sidecar.inbound();
    let mut idle = Peer::connect(address, GET).await;
    idle.reply(200).await;
    let dribble = async |start: &str| {
        let mut client = Peer::connect(address, start).await;
        if start.starts_with(GET) {
            client.reply(200).await;
        }
        while timeout(Duration::from_millis(500), client.0.fill_buf()).await.is_err() {
            client.0.write_all(b"a").await.unwrap();
        }
        expect_refusal(client, 408).await;
    };
    let stall = async |start: Vec<u8>| drop(Peer::connect(address, start).await.rest().await);
    let second = format!("{GET}GET /");
    let http1 = ["GET /", "GET / HTTP/1.1\r\nA: ", &second].repeat(30);
    let settings = [PREFACE, b"\0\0\0\x04\0\0\0\0\0"].concat();
    let frames = [
        PREFACE[..20].to_vec(),
        [&settings[..], b"\0\0"].concat(),
        [&settings[..], b"\0\0\x09\x01\x04\0\0\0\x01\x82"].concat(),
        [&settings[..], b"\0\0\x01\x01\x00\0\0\0\x01\x82"].concat(),
    ];
    let others = async {
        sleep(Duration::from_secs(1)).await;
        assert_eq!(admitted(20, address, || Call::get("/")).await, 20);
    };
    let slow = patiently(join_all(http1.into_iter().map(dribble)));
    tokio::join!(slow, join_all(frames.map(stall)), others);
    idle.send(GET).await;
    idle.reply(200).await;
}

#[tokio::test]
async fn a_pipelined_request_with_two_framings_loses_one_and_is_the_last() {
    let rig = Rig::start().await;
    let chunked = "PUT / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n";
    let both = chunked.replace("\r\n\r\n", "\r\nContent-Length: 99\r\n\r\n0\r\n\r\n");
    let mut client = rig.client([GET, &both, GET].concat()).await;
    let mut app = rig.app().await;
    app.expect(forwarded(GET)).await;
    app.tell(&mut client, OK).await;
    app.expect(forwarded(chunked) + "0\r\n\r\n").await;
    app.send(OK).await;
    expect_refusal(client, 200).await;
    app.expect_close().await;
}

#[tokio::test]
#[ignore = "takes a minute; run make test-proxy-long"]
async fn long_pause_in_an_http2_body_times_out() {
    let sidecar = Sidecar::before(echo_app().await, &limits()).await;
    let mut client = http2::client(sidecar.inbound()).await;
    let request = http::Request::put("http://app.test/").header("content-length", 9).body(());
    let (response, _upload) = client.send_request(request.unwrap(), false).unwrap();
    sleep(Duration::from_secs(55)).await;
    assert_eq!(patiently(response).await.unwrap().status(), 408);
}

#[tokio::test]
#[ignore = "takes a minute; run make test-proxy-long"]
async fn long_pause_in_a_body_times_out() {
    let rig = Rig::start().await;
    let (mut client, mut app) = rig.pass("PUT / HTTP/1.1\r\nContent-Length: 9\r\n\r\na").await;
    sleep(Duration::from_secs(15)).await;
    client.tell(&mut app, "b").await;
    sleep(Duration::from_secs(55)).await;
    expect_refusal(client, 408).await;
    app.expect_close().await;
}
