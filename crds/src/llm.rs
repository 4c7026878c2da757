//! How LLM calls are counted and priced.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Quantity, is_default};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Llm {
    /// Prices per million tokens, for `Cost` limits. A model may have several, for service tiers and long contexts.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub prices: Vec<Price>,
    /// Whether input read from the provider's cache counts toward token limits. Default: false.
    #[serde(default, skip_serializing_if = "is_default")]
    pub count_cached_input: bool,
    /// The output tokens reserved for a call that sets no cap. Default: 1024, but at most about a
    /// tenth of the limit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub default_max_output: Option<u32>,
    /// Added to the input estimate, in percent. Default: 0.
    #[serde(default, skip_serializing_if = "is_default")]
    pub margin_percent: u32,
    /// What happens to an unpriced model, an unreadable generation request, or a batch in a file under a `Cost` limit. Default: `Deny`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub on_unknown: OnUnknown,
    /// `Reserve` (the default) takes the input estimate plus the output cap, and settles afterwards. `Anthropic` charges output as it is produced. `OpenAI` takes the larger of cap and estimate, with no refund.
    #[serde(default, skip_serializing_if = "is_default")]
    pub accounting: Accounting,
    /// How a request's text is counted. `Auto` (the default) uses OpenAI's tokenizer for its models and a fast estimate for others. `Fast` never loads a tokenizer. `O200k`, `Cl100k` and `Qwen2` use that one for every model.
    #[serde(default, skip_serializing_if = "is_default")]
    pub tokenizer: Tokenizer,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Tokenizer {
    #[default]
    Auto,
    Fast,
    O200k,
    Cl100k,
    Qwen2,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Price {
    /// A model's name, or the start of one followed by `*`.
    pub model: String,
    /// Makes this the model's price in one service tier, such as `priority`, `fast`, `flex` or `batch`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service_tier: Option<String>,
    /// Makes this the model's price for calls with more input tokens than this, cached ones included.
    #[serde(default, skip_serializing_if = "is_default")]
    pub above_input_tokens: Quantity,
    /// The price of a million input tokens.
    pub input: Quantity,
    /// The price of a million output tokens. Default: 0, as for embeddings.
    #[serde(default, skip_serializing_if = "is_default")]
    pub output: Quantity,
    /// The price of a million input tokens read from the cache. Default: `input`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cached_input: Option<Quantity>,
    /// The price of a million input tokens written to the cache. Default: `input`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cache_write: Option<Quantity>,
    /// The price of a million input tokens written to a cache that lasts an hour or more. Default: twice `input`, or `cacheWrite` if that is more.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub long_cache_write: Option<Quantity>,
    /// The price of a million input tokens of audio. Default: `input`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub audio_input: Option<Quantity>,
    /// The price of a million output tokens of audio. Default: `output`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub audio_output: Option<Quantity>,
    /// The price of a million input tokens of images. Default: `input`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image_input: Option<Quantity>,
    /// The price of a million output tokens of images. Default: `output`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image_output: Option<Quantity>,
    /// What is billed by the piece, on top of tokens. Default: the fees of the model's plain price, or none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fees: Option<Fees>,
}

impl Price {
    /// Whether this is the price that holds when no service tier or context length has its own.
    pub fn is_plain(&self) -> bool {
        self.service_tier.is_none() && is_default(&self.above_input_tokens)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Fees {
    /// For each call.
    #[serde(default, skip_serializing_if = "is_default")]
    pub call: Quantity,
    /// For each web search or file search, and each of Cohere's search units.
    #[serde(default, skip_serializing_if = "is_default")]
    pub search: Quantity,
    /// For each run of the provider's code interpreter.
    #[serde(default, skip_serializing_if = "is_default")]
    pub code_run: Quantity,
    /// For each image made.
    #[serde(default, skip_serializing_if = "is_default")]
    pub image: Quantity,
    /// For each second of audio transcribed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub audio_second: Quantity,
    /// For each page of a document read.
    #[serde(default, skip_serializing_if = "is_default")]
    pub page: Quantity,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum OnUnknown {
    #[default]
    Deny,
    Allow,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Accounting {
    #[default]
    Reserve,
    Anthropic,
    #[serde(rename = "OpenAI")]
    OpenAi,
}
