//! An operator's orders.

use anyhow::Result;
use rayfleet_proto::*;

use crate::{
    Client, answers,
    commands::{Delete, Rollout, Wait},
    output, watch,
};

pub async fn set_member_use(client: &mut Client, name: &str, usage: MemberUse, done: &str) -> Result<()> {
    client.set_member_use(SetMemberUseRequest { name: name.to_owned(), r#use: usage.into() }).await?;
    output::line(format_args!("{name} {done}"))
}

pub async fn drain(mut client: Client, name: String, wait: Wait) -> Result<()> {
    set_member_use(&mut client, &name, MemberUse::Draining, "is being drained").await?;
    if !wait.wait {
        return Ok(());
    }
    let deadline = wait.deadline();
    let services = client.list_services(ListServicesRequest::default()).await?.into_inner().services;
    for FleetService { metadata, status, .. } in services {
        if let Some(metadata) = metadata.filter(|_| status.is_some_and(|status| status.copy(&name).is_some())) {
            watch::until_left(client.clone(), &ServiceRef::new(metadata.namespace, metadata.name), &name, deadline)
                .await?;
        }
    }
    output::line(format_args!("{name} has no copy left"))
}

pub async fn set_frozen(mut client: Client, frozen: bool) -> Result<()> {
    client.set_frozen(SetFrozenRequest { frozen }).await?;
    output::line(if frozen {
        "the fleet is frozen: traffic still moves, and standbys still grow"
    } else {
        "the fleet is unfrozen"
    })
}

pub async fn delete(mut client: Client, what: Delete, namespace: String) -> Result<()> {
    match what {
        Delete::Service { name, orphan, wait } => {
            let service = ServiceRef::new(&namespace, &name);
            client.delete_service(DeleteServiceRequest { namespace, name, orphan }).await?;
            output::line(format_args!(
                "{service} is being deleted{}",
                if orphan { "; its copies keep running" } else { "" }
            ))?;
            if wait.wait {
                watch::until_removed(client, &service, wait.deadline()).await?;
            }
            Ok(())
        }
        Delete::Member { name } => {
            let left =
                client.remove_member(RemoveMemberRequest { name: name.clone() }).await?.into_inner().left_running;
            left.iter().for_each(|service| output::warning(&format!("the copy of {service} keeps running in {name}")));
            output::line(format_args!("{name} is removed"))
        }
    }
}

pub async fn rollout(mut client: Client, action: Rollout, namespace: String) -> Result<()> {
    let named = |name: &str| ServiceRef::new(&namespace, name);
    let mut pause = async |name: &str, paused| {
        client.set_rollout_paused(SetRolloutPausedRequest { service: Some(named(name)), paused }).await?;
        output::line(format_args!("{} {}", named(name), if paused { "paused" } else { "resumed" }))
    };
    match action {
        Rollout::Pause { name } => pause(&name, true).await,
        Rollout::Resume { name } => pause(&name, false).await,
        Rollout::History { name, format } => answers::history(client, named(&name), format.output).await,
        Rollout::Status { name, wait } if wait.wait => {
            watch::until_healthy(client, &named(&name), 0, wait.deadline()).await
        }
        Rollout::Status { name, .. } => {
            let service =
                client.get_service(GetServiceRequest { namespace: namespace.clone(), name: name.clone() }).await?;
            let status = service.into_inner().service.and_then(|service| service.status).unwrap_or_default();
            let progress = status.condition("Progressing").map(|it| format!("{}: {}", it.reason, it.message));
            output::line(format_args!("{} {}", named(&name), progress.unwrap_or_default()))?;
            watch::require_no_failure(&status)
        }
        Rollout::Undo { name, to_revision, wait } => {
            let request = UndoRolloutRequest { service: Some(named(&name)), to_revision: to_revision.unwrap_or(0) };
            let UndoRolloutResponse { restored_revision, generation } =
                client.undo_rollout(request).await?.into_inner();
            output::line(format_args!("{} has the contents of revision {restored_revision} again", named(&name)))?;
            if wait.wait {
                watch::until_healthy(client, &named(&name), generation, wait.deadline()).await?;
            }
            Ok(())
        }
    }
}
