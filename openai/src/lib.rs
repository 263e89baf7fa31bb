//! OpenAI's API, as far as the gateway must understand it. There is no I/O here, and no clock.
//!
//! A [`Request`] says what a call is. An [`Answer`] follows its token stream, and after a cut gives the request that
//! continues it, and makes one stream of both. [`check`] finds out whether an engine can be asked to continue.

mod answer;
pub mod check;
mod chunk;
mod events;
mod request;
mod seam;

pub use answer::{Answer, Break, Next};
pub use request::{Call, Obstacle, Request};
use serde_json::json;

/// An error as OpenAI's clients read it, in a response's body or in an event.
pub fn error_json(kind: &str, code: &str, message: &str) -> String {
    json!({"error": {"message": message, "type": kind, "param": null, "code": code}}).to_string()
}
