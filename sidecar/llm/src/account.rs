//! Turns estimates and usage into what each kind of limit is charged.

use crate::{Estimate, Input, Outcome, Usage};

/// Reserved for each choice when neither the request nor the policy gives a cap.
const DEFAULT_MAX_OUTPUT: u64 = 1024;

/// What a limit counts. Money is in billionths of the currency unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    Requests,
    Tokens,
    InputTokens,
    OutputTokens,
    Cost,
}

/// When tokens are charged. Money is always reserved and then settled, as it is billed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Accounting {
    /// The input estimate and the output cap, settled afterwards.
    #[default]
    Reserve,
    /// The input estimate; output as it is produced.
    Anthropic,
    /// The larger of the estimate and the cap, never refunded.
    OpenAi,
}

/// Billionths of the currency unit for a million tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Price {
    pub input: u64,
    pub output: u64,
    pub cached_input: u64,
    pub cache_write: u64,
}

impl Price {
    /// Rounded up, once, so that no call is free.
    fn cost(&self, input: Input, output: u64) -> u64 {
        let lines = [
            (input.fresh, self.input),
            (input.cached, self.cached_input),
            (input.cache_write, self.cache_write),
            (output, self.output),
        ];
        let lines = lines.map(|(tokens, price)| u128::from(tokens) * u128::from(price));
        let total = lines.into_iter().fold(0, u128::saturating_add);
        total.div_ceil(1_000_000).try_into().unwrap_or(u64::MAX)
    }
}

/// The item whose pattern names the model exactly, or else the longest that ends in `*` and fits.
pub fn closest<'a, T>(model: &str, items: &'a [T], pattern: impl Fn(&T) -> &str) -> Option<&'a T> {
    let fits = items.iter().filter_map(|item| match pattern(item).strip_suffix('*') {
        Some(start) => model.starts_with(start).then_some((start.len(), item)),
        None => (pattern(item) == model).then_some((usize::MAX, item)),
    });
    fits.max_by_key(|(closeness, _)| *closeness).map(|(_, item)| item)
}

/// One policy's `llm` settings, for one model.
#[derive(Clone, Copy, Debug, Default)]
pub struct Terms {
    /// Without one, the model costs nothing.
    pub price: Option<Price>,
    pub accounting: Accounting,
    pub count_cached_input: bool,
    pub default_max_output: Option<u64>,
    pub margin_percent: u64,
}

impl Terms {
    pub fn bill(&self, estimate: Estimate) -> Bill {
        let margin = estimate.input.saturating_mul(self.margin_percent).div_ceil(100);
        let all_choices = |each: u64| each.saturating_mul(estimate.choices);
        Bill {
            accounting: self.accounting,
            count_cached_input: self.count_cached_input,
            price: self.price,
            input: estimate.input.saturating_add(margin),
            output_cap: estimate.max_output.map(all_choices),
            output_guess: all_choices(self.default_max_output.unwrap_or(DEFAULT_MAX_OUTPUT)),
            guess_is_stated: self.default_max_output.is_some(),
        }
    }
}

/// What to take from a limit before a call is sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reservation {
    /// What the request itself asks for. A limit smaller than this can never admit it.
    pub least: u64,
    /// The same, plus a guess at the output of a request that sets no cap.
    pub wanted: u64,
    /// The guess is the policy's `defaultMaxOutput`.
    pub is_stated: bool,
}

impl Reservation {
    /// What to take from a limit that holds `capacity`. Headgate's own guess takes at most a tenth
    /// of it, or a small limit would admit calls only while it was full.
    pub fn within(self, capacity: u64) -> u64 {
        let most = if self.is_stated { capacity } else { self.least.saturating_add(capacity / 10) };
        self.wanted.min(most).min(capacity).max(self.least)
    }
}

/// What one call costs under one policy's terms.
#[derive(Clone, Copy, Debug, Default)]
pub struct Bill {
    accounting: Accounting,
    count_cached_input: bool,
    price: Option<Price>,
    input: u64,
    output_cap: Option<u64>,
    output_guess: u64,
    guess_is_stated: bool,
}

impl Bill {
    /// Whether limits should be settled while the reply is still arriving.
    pub fn charges_as_produced(&self) -> bool {
        self.accounting == Accounting::Anthropic
    }

    pub fn reserve(&self, unit: Unit) -> Reservation {
        let with_output = |output: u64| match (self.accounting, unit) {
            // A guess would never be refunded, and OpenAI makes none.
            (Accounting::OpenAi, Unit::Tokens) => self.input.max(self.output_cap.unwrap_or(0)),
            // One token, so that a spent limit refuses.
            (Accounting::Anthropic, Unit::OutputTokens) => output.min(1),
            (Accounting::Anthropic, Unit::Tokens) => self.input,
            _ => self.amount(unit, self.estimated_input(), output),
        };
        Reservation {
            least: with_output(self.output_cap.unwrap_or(self.output_guess.min(1))),
            wanted: with_output(self.output_cap.unwrap_or(self.output_guess)),
            is_stated: self.guess_is_stated,
        }
    }

    /// The call's whole charge, or `None` where the reservation stands.
    pub fn settle(&self, unit: Unit, outcome: Outcome) -> Option<u64> {
        match (outcome, self.accounting, unit) {
            (_, _, Unit::Requests) => None,
            (_, Accounting::OpenAi, Unit::Tokens | Unit::InputTokens | Unit::OutputTokens) => None,
            (Outcome::Failed, ..) => Some(0),
            (Outcome::Used(usage), ..) => {
                let (input, output) = self.used(usage);
                Some(self.amount(unit, input, output))
            }
            // No output was reserved, and an unread reply must not make it free.
            (Outcome::Unknown, Accounting::Anthropic, Unit::Tokens | Unit::OutputTokens) => {
                let output = self.output_guess.min(self.output_cap.unwrap_or(u64::MAX));
                Some(self.amount(unit, self.estimated_input(), output))
            }
            (Outcome::Unknown, ..) => None,
        }
    }

    /// Input and output tokens, with estimates for whatever was not reported.
    pub fn used(&self, usage: Usage) -> (Input, u64) {
        // Only counted output can be overestimated; reported output may exceed the cap.
        let counted = usage.counted_output.min(self.output_cap.unwrap_or(u64::MAX));
        (usage.input.unwrap_or(self.estimated_input()), usage.output.saturating_add(counted))
    }

    fn estimated_input(&self) -> Input {
        Input { fresh: self.input, ..Input::default() }
    }

    fn amount(&self, unit: Unit, input: Input, output: u64) -> u64 {
        let cached = if self.count_cached_input { input.cached } else { 0 };
        let input_tokens = input.fresh.saturating_add(input.cache_write).saturating_add(cached);
        match unit {
            Unit::Requests => 1,
            Unit::Tokens => input_tokens.saturating_add(output),
            Unit::InputTokens => input_tokens,
            Unit::OutputTokens => output,
            Unit::Cost => self.price.map_or(0, |price| price.cost(input, output)),
        }
    }
}
