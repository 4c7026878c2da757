//! Walks the messages of any API in one pass, building no tree.
//!
//! Every string counts as text unless its key says otherwise, so a new kind of content block is
//! counted before anyone has taught it here.

use std::fmt;

use serde::de::{DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use super::tokenizer::Counter;
use super::{Field, image, unquoted};

/// The tokens that frame each message, and each `name` in one.
const PER_MESSAGE: u64 = 3;
const PER_NAME: u64 = 1;

/// A guess for audio, video and documents, whose size in tokens the body does not show.
const PER_ATTACHMENT: u64 = 1000;

pub(super) struct Prompt {
    text: Counter,
    images: image::Rule,
    other_tokens: u64,
}

impl Prompt {
    pub(super) fn new(text: Counter, images: image::Rule) -> Self {
        Self { text, images, other_tokens: 0 }
    }

    pub(super) fn add_text(&mut self, text: &str) {
        self.text.add(text);
    }

    /// Adds a string, a list of token IDs, or any nesting of messages and parts.
    pub(super) fn add_content(&mut self, json: &str) {
        let before = (self.text, self.other_tokens);
        // Half a surrogate pair or extreme nesting stops the walk, yet servers accept both.
        if (&mut *self).deserialize(&mut serde_json::Deserializer::from_str(json)).is_err() {
            (self.text, self.other_tokens) = before;
            self.add_text(json);
        }
    }

    pub(super) fn tokens(&self) -> u64 {
        self.text.tokens() + self.other_tokens
    }

    fn add_attachment(&mut self, part: &Part, attachment: &RawValue) {
        let source = match attachment.get().as_bytes().first() {
            Some(b'{') => serde_json::from_str(attachment.get()).unwrap_or_default(),
            _ => Source { data: Some(attachment), ..Source::default() },
        };
        let is = |field: Field, prefix| field.is_some_and(|v| unquoted(v).starts_with(prefix));
        if part.has_image_url
            || is(part.kind, "image")
            || is(part.kind, "input_image")
            || is(source.media_type, "image/")
        {
            let size = source.data.and_then(|data| image::size(unquoted(data)));
            let detail = source.detail.or(part.detail).map(unquoted);
            self.other_tokens += self.images.tokens(size, detail);
        } else if let Some(text) = source.content.or(source.data).filter(|_| {
            is(source.kind, "text") || is(source.kind, "content") || is(part.kind, "search_result")
        }) {
            self.add_text(text.get());
        } else {
            self.other_tokens += PER_ATTACHMENT;
        }
    }
}

/// The members of one object that describe an attachment, which may come in any order.
#[derive(Default)]
struct Part<'a> {
    kind: Field<'a>,
    detail: Field<'a>,
    has_image_url: bool,
}

#[derive(Default, Deserialize)]
struct Source<'a> {
    #[serde(borrow, rename = "type")]
    kind: Field<'a>,
    #[serde(alias = "mimeType", alias = "mime_type")]
    media_type: Field<'a>,
    #[serde(alias = "url")]
    data: Field<'a>,
    content: Field<'a>,
    detail: Field<'a>,
}

#[derive(Deserialize)]
#[serde(field_identifier, rename_all = "snake_case")]
enum Key {
    Role,
    Name,
    Type,
    Detail,
    ImageUrl,
    #[serde(alias = "inlineData", alias = "inline_data", alias = "fileData", alias = "file_data")]
    #[serde(alias = "file", alias = "file_id", alias = "file_url", alias = "input_audio")]
    #[serde(alias = "audio_url", alias = "video_url", alias = "data")]
    Source,
    /// A tool's arguments or result, which the model sees as JSON.
    #[serde(alias = "args", alias = "response")]
    Input,
    /// Members that the model never sees.
    #[serde(alias = "call_id", alias = "tool_call_id", alias = "tool_use_id", alias = "status")]
    #[serde(alias = "signature", alias = "thoughtSignature", alias = "thought_signature")]
    #[serde(alias = "cache_control", alias = "encrypted_content", alias = "model")]
    Id,
    #[serde(other)]
    Content,
}

impl<'de> DeserializeSeed<'de> for &mut Prompt {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<(), D::Error> {
        json.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut Prompt {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("any JSON value")
    }

    fn visit_str<E>(self, text: &str) -> Result<(), E> {
        self.add_text(text);
        Ok(())
    }

    /// A token ID.
    fn visit_u64<E>(self, _: u64) -> Result<(), E> {
        self.other_tokens += 1;
        Ok(())
    }

    fn visit_i64<E>(self, _: i64) -> Result<(), E> {
        Ok(())
    }

    fn visit_f64<E>(self, _: f64) -> Result<(), E> {
        Ok(())
    }

    fn visit_bool<E>(self, _: bool) -> Result<(), E> {
        Ok(())
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(&mut *self)?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<(), A::Error> {
        let mut part = Part::default();
        let mut attachment: Field = None;
        while let Some(key) = members.next_key()? {
            match key {
                Key::Content => members.next_value_seed(&mut *self)?,
                Key::Role | Key::Name => {
                    self.other_tokens += if let Key::Role = key { PER_MESSAGE } else { PER_NAME };
                    members.next_value_seed(&mut *self)?;
                }
                Key::Type => part.kind = members.next_value()?,
                Key::Detail => part.detail = members.next_value()?,
                Key::ImageUrl | Key::Source => {
                    let value: Field = members.next_value()?;
                    part.has_image_url |= value.is_some() && matches!(key, Key::ImageUrl);
                    attachment = value.or(attachment);
                }
                Key::Input => self.add_text(members.next_value::<&RawValue>()?.get()),
                Key::Id => drop(members.next_value::<IgnoredAny>()?),
            }
        }
        if let Some(attachment) = attachment {
            self.add_attachment(&part, attachment);
        }
        Ok(())
    }
}
