//! HTTP/2, gRPC included. Both sides use h2 itself, so that a stream takes one task.

mod app;
mod deadline;
mod exchange;
mod inbox;
pub mod outgoing;
mod pump;
mod settings;
mod turn;
mod upload;

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use h2::server;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    time::sleep,
};

use self::{app::App, deadline::HeadDeadline, turn::Turn};
use crate::{
    connection::{Connection, Stage},
    handler::Handler,
    socket::Socket,
};

/// h2's state and buffers for one side of a connection.
const SIDE_BYTES: usize = 30 * 1024;
/// An HTTP/2 connection cannot be parked. While memory is short, one that has had no stream for this
/// long is sent `GOAWAY`.
const IDLE_TIME: Duration = Duration::from_secs(2);
/// How long a connection with no stream is kept after `GOAWAY`, for the client to close it.
const GOODBYE_TIME: Duration = Duration::from_secs(10);

/// Each stream holds a reference until it has been passed on in full.
struct Session {
    connection: Connection,
    app: App,
}

pub async fn serve(connection: &Connection, handler: impl Handler, app: Option<Socket>) -> Stage {
    let mut charge = connection.charge();
    if charge.reserve(SIDE_BYTES).is_err() {
        return Stage::TurnAway;
    }
    let (client, turn) = (connection.client.clone(), Turn::default());
    let input = turn.limit(HeadDeadline::new(client.clone()), client.clone(), connection.charge());
    let io = tokio::io::join(input, client.clone());
    let Ok(mut server) = Box::pin(settings::server().handshake(io)).await else {
        return Stage::Done;
    };
    let session = Arc::new(Session { connection: connection.clone(), app: App::new(app) });
    let had_request = AtomicBool::new(true);
    let is_idle = || !had_request.swap(false, Relaxed) && Arc::strong_count(&session) == 1;
    let served = async {
        let idle_while_short = async {
            while !(is_idle() && charge.is_budget_short()) {
                sleep(IDLE_TIME).await;
            }
        };
        tokio::select! {
            biased;
            () = accept(&mut server, &session, handler, &had_request) => return,
            () = session.app.leaving() => {}
            () = session.connection.proxy.process.drain.begun_cheaply() => {}
            () = idle_while_short => {}
        }
        server.graceful_shutdown();
        if Arc::strong_count(&session) == 1 {
            // Close the app's connection now, as the client may be slow to close. A late request
            // dials again.
            session.app.hang_up().await;
        }
        let lingers = async {
            // The last replies may still be on their way to a slow client.
            let mut sent = None;
            while !is_idle() || sent.replace(client.traffic().sent) != sent {
                sleep(GOODBYE_TIME).await;
            }
        };
        tokio::select! {
            biased;
            () = accept(&mut server, &session, handler, &had_request) => {}
            () = lingers => {}
        }
    };
    turn.run(pin!(served)).await;
    Stage::Done
}

/// Runs until the connection ends.
async fn accept(
    server: &mut server::Connection<impl AsyncRead + AsyncWrite + Unpin, Bytes>,
    session: &Arc<Session>,
    handler: impl Handler,
    had_request: &AtomicBool,
) {
    while let Some(Ok((request, respond))) = server.accept().await {
        had_request.store(true, Relaxed);
        exchange::start(session, handler, request, respond);
    }
}
