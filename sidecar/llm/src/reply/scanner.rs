//! Finds usage, errors and generated text in JSON that arrives in pieces.
//!
//! A record is an outermost object: a whole reply, an event, or an element of Gemini's array. Only
//! its usage object is ever held, so a reply of any size takes the same memory.

use std::mem;

use memchr::memchr2;

use super::usage::Tally;
use crate::Api;

/// Usage objects are a few hundred bytes, or a few thousand with Anthropic's `iterations`.
const MAX_USAGE_BYTES: usize = 64 << 10;

/// Longer than any key of interest.
const MAX_WORD_BYTES: usize = 24;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Key {
    #[default]
    Other,
    Usage,
    Error,
    Type,
    Choices,
    /// Wraps the final usage of a Responses stream.
    Response,
    /// Wraps the opening usage of an Anthropic stream.
    Message,
    /// Holds generated text.
    Text,
}

#[derive(Clone, Copy, Default)]
enum State {
    #[default]
    Structure,
    String,
    Escape,
    CodePoint {
        digits: u8,
        value: u32,
    },
}

/// What one record holds.
#[derive(Clone, Copy, Default)]
pub(super) struct Shape {
    pub(super) has_usage: bool,
    pub(super) has_null_usage: bool,
    pub(super) has_choice: bool,
    pub(super) has_error: bool,
}

#[derive(Default)]
pub(super) struct Scanner {
    pub(super) tally: Tally,
    text_keys: &'static [&'static [u8]],
    state: State,
    depth: usize,
    /// The key whose value comes next, or is being read.
    key: Key,
    /// The record's own member that is being read.
    section: Key,
    /// The start of the latest string.
    word: [u8; MAX_WORD_BYTES],
    word_len: usize,
    /// The depth at which the usage object being copied ends.
    usage_depth: Option<usize>,
    usage: Vec<u8>,
    shape: Shape,
}

impl Scanner {
    pub(super) fn new(api: Api, streams: bool) -> Self {
        let text_keys: &[&[u8]] = match api {
            _ if !streams => &[],
            // Its other events repeat the text.
            Api::Responses => &[b"delta"],
            _ => &[
                b"content",
                b"text",
                b"arguments",
                b"partial_json",
                b"thinking",
                b"reasoning",
                b"reasoning_content",
                b"refusal",
            ],
        };
        Self { text_keys, ..Self::default() }
    }

    pub(super) fn read(&mut self, mut bytes: &[u8]) {
        while let [byte, ..] = *bytes {
            let copying = self.usage_depth.is_some();
            let length = match self.state {
                State::Structure => self.read_structure(bytes),
                State::String => self.read_string(bytes),
                State::Escape => self.read_escape(byte),
                State::CodePoint { digits, value } => self.read_code_point(byte, digits, value),
            };
            let (read, rest) = bytes.split_at(length);
            bytes = rest;
            if copying && self.usage.len() + length <= MAX_USAGE_BYTES {
                self.usage.extend_from_slice(read);
            }
            if copying && self.usage_depth == Some(self.depth) {
                self.usage_depth = None;
                self.tally.report(&self.usage, self.section == Key::Message);
            }
        }
    }

    /// Forgets any unfinished record, so that one bad event cannot spoil the next.
    pub(super) fn end_event(&mut self) -> Shape {
        (self.state, self.depth, self.usage_depth) = (State::Structure, 0, None);
        mem::take(&mut self.shape)
    }

    /// Reads up to and including the next string opening or bracket.
    fn read_structure(&mut self, bytes: &[u8]) -> usize {
        for (at, &byte) in bytes.iter().enumerate() {
            match byte {
                b'{' => self.open_object(),
                _ if self.depth == 0 => continue,
                b'"' => self.open_string(),
                b'[' => (self.depth, self.key) = (self.depth + 1, Key::Other),
                b'}' | b']' => self.close(),
                _ => {
                    match byte {
                        b':' => self.name_key(),
                        b',' => self.key = Key::Other,
                        b'n' if self.key == Key::Usage => self.shape.has_null_usage = true,
                        _ => {}
                    }
                    continue;
                }
            }
            return at + 1;
        }
        bytes.len()
    }

    fn name_key(&mut self) {
        let word = &self.word[..self.word_len];
        let outermost = self.depth == 1;
        let wrapped = self.depth == 2 && matches!(self.section, Key::Response | Key::Message);
        self.key = match word {
            b"usage" | b"usageMetadata" if outermost || wrapped => Key::Usage,
            b"error" if outermost || wrapped => Key::Error,
            b"type" if outermost => Key::Type,
            b"choices" if outermost => Key::Choices,
            b"response" | b"interaction" if outermost => Key::Response,
            b"message" if outermost => Key::Message,
            _ if self.text_keys.contains(&word) => Key::Text,
            _ => Key::Other,
        };
        if outermost {
            self.section = self.key;
        }
    }

    fn open_object(&mut self) {
        match mem::take(&mut self.key) {
            _ if self.depth == 0 => self.section = Key::Other,
            Key::Usage => {
                self.shape.has_usage = true;
                self.usage_depth = Some(self.depth);
                self.usage.clear();
                self.usage.push(b'{');
            }
            Key::Error => self.fail(),
            _ => self.shape.has_choice |= self.section == Key::Choices,
        }
        self.depth += 1;
    }

    fn close(&mut self) {
        (self.depth, self.key) = (self.depth - 1, Key::Other);
        if self.depth == 0 {
            self.tally.end_record();
        }
    }

    fn open_string(&mut self) {
        (self.state, self.word_len) = (State::String, 0);
        if self.key == Key::Error {
            self.fail();
        }
    }

    fn read_string(&mut self, bytes: &[u8]) -> usize {
        let Some(end) = memchr2(b'"', b'\\', bytes) else {
            self.push_string(bytes);
            return bytes.len();
        };
        self.push_string(&bytes[..end]);
        if bytes[end] == b'\\' {
            self.state = State::Escape;
        } else {
            self.state = State::Structure;
            if self.key == Key::Type && self.word[..self.word_len] == *b"error" {
                self.fail();
            }
        }
        end + 1
    }

    fn read_escape(&mut self, byte: u8) -> usize {
        self.state = State::String;
        match byte {
            b'u' => self.state = State::CodePoint { digits: 0, value: 0 },
            b'n' | b'r' => self.push_string(b"\n"),
            b't' => self.push_string(b"\t"),
            _ => self.push_string(&[byte]),
        }
        1
    }

    fn read_code_point(&mut self, byte: u8, digits: u8, value: u32) -> usize {
        let value = value << 4 | char::from(byte).to_digit(16).unwrap_or(0);
        if digits < 3 {
            self.state = State::CodePoint { digits: digits + 1, value };
        } else {
            self.state = State::String;
            let character = char::from_u32(value).unwrap_or(char::REPLACEMENT_CHARACTER);
            self.push_string(character.encode_utf8(&mut [0; 4]).as_bytes());
        }
        1
    }

    fn push_string(&mut self, bytes: &[u8]) {
        match self.key {
            Key::Text => self.tally.produce(bytes),
            _ => {
                let length = bytes.len().min(MAX_WORD_BYTES - self.word_len);
                self.word[self.word_len..][..length].copy_from_slice(&bytes[..length]);
                self.word_len += length;
            }
        }
    }

    fn fail(&mut self) {
        self.shape.has_error = true;
        self.tally.failed = true;
    }
}
