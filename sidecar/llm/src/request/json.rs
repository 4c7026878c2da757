//! Steps through JSON without copying or unescaping it.
//!
//! A prompt is mostly long strings, of which only a sample is ever read. `serde_json` stops at each
//! escape in them, and cannot pass over a value and describe it in one pass. This cursor looks only
//! for a string's closing quote. It checks the structure, and leaves a bad escape or a misspelt
//! number for the server to refuse.

use std::borrow::Cow;

use memchr::memchr;

pub(super) struct Malformed;

pub(super) struct Cursor<'a> {
    json: &'a str,
    at: usize,
}

impl<'a> Cursor<'a> {
    pub(super) fn new(json: &'a str) -> Self {
        Self { json, at: 0 }
    }

    /// The next byte that is not white space.
    pub(super) fn peek(&mut self) -> Option<u8> {
        loop {
            match self.json.as_bytes().get(self.at) {
                Some(b' ' | b'\t' | b'\r' | b'\n') => self.at += 1,
                byte => return byte.copied(),
            }
        }
    }

    /// What is between the quotes of a string, still escaped.
    pub(super) fn string(&mut self) -> Result<&'a str, Malformed> {
        self.expect(b'"')?;
        let (bytes, start) = (self.json.as_bytes(), self.at);
        loop {
            let quote = self.at + memchr(b'"', &bytes[self.at..]).ok_or(Malformed)?;
            self.at = quote + 1;
            if trailing_backslashes(&bytes[..quote]).is_multiple_of(2) {
                return Ok(&self.json[start..quote]);
            }
        }
    }

    /// A number, a boolean or a null.
    pub(super) fn scalar(&mut self) -> Result<&'a str, Malformed> {
        self.peek();
        let rest = &self.json[self.at..];
        let is_part = |byte: &u8| byte.is_ascii_alphanumeric() || b"+-.".contains(byte);
        let word = &rest[..rest.bytes().take_while(is_part).count()];
        self.at += word.len();
        match word.as_bytes() {
            b"true" | b"false" | b"null" | [b'0'..=b'9', ..] | [b'-', b'0'..=b'9', ..] => Ok(word),
            _ => Err(Malformed),
        }
    }

    /// Calls `read` with each unescaped key of an object. It must pass over the key's value.
    pub(super) fn members(
        &mut self,
        mut read: impl FnMut(&mut Self, Cow<'a, str>) -> Result<(), Malformed>,
    ) -> Result<(), Malformed> {
        self.sequence(*b"{}", |cursor| {
            let key = cursor.key()?;
            read(cursor, unescape(key))
        })
    }

    /// Calls `read` at each item of a list. It must pass over the item.
    pub(super) fn items(
        &mut self,
        read: impl FnMut(&mut Self) -> Result<(), Malformed>,
    ) -> Result<(), Malformed> {
        self.sequence(*b"[]", read)
    }

    /// The JSON that `read` passes over.
    pub(super) fn span(
        &mut self,
        read: impl FnOnce(&mut Self) -> Result<(), Malformed>,
    ) -> Result<&'a str, Malformed> {
        self.peek();
        let start = self.at;
        read(self)?;
        Ok(&self.json[start..self.at])
    }

    /// The JSON of the next value, whatever it is.
    pub(super) fn value(&mut self) -> Result<&'a str, Malformed> {
        self.span(Self::skip)
    }

    /// It does not recurse, so that no depth of nesting can overflow the stack.
    fn skip(&mut self) -> Result<(), Malformed> {
        let mut closers = Vec::new();
        loop {
            if closers.last() == Some(&b'}') {
                self.key()?;
            }
            match self.peek() {
                Some(b'"') => drop(self.string()?),
                Some(opener @ (b'{' | b'[')) => {
                    self.at += 1;
                    let closer = if opener == b'{' { b'}' } else { b']' };
                    if !self.eat(closer) {
                        closers.push(closer);
                        continue;
                    }
                }
                _ => drop(self.scalar()?),
            }
            while closers.pop_if(|closer| self.eat(*closer)).is_some() {}
            if closers.is_empty() {
                return Ok(());
            }
            self.expect(b',')?;
        }
    }

    fn sequence(
        &mut self,
        [opener, closer]: [u8; 2],
        mut read: impl FnMut(&mut Self) -> Result<(), Malformed>,
    ) -> Result<(), Malformed> {
        self.expect(opener)?;
        if self.eat(closer) {
            return Ok(());
        }
        loop {
            read(self)?;
            if !self.eat(b',') {
                return self.expect(closer);
            }
        }
    }

    fn key(&mut self) -> Result<&'a str, Malformed> {
        let key = self.string()?;
        self.expect(b':').map(|()| key)
    }

    fn eat(&mut self, byte: u8) -> bool {
        let is_next = self.peek() == Some(byte);
        self.at += usize::from(is_next);
        is_next
    }

    fn expect(&mut self, byte: u8) -> Result<(), Malformed> {
        if self.eat(byte) { Ok(()) } else { Err(Malformed) }
    }
}

/// If the count is odd, the last of them escapes whatever follows.
pub(super) fn trailing_backslashes(text: &[u8]) -> usize {
    text.iter().rev().take_while(|byte| **byte == b'\\').count()
}

/// Half a surrogate pair, which servers accept, becomes U+FFFD. A bad escape stays as it is.
pub(super) fn unescape(mut rest: &str) -> Cow<'_, str> {
    if !rest.contains('\\') {
        return rest.into();
    }
    let mut text = String::with_capacity(rest.len());
    while !rest.is_empty() {
        let length = if rest.starts_with('\\') {
            let (character, length) = escape(rest.as_bytes()).unwrap_or(('\\', 1));
            text.push(character);
            length
        } else {
            let length = memchr(b'\\', rest.as_bytes()).unwrap_or(rest.len());
            text.push_str(&rest[..length]);
            length
        };
        rest = &rest[length..];
    }
    text.into()
}

/// The character that the escape at the start of `text` stands for, and the escape's length.
fn escape(text: &[u8]) -> Option<(char, usize)> {
    let character = match *text.get(1)? {
        b'u' => {
            let first = code_unit(text)?;
            let character = char::from_u32(first.into())
                .or_else(|| char::decode_utf16([first, code_unit(&text[6..])?]).next()?.ok())
                .unwrap_or(char::REPLACEMENT_CHARACTER);
            return Some((character, 6 * character.len_utf16()));
        }
        b'b' => '\x08',
        b'f' => '\x0c',
        b'n' => '\n',
        b'r' => '\r',
        b't' => '\t',
        byte @ (b'"' | b'/' | b'\\') => byte.into(),
        _ => return None,
    };
    Some((character, 2))
}

/// The value of each hex digit, and -1 for any other byte. A branch between digits and letters would
/// be mispredicted all through an escaped text.
const HEX: [i8; 256] = {
    let (mut values, mut value) = ([-1; 256], 0);
    while value < 16 {
        values[b"0123456789abcdef"[value] as usize] = value as i8;
        values[b"0123456789ABCDEF"[value] as usize] = value as i8;
        value += 1;
    }
    values
};

fn code_unit(text: &[u8]) -> Option<u16> {
    let digits = text.strip_prefix(b"\\u")?.first_chunk::<4>()?;
    let unit = digits.iter().fold(0, |unit, digit| unit << 4 | i32::from(HEX[usize::from(*digit)]));
    unit.try_into().ok()
}
