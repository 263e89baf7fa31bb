//! `wait` and `--wait`, which print each step on the way.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::{Result, bail};
use rayfleet_proto::{ServiceRef, ServiceStatus, WatchServicesRequest, watch_services_response::Event};
use tokio::time::timeout;
use tonic::Status;

use crate::{
    commands::{Goal, WaitOptions},
    connection::Login,
    output,
    watch::Watch,
};

pub async fn wait(login: &Login, WaitOptions { names, goal, timeout }: WaitOptions) -> Result<()> {
    let names = names.iter().map(|name| login.service(name));
    match goal {
        Goal::Healthy => until_healthy(login, names.map(|name| (name, 0)).collect(), timeout).await,
        Goal::Deleted => until_removed(login, names.collect(), timeout).await,
        Goal::Phase(phase) => {
            follow(login, names.collect(), timeout, |name, status| Ok(present(name, status)?.phase == phase)).await
        }
        Goal::Condition(kind, wanted) => {
            let is_met = |status: &ServiceStatus| {
                status.condition(&kind).is_some_and(|it| it.status.eq_ignore_ascii_case(&wanted))
            };
            follow(login, names.collect(), timeout, |name, status| present(name, status).map(is_met)).await
        }
    }
}

fn present<'a>(name: &ServiceRef, status: Option<&'a ServiceStatus>) -> Result<&'a ServiceStatus> {
    status.ok_or_else(|| Status::not_found(format!("there is no service {name}")).into())
}

/// Each from a generation on. Fails as soon as a revision does.
pub async fn until_healthy(login: &Login, generations: BTreeMap<ServiceRef, u32>, limit: Duration) -> Result<()> {
    follow(login, generations.keys().cloned().collect(), limit, |name, status| match present(name, status)? {
        status if Some(&status.observed_generation) < generations.get(name) => Ok(false),
        status => require_no_failure(status).map(|()| status.phase == "Healthy"),
    })
    .await
}

pub fn require_no_failure(status: &ServiceStatus) -> Result<()> {
    match status.failure() {
        Some(failure) => bail!("{}", output::printable(&failure.message)),
        None => Ok(()),
    }
}

pub async fn until_left(login: &Login, names: BTreeSet<ServiceRef>, member: &str, limit: Duration) -> Result<()> {
    follow(login, names, limit, |_, status| Ok(status.is_none_or(|status| status.copy(member).is_none()))).await
}

pub async fn until_removed(login: &Login, names: BTreeSet<ServiceRef>, limit: Duration) -> Result<()> {
    follow(login, names.clone(), limit, |_, status| Ok(status.is_none())).await?;
    names.iter().try_for_each(|name| output::line(format_args!("{name} is gone")))
}

/// Until `is_done` has said so of each. It is given nothing for a service that does not exist.
async fn follow(
    login: &Login,
    mut awaited: BTreeSet<ServiceRef>,
    limit: Duration,
    is_done: impl Fn(&ServiceRef, Option<&ServiceStatus>) -> Result<bool>,
) -> Result<()> {
    let shared = |part: fn(&ServiceRef) -> &String| {
        awaited
            .first()
            .map(part)
            .filter(|first| awaited.iter().all(|other| part(other) == *first))
            .cloned()
            .unwrap_or_default()
    };
    let request = WatchServicesRequest {
        namespace: shared(|it| &it.namespace),
        name: shared(|it| &it.name),
        brief: true,
        ..Default::default()
    };
    let (mut watch, mut shown) = (Watch::new(login, request), BTreeMap::new());
    let work = async {
        // A watch says nothing about a service that is not there.
        let mut news: BTreeMap<_, _> = awaited.iter().map(|name| (name.clone(), None)).collect();
        while !awaited.is_empty() {
            news.extend(watch.changes().await?.into_iter().filter_map(|change| match change {
                Event::Changed(service) => Some((service.reference(), service.status)),
                Event::Removed(name) => Some((name, None)),
                _ => None,
            }));
            for (name, status) in std::mem::take(&mut news) {
                if !awaited.contains(&name) {
                    continue;
                }
                if let Some(progress) =
                    status.as_ref().map(describe).filter(|progress| shown.get(&name) != Some(progress))
                {
                    output::line(format_args!("{name} {progress}"))?;
                    shown.insert(name.clone(), progress);
                }
                if is_done(&name, status.as_ref())? {
                    awaited.remove(&name);
                }
            }
        }
        Ok(())
    };
    timeout(limit, work).await.unwrap_or_else(|_| {
        let names: Vec<_> = awaited.iter().map(ToString::to_string).collect();
        Err(Status::deadline_exceeded(format!("timed out waiting for {}", names.join(", "))).into())
    })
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
