//! Reads usage from a successful reply as it passes, in constant memory.
//!
//! Bytes go through a decoder, then event framing, then a JSON scanner.

mod events;
mod scanner;
mod usage;

use std::io::{self, Write};

use http::HeaderMap;
use http::header::CONTENT_TYPE;

use crate::encoding::Decoder;
use crate::{Api, Encoding, Undecodable};
use events::Events;
use scanner::Scanner;
pub use usage::{Input, Outcome, Usage};

/// A compressed reply may expand to this, plus `MAX_RATIO` times its own size.
const FREE_EXPANSION: usize = 8 << 20;
const MAX_RATIO: usize = 100;

/// Watches one reply.
pub struct ReplyReader {
    decoder: Decoder<Plain>,
    streams: bool,
    rewrites: bool,
    undecodable: bool,
}

/// The reader's state behind the decoder.
struct Plain {
    scanner: Scanner,
    events: Option<Events>,
    /// How many more bytes may be decoded.
    credit: usize,
}

impl ReplyReader {
    /// `streams` says that the request asked for a stream. With `hide_usage`, the client gets the
    /// stream that it would have got had the request not been changed to ask for usage.
    pub fn new(api: Api, headers: &HeaderMap, streams: bool, hide_usage: bool) -> Self {
        let has_events = headers.get(CONTENT_TYPE).is_some_and(|value| {
            let start = value.as_bytes().get(.."text/event-stream".len());
            start.is_some_and(|start| start.eq_ignore_ascii_case(b"text/event-stream"))
        });
        let encoding = Encoding::of(headers);
        let undecodable = encoding == Encoding::Unsupported;
        let rewrites = hide_usage && has_events && !undecodable;
        let streams = streams || has_events;
        let plain = Plain {
            scanner: Scanner::new(api, streams),
            events: has_events.then(|| Events::new(rewrites)),
            credit: FREE_EXPANSION,
        };
        Self { decoder: Decoder::new(encoding, plain), streams, rewrites, undecodable }
    }

    /// Whether the client gets other bytes than the server sent, so that `Content-Length` and
    /// `Content-Encoding` no longer hold.
    pub fn rewrites(&self) -> bool {
        self.rewrites
    }

    /// Reads the next piece. Returns what to send in its place, if the reply is being rewritten;
    /// only such a reply can fail.
    pub fn read(&mut self, piece: &[u8]) -> Result<Option<Vec<u8>>, Undecodable> {
        if !self.undecodable {
            let credit = &mut self.decoder.sink().credit;
            *credit = credit.saturating_add(piece.len().saturating_mul(MAX_RATIO));
            self.undecodable = self.decoder.push(piece).is_err();
        }
        match &mut self.decoder.sink().events {
            Some(_) if self.rewrites && self.undecodable => Err(Undecodable::Corrupt),
            Some(events) if self.rewrites => Ok(Some(events.take_ready())),
            _ => Ok(None),
        }
    }

    /// Marks the end of the reply. Returns what a rewritten reply still has to send.
    pub fn finish(&mut self) -> Vec<u8> {
        let Plain { scanner, events, .. } = self.decoder.sink();
        let rest = events.as_mut().map(|events| events.finish(scanner));
        scanner.tally.complete = true;
        rest.unwrap_or_default()
    }

    /// What the call has used so far, which is what it used if the reply is cut here.
    pub fn outcome(&mut self) -> Outcome {
        if self.undecodable {
            return Outcome::Unknown;
        }
        self.decoder.sink().scanner.tally.outcome(self.streams)
    }
}

impl Write for Plain {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.credit = self.credit.checked_sub(bytes.len()).ok_or(io::ErrorKind::FileTooLarge)?;
        match &mut self.events {
            Some(events) => events.read(bytes, &mut self.scanner),
            None => self.scanner.read(bytes),
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
