//! Sets up logs and traces.

use std::{io::IsTerminal, net::SocketAddr, process::ExitCode};

use anyhow::Result;
use clap::{Args, ValueEnum};
use tracing_appender::non_blocking::NonBlockingBuilder;
use tracing_subscriber::{EnvFilter, Layer, fmt, layer::SubscriberExt, util::SubscriberInitExt};

use crate::{process, traces};

/// A thread of its own writes the log, and further lines are dropped, so that a blocked pipe stops nothing.
const MAX_UNWRITTEN_LINES: usize = 20_000;

#[derive(Args, Clone)]
#[command(next_help_heading = "Telemetry")]
pub struct Telemetry {
    /// Logs go to standard error, filtered by $RAYFLEET_LOG
    #[arg(long, env = "RAYFLEET_LOG_FORMAT", default_value = "text")]
    log_format: LogFormat,
    /// Where to serve /metrics, /healthz and /readyz, without authentication
    #[arg(long, value_name = "ADDR")]
    pub metrics_listen: Option<SocketAddr>,
    /// Send traces to this OTLP/gRPC collector, such as http://collector:4317
    #[arg(long, value_name = "URL", env = "OTEL_EXPORTER_OTLP_ENDPOINT")]
    otlp_endpoint: Option<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

fn log_filter() -> EnvFilter {
    let filter = EnvFilter::try_from_env("RAYFLEET_LOG").unwrap_or_else(|_| EnvFilter::new("info"));
    // kube logs whole responses that it cannot read, and those hold Serve configs and Secrets.
    let always = ["kube_client=error".to_owned(), format!("{}=off", traces::TARGET)];
    always
        .iter()
        .filter_map(|directive| directive.parse().ok())
        .fold(filter, EnvFilter::add_directive)
}

impl Telemetry {
    /// Sets up logs and traces, runs the program, and reports its failure in the chosen log format.
    pub async fn run_program(self, program: &'static str, run: impl Future<Output = Result<()>>) -> ExitCode {
        let endpoint = self.otlp_endpoint.as_deref().filter(|url| !url.is_empty());
        let exporter = match endpoint.map(|url| traces::Exporter::start(program, url)).transpose() {
            Ok(exporter) => exporter,
            Err(error) => return process::exit_code(Err(error)),
        };
        let (writer, flush_on_drop) = NonBlockingBuilder::default()
            .buffered_lines_limit(MAX_UNWRITTEN_LINES)
            .finish(std::io::stderr());
        let logs = fmt::layer().with_writer(writer);
        let logs = match self.log_format {
            LogFormat::Text => logs.with_ansi(std::io::stderr().is_terminal()).boxed(),
            LogFormat::Json => logs
                .json()
                .flatten_event(true)
                .with_current_span(false)
                .with_span_list(false)
                .boxed(),
        };
        let spans = exporter.as_ref().map(traces::Exporter::layer);
        tracing_subscriber::registry()
            .with(logs.with_filter(log_filter()))
            .with(spans)
            .init();

        let outcome = Box::pin(run).await;
        if let Some(exporter) = exporter {
            exporter.shut_down().await;
        }
        match (outcome, self.log_format) {
            (Err(error), LogFormat::Json) => {
                tracing::error!(cause = process::describe(&error), "stopping");
                ExitCode::FAILURE
            }
            (outcome, _) => {
                // So that the error is the last line.
                drop(flush_on_drop);
                process::exit_code(outcome)
            }
        }
    }
}
