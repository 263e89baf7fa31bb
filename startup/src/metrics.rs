//! Prometheus metrics. Each scrape reads the program's current state, so a deleted object leaves no stale series.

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

/// A series' labels. Each value is a validated name or one of the program's constants, never a user's free text.
pub type Labels = Vec<(&'static str, String)>;

static CONTROL_PLANE_LINKED: OnceLock<Gauge> = OnceLock::new();
static CERTIFICATE_EXPIRIES: LazyLock<Family<[(&str, &str); 1], Gauge>> = LazyLock::new(Family::default);

pub fn set_control_plane_linked(is_up: bool) {
    CONTROL_PLANE_LINKED.get_or_init(Gauge::default).set(is_up.into());
}

/// Records when the last certificate in `pem` expires. In a bundle of two CAs, the last is the newer.
pub fn record_certificate_expiry(kind: &'static str, pem: &str) {
    let last = x509_parser::pem::Pem::iter_from_buffer(pem.as_bytes())
        .map_while(Result::ok)
        .last();
    if let Some(expiry) = last.and_then(|pem| Some(pem.parse_x509().ok()?.validity().not_after.timestamp())) {
        CERTIFICATE_EXPIRIES.get_or_create(&[("certificate", kind)]).set(expiry);
    }
}

/// The metrics of one scrape. Names get the prefix `rayfleet_`, and counters also get the suffix `_total`.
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
        samples
            .into_iter()
            .for_each(|(labels, value)| _ = family.get_or_create(&labels).set(value.into()));
        self.add(name, help, family);
    }

    pub fn counters(&mut self, name: &str, help: &str, samples: impl IntoIterator<Item = (Labels, u64)>) {
        let family = Family::<Labels, Counter>::default();
        samples
            .into_iter()
            .for_each(|(labels, value)| _ = family.get_or_create(&labels).inc_by(value));
        self.add(name, help, family);
    }
}

pub trait MetricsSource: Send + Sync + 'static {
    /// False if only a restart would help.
    fn is_alive(&self) -> bool {
        true
    }

    fn is_ready(&self) -> bool;
    fn measure(&self, registry: &mut Registry) -> impl Future<Output = ()> + Send;
}

/// Serves `/metrics`, `/healthz` and `/readyz`. `/healthz` succeeds from the start, while the program may still be
/// joining the fleet or filling its caches.
pub struct MetricsServer<T> {
    program: &'static str,
    source: OnceLock<Arc<T>>,
    /// Limits scrapes to one at a time, since they need no authentication.
    scrape_permit: Semaphore,
}

impl<T: MetricsSource> MetricsServer<T> {
    pub async fn open(program: &'static str, address: Option<SocketAddr>) -> Result<Arc<Self>> {
        let metrics_server = Arc::new(Self {
            program,
            source: OnceLock::new(),
            scrape_permit: Semaphore::new(1),
        });
        if let Some(address) = address {
            let this = metrics_server.clone();
            tokio::spawn(listen::serve_plain_http(listen::bind(address).await?, move |uri| {
                let this = this.clone();
                async move { this.respond(uri.path()).await }
            }));
        }
        Ok(metrics_server)
    }

    pub fn show(&self, source: Arc<T>) {
        let _ = self.source.set(source);
    }

    async fn respond(&self, path: &str) -> Response<String> {
        match path {
            "/healthz" if self.source.get().is_some_and(|it| !it.is_alive()) => {
                listen::text(StatusCode::SERVICE_UNAVAILABLE, "stuck")
            }
            "/healthz" => listen::text(StatusCode::OK, "ok"),
            "/readyz" if self.source.get().is_some_and(|it| it.is_ready()) => listen::text(StatusCode::OK, "ready"),
            "/readyz" => listen::text(StatusCode::SERVICE_UNAVAILABLE, "not ready"),
            "/metrics" => self.scrape().await,
            _ => listen::text(StatusCode::NOT_FOUND, "try /metrics, /healthz or /readyz"),
        }
    }

    async fn scrape(&self) -> Response<String> {
        let _permit = self.scrape_permit.acquire().await;
        let mut registry = Registry(prometheus_client::registry::Registry::with_prefix("rayfleet"));
        let build = vec![("program", self.program.to_owned()), ("version", VERSION.to_owned())];
        registry.gauges("build_info", "Always 1", [(build, 1)]);
        registry.add(
            "certificate_expiry_timestamp_seconds",
            "When a certificate expires",
            CERTIFICATE_EXPIRIES.clone(),
        );
        if let Some(linked) = CONTROL_PLANE_LINKED.get() {
            registry.add(
                "control_plane_linked",
                "1 while the stream to the control plane is up",
                linked.clone(),
            );
        }
        if let Some(source) = self.source.get() {
            source.measure(&mut registry).await;
        }
        let mut response = Response::new(String::new());
        if text::encode(response.body_mut(), &registry.0).is_err() {
            return listen::text(StatusCode::INTERNAL_SERVER_ERROR, "the metrics cannot be encoded");
        }
        response
            .headers_mut()
            .insert(header::CONTENT_TYPE, HeaderValue::from_static(CONTENT_TYPE));
        response
    }
}
