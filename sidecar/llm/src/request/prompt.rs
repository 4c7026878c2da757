//! Walks the messages of any API in one pass, building no tree.
//!
//! Every string counts as text unless its key says otherwise, so a new kind of content block is
//! counted with no change here. Base64 counts as media, under any key but those of a prompt's own
//! text. The model may be named after the messages, so nothing is priced until the walk has ended.

use memchr::{memchr, memrchr};

use super::image;
use super::json::{Cursor, Malformed, unescape};
use super::members::{Field, unquoted};
use super::sample::Sample;

/// The tokens that frame each message, and each `name` in one.
const PER_MESSAGE: u64 = 3;
const PER_NAME: u64 = 1;

/// A guess for audio, video and documents, whose size in tokens the body does not show.
pub(super) const PER_ATTACHMENT: u64 = 1000;

/// Shorter base64 costs little as text, and may be a hash or an ID.
const MIN_MEDIA_BYTES: usize = 256;

/// More than any provider takes in one call. Any further image counts as `PER_ATTACHMENT`.
const MAX_MEDIA: usize = 4096;

/// Anything nested deeper counts as JSON text.
const MAX_DEPTH: usize = 64;

pub(super) struct Prompt<'a> {
    pub(super) text: Sample<'a>,
    media: Vec<Media<'a>>,
    other_tokens: u64,
    depth: usize,
}

#[derive(Default)]
struct Media<'a> {
    /// Base64 or a URL, still escaped.
    data: &'a str,
    /// The request says that it is an image, whether or not `data` shows that.
    is_image: bool,
    detail: Option<&'a str>,
}

/// The members of a message's part, or of its attachment, which may come in any order.
#[derive(Default)]
struct Part<'a> {
    kind: Field<'a>,
    detail: Field<'a>,
    media_type: Field<'a>,
    data: Field<'a>,
    content: Field<'a>,
}

impl<'a> Prompt<'a> {
    pub(super) fn of_body(bytes: usize) -> Self {
        Self { text: Sample::of_body(bytes), media: Vec::new(), other_tokens: 0, depth: 0 }
    }

    /// The tokens of everything but the text.
    pub(super) fn other_tokens(&self, images: impl Fn() -> image::Rule) -> u64 {
        let rule = std::cell::LazyCell::new(images);
        let media = self.media.iter().map(|media| match image::size(media.data) {
            None if !media.is_image => PER_ATTACHMENT,
            size => rule.tokens(size, media.detail),
        });
        self.other_tokens + media.sum::<u64>()
    }

    /// Adds a string, a list of token IDs, or any nesting of messages and parts. `is_own_text` says
    /// that the model sees the strings as they are, whatever they look like.
    pub(super) fn add_content(
        &mut self,
        json: &mut Cursor<'a>,
        is_own_text: bool,
    ) -> Result<(), Malformed> {
        self.depth += 1;
        match json.peek() {
            Some(b'"') => match json.string()? {
                data if !is_own_text && is_media(data) => self.add_base64(data),
                text => self.text.add(text),
            },
            _ if self.depth > MAX_DEPTH => self.add_json(json.value()?),
            Some(b'[') => json.items(|json| self.add_content(json, is_own_text))?,
            Some(b'{') => self.add_object(json)?,
            _ => {
                let is_token_id = json.scalar()?.bytes().all(|byte| byte.is_ascii_digit());
                self.other_tokens += u64::from(is_token_id);
            }
        }
        self.depth -= 1;
        Ok(())
    }

    fn add_object(&mut self, json: &mut Cursor<'a>) -> Result<(), Malformed> {
        let (mut part, mut attachment, mut has_image_url) = (Part::default(), None, false);
        json.members(|json, key| {
            match &*key {
                "content" | "text" | "prompt" | "output" | "arguments" | "thinking" | "message" => {
                    self.add_content(json, true)?;
                }
                "role" | "name" => {
                    self.other_tokens += if key == "role" { PER_MESSAGE } else { PER_NAME };
                    self.add_content(json, true)?;
                }
                "type" => part.kind = field(json)?,
                "detail" => part.detail = field(json)?,
                "image_url" | "source" | "data" | "inlineData" | "inline_data" | "fileData"
                | "file_data" | "file" | "file_id" | "file_url" | "input_audio" | "audio_url"
                | "video_url" => {
                    if let Some(source) = Part::read_attachment(json)? {
                        has_image_url |= key == "image_url";
                        attachment = Some(source);
                    }
                }
                // A tool's arguments or result, which the model sees as JSON.
                "input" | "args" | "response" => self.add_json(json.value()?),
                // Members that the model never sees.
                "id" | "call_id" | "tool_call_id" | "tool_use_id" | "status" | "signature"
                | "thoughtSignature" | "thought_signature" | "cache_control"
                | "encrypted_content" | "model" => drop(json.value()?),
                _ => self.add_content(json, false)?,
            }
            Ok(())
        })?;
        if let Some(source) = attachment {
            self.add_attachment(&part, &source, has_image_url);
        }
        Ok(())
    }

    /// Adds JSON as the model would see it, but for any media in it.
    pub(super) fn add_json(&mut self, json: &'a str) {
        let (bytes, mut counted, mut at) = (json.as_bytes(), 0, 0);
        // Media is a long stretch with no quote, so shorter stretches are passed over many at a time.
        while let Some(window) = bytes.get(at..at + MIN_MEDIA_BYTES) {
            if let Some(quote) = memrchr(b'"', window) {
                at += quote + 1;
                continue;
            }
            let end = memchr(b'"', &bytes[at..]).map_or(json.len(), |length| at + length);
            if is_media(&json[at..end]) {
                self.text.add(&json[counted..at]);
                self.add_base64(&json[at..end]);
                counted = end;
            }
            at = end;
        }
        self.text.add(&json[counted..]);
    }

    fn add_attachment(&mut self, part: &Part<'a>, source: &Part<'a>, has_image_url: bool) {
        let is = |field: Field, prefix| field.is_some_and(|v| unquoted(v).starts_with(prefix));
        let data = source.data.map_or("", unquoted);
        if has_image_url
            || is(part.kind, "image")
            || is(part.kind, "input_image")
            || is(source.media_type, "image/")
        {
            let detail = source.detail.or(part.detail).map(unquoted);
            self.add_media(Media { data, is_image: true, detail });
        } else if let Some(text) = source.content.or(source.data).filter(|_| {
            is(source.kind, "text") || is(source.kind, "content") || is(part.kind, "search_result")
        }) {
            self.add_json(text);
        } else {
            self.add_base64(data);
        }
    }

    fn add_base64(&mut self, data: &'a str) {
        self.add_media(Media { data, ..Media::default() });
    }

    fn add_media(&mut self, media: Media<'a>) {
        if self.media.len() < MAX_MEDIA {
            self.media.push(media);
        } else {
            self.other_tokens += PER_ATTACHMENT;
        }
    }
}

impl<'a> Part<'a> {
    /// An attachment is an object that describes its data, or the data alone.
    fn read_attachment(json: &mut Cursor<'a>) -> Result<Option<Self>, Malformed> {
        let mut source = Self::default();
        if json.peek() != Some(b'{') {
            return Ok(field(json)?.map(|data| Self { data: Some(data), ..source }));
        }
        json.members(|json, key| {
            let value = field(json)?;
            let known = match &*key {
                "type" => &mut source.kind,
                "detail" => &mut source.detail,
                "media_type" | "mimeType" | "mime_type" => &mut source.media_type,
                "data" | "url" | "bytes" => &mut source.data,
                "content" => &mut source.content,
                _ => return Ok(()),
            };
            *known = value.or(*known);
            Ok(())
        })?;
        Ok(Some(source))
    }
}

fn field<'a>(json: &mut Cursor<'a>) -> Result<Field<'a>, Malformed> {
    Ok(Some(json.value()?).filter(|value| *value != "null"))
}

/// Whether an escaped string is base64, bare or as a `data:` URL.
fn is_media(text: &str) -> bool {
    let Some(start) = text.get(..MIN_MEDIA_BYTES) else { return false };
    if start.starts_with("data:") {
        return start.contains(";base64,");
    }
    // With no early exit from a chunk, the compiler tests many bytes at once.
    let is_base64 = |text: &[u8]| {
        text.chunks(MIN_MEDIA_BYTES).all(|chunk| {
            chunk.iter().fold(true, |all, byte| {
                let is_symbol = matches!(byte, b'+' | b'/' | b'-' | b'_' | b'=' | b'\\');
                all & (byte.is_ascii_alphanumeric() | is_symbol)
            })
        })
    };
    // Escapes look like base64 too. Encoders that wrap lines do so after 64 digits or more.
    is_base64(text.as_bytes()) && unescape(start).as_bytes().get(..64).is_some_and(is_base64)
}
