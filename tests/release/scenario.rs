//! Has a release's programs write a fleet with every kind of record, and with plans that are caught in mid-step.

use std::{collections::BTreeMap, fs, path::Path};

use anyhow::{Result, ensure};
use rayfleet_lab::{Run, until, write_certificates};
use serde_json::{Value, json};
use tokio::{process::Command, task::JoinSet};

use crate::{
    build::Build,
    fake_agent::{FakeAgent, NEVER_SETTLES, REJECTED, TOO_LARGE},
    loopback::{Loopback, PATIENCE},
};

/// Each is named after the state in which it is left.
pub const SERVICES: [&str; 15] = [
    "hot-standby",
    "warm-standby",
    "weighted",
    "rolled-back",
    "baking",
    "rebuilding",
    "vacating",
    "paused",
    "relocating",
    "failed-over",
    "draining",
    "evicted",
    "deleted",
    "orphaned",
    "member-lost",
];
/// What it leaves of the build's home, but for the store.
pub const FILES: [&str; 10] = [
    "seal.key",
    "backup.json",
    "control-plane/admin.yaml",
    "gateway/identity.json",
    "gateway/routes.json",
    ".config/rayfleet/contexts.json",
    "agents/east.key",
    "agents/west.key",
    "agents/north.key",
    "agents/south.key",
];
/// Only a change in `routes.json` has this host, and not the whole table on its first line.
pub const LATE_HOST: &str = "late.example.com";
const LONGEST_WAIT: &str = "30d";
const HEALTHY: &str = r#""phase":"Healthy""#;

pub fn copy_file(from: &Path, to: &Path) -> Result<()> {
    to.parent().map(fs::create_dir_all).transpose()?;
    Ok(fs::write(to, fs::read(from)?)?)
}

/// A service that prefers the members in their usual order, unless `spec` says otherwise.
pub fn manifest(name: &str, image: &str, mut spec: Value) -> Value {
    let template = json!({"spec": {"containers": [{"name": "ray", "image": image}]}});
    spec["rayService"]["rayClusterConfig"] = json!({"headGroupSpec": {"template": template}});
    if spec["rayService"]["serveConfigV2"].is_null() {
        spec["rayService"]["serveConfigV2"] = json!("applications: [{import_path: 'model:app'}]");
    }
    let metadata = json!({"name": name, "labels": {"team": "ml"}, "annotations": {"example.com/note": "kept"}});
    json!({"apiVersion": "rayfleet.dev/v1", "kind": "FleetService", "metadata": metadata, "spec": spec})
}

struct Scenario<'a> {
    fleet: Loopback<'a>,
    agents: BTreeMap<&'static str, JoinSet<std::convert::Infallible>>,
}

pub async fn write(build: &Build, folder: &Path) -> Result<()> {
    let mut scenario = Scenario {
        fleet: Loopback::open(build).await?,
        agents: BTreeMap::new(),
    };
    scenario.start().await?;
    scenario.inherit_a_route().await?;
    scenario.add_services_at_rest().await?;
    scenario.add_rollouts().await?;
    scenario.add_moves_and_deletions().await?;
    scenario.lose_a_member().await?;
    scenario.add_other_records().await?;
    scenario.change_a_saved_route().await?;

    let fleet = &mut scenario.fleet;
    // So that no plan moves on when its timers have run out, years from now.
    fleet.rayfleet("freeze").await?;
    fleet.rayfleet("backup backup.json").await?;
    fleet.kill("control-plane").await?;
    fleet.kill("gateway").await?;
    Command::new("gzip")
        .arg("--no-name")
        .arg(fleet.path("control-plane/store.redb"))
        .run()
        .await?;
    let mut files = FILES.into_iter().chain(["control-plane/store.redb.gz"]);
    files.try_for_each(|file| copy_file(&fleet.path(file), &folder.join(file)))
}

impl Scenario<'_> {
    async fn start(&mut self) -> Result<()> {
        fs::write(
            self.fleet.path("seal.key"),
            "a throwaway key, which seals only this fixture\n",
        )?;
        // This CA lasts for centuries.
        write_certificates(&self.fleet.path("pki"), &[])?;
        self.fleet
            .start_control_plane("--ca-cert=pki/ca.crt --ca-key=pki/ca.key")
            .await?;
        let token = self.fleet.rayfleet("token create --gateway=edge").await?;
        self.fleet.start_gateway(&format!("--join={token}")).await?;
        fs::create_dir(self.fleet.path("agents"))?;
        for name in ["east", "west", "north"] {
            self.add_member(name).await?;
        }
        Ok(())
    }

    async fn add_member(&mut self, name: &'static str) -> Result<()> {
        let agent = FakeAgent::join(&self.fleet, name).await?;
        fs::write(self.fleet.path(&format!("agents/{name}.key")), &agent.credentials.key)?;
        self.agents.entry(name).or_default().spawn(agent.run());
        self.until_shown(&format!("get member {name}"), r#""state":"Ready""#)
            .await
    }

    /// Until the command's compact JSON has `part` in it.
    async fn until_shown(&self, command: &str, part: &str) -> Result<()> {
        until(&format!("`{command}` shows {part}"), PATIENCE, async || {
            let answer: Value = serde_json::from_str(&self.fleet.rayfleet(&format!("{command} -o json")).await?)?;
            ensure!(answer.to_string().contains(part), "{answer}");
            Ok(())
        })
        .await
    }

    async fn until_event(&self, service: &str, part: &str) -> Result<()> {
        self.until_shown(&format!("events {service}"), part).await
    }

    async fn apply(&self, name: &str, image: &str, spec: &Value) -> Result<()> {
        let mut service = manifest(name, image, spec.clone());
        if service["spec"]["placement"]["prefer"].is_null() {
            service["spec"]["placement"]["prefer"] = json!(["east", "west", "north"]);
        }
        fs::write(self.fleet.path("service.json"), service.to_string())?;
        self.fleet.rayfleet("apply -f service.json").await.map(drop)
    }

    async fn deploy(&self, name: &str, spec: &Value) -> Result<()> {
        self.apply(name, "first", spec).await?;
        self.until_shown(&format!("get service {name}"), HEALTHY).await
    }

    /// A restore from before a service was applied leaves its route behind.
    async fn inherit_a_route(&mut self) -> Result<()> {
        self.fleet.rayfleet("backup early.json").await?;
        self.deploy("inherited", &json!({})).await?;
        until("the gateway routes it", PATIENCE, async || {
            self.fleet.member_behind("inherited.default").await
        })
        .await?;
        self.fleet.kill("control-plane").await?;
        fs::remove_file(self.fleet.path("control-plane/store.redb"))?;
        self.fleet.restore("early.json").await?;
        self.fleet.start_control_plane("").await?;
        self.until_shown("differences", "InheritedRoute").await?;
        self.until_shown("status", r#""members":{"Ready":3}"#).await?;
        self.fleet.rayfleet("unfreeze").await.map(drop)
    }

    async fn add_services_at_rest(&self) -> Result<()> {
        self.deploy("hot-standby", &json!({"placement": {"standby": hot()}}))
            .await?;
        self.deploy(
            "warm-standby",
            &json!({"placement": {"standby": {"count": 1, "capacityPercent": 0}}}),
        )
        .await?;
        let in_west = json!({"matchLabels": {"topology.kubernetes.io/region": "west"}});
        let patch = json!([{"op": "add", "path": "/rayClusterConfig/rayVersion", "value": "2.61.0"}]);
        let weighted = json!({
            "placement": {"active": 2, "capacity": "Shared", "weights": {"east": 3, "west": 1}, "priority": 5},
            "traffic": {"hosts": ["weighted.example.com"], "retry": "Always"},
            "overrides": [{"memberSelector": in_west, "patch": patch}],
            "configMaps": [{"name": "code", "data": {"model.py": "app = None"}}],
        });
        self.deploy("weighted", &weighted).await
    }

    async fn add_rollouts(&self) -> Result<()> {
        self.deploy("rolled-back", &json!({})).await?;
        self.apply("rolled-back", REJECTED, &json!({})).await?;
        self.until_shown("get service rolled-back", "RolledBack").await?;

        let slowly = json!({"placement": {"standby": hot()}, "rollout": {"bake": LONGEST_WAIT}});
        self.deploy(
            "baking",
            &json!({"placement": {"standby": hot()}, "rollout": {"bake": "0s"}}),
        )
        .await?;
        self.apply("baking", "second", &slowly).await?;
        self.until_shown("get service baking", "Baking").await?;

        // A new import path restarts replicas, so the only copy gets a new RayCluster, and one of two is vacated.
        let new_code = json!({"serveConfigV2": "applications: [{import_path: 'model:second'}]"});
        self.deploy("rebuilding", &json!({})).await?;
        self.apply("rebuilding", NEVER_SETTLES, &json!({"rayService": new_code}))
            .await?;
        self.until_event("rebuilding", "RevisionChanged").await?;

        let mut vacating =
            json!({"placement": {"standby": hot()}, "rollout": {"bake": "0s"}, "traffic": {"minDrain": "0s"}});
        self.deploy("vacating", &vacating).await?;
        vacating["rayService"] = new_code;
        vacating["rollout"]["bake"] = json!(LONGEST_WAIT);
        self.apply("vacating", "first", &vacating).await?;
        self.until_shown("get service vacating", "Baking").await?;

        self.deploy("paused", &json!({})).await?;
        self.fleet.rayfleet("rollout pause paused").await?;
        self.apply("paused", "second", &json!({})).await?;

        self.deploy("relocating", &json!({})).await?;
        self.apply(
            "relocating",
            "second",
            &json!({"rollout": {"strategy": "Relocate", "bake": LONGEST_WAIT}}),
        )
        .await?;
        self.until_shown("get service relocating", r#""weight":10}"#).await
    }

    async fn add_moves_and_deletions(&self) -> Result<()> {
        self.deploy("failed-over", &json!({"placement": {"standby": hot()}}))
            .await?;
        self.fleet.rayfleet("failover failed-over").await?;
        self.until_shown("get service failed-over", "ManualFailover").await?;

        self.deploy(
            "draining",
            &json!({"traffic": {"minDrain": LONGEST_WAIT, "drain": LONGEST_WAIT}}),
        )
        .await?;
        self.fleet.rayfleet("failover draining").await?;
        self.until_shown("get service draining", r#""role":"draining""#).await?;

        self.apply("evicted", TOO_LARGE, &json!({"failover": {"appAfter": "1s"}}))
            .await?;
        self.until_event("evicted", "Unschedulable").await?;

        for (name, flags) in [("deleted", ""), ("orphaned", "--orphan")] {
            self.deploy(name, &json!({})).await?;
            self.fleet.rayfleet(&format!("delete service {name} {flags}")).await?;
            self.until_event(name, "Drained").await?;
        }
        Ok(())
    }

    async fn lose_a_member(&mut self) -> Result<()> {
        self.add_member("south").await?;
        let placement = json!({"prefer": ["south", "west", "north"], "standby": hot()});
        self.deploy("member-lost", &json!({"placement": placement})).await?;
        self.agents.remove("south");
        self.fleet.kill_copies("south").await?;
        self.until_event("member-lost", "Replacement").await?;
        self.until_shown("get service member-lost", "SecondCopyServing").await
    }

    async fn add_other_records(&self) -> Result<()> {
        let fleet = &self.fleet;
        let template = json!({"name": "small", "namespace": "default", "cpu": 1, "memory": 1});
        fleet
            .rest("POST /apis/v1/namespaces/default/compute_templates", Some(template))
            .await?;
        let spec = json!({"headGroupSpec": {"computeTemplate": "small"}});
        let service = json!({
            "name": "through-kuberay", "namespace": "default", "user": "ci", "version": "2.61.0", "clusterSpec": spec,
            "serveConfigV2": "applications: [{import_path: 'model:app'}]",
        });
        fleet
            .rest("POST /apis/v1/namespaces/default/services", Some(service))
            .await?;
        self.until_shown("get service through-kuberay", HEALTHY).await?;
        for name in ["pinned", "unpinned"] {
            let body =
                json!({"name": name, "namespace": "default", "user": "ci", "version": "2.61.0", "clusterSpec": spec});
            fleet
                .rest("POST /apis/v1/namespaces/default/clusters?member=east", Some(body))
                .await?;
        }
        fleet
            .rest("DELETE /apis/v1/namespaces/default/clusters/unpinned", None)
            .await?;
        fleet.rayfleet("cordon north").await?;
        fleet.rayfleet("drain south").await?;
        fleet.rayfleet("token create --gateway=unused").await?;

        let token = fleet
            .rayfleet("token create --user=ci --role=editor --namespaces=default --ttl=365d")
            .await?;
        let with_token = format!("rayfleet context set ci --namespace=ml --token={token}");
        fleet
            .build
            .command("rayfleet context set admin --config=control-plane/admin.yaml")
            .run()
            .await?;
        fleet.build.command(&with_token).run().await?;
        // A context keeps its config's whole path, and the fixture must work from any folder.
        let contexts = fleet.path(".config/rayfleet/contexts.json");
        let home = format!("{}/", fleet.build.home().canonicalize()?.display());
        Ok(fs::write(&contexts, fs::read_to_string(&contexts)?.replace(&home, ""))?)
    }

    /// A restarted gateway saves the whole table, and adds the change that comes next.
    async fn change_a_saved_route(&mut self) -> Result<()> {
        self.fleet.kill("gateway").await?;
        fs::remove_file(self.fleet.path("gateway/routes.json"))?;
        self.fleet.start_gateway("").await?;
        let spec = json!({"placement": {"standby": hot()}, "traffic": {"hosts": [LATE_HOST]}});
        self.deploy("hot-standby", &spec).await?;
        until("the gateway has saved the change", PATIENCE, async || {
            let routes = fs::read_to_string(self.fleet.path("gateway/routes.json"))?;
            ensure!(
                routes.lines().position(|line| line.contains(LATE_HOST)) > Some(0),
                "{routes}"
            );
            Ok(())
        })
        .await
    }
}

fn hot() -> Value {
    json!({"count": 1, "capacityPercent": 100})
}
