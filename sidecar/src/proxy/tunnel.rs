//! Passes bytes both ways, untouched.

use std::{
    cell::RefCell,
    future::poll_fn,
    io,
    mem::MaybeUninit,
    pin::Pin,
    task::{Poll, ready},
};

use tokio::{
    io::{AsyncRead, AsyncWriteExt, ReadBuf},
    net::{
        TcpStream,
        tcp::{ReadHalf, WriteHalf},
    },
};

use super::{Connection, sniff};

thread_local! {
    /// Shared by all of a thread's tunnels, so that an idle one holds no buffer.
    static BUFFER: RefCell<Box<[MaybeUninit<u8>]>> = RefCell::new(Box::new_uninit_slice(128 * 1024));
}

/// Relays a protocol that is not HTTP.
pub(super) async fn opaque(
    connection: &Connection,
    mut client: TcpStream,
    sent: &[u8],
    app: Option<TcpStream>,
) {
    let app = match app {
        Some(app) => Ok(app),
        None => connection.destination.dial().await,
    };
    let Ok(mut app) = app else { return };
    let ((from_client, mut to_client), (mut from_app, to_app)) = (client.split(), app.split());
    let replies = async {
        let mut start = [0; 9];
        let length = from_app.peek(&mut start).await?;
        if sniff::is_http_reply(&start[..length]) {
            // The app took it for HTTP after all, so more requests could follow unseen.
            connection.sidecar.protocols.app_spoke_http(connection.destination.port);
            to_client
                .write_all(
                    b"HTTP/1.1 400 Bad Request\r\nconnection: close\r\ncontent-length: 0\r\n\r\n",
                )
                .await?;
            return Err(io::ErrorKind::InvalidData.into());
        }
        pump(&[], from_app, to_client).await
    };
    let _ = tokio::try_join!(pump(sent, from_client, to_app), replies);
}

/// Relays a connection after an upgrade. Each side comes with the bytes already read from it.
pub(super) async fn upgraded(mut client: (TcpStream, &[u8]), mut app: (TcpStream, &[u8])) {
    let ((from_client, to_client), (from_app, to_app)) = (client.0.split(), app.0.split());
    let _ = tokio::try_join!(pump(client.1, from_client, to_app), pump(app.1, from_app, to_client));
}

async fn pump(first: &[u8], mut from: ReadHalf<'_>, mut to: WriteHalf<'_>) -> io::Result<()> {
    to.write_all(first).await?;
    loop {
        let unsent = poll_fn(|cx| {
            BUFFER.with_borrow_mut(|buffer| {
                let mut buffer = ReadBuf::uninit(buffer);
                ready!(Pin::new(&mut from).poll_read(cx, &mut buffer))?;
                let bytes = buffer.filled();
                // A failed write fails again below, and is reported there.
                let unsent =
                    (!bytes.is_empty()).then(|| bytes[to.try_write(bytes).unwrap_or(0)..].to_vec());
                Poll::Ready(io::Result::Ok(unsent))
            })
        });
        match unsent.await? {
            Some(unsent) => to.write_all(&unsent).await?,
            None => return to.shutdown().await,
        }
    }
}
