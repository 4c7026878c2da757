//! The fast estimate: tokens from runs of byte classes, with no vocabulary.

const LOWER: u8 = 0;
const UPPER: u8 = 1;
const DIGIT: u8 = 2;
const SPACE: u8 = 3;
const NEWLINE: u8 = 4;
const SYMBOL: u8 = 5;
const CONTINUATION: u8 = 6;
const TWO_BYTE: u8 = 7;
const THREE_BYTE: u8 = 8;
const FOUR_BYTE: u8 = 9;

const ONE_TOKEN: u64 = 64;

/// What a byte of each class costs, in 64ths of a token, when it starts a run and when it extends
/// one. A least-squares fit to `o200k_base` over source code and prose in eight languages.
/// Three-byte characters are weighted a little higher, as Chinese prose needs.
const STARTS: [u8; 10] = [34, 60, 105, 24, 35, 41, 0, 16, 49, 96];
const EXTENDS: [u8; 10] = [3, 3, 13, 5, 24, 15, 0, 0, 0, 0];

const CLASSES: [u8; 256] = {
    let mut classes = [0; 256];
    let mut byte = 0;
    while byte < 256 {
        classes[byte] = match byte as u8 {
            b'a'..=b'z' => LOWER,
            b'A'..=b'Z' => UPPER,
            b'0'..=b'9' => DIGIT,
            b' ' | b'\t' => SPACE,
            b'\r' | b'\n' => NEWLINE,
            0x80..=0xbf => CONTINUATION,
            0xc0..=0xdf => TWO_BYTE,
            0xe0..=0xef => THREE_BYTE,
            0xf0..=0xff => FOUR_BYTE,
            _ => SYMBOL,
        };
        byte += 1;
    }
    classes
};

/// The weight of a byte, indexed by it and the byte before it, so that counting is one lookup a byte.
static WEIGHTS: [u8; 1 << 16] = {
    let mut weights = [0; 1 << 16];
    let mut pair = 0;
    while pair < weights.len() {
        let (previous, class) = (CLASSES[pair & 0xff], CLASSES[pair >> 8]);
        let extends = class == previous || (previous == UPPER && class == LOWER);
        weights[pair] = if extends { EXTENDS[class as usize] } else { STARTS[class as usize] };
        pair += 1;
    }
    weights
};

/// A running estimate. It is the same however the text is split.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rough {
    weight: u64,
    previous: u8,
}

impl Default for Rough {
    fn default() -> Self {
        Self { weight: 0, previous: b' ' }
    }
}

impl Rough {
    pub(crate) fn count(text: &[u8]) -> u64 {
        // No character begins with this byte, so even a leading space starts a run.
        let mut rough = Self { weight: 0, previous: 0x80 };
        rough.push(text);
        rough.tokens()
    }

    pub(crate) fn push(&mut self, text: &[u8]) {
        let weight = |pair: &[u8; 2]| u32::from(WEIGHTS[usize::from(u16::from_le_bytes(*pair))]);
        let (Some(&first), Some(&last)) = (text.first(), text.last()) else { return };
        let sum = |text: &[u8]| u64::from(text.array_windows().map(weight).sum::<u32>());
        self.weight += sum(&[self.previous, first]);
        // In stretches of a fixed length, which the compiler unrolls.
        let mut rest = text;
        while let Some(stretch) = rest.first_chunk::<17>() {
            self.weight += sum(stretch);
            rest = &rest[16..];
        }
        self.weight += sum(rest);
        self.previous = last;
    }

    /// Rounded to the nearest, but any text at all is a token.
    pub(crate) fn tokens(&self) -> u64 {
        ((self.weight + ONE_TOKEN / 2) / ONE_TOKEN).max(u64::from(self.weight > 0))
    }
}
