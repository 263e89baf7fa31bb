//! What the benchmark asks of the control plane.

use std::{collections::BTreeSet, net::SocketAddr, path::Path, time::Duration};

use anyhow::{Context, Result, ensure};
use rayfleet_lab::{Usage, store_commits, until};
use rayfleet_proto::{create_token_request::Subject, fleet_api_client::FleetApiClient, *};
use rayfleet_startup::config;
use serde_json::json;
use tokio::time::{Instant, sleep};
use tonic::transport::Channel;

use crate::{
    fake_member::{self, Deliveries},
    figures::{Figures, percentile},
};

pub const REVISIONS: usize = 3;
pub const IDLE: Duration = Duration::from_secs(10);
const CHANGES: usize = 100;
const BETWEEN_CHANGES: Duration = Duration::from_millis(50);
const QUERIES: usize = 2000;

pub struct Client {
    pub api: FleetApiClient<Channel>,
    pub services: usize,
}

pub async fn connect(folder: &Path) -> Result<FleetApiClient<Channel>> {
    let connect = async || config::read(&folder.join("fleet/admin.yaml"))?.connect().await;
    Ok(FleetApiClient::new(
        until("the control plane answers", 300, connect).await?,
    ))
}

impl Client {
    pub async fn token(&mut self, subject: Subject) -> Result<String> {
        let request = CreateTokenRequest {
            subject: Some(subject),
            ..Default::default()
        };
        Ok(self.api.create_token(request).await?.into_inner().token)
    }

    pub async fn apply(&mut self, indices: impl Iterator<Item = usize>, revision: usize) -> Result<()> {
        let placement = json!({"standby": {"count": 1, "capacityPercent": 100}});
        let manifests = indices
            .map(|index| fake_member::manifest(index, revision, &placement))
            .collect();
        Ok(self
            .api
            .apply_services(ApplyServicesRequest {
                manifests,
                ..Default::default()
            })
            .await
            .map(drop)?)
    }

    /// Waits until this many members are ready, and every service is healthy and protected.
    pub async fn until_healthy(&mut self, members: usize) -> Result<Instant> {
        until("the fleet is healthy", 300, async || {
            let summary = self
                .api
                .get_fleet_summary(GetFleetSummaryRequest {})
                .await?
                .into_inner();
            let counts = [summary.services.get("Healthy"), summary.members.get("Ready")]
                .map(|count| count.copied().unwrap_or(0) as usize);
            ensure!(
                counts == [self.services, members] && summary.unprotected_services == 0,
                "{summary:?}"
            );
            Ok(Instant::now())
        })
        .await
    }

    async fn status(&mut self, index: usize) -> Result<ServiceStatus> {
        let request = GetServiceRequest {
            name: format!("s{index}"),
            namespace: String::new(),
        };
        self.api
            .get_service(request)
            .await?
            .into_inner()
            .service
            .and_then(|it| it.status)
            .context("no status")
    }

    /// Each copy's service, member and role.
    pub async fn copies(&mut self) -> Result<BTreeSet<(usize, String, String)>> {
        let mut copies = BTreeSet::new();
        for index in 0..self.services {
            copies.extend(
                self.status(index)
                    .await?
                    .copies
                    .into_iter()
                    .map(|copy| (index, copy.member, copy.role)),
            );
        }
        Ok(copies)
    }

    /// The names of the services that have a copy in one of these members.
    pub async fn services_in(&mut self, members: BTreeSet<String>) -> Result<BTreeSet<String>> {
        let copies = self.copies().await?.into_iter();
        let there = copies.filter(|(_, member, _)| members.contains(member));
        Ok(there.map(|(index, ..)| format!("s{index}")).collect())
    }

    pub async fn query_p99(&mut self) -> Result<f64> {
        let mut times = Vec::new();
        for turn in 0..QUERIES {
            let asked = Instant::now();
            self.status(turn * 7 % self.services).await?;
            times.push(asked.elapsed().as_secs_f64() * 1e3);
        }
        Ok(percentile(&mut times, 99))
    }

    /// Changes services one by one, and asks nothing meanwhile. Returns when each was applied.
    async fn change_some(&mut self, deliveries: &Deliveries) -> Result<Vec<Instant>> {
        deliveries.lock().clear();
        let mut times = Vec::new();
        for index in 0..CHANGES {
            times.push(Instant::now());
            self.apply([index].into_iter(), REVISIONS).await?;
            sleep(BETWEEN_CHANGES).await;
        }
        Ok(times)
    }

    /// The median time until a member had a change. Every rollout must have ended.
    async fn delivery_millis(&mut self, applied: Vec<Instant>, deliveries: &Deliveries) -> Result<f64> {
        let mut times = Vec::new();
        for (index, applied) in applied.into_iter().enumerate() {
            let phase = self.status(index).await?.phase;
            ensure!(phase == "Healthy", "s{index} is still {phase}");
            let delivered = *deliveries
                .lock()
                .get(&format!("s{index}"))
                .context("no member got it")?;
            times.push((delivered - applied).as_secs_f64() * 1e3);
        }
        Ok(percentile(&mut times, 50))
    }

    pub async fn measure_idle_and_changes(
        &mut self,
        programs: [(&str, Usage); 2],
        metrics: SocketAddr,
        deliveries: &Deliveries,
        figures: &mut Figures,
    ) -> Result<()> {
        let cpu = || anyhow::Ok([programs[0].1.cpu_seconds()?, programs[1].1.cpu_seconds()?]);
        let (written, first) = (store_commits(metrics).await?, cpu()?);
        sleep(IDLE).await;
        let (second, rested) = (cpu()?, Instant::now());
        figures.record("Idle: store writes", store_commits(metrics).await? - written);
        let applied = self.change_some(deliveries).await?;
        // Until their rollouts, and what those leave to do in the background, have ended.
        sleep(IDLE / 2).await;
        let (third, busy_for) = (cpu()?, rested.elapsed().as_secs_f64());
        figures.record(
            "One change: from the apply to a member, median, ms",
            self.delivery_millis(applied, deliveries).await?,
        );
        for (index, (name, usage)) in programs.iter().enumerate() {
            let idle = (second[index] - first[index]) / IDLE.as_secs_f64();
            let extra = third[index] - second[index] - idle * busy_for;
            figures.record(format!("{name}: idle, cores"), idle);
            figures.record(format!("{name}: CPU for one change, ms"), extra * 1e3 / CHANGES as f64);
            figures.record(format!("{name}: MiB"), usage.mib()?);
        }
        Ok(())
    }
}
