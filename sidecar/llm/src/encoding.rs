//! The content codings that can be read.

use std::io::{self, Read, Write};

use flate2::{read, write};
use http::HeaderMap;
use http::header::CONTENT_ENCODING;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    Identity,
    Gzip,
    Deflate,
    Unsupported,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Undecodable {
    #[error("the body's Content-Encoding is not supported; send gzip, deflate or none")]
    Unsupported,
    #[error("the body is not compressed as its Content-Encoding says")]
    Corrupt,
    #[error("the body expands to more than {0} bytes; send less in one call")]
    TooLarge(usize),
}

impl Encoding {
    pub fn of(headers: &HeaderMap) -> Self {
        let mut values = headers.get_all(CONTENT_ENCODING).iter();
        let Some(value) = values.next() else { return Self::Identity };
        match value.as_bytes().to_ascii_lowercase().trim_ascii() {
            _ if values.next().is_some() => Self::Unsupported,
            b"" | b"identity" => Self::Identity,
            b"gzip" | b"x-gzip" => Self::Gzip,
            b"deflate" => Self::Deflate,
            _ => Self::Unsupported,
        }
    }

    /// Decodes a whole body, holding at most `cap` bytes of it.
    pub fn decode(self, body: &[u8], cap: usize) -> Result<Vec<u8>, Undecodable> {
        let decoder: Box<dyn Read + '_> = match self {
            Self::Identity => Box::new(body),
            Self::Gzip => Box::new(read::MultiGzDecoder::new(body)),
            Self::Deflate => Box::new(read::ZlibDecoder::new(body)),
            Self::Unsupported => return Err(Undecodable::Unsupported),
        };
        let mut plain = Vec::new();
        decoder.take(cap as u64 + 1).read_to_end(&mut plain).map_err(|_| Undecodable::Corrupt)?;
        if plain.len() > cap { Err(Undecodable::TooLarge(cap)) } else { Ok(plain) }
    }
}

/// Decodes a body piece by piece into `W`.
pub(crate) enum Decoder<W: Write> {
    Plain(W),
    Gzip(Box<write::MultiGzDecoder<W>>),
    Deflate(Box<write::ZlibDecoder<W>>),
}

impl<W: Write> Decoder<W> {
    pub(crate) fn new(encoding: Encoding, sink: W) -> Self {
        match encoding {
            Encoding::Gzip => Self::Gzip(Box::new(write::MultiGzDecoder::new(sink))),
            Encoding::Deflate => Self::Deflate(Box::new(write::ZlibDecoder::new(sink))),
            Encoding::Identity | Encoding::Unsupported => Self::Plain(sink),
        }
    }

    /// Passes on all that `piece` makes decodable.
    pub(crate) fn push(&mut self, piece: &[u8]) -> io::Result<()> {
        let writer: &mut dyn Write = match self {
            Self::Plain(sink) => sink,
            Self::Gzip(decoder) => decoder,
            Self::Deflate(decoder) => decoder,
        };
        writer.write_all(piece)?;
        writer.flush()
    }

    pub(crate) fn sink(&mut self) -> &mut W {
        match self {
            Self::Plain(sink) => sink,
            Self::Gzip(decoder) => decoder.get_mut(),
            Self::Deflate(decoder) => decoder.get_mut(),
        }
    }
}
