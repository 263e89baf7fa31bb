//! Validation errors, each with the path of its field.

use std::fmt;

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::Unknown;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{field}{}{cause}", if field.is_empty() { "" } else { ": " })]
pub struct Problem {
    /// A path such as `spec.placement.prefer[1]`.
    pub field: String,
    pub cause: String,
}

impl Problem {
    pub fn new(field: impl Into<String>, cause: impl fmt::Display) -> Self {
        Self {
            field: field.into(),
            cause: cause.to_string(),
        }
    }

    /// Prefixes the field's path with `parent`.
    pub fn under(self, parent: &str) -> Self {
        let separator = if parent.is_empty() || self.field.is_empty() {
            ""
        } else {
            "."
        };
        Self {
            field: format!("{parent}{separator}{}", self.field),
            cause: self.cause,
        }
    }
}

/// All the validation errors of a spec, so that its author need not find them one run at a time.
#[derive(Clone, Debug, Default, PartialEq, Eq, thiserror::Error)]
#[error("{}", .0.iter().map(Problem::to_string).collect::<Vec<_>>().join("; "))]
pub struct Problems(pub Vec<Problem>);

impl From<Problem> for Problems {
    fn from(problem: Problem) -> Self {
        Self(vec![problem])
    }
}

impl Problems {
    pub fn add(&mut self, field: impl Into<String>, cause: impl fmt::Display) {
        self.0.push(Problem::new(field, cause));
    }

    pub fn require(&mut self, is_valid: bool, field: impl Into<String>, cause: impl fmt::Display) {
        if !is_valid {
            self.add(field, cause);
        }
    }

    pub fn check(&mut self, field: impl Into<String>, result: Result<(), impl fmt::Display>) {
        if let Err(cause) = result {
            self.add(field, cause);
        }
    }

    /// Returns the value of `result`, or records its error under `parent` and returns `None`.
    pub fn keep<T>(&mut self, parent: &str, result: Result<T, Problem>) -> Option<T> {
        result.map_err(|problem| self.0.push(problem.under(parent))).ok()
    }

    pub fn nest(&mut self, parent: &str, inner: Self) {
        self.0.extend(inner.0.into_iter().map(|problem| problem.under(parent)));
    }

    /// Records an error for each unknown field, so that none is silently dropped.
    pub fn refuse_unknown(&mut self, parent: &str, fields: &Unknown) {
        for name in fields.keys() {
            self.0
                .push(Problem::new(name, "is unknown, or not supported by this version").under(parent));
        }
    }

    pub fn into_result(self) -> Result<(), Self> {
        if self.0.is_empty() { Ok(()) } else { Err(self) }
    }
}

/// Deserializes a value. The error names the field that does not fit.
pub fn parse<T: DeserializeOwned>(value: &Value) -> Result<T, Problem> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        let path = error.path().to_string();
        Problem::new(if path == "." { String::new() } else { path }, error.inner())
    })
}
