//! The stream to the control plane: routes come down, and reports go up.

use std::{convert::Infallible, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use rayfleet_proto::{
    Fence, MAX_MESSAGE_BYTES, OfferRoutesRequest, StreamRoutesRequest, StreamRoutesResponse,
    gateway_api_client::GatewayApiClient,
};
use rayfleet_startup::{metrics, process::describe, reconnect::Reconnect, renewal::CertificateRenewer, step};
use tokio::{sync::mpsc, time::sleep};
use tokio_stream::wrappers::ReceiverStream;

use super::{
    DataDir,
    report::{self, Usage},
    saved_routes::SavedRoutes,
};
use crate::routing::RouteTable;

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
const STREAM_ENDED: &str = "the control plane ended the stream";

pub struct Link {
    table: Arc<RouteTable>,
    /// The fence of `table`.
    fence: Fence,
    saved: SavedRoutes,
    hosted_in: String,
    /// The last epoch of the control plane to which the table was offered.
    offered_epoch: u64,
}

impl Link {
    /// Fills `table` from the saved routes. `fence` is the lowest that the gateway's identity accepts.
    pub fn restore(table: Arc<RouteTable>, data: &DataDir, mut fence: Fence, hosted_in: String) -> Result<Self> {
        let saved = data.routes();
        saved.restore(&table, &mut fence)?;
        Ok(Self {
            table,
            fence,
            saved,
            hosted_in,
            offered_epoch: 0,
        })
    }

    /// Stays linked, and renews the gateway's certificate, for ever.
    pub async fn run(mut self, renewer: CertificateRenewer<DataDir>) {
        let stay_linked = async {
            let mut reconnect = Reconnect::default();
            loop {
                let Err(error) = self.stream(&renewer).await;
                reconnect.wait_before_retry(&error).await;
            }
        };
        tokio::join!(stay_linked, renewer.refresh_periodically());
    }

    async fn stream(&mut self, renewer: &CertificateRenewer<DataDir>) -> Result<Infallible> {
        let mut client = GatewayApiClient::new(renewer.connect().await?).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let (reports, outgoing) = mpsc::channel(1);
        let mut updates = client
            .stream_routes(self.fence.request(ReceiverStream::new(outgoing)))
            .await?
            .into_inner();
        let first = updates.message().await?.context(STREAM_ENDED)?;
        let epoch = first.fence.as_ref().map_or(0, |fence| fence.epoch);
        if self.table.is_loaded() && epoch > self.fence.epoch.max(self.offered_epoch) {
            let offer = OfferRoutesRequest {
                fence: Some(self.fence.clone()),
                routes: self.table.routes(),
            };
            client.offer_routes(offer).await?;
            self.offered_epoch = epoch;
            bail!("its store has been restored, so it was first told the routes that are in use");
        }
        let mut unsaved = Some(self.apply(first)?);
        // Only a table on disk is acknowledged: a restart must not bring back a route to a deleted copy.
        let mut saved_generation = 0;
        tracing::info!("linked to the control plane");
        metrics::set_control_plane_linked(true);
        // The first report of a stream has every probe result.
        for service in self.table.services() {
            self.table.changes.mark_dirty(&service);
        }
        loop {
            if let Some(update) = &unsaved {
                match self.saved.save(update, || self.table.routes()).await {
                    Ok(()) => {
                        unsaved = None;
                        saved_generation = self.fence.generation;
                    }
                    Err(error) => {
                        tracing::error!(
                            cause = describe(&error),
                            "cannot save the route table; drains will wait"
                        );
                    }
                }
            }
            reports
                .send(self.take_report(saved_generation))
                .await
                .context(STREAM_ENDED)?;
            tokio::select! {
                update = updates.message() => unsaved = Some(self.apply(update?.context(STREAM_ENDED)?)?),
                () = self.table.changes.until_dirty() => {}
                () = sleep(HEARTBEAT_INTERVAL) => {}
            }
        }
    }

    /// Returns the update as it is to be saved.
    fn apply(&mut self, mut update: StreamRoutesResponse) -> Result<StreamRoutesResponse> {
        self.fence
            .advance(update.fence.as_ref())
            .map_err(|cause| anyhow!("refused a route table: {cause}"))?;
        let _spans: Vec<_> = update
            .traceparents
            .drain(..)
            .map(|parent| step!(&parent, "take routes"))
            .collect();
        self.table.apply(update.clone());
        Ok(update)
    }

    fn take_report(&self, generation: u64) -> StreamRoutesRequest {
        let probes = report::take_probe_results(&self.table.changes);
        let Usage { answers, draining } = report::take_usage(&self.table.changes);
        StreamRoutesRequest {
            generation,
            probes,
            draining,
            answers,
            hosted_in: self.hosted_in.clone(),
        }
    }
}
