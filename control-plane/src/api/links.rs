//! `AgentApi` and `GatewayApi`: the long-lived streams.

use std::sync::Arc;

use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use rayfleet_proto::{
    Instruction, ServiceRef, SessionRequest, SessionResponse, StreamRoutesRequest, StreamRoutesResponse,
    agent_api_server::AgentApi, gateway_api_server::GatewayApi,
};
use rayfleet_resources::names::ObjectKey;
use tonic::{Request, Response, Status, Streaming};

use super::{Answer, Api, Stream, batches};
use crate::authority::Caller;

/// Sends `outgoing` until `incoming` ends. That has its own task, so that a peer which is slow to read is still heard.
fn duplex<T: Send + 'static>(
    outgoing: impl futures::Stream<Item = Result<T, Status>> + Send + 'static,
    incoming: impl Future<Output = Result<(), Status>> + Send + 'static,
) -> Answer<Stream<T>> {
    let ended = tokio::spawn(incoming).map(|outcome| match outcome {
        Ok(Ok(())) => Err(Status::cancelled("the client ended the stream")),
        Ok(Err(status)) => Err(status),
        Err(error) => Err(Status::internal(error.to_string())),
    });
    Ok(Response::new(stream::select(outgoing, ended.into_stream()).boxed()))
}

/// Ends the checks of an earlier instruction.
fn nothing_for(key: ObjectKey) -> Instruction {
    Instruction { service: Some(ServiceRef::new(key.namespace, key.name)), ..Instruction::default() }
}

#[tonic::async_trait]
impl AgentApi for Api {
    type SessionStream = Stream<SessionResponse>;

    async fn session(&self, request: Request<Streaming<SessionRequest>>) -> Answer<Self::SessionStream> {
        let caller = Caller::of(&request)?;
        let name: Arc<str> = caller.name.as_str().into();
        let (session, instructions) = self.fleet.with(move |fleet| fleet.open_session(&caller)).await?;

        let fleet = self.fleet.clone();
        let outgoing = batches(instructions).map_ok(move |batch| SessionResponse {
            fence: Some(fleet.fence(batch.generation)),
            instructions: batch
                .changes
                .into_iter()
                .map(|(key, value)| value.map_or_else(|| nothing_for(key), Arc::unwrap_or_clone))
                .collect(),
        });
        let (fleet, mut messages) = (self.fleet.clone(), request.into_inner().enumerate());
        duplex(outgoing, async move {
            while let Some((index, message)) = messages.next().await {
                let (name, message) = (name.clone(), message?);
                fleet.with(move |fleet| fleet.hear_member(&name, session, message, index == 0)).await?;
            }
            Ok(())
        })
    }
}

#[tonic::async_trait]
impl GatewayApi for Api {
    type StreamRoutesStream = Stream<StreamRoutesResponse>;

    async fn stream_routes(
        &self,
        request: Request<Streaming<StreamRoutesRequest>>,
    ) -> Answer<Self::StreamRoutesStream> {
        let caller = Caller::of(&request)?;
        let id: Arc<str> = caller.key_id.as_str().into();
        let stream = self.fleet.call(|fleet| Box::pin(fleet.open_route_stream(caller))).await?;

        let fleet = self.fleet.clone();
        let outgoing = batches(self.fleet.routes.follow()).map_ok(move |batch| {
            let fence = Some(fleet.fence(batch.generation));
            let mut update = StreamRoutesResponse { fence, complete: batch.complete, ..Default::default() };
            for (key, route) in batch.changes {
                match route {
                    Some(route) => update.routes.push(Arc::unwrap_or_clone(route)),
                    None => update.removed.push(ServiceRef::new(key.namespace, key.name)),
                }
            }
            update
        });
        let (fleet, mut messages) = (self.fleet.clone(), request.into_inner());
        duplex(outgoing, async move {
            while let Some(message) = messages.message().await? {
                let id = id.clone();
                fleet.with(move |fleet| fleet.hear_gateway(&id, stream, message)).await?;
            }
            Ok(())
        })
    }
}
