//! The answers that the gateway gives itself.

use http::{HeaderValue, Response, StatusCode, header};
use tonic::Code;

use crate::{
    body::{self, Body},
    headers::{self, Kind},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Refusal {
    /// It could be read in two ways, or asks for what a reverse proxy does not do.
    BadRequest,
    IncompleteBody,
    UnknownHost,
    NoGrpcPort,
    NoRouteTable,
    NoCopyServing,
    TooManyHeld,
    /// A copy may have acted on the request, and it is not safe to send it again.
    CopyLost,
}

impl Refusal {
    pub const ALL: [Self; 8] = [
        Self::BadRequest,
        Self::IncompleteBody,
        Self::UnknownHost,
        Self::NoGrpcPort,
        Self::NoRouteTable,
        Self::NoCopyServing,
        Self::TooManyHeld,
        Self::CopyLost,
    ];

    pub fn status(self) -> StatusCode {
        self.explain().0
    }

    fn explain(self) -> (StatusCode, Code, &'static str) {
        let unavailable = |message| (StatusCode::SERVICE_UNAVAILABLE, Code::Unavailable, message);
        let bad = |message| (StatusCode::BAD_REQUEST, Code::InvalidArgument, message);
        let missing = |message| (StatusCode::NOT_FOUND, Code::Unimplemented, message);
        match self {
            Self::BadRequest => bad("it needs one Host and one length, and no CONNECT or transfer coding but chunked"),
            Self::IncompleteBody => bad("the request's body did not arrive whole"),
            Self::UnknownHost => missing("no service has this host; try NAME.NAMESPACE"),
            Self::NoGrpcPort => missing("this service has no port whose name holds both serve and grpc"),
            Self::NoRouteTable => unavailable("this gateway has no route table yet"),
            Self::NoCopyServing => unavailable("no copy of this service can answer now"),
            Self::TooManyHeld => unavailable("too many requests are waiting for a copy"),
            // Not UNAVAILABLE, which gRPC clients take as leave to try again.
            Self::CopyLost => (
                StatusCode::BAD_GATEWAY,
                Code::Unknown,
                "a copy failed while it had this request, and may have acted on it",
            ),
        }
    }

    pub fn into_response(self, kind: Kind) -> Response<Body> {
        let (status, code, message) = self.explain();
        let mut response = if kind == Kind::Grpc {
            tonic::Status::new(code, message).into_http::<()>().map(|()| body::full(""))
        } else {
            let mut response = Response::new(body::full(format!("{message}\n")));
            *response.status_mut() = status;
            response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain"));
            response
        };
        response
            .headers_mut()
            .extend(HeaderValue::try_from(format!("{self:?}")).map(|reason| (headers::ERROR, reason)));
        // Nobody can tell where the next request would begin.
        if status == StatusCode::BAD_REQUEST {
            response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        if status == StatusCode::SERVICE_UNAVAILABLE {
            response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from_static("5"));
        }
        response
    }
}
