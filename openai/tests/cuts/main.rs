//! Streams that are cut at every byte.

mod engine;

use std::collections::BTreeSet;

use rand::{Rng, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use rayfleet_openai::{Answer, Break, Call, Next, Obstacle, Request};
use serde_json::{Value, json};

use crate::engine::{Engine, PROMPT};

const WORDS: [&str; 10] = ["a", " ", " ", "\n\n", "fox", "é", "日本", "🦊", "\"", "EN"];

/// What a client makes of a stream.
#[derive(Debug, Default, PartialEq)]
struct Seen {
    text: String,
    ids: BTreeSet<String>,
    roles: usize,
    finishes: Vec<String>,
    usages: Vec<Value>,
    is_done: bool,
}

fn read(stream: &[u8]) -> Seen {
    let mut seen = Seen::default();
    for line in str::from_utf8(stream)
        .expect("whole characters")
        .lines()
        .filter(|line| !line.is_empty())
    {
        assert!(!seen.is_done);
        let data = line.strip_prefix("data: ").expect("an event");
        if data == "[DONE]" {
            seen.is_done = true;
            continue;
        }
        let chunk: Value = serde_json::from_str(data).expect("JSON");
        let choice = &chunk["choices"][0];
        seen.ids.insert(format!("{} {}", chunk["id"], chunk["created"]));
        seen.text += choice["delta"]["content"]
            .as_str()
            .or(choice["text"].as_str())
            .unwrap_or_default();
        seen.roles += usize::from(choice["delta"]["role"].is_string());
        seen.finishes
            .extend(choice["finish_reason"].as_str().map(str::to_owned));
        seen.usages
            .extend(chunk["usage"].is_object().then(|| chunk["usage"].clone()));
    }
    seen
}

/// The stream that a client gets when the first copies die after so many bytes.
fn relay(engine: &Engine, call: Call, body: &[u8], cuts: &[usize], random: &mut StdRng) -> Vec<u8> {
    let request = Request::parse(body).expect("a request");
    let mut answer = Answer::new(call, &request, request.obstacle(call));
    let mut sent = request.continued(call, "", 0);
    let mut out = Vec::new();
    for (id, cut) in (0..).zip(cuts.iter().copied().chain([usize::MAX])) {
        let stream = engine.stream(&sent, id, random);
        for part in stream[..cut.min(stream.len())].chunks(random.random_range(1..300)) {
            answer.receive(part, &mut out).expect("a sound stream");
        }
        if answer.has_ended() {
            break;
        }
        match answer.next(&request, &mut out).expect("no obstacle") {
            Next::Send(body) => sent = body,
            Next::SendAgain => unreachable!("the request asks for usage now"),
            Next::Ended => break,
        }
    }
    out
}

fn random_case(random: &mut StdRng) -> (Engine, Call, Value) {
    let mut story: String = (0..8).map(|_| *WORDS.choose(random).expect("a choice")).collect();
    story += "END and more";
    let engine = Engine {
        story,
        counts_each_chunk: random.random(),
        line_end: ["\n", "\r\n"].choose(random).expect("a choice"),
    };
    let (call, mut body) = if random.random() {
        (Call::Chat, json!({"messages": [{"role": "user", "content": PROMPT}]}))
    } else {
        (Call::Completion, json!({"prompt": PROMPT, "max_tokens": 1000}))
    };
    body["stream"] = true.into();
    body["stop"] = "END".into();
    if random.random() {
        body["stream_options"] = json!({"include_usage": true});
    }
    if random.random() {
        body["max_tokens"] = random.random_range(1..10).into();
    }
    (engine, call, body)
}

#[test]
fn a_stream_that_is_cut_at_any_byte_and_again_reads_like_an_uncut_one() {
    for seed in 0..24 {
        let random = &mut StdRng::seed_from_u64(seed);
        let (engine, call, body) = random_case(random);
        let bytes = body.to_string().into_bytes();
        let uncut = engine.stream(&bytes, 0, random);
        let expected = read(&uncut);
        assert_eq!(
            read(&relay(&engine, call, &bytes, &[], random)),
            expected,
            "seed {seed}"
        );
        for cut in 0..uncut.len() {
            let cuts = [cut, random.random_range(0..uncut.len() * 2)];
            let seen = read(&relay(&engine, call, &bytes, &cuts, random));
            let context = format!("seed {seed}, cuts {cuts:?}, {body}, {:?}", engine.story);
            assert!(
                seen.ids.len() == 1 && seen.roles == expected.roles && seen.is_done,
                "{context}"
            );
            // Nothing tells how many of a chunk's tokens are the white space at its end, so those may count twice
            // towards the limit.
            if engine.counts_each_chunk && seen.finishes == ["length"] {
                let limit = body["max_tokens"].as_u64().unwrap() as usize;
                let blanks = seen.text.matches(char::is_whitespace).count();
                let tokens = seen.text.chars().count();
                assert!(
                    expected.text.starts_with(&seen.text) && tokens + blanks >= limit,
                    "{context}"
                );
                assert!(
                    seen.usages.iter().all(|usage| usage["completion_tokens"] == tokens),
                    "{context}"
                );
                continue;
            }
            assert_eq!(
                (&seen.text, &seen.finishes),
                (&expected.text, &expected.finishes),
                "{context}"
            );
            // An engine that counts only at the end may have died just before it did.
            if engine.counts_each_chunk || !seen.usages.is_empty() {
                assert_eq!(seen.usages, expected.usages, "{context}");
            }
        }
    }
}

fn chat(extra: &Value) -> Vec<u8> {
    let mut body = json!({"stream": true, "messages": [{"role": "user", "content": PROMPT}]});
    for (name, value) in extra.as_object().into_iter().flatten() {
        body[name] = value.clone();
    }
    body.to_string().into_bytes()
}

fn event(choice: Value) -> String {
    format!("data: {}\n\n", json!({"id": "a", "choices": [choice]}))
}

#[test]
fn what_is_more_than_text_passes_unchanged_and_is_sent_again_only_before_it_has_begun() {
    let text = json!({"delta": {"content": "{"}});
    let tool_call = json!({"delta": {"tool_calls": [{"index": 0, "function": {"arguments": "{"}}]}});
    for (extra, choice, obstacle) in [
        (
            json!({"tools": [{"type": "function"}]}),
            tool_call.clone(),
            Obstacle::Tools,
        ),
        (
            json!({"response_format": {"type": "json_schema"}}),
            text.clone(),
            Obstacle::Structure,
        ),
        (json!({"guided_regex": "a+"}), text.clone(), Obstacle::Structure),
        (
            json!({"n": 2}),
            json!({"delta": {"content": "a"}, "finish_reason": "stop"}),
            Obstacle::Choices,
        ),
        (json!({"logprobs": true}), text, Obstacle::NotPlainText),
        (json!({}), tool_call, Obstacle::Tools),
        (json!({}), json!({"delta": {"reasoning": "Hm"}}), Obstacle::Reasoning),
        (
            json!({}),
            json!({"delta": {"reasoning_content": "Hm"}}),
            Obstacle::Reasoning,
        ),
        (json!({}), json!({"delta": {"content": "<think>"}}), Obstacle::Reasoning),
    ] {
        let body = chat(&extra);
        let request = Request::parse(&body).unwrap();
        let stream = event(json!({"delta": {"role": "assistant"}})) + &event(choice);
        for cut in 0..=stream.len() {
            let mut answer = Answer::new(Call::Chat, &request, request.obstacle(Call::Chat));
            let mut out = Vec::new();
            answer.receive(&stream.as_bytes()[..cut], &mut out).unwrap();
            let refusal = answer.next(&request, &mut out).err();
            if cut < stream.len() {
                assert!(out.is_empty() && refusal.is_none(), "{extra} {cut}");
            } else {
                assert_eq!((&out[..], refusal), (stream.as_bytes(), Some(obstacle)), "{extra}");
            }
        }
    }
}

#[test]
fn no_broken_stream_looks_complete() {
    let body = chat(&json!({}));
    let request = Request::parse(&body).unwrap();
    let start = event(json!({"delta": {"content": "Once"}}));
    let error = |code: u16| json!({"error": {"code": code}}).to_string();
    let engine_error = |code, blames_request| Break::Error {
        data: error(code),
        blames_request,
    };
    for (rest, expected) in [
        ("data: [DONE]\n\n".to_owned(), Break::Unfinished),
        (event(json!({"delta": {}, "finish_reason": "abort"})), Break::Unfinished),
        (
            format!("data: {}\n\ndata: [DONE]\n\n", error(500)),
            engine_error(500, false),
        ),
        (format!("data: {}\n\n", error(400)), engine_error(400, true)),
        ("x".repeat(2 << 20), Break::Malformed),
    ] {
        let mut answer = Answer::new(Call::Chat, &request, None);
        let mut out = Vec::new();
        assert_eq!(
            answer.receive((start.clone() + &rest).as_bytes(), &mut out),
            Err(expected)
        );
        assert_eq!(out, start.as_bytes());
    }
}

#[test]
fn a_continuation_that_turns_into_reasoning_reaches_no_client() {
    let body = chat(&json!({}));
    let request = Request::parse(&body).unwrap();
    let mut answer = Answer::new(Call::Chat, &request, None);
    answer
        .receive(event(json!({"delta": {"content": "Once"}})).as_bytes(), &mut Vec::new())
        .unwrap();
    let mut out = Vec::new();
    assert!(matches!(answer.next(&request, &mut out), Ok(Next::Send(_))));
    let reasoning = event(json!({"delta": {"reasoning": " upon"}}));
    assert_eq!(answer.receive(reasoning.as_bytes(), &mut out), Err(Break::Malformed));
    assert!(out.is_empty() && answer.next(&request, &mut out).is_err());
}
