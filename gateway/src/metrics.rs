//! What the gateway tells Prometheus. Hosts and paths are the clients' to choose, so no label holds one.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use http::StatusCode;
use parking_lot::Mutex;
use prometheus_client::{
    encoding::{EncodeMetric, MetricEncoder},
    metrics::{MetricType, histogram::Histogram},
};
use rayfleet_probe::Health;
use rayfleet_reasons::{Reason, gateway::GatewayError};
use rayfleet_startup::metrics::{Labels, Observable, Registry};

use crate::proxy::Proxy;

const BUCKETS: [f64; 10] = [0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 30.0, 120.0];

/// Of one service. It is made with the first request, so that a route which is not used costs no series.
pub struct Traffic {
    /// By the first digit of the status, from 1.
    responses: [AtomicU64; 5],
    resent: AtomicU64,
    waits: Histogram,
}

impl Default for Traffic {
    fn default() -> Self {
        Self { responses: Default::default(), resent: AtomicU64::new(0), waits: Histogram::new(BUCKETS) }
    }
}

impl Traffic {
    pub fn note(&self, status: StatusCode, was_resent: bool, wait: Duration) {
        self.responses[usize::from(status.as_u16() / 100).clamp(1, 5) - 1].fetch_add(1, Ordering::Relaxed);
        if was_resent {
            self.resent.fetch_add(1, Ordering::Relaxed);
        }
        self.waits.observe(wait.as_secs_f64());
    }
}

#[derive(Default)]
pub struct Refusals(Mutex<BTreeMap<&'static str, u64>>);

impl Refusals {
    pub fn note(&self, refusal: GatewayError) {
        *self.0.lock().entry(refusal.name()).or_default() += 1;
    }
}

/// A family whose members live elsewhere.
#[derive(Debug, Default)]
struct Histograms(Vec<(Labels, Histogram)>);

impl EncodeMetric for Histograms {
    fn encode(&self, mut encoder: MetricEncoder<'_>) -> std::fmt::Result {
        self.0.iter().try_for_each(|(labels, histogram)| histogram.encode(encoder.encode_family(labels)?))
    }

    fn metric_type(&self) -> MetricType {
        MetricType::Histogram
    }
}

impl Observable for Proxy {
    fn is_ready(&self) -> bool {
        self.table.is_loaded() && !self.is_leaving.load(Ordering::Relaxed)
    }

    async fn measure(&self, registry: &mut Registry) {
        let (mut responses, mut resent, mut answering, mut in_flight) = (vec![], vec![], vec![], vec![]);
        let mut waits = Histograms::default();
        for (name, service) in self.table.services() {
            let own = vec![("fleet_service", name.to_string())];
            let with = |label, value: String| [own.clone(), vec![(label, value)]].concat();
            for backend in &service.route().backends {
                let labels = with("member", backend.member.clone());
                answering.push((labels.clone(), backend.upstream.health() == Health::Answering));
                in_flight.push((labels, backend.upstream.in_flight() as f64));
            }
            let Some(traffic) = service.traffic.get() else { continue };
            for (class, count) in (1..).zip(&traffic.responses) {
                responses.push((with("code", format!("{class}xx")), count.load(Ordering::Relaxed)));
            }
            resent.push((own.clone(), traffic.resent.load(Ordering::Relaxed)));
            waits.0.push((own, traffic.waits.clone()));
        }
        let counts = self.refusals.0.lock().clone();
        let refusals = GatewayError::ALL
            .iter()
            .map(|it| (vec![("reason", it.name().to_owned())], counts.get(it.name()).copied().unwrap_or(0)));
        let cut = [(Labels::new(), self.cut_streams.load(Ordering::Relaxed))];
        registry.counters("gateway_requests", "By the status that the client got", responses);
        registry.counters("gateway_resent_requests", "Those that were answered after going to a second copy", resent);
        registry.counters("gateway_refusals", "The answers that the gateway gave itself", refusals);
        registry.counters("gateway_cut_streams", "Responses that broke off after they had begun", cut);
        registry.add("gateway_response_start_seconds", "From a request's head to its response's", waits);
        registry.gauges("gateway_copy_answering", "1 while a copy passes this gateway's probes", answering);
        registry.gauges("gateway_requests_in_flight", "Those that a copy has now", in_flight);
    }
}
