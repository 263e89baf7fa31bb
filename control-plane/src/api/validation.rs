//! INVALID_ARGUMENT, with a `google.rpc.BadRequest` that names each field.

use rayfleet_resources::{Problems, manifest::Invalid};
use tonic::{Code, Status};
use tonic_types::{ErrorDetails, FieldViolation, StatusExt};

/// A status travels in headers, and clients commonly refuse more than 8 KiB of those. The message is there twice.
const MAX_MESSAGE_BYTES: usize = 1500;
const MAX_VIOLATION_BYTES: usize = 1500;

fn cut(text: &str, bytes: usize) -> &str {
    &text[..text.floor_char_boundary(bytes)]
}

fn with_details(message: &str, fields: impl IntoIterator<Item = (String, String)>) -> Status {
    let mut bytes = 0;
    let violations = fields.into_iter().map(|(field, cause)| FieldViolation::new(cut(&field, 250), cut(&cause, 500)));
    let violations = violations.take_while(|it| {
        bytes += it.field.len() + it.description.len();
        bytes <= MAX_VIOLATION_BYTES
    });
    let details = ErrorDetails::with_bad_request(violations.collect::<Vec<_>>());
    Status::with_error_details(Code::InvalidArgument, cut(message, MAX_MESSAGE_BYTES), details)
}

/// A message that starts with `FIELD: ` is about that field.
pub fn invalid(error: impl ToString) -> Status {
    let message = error.to_string();
    let named = message.split_once(": ").filter(|(field, _)| !field.contains(' '));
    with_details(&message, named.map(|(field, cause)| (field.to_owned(), cause.to_owned())))
}

pub fn of_fields(problems: impl Into<Problems>) -> Status {
    let problems = problems.into();
    with_details(&problems.to_string(), problems.0.into_iter().map(|problem| (problem.field, problem.cause)))
}

pub fn of_manifests(invalid: Invalid) -> Status {
    with_details(&invalid.to_string(), invalid.0.iter().map(|mistake| (mistake.field.clone(), mistake.to_string())))
}
