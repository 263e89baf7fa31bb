//! Holds back what an attempt has shown until its response has ended, since a stream may yet be cut.

use std::sync::Arc;

use tokio::time::Instant;

use super::{Finding, Upstream};

/// It is recorded with the copy, at the latest when it is dropped.
pub struct PendingFinding {
    /// `None` once it has been recorded, and for an attempt that is no evidence.
    upstream: Option<Arc<Upstream>>,
    sent: Instant,
    finding: Option<Finding>,
}

impl PendingFinding {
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

    pub fn record(&mut self) {
        if let Some((upstream, finding)) = self.upstream.take().zip(self.finding) {
            upstream.record_finding(finding, self.sent);
        }
    }
}

impl Drop for PendingFinding {
    fn drop(&mut self) {
        self.record();
    }
}
