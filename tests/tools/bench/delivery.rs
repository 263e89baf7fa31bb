//! From the control plane to objects in a member, with real agents and API servers. No pod runs, since a hundred
//! services of real Ray would not fit on one machine.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use futures::future::try_join_all;
use rayfleet_lab::{Fleet, HUB, Lab, Member, metric_in};
use rayfleet_proto::ApplyServicesRequest;
use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::{
    fake_member,
    figures::{Figures, percentile},
};

const SERVICES: usize = 100;
/// The time between two applies, in which the agents make the pods of the first.
const PAUSE: Duration = Duration::from_millis(300);
const NAME: &str = "{.metadata.name}";

pub async fn run(lab: &Arc<Lab>, runs: u8) -> Result<()> {
    let mut figures = Figures::default();
    for _ in 0..runs {
        apply_one_by_one(&fleet_of(lab, &["east", "west"]).await?, &mut figures).await?;
        for count in [1, SERVICES] {
            replace(&fleet_of(lab, &["east"]).await?, count, &mut figures).await?;
        }
        change_leader(lab, &mut figures).await?;
    }
    figures.print("Delivery");
    Ok(())
}

async fn fleet_of(lab: &Arc<Lab>, names: &[&str]) -> Result<Fleet> {
    let mut fleet = Fleet::start(lab).await?;
    fleet
        .join(try_join_all(names.iter().map(|name| Member::start_light(lab, name))).await?)
        .await?;
    for member in fleet.members.values() {
        member
            .kubectl(&["create", "secret", "generic", fake_member::SECRET])
            .await?;
    }
    Ok(fleet)
}

async fn apply_one_by_one(fleet: &Fleet, figures: &mut Figures) -> Result<()> {
    let placement = json!({"prefer": ["east"], "standby": {"count": 1}});
    let (mut objects, mut times) = (fleet.members["east"].watch(&["rayservices"], NAME)?, Vec::new());
    for index in 0..SERVICES {
        sleep(PAUSE).await;
        let (manifests, applied) = (vec![fake_member::manifest(index, 0, &placement)], Instant::now());
        fleet
            .api()
            .await?
            .apply_services(ApplyServicesRequest {
                manifests,
                ..Default::default()
            })
            .await?;
        times.push((objects.until(|name| name == format!("s{index}")).await?.1 - applied).as_secs_f64() * 1e3);
    }
    figures.record(
        "From an apply to the object in a member, median, ms",
        percentile(&mut times, 50),
    );
    figures.record(
        "Of that, the API server's write, mean, ms",
        mean_write_seconds(&fleet.members["east"]).await? * 1e3,
    );
    figures.record(
        "100 services on 2 members: control plane, MiB",
        fleet.control_plane.usage()?.mib()?,
    );
    figures.record(
        "100 services on 2 members: one agent, MiB",
        fleet.members["east"].agent_usage()?.mib()?,
    );
    Ok(())
}

/// The mean time to write a RayService, by the API server's own clock.
async fn mean_write_seconds(member: &Member) -> Result<f64> {
    let metrics = member.kubectl(&["get", "--raw", "/metrics"]).await?;
    let labels = [r#"resource="rayservices""#, r#"subresource="""#, r#"verb="APPLY""#];
    let total = |part: &str| metric_in(&metrics, &format!("apiserver_request_duration_seconds_{part}"), &labels);
    Ok(total("sum")? / total("count")?)
}

/// The member that dies is a fake one, whose copies serve.
async fn replace(fleet: &Fleet, count: usize, figures: &mut Figures) -> Result<()> {
    let token = fleet.rayfleet(&["token", "create", "--member", "doomed"]).await?;
    let doomed = fake_member::start("doomed", token.trim(), HUB, Default::default()).await?;
    let mut objects = fleet.members["east"].watch(&["rayservices"], NAME)?;
    let manifests = (0..count)
        .map(|index| fake_member::manifest(index, 0, &json!({"prefer": ["doomed"]})))
        .collect();
    fleet
        .api()
        .await?
        .apply_services(ApplyServicesRequest {
            manifests,
            ..Default::default()
        })
        .await?;
    for index in 0..count {
        fleet
            .until_condition(&format!("s{index}"), "Protected", "True ColdFailover", "east")
            .await?;
    }
    // At any moment between two heartbeats.
    sleep(Duration::from_secs(1).mul_f64(1.0 + rand::random::<f64>())).await;
    drop(doomed);
    let died = Instant::now();
    figures.record_time(
        &format!("A member dies: {count} of {count} replacements exist"),
        died,
        objects.until_distinct(count).await?,
    );
    Ok(())
}

async fn change_leader(lab: &Arc<Lab>, figures: &mut Figures) -> Result<()> {
    let mut fleet = Fleet::start_on(lab, Some(3)).await?;
    fleet.leader().await?.kill().await?;
    let died = Instant::now();
    fleet.leader().await?;
    figures.record_time(
        "The leader of three replicas dies: another answers",
        died,
        Instant::now(),
    );
    Ok(())
}
