//! The connection to the app.

use std::{future::poll_fn, sync::Arc};

use bytes::Bytes;
use h2::{
    SendStream,
    client::{ResponseFuture, SendRequest},
};
use http::Request;
use tokio::sync::{Mutex, Notify};

use super::{SIDE_BYTES, settings, turn::Turn};
use crate::{
    connection::{Connection, Failure},
    socket::Socket,
};

pub struct App {
    link: Mutex<Link>,
    is_leaving: Arc<Notify>,
}

enum Link {
    /// With a socket to use instead of dialling.
    Down(Option<Socket>),
    Up(SendRequest<Bytes>),
}

impl App {
    pub fn new(socket: Option<Socket>) -> Self {
        Self { link: Mutex::new(Link::Down(socket)), is_leaving: Arc::default() }
    }

    /// Resolves when the app's connection is ending. The client is then sent `GOAWAY`, so that it
    /// moves to another pod.
    pub async fn leaving(&self) {
        self.is_leaving.notified().await;
    }

    pub fn say_leaving(&self) {
        self.is_leaving.notify_one();
    }

    pub async fn hang_up(&self) {
        *self.link.lock().await = Link::Down(None);
    }

    /// Waits until the app has room for another stream. Requests wait on the lock and not inside h2,
    /// which would still send those that were cancelled meanwhile.
    pub async fn open(
        &self,
        connection: &Connection,
        head: Request<()>,
        is_all: bool,
    ) -> Result<(ResponseFuture, SendStream<Bytes>), Failure> {
        let mut link = self.link.lock().await;
        if let Link::Up(sender) = &mut *link
            && poll_fn(|cx| sender.poll_ready(cx)).await.is_err()
        {
            *link = Link::Down(None);
            self.say_leaving();
        }
        let sender = loop {
            match &mut *link {
                Link::Up(sender) => break sender,
                Link::Down(socket) => {
                    *link = Link::Up(Box::pin(self.dial(connection, socket.take())).await?)
                }
            }
        };
        let opened = sender.send_request(head, is_all)?;
        // An error here also fails the response future, which reports it.
        let _ = poll_fn(|cx| sender.poll_ready(cx)).await;
        Ok(opened)
    }

    async fn dial(
        &self,
        connection: &Connection,
        socket: Option<Socket>,
    ) -> Result<SendRequest<Bytes>, Failure> {
        let mut charge = connection.charge();
        charge.reserve(SIDE_BYTES)?;
        let socket = match socket {
            Some(socket) => socket,
            None => connection.dial().await?,
        };
        let turn = Turn::default();
        let input = turn.limit(socket.clone(), socket.clone(), connection.charge());
        let io = tokio::io::join(input, socket);
        let (sender, driver) = settings::client().handshake(io).await?;
        let is_leaving = self.is_leaving.clone();
        let mut driver = Box::pin(driver);
        tokio::spawn(async move {
            let _ = turn.run(driver.as_mut()).await;
            drop(charge);
            is_leaving.notify_one();
        });
        Ok(sender)
    }
}
