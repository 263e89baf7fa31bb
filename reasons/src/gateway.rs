//! The gateway's reasons.

use crate::{Reason, Section, reasons};

pub const SECTIONS: &[Section] = &[
    Section {
        title: "Gateway errors",
        introduction: "When the gateway answers a request itself, the response's `X-Rayfleet-Error` header has one of \
                   these reasons. The metric `rayfleet_gateway_refusals_total` counts them in its `reason` label.",
        rows: GatewayError::ROWS,
    },
    Section {
        title: "Errors in token streams",
        introduction: "When a [token stream](llm.md) cannot be brought to its end, its last event has one of these as \
                   `error.code`.",
        rows: StreamError::ROWS,
    },
];

reasons! {
    /// Why the gateway answered a request itself.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum GatewayError {
        /// The request is a `CONNECT`, has more than one `Host`, or gives its length in a way that a copy might
        /// read differently. The status is 400.
        #[action = "Send one `Host`, and either `Content-Length` or `Transfer-Encoding: chunked`."]
        BadRequest = "BadRequest",
        /// The request's body broke off, paused for 60 s, or was still being buffered after 5 minutes. The status
        /// is 400.
        #[action = "Check the client's connection and its timeouts, then send the request again."]
        IncompleteBody = "IncompleteBody",
        /// The service has `traffic.access: Key`, and the request has no key, or one that is unknown, has expired or was
        /// revoked. The status is 401.
        #[action = "Send a key from `rayfleet token create --client`, as `Authorization: Bearer KEY`."]
        KeyRequired = "KeyRequired",
        /// The request's key is valid, but is for other services. The status is 403.
        #[action = "Create a key whose `--services` include this one."]
        KeyNotAllowed = "KeyNotAllowed",
        /// No service that this gateway serves has the request's host. The status is 404.
        #[action = "Use the host `NAME.NAMESPACE`, or add the host to the service's `traffic.hosts`."]
        UnknownHost = "UnknownHost",
        /// Several services share the request's host, and the request names no model: its body is not a JSON object
        /// with `model`, or is too large to be buffered. The status is 400.
        #[action = "Give `model` in the body, or use the host `NAME.NAMESPACE` of the service."]
        ModelRequired = "ModelRequired",
        /// Several services share the request's host, and none that the caller may use has the model. The status is 404.
        #[action = "Take a model from `/v1/models`, or check the client key."]
        UnknownModel = "UnknownModel",
        /// The request is a gRPC call, and no copy of the service has a gRPC port. The status is `UNIMPLEMENTED`.
        #[action = "Give the head's container a port whose name holds both `serve` and `grpc`, such as `serve-grpc`."]
        NoGrpcPort = "NoGrpcPort",
        /// This gateway replica has not received a route table yet, and has none saved. The status is 503.
        #[action = "Look in the gateway's log for why it cannot reach the control plane. Send traffic only to \
                    replicas whose `/-/rayfleet/ready` is 200."]
        NoRouteTable = "NoRouteTable",
        /// No copy of the service could take the request within `traffic.hold`. The status is 503.
        #[action = "Run `rayfleet explain` on the service, and check that the gateway can reach its copies. Raise \
                    `traffic.hold` if a standby needs longer to start."]
        NoCopyServing = "NoCopyServing",
        /// The request had to wait for a copy, but the service's waiting requests and buffered bodies had used up its
        /// share of the gateway's `--memory-limit`. The status is 503.
        #[action = "Send the request again after `Retry-After`. If this happens often, raise `--memory-limit` or \
                    add gateway replicas."]
        TooManyHeld = "TooManyHeld",
        /// A copy failed while it had the request, and may have acted on it. The status is 502: the request was not
        /// retryable, had been delivered three times, or found no copy or retry budget within `traffic.hold`.
        #[action = "If the request is safe to run twice, give it an `Idempotency-Key` header or set \
                    `traffic.retry: Always`. Otherwise check whether it took effect before you send it again."]
        CopyLost = "CopyLost",
        /// No copy began its response within `traffic.responseTimeout`, and one may have acted on the request. The
        /// status is 504.
        #[action = "Check the replicas' logs and their load. Raise `traffic.responseTimeout` if the request really \
                    needs longer."]
        ResponseTimeout = "ResponseTimeout",
        /// Two replicas have died while they ran a request with this method, path and body, so this gateway replica
        /// refuses it for 10 minutes. The status is 502.
        #[action = "Do not send the same request again. Find in the replicas' logs why it ends their process, for \
                    example by using up their memory."]
        Quarantined = "Quarantined",
    }
}

reasons! {
    /// Why a token stream has ended before its answer was whole.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum StreamError {
        /// The stream broke off, and is of a kind that cannot be continued. The message says why not.
        #[action = "Discard what has arrived, and send the request again."]
        NotResumable = "NotResumable",
        /// The stream broke off, and no copy of its revision continued it within `traffic.hold`, or it has broken off
        /// too often.
        #[action = "Send the request again. Run `rayfleet explain` on the service if that fails too."]
        ResumeFailed = "ResumeFailed",
    }
}
