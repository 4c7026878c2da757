//! The request's JSON is read as `serde_json` would read it, however it is written.

use fastrand::Rng;
use headgate_crds::Tokenizer;
use headgate_llm::{Request, Route};
use serde::de::IgnoredAny;
use serde_json::{Value, json};

const PROSE: &str = include_str!("../../../../LICENSE");
const CODE: &str = include_str!("../../src/reply/scanner.rs");
const AWKWARD: [&str; 9] = ["\"", "\\", "\\u", "\n", "é", "限", "🚦", " word", "\"model\":}]"];

fn read(body: &str) -> Option<Request<'_>> {
    Request::read(&Route::of("/v1/embeddings"), body.as_bytes()).ok()
}

fn tokens(body: &str, tokenizer: Tokenizer) -> u64 {
    read(body).expect("a readable request").estimate(tokenizer).input
}

/// As Python's `json.dumps` writes it.
fn in_ascii(json: &str) -> String {
    let escape = |unit| match u8::try_from(unit) {
        Ok(byte @ ..0x80) => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    json.encode_utf16().map(escape).collect()
}

fn awkward_text(random: &mut Rng, most_pieces: usize) -> String {
    (0..random.usize(..most_pieces)).map(|_| AWKWARD[random.usize(..AWKWARD.len())]).collect()
}

fn any_value(random: &mut Rng, depth: u32) -> Value {
    let keys = ["content", "type", "source", "image_url", "input", "id", "model", "\\\""];
    let length = random.usize(..4);
    match random.u8(..if depth == 0 { 3 } else { 6 }) {
        0 => [json!(null), json!(true), json!(7), json!(-1.5e300)][length].clone(),
        1 | 2 => awkward_text(random, 6).into(),
        3 => (0..length).map(|_| any_value(random, depth - 1)).collect(),
        _ => (0..length)
            .map(|_| (keys[random.usize(..keys.len())], any_value(random, depth - 1)))
            .collect(),
    }
}

fn any_request(random: &mut Rng) -> Value {
    let (input, extra) = (any_value(random, 4), any_value(random, 4));
    json!({"input": input, "extra": extra, "model": "m", "tools": any_value(random, 2)})
}

#[test]
fn nothing_in_a_value_hides_the_model_or_stands_in_for_it() {
    let mut random = Rng::with_seed(1);
    for _ in 0..2000 {
        let request = any_request(&mut random);
        let escaped = in_ascii(&request.to_string()).replace("\"model\":", "\"mod\\u0065l\":");
        for body in [request.to_string(), format!("{request:#}"), escaped] {
            let model = read(&body).and_then(|request| request.call.model);
            assert_eq!(model.as_deref(), Some("m"), "{body}");
        }
    }
}

#[test]
fn a_damaged_body_is_refused_unless_the_damage_is_inside_a_string_or_a_number() {
    let mut random = Rng::with_seed(2);
    for _ in 0..10_000 {
        let mut body = any_request(&mut random).to_string();
        let at = body.floor_char_boundary(random.usize(..body.len()));
        match random.u8(..3) {
            0 => body.truncate(at),
            1 => drop(body.remove(at)),
            _ => body.insert(at, random.choice(*b"{}[]\",:\\ x").unwrap().into()),
        }
        let estimate = read(&body).map(|request| request.estimate(Tokenizer::Fast));
        match serde_json::from_str::<IgnoredAny>(&body) {
            Ok(_) => assert!(estimate.is_some(), "{body}"),
            Err(_) if estimate.is_none() => {}
            Err(error) => {
                let before = &body.as_bytes()[..error.column() - 1];
                let is_in_number = before.last().is_some_and(u8::is_ascii_digit)
                    || error.to_string().starts_with("invalid number");
                // `serde_json` wants four bytes after `\u`, even past the string's end.
                let is_in_escape = error.to_string().starts_with("invalid escape")
                    || (error.is_eof() && body.rsplit("\\u").next().unwrap().len() < 4);
                assert!(is_in_number || is_in_escape, "{body}");
            }
        }
    }
}

#[test]
fn escapes_count_as_the_characters_that_they_stand_for() {
    let (exact, mut random) = (tiktoken::get_encoding("o200k_base").unwrap(), Rng::with_seed(3));
    for _ in 0..500 {
        let text = awkward_text(&mut random, 25);
        let body = json!({"input": text}).to_string();
        for body in [in_ascii(&body), body] {
            assert_eq!(tokens(&body, Tokenizer::O200k), exact.count(&text) as u64, "{body}");
        }
    }
}

#[test]
fn a_long_prompt_counts_the_same_however_it_is_escaped() {
    let exact = tiktoken::get_encoding("o200k_base").unwrap();
    let chinese = "限流器保护上游的服务。每个副本先在本地记账。".repeat(200);
    let russian = "Каждая копия сначала ведёт счёт у себя.\n".repeat(150);
    let quoted = json!(include_str!("fixtures/openai.json")).to_string();
    let mut random = Rng::with_seed(4);
    for _ in 0..10 {
        let mut text = String::new();
        while text.len() < 300_000 {
            let source = random.choice([PROSE, CODE, &chinese, &russian, &quoted]).unwrap();
            text += &source[source.floor_char_boundary(random.usize(..source.len()))..];
        }
        let body = json!({"input": text}).to_string();
        for body in [in_ascii(&body), body] {
            let ratio = tokens(&body, Tokenizer::O200k) as f64 / exact.count(&text) as f64;
            assert!((0.98..1.02).contains(&ratio), "{ratio}");
        }
    }
}

#[test]
fn escaped_text_is_not_taken_for_base64() {
    let body = json!({"input": {"note": "限流器保护上游的服务".repeat(500)}}).to_string();
    assert!(tokens(&in_ascii(&body), Tokenizer::Fast) > 3000);
}
