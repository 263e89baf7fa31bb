//! A link is one TLS connection between a gateway and a member's ingress. Either side may have dialled it. The gateway
//! is always the HTTP/2 client on it, and each `CONNECT` stream stands for one connection to a copy.
//!
//! So the ingress passes bytes on, and everything that the gateway knows about HTTP, gRPC and WebSocket works unchanged.

mod client;
mod link_set;
mod listener;
mod ping;
mod server;
mod stream;
mod target;
mod trust;
mod verifier;

pub use client::Link;
pub use link_set::LinkSet;
pub use listener::accept_peers;
pub use server::{IngressLink, LinkState};
pub use stream::{LinkStatus, Stream};
pub use target::{Port, Target};
pub use trust::{MAX_REVOCATIONS, Session, Trust, keep_revocations};

/// What one stream may have unread. It allows 4 MiB a second at a round trip of 250 ms.
const STREAM_WINDOW: u32 = 1 << 20;
/// Far more than a stream's window, so that clients which do not read cannot stall the other streams.
const CONNECTION_WINDOW: u32 = 1 << 30;
const MAX_STREAMS: u32 = 50_000;
const MAX_HEADER_BYTES: u32 = 4 << 10;
