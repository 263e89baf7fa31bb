//! `get`.

use std::collections::BTreeMap;

use anyhow::Result;
use rayfleet_proto::{
    Condition, FleetService, GetMemberRequest, GetServiceRequest, ListMembersRequest, ListServicesRequest, Member,
    MemberUse, ServiceStatus,
};
use serde::Serialize;
use serde_json::json;

use crate::{
    Client,
    commands::{Format, GetOptions, Kind},
    output,
};

pub async fn get(mut client: Client, options: GetOptions, namespace: String) -> Result<()> {
    let GetOptions { kind, name, all_namespaces, output: format } = options;
    match (kind, name) {
        (Kind::Services, Some(name)) => {
            let service = client.get_service(GetServiceRequest { namespace, name }).await?.into_inner().service;
            if format == Format::Json {
                return output::json(service);
            }
            service_table(service.as_slice())?;
            service.and_then(|service| service.status).map_or(Ok(()), |status| service_details(&status))
        }
        (Kind::Services, None) => {
            let namespace = if all_namespaces { String::new() } else { namespace };
            let services =
                client.list_services(ListServicesRequest { namespace: namespace.clone() }).await?.into_inner().services;
            if services.is_empty() && format == Format::Table && !all_namespaces {
                eprintln!("There are no services in the namespace {namespace:?}; -A lists every namespace.");
                return Ok(());
            }
            list(&services, format, service_table)
        }
        (Kind::Members, Some(name)) => {
            let member = client.get_member(GetMemberRequest { name }).await?.into_inner().member;
            if format == Format::Json { output::json(member) } else { member_table(member.as_slice()) }
        }
        (Kind::Members, None) => {
            let answer = client.list_members(ListMembersRequest {}).await?.into_inner();
            if answer.frozen {
                output::warning("the fleet is frozen");
            }
            for peer in &answer.refused {
                output::warning(&format!("a caller at {} is being refused: {}", peer.address, peer.cause));
            }
            list(&answer.members, format, member_table)
        }
    }
}

fn list<T: Serialize>(items: &[T], format: Format, table: fn(&[T]) -> Result<()>) -> Result<()> {
    match format {
        Format::Json => output::json(json!({"items": items})),
        Format::Table => table(items),
    }
}

fn service_table(services: &[FleetService]) -> Result<()> {
    let rows = services.iter().filter_map(|service| {
        let (metadata, status) = (service.metadata.as_ref()?, service.status.as_ref()?);
        let members = |role: &str| {
            let copies = status.copies.iter().filter(|copy| copy.role == role);
            let names = copies
                .map(|copy| if copy.ready { copy.member.clone() } else { format!("{}({})", copy.member, copy.health) });
            names.collect::<Vec<_>>().join(",")
        };
        let phase = if metadata.deletion_timestamp.is_some() { "Deleting" } else { &status.phase };
        let protected = status.condition("Protected").map(|condition| condition.status.clone()).unwrap_or_default();
        Some([
            metadata.namespace.clone(),
            metadata.name.clone(),
            phase.to_owned(),
            protected,
            members("active"),
            members("standby"),
        ])
    });
    output::table(["NAMESPACE", "NAME", "PHASE", "PROTECTED", "ACTIVE", "STANDBY"], rows)
}

pub fn service_details(status: &ServiceStatus) -> Result<()> {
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

fn amounts(amounts: &BTreeMap<String, String>) -> String {
    let is_shown = |name: &&String| !name.starts_with("hugepages-") && *name != "ephemeral-storage";
    amounts
        .iter()
        .filter(|(name, _)| is_shown(name))
        .map(|(name, amount)| format!("{name}={amount}"))
        .collect::<Vec<_>>()
        .join(",")
}

pub fn conditions(conditions: &[Condition]) -> Result<()> {
    output::line("")?;
    let conditions = conditions.iter().cloned().map(|it| [it.r#type, it.status, it.reason, it.message]);
    output::table(["CONDITION", "STATUS", "REASON", "MESSAGE"], conditions)
}

fn member_table(members: &[Member]) -> Result<()> {
    let rows = members.iter().cloned().map(|member| {
        let labels: Vec<_> = member.labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
        let state = match member.r#use() {
            MemberUse::Cordoned => format!("{},Cordoned", member.state),
            MemberUse::Draining => format!("{},Draining", member.state),
            _ => member.state,
        };
        [member.name, state, member.copies.to_string(), amounts(&member.free), member.agent_version, labels.join(",")]
    });
    output::table(["NAME", "STATE", "COPIES", "FREE", "VERSION", "LABELS"], rows)
}
