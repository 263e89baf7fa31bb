//! The little of gRPC's wire format that tells a single message from a stream.

use std::time::Duration;

use http::HeaderMap;

/// After a whole message, the end of a call that has only one follows within this.
pub const END_FOLLOWS_WITHIN: Duration = Duration::from_millis(100);
const PREFIX_BYTES: usize = 5;

/// Follows a body up to its second message.
#[derive(Default)]
pub struct FirstMessage {
    prefix: Vec<u8>,
    bytes: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Progress {
    NotBegun,
    Partial,
    Whole,
    Followed,
}

impl FirstMessage {
    pub fn add(&mut self, data: &[u8]) {
        self.prefix.extend(data.iter().take(PREFIX_BYTES - self.prefix.len()));
        self.bytes += data.len() as u64;
    }

    pub fn progress(&self) -> Progress {
        let [_compressed, a, b, c, d] = self.prefix[..] else {
            return if self.bytes == 0 { Progress::NotBegun } else { Progress::Partial };
        };
        match self.bytes.cmp(&(u64::from(u32::from_be_bytes([a, b, c, d])) + PREFIX_BYTES as u64)) {
            std::cmp::Ordering::Less => Progress::Partial,
            std::cmp::Ordering::Equal => Progress::Whole,
            std::cmp::Ordering::Greater => Progress::Followed,
        }
    }
}

/// UNKNOWN, INTERNAL, UNAVAILABLE or DATA_LOSS: what a status of 500 or above is to HTTP.
pub fn is_server_error(trailers: &HeaderMap) -> bool {
    trailers.get("grpc-status").is_some_and(|status| matches!(status.as_bytes(), b"2" | b"13" | b"14" | b"15"))
}
