//! OpenTelemetry traces. They cross from one program to the next as a W3C `traceparent`, in messages and annotations.

use std::{collections::HashMap, time::Duration};

use anyhow::{Context, Result, ensure};
use http::Uri;
use opentelemetry::{propagation::TextMapPropagator, trace::TracerProvider};
use opentelemetry_otlp::{SpanExporter, WithExportConfig, WithTonicConfig};
use opentelemetry_sdk::{Resource, propagation::TraceContextPropagator, trace::SdkTracerProvider};
use tonic::transport::ClientTlsConfig;
use tracing::{Span, Subscriber};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::{Layer, filter::Targets, registry::LookupSpan};

/// The `tracing` target of the spans that are exported. Other spans and log lines are not.
pub const TARGET: &str = "exported_span";
pub const HEADER: &str = "traceparent";
const SHUTDOWN_TIMEOUT: Duration = Duration::from_millis(500);

/// `step!(PARENT, NAME, FIELDS...)`: a span under a `traceparent`, or the start of a trace if that is empty.
#[macro_export]
macro_rules! step {
    ($parent:expr, $($name_and_fields:tt)+) => {
        $crate::traces::under($parent, tracing::info_span!(target: $crate::traces::TARGET, parent: None, $($name_and_fields)+))
    };
}

pub fn under(traceparent: &str, span: Span) -> Span {
    if !span.is_disabled() {
        let carrier = HashMap::from([(HEADER.to_owned(), traceparent.to_owned())]);
        let _ = span.set_parent(TraceContextPropagator::new().extract_with_context(&Default::default(), &carrier));
    }
    span
}

/// The W3C `traceparent` of a span. Empty unless traces are exported.
pub fn traceparent(span: &Span) -> String {
    let mut carrier = HashMap::new();
    TraceContextPropagator::new().inject_context(&span.context(), &mut carrier);
    carrier.remove(HEADER).unwrap_or_default()
}

/// The OTLP exporter, which has its own thread. It queues 2,048 spans, and drops any more.
pub(crate) struct Exporter(SdkTracerProvider);

impl Exporter {
    pub fn start(program: &'static str, url: &str) -> Result<Self> {
        let scheme = url
            .parse::<Uri>()
            .ok()
            .and_then(|uri| uri.scheme_str().map(str::to_owned))
            .unwrap_or_default();
        ensure!(
            matches!(&*scheme, "http" | "https"),
            "--otlp-endpoint: expected a URL such as http://collector:4317"
        );
        let mut exporter = SpanExporter::builder().with_tonic().with_endpoint(url);
        if scheme == "https" {
            exporter = exporter.with_tls_config(ClientTlsConfig::new().trust_anchors(crate::tls::system_roots().roots));
        }
        let resource = Resource::builder().with_service_name(program).build();
        let provider = SdkTracerProvider::builder().with_batch_exporter(exporter.build().context("--otlp-endpoint")?);
        Ok(Self(provider.with_resource(resource).build()))
    }

    pub fn layer<S: Subscriber + for<'a> LookupSpan<'a>>(&self) -> impl Layer<S> + use<S> {
        let layer = tracing_opentelemetry::layer().with_tracer(self.0.tracer("rayfleet"));
        let layer = layer
            .with_location(false)
            .with_threads(false)
            .with_tracked_inactivity(false)
            .with_target(false);
        layer.with_filter(Targets::new().with_target(TARGET, tracing::Level::INFO))
    }

    pub async fn shut_down(self) {
        let _ = tokio::task::spawn_blocking(move || self.0.shutdown_with_timeout(SHUTDOWN_TIMEOUT)).await;
    }
}
