//! `WakeApi`: a gateway that has no serving copy raises this member's standby, with no word from the control plane.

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

use super::{assignment, identity::IdentitySecret, incoming, readiness::Readiness};
use crate::kubernetes::{is_deleting, write};

const MAX_REQUEST_BYTES: usize = 4 << 10;
const MAX_CONNECTIONS: usize = 512;
const MAX_STREAMS: u32 = 256;
/// A certificate is checked only when its connection opens.
const MAX_CONNECTION_AGE: Duration = Duration::from_secs(600);
const CALL_TIMEOUT: Duration = Duration::from_secs(5);

struct Waking {
    readiness: Arc<Readiness>,
    fleet_id: String,
}

/// It starts anew with each certificate.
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
    let api = WakeApiServer::new(Waking { readiness, fleet_id: identity.fleet_id });
    let gateways_only = |request: Request<()>| Caller::of(&request)?.require(Role::Gateway).map(|_| request);
    Server::builder()
        .tls_config(identity.credentials.server_tls())?
        .timeout(CALL_TIMEOUT)
        .max_connection_age(MAX_CONNECTION_AGE)
        .max_concurrent_streams(MAX_STREAMS)
        .http2_keepalive_interval(Some(tls::KEEP_ALIVE_INTERVAL * 5))
        .add_service(InterceptedService::new(api.max_decoding_message_size(MAX_REQUEST_BYTES), gateways_only))
        .serve_with_incoming(connections)
        .await?;
    Ok(())
}

#[tonic::async_trait]
impl WakeApi for Waking {
    async fn wake(&self, request: Request<WakeRequest>) -> Result<Response<WakeResponse>, Status> {
        let gateway = Caller::of(&request)?.name;
        let service = request.into_inner().service.unwrap_or_default();
        let key = ObjectKey::new(service.namespace, service.name);
        let copy = (self.readiness.copy(&key))
            .filter(|copy| assignment::belongs_to(&**copy, &self.fleet_id) && !is_deleting(&**copy))
            .ok_or_else(|| Status::not_found("there is no such copy here"))?;
        if let Some(patch) = assignment::awakening(&copy) {
            match write::merge_if_unchanged(&self.readiness.caches.client, &*copy, patch).await {
                Ok(_) => tracing::info!(service = %key, gateway, "woken by a gateway"),
                // The gateway asks again in a moment.
                Err(error) if write::is_stale(&error) => {}
                Err(error) => return Err(Status::unavailable(write::explain(&error))),
            }
        }
        Ok(Response::new(WakeResponse { serving: self.readiness.can_serve(copy).await }))
    }
}
