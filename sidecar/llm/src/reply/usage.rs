//! Each provider's usage object, brought to one form.

use std::mem;

use serde::Deserialize;

use crate::rough::Rough;

/// How a call ended, as far as charging goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Used(Usage),
    /// It produced nothing, and the provider does not bill it.
    Failed,
    /// It may have run, but no usage could be read.
    Unknown,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// `None` if the provider had not reported it when the reply ended.
    pub input: Option<Input>,
    /// Output that the provider reported, reasoning included.
    pub output: u64,
    /// An estimate of the output that was streamed after the last report.
    pub counted_output: u64,
}

/// Input tokens, in three parts that do not overlap.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Input {
    pub fresh: u64,
    pub cached: u64,
    pub cache_write: u64,
}

/// No call comes near 2³² tokens, so sums of these cannot overflow.
type Count = Option<u32>;

#[derive(Deserialize)]
struct Report {
    // OpenAI Chat, Completions and Embeddings, and Gemini. The details are parts of the totals.
    #[serde(alias = "promptTokenCount", alias = "total_input_tokens")]
    prompt_tokens: Count,
    prompt_tokens_details: Option<Details>,
    #[serde(alias = "candidatesTokenCount", alias = "total_output_tokens")]
    completion_tokens: Count,
    #[serde(alias = "totalTokenCount")]
    total_tokens: Count,

    // OpenAI Responses and Anthropic. Anthropic's cache counts are not part of its input.
    input_tokens: Count,
    input_tokens_details: Option<Details>,
    output_tokens: Count,
    cache_creation_input_tokens: Count,
    cache_read_input_tokens: Count,
    iterations: Option<Vec<Iteration>>,

    // Gemini. Only the cached count is part of another.
    #[serde(rename = "cachedContentTokenCount", alias = "total_cached_tokens")]
    cached_content: Count,
    #[serde(rename = "toolUsePromptTokenCount", alias = "total_tool_use_tokens")]
    tool_use_prompt: Count,
    #[serde(rename = "thoughtsTokenCount", alias = "total_thought_tokens")]
    thoughts: Count,
}

#[derive(Clone, Copy, Default, Deserialize)]
struct Details {
    cached_tokens: Count,
    cache_write_tokens: Count,
}

/// Anthropic leaves compaction out of its top-level counts.
#[derive(Deserialize)]
struct Iteration {
    #[serde(rename = "type")]
    kind: Option<String>,
    input_tokens: Count,
    output_tokens: Count,
    cache_creation_input_tokens: Count,
    cache_read_input_tokens: Count,
}

/// Reports are cumulative: each count replaces the last, and a missing one keeps it.
#[derive(Default)]
pub(super) struct Tally {
    fresh: Option<u64>,
    cached: u64,
    cache_write: u64,
    output: Option<u64>,
    compaction: (Input, u64),
    /// Text that no report covers yet, and the number of records that carried it.
    text: Rough,
    text_records: u64,
    record_has_text: bool,
    record_has_output: bool,
    pub(super) failed: bool,
    pub(super) complete: bool,
}

fn count(count: Count) -> u64 {
    count.map_or(0, u64::from)
}

impl Tally {
    /// `opening` marks a report made before generation began, whose output count is a placeholder.
    pub(super) fn report(&mut self, json: &[u8], opening: bool) {
        let Ok(report) = serde_json::from_slice::<Report>(json) else { return };
        let details = report.prompt_tokens_details.or(report.input_tokens_details);
        let Details { cached_tokens, cache_write_tokens } = details.unwrap_or_default();
        let output = report.completion_tokens.or(report.output_tokens);
        let output = output.or(report.thoughts).map(|_| count(output) + count(report.thoughts));

        if report.prompt_tokens.is_some() || details.is_some() {
            self.cached = count(cached_tokens.or(report.cached_content));
            self.cache_write = count(cache_write_tokens);
            let whole = count(report.prompt_tokens.or(report.input_tokens));
            let fresh = whole.saturating_sub(self.cached + self.cache_write);
            self.fresh = Some(fresh + count(report.tool_use_prompt));
        } else {
            // Rerankers and some embedding servers give only a total.
            let input = report.input_tokens.or(report.total_tokens.filter(|_| output.is_none()));
            self.fresh = input.map(u64::from).or(self.fresh);
            self.cached = report.cache_read_input_tokens.map_or(self.cached, u64::from);
            self.cache_write =
                report.cache_creation_input_tokens.map_or(self.cache_write, u64::from);
        }
        if let Some(iterations) = report.iterations {
            self.compaction = Default::default();
            for step in iterations.iter().filter(|step| step.kind.as_deref() == Some("compaction"))
            {
                let (input, output) = &mut self.compaction;
                input.fresh += count(step.input_tokens);
                input.cached += count(step.cache_read_input_tokens);
                input.cache_write += count(step.cache_creation_input_tokens);
                *output += count(step.output_tokens);
            }
        }
        if output.is_some() && !opening {
            self.output = output;
            self.record_has_output = true;
        }
    }

    pub(super) fn produce(&mut self, text: &[u8]) {
        self.record_has_text |= !text.is_empty();
        self.text.push(text);
    }

    pub(super) fn end_record(&mut self) {
        self.text_records += u64::from(mem::take(&mut self.record_has_text));
        if mem::take(&mut self.record_has_output) {
            (self.text, self.text_records) = (Rough::default(), 0);
        }
    }

    pub(super) fn outcome(&self, streams: bool) -> Outcome {
        let ended_well = self.complete && !self.failed;
        // Every event with text holds at least one token.
        let counted_output = match self.output {
            Some(_) if ended_well => 0,
            _ => self.text.tokens().max(self.text_records),
        };
        if self.fresh.is_none() && self.output.is_none() && counted_output == 0 {
            if self.failed {
                return Outcome::Failed;
            } else if self.complete || !streams {
                return Outcome::Unknown;
            }
        }
        let (compacted, compaction_output) = self.compaction;
        let input = self.fresh.map(|fresh| Input {
            fresh: fresh + compacted.fresh,
            cached: self.cached + compacted.cached,
            cache_write: self.cache_write + compacted.cache_write,
        });
        let output = self.output.unwrap_or(0) + compaction_output;
        Outcome::Used(Usage { input, output, counted_output })
    }
}
