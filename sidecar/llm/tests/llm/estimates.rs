use std::io::Write;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE};
use flate2::Compression;
use flate2::write::GzEncoder;
use headgate_crds::Tokenizer;
use headgate_llm::{Edit, Encoding, Estimate, Request, Route, Undecodable};
use ruzstd::encoding::{CompressionLevel, compress_to_vec};
use serde_json::{Value, json};

const CHAT: &str = "/v1/chat/completions";
const PROSE: &str = include_str!("../../../../LICENSE");
const CODE: &str = include_str!("../../src/reply/scanner.rs");

fn read<'a>(path: &str, body: &'a str) -> Request<'a> {
    Request::read(&Route::of(path), body.as_bytes()).expect("a readable request")
}

fn estimate(path: &str, body: Value) -> Estimate {
    read(path, &body.to_string()).estimate(Tokenizer::Auto)
}

fn text_tokens(text: &str, tokenizer: Tokenizer) -> f64 {
    let body = json!({"model": "gpt-4o", "input": text}).to_string();
    read("/v1/embeddings", &body).estimate(tokenizer).input as f64
}

/// A PNG header followed by 30 KB that would be thousands of tokens if taken for text.
fn png(width: u32, height: u32) -> Vec<u8> {
    let signature = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR";
    [signature, &width.to_be_bytes()[..], &height.to_be_bytes(), &[0xfb; 30_001]].concat()
}

#[test]
fn each_api_is_recognised_under_any_prefix_and_case() {
    for (path, api, model) in [
        ("/v1/chat/completions", "chat", None),
        ("/V1/Chat/Completions/", "chat", None),
        ("/invocations", "chat", None),
        ("/openai/deployments/prod/chat/completions", "chat", Some("prod")),
        ("/v1/completions", "completions", None),
        ("/v1/responses", "responses", None),
        ("/v1/embeddings", "embeddings", None),
        ("/v1/messages", "messages", None),
        ("/v1/p/models/claude-x@1:rawPredict", "vertex-raw", Some("claude-x@1")),
        ("/model/anthropic.claude-v2:1/invoke", "bedrock-invoke", Some("anthropic.claude-v2:1")),
        ("/v1beta/models/gemini-3:streamGenerateContent", "gemini-stream", Some("gemini-3")),
        ("/v1/messages/count_tokens", "count-tokens", None),
        ("/v1/threads/t1/messages", "unknown", None),
        ("/é", "unknown", None),
    ] {
        let route = Route::of(path);
        assert_eq!((route.api.name, route.model.as_deref()), (api, model), "{path}");
    }
}

#[test]
fn a_chat_counts_its_text_and_the_framing_of_each_message() {
    let messages = json!([
        {"role": "system", "content": "You are a helpful assistant."},
        {"role": "user", "name": "ann", "content": [{"type": "text", "text": "Hello!"}]},
    ]);
    let call = estimate(CHAT, json!({"model": "gpt-4o", "messages": messages}));
    assert_eq!(call.input, (3 + 1 + 6) + (3 + 1 + 2 + 2) + 3);
}

#[test]
fn the_output_cap_and_the_number_of_choices_are_found_in_every_api() {
    let gemini = "/v1beta/models/g:generateContent";
    for (path, body, max_output, choices) in [
        (CHAT, json!({"max_completion_tokens": 50, "max_tokens": 9, "n": 3}), Some(50), 3),
        (CHAT, json!({"max_tokens": "70", "n": null}), Some(70), 1),
        (CHAT, json!({"max_tokens": -1, "n": 0}), None, 1),
        (CHAT, json!({"max_tokens": 1e30}), Some(u64::MAX), 1),
        ("/v1/completions", json!({"prompt": ["a", "b"], "n": 2, "best_of": 4}), Some(16), 8),
        ("/v1/completions", json!({"prompt": [1, 2, 3], "max_tokens": 5}), Some(5), 1),
        ("/v1/responses", json!({"max_output_tokens": 40}), Some(40), 1),
        (CHAT, json!({"maxTokens": 9, "max_tokens": 8, "parameters": "x"}), Some(8), 1),
        ("/generate", json!({"text": ["a", "b"], "sampling_params": [{}, {}]}), None, 2),
        ("/v1/messages", json!({"max_tokens": 0}), Some(0), 1),
        ("/v1/embeddings", json!({"input": ["a", "b"]}), None, 0),
        (
            gemini,
            json!({"generationConfig": {"maxOutputTokens": 7, "candidateCount": 2}}),
            Some(7),
            2,
        ),
        (gemini, json!({"generation_config": {"max_output_tokens": 7}}), Some(7), 1),
    ] {
        let call = estimate(path, body.clone());
        assert_eq!((call.max_output, call.choices), (max_output, choices), "{body}");
    }
}

#[test]
fn token_ids_count_one_each_and_counting_routes_are_free() {
    assert_eq!(estimate("/v1/embeddings", json!({"input": [[1, 2, 3], [4, 5]]})).input, 5);
    let counting = estimate("/v1/messages/count_tokens", json!({"messages": [{"content": PROSE}]}));
    assert_eq!(counting, Estimate::default());
}

#[test]
fn text_is_counted_wherever_an_api_puts_it() {
    let text = "one two three four five ".repeat(100);
    let gemini = "/v1beta/models/g:generateContent";
    let user = |part: Value| json!({"messages": [{"role": "user", "content": [part]}]});
    for (path, body) in [
        (CHAT, json!({"messages": [], "tools": [{"function": {"description": text}}]})),
        (CHAT, json!({"messages": [{"tool_calls": [{"function": {"arguments": text}}]}]})),
        (CHAT, user(json!({"type": "brand_new", "novel": text}))),
        ("/v1/responses", json!({"instructions": text})),
        ("/v1/responses", json!({"input": [{"type": "function_call_output", "output": text}]})),
        ("/v1/messages", json!({"system": [{"type": "text", "text": text}]})),
        ("/v1/messages", user(json!({"type": "tool_use", "input": {"id": text}}))),
        ("/v1/messages", user(json!({"type": "tool_result", "content": [{"text": text}]}))),
        ("/v1/messages", user(json!({"source": {"type": "text", "data": text}}))),
        ("/v1/messages", user(json!({"thinking": text, "signature": text}))),
        (gemini, json!({"systemInstruction": {"parts": [{"text": text}]}})),
        (gemini, json!({"contents": [{"parts": [{"functionResponse": {"response": text}}]}]})),
        ("/v1/rerank", json!({"query": "q", "documents": [text]})),
    ] {
        let input = estimate(path, body.clone()).input;
        assert!((500..600).contains(&input), "{input} for {:.120}", body.to_string());
    }
}

#[test]
fn images_cost_what_each_provider_publishes_and_never_count_as_text() {
    let openai = |model: &str, url: String, detail: &str| {
        let part = json!({"type": "image_url", "image_url": {"url": url, "detail": detail}});
        estimate(CHAT, json!({"model": model, "messages": [{"content": [part]}]})).input - 3
    };
    let url = |w, h| format!("data:image/png;base64,{}", STANDARD.encode(png(w, h)));
    assert_eq!(openai("gpt-4o", url(1024, 1024), "high"), 765);
    assert_eq!(openai("gpt-4o", url(2048, 4096), "auto"), 1105);
    assert_eq!(openai("gpt-4o", url(4096, 4096), "low"), 85);
    assert_eq!(openai("gpt-4o-mini", url(100, 100), "high"), 2833 + 5667);
    assert_eq!(openai("gpt-5.4", url(320, 320), "high"), 120);
    assert_eq!(openai("gpt-4o", "https://example.com/a.png".into(), "high"), 765);

    let claude = |model: &str, w, h| {
        let source = json!({"type": "base64", "data": STANDARD.encode(png(w, h))});
        let messages = json!([{"content": [{"source": source, "type": "image"}]}]);
        estimate("/v1/messages", json!({"model": model, "messages": messages})).input - 3
    };
    assert_eq!(claude("claude-sonnet-4-5-20250929", 280, 560), 200);
    assert_eq!(claude("claude-sonnet-4-20250514", 4000, 4000), 1568);
    assert_eq!(claude("claude-opus-4-7", 4000, 4000), 4784);

    let gemini = |model: &str, w, h| {
        let part =
            json!({"inlineData": {"mimeType": "image/png", "data": URL_SAFE.encode(png(w, h))}});
        let path = format!("/v1beta/models/{model}:generateContent");
        estimate(&path, json!({"contents": [{"parts": [part]}]})).input
    };
    assert_eq!(gemini("gemini-2.5-flash", 300, 384), 258);
    assert_eq!(gemini("gemini-2.5-flash", 960, 540), 258 * 6);
    assert_eq!(gemini("gemini-3-pro", 960, 540), 1120);

    let audio = json!({"input_audio": {"data": STANDARD.encode([7; 30_000])}});
    assert_eq!(estimate(CHAT, json!({"messages": [{"content": [audio]}]})).input, 1003);
}

#[test]
fn the_fast_estimate_is_near_the_tokenizer() {
    for text in [PROSE, CODE] {
        let ratio = text_tokens(text, Tokenizer::Fast) / text_tokens(text, Tokenizer::Auto);
        assert!((0.88..1.12).contains(&ratio), "{ratio}");
    }
}

#[test]
fn a_huge_prompt_is_sampled_to_within_one_percent() {
    let text = [PROSE.repeat(30), CODE.repeat(60), "限流器保护上游的服务。".repeat(9000)].concat();
    let whole = tiktoken::get_encoding("o200k_base").unwrap().count(&text) as f64;
    let ratio = text_tokens(&text, Tokenizer::Auto) / whole;
    assert!((0.99..1.01).contains(&ratio), "{ratio}");
}

#[test]
fn any_mix_of_texts_is_sampled_to_within_two_percent() {
    let exact = tiktoken::get_encoding("o200k_base").unwrap();
    let json = include_str!("fixtures/openai.json");
    let chinese = "限流器保护上游的服务。每个副本先在本地记账。".repeat(200);
    let mut random = fastrand::Rng::with_seed(1);
    for bytes in [40_000, 100_000, 400_000].repeat(10) {
        let mut text = String::new();
        while text.len() < bytes {
            let source = random.choice([PROSE, CODE, json, &chinese]).unwrap();
            text += &source[source.floor_char_boundary(random.usize(..source.len()))..];
        }
        let ratio = text_tokens(&text, Tokenizer::Auto) / exact.count(&text) as f64;
        assert!((0.98..1.02).contains(&ratio), "{ratio} at {bytes} bytes");
    }
}

#[test]
fn a_vocabulary_is_loaded_only_when_a_request_needs_it() {
    let must_load =
        |tokenizer, model| read(CHAT, &json!({"model": model}).to_string()).must_load(tokenizer);
    assert!(!must_load(Tokenizer::Auto, "claude-opus-4-7"));
    assert!(!must_load(Tokenizer::Fast, "gpt-4o"));
    assert!(must_load(Tokenizer::Qwen2, "any"));
    assert_eq!(text_tokens("12345", Tokenizer::Qwen2), 5.0);
    assert!(!must_load(Tokenizer::Qwen2, "any"));
}

#[test]
fn half_a_surrogate_pair_or_deep_nesting_does_not_hide_text() {
    let text = "one two three four five ".repeat(100);
    let surrogate = format!(r#"{{"messages":[{{"content":"\ud83d {text}"}}]}}"#);
    let nested = format!(r#"{{"messages":{}"{text}"{}}}"#, "[".repeat(500), "]".repeat(500));
    for body in [surrogate, nested] {
        assert!(read(CHAT, &body).estimate(Tokenizer::Fast).input >= 500);
    }
}

#[test]
fn an_unreadable_body_is_explained_without_quoting_it() {
    for (body, reason) in [
        (&b"{\"messages\": [\"secret\""[..], "not valid JSON: EOF while parsing a list at line 1"),
        (b"[\"secret\"]", "not a JSON object"),
        (b"{\"model\":\"secret\",\"model\":\"b\"}", "duplicate field `model`"),
        (b"{\"model\":\"secret\",\"MODEL\":\"b\"}", "duplicate field `model`"),
        (b"{\"model\":[\"secret\"]}", "`model` must be a string"),
        (b"{\"secret\":\"\xff\"}", "not UTF-8"),
    ] {
        let message = Request::read(&Route::of(CHAT), body).err().unwrap().to_string();
        assert!(message.contains(reason) && !message.contains("secret"), "{message}");
    }
}

#[test]
fn a_stream_is_made_to_ask_for_usage_with_every_other_byte_kept() {
    let rewritten = |path, body: &str| {
        let Edit { range, text } = read(path, body).asking_for_usage()?;
        Some([&body[..range.start], &text, &body[range.end..]].concat())
    };
    for (body, expected) in [
        (
            "{\"t\": 1.10, \"stream\": true}\n",
            "{\"t\": 1.10, \"stream\": true,\"stream_options\":{\"include_usage\":true}}\n",
        ),
        (
            "\u{feff}{\"stream_options\":{},\"stream\":true}",
            "\u{feff}{\"stream_options\":{\"include_usage\":true},\"stream\":true}",
        ),
        (
            r#"{"stream_options": null, "stream":true}"#,
            r#"{"stream_options": {"include_usage":true}, "stream":true}"#,
        ),
        (
            r#"{"stream":true,"stream_options":{"include_usage":false,"x":1}}"#,
            r#"{"stream":true,"stream_options":{"include_usage":true,"x":1}}"#,
        ),
    ] {
        assert_eq!(rewritten(CHAT, body), Some(expected.to_owned()));
    }
    assert_eq!(rewritten(CHAT, r#"{"stream":true,"stream_options":{"include_usage":true}}"#), None);
    assert_eq!(rewritten(CHAT, r#"{"stream":false}"#), None);
    assert_eq!(rewritten("/v1/responses", r#"{"stream":true}"#), None);
}

#[test]
fn a_compression_bomb_stops_at_the_cap() {
    let mut bomb = GzEncoder::new(Vec::new(), Compression::fast());
    bomb.write_all(&vec![b' '; 1 << 20]).unwrap();
    let bomb = bomb.finish().unwrap();
    assert_eq!(Encoding::Gzip.decode(&bomb, 1 << 20).unwrap().len(), 1 << 20);
    assert_eq!(Encoding::Gzip.decode(&bomb, 1000), Err(Undecodable::TooLarge(1000)));
    assert_eq!(Encoding::Gzip.decode(b"{}", 1000), Err(Undecodable::Corrupt));
}

#[test]
fn zstd_is_read_frame_after_frame_up_to_the_cap() {
    let frame = compress_to_vec(PROSE.as_bytes(), CompressionLevel::Fastest);
    let (body, plain) = (frame.repeat(3), PROSE.repeat(3).into_bytes());
    let encoding = Encoding::of(&crate::headers(&[("content-encoding", "zstd")]));
    assert_eq!(encoding.decode(&body, plain.len()), Ok(plain));
    assert_eq!(Encoding::Zstd.decode(&body, 20_000), Err(Undecodable::TooLarge(20_000)));
    assert_eq!(Encoding::Zstd.decode(&frame[..99], 1 << 20), Err(Undecodable::Corrupt));
}

#[test]
fn base64_is_media_under_any_key_but_a_prompts_own_text() {
    let picture = STANDARD.encode(png(320, 320));
    let lines = picture.as_bytes().chunks(76).map(String::from_utf8_lossy).collect::<Vec<_>>();
    let (url, sound) = (format!("data:image/png;base64,{picture}"), STANDARD.encode([7; 30_000]));
    let block = json!({"image": {"format": "png", "source": {"bytes": picture}}});
    for (path, body, expected) in [
        ("/api/chat", json!({"messages": [{"content": "", "images": [picture]}]}), 255),
        ("/api/generate", json!({"images": [picture, picture]}), 510),
        ("/api/generate", json!({"images": [lines.join("\n")]}), 255),
        ("/generate", json!({"image_data": url}), 255),
        ("/model/m/converse", json!({"messages": [{"content": [block]}]}), 255),
        ("/completion", json!({"prompt": {"multimodal_data": [sound]}}), 1000),
        ("/new", json!({"job": {"input": {"scan": picture}}}), 255),
    ] {
        let input = estimate(path, body).input;
        assert!((expected..expected + 20).contains(&input), "{input} for {path}");
    }
    assert!(estimate(CHAT, json!({"messages": [{"content": picture}]})).input > 10_000);
    assert!(estimate("/v1/completions", json!({"prompt": picture})).input > 10_000);
}

#[test]
fn a_photograph_is_measured_past_its_metadata() {
    let metadata = [&b"\xff\xe1\x75\x32"[..], &[0xff; 30_000]].concat();
    let frame = b"\xff\xc0\0\x11\x08\x01\x40\x01\x40\x03\x01\x22\0\x02\x11\x01\x03\x11\x01";
    let jpeg = STANDARD.encode([&b"\xff\xd8"[..], &metadata, frame].concat());
    let body = json!({"images": [jpeg]}).to_string();
    for body in [body.replace('/', "\\/"), body] {
        assert_eq!(read("/api/generate", &body).estimate(Tokenizer::Fast).input, 255);
    }
}

#[test]
fn an_unknown_api_reserves_output() {
    let call = estimate("/new", json!({"question": "one two three"}));
    assert_eq!(call, Estimate { input: 3, max_output: None, choices: 1 });
}
