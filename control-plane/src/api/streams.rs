//! `AgentApi` and `GatewayApi`: the long-lived streams.

use std::sync::Arc;

use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use rayfleet_proto::{
    CLUSTER_ID_KEY, ClusterInstruction, LeaveRequest, LeaveResponse, OfferRoutesRequest, OfferRoutesResponse,
    POSITION_KEY, POSITION_PROOF_KEY, Position, REPLICA_KEY, Route, ServiceRef, SessionRequest, SessionResponse,
    StreamRoutesRequest, StreamRoutesResponse, TUNNEL_ADDRESS_KEY, VERSION_KEY, agent_api_server::AgentApi,
    gateway_api_server::GatewayApi,
};
use rayfleet_resources::names::MemberName;
use rayfleet_startup::renewal::host_and_port;
use tokio::task::yield_now;
use tokio_stream::wrappers::WatchStream;
use tonic::{Request, Response, Status, Streaming};

use super::{Api, Reply, Stream, batches, internal, into_parts, invalid, peer};
use crate::{
    clock,
    core::{Command, Instruction, Observation},
    error::Error,
    identity::{Authority, Principal},
    runtime::{
        FleetHandle, Published,
        watch_map::{Batch, Change, Subscriber},
    },
    store::records::GatewayRecord,
    traffic::Traced,
};

const MAX_OBSERVATIONS_AT_ONCE: usize = 256;
/// For what a gateway says of itself. It is enough for a DNS name and a port.
const MAX_LABEL_CHARS: usize = 260;

impl Api {
    /// Sends `outgoing` until the peer's messages end, or the caller is no longer trusted. The messages have their own
    /// task, so that a peer which is slow to read is still heard.
    pub(super) fn duplex<T: Send + 'static>(
        &self,
        caller: &Principal,
        outgoing: impl futures::Stream<Item = Result<T, Status>> + Send + 'static,
        incoming: Stream<Observation>,
    ) -> Reply<Stream<T>> {
        let distrusted = self.fleet.published.trust.distrusted(caller);
        let forwarded = forward(self.fleet.clone(), incoming);
        let ended = tokio::spawn(async {
            tokio::select! {
                biased;
                error = distrusted => error.into(),
                outcome = forwarded => outcome.err().unwrap_or_else(|| Status::cancelled("the client ended the stream")),
            }
        });
        let ended = ended.map(|outcome| Err(outcome.unwrap_or_else(internal))).into_stream();
        Ok(Response::new(
            stream::select_with_strategy(ended, outgoing, |(): &mut ()| stream::PollNext::Left).boxed(),
        ))
    }
}

/// Hands over all that has arrived at once. The runtime may plan for a while between two batches, and a peer that
/// sends more often than that would otherwise be heard later and later.
async fn forward(fleet: FleetHandle, observations: Stream<Observation>) -> Result<(), Status> {
    let mut batches = observations.try_ready_chunks(MAX_OBSERVATIONS_AT_ONCE);
    while let Some(batch) = batches.next().await {
        match batch {
            Ok(observations) => fleet.observe(observations).await?,
            Err(stream::TryReadyChunksError(observations, status)) => {
                fleet.observe(observations).await?;
                return Err(status);
            }
        }
    }
    Ok(())
}

fn metadata<'a, T>(request: &'a Request<T>, key: &str) -> &'a str {
    request
        .metadata()
        .get(key)
        .and_then(|value| value.to_str().ok())
        .unwrap_or_default()
}

fn position<T>(request: &Request<T>) -> Position {
    Position::parse(metadata(request, POSITION_KEY)).unwrap_or_default()
}

/// One message for each change, with its batch's generation.
fn messages<V: Send + Sync + 'static>(
    subscriber: Subscriber<V>,
    message: fn(Change<V>) -> SessionResponse,
) -> Stream<(u64, SessionResponse)> {
    let parts = batches(subscriber).map_ok(move |batch| {
        stream::iter(batch.changes).then(move |change| async move {
            // tonic gathers the messages that are ready in one buffer, which each member would then keep at that size.
            yield_now().await;
            Ok((batch.generation, message(change)))
        })
    });
    parts.try_flatten().boxed()
}

fn service_instruction((key, traced): Change<Traced<Instruction>>) -> SessionResponse {
    let instruction = match traced {
        Some(traced) => traced.value.to_message(&key, &traced.traceparent),
        None => Instruction::default().to_message(&key, ""),
    };
    SessionResponse {
        instructions: vec![instruction],
        ..SessionResponse::default()
    }
}

fn cluster_instruction((_, instruction): Change<ClusterInstruction>) -> SessionResponse {
    SessionResponse {
        clusters: Vec::from_iter(instruction.as_deref().cloned()),
        ..SessionResponse::default()
    }
}

#[tonic::async_trait]
impl AgentApi for Api {
    type SessionStream = Stream<SessionResponse>;

    async fn session(&self, request: Request<Streaming<SessionRequest>>) -> Reply<Self::SessionStream> {
        let position = position(&request);
        let cluster_id = metadata(&request, CLUSTER_ID_KEY).to_owned();
        let address = peer(&request)?.address;
        let (caller, incoming) = into_parts(request)?;
        let member = MemberName::from(caller.name.as_str());
        let session = self.fleet.new_session();
        let connect = Command::ConnectAgent {
            member: member.clone(),
            session,
            cluster_id,
            position,
        };
        self.fleet.command(&caller.actor, connect).await.inspect_err(|error| {
            if matches!(error, Error::Precondition(_)) {
                let cause = "its agent is in another cluster than its member, or is ahead of the store";
                self.refused_peers.record(address, cause);
            }
        })?;

        let published = self.fleet.published.clone();
        let instructions = published.instructions(&member);
        let services = messages(instructions.services.subscribe(), service_instruction);
        let clusters = messages(instructions.clusters.subscribe(), cluster_instruction);
        let gateways = WatchStream::new(published.gateways.subscribe()).map(|directory| {
            let response = SessionResponse {
                gateways: Some(directory),
                ..SessionResponse::default()
            };
            Ok((0, response))
        });
        // The two maps are not published in step, and an agent refuses a fence that goes back.
        let mut newest = if position.epoch == published.fence(0).epoch {
            position.generation
        } else {
            0
        };
        let outgoing =
            stream::select_all([services, clusters, gateways.boxed()]).map_ok(move |(generation, response)| {
                newest = newest.max(generation);
                SessionResponse {
                    fence: Some(published.fence(newest)),
                    ..response
                }
            });
        let incoming = incoming.map_ok(move |message| Observation::Agent {
            member: member.clone(),
            session,
            message,
        });
        self.duplex(&caller, outgoing, incoming.boxed())
    }
}

fn add_routes(update: &mut StreamRoutesResponse, batch: Batch<Traced<Route>>) {
    update.complete = batch.complete;
    for (key, route) in batch.changes {
        let Some(route) = route else {
            update.removed.push(ServiceRef::new(key.namespace, key.name));
            continue;
        };
        update.routes.push(route.value.clone());
        if !batch.complete && !route.traceparent.is_empty() {
            update.traceparents.push(route.traceparent.clone());
        }
    }
}

/// The first is the whole table, with the access list.
fn route_updates(
    published: Arc<Published>,
    authority: Arc<Authority>,
) -> impl futures::Stream<Item = Result<StreamRoutesResponse, Status>> {
    let routes = batches(published.routes.subscribe()).map_ok(Some);
    let access_changes = WatchStream::from_changes(published.access.subscribe()).map(|_| Ok(None));
    let mut generation = 0;
    let routes_first = |(): &mut ()| stream::PollNext::Left;
    stream::select_with_strategy(routes, access_changes, routes_first).map_ok(move |batch| {
        let mut update = StreamRoutesResponse::default();
        if batch.as_ref().is_none_or(|batch| batch.complete) {
            update.access = Some(published.access.borrow().clone());
        }
        if let Some(batch) = batch {
            generation = batch.generation;
            add_routes(&mut update, batch);
        }
        let mut fence = published.fence(generation);
        fence.proof = authority.proof_of(fence.position());
        update.fence = Some(fence);
        update
    })
}

fn tunnel_address(text: &str) -> Result<Option<String>, Status> {
    if text.is_empty() {
        return Ok(None);
    }
    if text.len() > MAX_LABEL_CHARS || host_and_port(text).is_err() {
        return Err(invalid(format!("{TUNNEL_ADDRESS_KEY}: expected HOST:PORT")));
    }
    Ok(Some(text.to_owned()))
}

#[tonic::async_trait]
impl GatewayApi for Api {
    type StreamRoutesStream = Stream<StreamRoutesResponse>;

    async fn stream_routes(&self, request: Request<Streaming<StreamRoutesRequest>>) -> Reply<Self::StreamRoutesStream> {
        let position = position(&request);
        let is_position_proven = self
            .authority
            .is_proof_of(position, metadata(&request, POSITION_PROOF_KEY));
        let replica = format!("{:.MAX_LABEL_CHARS$}", metadata(&request, REPLICA_KEY));
        let version = format!("{:.MAX_LABEL_CHARS$}", metadata(&request, VERSION_KEY));
        let tunnel_address = tunnel_address(metadata(&request, TUNNEL_ADDRESS_KEY))?;
        let (caller, incoming) = into_parts(request)?;
        let id: Arc<str> = caller.id.as_deref().unwrap_or_default().into();
        let session = self.fleet.new_session();
        let connect = Command::ConnectGateway {
            id: id.clone(),
            record: GatewayRecord {
                name: caller.name.clone(),
                replica,
                version,
            },
            tunnel_address,
            is_position_proven,
            session,
            position,
        };
        self.fleet.command(&caller.actor, connect).await?;

        let outgoing = route_updates(self.fleet.published.clone(), self.authority.clone());
        let (loads, services) = (self.loads.clone(), self.fleet.published.services.clone());
        let mut is_first = true;
        let incoming = incoming.map_ok(move |message| {
            // The first report has all that the gateway counted while it had no link, which is no rate of the present.
            if !std::mem::take(&mut is_first) {
                loads.record(session, &message, |key| services.get(key), clock::now());
            }
            Observation::Gateway {
                id: id.clone(),
                session,
                message,
            }
        });
        self.duplex(&caller, outgoing, incoming.boxed())
    }

    async fn offer_routes(&self, request: Request<OfferRoutesRequest>) -> Reply<OfferRoutesResponse> {
        let (caller, OfferRoutesRequest { fence, routes, revoked }) = into_parts(request)?;
        let position = fence.map(|fence| fence.position()).unwrap_or_default();
        let revoked = revoked.into_iter().collect();
        let offer = Command::OfferRoutes {
            position,
            routes,
            revoked,
        };
        self.fleet.command(&caller.actor, offer).await?;
        Ok(Response::new(OfferRoutesResponse {}))
    }

    async fn leave(&self, request: Request<LeaveRequest>) -> Reply<LeaveResponse> {
        let (caller, _) = into_parts(request)?;
        let id = caller.id.as_deref().unwrap_or_default().into();
        self.command(&caller, Command::ForgetGateway { id }).await
    }
}
