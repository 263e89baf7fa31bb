//! The gRPC server, and who may call what.

mod admin;
mod join;
mod links;

use std::sync::Arc;

use anyhow::Result;
use futures::{StreamExt, stream::BoxStream};
use rayfleet_proto::{
    DESCRIPTORS, MAX_MESSAGE_BYTES, agent_api_server::AgentApiServer, fleet_api_server::FleetApiServer,
    gateway_api_server::GatewayApiServer, join_api_server::JoinApiServer,
};
use rayfleet_startup::{join::Role, tls};
use tokio::net::TcpListener;
use tonic::{
    Request, Response, Status,
    service::{Interceptor, interceptor::InterceptedService},
    transport::{Server, ServerTlsConfig, server::TcpIncoming},
};

use crate::{
    authority::{Authority, Caller},
    board::{Batch, Follower},
    fleet::Fleet,
};

/// Anyone may call it, so it takes no more than a certificate request needs.
const MAX_JOIN_BYTES: usize = 16 << 10;
const MAX_STREAMS_PER_CONNECTION: u32 = 256;

type Answer<T> = Result<Response<T>, Status>;
type Stream<T> = BoxStream<'static, Result<T, Status>>;

pub struct Api {
    pub fleet: Fleet,
    pub authority: Authority,
    /// For join tokens.
    pub addresses: Vec<String>,
}

pub async fn serve(listener: TcpListener, tls: ServerTlsConfig, api: Api) -> Result<()> {
    let api = Arc::new(api);
    let (_, health) = tonic_health::server::health_reporter();
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let admin = FleetApiServer::from_arc(api.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES);
    let agents = AgentApiServer::from_arc(api.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES);
    let gateways = GatewayApiServer::from_arc(api.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES);
    Server::builder()
        .tls_config(tls)?
        .max_concurrent_streams(MAX_STREAMS_PER_CONNECTION)
        .http2_keepalive_interval(Some(tls::KEEP_ALIVE_INTERVAL * 5))
        .http2_keepalive_timeout(Some(tls::KEEP_ALIVE_TIMEOUT * 2))
        .add_service(health)
        .add_service(JoinApiServer::from_arc(api).max_decoding_message_size(MAX_JOIN_BYTES))
        .add_service(only(Role::Admin, admin))
        .add_service(only(Role::Admin, reflection().build_v1()?))
        .add_service(only(Role::Admin, reflection().build_v1alpha()?))
        .add_service(only(Role::Member, agents))
        .add_service(only(Role::Gateway, gateways))
        .serve_with_incoming(TcpIncoming::from(listener).with_nodelay(Some(true)))
        .await?;
    Ok(())
}

/// Guards a whole service, so that a new RPC cannot be left open, and refuses before a body is read.
fn only<S>(role: Role, service: S) -> InterceptedService<S, impl Interceptor + Clone> {
    InterceptedService::new(service, move |request: Request<()>| Caller::of(&request)?.require(role).map(|_| request))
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
