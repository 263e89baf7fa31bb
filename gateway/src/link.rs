//! The stream to the control plane: routes come down, and probe results go up.

use std::{convert::Infallible, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use rayfleet_proto::{
    Fence, MAX_MESSAGE_BYTES, OfferRoutesRequest, StreamRoutesRequest, StreamRoutesResponse,
    gateway_api_client::GatewayApiClient,
};
use rayfleet_startup::{metrics, process::describe, reconnect::Reconnect, renewal::Keeper, step};
use tokio::{sync::mpsc, time::sleep};
use tokio_stream::wrappers::ReceiverStream;

use crate::{saved::DataDir, table::Table};

const HEARTBEAT: Duration = Duration::from_secs(1);

pub struct Link {
    pub keeper: Keeper<DataDir>,
    pub table: Arc<Table>,
    pub hosted_in: String,
}

impl Link {
    /// `fence` is that of the table.
    pub async fn keep_up(self, mut fence: Fence) {
        let link = async {
            let (mut reconnect, mut offered_in) = (Reconnect::default(), 0);
            loop {
                let Err(error) = self.stream(&mut fence, &mut offered_in).await;
                reconnect.pause_after(&error).await;
            }
        };
        tokio::join!(link, self.keeper.keep_fresh());
    }

    /// `offered_in` is the last epoch to which the table was offered.
    async fn stream(&self, fence: &mut Fence, offered_in: &mut u64) -> Result<Infallible> {
        let channel = self.keeper.connect().await?;
        let mut client = GatewayApiClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let (reports, outgoing) = mpsc::channel(1);
        let mut updates = client.stream_routes(fence.request(ReceiverStream::new(outgoing))).await?.into_inner();
        let first = updates.message().await?.context("the control plane ended the stream")?;
        let epoch = first.fence.as_ref().map_or(0, |fence| fence.epoch);
        if self.table.is_loaded() && epoch > fence.epoch.max(*offered_in) {
            client.offer_routes(OfferRoutesRequest { fence: Some(fence.clone()), routes: self.table.routes() }).await?;
            *offered_in = epoch;
            bail!("its store has been restored, so it was first told the routes that are in use");
        }
        self.take(first, fence)?;
        tracing::info!("linked to the control plane");
        metrics::note_link(true);
        self.table.report_everything();
        let mut acknowledged = 0;
        loop {
            tokio::select! {
                update = updates.message() => self.take(update?.context("the control plane ended the stream")?, fence)?,
                () = self.table.news() => {}
                () = sleep(HEARTBEAT) => {}
            }
            // Only a table on disk is acknowledged: a restart must not bring back a route to a deleted copy.
            if acknowledged != fence.generation {
                match self.save(fence).await {
                    Ok(()) => acknowledged = fence.generation,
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

    fn take(&self, update: StreamRoutesResponse, fence: &mut Fence) -> Result<()> {
        fence.advance(update.fence.as_ref()).map_err(|cause| anyhow!("refused a route table: {cause}"))?;
        let _spans: Vec<_> = update.traceparents.iter().map(|parent| step!(parent, "take routes")).collect();
        self.table.apply(update);
        Ok(())
    }

    async fn save(&self, fence: &Fence) -> Result<()> {
        let (fence, routes) = (Some(fence.clone()), self.table.routes());
        self.keeper
            .store
            .save_routes(StreamRoutesResponse { fence, complete: true, routes, ..Default::default() })
            .await
    }
}
