//! The counters that requests update.

use std::{
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use http::StatusCode;
use prometheus_client::metrics::histogram::Histogram;
use rayfleet_reasons::gateway::GatewayError;

const BUCKETS: [f64; 10] = [0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 30.0, 120.0];

pub struct ServiceMetrics {
    /// By the first digit of the status, from 1xx to 5xx.
    pub responses: [AtomicU64; 5],
    pub resent: AtomicU64,
    /// The requests whose body streamed through for lack of memory.
    pub unbuffered: AtomicU64,
    pub response_start_seconds: Histogram,
}

impl Default for ServiceMetrics {
    fn default() -> Self {
        Self {
            responses: Default::default(),
            resent: AtomicU64::new(0),
            unbuffered: AtomicU64::new(0),
            response_start_seconds: Histogram::new(BUCKETS),
        }
    }
}

impl ServiceMetrics {
    pub fn record(&self, status: StatusCode, was_resent: bool, response_start: Duration) {
        let class = usize::from(status.as_u16() / 100).clamp(1, 5);
        self.responses[class - 1].fetch_add(1, Ordering::Relaxed);
        if was_resent {
            self.resent.fetch_add(1, Ordering::Relaxed);
        }
        self.response_start_seconds.observe(response_start.as_secs_f64());
    }
}

/// How often the gateway has given each of its own errors.
#[derive(Default)]
pub struct ErrorCounts([AtomicU64; GatewayError::ALL.len()]);

impl ErrorCounts {
    pub fn record(&self, error: GatewayError) {
        self.0[error as usize].fetch_add(1, Ordering::Relaxed);
    }

    pub fn get(&self, error: GatewayError) -> u64 {
        self.0[error as usize].load(Ordering::Relaxed)
    }
}
