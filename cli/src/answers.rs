//! `explain`, `events`, `what-if` and `rollout history`.

use anyhow::Result;
use rayfleet_proto::*;

use crate::{
    Client,
    cells::{name, time},
    commands::Format,
    describe, output,
};

pub async fn explain(mut client: Client, service: ServiceRef, format: Format) -> Result<()> {
    let answer = client.explain_service(ExplainServiceRequest { service: Some(service) }).await?.into_inner();
    if format.is_data() {
        return format.print(answer);
    }
    let rows = answer.members.into_iter().map(|it| [it.member, it.role, it.reason, it.message]);
    output::table(["MEMBER", "COPY", "REASON", "MESSAGE"], rows)?;
    describe::conditions(&answer.conditions)
}

pub async fn events(mut client: Client, request: ListEventsRequest, format: Format) -> Result<()> {
    let answer = client.list_events(request).await?.into_inner();
    if format.is_data() {
        return format.print(answer);
    }
    let rows = answer
        .events
        .into_iter()
        .map(|it| [time(it.time), name(it.service), it.member, it.reason, it.actor, it.message, it.evidence]);
    output::table(["TIME", "SERVICE", "MEMBER", "REASON", "BY", "CHANGE", "EVIDENCE"], rows)
}

pub async fn what_if(mut client: Client, lose: Vec<String>, format: Format) -> Result<()> {
    let answer = client.what_if(WhatIfRequest { lose }).await?.into_inner();
    if format.is_data() {
        return format.print(answer);
    }
    let (lost, hit) = (answer.lost_members.join(", "), answer.services.len());
    let down = answer.services.iter().filter(|service| !service.survives).count();
    let rows = answer.services.into_iter().map(|it| {
        let unplaced = if it.unplaced.is_empty() || !it.survives {
            String::new()
        } else {
            format!("; no new copy fits: {}", it.unplaced)
        };
        [name(it.service), it.survives.to_string(), it.reason, it.new_copies.join(","), it.message + &unplaced]
    });
    output::table(["SERVICE", "SURVIVES", "REASON", "NEW COPIES", "MESSAGE"], rows)?;
    output::line("")?;
    output::line(format_args!("Losing {lost} would touch {hit} services, and {down} of them would not survive it."))
}

pub async fn history(mut client: Client, service: ServiceRef, format: Format) -> Result<()> {
    let answer = client.list_revisions(ListRevisionsRequest { service: Some(service) }).await?.into_inner();
    if format.is_data() {
        return format.print(answer);
    }
    let rows = answer
        .revisions
        .into_iter()
        .map(|it| [it.revision.to_string(), time(it.create_time), it.state, it.members.join(","), it.message]);
    output::table(["REVISION", "CREATED", "STATE", "MEMBERS", "MESSAGE"], rows)
}
