//! Tells what a response says about its copy, and Ray's own errors from the application's.

use http::{HeaderMap, HeaderValue, StatusCode, header::CONTENT_TYPE};
use percent_encoding::percent_decode;
use tonic::Code;

use super::headers;

/// How Ray starts the message of a request that it drops at `max_queued_requests`.
const BACKPRESSURE: &str = "Request dropped due to backpressure";

/// How one attempt has ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Success,
    /// The request was at fault, which says nothing about the copy.
    ClientError,
    ServerError,
    /// The copy had no room. A deployment behind the first may have dropped the request after some of it had run.
    Shed {
        may_have_run: bool,
    },
    /// The replica died while it had the request.
    ReplicaDied,
    /// The response did not begin within `traffic.responseTimeout`.
    TimedOut,
    /// The connection could not be made, or broke, or the copy fell silent.
    ConnectionFailed,
}

impl Outcome {
    /// The values of the metrics' label `outcome`, by [`Self::index`].
    pub const LABELS: [&str; 7] = [
        "Success",
        "ClientError",
        "ServerError",
        "Shed",
        "ReplicaDied",
        "TimedOut",
        "ConnectionFailed",
    ];

    pub fn index(self) -> usize {
        match self {
            Self::Success => 0,
            Self::ClientError => 1,
            Self::ServerError => 2,
            Self::Shed { .. } => 3,
            Self::ReplicaDied => 4,
            Self::TimedOut => 5,
            Self::ConnectionFailed => 6,
        }
    }

    /// Whether [`Self::of_http`] needs the start of the body.
    pub fn depends_on_body(status: StatusCode) -> bool {
        status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS
    }

    pub fn of_http(status: StatusCode, head: &HeaderMap, body_start: &[u8]) -> Self {
        if Self::depends_on_body(status) && body_start.starts_with(BACKPRESSURE.as_bytes()) {
            // Serve's proxy gives its refusal a content type, and a replica does not.
            return Self::Shed {
                may_have_run: !headers::equals(head, CONTENT_TYPE, "text/plain; charset=utf-8"),
            };
        }
        // Serve's proxy puts a request id on whatever it or a replica answers. When the replica dies it answers
        // nothing, and the web server around it writes this instead.
        if status == StatusCode::INTERNAL_SERVER_ERROR
            && body_start == b"Internal Server Error"
            && !head.contains_key("x-request-id")
        {
            return Self::ReplicaDied;
        }
        // Serve answers 408 at its `request_timeout_s`.
        if status.is_server_error() || status == StatusCode::REQUEST_TIMEOUT {
            Self::ServerError
        } else if status.is_client_error() {
            Self::ClientError
        } else {
            Self::Success
        }
    }

    /// `None` if the fields hold no gRPC status.
    pub fn of_grpc(fields: &HeaderMap) -> Option<Self> {
        // tonic's own reader panics on details that are not base64.
        let code = Code::from_bytes(fields.get("grpc-status")?.as_bytes());
        let message = fields.get("grpc-message").map_or(&[][..], HeaderValue::as_bytes);
        let message = percent_decode(message).decode_utf8_lossy();
        // The texts of Ray's `ActorDiedError` and `ActorUnavailableError`.
        let has_died = message.starts_with("The actor died unexpectedly")
            || (message.starts_with("The actor ") && message.contains(" is unavailable: "));
        Some(match code {
            Code::Ok => Self::Success,
            Code::ResourceExhausted | Code::Unavailable if message.starts_with(BACKPRESSURE) => {
                Self::Shed { may_have_run: true }
            }
            Code::Internal if has_died => Self::ReplicaDied,
            Code::Unknown | Code::Internal | Code::Unavailable | Code::DataLoss => Self::ServerError,
            _ => Self::ClientError,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::{Outcome::*, *};

    const DROPPED: &str = "Request dropped due to backpressure (num_queued_requests=1, max_queued_requests=1).";
    const ID: (&str, &str) = ("x-request-id", "1");
    const TEXT: (&str, &str) = ("content-type", "text/plain; charset=utf-8");

    fn fields(pairs: &[(&str, &str)]) -> HeaderMap {
        let field = |(name, value): &(&str, &str)| (name.parse().unwrap(), value.parse().unwrap());
        pairs.iter().map(field).collect()
    }

    #[test]
    fn rays_own_http_errors_are_told_from_the_applications() {
        for (status, head, body, outcome) in [
            (200, &[ID][..], DROPPED, Success),
            (404, &[ID], "", ClientError),
            (429, &[ID], "slow down", ClientError),
            (408, &[ID], "", ServerError),
            (500, &[ID, TEXT], "Internal Server Error", ServerError),
            (500, &[TEXT], "Internal Server Error", ReplicaDied),
            (502, &[], "<html>", ServerError),
            (503, &[ID, TEXT], "it failed to deploy", ServerError),
            (503, &[ID, TEXT], DROPPED, Shed { may_have_run: false }),
            (429, &[ID, TEXT], DROPPED, Shed { may_have_run: false }),
            (503, &[ID], DROPPED, Shed { may_have_run: true }),
        ] {
            let status = StatusCode::from_u16(status).unwrap();
            assert_eq!(
                Outcome::of_http(status, &fields(head), body.as_bytes()),
                outcome,
                "{status} {head:?}"
            );
        }
    }

    #[test]
    fn rays_own_grpc_errors_are_told_from_the_applications() {
        for (code, message, outcome) in [
            ("0", "", Success),
            ("3", "", ClientError),
            ("8", "over quota", ClientError),
            ("8", DROPPED, Shed { may_have_run: true }),
            ("13", "ValueError", ServerError),
            (
                "13",
                "The actor died unexpectedly before finishing this task.%0A",
                ReplicaDied,
            ),
            ("13", "The actor 7a is unavailable: RpcError", ReplicaDied),
        ] {
            let trailers = fields(&[
                ("grpc-status", code),
                ("grpc-message", message),
                ("grpc-status-details-bin", "?"),
            ]);
            assert_eq!(Outcome::of_grpc(&trailers), Some(outcome), "{code} {message}");
        }
        assert_eq!(Outcome::of_grpc(&fields(&[ID])), None);
    }
}
