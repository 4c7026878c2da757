//! Other protocols pass untouched, and HTTP cannot pass for one.

use std::io::ErrorKind;

use super::rig::*;

#[tokio::test]
async fn bytes_and_half_closes_pass_both_ways() {
    let rig = Rig::start().await;
    let noise: Vec<u8> = (0..1_000_000_u32).map(|index| (index % 251) as u8).collect();
    for first in [&b"\0\0\0\x08"[..], b"\x16\x03\x01", b"GET key\r\n", b"hello"] {
        let mut client = rig.client(first).await;
        let mut app = rig.app().await;
        app.expect(first).await;
        app.tell(&mut client, &noise).await;
        app.half_close().await;
        client.expect_close().await;
        client.tell(&mut app, &noise).await;
        drop(client);
        app.expect_close().await;
    }
}

#[tokio::test]
async fn a_greeting_reaches_a_silent_client_and_a_reset_stays_a_reset() {
    let rig = Rig::start().await;
    let mut client = rig.client("").await;
    let mut app = rig.accept().await;
    app.tell(&mut client, "220 ready\r\n").await;
    client.tell(&mut app, GET).await;
    app.reset();
    assert_eq!(client.rest().await.unwrap_err().kind(), ErrorKind::ConnectionReset);
}

#[tokio::test]
async fn a_request_that_comes_late_or_in_pieces_is_limited() {
    let rig = Rig::start().await;
    let mut client = rig.client("").await;
    let _app = rig.accept().await;
    for byte in b"\r\nGET /never HTTP/1.1\r\n\r\n" {
        client.send([*byte]).await;
        tokio::time::sleep(std::time::Duration::from_millis(2)).await;
    }
    client.reply(429).await;
}

#[tokio::test]
async fn an_oddly_spelled_request_is_limited_or_refused() {
    let rig = Rig::start().await;
    for (request, status) in [
        (&b"get /never HTTP/1.1\n\n"[..], 429),
        (b"PURGE http://a/never HTTP/1.1\r\n\r\n", 429),
        (b" GET /never HTTP/1.1\r\n\r\n", 400),
        (b"GET\t/never\tHTTP/1.1\r\n\r\n", 400),
        (b"GET /never http/1.1\r\n\r\n", 400),
        (b"\xa0GET /never HTTP/1.1\r\n\r\n", 400),
    ] {
        rig.client(request).await.reply(status).await;
    }
}

#[tokio::test]
async fn a_tunnel_that_the_app_answers_in_http_is_ended_and_not_opened_again() {
    let rig = Rig::start().await;
    let mut client = rig.client("PUR").await;
    let mut app = rig.app().await;
    app.expect("PUR").await;
    client.tell(&mut app, "GE /never HTTP/1.1\r\n\r\n").await;
    app.send(OK).await;
    client.reply(400).await;
    drop(app.rest().await);

    let mut client = rig.client("PUR").await;
    tokio::time::sleep(std::time::Duration::from_millis(50)).await;
    client.send("GE /never HTTP/1.1\r\n\r\n").await;
    client.reply(429).await;
}

#[tokio::test]
async fn http_behind_a_proxy_protocol_header_is_limited_and_the_header_passed_on() {
    let rig = Rig::start().await;
    let version_2 = b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0c\xc0\0\x02\x01\xc0\0\x02\x02\0\x01\0\x50";
    for header in [&b"PROXY TCP4 192.0.2.1 192.0.2.2 1 80\r\n"[..], version_2] {
        let mut client = rig.client([header, GET.as_bytes()].concat()).await;
        let mut app = rig.app().await;
        app.expect([header, forwarded(GET).as_bytes()].concat()).await;
        app.tell(&mut client, OK).await;
        client.send("GET /never HTTP/1.1\r\n\r\n").await;
        client.reply(429).await;
    }
}
