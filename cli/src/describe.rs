//! `describe` and `status`: all about one thing, for people.

use std::collections::BTreeMap;

use anyhow::Result;
use rayfleet_proto::*;
use rayfleet_resources::names::ObjectKey;
use tonic::Status;

use crate::{
    Client, answers,
    cells::{amounts, pairs, time},
    commands::{Format, Kind},
    connection::Login,
    get, output,
};

const RECENT_EVENTS: u32 = 20;

fn facts<const N: usize>(all: [(&str, String); N]) -> Result<()> {
    all.iter().try_for_each(|(name, value)| {
        output::line(format_args!("{:<18}{}", format!("{name}:"), if value.is_empty() { "-" } else { value }))
    })
}

pub async fn describe(login: &Login, kind: Kind, name: &str) -> Result<()> {
    let mut client = login.client().await?;
    let (service, member) = match kind {
        Kind::Services => (Some(service(&mut client, login.service(name)).await?), String::new()),
        Kind::Members => (None, member(&mut client, name).await?),
        Kind::Clusters => (Some(cluster(&mut client, login.service(name)).await?), String::new()),
    };
    output::line("")?;
    answers::events(client, ListEventsRequest { service, member, limit: RECENT_EVENTS }, Format::Table).await
}

async fn service(client: &mut Client, name: ServiceRef) -> Result<ServiceRef> {
    let request = GetServiceRequest { namespace: name.namespace.clone(), name: name.name.clone() };
    let FleetService { metadata, spec, status, .. } =
        client.get_service(request).await?.into_inner().service.unwrap_or_default();
    let (metadata, status, spec) = (metadata.unwrap_or_default(), status.unwrap_or_default(), serde_json::json!(spec));
    let hosts = spec["traffic"]["hosts"].as_array().into_iter().flatten().filter_map(|host| host.as_str());
    facts([
        ("Service", name.to_string()),
        ("Phase", status.phase.clone()),
        ("Hosts", hosts.fold(format!("{}.{}", name.name, name.namespace), |all, host| format!("{all},{host}"))),
        ("Labels", pairs(&metadata.labels)),
        ("Source", metadata.source),
        ("Created", time(metadata.creation_timestamp)),
        ("Deleted", time(metadata.deletion_timestamp)),
    ])?;
    copies_and_conditions(&status)?;
    output::line("")?;
    let applications = status.copies.iter().flat_map(|copy| {
        copy.applications.iter().map(|(name, it)| {
            let messages = [&it.message]
                .into_iter()
                .chain(it.deployments.values().map(|it| &it.message))
                .filter(|it| !it.is_empty());
            [copy.member.clone(), name.clone(), it.status.clone(), messages.cloned().collect::<Vec<_>>().join("; ")]
        })
    });
    output::table(["MEMBER", "APPLICATION", "STATUS", "MESSAGE"], applications)?;
    // One whose record is damaged has none.
    if status.revision > 0 {
        output::line("")?;
        answers::history(client.clone(), name.clone(), Format::Table).await?;
    }
    Ok(name)
}

async fn member(client: &mut Client, name: &str) -> Result<String> {
    let member =
        client.get_member(GetMemberRequest { name: name.to_owned() }).await?.into_inner().member.unwrap_or_default();
    facts([
        ("Member", member.name.clone()),
        ("State", get::member_state(&member)),
        ("Labels", pairs(&member.labels)),
        ("Free", amounts(&member.free)),
        ("Agent", member.agent_version),
        ("Joined", time(member.join_time)),
        ("Last heartbeat", time(member.last_heartbeat_time)),
    ])?;
    let services = get::all_services(
        client,
        ListServicesRequest { member: member.name.clone(), brief: true, ..Default::default() },
    )
    .await?;
    let copies = services.iter().filter_map(|service| {
        let copy = service.status.as_ref()?.copy(name)?.clone();
        Some([
            service.reference().to_string(),
            copy.role,
            copy.health,
            format!("{}%", copy.weight),
            amounts(&copy.holds),
        ])
    });
    output::line("")?;
    output::table(["SERVICE", "ROLE", "HEALTH", "TRAFFIC", "HOLDS"], copies).map(|()| member.name)
}

/// Returns the name that its events have.
async fn cluster(client: &mut Client, name: ServiceRef) -> Result<ServiceRef> {
    let all =
        client.list_clusters(ListClustersRequest { namespace: name.namespace.clone() }).await?.into_inner().clusters;
    let it = all
        .into_iter()
        .find(|it| it.name == name.name)
        .ok_or_else(|| Status::not_found(format!("there is no cluster {name}")))?;
    facts([
        ("Cluster", name.to_string()),
        ("Member", it.member),
        ("State", it.state),
        ("Message", it.message),
        ("Ports", pairs(&it.endpoints)),
        ("Created", time(it.create_time)),
    ])?;
    let key = ObjectKey::new(it.namespace, it.name).as_pinned();
    Ok(ServiceRef::new(key.namespace, key.name))
}

pub async fn fleet(mut client: Client, format: Format) -> Result<()> {
    let summary = client.get_fleet_summary(GetFleetSummaryRequest {}).await?.into_inner();
    if format.is_data() {
        return format.print(summary);
    }
    let counts = |all: &BTreeMap<String, u32>| {
        all.iter().map(|(name, count)| format!("{count} {name}")).collect::<Vec<_>>().join(", ")
    };
    facts([
        ("Services", counts(&summary.services)),
        ("Unprotected", summary.unprotected_services.to_string()),
        ("Members", counts(&summary.members)),
        ("Free GPUs", summary.free_gpus.to_string()),
        ("Gateway replicas", summary.gateway_replicas.to_string()),
        ("Frozen", summary.frozen.to_string()),
    ])
}

pub fn copies_and_conditions(status: &ServiceStatus) -> Result<()> {
    output::line("")?;
    let copies = status.copies.iter().map(|copy| {
        [
            copy.member.clone(),
            copy.role.clone(),
            copy.health.clone(),
            copy.revision.to_string(),
            format!("{}%", copy.capacity_percent),
            format!("{}%", copy.weight),
            amounts(&copy.holds),
            copy.reason.clone(),
            output::trouble(copy),
        ]
    });
    output::table(
        ["MEMBER", "ROLE", "HEALTH", "REVISION", "CAPACITY", "TRAFFIC", "HOLDS", "REASON", "MESSAGE"],
        copies,
    )?;
    conditions(&status.conditions)
}

pub fn conditions(conditions: &[Condition]) -> Result<()> {
    output::line("")?;
    output::table(
        ["CONDITION", "STATUS", "REASON", "MESSAGE"],
        conditions.iter().cloned().map(|it| [it.r#type, it.status, it.reason, it.message]),
    )
}
