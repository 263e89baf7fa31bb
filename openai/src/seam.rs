//! Makes the chunks of a continuation look like more of the first answer.

use serde_json::{Map, Value, json};

use crate::{Call, chunk::Usage};

/// The fields that are the same in every chunk of one answer.
#[derive(Clone, Default)]
pub struct Envelope(Map<String, Value>);

impl Envelope {
    pub fn of(chunk: &[u8]) -> Self {
        let mut fields: Map<String, Value> = serde_json::from_slice(chunk).unwrap_or_default();
        fields.retain(|name, _| matches!(name.as_str(), "id" | "object" | "created" | "model"));
        Self(fields)
    }

    pub fn put_on(&self, chunk: &mut Map<String, Value>) {
        chunk.extend(self.0.clone());
    }

    pub fn usage_chunk(&self, usage: Usage) -> Value {
        let mut chunk = Value::Object(self.0.clone());
        chunk["choices"] = json!([]);
        chunk["usage"] = usage_json(usage);
        chunk
    }

    /// For an answer that was cut just as it reached its limit.
    pub fn length_chunk(&self, call: Call) -> Value {
        let mut chunk = Value::Object(self.0.clone());
        chunk["choices"] = match call {
            Call::Chat => json!([{"index": 0, "delta": {}, "finish_reason": "length"}]),
            _ => json!([{"index": 0, "text": "", "finish_reason": "length"}]),
        };
        chunk
    }
}

/// The details of a continuation's usage would describe another request, and are left out.
pub fn usage_json(usage: Usage) -> Value {
    json!({
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens.saturating_add(usage.completion_tokens),
    })
}

/// Where a continuation joins what the client has had.
pub struct Seam {
    /// Those of the text that the continuation was given.
    pub tokens: u64,
    /// Many chat templates trim the last message. So it is sent without the white space at its end, and as many characters
    /// of white space are dropped from the start of the continuation.
    pub blanks: usize,
}

impl Seam {
    pub fn mend<'a>(&mut self, mut text: &'a str) -> &'a str {
        while self.blanks > 0 && !text.is_empty() {
            match text.strip_prefix(char::is_whitespace) {
                Some(rest) => {
                    text = rest;
                    self.blanks -= 1;
                }
                None => self.blanks = 0,
            }
        }
        text
    }

    /// The engine counts the text so far as prompt. If the true prompt's length is known, that shows the text's own.
    pub fn correct(&mut self, usage: Usage, prompt_tokens: Option<u64>) -> Usage {
        if let Some(prompt_tokens) = prompt_tokens {
            self.tokens = usage.prompt_tokens.saturating_sub(prompt_tokens);
        }
        Usage {
            prompt_tokens: usage.prompt_tokens.saturating_sub(self.tokens),
            completion_tokens: usage.completion_tokens.saturating_add(self.tokens),
        }
    }
}

/// Gives a chunk's one choice this text, and takes away the role, which the client has had.
pub fn set_text(chunk: &mut Map<String, Value>, text: &str) {
    let Some(Value::Object(choice)) = chunk.get_mut("choices").and_then(|choices| choices.get_mut(0)) else {
        return;
    };
    let (holder, field) = match choice.get_mut("delta") {
        Some(Value::Object(delta)) => (delta, "content"),
        _ => (choice, "text"),
    };
    holder.remove("role");
    if holder.get(field).is_some_and(Value::is_string) {
        holder.insert(field.to_owned(), text.into());
    }
}
