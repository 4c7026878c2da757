use headgate_llm::{
    Accounting, Bill, Estimate, Input, Outcome, Price, Terms, Unit, Usage, closest,
};

const UNITS: [Unit; 4] = [Unit::Tokens, Unit::InputTokens, Unit::OutputTokens, Unit::Cost];
const CALL: Estimate = Estimate { input: 100, max_output: Some(150), choices: 2 };

/// 2.50, 10, 1.25 and 3.125 for a million tokens.
const PRICE: Price = Price {
    input: 2_500_000_000,
    output: 10_000_000_000,
    cached_input: 1_250_000_000,
    cache_write: 3_125_000_000,
};

fn terms(accounting: Accounting) -> Terms {
    Terms { accounting, price: Some(PRICE), ..Terms::default() }
}

fn used(fresh: u64, cached: u64, cache_write: u64, output: u64) -> Outcome {
    let input = Some(Input { fresh, cached, cache_write });
    Outcome::Used(Usage { input, output, counted_output: 0 })
}

fn reserved(bill: Bill) -> [u64; 4] {
    UNITS.map(|unit| bill.reserve(unit).wanted)
}

fn settled(bill: Bill, outcome: Outcome) -> [Option<u64>; 4] {
    UNITS.map(|unit| bill.settle(unit, outcome))
}

#[test]
fn reserve_takes_input_and_every_choices_cap_then_settles_to_usage() {
    let bill = terms(Accounting::Reserve).bill(CALL);
    assert_eq!(reserved(bill), [400, 100, 300, 3_250_000]);
    assert_eq!(settled(bill, used(90, 0, 0, 10)), [100, 90, 10, 325_000].map(Some));
    assert_eq!(settled(bill, used(90, 0, 0, 500))[2], Some(500));
    assert_eq!(settled(bill, Outcome::Failed), [Some(0); 4]);
    assert_eq!(settled(bill, Outcome::Unknown), [None; 4]);
}

#[test]
fn anthropic_accounting_reserves_no_output_tokens() {
    let bill = terms(Accounting::Anthropic).bill(CALL);
    assert_eq!(reserved(bill), [100, 100, 1, 3_250_000]);
    assert_eq!(settled(bill, used(90, 0, 0, 10)), [100, 90, 10, 325_000].map(Some));
    assert_eq!(settled(bill, Outcome::Failed), [Some(0); 4]);
    assert_eq!(settled(bill, Outcome::Unknown), [Some(400), None, Some(300), None]);
}

#[test]
fn openai_accounting_keeps_the_larger_of_cap_and_estimate_but_settles_money() {
    let bill = terms(Accounting::OpenAi).bill(CALL);
    assert_eq!(reserved(bill), [300, 100, 300, 3_250_000]);
    assert_eq!(settled(bill, used(90, 0, 0, 10)), [None, None, None, Some(325_000)]);
    assert_eq!(settled(bill, Outcome::Failed), [None, None, None, Some(0)]);
    let uncapped = terms(Accounting::OpenAi).bill(Estimate { max_output: None, ..CALL });
    assert_eq!(reserved(uncapped)[0], 100);
    assert_eq!(reserved(uncapped)[3], 250_000 + 2048 * 10_000);
}

#[test]
fn cache_reads_are_priced_but_use_no_tokens_unless_the_policy_counts_them() {
    let usage = used(1500, 8000, 500, 0);
    let cost = 1500 * 2500 + 8000 * 1250 + 500 * 3125;
    let excluding = terms(Accounting::Reserve);
    assert_eq!(settled(excluding.bill(CALL), usage), [2000, 2000, 0, cost].map(Some));
    let counting = Terms { count_cached_input: true, ..excluding };
    assert_eq!(settled(counting.bill(CALL), usage), [10_000, 10_000, 0, cost].map(Some));
}

#[test]
fn a_guessed_cap_is_wanted_but_never_required() {
    let terms = Terms { default_max_output: Some(4000), margin_percent: 10, ..Terms::default() };
    let tokens = terms.bill(Estimate { max_output: None, ..CALL }).reserve(Unit::Tokens);
    assert_eq!([50, 1000, 9000].map(|capacity| tokens.within(capacity)), [111, 1000, 8110]);
}

#[test]
fn the_default_guess_takes_at_most_a_tenth_of_a_limit() {
    let uncapped = Estimate { input: 100, max_output: None, choices: 1 };
    let tokens = Terms::default().bill(uncapped).reserve(Unit::Tokens);
    assert_eq!([105, 1000, 50_000].map(|capacity| tokens.within(capacity)), [105, 201, 1124]);
}

#[test]
fn a_cut_stream_pays_its_estimated_input_and_no_more_output_than_its_cap() {
    let bill = terms(Accounting::Reserve).bill(CALL);
    let cut = |counted_output| Outcome::Used(Usage { counted_output, ..Usage::default() });
    assert_eq!(bill.settle(Unit::Tokens, cut(20)), Some(120));
    assert_eq!(bill.settle(Unit::Tokens, cut(999)), Some(400));
}

#[test]
fn the_closest_price_wins_in_any_order() {
    let mut patterns = ["gpt-4o*", "gpt-4o-mini*", "gpt-4o-mini"];
    for _ in 0..2 {
        let found = ["gpt-4o", "gpt-4o-mini-1", "gpt-4o-mini", "o3"]
            .map(|model| closest(model, &patterns, |pattern| pattern).copied());
        assert_eq!(found, [Some("gpt-4o*"), Some("gpt-4o-mini*"), Some("gpt-4o-mini"), None]);
        patterns.reverse();
    }
}

#[test]
fn money_rounds_up_and_saturates() {
    let cheap = Price { input: 1, ..Price::default() };
    let bill = Terms { price: Some(cheap), ..Terms::default() }.bill(CALL);
    assert_eq!(bill.settle(Unit::Cost, used(1, 0, 0, 0)), Some(1));
    let absurd = Estimate { input: u64::MAX, max_output: Some(u64::MAX), choices: u64::MAX };
    assert_eq!(reserved(terms(Accounting::Reserve).bill(absurd)), [u64::MAX; 4]);
}
