//! Reads a request's body: its model, its output cap, and how many tokens it holds.

mod batch;
mod form;
mod image;
mod json;
mod members;
mod prompt;
mod sample;
mod tokenizer;

use std::ops::Range;

use headgate_crds::Tokenizer;
use serde_json::{Map, Value};

use crate::api::Streaming;
use crate::{Api, Route, Work};
pub use batch::BatchPart;
use form::Form;
use json::{Cursor, Malformed};
pub use members::Unreadable;
use members::{Field, MAX_MODEL_BYTES, Members, is_named, unquoted};
use prompt::{PER_ATTACHMENT, Prompt};
use tokenizer::base_name;
pub use tokenizer::loaded_vocabulary_bytes;

/// Members whose strings are a prompt's own text, in one API or another.
const CONTENTS: &[&str] = &[
    "messages",
    "input",
    "prompt",
    "system",
    "contents",
    "system_instruction",
    "instructions",
    "content",
    "text",
    "suffix",
    "inputs",
    "input_ids",
    "input_text",
    "input_prefix",
    "input_suffix",
    "instances",
    "requests",
    "query",
    "documents",
    "texts",
    "message",
    "chat_history",
    "preamble",
];

/// Members that the model sees as JSON.
const SCHEMAS: &[&str] = &["tools", "functions", "response_format", "toolConfig"];

/// Any other member is taken for a setting, and not counted, unless it is longer than this.
const MAX_SETTING_BYTES: usize = 256;

/// Where a request asks for several outputs of each prompt.
const CHOICES: &[&str] = &[
    "n",
    "best_of",
    "n_cmpl",
    "generationConfig.candidateCount",
    "parameters.best_of",
    "sampling_params.n",
];

/// The starts of the names of models that reason without showing it.
const HIDDEN_REASONERS: &[&str] =
    &["o1", "o3", "o4", "gpt-5", "gpt-6", "gemini-2.5", "gemini-3", "grok-4"];

/// What is known of a call before it is sent, whatever the tokenizer.
#[derive(Clone, Debug)]
pub struct Call {
    pub api: &'static Api,
    pub model: Option<String>,
    pub streams: bool,
    /// The service tier that it asks for, in lower case.
    pub tier: Option<String>,
    /// It may spend output on reasoning that its stream does not show.
    pub may_reason: bool,
    /// Empty unless it lists calls to be made later.
    pub batch: Vec<BatchPart>,
}

impl From<Route> for Call {
    /// A call whose body is not known.
    fn from(Route { api, model }: Route) -> Self {
        let model = model.filter(|name| name.len() <= MAX_MODEL_BYTES);
        let streams = matches!(api.streaming, Streaming::Always | Streaming::UnlessDeclined);
        Self { api, model, streams, tier: None, may_reason: false, batch: Vec::new() }
    }
}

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
    pub fn from_length(api: &Api, bytes: u64) -> Self {
        let input = match api.work {
            Work::Free => 0,
            _ if api.takes_uploads => PER_ATTACHMENT,
            _ => bytes.div_ceil(4),
        };
        Self { input, max_output: None, choices: u64::from(api.generates()) }
    }
}

/// A change to a body: `text` takes the place of `range`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Edit {
    pub range: Range<usize>,
    pub text: String,
}

/// A request whose body is a JSON object or a form.
pub struct Request<'a> {
    pub call: Call,
    /// The JSON, or nothing for a form.
    body: &'a str,
    members: Members<'a>,
    prompt: Prompt<'a>,
    /// How many files a form uploads.
    files: u64,
    max_output: Option<u64>,
    choices: u64,
}

impl<'a> Request<'a> {
    pub fn read(route: &Route, body: &'a [u8]) -> Result<Self, Unreadable> {
        if let Some(form) = route.api.takes_uploads.then(|| Form::read(body)).flatten() {
            return Self::of_form(route, form?);
        }
        let body = simdutf8::basic::from_utf8(body).map_err(|_| Unreadable::NotText)?;
        let mut request = Self::read_one(route, body)?;
        if route.api.work == Work::Batch {
            request.call.batch =
                batch::read(route, request.call.model.as_deref(), &request.members)?;
            if let [only] = &request.call.batch[..] {
                request.call.model.clone_from(&only.model);
            }
        }
        Ok(request)
    }

    fn read_one(route: &Route, body: &'a str) -> Result<Self, Unreadable> {
        let (api, mut prompt) = (route.api, Prompt::of_body(body.len()));
        // Python's servers accept a byte order mark.
        let object = body.trim_start_matches('\u{feff}');
        let members =
            Members::read_with(object, |json, key| add_member(&mut prompt, api, key, json))?;
        let model = match (&route.model, members.get("model")?) {
            (None, Some(name)) => {
                Some(serde_json::from_str(name).map_err(|_| Unreadable::BadModel)?)
            }
            (from_path, _) => from_path.clone(),
        };
        // vLLM takes these spellings too.
        let asks = members.get("stream")?.map(|value| matches!(unquoted(value), "true" | "1"));
        let streams = match api.streaming {
            Streaming::Always => true,
            Streaming::UnlessDeclined => asks.unwrap_or(true),
            Streaming::IfAsked | Streaming::IfAskedWithoutUsage => asks.unwrap_or(false),
        };
        let name = base_name(model.as_deref().unwrap_or_default());
        let effort = members.get("reasoning_effort")?.or(members.get("reasoning")?);
        let may_reason = effort.or(members.get("thinking")?).map_or_else(
            || HIDDEN_REASONERS.iter().any(|start| name.starts_with(start)),
            |asked| !["\"none\"", "\"disabled\""].iter().any(|off| asked.contains(off)),
        );
        let prompts = [("prompt", &b"\"["[..]), ("text", b"\""), ("messages", b"[")];
        let prompts = prompts.into_iter().try_fold(1, |most, (name, openers)| {
            members.get(name).map(|field| batch_size(field, openers).max(most))
        })?;
        let (model, tier) = (checked(model)?, tier(&members)?);
        Ok(Self {
            call: Call { api, model, streams, tier, may_reason, batch: Vec::new() },
            max_output: members.largest(api.caps)?.or(api.default_cap),
            choices: members.largest(CHOICES)?.unwrap_or(1).max(1).saturating_mul(prompts),
            body,
            members,
            prompt,
            files: 0,
        })
    }

    fn of_form(route: &Route, form: Form<'a>) -> Result<Self, Unreadable> {
        let model = checked(route.model.clone().or(form.model.map(str::to_owned)))?;
        let call = Call { model, streams: form.streams, ..Call::from(route.clone()) };
        let choices = form.choices.unwrap_or(1).max(1);
        let (members, mut prompt) = (Members::default(), Prompt::of_body(form.prompt.len()));
        prompt.text.add(form.prompt);
        Ok(Self { call, body: "", members, prompt, files: form.files, max_output: None, choices })
    }

    /// Whether an estimate would first spend about 100 ms loading a vocabulary.
    pub fn must_load(&self, tokenizer: Tokenizer) -> bool {
        tokenizer::must_load(tokenizer, self.call.model.as_deref().unwrap_or_default())
    }

    /// Counts a sample of the text, and loads the tokenizer if it is not yet loaded.
    pub fn estimate(&self, tokenizer: Tokenizer) -> Estimate {
        let Call { api, batch, .. } = &self.call;
        if api.work == Work::Free || !batch.is_empty() {
            return Estimate::default();
        }
        let choices = if api.generates() { self.choices } else { 0 };
        Estimate { input: self.input_tokens(tokenizer), max_output: self.max_output, choices }
    }

    fn input_tokens(&self, tokenizer: Tokenizer) -> u64 {
        let (api, model) = (self.call.api, self.call.model.as_deref().unwrap_or_default());
        let images = || {
            let resolution = self.members.get("generationConfig.mediaResolution").ok().flatten();
            image::Rule::of(api, model, resolution.map(unquoted))
        };
        let text = tokenizer::count(&self.prompt.text, tokenizer, model);
        text + self.prompt.other_tokens(images) + self.files * PER_ATTACHMENT + api.priming
    }

    /// The change that makes the body ask for usage, if its stream would otherwise report none.
    pub fn asking_for_usage(&self) -> Option<Edit> {
        if !self.call.streams || self.call.api.streaming != Streaming::IfAskedWithoutUsage {
            return None;
        }
        // Of repeated members, servers obey the last.
        let Some((_, old)) = self.members.0.iter().rfind(|(key, _)| key == "stream_options") else {
            let end = self.body.rfind('}')?;
            let text = r#","stream_options":{"include_usage":true}"#.into();
            return Some(Edit { range: end..end, text });
        };
        let old = Some(*old).filter(|old| old.len() < 4096)?;
        let options: Option<Map<String, Value>> = serde_json::from_str(old).ok()?;
        let mut options = options.unwrap_or_default();
        if options.insert("include_usage".into(), true.into()) == Some(true.into()) {
            return None;
        }
        let start = old.as_ptr().addr() - self.body.as_ptr().addr();
        Some(Edit { range: start..start + old.len(), text: Value::Object(options).to_string() })
    }
}

/// Adds a member of the request to its prompt, unless it is a setting. Returns the member's JSON.
fn add_member<'a>(
    prompt: &mut Prompt<'a>,
    api: &Api,
    key: &str,
    cursor: &mut Cursor<'a>,
) -> Result<&'a str, Malformed> {
    let is_among = |names: &[&str]| names.iter().any(|name| is_named(key, name));
    // `text` is a prompt for SGLang, and the reply's format for Responses.
    let is_format = cursor.peek() == Some(b'{') && is_among(&["text"]);
    if !is_format && is_among(CONTENTS) {
        return cursor.span(|cursor| prompt.add_content(cursor, true));
    }
    let json = cursor.value()?;
    let is_long = json.len() > MAX_SETTING_BYTES;
    if is_format || is_among(SCHEMAS) || (is_long && is_among(&["generationConfig"])) {
        prompt.add_json(json);
    } else if is_long || (api.work == Work::Unknown && !is_among(&["model"])) {
        prompt.add_content(&mut Cursor::new(json), false)?;
    }
    Ok(json)
}

fn checked(model: Option<String>) -> Result<Option<String>, Unreadable> {
    match model {
        Some(name) if name.len() > MAX_MODEL_BYTES => Err(Unreadable::BadModel),
        model => Ok(model.filter(|name| !name.is_empty())),
    }
}

fn tier(members: &Members<'_>) -> Result<Option<String>, Unreadable> {
    let fast = members.get("speed")?.filter(|speed| unquoted(speed) == "fast");
    let tier = match fast.or(members.get("service_tier")?) {
        Some(tier) if tier.starts_with('{') => members.get("serviceTier.type")?,
        tier => tier,
    };
    Ok(tier.map(unquoted).filter(|name| name.len() <= 32).map(str::to_ascii_lowercase))
}

/// How many prompts a field holds: its length if it lists values that begin with one of `openers`.
fn batch_size(field: Field, openers: &[u8]) -> u64 {
    let batch = field.filter(|json| {
        let first = json.strip_prefix('[').and_then(|rest| rest.trim_ascii_start().bytes().next());
        first.is_some_and(|first| openers.contains(&first))
    });
    let mut items = 0;
    let count = |json| Cursor::new(json).items(|item| item.value().map(|_| items += 1)).ok();
    batch.and_then(count).map_or(1, |()| items)
}
