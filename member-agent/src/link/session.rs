//! The stream to the control plane: instructions come down, and reports and heartbeats go up.

use std::{convert::Infallible, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow};
use rayfleet_proto::{Fence, Instruction, MAX_MESSAGE_BYTES, SessionRequest, agent_api_client::AgentApiClient};
use rayfleet_resources::names::ObjectKey;
use rayfleet_startup::{VERSION, join::Identity, reconnect::Reconnect};
use tokio::{
    sync::{mpsc, watch},
    time::sleep,
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status};

use super::{
    copies::Copies,
    dependencies::Dependencies,
    inventory::{Inventory, Told},
};
use crate::{
    kubernetes::{Permit, Workers},
    role::Standing,
};

const HEARTBEAT: Duration = Duration::from_secs(1);

pub struct Session {
    pub identity: Identity,
    pub copies: Arc<Workers<Copies>>,
    pub dependencies: Arc<Workers<Dependencies>>,
    pub inventory: Arc<Inventory>,
    pub standing: watch::Receiver<Standing>,
}

impl Session {
    /// Only while this replica leads: a member's new session ends its previous one.
    pub async fn keep_up(&self, mut leading: Permit) -> Result<()> {
        let (epoch, generation) = self.copies.reconciler.newest_applied_fence();
        let mut fence = Fence { epoch, generation, ..self.identity.lowest_fence() };
        let mut reconnect = Reconnect::default();
        loop {
            leading.wait_for(|is_leading| *is_leading).await?;
            let error = tokio::select! {
                Err(error) = self.run(&mut fence) => error,
                _ = leading.wait_for(|is_leading| !is_leading) => anyhow!("the agent's lease has run out"),
            };
            if error.downcast_ref::<Status>().is_some_and(|status| status.code() == Code::PermissionDenied) {
                self.copies.reconciler.forget_orders();
            }
            reconnect.pause_after(&error).await;
        }
    }

    async fn run(&self, fence: &mut Fence) -> Result<Infallible> {
        let (copies, dependencies) = (&self.copies.reconciler, &self.dependencies.reconciler);
        let channel = self.identity.credentials.connect().await?;
        let mut client = AgentApiClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let (reports, outgoing) = mpsc::channel(1);
        let mut incoming = client.session(ReceiverStream::new(outgoing)).await?.into_inner();
        tracing::info!(member = self.identity.name, "linked to the control plane");
        copies.report_everything();
        dependencies.forget_all();
        let (mut agent_version, mut told) = (VERSION.to_owned(), Told::default());
        loop {
            let report = SessionRequest {
                copies: copies.take_reports(),
                kubernetes_unreachable: self.standing.borrow().is_cut_off,
                agent_version: std::mem::take(&mut agent_version),
                inventory: self.inventory.update(&mut told),
                dependencies: dependencies.take_reports(),
            };
            reports.send(report).await.context("the control plane ended the session")?;
            tokio::select! {
                message = incoming.message() => {
                    let message = message?.context("the control plane ended the session")?;
                    fence.advance(message.fence.as_ref()).map_err(|cause| anyhow!("refused instructions: {cause}"))?;
                    message.instructions.into_iter().for_each(|instruction| self.follow(instruction, fence));
                }
                () = copies.news() => {}
                () = sleep(HEARTBEAT) => {}
            }
        }
    }

    fn follow(&self, Instruction { service, action, checks }: Instruction, fence: &Fence) {
        let Some(key) = service.map(|service| ObjectKey::new(service.namespace, service.name)) else { return };
        self.dependencies.reconciler.ask(&key, checks);
        self.dependencies.wake(key.clone());
        if let Some(action) = action {
            self.copies.reconciler.instruct(key.clone(), action, fence);
            self.copies.wake(key);
        }
    }
}
