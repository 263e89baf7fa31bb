//! Why a call was refused. `api/status.rs` gives each kind its gRPC code.

use rayfleet_resources::{Problem, Problems, manifest, names::ObjectKey};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    /// The request itself is wrong. `fields` names the wrong fields, where they are known.
    #[error("{message}")]
    Invalid { message: String, fields: Vec<Problem> },
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    AlreadyExists(String),
    /// Another caller or a newer session came first.
    #[error("{0}")]
    Conflict(String),
    /// The fleet's present state does not allow the request.
    #[error("{0}")]
    Precondition(String),
    #[error("{0}")]
    LimitReached(String),
    #[error("{0}")]
    Unauthenticated(String),
    #[error("{0}")]
    Forbidden(String),
    /// The request may succeed later, or at another replica.
    #[error("{0}")]
    Unavailable(String),
    #[error("{0}")]
    Internal(String),
}

impl Error {
    /// A message that starts with `FIELD: ` is about that field.
    pub fn invalid_field(message: impl ToString) -> Self {
        let message = message.to_string();
        let fields = match message.split_once(": ") {
            Some((field, cause)) if !field.contains(' ') => vec![Problem::new(field, cause)],
            _ => Vec::new(),
        };
        Self::Invalid { message, fields }
    }

    /// For a mistake that is in no single field of the request.
    pub fn invalid(message: String) -> Self {
        Self::Invalid {
            message,
            fields: Vec::new(),
        }
    }

    pub fn no_service(key: &ObjectKey) -> Self {
        Self::NotFound(format!("there is no service {key}"))
    }

    pub fn no_member(name: &str) -> Self {
        Self::NotFound(format!("there is no member {name:?}"))
    }

    pub fn frozen() -> Self {
        Self::Precondition("the fleet is frozen: unfreeze it first".into())
    }
}

impl From<Problems> for Error {
    fn from(problems: Problems) -> Self {
        Self::Invalid {
            message: problems.to_string(),
            fields: problems.0,
        }
    }
}

impl From<Problem> for Error {
    fn from(problem: Problem) -> Self {
        Problems::from(problem).into()
    }
}

impl From<manifest::Invalid> for Error {
    fn from(invalid: manifest::Invalid) -> Self {
        let fields = invalid
            .0
            .iter()
            .map(|error| Problem::new(&error.field, error))
            .collect();
        Self::Invalid {
            message: invalid.to_string(),
            fields,
        }
    }
}

impl From<crate::store::Error> for Error {
    fn from(error: crate::store::Error) -> Self {
        Self::Unavailable(error.to_string())
    }
}
