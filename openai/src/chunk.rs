//! The fields of a streamed chunk that matter for continuing it. They borrow from the event.

use std::borrow::Cow;

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::Obstacle;

#[derive(Deserialize)]
pub struct Chunk<'a> {
    #[serde(borrow, default)]
    pub choices: Vec<Choice<'a>>,
    #[serde(borrow)]
    pub usage: Option<&'a RawValue>,
    #[serde(borrow)]
    pub error: Option<&'a RawValue>,
}

#[derive(Deserialize)]
pub struct Choice<'a> {
    #[serde(default)]
    pub index: u32,
    #[serde(borrow)]
    text: Option<Text<'a>>,
    #[serde(borrow)]
    delta: Option<Delta<'a>>,
    #[serde(borrow)]
    finish_reason: Option<Text<'a>>,
}

/// serde borrows a `Cow` only when it is a field by itself.
#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

#[derive(Deserialize)]
struct Delta<'a> {
    #[serde(borrow)]
    content: Option<Text<'a>>,
    #[serde(borrow)]
    tool_calls: Option<&'a RawValue>,
    #[serde(borrow)]
    function_call: Option<&'a RawValue>,
    #[serde(borrow)]
    reasoning: Option<&'a RawValue>,
    #[serde(borrow)]
    reasoning_content: Option<&'a RawValue>,
    #[serde(borrow)]
    refusal: Option<&'a RawValue>,
    #[serde(borrow)]
    audio: Option<&'a RawValue>,
}

#[derive(Clone, Copy, Deserialize)]
pub struct Usage {
    pub prompt_tokens: u64,
    pub completion_tokens: u64,
}

/// Engines and clients write an absent value in any of these ways.
pub fn is_set(value: Option<&RawValue>) -> bool {
    value.is_some_and(|value| !matches!(value.get(), "null" | "false" | "\"\"" | "[]" | "{}"))
}

impl Chunk<'_> {
    pub fn usage(&self) -> Option<Usage> {
        serde_json::from_str(self.usage?.get()).ok()
    }
}

impl Choice<'_> {
    pub fn text(&self) -> &str {
        let content = self.delta.as_ref().and_then(|delta| delta.content.as_ref());
        content.or(self.text.as_ref()).map_or("", |text| &text.0)
    }

    /// `None` while the choice goes on.
    pub fn finish_reason(&self) -> Option<&str> {
        let reason = self.finish_reason.as_ref().map(|text| &*text.0);
        reason.filter(|reason| !reason.is_empty())
    }

    /// What the choice holds beside plain text.
    pub fn obstacle(&self) -> Option<Obstacle> {
        let delta = self.delta.as_ref()?;
        if is_set(delta.tool_calls) || is_set(delta.function_call) {
            Some(Obstacle::Tools)
        } else if is_set(delta.reasoning) || is_set(delta.reasoning_content) {
            Some(Obstacle::Reasoning)
        } else if is_set(delta.refusal) || is_set(delta.audio) {
            Some(Obstacle::NotPlainText)
        } else {
            None
        }
    }
}
