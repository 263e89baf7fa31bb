//! The answers that the gateway gives itself.

use http::{HeaderValue, Response, StatusCode, header};
use rayfleet_reasons::{Reason, gateway::GatewayError};
use tonic::Code;

use crate::{
    body::{self, Body},
    headers::{self, Kind},
};

pub fn status(error: GatewayError) -> StatusCode {
    explain(error).0
}

fn explain(error: GatewayError) -> (StatusCode, Code, &'static str) {
    let unavailable = |message| (StatusCode::SERVICE_UNAVAILABLE, Code::Unavailable, message);
    let bad = |message| (StatusCode::BAD_REQUEST, Code::InvalidArgument, message);
    let missing = |message| (StatusCode::NOT_FOUND, Code::Unimplemented, message);
    match error {
        GatewayError::BadRequest => {
            bad("it needs one Host and one length, and no CONNECT or transfer coding but chunked")
        }
        GatewayError::IncompleteBody => bad("the request's body did not arrive whole"),
        GatewayError::UnknownHost => missing("no service has this host; try NAME.NAMESPACE"),
        GatewayError::NoGrpcPort => missing("this service has no port whose name holds both serve and grpc"),
        GatewayError::NoRouteTable => unavailable("this gateway has no route table yet"),
        GatewayError::NoCopyServing => unavailable("no copy of this service can answer now"),
        GatewayError::TooManyHeld => unavailable("too many requests are waiting for a copy"),
        // Not UNAVAILABLE, which gRPC clients take as leave to try again.
        GatewayError::CopyLost => (
            StatusCode::BAD_GATEWAY,
            Code::Unknown,
            "a copy failed while it had this request, and may have acted on it",
        ),
    }
}

pub fn into_response(error: GatewayError, kind: Kind) -> Response<Body> {
    let (status, code, message) = explain(error);
    let mut response = if kind == Kind::Grpc {
        tonic::Status::new(code, message).into_http::<()>().map(|()| body::full(""))
    } else {
        let mut response = Response::new(body::full(format!("{message}\n")));
        *response.status_mut() = status;
        response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain"));
        response
    };
    response.headers_mut().insert(headers::ERROR, HeaderValue::from_static(error.name()));
    // Nobody can tell where the next request would begin.
    if status == StatusCode::BAD_REQUEST {
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    if status == StatusCode::SERVICE_UNAVAILABLE {
        response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from_static("5"));
    }
    response
}
