//! The stream to the control plane: routes come down, and reports go up.

use std::{convert::Infallible, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use rayfleet_proto::{
    Fence, LeaveRequest, MAX_MESSAGE_BYTES, OfferRoutesRequest, REPLICA_KEY, StreamRoutesRequest, StreamRoutesResponse,
    TUNNEL_ADDRESS_KEY, VERSION_KEY, gateway_api_client::GatewayApiClient,
};
use rayfleet_startup::{
    VERSION, checkup::answer_forever, join::Role, metrics, process::describe, reconnect::Reconnect,
    renewal::CertificateRenewer, step,
};
use tokio::{
    sync::mpsc,
    time::{sleep, timeout},
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, transport::Channel};

use super::{
    Checkup, DataDir,
    report::{self, Usage},
    saved_routes::SavedRoutes,
};
use crate::{publish::Progress, routing::RouteTable};

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
const GOODBYE_TIMEOUT: Duration = Duration::from_secs(3);
const STREAM_ENDED: &str = "the control plane ended the stream";

/// What a replica tells the control plane about itself.
pub struct Introduction {
    pub replica: String,
    pub hosted_in: String,
    pub tunnel_address: String,
}

pub struct Link {
    table: Arc<RouteTable>,
    /// The fence of `table`.
    fence: Fence,
    saved: SavedRoutes,
    introduction: Introduction,
    /// The last epoch of the control plane to which the table was offered.
    offered_epoch: u64,
    /// `None` unless this gateway publishes its routes.
    pub publishing: Option<Arc<Progress>>,
}

impl Link {
    /// Fills `table` from the saved routes. `fence` is the lowest that the gateway's identity accepts.
    pub fn restore(
        table: Arc<RouteTable>,
        data: &DataDir,
        mut fence: Fence,
        introduction: Introduction,
    ) -> Result<Self> {
        let saved = data.routes();
        saved.restore(&table, &mut fence)?;
        Ok(Self {
            table,
            fence,
            saved,
            introduction,
            offered_epoch: 0,
            publishing: None,
        })
    }

    /// Stays linked, and renews the gateway's certificate, until `stopped` resolves. Then it says goodbye.
    pub async fn run(
        mut self,
        renewer: CertificateRenewer<DataDir>,
        checkup: Checkup,
        stopped: impl Future<Output = ()>,
    ) {
        let trust = self.table.dialer.links.trust.clone();
        let stay_linked = async {
            let mut reconnect = Reconnect::default();
            loop {
                let Err(error) = self.connect(&renewer, &checkup).await;
                reconnect.wait_before_retry(&error).await;
            }
        };
        tokio::select! {
            () = stay_linked => {}
            never = renewer.refresh_periodically() => match never {},
            () = trust.follow(renewer.identity.subscribe()) => {}
            () = stopped => {}
        }
        // What has been published goes on leading to the copies, so drains must wait for the next start.
        if self.publishing.is_some() {
            return;
        }
        let leave = async {
            anyhow::Ok(
                GatewayApiClient::new(renewer.connect().await?)
                    .leave(LeaveRequest {})
                    .await?,
            )
        };
        if !matches!(timeout(GOODBYE_TIMEOUT, leave).await, Ok(Ok(_))) {
            tracing::warn!(
                "could not say goodbye to the control plane; drains may wait for this replica for 10 minutes"
            );
        }
    }

    async fn connect(&mut self, renewer: &CertificateRenewer<DataDir>, checkup: &Checkup) -> Result<Infallible> {
        let channel = renewer.connect().await?;
        tokio::select! {
            outcome = self.stream(channel.clone(), renewer) => outcome,
            never = answer_forever(channel, Role::Gateway, |question| checkup.answer(question)) => match never {},
        }
    }

    async fn stream(&mut self, channel: Channel, renewer: &CertificateRenewer<DataDir>) -> Result<Infallible> {
        let mut client = GatewayApiClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let (reports, outgoing) = mpsc::channel(1);
        let mut request = self.fence.request(ReceiverStream::new(outgoing));
        for (key, value) in [
            (REPLICA_KEY, &*self.introduction.replica),
            (VERSION_KEY, VERSION),
            (TUNNEL_ADDRESS_KEY, &self.introduction.tunnel_address),
        ] {
            request.metadata_mut().insert(key, value.parse()?);
        }
        let updates = client.stream_routes(request).await;
        // The saved position was edited. The routes stay in use until the next stream replaces them.
        if updates
            .as_ref()
            .is_err_and(|status| status.code() == Code::PermissionDenied)
        {
            self.fence = renewer.identity.borrow().initial_fence();
        }
        let mut updates = updates?.into_inner();
        let first = updates.message().await?.context(STREAM_ENDED)?;
        let epoch = first.fence.as_ref().map_or(0, |fence| fence.epoch);
        if self.table.is_loaded() && epoch > self.fence.epoch.max(self.offered_epoch) {
            let offer = OfferRoutesRequest {
                fence: Some(self.fence.clone()),
                routes: self.table.routes(),
                revoked: self.table.access().list.revoked().cloned().collect(),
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
                match self.saved.save(update, || self.table.whole()).await {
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
            // Sending fails only when the stream has ended, and `updates` then gives the cause.
            let _ = reports.send(self.take_report(saved_generation)).await;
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
        let Usage {
            answers,
            requests,
            loads,
            draining,
        } = report::take_usage(&self.table.changes);
        let mut report = StreamRoutesRequest {
            generation,
            probes,
            draining,
            answers,
            requests,
            loads,
            hosted_in: self.introduction.hosted_in.clone(),
        };
        if let Some(progress) = &self.publishing {
            progress.amend(&mut report);
        }
        report
    }
}
