//! Joins the reports of a reply's records, and estimates the text that none of them covers.

use std::mem;

use super::record::{Counts, Record, StepCounts};
use super::usage::{Outcome, Usage};
use crate::api::layouts::Count;
use crate::rough::Rough;
use crate::{Api, Work};

/// Results whose reports are kept apart. Past this, the oldest is taken to have ended.
const MAX_OPEN_RESULTS: usize = 256;

/// An unbroken run of base64 digits is encoded media, not text, once it is longer than this.
const LONGEST_WORD: usize = 1024;

const TOKEN_COUNTS: [Count; 3] = [Count::Prompt, Count::Input, Count::Output];

pub(super) struct Tally {
    api: &'static Api,
    streams: bool,
    /// What the headers said, which the body may repeat.
    headers: Counts,
    /// The latest counts of each result, by its index. Reports are cumulative: each count replaces
    /// the last, and a missing one keeps it.
    open: Vec<(u64, Counts)>,
    /// The sum of the results that have ended.
    ended: Counts,
    results: u64,
    tier: Option<String>,
    is_fast: bool,
    steps: Vec<StepCounts>,
    pub(super) text: Text,
    pub(super) failed: bool,
    pub(super) complete: bool,
}

/// Text that no report covers yet.
#[derive(Default)]
pub(super) struct Text {
    rough: Rough,
    /// How many records have carried any.
    records: u64,
    is_in_record: bool,
    /// The length of the run of base64 digits that ends the string so far.
    run: usize,
}

impl Text {
    pub(super) fn push(&mut self, text: &[u8]) {
        self.is_in_record |= !text.is_empty();
        // No run in a text this short can be media.
        if self.run.saturating_add(text.len()) <= LONGEST_WORD {
            let digits = text.iter().rev().take_while(|byte| is_base64(**byte)).count();
            self.run = if digits < text.len() { digits } else { self.run + digits };
            return self.rough.push(text);
        }
        for word in text.split_inclusive(|byte| !is_base64(*byte)) {
            let digits = word.len() - usize::from(word.last().is_some_and(|b| !is_base64(*b)));
            self.rough.push(&word[..digits.min(LONGEST_WORD.saturating_sub(self.run))]);
            self.rough.push(&word[digits..]);
            self.run = if digits < word.len() { 0 } else { self.run.saturating_add(digits) };
        }
    }

    pub(super) fn end_string(&mut self) {
        self.run = 0;
    }

    /// At least one token for each record that had text.
    fn tokens(&self) -> u64 {
        self.rough.tokens().max(self.records)
    }
}

fn is_base64(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'+' | b'/' | b'-' | b'_')
}

impl Tally {
    pub(super) fn new(api: &'static Api, streams: bool, mut headers: Record) -> Self {
        Self {
            api,
            streams,
            headers: headers.take_counts().unwrap_or_default(),
            open: Vec::new(),
            ended: Counts::default(),
            results: 0,
            tier: headers.tier,
            is_fast: false,
            steps: Vec::new(),
            text: Text::default(),
            failed: false,
            complete: false,
        }
    }

    pub(super) fn add(&mut self, record: &mut Record) {
        self.text.records += u64::from(mem::take(&mut self.text.is_in_record));
        self.is_fast |= record.is_fast;
        if record.tier.is_some() {
            self.tier.clone_from(&record.tier);
        }
        if !record.steps.is_empty() {
            self.steps = mem::take(&mut record.steps);
        }
        let Some(counts) = record.take_counts() else { return };
        // A server that does not count tokens often writes zeros, and no call uses none.
        if counts.has_any(&TOKEN_COUNTS) && counts.are_all_zero() {
            return;
        }
        self.failed |= counts.has_any(&[Count::Failures]);
        if counts.has_any(&[Count::Output, Count::MoreOutput]) {
            self.text = Text::default();
        }
        // llama.cpp's own API also answers on OpenAI's path `/completions`.
        let is_separate = self.api.reports_each_result
            || (counts.has_any(&[Count::Index]) && counts.has_any(&[Count::Prompt]));
        let index = match counts.get(Count::Index) {
            _ if !is_separate => 0,
            _ if !counts.has_any(&TOKEN_COUNTS) => return,
            Some(index) => index,
            None if self.streams => 0,
            None => self.results,
        };
        if let Some((_, latest)) = self.open.iter_mut().find(|(known, _)| *known == index) {
            return latest.merge(&counts, |_, new| new);
        }
        if self.open.len() == MAX_OPEN_RESULTS {
            self.ended.merge(&self.open.remove(0).1, u32::saturating_add);
        }
        self.open.push((index, counts));
        self.results += 1;
    }

    pub(super) fn outcome(&self) -> Outcome {
        let mut counts = self.ended;
        self.open.iter().for_each(|(_, result)| counts.merge(result, u32::saturating_add));
        counts.merge(&self.headers, u32::max);
        let mut usage = Usage::of(&counts, self.api.work == Work::Generate);
        usage.add_steps(&self.steps);
        usage.tier = if self.is_fast { Some("fast".into()) } else { self.tier.clone() };
        usage.covers_one_result = self.results == 1 && counts.has_any(&[Count::OneResult]);

        // A reply that ended normally has reported all of its output, so its text is not counted
        // again. That includes a whole reply that reports only input, such as a reranker's, whose
        // text may just repeat the input.
        let is_covered = usage.output.is_some() || (usage.is_reported() && !self.streams);
        let counted_output =
            if is_covered && self.complete && !self.failed { 0 } else { self.text.tokens() };
        if usage.is_reported() {
            return Outcome::Used(Usage { counted_output, ..usage });
        }
        let is_unknown_api = self.api.work == Work::Unknown;
        // Whether the text is a fair measure of the work done. A known API's reply with no usage
        // may hide reasoning, or stand for a job that is still running.
        let shows_its_work = match self.streams {
            true => counted_output > 0 || !self.complete,
            false => is_unknown_api && self.complete,
        };
        if self.failed && (counted_output == 0 || !self.streams) {
            Outcome::Failed
        } else if shows_its_work {
            Outcome::Used(Usage { counted_output, ..usage })
        } else {
            Outcome::Unknown { counted_output }
        }
    }
}
