//! An operator's orders.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use rayfleet_proto::*;
use tonic::Code;

use crate::{
    Client, answers,
    commands::{Delete, DeleteOptions, Deletion, Files, Rollout, Wait},
    connection::Login,
    files, get, output, wait,
};

pub async fn set_member_use(login: &Login, name: &str, usage: MemberUse, done: &str) -> Result<()> {
    login.client().await?.set_member_use(SetMemberUseRequest { name: name.to_owned(), r#use: usage.into() }).await?;
    output::line(format_args!("{name} {done}"))
}

pub async fn drain(login: &Login, name: String, wait: Wait) -> Result<()> {
    set_member_use(login, &name, MemberUse::Draining, "is being drained").await?;
    let mut client = login.client().await?;
    for cluster in client
        .list_clusters(ListClustersRequest::default())
        .await?
        .into_inner()
        .clusters
        .iter()
        .filter(|it| it.member == name)
    {
        output::warning(&format!("the pinned cluster {}/{} stays there", cluster.namespace, cluster.name));
    }
    if !wait.wait {
        return Ok(());
    }
    let services =
        get::all_services(&mut client, ListServicesRequest { member: name.clone(), brief: true, ..Default::default() })
            .await?;
    wait::until_left(login, services.iter().map(FleetService::reference).collect(), &name, wait.timeout).await?;
    output::line(format_args!("{name} has no copy left"))
}

pub async fn fail_over(login: &Login, name: &str, from: String, to: String) -> Result<()> {
    login.client().await?.fail_over(FailOverRequest { service: Some(login.service(name)), from, to }).await?;
    output::line(format_args!("{} is failing over", login.service(name)))
}

pub async fn fail_back(login: &Login, name: &str) -> Result<()> {
    login.client().await?.fail_back(FailBackRequest { service: Some(login.service(name)) }).await?;
    output::line(format_args!("{} is failing back", login.service(name)))
}

pub async fn set_frozen(mut client: Client, frozen: bool) -> Result<()> {
    client.set_frozen(SetFrozenRequest { frozen }).await?;
    output::line(if frozen {
        "the fleet is frozen: traffic still moves, and standbys still grow"
    } else {
        "the fleet is unfrozen"
    })
}

pub async fn delete(login: &Login, DeleteOptions { what, paths, recursive, how }: DeleteOptions) -> Result<()> {
    // Passing over `--orphan` there would delete what was to be kept.
    let has_own_flags = how.orphan || how.take_over || how.ignore_not_found || how.wait.wait || !paths.is_empty();
    ensure!(what.is_none() || !has_own_flags, "put the flags after `service NAME`, or use -f alone");
    match what {
        Some(Delete::Member { name }) => {
            let left = login
                .client()
                .await?
                .remove_member(RemoveMemberRequest { name: name.clone() })
                .await?
                .into_inner()
                .left_running;
            left.iter().for_each(|service| output::warning(&format!("the copy of {service} keeps running in {name}")));
            output::line(format_args!("{name} is removed"))
        }
        Some(Delete::Service { names, how }) => {
            delete_services(login, names.iter().map(|name| login.service(name)).collect(), how).await
        }
        None => {
            let keys = files::parse(&Files { paths, recursive }.read()?, login.namespace())?
                .services
                .into_iter()
                .map(|it| it.service.key);
            delete_services(login, keys.map(|key| ServiceRef::new(key.namespace, key.name)).collect(), how).await
        }
    }
}

/// One that is not there keeps none of the others from going.
async fn delete_services(login: &Login, services: BTreeSet<ServiceRef>, how: Deletion) -> Result<()> {
    let (mut client, Deletion { orphan, take_over, ignore_not_found, wait }, mut missing) =
        (login.client().await?, how, None);
    for service in &services {
        let ServiceRef { namespace, name } = service.clone();
        match client
            .delete_service(DeleteServiceRequest {
                namespace,
                name,
                orphan,
                take_over,
                resource_version: String::new(),
            })
            .await
        {
            Ok(_) => output::line(format_args!(
                "{service} is being deleted{}",
                if orphan { "; its copies keep running" } else { "" }
            ))?,
            Err(status) if status.code() == Code::NotFound => missing = Some(status).filter(|_| !ignore_not_found),
            Err(status) => return Err(status.into()),
        }
    }
    missing.map_or(Ok(()), Err)?;
    if wait.wait { wait::until_removed(login, services, wait.timeout).await } else { Ok(()) }
}

pub async fn rollout(login: &Login, action: Rollout) -> Result<()> {
    let mut client = login.client().await?;
    let mut pause = async |name: &str, paused| {
        client.set_rollout_paused(SetRolloutPausedRequest { service: Some(login.service(name)), paused }).await?;
        output::line(format_args!("{} {}", login.service(name), if paused { "paused" } else { "resumed" }))
    };
    match action {
        Rollout::Pause { name } => pause(&name, true).await,
        Rollout::Resume { name } => pause(&name, false).await,
        Rollout::History { name, format } => answers::history(client, login.service(&name), format.output).await,
        Rollout::Status { name, wait } if wait.wait => {
            wait::until_healthy(login, [(login.service(&name), 0)].into(), wait.timeout).await
        }
        Rollout::Status { name, .. } => {
            let ServiceRef { namespace, name } = login.service(&name);
            let service = client
                .get_service(GetServiceRequest { namespace, name })
                .await?
                .into_inner()
                .service
                .unwrap_or_default();
            let (name, status) = (service.reference(), service.status.unwrap_or_default());
            let progress = status.condition("Progressing").map(|it| format!("{}: {}", it.reason, it.message));
            output::line(format_args!("{name} {}", progress.unwrap_or_default()))?;
            wait::require_no_failure(&status)
        }
        Rollout::Undo { name, to_revision, wait } => {
            let service = login.service(&name);
            let request = UndoRolloutRequest { service: Some(service.clone()), to_revision: to_revision.unwrap_or(0) };
            let UndoRolloutResponse { restored_revision, generation } =
                client.undo_rollout(request).await?.into_inner();
            output::line(format_args!("{service} has the contents of revision {restored_revision} again"))?;
            if wait.wait {
                wait::until_healthy(login, [(service, generation)].into(), wait.timeout).await
            } else {
                Ok(())
            }
        }
    }
}
