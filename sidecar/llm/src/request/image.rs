//! What an image costs, by the rules in each provider's vision guide.

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use imagesize::ImageError;

use super::json::unescape;
use super::tokenizer::{base_name, has_claude_47_tokenizer};
use crate::{Api, Dialect};

/// Width and height in pixels.
#[derive(Clone, Copy)]
pub(super) struct Size(f64, f64);

/// Assumed of an image given by URL or file ID.
const UNSEEN: Size = Size(1024.0, 1024.0);

/// How much base64 is read for an image's dimensions: enough for most, and then enough to get past a
/// photograph's metadata.
const HEADER_CHARS: [usize; 3] = [1 << 10, 16 << 10, 128 << 10];

/// The dimensions of an image given as base64 or as a `data:` URL, with JSON's escapes.
pub(super) fn size(data: &str) -> Option<Size> {
    let data = match data.strip_prefix("data:") {
        Some(url) => url.split_once(',')?.1,
        None => data,
    };
    for chars in HEADER_CHARS {
        match imagesize::blob_size(&decode(&data[..data.floor_char_boundary(chars)])?) {
            Ok(size) => {
                let pixels = |side: usize| side.clamp(1, 1 << 16) as f64;
                return Some(Size(pixels(size.width), pixels(size.height)));
            }
            Err(ImageError::NotSupported) => break,
            Err(_) => {}
        }
    }
    None
}

fn decode(base64: &str) -> Option<Vec<u8>> {
    let base64 = unescape(base64);
    // A backslash is left if an escape was cut. Google's SDK writes the URL-safe alphabet.
    let digits = base64.bytes().filter_map(|digit| match digit {
        b'\\' | b'=' | b'\r' | b'\n' => None,
        b'-' => Some(b'+'),
        b'_' => Some(b'/'),
        _ => Some(digit),
    });
    let digits: Vec<u8> = digits.collect();
    STANDARD_NO_PAD.decode(&digits[..digits.len() / 4 * 4]).ok()
}

#[derive(Clone, Copy)]
pub(super) enum Rule {
    OpenAiTiles { base: u64, tile: u64 },
    OpenAiPatches { budget: u64, original: u64, percent: u64 },
    Claude { budget: u64, longest_side: f64 },
    GeminiTiles,
    Fixed(u64),
}

impl Rule {
    pub(super) fn of(api: &Api, model: &str, resolution: Option<&str>) -> Self {
        let name = base_name(model);
        let starts = |names: &[&str]| names.iter().any(|start| name.starts_with(start));
        let tiles = |base, tile| Self::OpenAiTiles { base, tile };
        let patches = |budget, original, percent| Self::OpenAiPatches { budget, original, percent };
        if has_claude_47_tokenizer(model) {
            Self::Claude { budget: 4784, longest_side: 2576.0 }
        } else if api.dialect == Some(Dialect::Anthropic) || model.contains("claude") {
            Self::Claude { budget: 1568, longest_side: 1568.0 }
        } else if starts(&["gemini-1", "gemini-2"]) {
            Self::GeminiTiles
        } else if api.dialect == Some(Dialect::Gemini) || starts(&["gemini"]) {
            Self::Fixed(match resolution {
                Some("MEDIA_RESOLUTION_LOW") => 280,
                Some("MEDIA_RESOLUTION_MEDIUM") => 560,
                Some("MEDIA_RESOLUTION_ULTRA_HIGH") => 2240,
                _ => 1120,
            })
        } else if starts(&["gpt-4o-mini"]) {
            tiles(2833, 5667)
        } else if starts(&["gpt-4.1-nano", "gpt-5-nano"]) {
            patches(1536, 1536, 246)
        } else if starts(&["gpt-4.1-mini", "gpt-5-mini", "o4-mini"]) {
            patches(1536, 1536, 172)
        } else if starts(&["gpt-5.2", "gpt-5.3"]) {
            patches(1536, 1536, 120)
        } else if name == "gpt-5" || starts(&["gpt-5-", "gpt-5.1"]) {
            tiles(70, 140)
        } else if starts(&["gpt-5", "gpt-6"]) {
            patches(2500, 10_000, 120)
        } else if starts(&["o1", "o3"]) {
            tiles(75, 150)
        } else {
            tiles(85, 170)
        }
    }

    pub(super) fn tokens(self, size: Option<Size>, detail: Option<&str>) -> u64 {
        let size = size.unwrap_or(UNSEEN);
        match self {
            Self::OpenAiTiles { base, .. } if detail == Some("low") => base,
            Self::OpenAiTiles { base, tile } => {
                let fitted = size.shrunk(2048.0 / size.longest());
                base + tile * fitted.shrunk(768.0 / fitted.shortest()).cells(512.0)
            }
            Self::OpenAiPatches { budget, original, percent } => {
                let budget = if matches!(detail, Some("low" | "high")) { budget } else { original };
                (size.cells(32.0).min(budget) * percent).div_ceil(100)
            }
            Self::Claude { budget, longest_side } => {
                size.shrunk(longest_side / size.longest()).cells(28.0).min(budget)
            }
            Self::GeminiTiles if size.longest() <= 384.0 => 258,
            Self::GeminiTiles => 258 * size.cells((size.shortest() / 1.5).floor().max(256.0)),
            Self::Fixed(tokens) => tokens,
        }
    }
}

impl Size {
    fn longest(self) -> f64 {
        self.0.max(self.1)
    }

    fn shortest(self) -> f64 {
        self.0.min(self.1)
    }

    fn shrunk(self, factor: f64) -> Self {
        let scale = |side: f64| (side * factor.min(1.0)).round().max(1.0);
        Self(scale(self.0), scale(self.1))
    }

    /// How many squares of this side cover the image.
    fn cells(self, side: f64) -> u64 {
        ((self.0 / side).ceil() * (self.1 / side).ceil()) as u64
    }
}
