//! The example application, which every test deploys with its own changes.

use std::{fs, net::SocketAddr, time::Duration};

use anyhow::{Context, Result};
use rayfleet_lab::{Answer, Fleet, Load, Member, ask, repository};
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::objects::{field, text};

pub const NAME: &str = "word-count";
pub const HOST: &str = "word-count.default";
/// The head's Ray container, for [`Example::with`].
pub const HEAD: &str = "rayService.rayClusterConfig.headGroupSpec.template.spec.containers.0";
/// Two seconds of load.
pub const SOME: usize = 100;

/// `east` is active, with a hot standby in `west`, unless a test says otherwise.
#[derive(Clone)]
pub struct Example {
    pub service: Value,
    pub code: Value,
}

impl Example {
    pub fn read() -> Result<Self> {
        let text = fs::read_to_string(repository().join("examples/word-count.yaml"))?;
        let documents: Vec<Value> = serde_saphyr::from_multiple(&text)?;
        let [service, code] = documents.try_into().ok().context("the example should have two documents")?;
        Ok(Self { service, code }.with("rollout.bake", json!("3s")))
    }

    /// Sets the field at a dotted path under `spec`.
    pub fn with(mut self, path: &str, value: Value) -> Self {
        *field(&mut self.service["spec"], path) = value;
        self
    }

    pub fn without_standby(self) -> Self {
        self.with("placement.standby.count", json!(0))
    }

    pub fn named(mut self, name: &str) -> Self {
        self.service["metadata"]["name"] = name.into();
        self
    }

    pub fn with_code_edit(mut self, old: &str, new: &str) -> Self {
        let file = &mut self.code["data"]["word_count.py"];
        *file = file.as_str().unwrap_or_default().replace(old, new).into();
        self
    }

    /// With the service that comes with Ray for its own tests.
    pub fn with_grpc(self) -> Self {
        let servicer = "ray.serve.generated.serve_pb2_grpc.add_UserDefinedServiceServicer_to_server";
        let config = text(&self.service["spec"]["rayService"]["serveConfigV2"]);
        let config = format!("grpc_options: {{grpc_servicer_functions: [{servicer}]}}\n{config}");
        let ports = [("gcs", 6379), ("dashboard", 8265), ("serve", 8000), ("serve-grpc", 9000)];
        let ports = ports.map(|(name, port)| json!({"name": name, "containerPort": port}));
        self.with("rayService.serveConfigV2", config.into()).with(&format!("{HEAD}.ports"), json!(ports))
    }

    /// For kubectl, which folds no ConfigMap in.
    pub fn as_object(&self) -> Value {
        self.clone()
            .with("configMaps", json!([{"name": self.code["metadata"]["name"], "data": self.code["data"]}]))
            .service
    }

    pub fn as_ray_service(&self) -> Value {
        let (metadata, spec) = (&self.service["metadata"], &self.service["spec"]["rayService"]);
        json!({"apiVersion": "ray.io/v1", "kind": "RayService", "metadata": metadata, "spec": spec})
    }

    pub fn as_ray_cluster(&self) -> Value {
        let (metadata, spec) = (&self.service["metadata"], &self.service["spec"]["rayService"]["rayClusterConfig"]);
        json!({"apiVersion": "ray.io/v1", "kind": "RayCluster", "metadata": metadata, "spec": spec})
    }

    pub async fn apply(&self, fleet: &Fleet) -> Result<String> {
        self.apply_with(fleet, &[]).await
    }

    pub async fn apply_with(&self, fleet: &Fleet, flags: &[&str]) -> Result<String> {
        fleet.apply_with(&[self.service.clone(), self.code.clone()], flags).await
    }

    pub async fn deploy(&self, fleet: &Fleet) -> Result<()> {
        self.apply(fleet).await?;
        fleet.until_status(NAME, "it is healthy", |status| status.phase == "Healthy").await.map(drop)
    }

    /// Returns once `east` is answering the load.
    pub async fn deploy_under_load(&self, fleet: &Fleet) -> Result<Load> {
        self.deploy(fleet).await?;
        let load = Load::start(fleet.gateway.address, HOST);
        load.until_answers_from("east", Instant::now(), SOME).await?;
        Ok(load)
    }
}

/// Prints the figures, and fails if a request did.
pub async fn finish(load: Load) -> Result<rayfleet_lab::LoadReport> {
    let report = load.stop().await?;
    print!("[{report}] ");
    report.ensure_none_failed().map(|()| report)
}

/// Changes if any Ray pod is replaced, or has a container restarted.
pub async fn ray_pods(member: &Member) -> Result<Vec<String>> {
    let describe =
        |pod: &Value| format!("{} {}", pod["metadata"]["uid"], pod["status"]["containerStatuses"][0]["containerID"]);
    Ok(member.list("pods").await?.iter().map(describe).collect())
}

/// Of one of the example's Services, by the end of its name.
pub async fn node_port(member: &Member, service: &str, port: &str) -> Result<SocketAddr> {
    let service = member.get(&format!("service/{NAME}-{service}")).await?;
    let port = service["spec"]["ports"].as_array().into_iter().flatten().find(|it| it["name"] == port);
    Ok((member.address, port.and_then(|port| port["nodePort"].as_u64()).context("no node port")?.try_into()?).into())
}

/// Past the gateway.
pub async fn ask_directly(member: &Member) -> Result<Answer> {
    ask(node_port(member, "fleet-svc", "serve").await?, HOST, 0, Duration::ZERO).await
}
