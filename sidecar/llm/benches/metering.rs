//! What metering costs in process, on one core. Each figure is the best of several rounds.

use std::hint::black_box;
use std::time::{Duration, Instant};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use headgate_crds::{Llm, Tokenizer, Unit};
use headgate_llm::{Bill, ReplyReader, Request, Route};
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue};
use serde_json::{Value, json};

const PROSE: &str = include_str!("../../../LICENSE");
const CODE: &str = include_str!("../src/reply/scanner.rs");
const CHINESE: &str = "限流器保护上游的服务。每个副本先在本地记账，再把用量告诉其他副本。";

const REPLY: &str = r#"{"id":"chatcmpl-B9MBs8CjcvOU2jLn4n570S5qMJKcT","object":"chat.completion","created":1741569952,"model":"gpt-4o-2024-08-06","choices":[{"index":0,"message":{"role":"assistant","content":"Hello! How can I assist you today?","refusal":null},"logprobs":null,"finish_reason":"stop"}],"usage":{"prompt_tokens":219,"completion_tokens":10,"total_tokens":229,"prompt_tokens_details":{"cached_tokens":0,"audio_tokens":0},"completion_tokens_details":{"reasoning_tokens":0,"audio_tokens":0}}}"#;
const CHAT_EVENT: &str = "data: {\"id\":\"chatcmpl-B9MBs8CjcvOU2jLn4n570S5qMJKcT\",\"object\":\"chat.completion.chunk\",\"created\":1741569952,\"model\":\"gpt-4o-2024-08-06\",\"service_tier\":\"default\",\"system_fingerprint\":\"fp_44709d6fcb\",\"choices\":[{\"index\":0,\"delta\":{\"content\":\" world\"},\"logprobs\":null,\"finish_reason\":null}],\"usage\":null}\n\n";
const ANTHROPIC_EVENT: &str = "event: content_block_delta\ndata: {\"type\":\"content_block_delta\",\"index\":0,\"delta\":{\"type\":\"text_delta\",\"text\":\" the whole world\"}}\n\n";
const GEMINI_EVENT: &str = "data: {\"candidates\": [{\"content\": {\"parts\": [{\"text\": \" the whole wide world\"}],\"role\": \"model\"},\"index\": 0}],\"usageMetadata\": {\"promptTokenCount\": 9,\"candidatesTokenCount\": 12,\"totalTokenCount\": 21},\"modelVersion\": \"gemini-2.5-flash\"}\r\n\r\n";

fn main() {
    let started = Instant::now();
    call(&chat("hello"), Tokenizer::Auto);
    println!("{:<52}{:>10.0} ms", "loading o200k_base", started.elapsed().as_secs_f64() * 1e3);

    for (name, body) in requests() {
        report(&format!("{name}, fast estimate"), || call(&body, Tokenizer::Fast));
        report(&format!("{name}, exact tokenizer"), || call(&body, Tokenizer::Auto));
    }

    let headers = content_type("text/event-stream");
    for (name, path, event, hide_usage) in [
        ("OpenAI stream event", "/chat/completions", CHAT_EVENT, false),
        ("OpenAI stream event, hiding usage", "/chat/completions", CHAT_EVENT, true),
        ("Anthropic stream event", "/v1/messages", ANTHROPIC_EVENT, false),
        ("Gemini stream event", "/m:streamGenerateContent", GEMINI_EVENT, false),
    ] {
        let mut reader = ReplyReader::new(Route::of(path).api, &headers, true, hide_usage);
        report(name, || drop(black_box(reader.read(black_box(event.as_bytes())))));
    }
}

fn requests() -> [(&'static str, String); 9] {
    let prose = PROSE.split_whitespace().collect::<Vec<_>>().join(" ").repeat(50);
    let mut random = fastrand::Rng::with_seed(1);
    let letters: String = std::iter::repeat_with(|| random.lowercase()).take(8 << 20).collect();
    let short = (0..3200).map(|at| json!({"role": "user", "content": prose[at * 97..][..97]}));
    let escaped: String = CHINESE.encode_utf16().map(|unit| format!("\\u{unit:04x}")).collect();
    let png = [&b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\x04\0\0\0\x03\0"[..], &[7; 300_000]].concat();
    let url = format!("data:image/png;base64,{}", STANDARD.encode(png));
    let image = json!([{"type": "image_url", "image_url": {"url": url}}]);
    let tools = (0..1400).map(|at| {
        let parameters = json!({"type": "object", "properties": {"city": {"type": "string"}}});
        let (name, description) = (format!("tool_{at}"), &prose[at * 150..][..150]);
        let function = json!({"name": name, "description": description, "parameters": parameters});
        json!({"type": "function", "function": function})
    });
    let with = |key: &str, list: Value| json!({"model": "gpt-4o", key: list}).to_string();
    [
        ("1 KB chat call", chat(&prose[500..1400])),
        ("400 KB of prose", chat(&prose[..400_000])),
        ("400 KB of code", chat(&CODE.repeat(100)[..385_000])),
        ("400 KB in 3,200 messages", with("messages", short.collect())),
        ("400 KB of Chinese", chat(CHINESE.repeat(400_000 / CHINESE.len()))),
        (
            "400 KB of escaped Chinese",
            chat("@").replace('@', &escaped.repeat(400_000 / escaped.len())),
        ),
        ("400 KB of tools", with("tools", tools.collect())),
        ("400 KB image", chat(image)),
        ("8 MB of random letters", chat(letters)),
    ]
}

fn chat(content: impl Into<Value>) -> String {
    let messages = json!([
        {"role": "system", "content": "You are a helpful assistant."},
        {"role": "user", "content": content.into()},
    ]);
    json!({"model": "gpt-4o", "max_tokens": 100, "messages": messages}).to_string()
}

fn content_type(value: &'static str) -> HeaderMap {
    HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static(value))])
}

/// Everything this crate does for one call: recognise, estimate, reserve, read and settle.
fn call(body: &str, tokenizer: Tokenizer) {
    let route = Route::of(black_box("/v1/chat/completions"));
    let request = Request::read(&route, black_box(body.as_bytes())).expect("a valid request");
    let (terms, estimate) = (Llm::default(), request.estimate(tokenizer));
    let bill = Bill { terms: &terms, call: &request.call, estimate };
    black_box((bill.reserve(Unit::Tokens), request.asking_for_usage()));
    let mut reader = ReplyReader::new(route.api, &content_type("application/json"), false, false);
    black_box((reader.read(black_box(REPLY.as_bytes())).ok(), reader.finish()));
    black_box(bill.settle(Unit::Tokens, &reader.outcome()));
}

fn report(name: &str, mut work: impl FnMut()) {
    let mut time = |runs: u32| {
        let started = Instant::now();
        (0..runs).for_each(|_| work());
        started.elapsed() / runs
    };
    let runs = Duration::from_millis(2).div_duration_f64(time(3)).clamp(1.0, 1e4) as u32;
    let best = (0..25).map(|_| time(runs)).min().unwrap_or_default();
    println!("{name:<52}{:>10.2} µs", best.as_secs_f64() * 1e6);
}
