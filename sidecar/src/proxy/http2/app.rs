//! The connection to the app.

use std::{
    sync::Arc,
    task::{Context, Poll, Waker},
};

use bytes::Bytes;
use h2::client::{Builder, SendRequest};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{CONNECTION_WINDOW, STREAM_WINDOW};
use crate::{
    body::BoxError,
    proxy::{Connection, MAX_HEAD_BYTES},
};

/// Until the app says how many it takes. RFC 9113 recommends that it take this many.
const FIRST_STREAMS: usize = 100;

#[derive(Default)]
pub(super) struct App {
    sender: Mutex<Option<SendRequest<Bytes>>>,
    dialling: tokio::sync::Mutex<()>,
    is_leaving: Arc<Notify>,
}

impl App {
    /// The app's goodbye is passed on, so that the client moves to another pod.
    pub(super) async fn leaving(&self) {
        self.is_leaving.notified().await;
    }

    pub(super) fn say_leaving(&self) {
        self.is_leaving.notify_one();
    }

    pub(super) fn hang_up(&self) {
        *self.sender.lock() = None;
    }

    /// Takes one request, which waits inside h2 if the app has all the streams it wants.
    pub(super) fn sender(&self) -> Option<SendRequest<Bytes>> {
        let mut sender = self.sender.lock().clone()?;
        if let Poll::Ready(Ok(())) = sender.poll_ready(&mut Context::from_waker(Waker::noop())) {
            return Some(sender);
        }
        self.say_leaving();
        None
    }

    pub(super) async fn dial(
        &self,
        connection: &Connection,
    ) -> Result<SendRequest<Bytes>, BoxError> {
        let _alone = self.dialling.lock().await;
        if let Some(sender) = self.sender() {
            return Ok(sender);
        }
        let (sender, link) = Builder::new()
            .enable_push(false)
            .initial_max_send_streams(FIRST_STREAMS)
            .max_header_list_size(MAX_HEAD_BYTES as u32)
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .handshake(connection.dial().await?)
            .await?;
        let is_leaving = self.is_leaving.clone();
        tokio::spawn(async move {
            let _ = link.await;
            is_leaving.notify_one();
        });
        *self.sender.lock() = Some(sender.clone());
        Ok(sender)
    }
}
