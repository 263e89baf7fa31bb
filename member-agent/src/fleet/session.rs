//! The stream to the control plane: instructions come down, and reports and heartbeats go up.

use std::{convert::Infallible, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow};
use rayfleet_proto::{
    CLUSTER_ID_KEY, ClusterInstruction, Fence, GatewayDirectory, Instruction, MAX_MESSAGE_BYTES, SessionRequest,
    agent_api_client::AgentApiClient,
};
use rayfleet_resources::{names::ObjectKey, namespaces::NamespacePolicy};
use rayfleet_startup::{
    VERSION, checkup::answer_forever, join::Role, metrics, reconnect::Reconnect, renewal::CertificateRenewer,
};
use tokio::{
    sync::{Notify, mpsc, watch},
    time::sleep,
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status, transport::Channel};

use super::{
    checkup,
    copies::{Copies, assignment},
    dependencies::Dependencies,
    exposure::Exposure,
    inspection::Inspector,
    inventory::{Inventory, LastSent},
    membership::Membership,
    pinned_clusters::PinnedClusters,
};
use crate::{
    identity::IdentitySecret,
    kubernetes::{Permit, Workers},
    leader_election::LeadershipState,
};

const HEARTBEAT: Duration = Duration::from_secs(1);

pub struct Session {
    pub renewer: CertificateRenewer<IdentitySecret>,
    pub cluster_id: String,
    pub membership: Arc<Membership>,
    pub exposure: Arc<Exposure>,
    pub copies: Copies,
    pub clusters: Arc<Workers<PinnedClusters>>,
    pub dependencies: Arc<Workers<Dependencies>>,
    pub inventory: Arc<Inventory>,
    pub inspector: Inspector,
    pub reports_ready: Arc<Notify>,
    pub leadership: watch::Receiver<LeadershipState>,
    /// The newest that the control plane has sent.
    pub gateways: watch::Sender<GatewayDirectory>,
}

impl Session {
    /// Keeps a session open only while this replica leads: a member's new session ends its previous one.
    pub async fn keep_connected(&self, mut leading: Permit) -> Result<()> {
        // A restarted agent must still refuse instructions that are older than those it has carried out.
        let newest = self
            .membership
            .copies()
            .filter_map(|service| assignment::position(&service))
            .max();
        let rayfleet_proto::Position { epoch, generation } = newest.unwrap_or_default();
        let mut fence = Fence {
            epoch,
            generation,
            ..self.renewer.identity.borrow().initial_fence()
        };
        loop {
            leading.wait_for(|is_leading| *is_leading).await?;
            tokio::select! {
                never = self.lead(&mut fence) => match never {},
                _ = leading.wait_for(|is_leading| !is_leading) => {}
            }
            tracing::warn!("the agent's lease has run out, so it leaves the control plane");
            metrics::set_control_plane_linked(false);
        }
    }

    /// Only the leader renews, since each renewal changes the key that all replicas share.
    async fn lead(&self, fence: &mut Fence) -> Infallible {
        let mut reconnect = Reconnect::default();
        while let Err(error) = self.renewer.reload().await {
            reconnect.wait_before_retry(&error).await;
        }
        self.copies.reporter.wait_for_replica_counts().await;
        let stay_linked = async {
            loop {
                let Err(error) = self.run(fence).await;
                if error
                    .downcast_ref::<Status>()
                    .is_some_and(|status| status.code() == Code::Unauthenticated)
                {
                    self.copies.table.forget_instructions();
                    self.clusters.reconciler.forget_instructions();
                }
                reconnect.wait_before_retry(&error).await;
            }
        };
        tokio::select! {
            never = stay_linked => never,
            never = self.renewer.refresh_periodically() => never,
        }
    }

    /// The ingress reads the directory from the Secret, and so has it while no agent runs.
    pub async fn keep_gateways_saved(&self) -> Infallible {
        let secret = IdentitySecret::new(&self.membership.caches.client);
        let mut directories = self.gateways.subscribe();
        loop {
            let _ = directories.changed().await;
            let directory = directories.borrow_and_update().clone();
            if let Err(error) = secret.save_gateways(directory).await {
                tracing::warn!(%error, "cannot tell the ingress about the gateways; trying again");
                sleep(HEARTBEAT).await;
                directories.mark_changed();
            }
        }
    }

    async fn run(&self, fence: &mut Fence) -> Result<Infallible> {
        let channel = self.renewer.connect().await?;
        let check = |_| checkup::answer(&self.membership, &self.exposure);
        tokio::select! {
            outcome = self.exchange(channel.clone(), fence) => outcome,
            never = self.inspector.answer_forever(channel.clone(), || self.renewer.credentials()) => match never {},
            never = answer_forever(channel, Role::Member, check) => match never {},
        }
    }

    async fn exchange(&self, channel: Channel, fence: &mut Fence) -> Result<Infallible> {
        let copies = &self.copies.reporter;
        let dependencies = &self.dependencies.reconciler;
        let mut client = AgentApiClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let (reports, outgoing) = mpsc::channel(1);
        let mut request = fence.request(ReceiverStream::new(outgoing));
        request.metadata_mut().insert(CLUSTER_ID_KEY, self.cluster_id.parse()?);
        let mut incoming = client.session(request).await?.into_inner();
        // They may be those of a store that has been set back since. This session repeats those that hold.
        self.copies.table.forget_instructions();
        self.clusters.reconciler.forget_instructions();
        tracing::info!(
            member = self.renewer.identity.borrow().name,
            "linked to the control plane"
        );
        metrics::set_control_plane_linked(true);
        copies.report_everything();
        dependencies.forget_all();
        let mut agent_version = VERSION.to_owned();
        let mut last_sent = LastSent::default();
        let NamespacePolicy { allowed, reserved } = self.membership.namespaces.clone();
        let mut namespaces = Some(rayfleet_proto::NamespacePolicy { allowed, reserved });
        loop {
            let report = SessionRequest {
                copies: copies.take_reports(),
                clusters: self.clusters.reconciler.take_reports(),
                kubernetes_unreachable: self.leadership.borrow().is_api_unreachable,
                agent_version: std::mem::take(&mut agent_version),
                inventory: self.inventory.update(&mut last_sent),
                dependencies: dependencies.take_reports(),
                namespaces: namespaces.take(),
            };
            // Sending fails only when the session has ended, and `incoming` then gives the cause.
            let _ = reports.send(report).await;
            tokio::select! {
                message = incoming.message() => {
                    let message = message?.context("the control plane ended the session")?;
                    fence.advance(message.fence.as_ref()).map_err(|cause| anyhow!("refused instructions: {cause}"))?;
                    message.instructions.into_iter().for_each(|instruction| self.instruct_copy(instruction, fence));
                    if let Some(gateways) = message.gateways {
                        self.gateways.send_replace(gateways);
                    }
                    message.clusters.into_iter().for_each(|instruction| self.instruct_cluster(instruction));
                }
                () = self.reports_ready.notified() => {}
                () = sleep(HEARTBEAT) => {}
            }
        }
    }

    fn instruct_cluster(&self, ClusterInstruction { cluster, action, id }: ClusterInstruction) {
        if let Some((key, action)) = cluster.map(|it| ObjectKey::new(it.namespace, it.name)).zip(action) {
            self.clusters.reconciler.instruct(key.clone(), action, id);
            self.clusters.wake(key);
        }
    }

    fn instruct_copy(
        &self,
        Instruction {
            service,
            action,
            checks,
            traceparent,
        }: Instruction,
        fence: &Fence,
    ) {
        let Some(key) = service.map(|service| ObjectKey::new(service.namespace, service.name)) else {
            return;
        };
        // Not even whether a Secret exists is told of a namespace that is closed to the fleet.
        let is_open = self.membership.namespaces.allows(&key.namespace);
        self.dependencies
            .reconciler
            .ask(&key, if is_open { checks } else { Vec::new() });
        self.dependencies.wake(key.clone());
        if let Some(action) = action {
            self.copies
                .table
                .instruct(key.clone(), action, fence.position(), traceparent);
            self.copies.workers.wake(key);
        }
    }
}
