//! The stream to the control plane: instructions come down, and reports and heartbeats go up.

use std::{convert::Infallible, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow};
use rayfleet_proto::{
    CLUSTER_ID_KEY, ClusterInstruction, Fence, Instruction, MAX_MESSAGE_BYTES, SessionRequest,
    agent_api_client::AgentApiClient,
};
use rayfleet_resources::{names::ObjectKey, namespaces::NamespacePolicy};
use rayfleet_startup::{VERSION, metrics, reconnect::Reconnect, renewal::CertificateRenewer};
use tokio::{
    sync::{mpsc, watch},
    time::sleep,
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status};

use super::{
    clusters::Clusters,
    copies::Copies,
    dependencies::Dependencies,
    identity::IdentitySecret,
    inventory::{Inventory, Told},
};
use crate::{
    kubernetes::{Permit, Workers},
    role::Standing,
};

const HEARTBEAT: Duration = Duration::from_secs(1);

pub struct Session {
    pub renewer: CertificateRenewer<IdentitySecret>,
    pub cluster_id: String,
    pub copies: Arc<Workers<Copies>>,
    pub clusters: Arc<Workers<Clusters>>,
    pub dependencies: Arc<Workers<Dependencies>>,
    pub inventory: Arc<Inventory>,
    pub standing: watch::Receiver<Standing>,
}

impl Session {
    /// Only while this replica leads: a member's new session ends its previous one.
    pub async fn keep_up(&self, mut leading: Permit) -> Result<()> {
        let rayfleet_proto::Position { epoch, generation } = self.copies.reconciler.newest_applied_fence();
        let mut fence = Fence { epoch, generation, ..self.renewer.identity.borrow().lowest_fence() };
        let mut reconnect = Reconnect::default();
        loop {
            leading.wait_for(|is_leading| *is_leading).await?;
            let error = tokio::select! {
                Err(error) = self.run(&mut fence) => error,
                _ = leading.wait_for(|is_leading| !is_leading) => anyhow!("the agent's lease has run out"),
            };
            if error.downcast_ref::<Status>().is_some_and(|status| status.code() == Code::Unauthenticated) {
                self.copies.reconciler.forget_orders();
                self.clusters.reconciler.forget_orders();
            }
            reconnect.pause_after(&error).await;
        }
    }

    async fn run(&self, fence: &mut Fence) -> Result<Infallible> {
        let (copies, dependencies) = (&self.copies.reconciler, &self.dependencies.reconciler);
        let channel = self.renewer.connect().await?;
        let mut client = AgentApiClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let (reports, outgoing) = mpsc::channel(1);
        let mut request = fence.request(ReceiverStream::new(outgoing));
        request.metadata_mut().insert(CLUSTER_ID_KEY, self.cluster_id.parse()?);
        let mut incoming = client.session(request).await?.into_inner();
        // They may be those of a store that has been set back since. This session repeats those that hold.
        copies.forget_orders();
        self.clusters.reconciler.forget_orders();
        tracing::info!(member = self.renewer.identity.borrow().name, "linked to the control plane");
        metrics::note_link(true);
        copies.report_everything();
        dependencies.forget_all();
        let (mut agent_version, mut told) = (VERSION.to_owned(), Told::default());
        let NamespacePolicy { allowed, reserved } = copies.namespaces.clone();
        let mut namespaces = Some(rayfleet_proto::NamespacePolicy { allowed, reserved });
        loop {
            let report = SessionRequest {
                copies: copies.take_reports(),
                clusters: self.clusters.reconciler.take_reports(),
                kubernetes_unreachable: self.standing.borrow().is_cut_off,
                agent_version: std::mem::take(&mut agent_version),
                inventory: self.inventory.update(&mut told),
                dependencies: dependencies.take_reports(),
                namespaces: namespaces.take(),
            };
            reports.send(report).await.context("the control plane ended the session")?;
            tokio::select! {
                message = incoming.message() => {
                    let message = message?.context("the control plane ended the session")?;
                    fence.advance(message.fence.as_ref()).map_err(|cause| anyhow!("refused instructions: {cause}"))?;
                    message.instructions.into_iter().for_each(|instruction| self.follow(instruction, fence));
                    message.clusters.into_iter().for_each(|instruction| self.pin(instruction));
                }
                () = copies.news() => {}
                () = sleep(HEARTBEAT) => {}
            }
        }
    }

    fn pin(&self, ClusterInstruction { cluster, action, id }: ClusterInstruction) {
        if let Some((key, action)) = cluster.map(|it| ObjectKey::new(it.namespace, it.name)).zip(action) {
            self.clusters.reconciler.instruct(key.clone(), action, id);
            self.clusters.wake(key);
        }
    }

    fn follow(&self, Instruction { service, action, checks, traceparent }: Instruction, fence: &Fence) {
        let Some(key) = service.map(|service| ObjectKey::new(service.namespace, service.name)) else { return };
        // Not even whether a Secret exists is told of a namespace that is closed to the fleet.
        let is_open = self.copies.reconciler.namespaces.allows(&key.namespace);
        self.dependencies.reconciler.ask(&key, if is_open { checks } else { Vec::new() });
        self.dependencies.wake(key.clone());
        if let Some(action) = action {
            self.copies.reconciler.instruct(key.clone(), action, fence, traceparent);
            self.copies.wake(key);
        }
    }
}
