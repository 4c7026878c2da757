//! Reads a request's body: its model, its output cap, and how many tokens it holds.

mod image;
mod prompt;
mod tokenizer;

use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use crate::{Api, Route};
use prompt::Prompt;
pub use tokenizer::Tokenizer;

/// Model names become keys and appear in messages. Bedrock's, the longest, are near 150 bytes.
const MAX_MODEL_BYTES: usize = 512;

/// What the Completions API generates when given no cap.
const COMPLETIONS_DEFAULT_OUTPUT: u64 = 16;

/// The tokens that open the model's turn in a conversation.
const REPLY_PRIMING: u64 = 3;

/// The size of a call, before it is sent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Estimate {
    pub input: u64,
    /// The cap on each choice, if the request sets one.
    pub max_output: Option<u64>,
    /// How many outputs are generated; 0 for embeddings.
    pub choices: u64,
}

impl Estimate {
    /// A guess at a body that could not be read, from its length alone.
    pub fn from_length(api: Api, bytes: u64) -> Self {
        let input = if api == Api::TokenCount { 0 } else { bytes.div_ceil(4) };
        Self { input, max_output: None, choices: u64::from(api.generates()) }
    }
}

/// Why a body could not be read. No message quotes the body.
#[derive(Debug, thiserror::Error)]
pub enum Unreadable {
    #[error("the body is not UTF-8; send JSON")]
    NotText,
    #[error("the body is not a JSON object")]
    NotAnObject,
    #[error("the body is not valid JSON: {0}")]
    Malformed(#[from] serde_json::Error),
    #[error("`model` must be a string of at most {MAX_MODEL_BYTES} bytes")]
    BadModel,
}

type Field<'a> = Option<&'a RawValue>;

/// The members that matter, of every API. A repeated one is an error, since a server might obey
/// the copy that was not metered.
#[derive(Deserialize)]
struct Fields<'a> {
    #[serde(borrow)]
    model: Field<'a>,
    stream: Field<'a>,
    #[serde(default, deserialize_with = "even_if_null")]
    stream_options: Field<'a>,

    max_tokens: Field<'a>,
    max_completion_tokens: Field<'a>,
    max_output_tokens: Field<'a>,
    n: Field<'a>,
    best_of: Field<'a>,
    #[serde(alias = "generationConfig")]
    generation_config: Field<'a>,

    messages: Field<'a>,
    prompt: Field<'a>,
    suffix: Field<'a>,
    input: Field<'a>,
    instructions: Field<'a>,
    system: Field<'a>,
    #[serde(alias = "systemInstruction")]
    system_instruction: Field<'a>,
    contents: Field<'a>,
    content: Field<'a>,
    requests: Field<'a>,

    tools: Field<'a>,
    functions: Field<'a>,
    response_format: Field<'a>,
    text: Field<'a>,
}

#[derive(Default, Deserialize)]
struct GenerationConfig<'a> {
    #[serde(borrow, alias = "maxOutputTokens")]
    max_output_tokens: Field<'a>,
    #[serde(alias = "candidateCount")]
    candidate_count: Field<'a>,
    #[serde(alias = "mediaResolution")]
    media_resolution: Field<'a>,
    #[serde(alias = "responseSchema")]
    response_schema: Field<'a>,
    #[serde(alias = "responseJsonSchema")]
    response_json_schema: Field<'a>,
}

fn even_if_null<'de, D: Deserializer<'de>>(value: D) -> Result<Field<'de>, D::Error> {
    Deserialize::deserialize(value).map(Some)
}

/// A request whose body is valid JSON.
pub struct Request<'a> {
    api: Api,
    model: Option<String>,
    streams: bool,
    body: &'a str,
    fields: Fields<'a>,
    config: GenerationConfig<'a>,
}

impl<'a> Request<'a> {
    pub fn read(route: &Route, body: &'a [u8]) -> Result<Self, Unreadable> {
        let body = str::from_utf8(body).map_err(|_| Unreadable::NotText)?;
        let fields: Fields = object(body)?;
        let config = match fields.generation_config {
            Some(config) => object(config.get())?,
            None => GenerationConfig::default(),
        };
        let model = match (&route.model, fields.model) {
            (None, Some(name)) => {
                Some(serde_json::from_str(name.get()).map_err(|_| Unreadable::BadModel)?)
            }
            (from_path, _) => from_path.clone(),
        };
        if model.as_ref().is_some_and(|name: &String| name.len() > MAX_MODEL_BYTES) {
            return Err(Unreadable::BadModel);
        }
        // vLLM takes these spellings too.
        let asks_to_stream = fields.stream.is_some_and(|v| matches!(unquoted(v), "true" | "1"));
        let streams = route.streams || asks_to_stream;
        Ok(Self { api: route.api, model, streams, body, fields, config })
    }

    pub fn model(&self) -> Option<&str> {
        self.model.as_deref()
    }

    pub fn streams(&self) -> bool {
        self.streams
    }

    /// Takes time in proportion to the body, and loads the tokenizer if it is not yet loaded.
    pub fn estimate(&self, tokenizer: Tokenizer) -> Estimate {
        if self.api == Api::TokenCount {
            return Estimate::default();
        }
        let Self { fields, config, .. } = self;
        let max_output = [
            fields.max_completion_tokens,
            fields.max_output_tokens,
            fields.max_tokens,
            config.max_output_tokens,
        ]
        .into_iter()
        .find_map(number)
        .or((self.api == Api::Completions).then_some(COMPLETIONS_DEFAULT_OUTPUT));
        let each =
            [fields.n, fields.best_of, config.candidate_count].into_iter().filter_map(number);
        let prompts = batch_size(fields.prompt, b"\"[").max(batch_size(fields.messages, b"["));
        let generates = self.api.generates() || (self.api == Api::Other && max_output.is_some());
        let choices = if generates { each.fold(1, u64::max).saturating_mul(prompts) } else { 0 };
        Estimate { input: self.input_tokens(tokenizer), max_output, choices }
    }

    fn input_tokens(&self, tokenizer: Tokenizer) -> u64 {
        let Self { fields, config, .. } = self;
        let contents = [
            fields.system,
            fields.system_instruction,
            fields.instructions,
            fields.messages,
            fields.contents,
            fields.content,
            fields.requests,
            fields.input,
            fields.prompt,
            fields.suffix,
        ];
        let schemas = [
            fields.tools,
            fields.functions,
            fields.response_format,
            fields.text,
            config.response_schema,
            config.response_json_schema,
        ];
        let model = self.model().unwrap_or_default();
        let images = image::Rule::of(self.api, model, config.media_resolution.map(unquoted));
        let mut prompt = Prompt::new(tokenizer.counter(model, self.body.len()), images);
        if contents.iter().all(Option::is_none) {
            prompt.add_content(self.body);
        } else {
            contents.iter().flatten().for_each(|content| prompt.add_content(content.get()));
            schemas.iter().flatten().for_each(|schema| prompt.add_text(schema.get()));
        }
        let converses = matches!(self.api, Api::Chat | Api::Responses | Api::Messages);
        prompt.tokens() + if converses { REPLY_PRIMING } else { 0 }
    }

    /// The body changed to ask for usage, if its stream would otherwise report none.
    /// Every other byte stays as it was sent.
    pub fn asking_for_usage(&self) -> Option<Vec<u8>> {
        if !self.streams || !matches!(self.api, Api::Chat | Api::Completions) {
            return None;
        }
        let Some(old) = self.fields.stream_options.map(RawValue::get) else {
            let (head, tail) = self.body.split_at(self.body.rfind('}')?);
            return Some(
                [head, r#","stream_options":{"include_usage":true}"#, tail].concat().into(),
            );
        };
        let options: Option<Map<String, Value>> = match old.len() {
            ..4096 => serde_json::from_str(old).ok()?,
            _ => return None,
        };
        let mut options = options.unwrap_or_default();
        if options.insert("include_usage".into(), true.into()) == Some(true.into()) {
            return None;
        }
        let start = old.as_ptr().addr() - self.body.as_ptr().addr();
        let new = Value::Object(options).to_string();
        Some([&self.body[..start], &new, &self.body[start + old.len()..]].concat().into())
    }
}

/// Serde would also fill a struct from an array, and its type errors quote the value.
fn object<'a, T: Deserialize<'a>>(json: &'a str) -> Result<T, Unreadable> {
    if !json.trim_ascii_start().starts_with('{') {
        return Err(Unreadable::NotAnObject);
    }
    Ok(serde_json::from_str(json)?)
}

fn unquoted(value: &RawValue) -> &str {
    value.get().trim_matches('"')
}

/// Servers accept `100.0` and `"100"`, and some read a negative cap as none.
fn number(field: Field) -> Option<u64> {
    let number: f64 = unquoted(field?).parse().ok()?;
    (number >= 0.0).then_some(number as u64)
}

/// How many prompts a field holds: its length if it lists values that begin with one of `openers`.
fn batch_size(field: Field, openers: &[u8]) -> u64 {
    let batch = field.map(RawValue::get).filter(|json| {
        let first = json.strip_prefix('[').and_then(|rest| rest.trim_ascii_start().bytes().next());
        first.is_some_and(|first| openers.contains(&first))
    });
    let items = batch.and_then(|json| serde_json::from_str::<Vec<IgnoredAny>>(json).ok());
    items.map_or(1, |items| items.len() as u64)
}
