//! What a call asks for, and the request that continues its answer.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};

use crate::chunk::is_set;

/// So much of a text completion's prompt stands for its prefix.
const PREFIX_BYTES: usize = 256;
/// In the order in which they win over each other.
const TOKEN_LIMITS: [&str; 3] = ["n_predict", "max_completion_tokens", "max_tokens"];
const TOOL_FIELDS: [&str; 2] = ["tools", "functions"];
const STRUCTURE_FIELDS: [&str; 8] = [
    "structured_outputs",
    "structural_tag",
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
    "json_schema",
    "grammar",
];
/// With any of these, the text so far is not simply the start of the answer.
const NOT_PLAIN_FIELDS: [&str; 8] = [
    "echo",
    "suffix",
    "audio",
    "logprobs",
    "prompt_logprobs",
    "return_token_ids",
    "include_stop_str_in_output",
    "continue_final_message",
];

/// The calls that compute an answer and change nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    Chat,
    Completion,
    Embedding,
}

impl Call {
    /// For the path of a POST, which may start with an application's route prefix.
    pub fn of(path: &str) -> Option<Self> {
        if path.ends_with("/chat/completions") {
            Some(Self::Chat)
        } else if path.ends_with("/completions") {
            Some(Self::Completion)
        } else if path.ends_with("/embeddings") {
            Some(Self::Embedding)
        } else {
            None
        }
    }
}

/// Why an answer cannot be continued from its text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Obstacle {
    #[error("the service does not have traffic.openAI.resumeStreams")]
    NotEnabled,
    #[error("its engine has not been shown to continue an answer")]
    Engine,
    #[error("no other copy is known to run the revision that began it")]
    Revision,
    #[error("it may call tools")]
    Tools,
    #[error("it is structured output")]
    Structure,
    #[error("it has reasoning")]
    Reasoning,
    #[error("it has several choices")]
    Choices,
    #[error("it is more than the plain text that follows a prompt")]
    NotPlainText,
    #[error("a text completion needs max_tokens, whose default differs between engines")]
    NoTokenLimit,
    #[error("the request is stored")]
    Stored,
    #[error("the service has used its share of the gateway's memory")]
    Memory,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default)]
pub(crate) struct StreamOptions {
    pub include_usage: Option<bool>,
    pub continuous_usage_stats: Option<bool>,
}

#[derive(Deserialize)]
struct Message<'a> {
    #[serde(default)]
    role: String,
    #[serde(borrow)]
    content: Option<&'a RawValue>,
}

/// A JSON body. Values stay as the client wrote them, since the order of their keys can reach the prompt.
pub struct Request<'a> {
    fields: BTreeMap<String, &'a RawValue>,
}

impl<'a> Request<'a> {
    /// `None` unless the body is a JSON object.
    pub fn parse(body: &'a [u8]) -> Option<Self> {
        let fields = serde_json::from_slice(body).ok()?;
        Some(Self { fields })
    }

    fn get<T: Deserialize<'a>>(&self, name: &str) -> Option<T> {
        serde_json::from_str(self.fields.get(name)?.get()).ok()
    }

    fn has(&self, name: &str) -> bool {
        is_set(self.fields.get(name).copied())
    }

    pub fn model(&self) -> Option<String> {
        self.get("model")
    }

    pub fn is_stream(&self) -> bool {
        self.get("stream") == Some(true)
    }

    pub fn is_stored(&self) -> bool {
        self.has("store")
    }

    pub(crate) fn stream_options(&self) -> StreamOptions {
        self.get("stream_options").unwrap_or_default()
    }

    /// How many choices a whole answer has.
    pub(crate) fn choices(&self) -> usize {
        let prompts = match self.get::<Vec<&RawValue>>("prompt") {
            // A list of numbers is one prompt, as tokens.
            Some(items) if items.first().is_some_and(|it| it.get().starts_with(['"', '['])) => items.len(),
            _ => 1,
        };
        self.get::<usize>("n").unwrap_or(1).max(1).saturating_mul(prompts)
    }

    pub(crate) fn token_limit(&self) -> Option<u64> {
        TOKEN_LIMITS.iter().find_map(|name| self.get(name))
    }

    fn messages(&self) -> Vec<Message<'a>> {
        self.get("messages").unwrap_or_default()
    }

    /// What the requests of one conversation start with: the messages through the user's first, or the start of a prompt.
    pub fn prefix(&self) -> Vec<u8> {
        if let Some(prompt) = self.fields.get("prompt") {
            return prompt.get().bytes().take(PREFIX_BYTES).collect();
        }
        let mut prefix = Vec::new();
        for message in self.messages() {
            prefix.extend(message.content.map_or("", RawValue::get).bytes());
            if message.role == "user" {
                break;
            }
        }
        prefix
    }

    /// `None` if the answer can be continued, for all that the request shows.
    pub fn obstacle(&self, call: Call) -> Option<Obstacle> {
        let has_any = |names: &[&str]| names.iter().any(|name| self.has(name));
        let has_format =
            self.has("response_format") && self.get::<Value>("response_format") != Some(json!({"type": "text"}));
        let has_prompt = match call {
            Call::Chat => self.messages().last().is_some_and(|last| last.role != "assistant"),
            Call::Completion => self.fields.get("prompt").is_some_and(|it| it.get().starts_with('"')),
            Call::Embedding => false,
        };
        if self.is_stored() {
            Some(Obstacle::Stored)
        } else if has_any(&TOOL_FIELDS) {
            Some(Obstacle::Tools)
        } else if has_format || has_any(&STRUCTURE_FIELDS) {
            Some(Obstacle::Structure)
        } else if self.choices() > 1 || self.get("best_of") > Some(1) || self.has("use_beam_search") {
            Some(Obstacle::Choices)
        } else if !has_prompt || has_any(&NOT_PLAIN_FIELDS) {
            Some(Obstacle::NotPlainText)
        } else if call == Call::Completion && self.token_limit().is_none() {
            Some(Obstacle::NoTokenLimit)
        } else {
            None
        }
    }

    /// The request for what follows `text`, which has `tokens`. With no text it is the request itself. Either way it asks
    /// for the count of tokens with each chunk, which vLLM gives.
    pub fn continued(&self, call: Call, text: &str, tokens: u64) -> Vec<u8> {
        let mut changed = BTreeMap::new();
        if self.is_stream() {
            let options = json!({"include_usage": true, "continuous_usage_stats": true});
            changed.insert("stream_options", options.to_string());
        }
        if !text.is_empty() {
            for name in TOKEN_LIMITS.into_iter().chain(["min_tokens"]) {
                changed.extend(
                    self.get(name)
                        .map(|limit: u64| (name, limit.saturating_sub(tokens).to_string())),
                );
            }
            let text = Value::from(text).to_string();
            let raw = |name| self.fields.get(name).map_or("", |value| value.get());
            if call == Call::Chat {
                let earlier = raw("messages").strip_suffix(']').unwrap_or_default();
                changed.insert(
                    "messages",
                    format!(r#"{earlier},{{"role":"assistant","content":{text}}}]"#),
                );
                changed.insert("continue_final_message", "true".to_owned());
                changed.insert("add_generation_prompt", "false".to_owned());
            } else {
                let earlier = raw("prompt").strip_suffix('"').unwrap_or_default();
                changed.insert("prompt", format!("{earlier}{}", &text[1..]));
            }
        }
        let mut all: BTreeMap<_, _> = self
            .fields
            .iter()
            .map(|(name, value)| (name.as_str(), value.get()))
            .collect();
        all.extend(changed.iter().map(|(name, value)| (*name, value.as_str())));
        let fields: Vec<_> = all
            .into_iter()
            .map(|(name, value)| format!("{}:{value}", Value::from(name)))
            .collect();
        format!("{{{}}}", fields.join(",")).into_bytes()
    }
}
