//! Prometheus metrics. Each scrape reads the program's state anew, so no series outlives what it is about.

use std::{
    net::SocketAddr,
    sync::{Arc, LazyLock, OnceLock, atomic::AtomicU64},
};

use anyhow::Result;
use http::{HeaderValue, Response, StatusCode, header};
use prometheus_client::{
    encoding::text,
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::Metric,
};
use tokio::sync::Semaphore;

use crate::{VERSION, listen};

const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Their values are names that have been validated, or words of the program's own. None is a user's free text.
pub type Labels = Vec<(&'static str, String)>;

static LINKED: OnceLock<Gauge> = OnceLock::new();
static EXPIRIES: LazyLock<Family<[(&str, &str); 1], Gauge>> = LazyLock::new(Family::default);

pub fn note_link(is_up: bool) {
    LINKED.get_or_init(Gauge::default).set(is_up.into());
}

/// Of the last certificate in some PEM, which of two CAs is the newer.
pub fn note_certificate(kind: &'static str, pem: &str) {
    let last = x509_parser::pem::Pem::iter_from_buffer(pem.as_bytes()).map_while(Result::ok).last();
    if let Some(expiry) = last.and_then(|pem| Some(pem.parse_x509().ok()?.validity().not_after.timestamp())) {
        EXPIRIES.get_or_create(&[("certificate", kind)]).set(expiry);
    }
}

/// One scrape's answer. Names get the prefix `rayfleet_`, and those of counters the suffix `_total`.
pub struct Registry(prometheus_client::registry::Registry);

impl Registry {
    pub fn add(&mut self, name: &str, help: &str, metric: impl Metric) {
        self.0.register(name, help, metric);
    }

    pub fn gauge(&mut self, name: &str, help: &str, value: impl Into<f64>) {
        self.gauges(name, help, [(Labels::new(), value)]);
    }

    pub fn gauges(&mut self, name: &str, help: &str, samples: impl IntoIterator<Item = (Labels, impl Into<f64>)>) {
        let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
        samples.into_iter().for_each(|(labels, value)| _ = family.get_or_create(&labels).set(value.into()));
        self.add(name, help, family);
    }

    pub fn counters(&mut self, name: &str, help: &str, samples: impl IntoIterator<Item = (Labels, u64)>) {
        let family = Family::<Labels, Counter>::default();
        samples.into_iter().for_each(|(labels, value)| _ = family.get_or_create(&labels).inc_by(value));
        self.add(name, help, family);
    }
}

pub trait Observable: Send + Sync + 'static {
    fn is_ready(&self) -> bool;
    fn measure(&self, registry: &mut Registry) -> impl Future<Output = ()> + Send;
}

/// The listener. It answers `/healthz` from the start, while the program may still be waiting to join or to list.
pub struct MetricsServer<T> {
    program: &'static str,
    subject: OnceLock<Arc<T>>,
    /// One scrape at a time, since anyone may ask for one.
    turn: Semaphore,
}

impl<T: Observable> MetricsServer<T> {
    pub async fn open(program: &'static str, address: Option<SocketAddr>) -> Result<Arc<Self>> {
        let metrics_server = Arc::new(Self { program, subject: OnceLock::new(), turn: Semaphore::new(1) });
        if let Some(address) = address {
            let this = metrics_server.clone();
            tokio::spawn(listen::serve_plainly(listen::bind(address).await?, move |uri| {
                let this = this.clone();
                async move { this.answer(uri.path()).await }
            }));
        }
        Ok(metrics_server)
    }

    pub fn show(&self, subject: Arc<T>) {
        let _ = self.subject.set(subject);
    }

    async fn answer(&self, path: &str) -> Response<String> {
        match path {
            "/healthz" => listen::text(StatusCode::OK, "ok"),
            "/readyz" if self.subject.get().is_some_and(|it| it.is_ready()) => listen::text(StatusCode::OK, "ready"),
            "/readyz" => listen::text(StatusCode::SERVICE_UNAVAILABLE, "not ready"),
            "/metrics" => self.scrape().await,
            _ => listen::text(StatusCode::NOT_FOUND, "try /metrics, /healthz or /readyz"),
        }
    }

    async fn scrape(&self) -> Response<String> {
        let (_turn, mut registry) =
            (self.turn.acquire().await, Registry(prometheus_client::registry::Registry::with_prefix("rayfleet")));
        let build = vec![("program", self.program.to_owned()), ("version", VERSION.to_owned())];
        registry.gauges("build_info", "Always 1", [(build, 1)]);
        registry.add("certificate_expiry_timestamp_seconds", "When a certificate expires", EXPIRIES.clone());
        if let Some(linked) = LINKED.get() {
            registry.add("control_plane_linked", "1 while the stream to the control plane is up", linked.clone());
        }
        if let Some(subject) = self.subject.get() {
            subject.measure(&mut registry).await;
        }
        let mut response = Response::new(String::new());
        match text::encode(response.body_mut(), &registry.0) {
            Ok(()) => drop(response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(CONTENT_TYPE))),
            Err(_) => return listen::text(StatusCode::INTERNAL_SERVER_ERROR, "the metrics cannot be encoded"),
        }
        response
    }
}
