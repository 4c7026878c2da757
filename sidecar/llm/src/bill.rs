//! Turns estimates and usage into what each kind of limit is charged.

use headgate_crds::{Accounting, Llm, Unit};

use crate::prices::{Amounts, ModelPrices, billionths};
use crate::{Call, Estimate, Input, Outcome, Usage, Work};

/// Reserved for each choice when neither the request nor the policy gives a cap.
const DEFAULT_MAX_OUTPUT: u64 = 1024;

/// The fast estimate is never out by this factor. Counting more than this many times the output cap
/// therefore means that the server ignored the cap.
const MOST_OVERCOUNT: u64 = 2;

/// What to take from a limit before a call is sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reservation {
    /// What the request itself asks for. A limit smaller than this can never admit it.
    pub least: u64,
    /// The same, plus a guess at the output of a request that sets no cap.
    pub wanted: u64,
    /// Whether the guess is the policy's `defaultMaxOutput`, and not Headgate's own.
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

/// What one call costs under one policy's `llm` settings. Money is in billionths of the currency
/// unit, and is always reserved and then settled, as it is billed.
#[derive(Clone, Copy)]
pub struct Bill<'a> {
    pub terms: &'a Llm,
    pub call: &'a Call,
    pub estimate: Estimate,
}

impl Bill<'_> {
    /// Whether limits should be settled while the reply is still arriving.
    pub fn charges_as_produced(&self) -> bool {
        self.terms.accounting == Accounting::Anthropic
    }

    /// Whether the call names a model that has no price, and so costs nothing.
    pub fn is_unpriced(&self) -> bool {
        let lacks = |model: &Option<String>| self.prices(model.as_deref()).is_none();
        lacks(&self.call.model) || self.call.batch.iter().any(|part| lacks(&part.model))
    }

    /// Whether the reply names a service tier or a second model whose price had to be guessed.
    pub fn guesses_price(&self, usage: &Usage) -> bool {
        let own = self.prices(self.call.model.as_deref());
        let tier = usage.tier.as_ref().or(self.call.tier.as_ref());
        let mut others = usage.steps.iter().filter_map(|step| step.model.as_deref());
        own.zip(tier).is_some_and(|(prices, tier)| prices.lacks(tier))
            || others.any(|model| self.prices(Some(model)).is_none())
    }

    /// `None` if the call skips limits of this unit.
    pub fn reserve(&self, unit: Unit) -> Option<Reservation> {
        let is_stated = self.terms.default_max_output.is_some();
        match (self.call.api.work, unit) {
            (Work::Batch, Unit::Cost) => {
                // A batch in a file has no known size. Where `onUnknown` lets it by, reserve at least
                // 1, so that a spent budget refuses it.
                let cost = self.batch_cost().max(1);
                return Some(Reservation { least: cost, wanted: cost, is_stated });
            }
            (Work::Batch | Work::Free, _) => return None,
            _ => {}
        }
        let (cap, guess, input) = (self.output_cap(), self.output_guess(), self.estimated_input());
        let with_output = |output: u64| match (self.terms.accounting, unit) {
            // Do not guess at output: this accounting never refunds, and OpenAI's own limiter makes
            // no guess.
            (Accounting::OpenAi, Unit::Tokens) => input.fresh.max(cap.unwrap_or(0)),
            // Reserve one token, so that a spent limit refuses the call.
            (Accounting::Anthropic, Unit::OutputTokens) => output.min(1),
            (Accounting::Anthropic, Unit::Tokens) => input.fresh,
            _ => self.amount(unit, input, output, &Usage::default()),
        };
        let wanted = with_output(cap.unwrap_or(guess));
        let least = if cap.is_some() { wanted } else { with_output(guess.min(1)) };
        Some(Reservation { least, wanted, is_stated })
    }

    /// The call's whole charge, or `None` where the reservation stands.
    pub fn settle(&self, unit: Unit, outcome: &Outcome) -> Option<u64> {
        let accounting =
            if unit == Unit::Cost { Accounting::Reserve } else { self.terms.accounting };
        let estimated =
            |output| Some(self.amount(unit, self.estimated_input(), output, &Usage::default()));
        match (outcome, accounting) {
            _ if !unit.is_metered() => None,
            (_, Accounting::OpenAi) => None,
            (Outcome::Failed, _) => Some(0),
            _ if self.call.api.work == Work::Batch => None,
            (Outcome::Used(usage), _) => {
                let (input, output) = self.own_tokens(usage);
                Some(self.amount(unit, input, output, usage))
            }
            // This accounting reserves no output, so charge a guess. Otherwise an unreadable reply
            // would be free.
            (Outcome::Unknown { counted_output }, Accounting::Anthropic) => {
                let guess = self.output_guess().min(self.output_cap().unwrap_or(u64::MAX));
                estimated(guess.max(self.within_cap(*counted_output)))
            }
            (Outcome::Unknown { counted_output }, Accounting::Reserve) => {
                let counted = self.within_cap(*counted_output);
                estimated(counted)
                    .filter(|_| counted > self.output_cap().unwrap_or(self.output_guess()))
            }
        }
    }

    /// Input and output tokens of all steps, with estimates for whatever was not reported.
    pub fn used(&self, usage: &Usage) -> (Input, u64) {
        let (input, output) = self.own_tokens(usage);
        with_steps(input, output, usage)
    }

    /// The input, output and cost that stand for a call whose usage is unknown. `charged` gives what a
    /// limit of each unit has kept, which prevails, as a small limit reserves only a part of a guess.
    pub fn assumed(
        &self,
        counted_output: u64,
        charged: impl Fn(Unit) -> Option<u64>,
    ) -> (Input, u64, u64) {
        match self.call.api.work {
            Work::Free => return Default::default(),
            Work::Batch => return (Input::default(), 0, self.batch_cost().max(1)),
            _ => {}
        }
        let input = self.estimated_input();
        let kept = charged(Unit::OutputTokens)
            .or_else(|| Some(charged(Unit::Tokens)?.saturating_sub(input.total())))
            .filter(|_| self.terms.accounting != Accounting::OpenAi);
        let reserved = self.output_cap().unwrap_or(self.output_guess());
        let output = kept.unwrap_or(reserved.max(self.within_cap(counted_output)));
        let cost = charged(Unit::Cost);
        (input, output, cost.unwrap_or_else(|| self.cost(input, output, &Usage::default())))
    }

    fn own_tokens(&self, usage: &Usage) -> (Input, u64) {
        let mut input = usage.input.unwrap_or(self.estimated_input());
        // Only counted output can be overestimated; reported output may exceed the cap.
        let mut output = usage.output.unwrap_or(0) + self.within_cap(usage.counted_output);
        if usage.output.is_none() && self.call.may_reason {
            let with_reasoning = output.saturating_add(self.output_guess());
            output = with_reasoning.min(self.output_cap().unwrap_or(u64::MAX)).max(output);
        }
        if usage.covers_one_result && self.estimate.choices > 1 {
            input.fresh += self.estimate.input.saturating_sub(input.total());
            output = output.saturating_mul(self.estimate.choices);
        }
        (input, output)
    }

    fn within_cap(&self, counted: u64) -> u64 {
        let cap = self.output_cap().filter(|cap| counted <= cap.saturating_mul(MOST_OVERCOUNT));
        counted.min(cap.unwrap_or(counted))
    }

    fn output_cap(&self) -> Option<u64> {
        self.estimate.max_output.map(|each| each.saturating_mul(self.estimate.choices))
    }

    fn output_guess(&self) -> u64 {
        self.guess_for(self.estimate.choices)
    }

    fn guess_for(&self, choices: u64) -> u64 {
        self.terms.default_max_output.map_or(DEFAULT_MAX_OUTPUT, u64::from).saturating_mul(choices)
    }

    fn estimated_input(&self) -> Input {
        self.with_margin(self.estimate.input)
    }

    fn with_margin(&self, input: u64) -> Input {
        let margin = input.saturating_mul(self.terms.margin_percent.into()).div_ceil(100);
        Input { fresh: input.saturating_add(margin), ..Input::default() }
    }

    fn amount(&self, unit: Unit, input: Input, output: u64, usage: &Usage) -> u64 {
        let (all_input, all_output) = with_steps(input, output, usage);
        let cached = if self.terms.count_cached_input { all_input.cached } else { 0 };
        let input_tokens = Input { cached, ..all_input }.total();
        match unit {
            Unit::Requests | Unit::Concurrent => 1,
            Unit::Tokens => input_tokens.saturating_add(all_output),
            Unit::InputTokens => input_tokens,
            Unit::OutputTokens => all_output,
            Unit::Cost => self.cost(input, output, usage),
        }
    }

    fn cost(&self, input: Input, output: u64, usage: &Usage) -> u64 {
        let Some(own) = self.prices(self.call.model.as_deref()) else { return 0 };
        let price = |prices: ModelPrices, amounts| match (&usage.tier, &self.call.tier) {
            (Some(served), _) => prices.cost(Some(served), &amounts),
            // A server that names no tier may have ignored a request for a cheaper one.
            (None, Some(asked)) => {
                prices.cost(Some(asked), &amounts).max(prices.cost(None, &amounts))
            }
            (None, None) => prices.cost(None, &amounts),
        };
        let steps = usage.steps.iter().map(|step| {
            let other = step.model.as_deref().and_then(|model| {
                self.prices(Some(model)).or_else(|| ModelPrices::highest(&self.terms.prices))
            });
            let (input, output, extras) = (step.input, step.output, step.extras);
            price(
                other.unwrap_or(own),
                Amounts { calls: 0, context: input.total(), input, output, extras },
            )
        });
        let amounts =
            Amounts { calls: 1, context: input.total(), input, output, extras: usage.extras };
        billionths(steps.fold(price(own, amounts), u128::saturating_add))
    }

    /// The most that the batch can cost, as its usage is never seen.
    fn batch_cost(&self) -> u64 {
        let costs = self.call.batch.iter().filter_map(|part| {
            let amounts = Amounts {
                calls: part.calls,
                context: part.longest_input,
                input: self.with_margin(part.input),
                output: part.capped_output.saturating_add(self.guess_for(part.uncapped_choices)),
                ..Amounts::default()
            };
            Some(self.prices(part.model.as_deref())?.cost(Some("batch"), &amounts))
        });
        billionths(costs.fold(0, u128::saturating_add))
    }

    fn prices(&self, model: Option<&str>) -> Option<ModelPrices<'_>> {
        ModelPrices::of(&self.terms.prices, model)
    }
}

fn with_steps(input: Input, output: u64, usage: &Usage) -> (Input, u64) {
    usage.steps.iter().fold((input, output), |(sum, output), step| {
        let input = Input {
            fresh: sum.fresh.saturating_add(step.input.fresh),
            cached: sum.cached + step.input.cached,
            cache_write: sum.cache_write + step.input.cache_write,
        };
        (input, output.saturating_add(step.output))
    })
}
