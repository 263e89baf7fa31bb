//! All that a leader serves: gRPC, and on the same port the rest.

mod admin;
mod fleet;
mod join;
mod limits;
mod links;
mod listing;
mod permissions;
pub mod validation;
mod watching;
mod web;

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use futures::{StreamExt, stream::BoxStream};
use hyper::body::Incoming;
use rayfleet_proto::{
    DESCRIPTORS, MAX_MESSAGE_BYTES, admin_api_server::AdminApiServer, agent_api_server::AgentApiServer,
    fleet_api_server::FleetApiServer, gateway_api_server::GatewayApiServer, join_api_server::JoinApiServer, well_known,
};
use rayfleet_startup::{join::Role, step, token::JoinToken, traces};
use tonic::{Request, Response, Status, body::Body, service::Routes};
use tower::ServiceExt;
use tracing::{Instrument, Span};

use self::{
    limits::{FailedJoins, Watches},
    validation::invalid,
};
use crate::{
    access::{Authority, Oidc, Principal, Seal, YEAR},
    board::{Batch, Follower},
    door::Refusals,
    fleet::Fleet,
};

/// Anyone may call it, so it takes no more than a certificate request needs.
const MAX_JOIN_BYTES: usize = 16 << 10;
/// Twice the largest apply, which then gets the clearer error.
const MAX_REQUEST_BYTES: usize = 8 << 20;
const DAY: Duration = Duration::from_secs(24 * 3600);

type Answer<T> = Result<Response<T>, Status>;
type Stream<T> = BoxStream<'static, Result<T, Status>>;

/// What holds for a replica's whole life.
pub struct Settings {
    /// For tokens and renewals.
    pub addresses: Vec<String>,
    pub own_address: String,
    pub listening: SocketAddr,
    pub certificate_lifetime: Duration,
    pub seal: Seal,
    pub oidc: Option<Arc<Oidc>>,
}

/// The other end of a connection.
#[derive(Clone)]
pub struct Peer {
    pub address: IpAddr,
    /// From its certificate, if it showed one.
    pub key_id: Option<String>,
}

pub struct Api {
    fleet: Fleet,
    authority: Arc<Authority>,
    settings: Arc<Settings>,
    refusals: Arc<Refusals>,
    failed_joins: FailedJoins,
    watches: Watches,
}

#[derive(Clone)]
pub struct Server {
    api: Arc<Api>,
    routes: Routes,
    web: axum::Router,
}

impl Api {
    pub fn new(fleet: Fleet, authority: Arc<Authority>, settings: Arc<Settings>, refusals: Arc<Refusals>) -> Self {
        Self { fleet, authority, settings, refusals, failed_joins: FailedJoins::default(), watches: Watches::default() }
    }

    pub fn serve(self) -> Result<Server> {
        let api = Arc::new(self);
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        };
        let routes = Routes::new(tonic_health::server::health_reporter().1)
            .add_service(reflection().build_v1()?)
            .add_service(reflection().build_v1alpha()?)
            .add_service(JoinApiServer::from_arc(api.clone()).max_decoding_message_size(MAX_JOIN_BYTES))
            .add_service(FleetApiServer::from_arc(api.clone()).max_decoding_message_size(MAX_REQUEST_BYTES))
            .add_service(AdminApiServer::from_arc(api.clone()).max_decoding_message_size(MAX_REQUEST_BYTES))
            .add_service(AgentApiServer::from_arc(api.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES))
            .add_service(GatewayApiServer::from_arc(api.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES));
        Ok(Server { web: web::router(api.clone()), api, routes: routes.prepare() })
    }

    fn reveal(&self, secret: String) -> String {
        JoinToken { addresses: self.settings.addresses.clone(), authority_pin: self.authority.pin(), secret }.reveal()
    }
}

impl Server {
    pub fn fleet(&self) -> &Fleet {
        &self.api.fleet
    }

    /// A caller is refused before its body is read.
    pub async fn answer(self, mut request: http::Request<Incoming>, peer: Peer) -> http::Response<Body> {
        request.extensions_mut().insert(peer.clone());
        if !is_grpc(&request) {
            let Ok(response) = self.web.oneshot(request).await;
            return response.map(Body::new);
        }
        let mut span = Span::none();
        if let Some(role) = permissions::role_for(request.uri().path()) {
            match self.api.admit(role, request.headers(), &peer).await {
                Ok(caller) => drop(request.extensions_mut().insert(caller)),
                Err(refusal) => return refusal.into_http(),
            }
            span = span_of(role, request.uri().path(), request.headers());
        }
        let Ok(response) = self.routes.oneshot(request).instrument(span).await;
        response
    }
}

fn is_grpc<B>(request: &http::Request<B>) -> bool {
    request
        .headers()
        .get(http::header::CONTENT_TYPE)
        .is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"))
}

/// In the form that the caller speaks.
pub fn refuse<B>(request: &http::Request<B>, status: Status) -> http::Response<Body> {
    if is_grpc(request) { status.into_http() } else { web::refusal(&status).map(Body::new) }
}

/// Only the calls that change services are traced, under the caller's own trace if it names one.
fn span_of(role: Role, call: &str, headers: &http::HeaderMap) -> Span {
    let parent = headers.get(traces::HEADER).and_then(|value| value.to_str().ok()).unwrap_or_default();
    match role {
        Role::Editor => step!(parent, "call", otel.name = call.trim_start_matches('/'), otel.kind = "server"),
        _ => Span::none(),
    }
}

/// Who is asking, and what.
fn open<T>(mut request: Request<T>) -> Result<(Principal, T), Status> {
    let caller = request.extensions_mut().remove().ok_or_else(|| Status::internal("the caller was not identified"))?;
    Ok((caller, request.into_inner()))
}

fn peer<T>(request: &Request<T>) -> Result<Peer, Status> {
    request.extensions().get().cloned().ok_or_else(|| internal("the peer is not known"))
}

fn internal(error: impl ToString) -> Status {
    Status::internal(error.to_string())
}

/// A day if it is not given.
fn up_to_a_year(field: &str, given: Option<well_known::Duration>) -> Result<Duration, Status> {
    let duration = given.map_or(DAY, |it| {
        Duration::try_from_secs_f64(it.seconds as f64 + f64::from(it.nanos) / 1e9).unwrap_or_default()
    });
    let refusal = || invalid(format!("{field}: must be above 0 and at most 365 days"));
    (!duration.is_zero() && duration <= YEAR).then_some(duration).ok_or_else(refusal)
}

/// A batch is taken only when the client is ready for it, which is what lets a slow client skip ahead.
fn batches<V: Send + Sync + 'static>(follower: Follower<V>) -> Stream<Batch<V>> {
    let next = async |follower: Option<Follower<V>>| {
        let mut follower = follower?;
        Some(match follower.next().await {
            Some(batch) => (Ok(batch), Some(follower)),
            None => (Err(Status::resource_exhausted("the stream fell too far behind; open a new one")), None),
        })
    };
    futures::stream::unfold(Some(follower), next).boxed()
}
