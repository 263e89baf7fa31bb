//! `WakeApi`: a gateway that has no serving copy raises this member's standby, without the control plane.

use std::{pin::pin, sync::Arc, time::Duration};

use anyhow::Result;
use futures::StreamExt;
use rayfleet_proto::{
    WakeRequest, WakeResponse,
    wake_api_server::{WakeApi, WakeApiServer},
};
use rayfleet_resources::names::ObjectKey;
use rayfleet_startup::{
    caller::Caller,
    join::{Identity, Role},
    tls,
};
use tokio::{net::TcpListener, sync::Semaphore};
use tonic::{Request, Response, Status, service::interceptor::InterceptedService, transport::Server};

use super::{incoming, readiness::Readiness};
use crate::{
    fleet::{copies::assignment, identity::IdentitySecret, membership::belongs_to},
    kubernetes::{is_deleting, write},
};

const MAX_REQUEST_BYTES: usize = 4 << 10;
const MAX_CONNECTIONS: usize = 512;
const MAX_STREAMS: u32 = 256;
/// A certificate is checked only when its connection opens.
const MAX_CONNECTION_AGE: Duration = Duration::from_secs(600);
const CALL_TIMEOUT: Duration = Duration::from_secs(5);

struct WakeService {
    readiness: Arc<Readiness>,
    fleet_id: String,
}

/// The server starts again with each new certificate.
pub async fn serve(listener: TcpListener, readiness: Arc<Readiness>) -> Result<()> {
    let mut identities = pin!(IdentitySecret::new(&readiness.caches.client).follow());
    let mut next = identities.next().await;
    while let Some(identity) = next {
        next = tokio::select! {
            next = identities.next() => next,
            outcome = serve_as(identity, &listener, readiness.clone()) => return outcome,
        };
    }
    Ok(())
}

async fn serve_as(identity: Identity, listener: &TcpListener, readiness: Arc<Readiness>) -> Result<()> {
    let connections = incoming::connections(listener, Semaphore::new(MAX_CONNECTIONS).into());
    let api = WakeApiServer::new(WakeService {
        readiness,
        fleet_id: identity.fleet_id,
    });
    let gateways_only = |request: Request<()>| Caller::of(&request)?.require(Role::Gateway).map(|_| request);
    Server::builder()
        .tls_config(identity.credentials.server_tls())?
        .timeout(CALL_TIMEOUT)
        .max_connection_age(MAX_CONNECTION_AGE)
        .max_concurrent_streams(MAX_STREAMS)
        .http2_keepalive_interval(Some(tls::KEEP_ALIVE_INTERVAL * 5))
        .add_service(InterceptedService::new(
            api.max_decoding_message_size(MAX_REQUEST_BYTES),
            gateways_only,
        ))
        .serve_with_incoming(connections)
        .await?;
    Ok(())
}

#[tonic::async_trait]
impl WakeApi for WakeService {
    async fn wake(&self, request: Request<WakeRequest>) -> Result<Response<WakeResponse>, Status> {
        let gateway = Caller::of(&request)?.name;
        let service = request.into_inner().service.unwrap_or_default();
        let key = ObjectKey::new(service.namespace, service.name);
        Ok(Response::new(WakeResponse {
            serving: self.wake_copy(&key, &gateway).await?,
        }))
    }
}

impl WakeService {
    /// Raises the copy to full capacity, and returns whether it serves already.
    async fn wake_copy(&self, key: &ObjectKey, gateway: &str) -> Result<bool, Status> {
        let copy = (self.readiness.copy(key))
            .filter(|copy| belongs_to(&**copy, &self.fleet_id) && !is_deleting(&**copy))
            .ok_or_else(|| Status::not_found("there is no such copy here"))?;
        if let Some(patch) = assignment::wake_patch(&copy) {
            match write::merge_if_unchanged(&self.readiness.caches.client, &*copy, patch).await {
                Ok(_) => tracing::info!(service = %key, gateway, "woken by a gateway"),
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
        };
        let outcome = service.wake_copy(&ObjectKey::new("ml", "chat"), "gateway").await;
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
