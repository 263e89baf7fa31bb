//! `AgentApi` and `GatewayApi`: the long-lived streams.

use std::sync::Arc;

use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use rayfleet_proto::{
    CLUSTER_ID_KEY, ClusterInstruction, OfferRoutesRequest, OfferRoutesResponse, POSITION_KEY, Position, Route,
    ServiceRef, SessionRequest, SessionResponse, StreamRoutesRequest, StreamRoutesResponse, agent_api_server::AgentApi,
    gateway_api_server::GatewayApi,
};
use rayfleet_resources::names::MemberName;
use tonic::{Request, Response, Status, Streaming};

use super::{Api, Reply, Stream, batches, internal, into_parts, peer};
use crate::{
    core::{Command, Instruction, Observation},
    error::Error,
    identity::Principal,
    runtime::{
        FleetHandle,
        watch_map::{Batch, Change, Subscriber},
    },
    traffic::Traced,
};

/// So many of the largest instructions fit in one message.
const INSTRUCTIONS_IN_A_MESSAGE: usize = 32;
const MAX_OBSERVATIONS_AT_ONCE: usize = 256;

impl Api {
    /// Sends `outgoing` until the peer's messages end, or the caller is no longer trusted. The messages have their own
    /// task, so that a peer which is slow to read is still heard.
    fn duplex<T: Send + 'static>(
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

/// Splits each batch into messages, and gives each with its batch's generation.
fn messages<V: Send + Sync + 'static>(
    subscriber: Subscriber<V>,
    message: fn(&[Change<V>]) -> SessionResponse,
) -> Stream<(u64, SessionResponse)> {
    let parts = batches(subscriber).map_ok(
        move |Batch {
                  generation, changes, ..
              }| {
            stream::iter((0..changes.len()).step_by(INSTRUCTIONS_IN_A_MESSAGE)).map(move |start| {
                let end = changes.len().min(start + INSTRUCTIONS_IN_A_MESSAGE);
                Ok((generation, message(&changes[start..end])))
            })
        },
    );
    parts.try_flatten().boxed()
}

fn service_instructions(changes: &[Change<Traced<Instruction>>]) -> SessionResponse {
    let instructions = changes.iter().map(|(key, traced)| match traced {
        Some(traced) => traced.value.to_message(key, &traced.traceparent),
        None => Instruction::default().to_message(key, ""),
    });
    SessionResponse {
        instructions: instructions.collect(),
        ..SessionResponse::default()
    }
}

fn cluster_instructions(changes: &[Change<ClusterInstruction>]) -> SessionResponse {
    let clusters = changes
        .iter()
        .filter_map(|(_, instruction)| instruction.as_deref().cloned());
    SessionResponse {
        clusters: clusters.collect(),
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
        let services = messages(instructions.services.subscribe(), service_instructions);
        let clusters = messages(instructions.clusters.subscribe(), cluster_instructions);
        // The two maps are not published in step, and an agent refuses a fence that goes back.
        let mut newest = if position.epoch == published.fence(0).epoch {
            position.generation
        } else {
            0
        };
        let outgoing = stream::select(services, clusters).map_ok(move |(generation, response)| {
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

fn route_update(batch: Batch<Traced<Route>>) -> StreamRoutesResponse {
    let mut update = StreamRoutesResponse {
        complete: batch.complete,
        ..Default::default()
    };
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
    update
}

#[tonic::async_trait]
impl GatewayApi for Api {
    type StreamRoutesStream = Stream<StreamRoutesResponse>;

    async fn stream_routes(&self, request: Request<Streaming<StreamRoutesRequest>>) -> Reply<Self::StreamRoutesStream> {
        let position = position(&request);
        let (caller, incoming) = into_parts(request)?;
        let id: Arc<str> = caller.id.as_deref().unwrap_or_default().into();
        let session = self.fleet.new_session();
        let connect = Command::ConnectGateway {
            id: id.clone(),
            name: caller.name.clone(),
            session,
            position,
        };
        self.fleet.command(&caller.actor, connect).await?;

        let published = self.fleet.published.clone();
        let outgoing = batches(published.routes.subscribe()).map_ok(move |batch| StreamRoutesResponse {
            fence: Some(published.fence(batch.generation)),
            ..route_update(batch)
        });
        let incoming = incoming.map_ok(move |message| Observation::Gateway {
            id: id.clone(),
            session,
            message,
        });
        self.duplex(&caller, outgoing, incoming.boxed())
    }

    async fn offer_routes(&self, request: Request<OfferRoutesRequest>) -> Reply<OfferRoutesResponse> {
        let (caller, OfferRoutesRequest { fence, routes }) = into_parts(request)?;
        let position = fence.map(|fence| fence.position()).unwrap_or_default();
        self.fleet
            .command(&caller.actor, Command::OfferRoutes { position, routes })
            .await?;
        Ok(Response::new(OfferRoutesResponse {}))
    }
}
