//! The responses that the gateway gives itself.

use http::{HeaderValue, Response, StatusCode, header};
use rayfleet_reasons::{Reason, gateway::GatewayError};
use tonic::Code;

use crate::message::{Body, RequestKind, full_body, headers};

struct Description {
    status: StatusCode,
    grpc_code: Code,
    message: &'static str,
}

fn describe(error: GatewayError) -> Description {
    let new = |status, grpc_code, message| Description {
        status,
        grpc_code,
        message,
    };
    let invalid = |message| new(StatusCode::BAD_REQUEST, Code::InvalidArgument, message);
    let not_found = |message| new(StatusCode::NOT_FOUND, Code::Unimplemented, message);
    let unavailable = |message| new(StatusCode::SERVICE_UNAVAILABLE, Code::Unavailable, message);
    match error {
        GatewayError::BadRequest => {
            invalid("it needs one Host and one length, and no CONNECT or transfer coding but chunked")
        }
        GatewayError::IncompleteBody => invalid("the request's body did not arrive whole"),
        GatewayError::KeyRequired => new(
            StatusCode::UNAUTHORIZED,
            Code::Unauthenticated,
            "this service needs a valid client key, as Authorization: Bearer KEY",
        ),
        GatewayError::KeyNotAllowed => new(
            StatusCode::FORBIDDEN,
            Code::PermissionDenied,
            "the client key is not for this service",
        ),
        GatewayError::UnknownHost => not_found("no service has this host; try NAME.NAMESPACE"),
        GatewayError::ModelRequired => invalid("several services share this host, so the JSON body must name a model"),
        GatewayError::UnknownModel => not_found("this host has no such model, or the client key is not for it"),
        GatewayError::NoGrpcPort => not_found("this service has no port whose name holds both serve and grpc"),
        GatewayError::NoRouteTable => unavailable("this gateway has no route table yet"),
        GatewayError::NoCopyServing => unavailable("no copy of this service can answer now"),
        GatewayError::TooManyHeld => unavailable("too many requests are waiting for a copy"),
        // Not UNAVAILABLE, which gRPC clients take as permission to retry.
        GatewayError::CopyLost => new(
            StatusCode::BAD_GATEWAY,
            Code::Unknown,
            "a copy failed while it had this request, and may have acted on it",
        ),
        GatewayError::ResponseTimeout => new(
            StatusCode::GATEWAY_TIMEOUT,
            Code::DeadlineExceeded,
            "no copy began to answer within traffic.responseTimeout",
        ),
        GatewayError::Quarantined => new(
            StatusCode::BAD_GATEWAY,
            Code::Unknown,
            "two replicas have died while they ran this request",
        ),
    }
}

pub fn status(error: GatewayError) -> StatusCode {
    describe(error).status
}

pub fn message(error: GatewayError) -> &'static str {
    describe(error).message
}

pub fn json(value: &serde_json::Value) -> Response<Body> {
    text(StatusCode::OK, "application/json", &value.to_string())
}

pub fn error(error: GatewayError, kind: RequestKind, speaks_open_ai: bool) -> Response<Body> {
    let Description {
        status,
        grpc_code,
        message,
    } = describe(error);
    let mut response = if kind == RequestKind::Grpc {
        tonic::Status::new(grpc_code, message)
            .into_http::<()>()
            .map(|()| full_body(""))
    } else if speaks_open_ai {
        let kind = if status.is_client_error() {
            "invalid_request_error"
        } else {
            "server_error"
        };
        text(
            status,
            "application/json",
            &rayfleet_openai::error_json(kind, error.name(), message),
        )
    } else {
        text(status, "text/plain", message)
    };
    let headers = response.headers_mut();
    headers.insert(headers::ERROR, HeaderValue::from_static(error.name()));
    // Nobody can tell where the next request would begin.
    if status == StatusCode::BAD_REQUEST {
        headers.insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    if status == StatusCode::UNAUTHORIZED {
        headers.insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    if status == StatusCode::SERVICE_UNAVAILABLE {
        headers.insert(header::RETRY_AFTER, HeaderValue::from_static("5"));
    }
    response
}

pub fn readiness(is_ready: bool, cut_streams: u64) -> Response<Body> {
    let status = if is_ready {
        StatusCode::OK
    } else {
        StatusCode::SERVICE_UNAVAILABLE
    };
    let state = serde_json::json!({"ready": is_ready, "cutStreams": cut_streams});
    text(status, "application/json", &state.to_string())
}

fn text(status: StatusCode, content_type: &'static str, line: &str) -> Response<Body> {
    let mut response = Response::new(full_body(format!("{line}\n")));
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
