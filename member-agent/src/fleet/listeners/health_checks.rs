//! The plain HTTP listener that load balancers ask.

use std::sync::Arc;

use http::{StatusCode, Uri};
use rayfleet_resources::names::ObjectKey;
use rayfleet_startup::listen;
use tokio::net::TcpListener;

use super::readiness::Readiness;
use crate::fleet::copies::assignment;

pub async fn serve(listener: TcpListener, readiness: Arc<Readiness>) {
    let respond = move |uri| {
        let readiness = readiness.clone();
        async move {
            let (status, text) = answer(&readiness, &uri).await;
            listen::text(status, text)
        }
    };
    listen::serve_plain_http(listener, respond).await;
}

async fn answer(readiness: &Readiness, uri: &Uri) -> (StatusCode, &'static str) {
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
    let Some(copy) = readiness.copy(&key) else {
        return (StatusCode::NOT_FOUND, "there is no such copy here");
    };
    match assignment::role(&copy) {
        "draining" => (StatusCode::SERVICE_UNAVAILABLE, "draining"),
        role if must_be_active && role != "active" => (StatusCode::SERVICE_UNAVAILABLE, "not active"),
        _ if readiness.can_serve(copy.clone()).await => (StatusCode::OK, "ready"),
        _ => (StatusCode::SERVICE_UNAVAILABLE, "not serving"),
    }
}
