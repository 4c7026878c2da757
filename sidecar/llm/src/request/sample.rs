//! Keeps a sample of a request's text to be counted, and measures the rest as it stands in the JSON.

use std::sync::LazyLock;

use memchr::{memmem::Finder, memrchr_iter};

use super::json::{trailing_backslashes, unescape};
use crate::rough::Rough;

/// About a sixteenth of a body is counted, within these bounds. A shorter body is counted in full.
const MIN_SAMPLE_BYTES: usize = 32 << 10;
const MAX_SAMPLE_BYTES: usize = 128 << 10;

/// The sample thins out with each stretch of this much text, rather than from the start, since a long
/// body may be images with little text.
const THINNING_BYTES: usize = 4 << 10;

/// The unit of sampling. It also bounds the longest word, whose cost is more than linear.
const BLOCK_BYTES: usize = 512;

const MAX_ESCAPE_BYTES: usize = r"\u0000".len();

static UNICODE_ESCAPE: LazyLock<Finder> = LazyLock::new(|| Finder::new(b"\\u"));

#[derive(Default)]
pub(super) struct Sample<'a> {
    /// Each block, still escaped, and how many times its length is skipped after it.
    blocks: Vec<(&'a str, u64)>,
    max_gap: usize,
    seen_bytes: usize,
    /// The first block to start here or later is the next to be kept.
    next_block: usize,
    /// The sum of [`measure`] over the blocks that were not kept.
    skipped: u64,
}

impl<'a> Sample<'a> {
    pub(super) fn of_body(bytes: usize) -> Self {
        let sample_bytes = (bytes / 16).clamp(MIN_SAMPLE_BYTES, MAX_SAMPLE_BYTES);
        Self { max_gap: bytes.saturating_sub(1) / sample_bytes, ..Self::default() }
    }

    /// Adds text that still has JSON's escapes.
    pub(super) fn add(&mut self, mut text: &'a str) {
        while !text.is_empty() {
            let (block, rest) = text.split_at(block_end(text));
            text = rest;
            if self.seen_bytes < self.next_block {
                self.skipped += measure(block);
            } else {
                let gap = self.max_gap.min(self.seen_bytes / THINNING_BYTES);
                self.blocks.push((block, gap as u64));
                self.next_block += (1 + gap) * block.len();
            }
            self.seen_bytes += block.len();
        }
    }

    /// Counts the sample, and takes the rest to have as many tokens for its measure as the sample has.
    pub(super) fn tokens(&self, count: impl Fn(&str) -> u64) -> u64 {
        let (mut counted, mut weighted_count, mut weighted_measure) = (0, 0, 0);
        for &(block, gap) in &self.blocks {
            let tokens = count(&unescape(block));
            counted += tokens;
            if gap > 0 {
                weighted_count += gap * tokens;
                weighted_measure += gap * measure(block);
            }
        }
        counted + (self.skipped * weighted_count).checked_div(weighted_measure).unwrap_or(0)
    }
}

/// The fast estimate of a block. An escape such as `\n` changes it little, and the sample corrects for
/// that. `\u9650` would count several times as much as its character.
fn measure(block: &str) -> u64 {
    match UNICODE_ESCAPE.find(block.as_bytes()) {
        Some(_) => Rough::count(unescape(block).as_bytes()),
        None => Rough::count(block.as_bytes()),
    }
}

/// Ends a block between a word and the space after it where it can, since no token spans that.
/// Otherwise it ends outside any escape.
fn block_end(text: &str) -> usize {
    const HALF: usize = BLOCK_BYTES / 2;
    let Some(window) = text.as_bytes().get(..=BLOCK_BYTES) else { return text.len() };
    let mut spaces = memrchr_iter(b' ', &window[HALF..]).map(|at| HALF + at);
    spaces.find(|at| window[at - 1].is_ascii_graphic()).unwrap_or_else(|| {
        let backslash =
            (BLOCK_BYTES + 1 - MAX_ESCAPE_BYTES..=BLOCK_BYTES).rfind(|at| window[*at] == b'\\');
        backslash.map_or_else(
            || text.floor_char_boundary(BLOCK_BYTES),
            |at| at - trailing_backslashes(&window[..at]) % 2,
        )
    })
}
