//! The stream to the control plane: instructions come down, and reports and heartbeats go up.

use std::{convert::Infallible, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow};
use rayfleet_proto::{Fence, MAX_MESSAGE_BYTES, SessionRequest, agent_api_client::AgentApiClient};
use rayfleet_resources::names::ObjectKey;
use rayfleet_startup::{VERSION, join::Identity, reconnect::Reconnect};
use tokio::{
    sync::{mpsc, watch},
    time::sleep,
};
use tokio_stream::wrappers::ReceiverStream;

use super::copies::Copies;
use crate::{
    kubernetes::{Permit, Workers},
    role::Standing,
};

const HEARTBEAT: Duration = Duration::from_secs(1);

/// Only while this replica leads: a member's new session ends its previous one.
pub async fn keep_up(
    identity: &Identity,
    copies: &Copies,
    workers: &Arc<Workers<Copies>>,
    mut leading: Permit,
    standing: watch::Receiver<Standing>,
) -> Result<()> {
    let (epoch, generation) = copies.newest_applied_fence();
    let mut fence = Fence { epoch, generation, ..identity.lowest_fence() };
    let mut reconnect = Reconnect::default();
    loop {
        leading.wait_for(|is_leading| *is_leading).await?;
        let error = tokio::select! {
            Err(error) = session(identity, &mut fence, copies, workers, &standing) => error,
            _ = leading.wait_for(|is_leading| !is_leading) => anyhow!("the agent's lease has run out"),
        };
        reconnect.pause_after(&error).await;
    }
}

async fn session(
    identity: &Identity,
    fence: &mut Fence,
    copies: &Copies,
    workers: &Arc<Workers<Copies>>,
    standing: &watch::Receiver<Standing>,
) -> Result<Infallible> {
    let channel = identity.credentials.connect().await?;
    let mut client = AgentApiClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
    let (reports, outgoing) = mpsc::channel(1);
    let mut incoming = client.session(ReceiverStream::new(outgoing)).await?.into_inner();
    tracing::info!(member = identity.name, "linked to the control plane");
    copies.report_everything();
    let mut agent_version = VERSION.to_owned();
    loop {
        let report = SessionRequest {
            copies: copies.take_reports(),
            kubernetes_unreachable: standing.borrow().is_cut_off,
            agent_version: std::mem::take(&mut agent_version),
        };
        reports.send(report).await.context("the control plane ended the session")?;
        tokio::select! {
            message = incoming.message() => {
                let message = message?.context("the control plane ended the session")?;
                fence.advance(message.fence.as_ref()).map_err(|cause| anyhow!("refused instructions: {cause}"))?;
                for instruction in message.instructions {
                    let Some((service, action)) = instruction.service.zip(instruction.action) else { continue };
                    let key = ObjectKey::new(service.namespace, service.name);
                    copies.instruct(key.clone(), action, fence);
                    workers.wake(key);
                }
            }
            () = copies.news() => {}
            () = sleep(HEARTBEAT) => {}
        }
    }
}
