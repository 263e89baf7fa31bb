//! `--wait`.

use anyhow::{Context, Result, anyhow, bail};
use rayfleet_proto::{
    GetServiceRequest, ServiceRef, ServiceStatus, WatchServicesRequest, watch_services_response::Event,
};
use tokio::time::{Instant, timeout_at};
use tonic::Code;

use crate::{Client, output};

pub async fn until_healthy(
    client: Client,
    service: &ServiceRef,
    generation: u32,
    deadline: Option<Instant>,
) -> Result<()> {
    follow(client, service, deadline, |status| match status {
        Some(status) if status.observed_generation < generation => Ok(false),
        Some(status) => require_no_failure(status).map(|()| status.phase == "Healthy"),
        None => bail!("{service} was deleted"),
    })
    .await
}

pub fn require_no_failure(status: &ServiceStatus) -> Result<()> {
    match status.condition("Progressing") {
        Some(it) if matches!(&*it.reason, "RollingBack" | "RolledBack" | "RolloutFailed") => {
            bail!("{}", output::printable(&it.message))
        }
        _ => Ok(()),
    }
}

pub async fn until_left(client: Client, service: &ServiceRef, member: &str, deadline: Option<Instant>) -> Result<()> {
    follow(client, service, deadline, |status| Ok(status.is_none_or(|status| status.copy(member).is_none()))).await
}

pub async fn until_removed(client: Client, service: &ServiceRef, deadline: Option<Instant>) -> Result<()> {
    follow(client, service, deadline, |status| Ok(status.is_none())).await?;
    output::line(format_args!("{service} is gone"))
}

/// Prints each new state until `is_done` says so. It is given nothing if the service does not exist.
async fn follow(
    mut client: Client,
    service: &ServiceRef,
    deadline: Option<Instant>,
    is_done: impl Fn(Option<&ServiceStatus>) -> Result<bool>,
) -> Result<()> {
    let ServiceRef { namespace, name } = service.clone();
    let request = WatchServicesRequest { namespace: namespace.clone(), name: name.clone() };
    let mut events = client.watch_services(request).await?.into_inner();
    // A watch says nothing about a service that is already gone.
    if client
        .get_service(GetServiceRequest { namespace, name })
        .await
        .is_err_and(|status| status.code() == Code::NotFound)
    {
        return is_done(None).map(drop);
    }
    let mut shown = String::new();
    loop {
        let message = match deadline {
            Some(deadline) => {
                timeout_at(deadline, events.message()).await.map_err(|_| anyhow!("timed out waiting for {service}"))?
            }
            None => events.message().await,
        };
        let status = match message?.context("the control plane ended the watch")?.event {
            Some(Event::Changed(changed)) => changed.status,
            Some(Event::Removed(_)) => None,
            None => continue,
        };
        if let Some(progress) = status.as_ref().map(describe).filter(|progress| *progress != shown) {
            output::line(format_args!("{service} {progress}"))?;
            shown = progress;
        }
        if is_done(status.as_ref())? {
            return Ok(());
        }
    }
}

fn describe(status: &ServiceStatus) -> String {
    let copies = status.copies.iter().map(|copy| match output::trouble(copy) {
        trouble if trouble.is_empty() => format!("{} {} {}", copy.member, copy.role, copy.health),
        trouble => format!("{} {} {} ({trouble})", copy.member, copy.role, copy.health),
    });
    let unplaced =
        status.condition("Placed").filter(|placed| placed.status != "True").map(|placed| placed.message.clone());
    let waiting = status
        .condition("Progressing")
        .filter(|it| it.status == "True" && it.reason != "CopyStarting")
        .map(|it| it.message.clone());
    format!("{}: {}", status.phase, copies.chain(unplaced).chain(waiting).collect::<Vec<_>>().join(", "))
}
