//! Recognises an API from a request's path.

/// The kinds of call that are estimated differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    /// OpenAI Chat Completions, and vLLM's `/invocations`.
    Chat,
    Completions,
    Responses,
    Embeddings,
    /// Anthropic Messages, also on Vertex and Bedrock.
    Messages,
    Gemini,
    GeminiEmbeddings,
    /// Counts tokens and spends none.
    TokenCount,
    /// Any other `POST`. It may spend tokens, and its reply may say so.
    Other,
}

impl Api {
    /// Whether a call certainly spends tokens, so that `onUnknown` applies if it cannot be read.
    pub fn spends_tokens(self) -> bool {
        !matches!(self, Self::TokenCount | Self::Other)
    }

    pub(crate) fn generates(self) -> bool {
        self.spends_tokens() && !matches!(self, Self::Embeddings | Self::GeminiEmbeddings)
    }
}

/// What the path of a `POST` says about the call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    pub api: Api,
    /// The model, where the path names it.
    pub model: Option<String>,
    /// Whether the path alone asks for a stream.
    pub streams: bool,
}

/// Matched at the end of the path, since gateways and clouds add prefixes. The first fit wins.
const ENDINGS: &[(&str, Api, bool)] = &[
    ("/chat/completions", Api::Chat, false),
    ("/v1/messages", Api::Messages, false),
    ("/responses", Api::Responses, false),
    ("/embeddings", Api::Embeddings, false),
    ("/completions", Api::Completions, false),
    (":generateContent", Api::Gemini, false),
    (":streamGenerateContent", Api::Gemini, true),
    ("/interactions", Api::Gemini, false),
    (":embedContent", Api::GeminiEmbeddings, false),
    (":batchEmbedContents", Api::GeminiEmbeddings, false),
    ("/chat/completions/batch", Api::Chat, false),
    ("/invocations", Api::Chat, false),
    ("/responses/compact", Api::Responses, false),
    (":rawPredict", Api::Messages, false),
    (":streamRawPredict", Api::Messages, true),
    ("/responses/input_tokens", Api::TokenCount, false),
    ("/messages/count_tokens", Api::TokenCount, false),
    (":countTokens", Api::TokenCount, false),
    ("/tokenize", Api::TokenCount, false),
    ("/detokenize", Api::TokenCount, false),
];

const BEDROCK_ENDINGS: &[(&str, bool)] =
    &[("/invoke", false), ("/invoke-with-response-stream", true)];

impl Route {
    /// Reads a normalised path, without its query.
    pub fn of(path: &str) -> Self {
        let path = path.trim_end_matches('/');
        for &(ending, api, streams) in ENDINGS {
            let Some(rest) = strip_ending(path, ending) else { continue };
            let model = if ending.starts_with(':') {
                rest.rsplit('/').next()
            } else {
                // Azure routes by deployment, whatever model the body names.
                rest.rsplit_once("/deployments/").map(|(_, name)| name)
            };
            return Self { api, model: model.map(str::to_owned), streams };
        }
        for &(ending, streams) in BEDROCK_ENDINGS {
            let rest = strip_ending(path, ending);
            if let Some((_, model)) = rest.and_then(|rest| rest.split_once("/model/")) {
                return Self { api: Api::Messages, model: Some(model.to_owned()), streams };
            }
        }
        Self { api: Api::Other, model: None, streams: false }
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
