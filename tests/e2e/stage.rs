//! Gives each test its fleet, and tidies up after it.

use std::{panic::AssertUnwindSafe, path::PathBuf, sync::Arc};

use anyhow::{Context, Result, anyhow, ensure};
use futures::FutureExt;
use rayfleet_lab::{Fleet, Lab, until};
use rayfleet_proto::ListServicesRequest;
use tokio::time::Instant;

use crate::Body;

#[derive(Clone, Copy, PartialEq)]
pub enum Setting {
    /// A control plane and a gateway of the test's own.
    NoMembers,
    /// The same, on an etcd of one member.
    OnEtcd,
    /// The same, with three replicas on an etcd of three.
    Replicated,
    /// `east`, `west` and `north`, with their agents, as the last test left them.
    ThreeClusters,
}

pub struct Stage {
    lab: Arc<Lab>,
    shared: Option<Fleet>,
}

impl Stage {
    pub async fn open(folder: PathBuf) -> Result<Self> {
        Ok(Self { lab: Lab::open(folder).await?, shared: None })
    }

    /// A fleet in which a test has failed is not used again.
    pub async fn perform(&mut self, setting: Setting, body: Body) -> Result<()> {
        let started = Instant::now();
        let mut fleet = match self.shared.take_if(|_| setting == Setting::ThreeClusters) {
            Some(fleet) => fleet,
            None if setting == Setting::OnEtcd => Fleet::start_on(&self.lab, Some(1)).await?,
            None if setting == Setting::Replicated => Fleet::start_on(&self.lab, Some(3)).await?,
            None => Fleet::start(&self.lab).await?,
        };
        let test = async {
            if setting != Setting::ThreeClusters {
                return body(&mut fleet).await;
            }
            if fleet.members.is_empty() {
                fleet.add_members(&["east", "west", "north"]).await?;
            }
            body(&mut fleet).await?;
            tidy(&mut fleet).await.context("tidying up")
        };
        let outcome =
            AssertUnwindSafe(test).catch_unwind().await.unwrap_or_else(|_| Err(anyhow!("an assertion failed")));
        print!("({:.0} s) ", started.elapsed().as_secs_f64());
        match outcome {
            Ok(()) if setting == Setting::ThreeClusters => self.shared = Some(fleet),
            Ok(()) => {}
            Err(error) => {
                fleet.save_state().await?;
                return Err(anyhow!("{error:#}\nThe logs are in {}", self.lab.folder.join("logs").display()));
            }
        }
        Ok(())
    }
}

/// Also shows, after every test, that deleting a service leaves nothing of it in any member.
async fn tidy(fleet: &mut Fleet) -> Result<()> {
    fleet.start_control_planes().await?;
    fleet.gateway.start().await?;
    for member in fleet.members.values_mut() {
        member.bring_back().await?;
    }
    let services = fleet.api().await?.list_services(ListServicesRequest::default()).await?.into_inner().services;
    for service in services.into_iter().filter_map(|service| service.metadata) {
        fleet
            .rayfleet(&["delete", "service", &service.name, "-n", &service.namespace, "--wait", "--timeout=4m"])
            .await?;
    }
    for member in fleet.members.values() {
        let kinds = "rayservices,rayclusters,configmaps,secrets,persistentvolumes";
        member.kubectl(&["delete", kinds, "--selector=lab=applied", "--wait=false"]).await?;
        fleet.rayfleet(&["uncordon", &member.name]).await?;
        fleet.until_member_is(&member.name, "Ready").await?;
        until(&format!("nothing is left in {}", member.name), 60, async || {
            let left = member.kubectl(&["get", "all,configmaps,secrets", "--output=name"]).await?;
            ensure!(left == "service/kubernetes\nconfigmap/kube-root-ca.crt\n", "there is {left}");
            Ok(())
        })
        .await?;
    }
    Ok(())
}
