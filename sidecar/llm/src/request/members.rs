//! The members of a JSON object, unparsed, and ways to look them up.

use std::borrow::Cow;

use serde::de::IgnoredAny;

use super::json::{Cursor, Malformed};

/// Over ten times as many parameters as any API has.
const MAX_MEMBERS: usize = 1024;

/// Model names become keys and appear in messages. Bedrock's, the longest, are near 150 bytes.
pub(super) const MAX_MODEL_BYTES: usize = 512;

/// Why a body could not be read. No message quotes the body.
#[derive(Debug, thiserror::Error)]
pub enum Unreadable {
    #[error("the body is not UTF-8; send JSON")]
    NotText,
    #[error("the body is not a JSON object")]
    NotAnObject,
    #[error("the body is not valid JSON: {0}")]
    Malformed(serde_json::Error),
    #[error("the body has more than {MAX_MEMBERS} fields")]
    TooManyFields,
    /// A server might obey the copy that was not metered.
    #[error("the body has a duplicate field `{0}`; send it once")]
    Repeated(&'static str),
    #[error("`model` must be a string of at most {MAX_MODEL_BYTES} bytes")]
    BadModel,
}

impl Unreadable {
    /// Says where `json` is malformed, which a [`Cursor`] does not keep track of.
    pub(super) fn explain(json: &str) -> Self {
        serde_json::from_str::<IgnoredAny>(json).err().map_or(Self::NotAnObject, Self::Malformed)
    }
}

/// The JSON of a value, unless it is missing or null.
pub(super) type Field<'a> = Option<&'a str>;

#[derive(Default)]
pub(super) struct Members<'a>(pub(super) Vec<(Cow<'a, str>, &'a str)>);

impl<'a> Members<'a> {
    pub(super) fn read(json: &'a str) -> Result<Self, Unreadable> {
        Self::read_with(json, |cursor, _| cursor.value())
    }

    /// `read` passes over the value of each key, and returns its JSON.
    pub(super) fn read_with(
        json: &'a str,
        mut read: impl FnMut(&mut Cursor<'a>, &str) -> Result<&'a str, Malformed>,
    ) -> Result<Self, Unreadable> {
        let (mut cursor, mut members) = (Cursor::new(json), Vec::new());
        if cursor.peek() != Some(b'{') {
            return Err(Unreadable::NotAnObject);
        }
        let result = cursor.members(|cursor, key| {
            let value = read(cursor, &key)?;
            members.push((key, value));
            if members.len() > MAX_MEMBERS { Err(Malformed) } else { Ok(()) }
        });
        match result {
            Ok(()) if cursor.peek().is_none() => Ok(Self(members)),
            _ if members.len() > MAX_MEMBERS => Err(Unreadable::TooManyFields),
            _ => Err(Unreadable::explain(json)),
        }
    }

    /// The value at a dotted path, unless it is null. Clients that serve several APIs may send a
    /// setting in two spellings, and then the exact one counts.
    pub(super) fn get(&self, path: &'static str) -> Result<Field<'a>, Unreadable> {
        let (name, rest) = path.split_once('.').unwrap_or((path, ""));
        let mut found = None;
        for (key, value) in self.0.iter().filter(|(key, _)| is_named(key, name)) {
            match found {
                Some((earlier, _)) if key.eq_ignore_ascii_case(earlier) => {
                    return Err(Unreadable::Repeated(name));
                }
                Some(_) if key != name => {}
                _ => found = Some((&**key, *value)),
            }
        }
        match found.map(|(_, value)| value).filter(|value| *value != "null") {
            value if rest.is_empty() => Ok(value),
            Some(value) if value.starts_with('{') => Self::read(value)?.get(rest),
            _ => Ok(None),
        }
    }

    /// The largest of the numbers at these paths, since a server may obey any of them.
    pub(super) fn largest(&self, paths: &[&'static str]) -> Result<Option<u64>, Unreadable> {
        paths.iter().try_fold(None, |largest, path| Ok(number(self.get(path)?).max(largest)))
    }
}

/// Servers written in Go ignore the case of a key, and Google's take snake case and camel case.
#[inline]
pub(super) fn is_named(key: &str, name: &str) -> bool {
    let initial = |text: &str| text.as_bytes().first().map(u8::to_ascii_lowercase);
    initial(key) == initial(name) && is_spelling_of(key, name)
}

fn is_spelling_of(key: &str, name: &str) -> bool {
    fn letters(text: &str) -> impl Iterator<Item = u8> {
        text.bytes().filter(|byte| *byte != b'_').map(|byte| byte.to_ascii_lowercase())
    }
    // Only a name of several words has other spellings, so `mo_del` is not `model`.
    let has_words = || name.bytes().any(|byte| byte == b'_' || byte.is_ascii_uppercase());
    key.eq_ignore_ascii_case(name)
        || (key.len().abs_diff(name.len()) <= 2 && letters(key).eq(letters(name)) && has_words())
}

pub(super) fn unquoted(value: &str) -> &str {
    value.trim_matches('"')
}

/// Servers accept `100.0` and `"100"`, and some read a negative cap as none.
fn number(field: Field) -> Option<u64> {
    let number: f64 = unquoted(field?).parse().ok()?;
    (number >= 0.0).then_some(number as u64)
}
