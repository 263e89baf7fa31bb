//! `describe` and `status`: the details of one object or of the fleet, formatted for people.

use std::collections::BTreeMap;

use anyhow::Result;
use rayfleet_proto::*;
use rayfleet_resources::names::ObjectKey;
use tonic::Status;

use crate::{
    Client,
    columns::{amounts, key_values, time},
    commands::{Format, Kind},
    connection::GlobalOptions,
    events, get, output, pods, queries,
};

const RECENT_EVENTS: u32 = 20;

fn print_fields<const N: usize>(all: [(&str, String); N]) -> Result<()> {
    all.iter().try_for_each(|(name, value)| {
        output::line(format_args!(
            "{:<18}{}",
            format!("{name}:"),
            if value.is_empty() { "-" } else { value }
        ))
    })
}

pub async fn describe(globals: &GlobalOptions, kind: Kind, name: &str) -> Result<()> {
    let mut client = globals.client().await?;
    let mut request = ListEventsRequest {
        limit: RECENT_EVENTS,
        ..Default::default()
    };
    match kind {
        Kind::Services => request.service = Some(service(&mut client, globals.service(name)).await?),
        Kind::Members => request.member = member(&mut client, name).await?,
        Kind::Clusters => request.service = Some(cluster(&mut client, globals.service(name)).await?),
        Kind::Drills => anyhow::bail!("try `rayfleet get drills {name} -o yaml`"),
        Kind::Pods => anyhow::bail!("try `rayfleet describe service SERVICE`, which shows its pods"),
        Kind::Gateways => anyhow::bail!("try `rayfleet get gateways {name}`"),
    }
    output::line("")?;
    events::print(client.list_events(request).await?.into_inner().events)
}

async fn service(client: &mut Client, name: ServiceRef) -> Result<ServiceRef> {
    let FleetService {
        metadata, spec, status, ..
    } = get::service(client, &name).await?;
    let metadata = metadata.unwrap_or_default();
    let status = status.unwrap_or_default();
    let spec = serde_json::json!(spec);
    let hosts = spec["traffic"]["hosts"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(|host| host.as_str());
    let own_host = format!("{}.{}", name.name, name.namespace);
    let hosts: Vec<_> = [&*own_host]
        .into_iter()
        .chain(hosts.filter(|host| *host != own_host))
        .collect();
    print_fields([
        ("Service", name.to_string()),
        ("Phase", status.phase.clone()),
        ("Hosts", hosts.join(",")),
        ("Labels", key_values(&metadata.labels)),
        ("Source", metadata.source),
        ("Standby GPUs", status.standby_gpus.to_string()),
        ("Created", time(metadata.creation_timestamp)),
        ("Deleted", time(metadata.deletion_timestamp)),
    ])?;
    copies_and_conditions(&status)?;
    output::line("")?;
    print_applications(&status)?;
    // A service whose stored record is damaged has no revisions.
    if status.revision > 0 {
        pods::describe(client, &name).await?;
        output::line("")?;
        queries::history(client.clone(), name.clone(), Format::Table).await?;
    }
    Ok(name)
}

/// Ray's messages follow the table, since they hold tracebacks.
fn print_applications(status: &ServiceStatus) -> Result<()> {
    let all = || {
        let copies = status.copies.iter();
        copies.flat_map(|copy| copy.applications.iter().map(|(name, it)| (&copy.member, name, it)))
    };
    let rows = all().map(|(member, name, it)| [member.clone(), name.clone(), it.status.clone()]);
    output::table(["MEMBER", "APPLICATION", "STATUS"], rows)?;
    for (member, name, application) in all() {
        let of_deployments = application.deployments.values().map(|it| &it.message);
        let messages = [&application.message].into_iter().chain(of_deployments);
        let lines: Vec<_> = messages.flat_map(|message| message.lines()).collect();
        if !lines.is_empty() {
            output::line("")?;
            output::line(format_args!("Ray says of {name} in {member}:"))?;
            lines
                .iter()
                .try_for_each(|line| output::line(format_args!("    {line}")))?;
        }
    }
    Ok(())
}

async fn member(client: &mut Client, name: &str) -> Result<String> {
    let member = client
        .get_member(GetMemberRequest { name: name.to_owned() })
        .await?
        .into_inner()
        .member
        .unwrap_or_default();
    print_fields([
        ("Member", member.name.clone()),
        ("State", get::member_state(&member)),
        ("Labels", key_values(&member.labels)),
        ("Free", amounts(&member.free)),
        ("Warnings", member.warnings.join("; ")),
        ("Agent", member.agent_version),
        ("Joined", time(member.join_time)),
        ("Last heartbeat", time(member.last_heartbeat_time)),
    ])?;
    let services = get::all_services(
        client,
        ListServicesRequest {
            member: member.name.clone(),
            brief: true,
            ..Default::default()
        },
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

/// Describes a pinned cluster, and returns the name under which its events are stored.
async fn cluster(client: &mut Client, name: ServiceRef) -> Result<ServiceRef> {
    let clusters = client
        .list_clusters(ListClustersRequest {
            namespace: name.namespace.clone(),
        })
        .await?
        .into_inner()
        .clusters;
    let cluster = clusters
        .into_iter()
        .find(|cluster| cluster.name == name.name)
        .ok_or_else(|| Status::not_found(format!("there is no cluster {name}")))?;
    print_fields([
        ("Cluster", name.to_string()),
        ("Member", cluster.member),
        ("State", cluster.state),
        ("Message", cluster.message),
        ("Ports", key_values(&cluster.endpoints)),
        ("Created", time(cluster.create_time)),
    ])?;
    let key = ObjectKey::new(cluster.namespace, cluster.name).pinned_cluster_key();
    Ok(ServiceRef::new(key.namespace, key.name))
}

pub async fn fleet(mut client: Client, format: Format) -> Result<()> {
    let summary = client.get_fleet_summary(GetFleetSummaryRequest {}).await?.into_inner();
    if format.is_structured() {
        return format.print(summary);
    }
    let counts = |all: &BTreeMap<String, u32>| {
        all.iter()
            .map(|(name, count)| format!("{count} {name}"))
            .collect::<Vec<_>>()
            .join(", ")
    };
    print_fields([
        ("Services", counts(&summary.services)),
        ("Unprotected", summary.unprotected_services.to_string()),
        ("Members", counts(&summary.members)),
        ("Free GPUs", summary.free_gpus.to_string()),
        ("Standby GPUs", summary.standby_gpus.to_string()),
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
            output::copy_problem(copy),
        ]
    });
    output::table(
        [
            "MEMBER", "ROLE", "HEALTH", "REVISION", "CAPACITY", "TRAFFIC", "HOLDS", "REASON", "MESSAGE",
        ],
        copies,
    )?;
    conditions(&status.conditions)
}

pub fn conditions(conditions: &[Condition]) -> Result<()> {
    output::line("")?;
    output::table(
        ["CONDITION", "STATUS", "REASON", "MESSAGE"],
        conditions
            .iter()
            .cloned()
            .map(|it| [it.r#type, it.status, it.reason, it.message]),
    )
}
