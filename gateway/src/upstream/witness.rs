//! Holds back what an attempt has shown until its response has ended, since a stream may yet be cut.

use std::sync::Arc;

use tokio::time::Instant;

use super::{Finding, Upstream};

/// Records its finding with the copy, at the latest when it is dropped.
pub struct Witness {
    /// `None` once it has testified, and for an attempt that is no evidence.
    upstream: Option<Arc<Upstream>>,
    sent: Instant,
    finding: Option<Finding>,
}

impl Witness {
    pub fn new(upstream: Option<Arc<Upstream>>, sent: Instant) -> Self {
        Self {
            upstream,
            sent,
            finding: None,
        }
    }

    pub fn set(&mut self, finding: Finding) {
        self.finding = Some(finding);
    }

    pub fn testify(&mut self) {
        if let Some((upstream, finding)) = self.upstream.take().zip(self.finding) {
            upstream.record_finding(finding, self.sent);
        }
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        self.testify();
    }
}
