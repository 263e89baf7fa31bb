//! The stream to the control plane: routes come down, and probe results go up.

use std::{convert::Infallible, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use rayfleet_proto::{
    Fence, MAX_MESSAGE_BYTES, OfferRoutesRequest, StreamRoutesRequest, StreamRoutesResponse,
    gateway_api_client::GatewayApiClient,
};
use rayfleet_startup::{metrics, process::describe, reconnect::Reconnect, renewal::CertificateRenewer, step};
use tokio::{sync::mpsc, time::sleep};
use tokio_stream::wrappers::ReceiverStream;

use crate::{
    news::Usage,
    saved::{DataDir, SavedRoutes},
    table::Table,
};

const HEARTBEAT: Duration = Duration::from_secs(1);

pub struct Link {
    pub renewer: CertificateRenewer<DataDir>,
    pub table: Arc<Table>,
    pub hosted_in: String,
}

impl Link {
    /// `fence` is that of the table.
    pub async fn keep_up(self, mut fence: Fence, mut saved: SavedRoutes) {
        let link = async {
            let (mut reconnect, mut offered_in) = (Reconnect::default(), 0);
            loop {
                let Err(error) = self.stream(&mut fence, &mut offered_in, &mut saved).await;
                reconnect.pause_after(&error).await;
            }
        };
        tokio::join!(link, self.renewer.keep_fresh());
    }

    /// `offered_in` is the last epoch to which the table was offered.
    async fn stream(&self, fence: &mut Fence, offered_in: &mut u64, saved: &mut SavedRoutes) -> Result<Infallible> {
        let channel = self.renewer.connect().await?;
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
        let (mut unsaved, mut acknowledged) = (Some(self.take(first, fence)?), 0);
        tracing::info!("linked to the control plane");
        metrics::note_link(true);
        self.table.report_everything();
        loop {
            // Only a table on disk is acknowledged: a restart must not bring back a route to a deleted copy.
            if let Some(update) = &unsaved {
                match saved.add(update, || self.table.routes()).await {
                    Ok(()) => (unsaved, acknowledged) = (None, fence.generation),
                    Err(error) => {
                        tracing::error!(cause = describe(&error), "cannot save the route table; drains will wait")
                    }
                }
            }
            let (probes, Usage { answers, draining }) =
                (self.table.news.take_probe_results(), self.table.news.take_usage());
            let hosted_in = self.hosted_in.clone();
            let report = StreamRoutesRequest { generation: acknowledged, probes, draining, answers, hosted_in };
            reports.send(report).await.context("the control plane ended the stream")?;
            tokio::select! {
                update = updates.message() => {
                    unsaved = Some(self.take(update?.context("the control plane ended the stream")?, fence)?);
                }
                () = self.table.news.of_probes() => {}
                () = sleep(HEARTBEAT) => {}
            }
        }
    }

    /// Returns what is to be saved of it.
    fn take(&self, mut update: StreamRoutesResponse, fence: &mut Fence) -> Result<StreamRoutesResponse> {
        fence.advance(update.fence.as_ref()).map_err(|cause| anyhow!("refused a route table: {cause}"))?;
        let _spans: Vec<_> = update.traceparents.drain(..).map(|parent| step!(&parent, "take routes")).collect();
        self.table.apply(update.clone());
        Ok(update)
    }
}
