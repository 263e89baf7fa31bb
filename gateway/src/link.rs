//! The stream to the control plane: routes come down, and probe results go up.

use std::{convert::Infallible, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow};
use rayfleet_proto::{
    Fence, MAX_MESSAGE_BYTES, StreamRoutesRequest, StreamRoutesResponse, gateway_api_client::GatewayApiClient,
};
use rayfleet_startup::{join::Identity, process::describe, reconnect::Reconnect};
use tokio::{sync::mpsc, time::sleep};
use tokio_stream::wrappers::ReceiverStream;

use crate::{saved::DataDir, table::Table};

const HEARTBEAT: Duration = Duration::from_secs(1);

pub struct Link {
    pub identity: Identity,
    pub fence: Fence,
    pub data: DataDir,
    pub table: Arc<Table>,
    pub hosted_in: String,
}

impl Link {
    pub async fn keep_up(mut self) {
        let mut reconnect = Reconnect::default();
        loop {
            let Err(error) = self.stream().await;
            reconnect.pause_after(&error).await;
        }
    }

    async fn stream(&mut self) -> Result<Infallible> {
        let channel = self.identity.credentials.connect().await?;
        let mut client = GatewayApiClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let (reports, outgoing) = mpsc::channel(1);
        let mut updates = client.stream_routes(ReceiverStream::new(outgoing)).await?.into_inner();
        tracing::info!("linked to the control plane");
        self.table.report_everything();
        let mut acknowledged = 0;
        loop {
            tokio::select! {
                update = updates.message() => {
                    let update = update?.context("the control plane ended the stream")?;
                    self.fence.advance(update.fence.as_ref()).map_err(|cause| anyhow!("refused a route table: {cause}"))?;
                    self.table.apply(update);
                }
                () = self.table.news() => {}
                () = sleep(HEARTBEAT) => {}
            }
            // Only a table on disk is acknowledged: a restart must not bring back a route to a deleted copy.
            if acknowledged != self.fence.generation && self.table.is_loaded() {
                match self.save().await {
                    Ok(()) => acknowledged = self.fence.generation,
                    Err(error) => {
                        tracing::error!(cause = describe(&error), "cannot save the route table; drains will wait")
                    }
                }
            }
            let (probes, draining) = (self.table.take_probe_results(), self.table.draining());
            let (answers, hosted_in) = (self.table.take_answer_counts(), self.hosted_in.clone());
            let report = StreamRoutesRequest { generation: acknowledged, probes, draining, answers, hosted_in };
            reports.send(report).await.context("the control plane ended the stream")?;
        }
    }

    async fn save(&self) -> Result<()> {
        let (fence, routes) = (Some(self.fence.clone()), self.table.routes());
        self.data.save_routes(StreamRoutesResponse { fence, complete: true, routes, removed: Vec::new() }).await
    }
}
