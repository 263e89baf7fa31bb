//! `AgentApi` and `GatewayApi`: the long-lived streams.

use std::{pin::pin, sync::Arc};

use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use rayfleet_proto::{agent_api_server::AgentApi, gateway_api_server::GatewayApi, *};

use tonic::{Request, Response, Status, Streaming};

use super::{Answer, Api, Stream, batches, open};
use crate::{
    board::{Batch, Change, Follower},
    fleet::{Coordinator, Fleet, Order},
};

/// Sends `outgoing` until `incoming` ends, or the caller is `distrusted`. Those have their own task, so that a peer
/// which is slow to read is still heard.
fn duplex<T: Send + 'static>(
    outgoing: impl futures::Stream<Item = Result<T, Status>> + Send + 'static,
    incoming: impl Future<Output = Result<(), Status>> + Send + 'static,
    distrusted: impl Future<Output = Status> + Send + 'static,
) -> Answer<Stream<T>> {
    let ended = tokio::spawn(async {
        tokio::select! {
            biased;
            status = distrusted => status,
            outcome = incoming => outcome.err().unwrap_or_else(|| Status::cancelled("the client ended the stream")),
        }
    });
    let ended = ended.map(|outcome| Err(outcome.unwrap_or_else(super::internal))).into_stream();
    Ok(Response::new(stream::select_with_strategy(ended, outgoing, |(): &mut ()| stream::PollNext::Left).boxed()))
}

/// Hands over all that has arrived at once. The coordinator may plan for a while between two calls, and a peer that
/// sends more often than that would otherwise be heard later and later.
async fn hear<M: Send + 'static>(
    fleet: Fleet,
    messages: impl futures::Stream<Item = Result<M, Status>>,
    take: impl Fn(&mut Coordinator, M) -> Result<(), Status> + Clone + Send + 'static,
) -> Result<(), Status> {
    const MAX_AT_ONCE: usize = 256;
    let mut batches = pin!(messages.ready_chunks(MAX_AT_ONCE));
    while let Some(batch) = batches.next().await {
        let take = take.clone();
        fleet.with(move |fleet| batch.into_iter().try_for_each(|message| take(fleet, message?))).await?;
    }
    Ok(())
}

fn metadata<'a, T>(request: &'a Request<T>, key: &str) -> &'a str {
    request.metadata().get(key).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

fn position<T>(request: &Request<T>) -> Position {
    Position::parse(metadata(request, POSITION_KEY)).unwrap_or_default()
}

/// With their generations. So many of the largest instructions fit in one message.
fn in_parts<V: Send + Sync + 'static>(
    follower: Follower<V>,
    message: fn(&[Change<V>]) -> SessionResponse,
) -> Stream<(u64, SessionResponse)> {
    const PART: usize = 32;
    let parts = batches(follower).map_ok(move |Batch { generation, changes, .. }| {
        stream::iter((0..changes.len()).step_by(PART))
            .map(move |start| Ok((generation, message(&changes[start..changes.len().min(start + PART)]))))
    });
    parts.try_flatten().boxed()
}

#[tonic::async_trait]
impl AgentApi for Api {
    type SessionStream = Stream<SessionResponse>;

    async fn session(&self, request: Request<Streaming<SessionRequest>>) -> Answer<Self::SessionStream> {
        let (position, cluster) = (position(&request), metadata(&request, CLUSTER_ID_KEY).to_owned());
        let (address, (caller, messages)) = (super::peer(&request)?.address, open(request)?);
        let name: Arc<str> = caller.name.as_str().into();
        let member = name.clone();
        let opened =
            self.fleet.order(&caller.actor, move |fleet| Box::pin(fleet.open_session(member, cluster, position))).await;
        let (session, instructions, clusters) = opened.inspect_err(|refusal| {
            if refusal.code() == tonic::Code::FailedPrecondition {
                self.refusals
                    .note(address, "its agent is in another cluster than its member, or is ahead of the store");
            }
        })?;

        let instructions = in_parts(instructions, |part| {
            let instructions = part.iter().map(|(key, order)| {
                let (order, traceparent) = order.as_ref().map(|it| (&it.value, &*it.traceparent)).unzip();
                Order::instruction(order, key, traceparent.unwrap_or_default())
            });
            SessionResponse { instructions: instructions.collect(), ..SessionResponse::default() }
        });
        let clusters = in_parts(clusters, |part| SessionResponse {
            clusters: part.iter().filter_map(|(_, value)| value.as_deref().cloned()).collect(),
            ..SessionResponse::default()
        });
        // The two boards are not posted to in step, and an agent refuses a fence that goes back.
        let (fleet, mut newest) =
            (self.fleet.clone(), if position.epoch == self.fleet.fence(0).epoch { position.generation } else { 0 });
        let outgoing = stream::select(instructions, clusters).map_ok(move |(generation, response)| {
            newest = newest.max(generation);
            SessionResponse { fence: Some(fleet.fence(newest)), ..response }
        });
        let messages = messages.enumerate().map(|(index, message)| message.map(|message| (message, index == 0)));
        let incoming = hear(self.fleet.clone(), messages, move |fleet, (message, is_first)| {
            fleet.hear_member(&name, session, message, is_first)
        });
        duplex(outgoing, incoming, self.fleet.registry.distrusted(&caller))
    }
}

#[tonic::async_trait]
impl GatewayApi for Api {
    type StreamRoutesStream = Stream<StreamRoutesResponse>;

    async fn stream_routes(
        &self,
        request: Request<Streaming<StreamRoutesRequest>>,
    ) -> Answer<Self::StreamRoutesStream> {
        let (position, (caller, messages)) = (position(&request), open(request)?);
        let (id, name): (Arc<str>, _) = (caller.id.clone().unwrap_or_default().into(), caller.name.clone());
        let replica = id.clone();
        let stream = self
            .fleet
            .order(&caller.actor, move |fleet| Box::pin(fleet.open_route_stream(replica, name, position)))
            .await?;

        let fleet = self.fleet.clone();
        let outgoing = batches(self.fleet.routes.follow()).map_ok(move |batch| {
            let fence = Some(fleet.fence(batch.generation));
            let mut update = StreamRoutesResponse { fence, complete: batch.complete, ..Default::default() };
            for (key, route) in batch.changes {
                match route {
                    Some(route) => {
                        update.routes.push(route.value.clone());
                        update
                            .traceparents
                            .extend(Some(route.traceparent.clone()).filter(|it| !it.is_empty() && !batch.complete));
                    }
                    None => update.removed.push(ServiceRef::new(key.namespace, key.name)),
                }
            }
            update
        });
        let incoming =
            hear(self.fleet.clone(), messages, move |fleet, message| fleet.hear_gateway(&id, stream, message));
        duplex(outgoing, incoming, self.fleet.registry.distrusted(&caller))
    }

    async fn offer_routes(&self, request: Request<OfferRoutesRequest>) -> Answer<OfferRoutesResponse> {
        let (caller, OfferRoutesRequest { fence, routes }) = open(request)?;
        let position = fence.map(|fence| fence.position()).unwrap_or_default();
        self.fleet.order(&caller.actor, move |fleet| Box::pin(fleet.inherit_routes(position, routes))).await?;
        Ok(Response::new(OfferRoutesResponse {}))
    }
}
