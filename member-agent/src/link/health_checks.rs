//! The plain HTTP listener that load balancers ask.

use std::{convert::Infallible, sync::Arc, time::Duration};

use http::{Response, StatusCode, Uri, header};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use rayfleet_resources::names::ObjectKey;
use tokio::{net::TcpListener, sync::Semaphore, time::sleep};

use super::{assignment, readiness::Readiness};

const MAX_CONNECTIONS: usize = 512;
const MAX_HEAD_BYTES: usize = 8 << 10;
const HEAD_TIMEOUT: Duration = Duration::from_secs(5);

pub async fn serve(listener: TcpListener, readiness: Arc<Readiness>) {
    let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(slot) = slots.clone().acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await.inspect_err(|cause| tracing::warn!(%cause, "cannot accept"))
        else {
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        let readiness = readiness.clone();
        let service = service_fn(move |request| {
            let readiness = readiness.clone();
            async move {
                let (status, text) = answer(&readiness, request.uri()).await;
                let mut response = Response::new(format!("{text}\n"));
                *response.status_mut() = status;
                response.headers_mut().insert(header::CACHE_CONTROL, header::HeaderValue::from_static("no-store"));
                Ok::<_, Infallible>(response)
            }
        });
        tokio::spawn(async move {
            let mut builder = http1::Builder::new();
            builder.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT).max_buf_size(MAX_HEAD_BYTES);
            let _ = builder.keep_alive(false).serve_connection(TokioIo::new(stream), service).await;
            drop(slot);
        });
    }
}

async fn answer(readiness: &Arc<Readiness>, uri: &Uri) -> (StatusCode, &'static str) {
    let key = match uri.path().split('/').collect::<Vec<_>>()[..] {
        ["", "healthz"] => return (StatusCode::OK, "ok"),
        ["", "ready", namespace, name] => ObjectKey::new(namespace, name),
        _ => return (StatusCode::NOT_FOUND, "try /ready/NAMESPACE/NAME"),
    };
    let mut must_be_active = false;
    for parameter in uri.query().unwrap_or_default().split('&') {
        match parameter.strip_prefix("role=") {
            Some("active") => must_be_active = true,
            Some(_) => return (StatusCode::BAD_REQUEST, "the only role that can be asked for is active"),
            None => {}
        }
    }
    let Some(copy) = readiness.copy(&key) else { return (StatusCode::NOT_FOUND, "there is no such copy here") };
    match assignment::role(&copy) {
        "draining" => (StatusCode::SERVICE_UNAVAILABLE, "draining"),
        role if must_be_active && role != "active" => (StatusCode::SERVICE_UNAVAILABLE, "not active"),
        _ if readiness.can_serve(copy.clone()).await => (StatusCode::OK, "ready"),
        _ => (StatusCode::SERVICE_UNAVAILABLE, "not serving"),
    }
}
