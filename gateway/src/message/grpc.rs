//! As much of gRPC's wire format as it takes to tell a unary call from a stream.

use std::{cmp::Ordering, time::Duration};

/// A body that has not ended this long after its first message is taken for a stream.
pub const UNARY_END_TIMEOUT: Duration = Duration::from_millis(100);
/// Also the length of an empty message.
pub const PREFIX_BYTES: usize = 5;

/// Tracks how much of a body's first message has arrived.
#[derive(Default)]
pub struct FirstMessage {
    prefix: Vec<u8>,
    bytes: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Progress {
    NotStarted,
    Partial,
    Complete,
    /// A second message has started.
    Streaming,
}

impl FirstMessage {
    pub fn add(&mut self, data: &[u8]) {
        self.prefix.extend(data.iter().take(PREFIX_BYTES - self.prefix.len()));
        self.bytes += data.len() as u64;
    }

    pub fn progress(&self) -> Progress {
        let [_compressed, a, b, c, d] = self.prefix[..] else {
            return if self.bytes == 0 {
                Progress::NotStarted
            } else {
                Progress::Partial
            };
        };
        let length = u64::from(u32::from_be_bytes([a, b, c, d])) + PREFIX_BYTES as u64;
        match self.bytes.cmp(&length) {
            Ordering::Less => Progress::Partial,
            Ordering::Equal => Progress::Complete,
            Ordering::Greater => Progress::Streaming,
        }
    }
}
