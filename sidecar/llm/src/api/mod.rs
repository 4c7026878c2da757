//! Describes each API as data, and recognises one from a request's path.
//!
//! To add an API, give it a row in `table.rs` and a fixture in `tests/llm/fixtures`. If it reports
//! usage under new names, list them in `layouts.rs`.

pub(crate) mod layouts;
mod table;

use layouts::Layout;
pub use table::{APIS, UNKNOWN_API};

/// One row of the table.
#[derive(Debug)]
pub struct Api {
    pub name: &'static str,
    /// How its paths end. Gateways and clouds add prefixes.
    pub endings: &'static [&'static str],
    pub work: Work,
    /// The shape of its errors.
    pub dialect: Option<Dialect>,
    /// No ordinary app has such a path.
    pub is_distinctive: bool,
    /// Its body may be a multipart form, of any size.
    pub takes_uploads: bool,
    pub(crate) model: ModelIn,
    pub(crate) streaming: Streaming,
    /// Where a request may cap each output.
    pub(crate) caps: &'static [&'static str],
    /// The cap of a request that sets none.
    pub(crate) default_cap: Option<u64>,
    /// The tokens that open the model's turn in a conversation.
    pub(crate) priming: u64,
    /// Where its replies report usage.
    pub(crate) usage: &'static [Layout],
    /// It reports usage for each prompt and choice, and no sum.
    pub(crate) reports_each_result: bool,
    /// The keys of generated text in its replies.
    pub(crate) text: &'static [&'static str],
}

/// What a call does, as far as charging goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    /// It reads input and writes output.
    Generate,
    /// It only reads input, as embedding and ranking do.
    Read,
    /// It queues calls for later, under the provider's separate rate limits.
    Batch,
    /// It spends no tokens.
    Free,
    /// It is not in the table, so it is taken to generate.
    Unknown,
}

/// Whose conventions a caller follows for errors. vLLM's and llama.cpp's clients follow OpenAI's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    OpenAi,
    Anthropic,
    Gemini,
    Bedrock,
    /// An error is a string, as for Ollama, TGI and Cohere.
    Plain,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum ModelIn {
    /// The body, unless the path names an Azure deployment.
    Body,
    /// The path segment that the ending is part of.
    LastSegment,
    /// All of the path between `/model/` and the ending, as an ARN has slashes.
    BedrockPath,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Streaming {
    IfAsked,
    /// As `IfAsked`, and the stream has usage only with `stream_options.include_usage`.
    IfAskedWithoutUsage,
    UnlessDeclined,
    Always,
}

impl Api {
    pub(crate) fn generates(&self) -> bool {
        matches!(self.work, Work::Generate | Work::Unknown)
    }

    /// Whether a body that cannot be read is surely a fault, so that `onUnknown` applies.
    pub fn must_be_readable(&self) -> bool {
        !self.takes_uploads && !matches!(self.work, Work::Free | Work::Unknown)
    }
}

/// What the path of a `POST` says about the call.
#[derive(Clone, Debug)]
pub struct Route {
    pub api: &'static Api,
    /// The model, where the path names it.
    pub model: Option<String>,
}

impl Route {
    /// Reads a normalised path, without its query.
    pub fn of(path: &str) -> Self {
        let path = path.trim_end_matches('/');
        let fit = |api: &'static Api, ending| {
            let rest = strip_ending(path, ending)?;
            let model = match api.model {
                // Azure routes by deployment, whatever model the body names.
                ModelIn::Body => rest.rsplit_once("/deployments/").map(|(_, name)| name),
                ModelIn::LastSegment => rest.rsplit('/').next(),
                ModelIn::BedrockPath => Some(rest.split_once("/model/")?.1),
            };
            Some(Self { api, model: model.map(str::to_owned) })
        };
        let found = APIS.iter().find_map(|api| api.endings.iter().find_map(|end| fit(api, end)));
        found.unwrap_or(Self { api: &UNKNOWN_API, model: None })
    }

    /// Whether a WebSocket on this path generates tokens, which no HTTP reply will report.
    pub fn generates_over_websocket(path: &str) -> bool {
        let path = path.trim_end_matches('/');
        ["/responses", "/realtime", ".BidiGenerateContent"]
            .iter()
            .any(|ending| strip_ending(path, ending).is_some())
    }
}

fn strip_ending<'a>(path: &'a str, ending: &str) -> Option<&'a str> {
    let (rest, end) = path.split_at_checked(path.len().checked_sub(ending.len())?)?;
    end.eq_ignore_ascii_case(ending).then_some(rest)
}
