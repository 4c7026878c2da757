//! Bounds what h2 reads before the streams get to run, and charges for the input that waits.
//!
//! h2 reads for as long as there is input, and queues it all. Streams charge for their memory when
//! they run, so that must happen often. Until then the input belongs to the connection, and so does
//! all that arrives for streams that were refused.

use std::{
    io,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll},
    time::Duration,
};

use tokio::{
    io::{AsyncRead, ReadBuf},
    time::{Sleep, sleep},
};

use crate::{
    memory::Charge,
    socket::{Socket, THROTTLED_RECEIVE_BUFFER},
};

/// A turn of up to one frame fits in h2's own buffer, and needs no charge.
const SHORT_TURN_BYTES: usize = 16 * 1024;
const LONG_TURN_BYTES: usize = 64 * 1024;
/// A peer that has sent in bulk may fill the kernel's buffer again at any moment, so it stays
/// charged until it has sent little for this long.
const LULL: Duration = Duration::from_secs(2);

/// What has been read since the connection's task last yielded.
#[derive(Clone, Default)]
pub struct Turn(Arc<AtomicUsize>);

pub struct Limited<R> {
    reader: R,
    socket: Socket,
    turn: Turn,
    pace: Pace,
    backlog: Charge,
    lull: Option<Pin<Box<Sleep>>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Pace {
    Light,
    /// The peer has filled a short turn, and is charged for long turns and a full receive buffer.
    Bulk,
    /// There was no memory for that, so its turns stay short and its buffer is shrunk.
    Throttled,
}

impl Turn {
    /// `reader` reads from `socket`.
    pub fn limit<R>(&self, reader: R, socket: Socket, backlog: Charge) -> Limited<R> {
        Limited { reader, socket, turn: self.clone(), pace: Pace::Light, backlog, lull: None }
    }

    /// Runs `work`, with a new turn each time that it is polled.
    pub async fn run<F: Future>(&self, mut work: Pin<&mut F>) -> F::Output {
        std::future::poll_fn(|cx| {
            self.0.store(0, Relaxed);
            work.as_mut().poll(cx)
        })
        .await
    }
}

impl<R> Limited<R> {
    fn note_bulk(&mut self) {
        self.lull = None;
        if self.pace == Pace::Bulk
            || (self.pace == Pace::Throttled && self.backlog.is_budget_short())
        {
            return;
        }
        let bytes = LONG_TURN_BYTES + self.socket.traffic().receive_buffer;
        if self.backlog.reserve(bytes).is_err() {
            self.backlog.force(SHORT_TURN_BYTES + THROTTLED_RECEIVE_BUFFER);
            self.socket.set_throttled(true);
            self.pace = Pace::Throttled;
            return;
        }
        // This also stops the kernel from growing the buffer past its charge.
        if self.pace == Pace::Throttled || !self.backlog.is_budget_ample() {
            self.socket.set_throttled(false);
        }
        self.pace = Pace::Bulk;
    }

    fn poll_lull(&mut self, cx: &mut Context<'_>) {
        while self.pace != Pace::Light
            && self.lull.get_or_insert_with(|| Box::pin(sleep(LULL))).as_mut().poll(cx).is_ready()
        {
            self.lull = None;
            if self.pace == Pace::Throttled {
                if self.backlog.is_budget_short() {
                    continue;
                }
                self.socket.set_throttled(false);
            }
            self.backlog.lower(0);
            self.pace = Pace::Light;
        }
    }
}

impl<R: AsyncRead + Unpin> AsyncRead for Limited<R> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let (read, start) = (self.turn.0.load(Relaxed), buffer.filled().len());
        if read >= SHORT_TURN_BYTES {
            self.note_bulk();
        }
        if read >= if self.pace == Pace::Bulk { LONG_TURN_BYTES } else { SHORT_TURN_BYTES } {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        let polled = Pin::new(&mut self.reader).poll_read(cx, buffer);
        if polled.is_pending() {
            self.poll_lull(cx);
        }
        self.turn.0.store(read + buffer.filled().len() - start, Relaxed);
        polled
    }
}
