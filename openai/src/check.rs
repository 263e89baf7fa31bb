//! Finds out whether an engine continues a last assistant message, or starts a new answer after it.
//!
//! It goes by the count of tokens, so it does not matter what the model says, or whether it would say the same twice. An
//! engine that continues has a prompt that is longer by just the text. Any other adds the markers of a new turn.

use serde_json::json;

use crate::{
    Call, Request,
    chunk::{Chunk, Usage},
    events::{self, EventSplitter},
};

const TOKENS: u64 = 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Continues,
    StartsAfresh,
}

pub struct Reply {
    text: String,
    usage: Usage,
}

impl Reply {
    /// `None` unless the body is a token stream with usage.
    pub fn parse(body: &[u8]) -> Option<Self> {
        let mut splitter = EventSplitter::default();
        splitter.push(body);
        let mut text = String::new();
        let mut usage = None;
        while let Some(event) = splitter.next_event() {
            let data = events::data(&event).unwrap_or_default();
            if let Ok(chunk) = serde_json::from_slice::<Chunk<'_>>(&data) {
                text.extend(chunk.choices.first().map(|choice| choice.text()));
                usage = chunk.usage().or(usage);
            }
        }
        Some(Self { text, usage: usage? })
    }
}

/// It asks for a stream, as a user's request does. llama.cpp, for one, continues differently without.
pub fn first_request(model: Option<&str>) -> Vec<u8> {
    let message = json!({"role": "user", "content": "Tell me a long story about a lighthouse, in one paragraph."});
    let mut request = json!({"messages": [message], "max_tokens": TOKENS, "temperature": 0, "stream": true});
    request["stream_options"] = json!({"include_usage": true, "continuous_usage_stats": true});
    if let Some(model) = model {
        request["model"] = model.into();
    }
    request.to_string().into_bytes()
}

/// `None` if the first reply has too little text to continue, as when it was all reasoning.
pub fn second_request(first_request: &[u8], first: &Reply) -> Option<Vec<u8>> {
    if first.text.trim().is_empty() || first.usage.completion_tokens < TOKENS {
        return None;
    }
    Some(Request::parse(first_request)?.continued(Call::Chat, first.text.trim_end(), 0))
}

pub fn judge(first: &Reply, second: &Reply) -> Verdict {
    let added = second.usage.prompt_tokens.saturating_sub(first.usage.prompt_tokens);
    let generated = first.usage.completion_tokens;
    // Text may be split into fewer tokens than the model made of it, and its white space was trimmed.
    let is_only_the_text = (generated / 2..=generated.saturating_add(1)).contains(&added);
    let is_repeated = second.text.trim_start().starts_with(first.text.trim());
    if is_only_the_text && !is_repeated {
        Verdict::Continues
    } else {
        Verdict::StartsAfresh
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reply(text: &str, prompt_tokens: u64) -> Reply {
        let usage = json!({"prompt_tokens": prompt_tokens, "completion_tokens": TOKENS});
        let chunk = json!({"choices": [{"delta": {"content": text}}]});
        let body = format!("data: {chunk}\n\ndata: {}\n\ndata: [DONE]\n\n", json!({"usage": usage}));
        Reply::parse(body.as_bytes()).unwrap()
    }

    #[test]
    fn a_new_turn_a_dropped_message_and_an_echo_are_all_found_out() {
        let first = reply("Once upon a time", 30);
        for (second, verdict) in [
            (reply(" there was", 42), Verdict::Continues),
            (reply(" there was", 41), Verdict::Continues),
            (reply("In a far land", 47), Verdict::StartsAfresh),
            (reply("In a far land", 30), Verdict::StartsAfresh),
            (reply("Once upon a time there was", 42), Verdict::StartsAfresh),
        ] {
            assert_eq!(judge(&first, &second), verdict, "{}", second.text);
        }
        assert!(second_request(&first_request(None), &reply("", 30)).is_none());
    }
}
