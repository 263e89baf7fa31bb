//! `WakeApi`: a gateway that has no serving copy raises this member's standby, without the control plane.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use hyper::server::conn::http2;
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use rayfleet_link::{Session, Trust, accept_peers};
use rayfleet_proto::{
    WakeRequest, WakeResponse,
    wake_api_server::{WakeApi, WakeApiServer},
};
use rayfleet_resources::names::ObjectKey;
use rayfleet_startup::{join::Role, tls};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
    time::timeout,
};
use tonic::{Request, Response, Status};

use super::readiness::Readiness;
use crate::{
    fleet::{copies::assignment, membership::belongs_to},
    identity::Admission,
    kubernetes::{is_deleting, write},
};

const MAX_REQUEST_BYTES: usize = 4 << 10;
const MAX_STREAMS: u32 = 256;
const CALL_TIMEOUT: Duration = Duration::from_secs(5);

/// Answers one connection.
struct WakeService {
    readiness: Arc<Readiness>,
    fleet_id: String,
    gateway: String,
}

pub async fn serve(listener: TcpListener, readiness: Arc<Readiness>) -> Result<()> {
    let trust = Trust::new(Role::Gateway);
    let (fleet_ids, fleet_id) = watch::channel(String::new());
    let followed = trust.clone();
    Admission::follow(&readiness.caches.client, move |admission| {
        fleet_ids.send_replace(admission.identity.fleet_id.clone());
        admission.apply_to(&followed);
    })
    .await;
    let answer = move |session: Session<TcpStream>| {
        let service = WakeService {
            readiness: readiness.clone(),
            fleet_id: fleet_id.borrow().clone(),
            gateway: session.peer.name.clone(),
        };
        answer(session, service)
    };
    accept_peers(listener, trust, answer).await;
    Ok(())
}

async fn answer(session: Session<TcpStream>, service: WakeService) {
    let api = WakeApiServer::new(service).max_decoding_message_size(MAX_REQUEST_BYTES);
    let connection = http2::Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .max_concurrent_streams(MAX_STREAMS)
        .keep_alive_interval(tls::KEEP_ALIVE_INTERVAL * 5)
        .serve_connection(TokioIo::new(session.stream), TowerToHyperService::new(api));
    tokio::select! {
        _ = connection => {}
        _ = session.revoked => {}
    }
}

#[tonic::async_trait]
impl WakeApi for WakeService {
    async fn wake(&self, request: Request<WakeRequest>) -> Result<Response<WakeResponse>, Status> {
        let service = request.into_inner().service.unwrap_or_default();
        let key = ObjectKey::new(service.namespace, service.name);
        let woken = timeout(CALL_TIMEOUT, self.wake_copy(&key)).await;
        let serving = woken.map_err(|_| Status::unavailable("the Kubernetes API does not answer"))??;
        Ok(Response::new(WakeResponse { serving }))
    }
}

impl WakeService {
    /// Raises the copy to full capacity, and returns whether it serves already.
    async fn wake_copy(&self, key: &ObjectKey) -> Result<bool, Status> {
        let copy = (self.readiness.copy(key))
            .filter(|copy| belongs_to(&**copy, &self.fleet_id) && !is_deleting(&**copy))
            .ok_or_else(|| Status::not_found("there is no such copy here"))?;
        if let Some(patch) = assignment::wake_patch(&copy) {
            match write::merge_if_unchanged(&self.readiness.caches.client, &*copy, patch).await {
                Ok(_) => tracing::info!(service = %key, gateway = self.gateway, "woken by a gateway"),
                // The gateway asks again in a moment.
                Err(error) if write::is_conflict(&error) => {}
                Err(error) => return Err(Status::unavailable(write::explain(&error))),
            }
        }
        Ok(self.readiness.can_serve(copy).await)
    }
}

#[cfg(test)]
mod tests {
    use http::StatusCode;
    use parking_lot::Mutex;
    use rayfleet_resources::ray::ServeConfig;
    use serde_json::{Value, json};
    use tonic::Code;

    use super::*;
    use crate::{
        fakes::{FakeDashboard, Reply, RunningService},
        serve::ServeMonitors,
    };

    /// Wakes a copy of the fleet `ours` that has been woken twice. Returns the outcome, and the patches that were sent.
    async fn wake(fleet_id: &str, capacity: u32, refusal: Option<StatusCode>) -> (Result<(), Code>, Vec<Value>) {
        let mut objects = RunningService::new(&FakeDashboard::start(0).await);
        let annotations = json!({
            "rayfleet.dev/capacity-percent": capacity.to_string(),
            "rayfleet.dev/full-capacity": "80",
            "rayfleet.dev/wakes": "2",
        });
        let metadata = &mut objects.service.metadata;
        metadata.annotations = serde_json::from_value(annotations).unwrap();
        metadata.labels = serde_json::from_value(json!({"rayfleet.dev/fleet": "ours"})).unwrap();
        metadata.resource_version = Some("7".to_owned());

        let patches = Arc::new(Mutex::new(Vec::new()));
        let sent = patches.clone();
        let patched = json!(objects.service);
        let caches = objects.caches(move |call| {
            sent.lock().push(call.body);
            refusal.map_or(Reply::Object(patched.clone()), Reply::Error)
        });
        let readiness = Arc::new(Readiness::new(ServeMonitors::new(caches.await)));
        let service = WakeService {
            readiness,
            fleet_id: fleet_id.to_owned(),
            gateway: "edge".to_owned(),
        };
        let outcome = service.wake_copy(&ObjectKey::new("ml", "chat")).await;
        let outcome = outcome.map(|is_serving| assert!(!is_serving, "it has no replica yet"));
        (outcome.map_err(|status| status.code()), patches.lock().clone())
    }

    #[tokio::test]
    async fn a_standby_is_raised_to_the_users_own_capacity_and_the_wake_is_counted() {
        let (outcome, patches) = wake("ours", 0, None).await;
        assert_eq!((outcome, patches.len()), (Ok(()), 1));
        let annotations = json!({"rayfleet.dev/capacity-percent": "100", "rayfleet.dev/wakes": "3"});
        assert_eq!(
            patches[0]["metadata"],
            json!({"annotations": annotations, "resourceVersion": "7"})
        );
        let config = ServeConfig::parse(patches[0]["spec"]["serveConfigV2"].as_str().unwrap()).unwrap();
        assert_eq!(config.target_capacity(), 80.0);
    }

    #[tokio::test]
    async fn a_copy_at_full_capacity_or_of_another_fleet_is_not_written() {
        assert_eq!(wake("ours", 100, None).await, (Ok(()), Vec::new()));
        assert_eq!(wake("theirs", 0, None).await, (Err(Code::NotFound), Vec::new()));
    }

    #[tokio::test]
    async fn a_conflict_is_no_error_but_a_refusal_is() {
        assert_eq!(wake("ours", 0, Some(StatusCode::CONFLICT)).await.0, Ok(()));
        assert_eq!(
            wake("ours", 0, Some(StatusCode::FORBIDDEN)).await.0,
            Err(Code::Unavailable)
        );
    }
}
