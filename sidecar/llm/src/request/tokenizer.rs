//! Chooses a tokenizer for a model, and loads it when it is first needed.

use std::sync::OnceLock;

use headgate_crds::Tokenizer;
use tiktoken::CoreBpe;

use super::sample::Sample;
use crate::rough::Rough;

/// Each takes tens of megabytes, so it is loaded when a request first needs it.
struct Vocabulary {
    name: &'static str,
    /// Its resident heap, as measured.
    megabytes: usize,
    loaded: OnceLock<Option<&'static CoreBpe>>,
}

impl Vocabulary {
    /// Unless it is prepared, a tokenizer builds some tables when a text first needs them, which would
    /// stop a request thread for 50 ms.
    fn load(&self) -> Option<&'static CoreBpe> {
        *self.loaded.get_or_init(|| tiktoken::get_encoding(self.name).inspect(|bpe| bpe.prepare()))
    }
}

static O200K: Vocabulary =
    Vocabulary { name: "o200k_base", megabytes: 40, loaded: OnceLock::new() };
static CL100K: Vocabulary =
    Vocabulary { name: "cl100k_base", megabytes: 20, loaded: OnceLock::new() };
static QWEN2: Vocabulary = Vocabulary { name: "qwen2", megabytes: 34, loaded: OnceLock::new() };

/// By the start of a model's name. The first fit wins.
static OPENAI_MODELS: [(&str, &Vocabulary); 11] = [
    ("gpt-4o", &O200K),
    ("gpt-4.", &O200K),
    ("gpt-4", &CL100K),
    ("gpt-3", &CL100K),
    ("gpt-", &O200K),
    ("o1", &O200K),
    ("o3", &O200K),
    ("o4", &O200K),
    ("chatgpt-", &O200K),
    ("codex-", &O200K),
    ("text-embedding-", &CL100K),
];

/// The memory of the vocabularies that have been loaded. They are never unloaded.
pub fn loaded_vocabulary_bytes() -> usize {
    let loaded = [&O200K, &CL100K, &QWEN2].into_iter().filter(|one| one.loaded.get().is_some());
    loaded.map(|one| one.megabytes * 1_000_000).sum()
}

/// Whether counting for this model would first spend about 100 ms loading a vocabulary.
pub(super) fn must_load(tokenizer: Tokenizer, model: &str) -> bool {
    vocabulary(tokenizer, model).is_some_and(|vocabulary| vocabulary.loaded.get().is_none())
}

fn vocabulary(tokenizer: Tokenizer, model: &str) -> Option<&'static Vocabulary> {
    match tokenizer {
        Tokenizer::Auto => {
            let model = base_name(model);
            OPENAI_MODELS.iter().find(|(start, _)| model.starts_with(start)).map(|fit| fit.1)
        }
        Tokenizer::Fast => None,
        Tokenizer::O200k => Some(&O200K),
        Tokenizer::Cl100k => Some(&CL100K),
        Tokenizer::Qwen2 => Some(&QWEN2),
    }
}

/// A model's name without a gateway's `vendor/` or a fine-tune's `ft:`.
pub(super) fn base_name(model: &str) -> &str {
    let name = model.rsplit('/').next().unwrap_or(model);
    name.strip_prefix("ft:").unwrap_or(name)
}

/// Claude 4.7 and later make about 30% more tokens of the same text, and take larger images.
pub(super) fn has_claude_47_tokenizer(model: &str) -> bool {
    let Some((_, name)) = model.split_once("claude-") else { return false };
    // A date does not fit in a `u8`, so it is never taken for a version.
    let mut numbers = name.split(['-', '.', '@']).filter_map(|part| part.parse::<u8>().ok());
    numbers.next().is_none_or(|major| (major, numbers.next().unwrap_or(0)) >= (4, 7))
}

pub(super) fn count(text: &Sample<'_>, tokenizer: Tokenizer, model: &str) -> u64 {
    if let Some(bpe) = vocabulary(tokenizer, model).and_then(Vocabulary::load) {
        return text.tokens(|block| bpe.count(block) as u64);
    }
    let percent = if has_claude_47_tokenizer(model) { 130 } else { 100 };
    text.tokens(|block| Rough::count(block.as_bytes())) * percent / 100
}
