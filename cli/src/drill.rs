//! `drill`, and `get drills`.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Result, ensure};
use rayfleet_proto::*;
use tokio::time::{sleep, timeout};
use tonic::Status;

use crate::{
    Client,
    columns::{name, time},
    commands::{DrillOptions, GetOptions},
    connection::GlobalOptions,
    output,
    watch::Poller,
};

const POLL_PERIOD: Duration = Duration::from_secs(1);

pub async fn drill(globals: &GlobalOptions, options: DrillOptions) -> Result<()> {
    let mut client = globals.client().await?;
    let service = options.service.as_deref().map(|name| globals.service(name));
    let member = options.member.unwrap_or_default();
    if options.stop {
        match service {
            Some(_) => drop(client.stop_drill(StopDrillRequest { service }).await?),
            None => drop(
                client
                    .stop_member_drill(StopMemberDrillRequest { name: member })
                    .await?,
            ),
        }
        return output::line("stopped; everything is being put back");
    }
    let ServiceRef { namespace, name: own } = service.clone().unwrap_or_default();
    let latest = ListDrillsRequest {
        namespace,
        name: own,
        member: member.clone(),
        latest_drills: true,
    };
    let StartMemberDrillResponse { drills, refused } = start(&mut client, service, member, options.from).await?;
    for RefusedDrill { service, message, .. } in refused.clone() {
        output::warning(&format!("{} cannot be drilled: {message}", name(service)));
    }
    for drill in &drills {
        let (service, stand_ins) = (name(drill.service.clone()), drill.stand_ins.join(", "));
        output::line(format_args!(
            "{service}: {stand_ins} takes over from {}",
            drill.lost_member
        ))?;
    }
    let total = drills.len() + refused.len();
    ensure!(total > 0, "no service has traffic in that member");
    let passed = if options.detach {
        drills.len()
    } else {
        let followed = timeout(options.timeout, follow(globals, latest, drills)).await;
        followed.map_err(|_| Status::deadline_exceeded("timed out waiting for the drill, which goes on"))??
    };
    ensure!(passed == total, "{} of {total} drills did not pass", total - passed);
    Ok(())
}

async fn start(
    client: &mut Client,
    service: Option<ServiceRef>,
    member: String,
    from: Option<String>,
) -> Result<StartMemberDrillResponse> {
    if service.is_none() {
        let request = StartMemberDrillRequest { name: member };
        return Ok(client.start_member_drill(request).await?.into_inner());
    }
    let from = from.unwrap_or_default();
    let drill = client
        .start_drill(StartDrillRequest { service, from })
        .await?
        .into_inner()
        .drill;
    Ok(StartMemberDrillResponse {
        drills: drill.into_iter().collect(),
        refused: Vec::new(),
    })
}

/// Prints each step as it ends, and each drill's result. Returns how many have passed.
async fn follow(globals: &GlobalOptions, latest: ListDrillsRequest, drills: Vec<FailoverReport>) -> Result<usize> {
    let mut running: BTreeMap<_, _> = drills.into_iter().map(|it| (name(it.service.clone()), it)).collect();
    let (mut poller, mut passed) = (Poller::new(globals), 0);
    while !running.is_empty() {
        let list = async |mut client: Client| Ok(client.list_drills(latest.clone()).await?.into_inner().reports);
        sleep(POLL_PERIOD).await;
        let reports = poller.call(list).await?;
        let mut reports: BTreeMap<_, _> = reports.into_iter().map(|it| (name(it.service.clone()), it)).collect();
        for (service, before) in std::mem::take(&mut running) {
            let Some(report) = reports.remove(&service).filter(|it| it.start_time == before.start_time) else {
                output::warning(&format!("{service} is gone, or has begun another drill"));
                continue;
            };
            for step in report.steps.iter().skip(before.steps.len()) {
                output::line(format_args!("{service}: {}", describe_step(step)))?;
            }
            let Some(RequestCounts {
                total,
                resent,
                held,
                failed,
            }) = report.requests
            else {
                running.insert(service, report);
                continue;
            };
            output::line(format_args!("{service}: {}: {}", report.result, report.message))?;
            output::line(format_args!(
                "{service}: of {total} requests, {resent} were sent again, {held} held and {failed} failed"
            ))?;
            passed += usize::from(report.result == "Passed");
        }
    }
    Ok(passed)
}

fn describe_step(step: &FailoverStep) -> String {
    format!("{} {:.1}s", step.name, f64::from(step.millis) / 1000.0)
}

pub async fn list(mut client: Client, namespace: String, options: GetOptions) -> Result<()> {
    ensure!(!options.watch, "--watch is not for drills");
    let request = ListDrillsRequest {
        namespace,
        name: options.name.unwrap_or_default(),
        member: options.member.unwrap_or_default(),
        latest_drills: false,
    };
    let ListDrillsResponse { reports, omitted } = client.list_drills(request).await?.into_inner();
    if omitted > 0 {
        output::warning(&format!(
            "{omitted} older reports are left out; ask for one namespace or service"
        ));
    }
    if options.output.is_structured() {
        return options.output.print(output::list(reports));
    }
    let rows = reports.into_iter().map(|it| {
        let count = |of: fn(RequestCounts) -> u32| it.requests.map(|all| of(all).to_string()).unwrap_or_default();
        [
            time(it.start_time),
            name(it.service.clone()),
            it.kind.clone(),
            it.lost_member.clone(),
            it.result.clone(),
            count(|all| all.total),
            count(|all| all.resent),
            count(|all| all.held),
            count(|all| all.failed),
            it.steps.iter().map(describe_step).collect::<Vec<_>>().join(", "),
            it.message.clone(),
        ]
    });
    let header = [
        "BEGAN", "SERVICE", "KIND", "LOST", "RESULT", "REQUESTS", "RESENT", "HELD", "FAILED", "STEPS", "MESSAGE",
    ];
    output::table(header, rows)
}
