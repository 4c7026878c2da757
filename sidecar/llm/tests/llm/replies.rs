use std::io::Write;

use flate2::Compression;
use flate2::write::{GzEncoder, ZlibEncoder};
use headgate_llm::{Api, Input, Outcome, ReplyReader, Usage};
use serde_json::{Value, json};

use crate::headers;

const EVENTS: &str = "text/event-stream; charset=utf-8";
const JSON: &str = "application/json";

fn used(fresh: u64, cached: u64, cache_write: u64, output: u64) -> Outcome {
    let input = Some(Input { fresh, cached, cache_write });
    Outcome::Used(Usage { input, output, counted_output: 0 })
}

fn reader(api: Api, content_type: &str, encoding: &str, hide_usage: bool) -> ReplyReader {
    let headers = headers(&[("content-type", content_type), ("content-encoding", encoding)]);
    ReplyReader::new(api, &headers, content_type == EVENTS, hide_usage)
}

/// Passes a whole reply through, and returns what the client gets.
fn relay<'a>(
    mut reader: ReplyReader,
    pieces: impl IntoIterator<Item = &'a [u8]>,
) -> (Vec<u8>, Outcome) {
    let mut sent = Vec::new();
    for piece in pieces {
        sent.extend(reader.read(piece).expect("a decodable reply").unwrap_or(piece.to_vec()));
    }
    sent.extend(reader.finish());
    (sent, reader.outcome())
}

fn whole(api: Api, content_type: &str, body: &str) -> Outcome {
    relay(reader(api, content_type, "", false), [body.as_bytes()]).1
}

fn cut(api: Api, body: &str) -> Outcome {
    let mut reader = reader(api, EVENTS, "", false);
    reader.read(body.as_bytes()).expect("a decodable reply");
    reader.outcome()
}

fn framed(events: &[String], field: &str, end: &str) -> String {
    let event = |data: &String| format!(": {{\"{end}event: e{end}{field}{data}{end}{end}");
    events.iter().map(event).collect()
}

fn stream(events: &[Value]) -> String {
    events.iter().map(|event| format!("data: {event}\n\n")).collect()
}

fn encoded(plain: &str, encoding: &str) -> Vec<u8> {
    let mut body = Vec::new();
    let mut writer: Box<dyn Write> = match encoding {
        "gzip" => Box::new(GzEncoder::new(&mut body, Compression::default())),
        "deflate" => Box::new(ZlibEncoder::new(&mut body, Compression::default())),
        _ => Box::new(&mut body),
    };
    writer.write_all(plain.as_bytes()).expect("memory");
    drop(writer);
    body
}

/// The body in two at every byte, and one byte at a time.
fn splits(body: &[u8]) -> impl Iterator<Item = Vec<&[u8]>> {
    let halves = (0..body.len()).map(|at| vec![&body[..at], &body[at..]]);
    halves.chain([body.chunks(1).collect()])
}

/// Text that would mislead anything that searched for usage without parsing.
const DECOY: &str = "é \"usage\":null {\"usage\":{\"prompt_tokens\":7}} \\";

fn chat_chunk(text: &str) -> Value {
    json!({"choices": [{"delta": {"content": text}}]})
}

fn chat_usage() -> Value {
    json!({
        "prompt_tokens": 10_000, "completion_tokens": 50, "total_tokens": 10_050,
        "prompt_tokens_details": {"cached_tokens": 8000},
        "completion_tokens_details": {"reasoning_tokens": 20},
    })
}

fn anthropic_start() -> Value {
    json!({"type": "message_start", "message": {"content": [], "usage": {
        "input_tokens": 2000, "cache_read_input_tokens": 8000,
        "cache_creation_input_tokens": null, "output_tokens": 1,
    }}})
}

fn gemini_chunk(text: &str, usage: Value) -> Value {
    json!({"candidates": [{"content": {"parts": [{"text": text}]}}], "usageMetadata": usage})
}

/// Each reports 10,000 input tokens, 8,000 of them cached, and 50 of output.
fn streams() -> [(Api, Vec<Value>); 4] {
    let responses_usage = json!({
        "input_tokens": 10_000, "input_tokens_details": {"cached_tokens": 8000},
        "output_tokens": 50, "output_tokens_details": {"reasoning_tokens": 20},
    });
    let gemini_usage = |output: u32| {
        json!({"promptTokenCount": 9900, "toolUsePromptTokenCount": 100, "thoughtsTokenCount": 20,
            "cachedContentTokenCount": 8000, "candidatesTokenCount": output})
    };
    let usage_chunk = json!({"choices": [], "usage": chat_usage()});
    let chat = vec![chat_chunk(DECOY), usage_chunk.clone(), usage_chunk];
    let responses = vec![
        json!({"type": "response.created", "response": {"usage": null, "error": null}}),
        json!({"type": "response.output_text.delta", "delta": DECOY}),
        json!({"type": "response.completed", "response": {"usage": responses_usage}}),
    ];
    let anthropic = vec![
        anthropic_start(),
        json!({"type": "content_block_delta", "delta": {"text": DECOY}}),
        json!({"type": "message_delta", "usage": {"output_tokens": 30, "input_tokens": 2000}}),
        json!({"type": "message_delta", "usage": {"output_tokens": 50, "input_tokens": null}}),
    ];
    let gemini = vec![
        gemini_chunk(DECOY, gemini_usage(10)),
        gemini_chunk("b", gemini_usage(30)),
        gemini_chunk("", json!({})),
    ];
    [
        (Api::Chat, chat),
        (Api::Responses, responses),
        (Api::Messages, anthropic),
        (Api::Gemini, gemini),
    ]
}

#[test]
fn a_stream_is_charged_the_same_however_it_is_split_framed_or_compressed() {
    for (api, events) in streams() {
        let events: Vec<String> = events.iter().map(Value::to_string).collect();
        for (field, end) in [("data: ", "\n"), ("data:", "\r\n"), ("data: ", "\r")] {
            for encoding in ["", "gzip", "deflate"] {
                let body = encoded(&framed(&events, field, end), encoding);
                for pieces in splits(&body) {
                    let (sent, outcome) = relay(reader(api, EVENTS, encoding, false), pieces);
                    assert_eq!(outcome, used(2000, 8000, 0, 50), "{api:?} {end:?} {encoding}");
                    assert_eq!(sent, body);
                }
            }
        }
    }
}

#[test]
fn geminis_array_form_and_multi_line_events_are_read_at_any_split() {
    let [.., (api, events)] = streams();
    let array = serde_json::to_string_pretty(&events).unwrap();
    let lines = events.iter().map(|event| format!("{event:#}").replace('\n', "\ndata: "));
    let multi_line = framed(&lines.collect::<Vec<_>>(), "data: ", "\n");
    for (content_type, body) in [(JSON, array), (EVENTS, multi_line)] {
        for pieces in splits(body.as_bytes()) {
            let outcome = relay(reader(api, content_type, "", false), pieces).1;
            assert_eq!(outcome, used(2000, 8000, 0, 50));
        }
    }
}

#[test]
fn hiding_usage_leaves_exactly_the_stream_that_was_asked_for() {
    let content = format!(r#""choices":[{{"delta":{{"content":{}}}}}]"#, json!(DECOY));
    let plain = format!("{{{content}}}");
    let with_usage = [
        format!(r#"{{{content},"usage":null}}"#),
        format!(r#"{{"usage": null, {content}}}"#),
        format!(r#"{{{content}, "usage": null}}"#),
        json!({"choices": [], "usage": chat_usage()}).to_string(),
        "[DONE]".into(),
    ];
    let without = [plain.clone(), plain.clone(), plain, "[DONE]".into()];
    for end in ["\n", "\r\n", "\r"] {
        for encoding in ["", "gzip"] {
            let body = encoded(&framed(&with_usage, "data: ", end), encoding);
            for pieces in splits(&body) {
                let (sent, outcome) = relay(reader(Api::Chat, EVENTS, encoding, true), pieces);
                assert_eq!(String::from_utf8(sent).unwrap(), framed(&without, "data: ", end));
                assert_eq!(outcome, used(2000, 8000, 0, 50));
            }
        }
    }
}

#[test]
fn hiding_usage_releases_each_event_as_soon_as_it_is_whole() {
    let mut gzip = GzEncoder::new(Vec::new(), Compression::default());
    let mut reader = reader(Api::Chat, EVENTS, "gzip", true);
    let with_content = json!({"choices": [{"delta": {"content": "a"}}], "usage": chat_usage()});
    for event in [chat_chunk("a"), chat_chunk(&"long ".repeat(50_000)), with_content] {
        let event = stream(&[event]);
        gzip.write_all(event.as_bytes()).unwrap();
        gzip.flush().unwrap();
        let sent = reader.read(&std::mem::take(gzip.get_mut())).unwrap().unwrap();
        assert!(sent == event.as_bytes(), "{} bytes of {}", sent.len(), event.len());
    }
}

#[test]
fn whole_replies_are_read_in_each_providers_terms() {
    let anthropic = json!({
        "input_tokens": 5, "cache_read_input_tokens": 7, "cache_creation_input_tokens": 11,
        "output_tokens": 13, "iterations": [
            {"type": "compaction", "input_tokens": 100, "output_tokens": 200},
            {"type": "message", "input_tokens": 5, "output_tokens": 13},
        ],
    });
    let writes = json!({"input_tokens": 30, "output_tokens": 1,
        "input_tokens_details": {"cached_tokens": 10, "cache_write_tokens": 15}});
    let interaction = json!({"total_input_tokens": 9, "total_cached_tokens": 4,
        "total_output_tokens": 2, "total_thought_tokens": 3, "total_tokens": 14});
    for (api, usage, expected) in [
        (Api::Chat, chat_usage(), used(2000, 8000, 0, 50)),
        (Api::Completions, json!({"prompt_tokens": 5, "completion_tokens": 7}), used(5, 0, 0, 7)),
        (Api::Embeddings, json!({"prompt_tokens": 8, "total_tokens": 8}), used(8, 0, 0, 0)),
        (Api::Responses, writes, used(5, 10, 15, 1)),
        (Api::Messages, anthropic, used(105, 7, 11, 213)),
        (Api::Gemini, interaction, used(5, 4, 0, 5)),
        (Api::Other, json!({"total_tokens": 9}), used(9, 0, 0, 0)),
    ] {
        let nested = json!([{"input": {"usage": {"prompt_tokens": 1, "output_tokens": 1}}}]);
        let body = json!({"content": nested, "usage": usage, "z": nested}).to_string();
        assert_eq!(whole(api, JSON, &body), expected, "{body}");
    }
}

#[test]
fn a_reply_without_readable_usage_is_unknown() {
    for body in ["{}", "<html>", r#"{"usage":null}"#, r#"{"usage":{"prompt_tokens":-1}}"#] {
        assert_eq!(whole(Api::Chat, JSON, body), Outcome::Unknown, "{body}");
    }
    assert_eq!(whole(Api::Chat, EVENTS, "data: {\"new\":\"shape\"}\n\n"), Outcome::Unknown);
    for encoding in ["br", "gzip"] {
        let body = json!({"usage": chat_usage()}).to_string();
        let (sent, outcome) = relay(reader(Api::Chat, JSON, encoding, false), [body.as_bytes()]);
        assert_eq!((sent, outcome), (body.into_bytes(), Outcome::Unknown));
    }
}

#[test]
fn a_cut_stream_is_charged_at_least_what_it_delivered() {
    let counted = |api, events: &[Value]| match cut(api, &stream(events)) {
        Outcome::Used(usage) => (usage.input.map(|i| i.fresh), usage.output, usage.counted_output),
        other => panic!("{other:?}"),
    };
    assert_eq!(counted(Api::Chat, &[]), (None, 0, 0));
    assert_eq!(counted(Api::Chat, &vec![chat_chunk(" a"); 200]), (None, 0, 200));

    let mut anthropic = vec![anthropic_start()];
    anthropic.extend(vec![json!({"delta": {"text": " one two three four"}}); 50]);
    assert!(matches!(counted(Api::Messages, &anthropic), (Some(2000), 0, 200..220)));

    let reported = gemini_chunk(" a", json!({"promptTokenCount": 9, "candidatesTokenCount": 40}));
    assert_eq!(counted(Api::Gemini, &[reported, gemini_chunk(" b", json!({}))]), (Some(9), 40, 1));

    let repeated = [json!({"delta": " a"}), json!({"type": "done", "text": " a"})];
    assert_eq!(counted(Api::Responses, &repeated), (None, 0, 1));
}

#[test]
fn an_error_after_the_200_is_a_failure_unless_output_came_first() {
    let error = json!({"error": {"message": "overloaded"}});
    let bare = format!("{error:#}\n");
    let flat = stream(&[json!({"type": "error", "message": "m"})]);
    let failed = stream(&[json!({"response": {"error": {"code": "c"}, "usage": null}})]);
    for body in [stream(std::slice::from_ref(&error)), bare, flat, failed] {
        assert_eq!(whole(Api::Chat, EVENTS, &body), Outcome::Failed, "{body}");
    }
    let partial = Outcome::Used(Usage { counted_output: 1, ..Usage::default() });
    assert_eq!(whole(Api::Chat, EVENTS, &stream(&[chat_chunk(" a"), error])), partial);
}

#[test]
fn a_broken_event_does_not_spoil_the_next() {
    let body = format!("data: {{\"a\":[\"open\n\n{}", stream(&[json!({"usage": chat_usage()})]));
    assert_eq!(whole(Api::Chat, EVENTS, &body), used(2000, 8000, 0, 50));
}

#[test]
fn a_reply_that_is_a_compression_bomb_is_no_longer_read() {
    let bomb = encoded(&"x".repeat(12 << 20), "gzip");
    let (sent, outcome) = relay(reader(Api::Chat, EVENTS, "gzip", false), [&bomb[..]]);
    assert_eq!((sent == bomb, outcome), (true, Outcome::Unknown));
    assert!(reader(Api::Chat, EVENTS, "gzip", true).read(&bomb).is_err());
}

#[test]
fn damaged_streams_never_panic_or_depend_on_their_splits() {
    for seed in 0..2000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (api, events) = &streams()[random.usize(..4)];
        let mut body = stream(events).into_bytes();
        for _ in 0..random.usize(1..8) {
            let at = random.usize(..body.len());
            body[at] = *random.choice(b"{}[]\":,\\un\r\n\xff").unwrap();
        }
        let at_once = relay(reader(*api, EVENTS, "", true), [&body[..]]);
        let in_pieces = relay(reader(*api, EVENTS, "", true), body.chunks(random.usize(1..9)));
        assert_eq!(at_once, in_pieces, "seed {seed}");
    }
}
