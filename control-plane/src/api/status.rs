//! The gRPC status of each error. INVALID_ARGUMENT carries a `google.rpc.BadRequest` that names each field.

use rayfleet_resources::Problem;
use tonic::{Code, Status};
use tonic_types::{ErrorDetails, FieldViolation, StatusExt};

use crate::error::Error;

/// A status travels in headers, and clients commonly refuse more than 8 KiB of those. The message is there twice.
const MAX_MESSAGE_BYTES: usize = 1500;
const MAX_VIOLATION_BYTES: usize = 1500;

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        match error {
            Error::Invalid { message, fields } => bad_request(&message, &fields),
            Error::NotFound(message) => Self::not_found(message),
            Error::AlreadyExists(message) => Self::already_exists(message),
            Error::Conflict(message) => Self::aborted(message),
            Error::Precondition(message) => Self::failed_precondition(message),
            Error::LimitReached(message) => Self::resource_exhausted(message),
            Error::Unauthenticated(message) => Self::unauthenticated(message),
            Error::Forbidden(message) => Self::permission_denied(message),
            Error::Unavailable(message) => Self::unavailable(message),
            Error::Internal(message) => Self::internal(message),
        }
    }
}

fn truncate(text: &str, bytes: usize) -> &str {
    &text[..text.floor_char_boundary(bytes)]
}

fn bad_request(message: &str, fields: &[Problem]) -> Status {
    let message = truncate(message, MAX_MESSAGE_BYTES);
    if fields.is_empty() {
        return Status::invalid_argument(message);
    }
    let mut violations = Vec::new();
    let mut bytes = 0;
    for Problem { field, cause } in fields {
        let violation = FieldViolation::new(truncate(field, 250), truncate(cause, 500));
        bytes += violation.field.len() + violation.description.len();
        if bytes > MAX_VIOLATION_BYTES {
            break;
        }
        violations.push(violation);
    }
    let details = ErrorDetails::with_bad_request(violations);
    Status::with_error_details(Code::InvalidArgument, message, details)
}

/// A message that starts with `FIELD: ` is about that field.
pub fn invalid(message: impl ToString) -> Status {
    Error::invalid_field(message).into()
}

pub fn internal(error: impl ToString) -> Status {
    Status::internal(error.to_string())
}
