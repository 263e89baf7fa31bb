//! Server-sent events.

use std::{borrow::Cow, io::Write};

use bytes::{Bytes, BytesMut};

pub const MAX_EVENT_BYTES: usize = 1 << 20;

/// Cuts a stream into whole events. Lines end with LF or CRLF.
#[derive(Default)]
pub struct EventSplitter {
    buffer: BytesMut,
    /// Where the line that is being read begins.
    line_start: usize,
    /// No line ends between `line_start` and here.
    scanned: usize,
}

impl EventSplitter {
    pub fn push(&mut self, bytes: &[u8]) {
        self.buffer.extend_from_slice(bytes);
    }

    /// The next event, with the blank line that ends it.
    pub fn next_event(&mut self) -> Option<Bytes> {
        while let Some(offset) = memchr::memchr(b'\n', &self.buffer[self.scanned..]) {
            let end = self.scanned + offset + 1;
            if matches!(&self.buffer[self.line_start..end], b"\n" | b"\r\n") {
                self.line_start = 0;
                self.scanned = 0;
                return Some(self.buffer.split_to(end).freeze());
            }
            self.line_start = end;
            self.scanned = end;
        }
        self.scanned = self.buffer.len();
        None
    }

    pub fn unfinished_bytes(&self) -> usize {
        self.buffer.len()
    }
}

/// An event's data. `None` for an event that has none, such as a comment.
pub fn data(event: &[u8]) -> Option<Cow<'_, [u8]>> {
    let mut joined: Option<Cow<'_, [u8]>> = None;
    let mut start = 0;
    for end in memchr::memchr_iter(b'\n', event) {
        if let Some(value) = event[start..end].strip_prefix(b"data:") {
            match &mut joined {
                None => joined = Some(value.trim_ascii().into()),
                Some(earlier) => earlier.to_mut().extend([&b"\n"[..], value.trim_ascii()].concat()),
            }
        }
        start = end + 1;
    }
    joined
}

/// `data` must be one line.
pub fn write(out: &mut Vec<u8>, data: impl std::fmt::Display) {
    // Writing to memory cannot fail.
    let _ = write!(out, "data: {data}\n\n");
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_are_the_same_however_their_bytes_arrive() {
        let stream = b": ping\n\ndata: a\r\n\r\nevent: x\ndata:b\ndata: c\n\ndata: unfinished\n";
        for size in 1..=stream.len() {
            let mut splitter = EventSplitter::default();
            let mut found = Vec::new();
            for part in stream.chunks(size) {
                splitter.push(part);
                while let Some(event) = splitter.next_event() {
                    found.push(data(&event).map(|data| String::from_utf8_lossy(&data).into_owned()));
                }
            }
            assert_eq!(found, [None, Some("a".to_owned()), Some("b\nc".to_owned())]);
        }
    }
}
