//! A scripted engine, in which one character is one token. It tells one story, from wherever it is asked to go on.

use rand::{Rng, rngs::StdRng};
use serde_json::{Value, json};

pub const PROMPT: &str = "Tell me a \"story\".";

pub struct Engine {
    pub story: String,
    /// As vLLM does when it is asked to. Only then may a chunk hold several tokens, since nothing else shows their number.
    pub counts_each_chunk: bool,
    pub line_end: &'static str,
}

impl Engine {
    /// The whole stream that answers a request. `id` is that of the copy.
    pub fn stream(&self, body: &[u8], id: u32, random: &mut StdRng) -> Vec<u8> {
        let request: Value = serde_json::from_slice(body).expect("a well-formed request");
        let is_chat = request["prompt"].is_null();
        let said = said_so_far(&request);
        let rest = self
            .story
            .strip_prefix(said)
            .expect("the text so far is the story's start");
        let limit = request["max_tokens"]
            .as_u64()
            .map_or(usize::MAX, |limit| limit as usize);
        assert!(limit > 0, "engines refuse a limit of 0");
        let rest = request["stop"]
            .as_str()
            .map_or(rest, |stop| rest.split(stop).next().expect("a well-formed request"));
        let tokens: Vec<_> = rest.chars().take(limit).collect();

        let usage = |completion: usize| {
            let prompt = PROMPT.chars().count() + said.chars().count();
            json!({"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion})
        };
        let options = &request["stream_options"];
        let counts = self.counts_each_chunk && options["continuous_usage_stats"] == true;
        let mut events = Vec::new();
        let mut send = |choices: Value, usage: Option<Value>| {
            let chunk = json!({"id": format!("copy-{id}"), "created": id, "choices": choices, "usage": usage});
            events.push(chunk.to_string());
        };
        let choice = |text: &str, finish: Option<&str>| match is_chat {
            true => json!([{"index": 0, "delta": {"content": text}, "finish_reason": finish}]),
            false => json!([{"index": 0, "text": text, "finish_reason": finish}]),
        };
        if is_chat {
            send(
                json!([{"index": 0, "delta": {"role": "assistant", "content": ""}}]),
                counts.then(|| usage(0)),
            );
        }
        let mut sent = 0;
        while sent < tokens.len() {
            let count = if self.counts_each_chunk {
                random.random_range(1..=4)
            } else {
                1
            };
            let text: String = tokens[sent..].iter().take(count).collect();
            sent += text.chars().count();
            send(choice(&text, None), counts.then(|| usage(sent)));
        }
        let reason = if tokens.len() == limit { "length" } else { "stop" };
        send(choice("", Some(reason)), counts.then(|| usage(sent)));
        if options["include_usage"] == true {
            send(json!([]), Some(usage(sent)));
        }
        events.push("[DONE]".to_owned());
        let framed = events.iter().map(|data| format!("data: {data}{0}{0}", self.line_end));
        framed.collect::<String>().into_bytes()
    }
}

fn said_so_far(request: &Value) -> &str {
    if let Some(prompt) = request["prompt"].as_str() {
        return prompt.strip_prefix(PROMPT).expect("a well-formed request");
    }
    let last = request["messages"]
        .as_array()
        .expect("a well-formed request")
        .last()
        .expect("a request has messages");
    if last["role"] != "assistant" {
        return "";
    }
    assert!(request["continue_final_message"] == true && request["add_generation_prompt"] == false);
    // As many chat templates do.
    last["content"].as_str().expect("a well-formed request").trim_end()
}
