//! A member without Kubernetes or Ray. It speaks the real protocol over mTLS, and whatever it is told to run serves at once.

use std::{collections::BTreeMap, convert::Infallible, net::Ipv4Addr, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use hyper::{Response, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use rayfleet_proto::{agent_api_client::AgentApiClient, instruction::Action, *};
use rayfleet_startup::{
    VERSION,
    join::{self, IdentityStore, Role},
    reconnect::Reconnect,
    renewal::CertificateRenewer,
};
use serde_json::{Value, json};
use tokio::{
    net::TcpListener,
    sync::{Semaphore, mpsc},
    task::JoinSet,
    time::{Instant, timeout},
};
use tokio_stream::wrappers::ReceiverStream;

use crate::threads::ELSEWHERE;

pub const SECRET: &str = "registry";
const NODES: usize = 8;
const HEARTBEAT: Duration = Duration::from_secs(1);

/// Real agents each have a CPU. These share one thread, and with more handshakes under way it misses their own time limits.
static HANDSHAKES: Semaphore = Semaphore::const_new(1000);

/// When each service was first given to some member with a revision that was new there.
pub type Deliveries = Arc<Mutex<BTreeMap<String, Instant>>>;

pub struct NoStore;

impl IdentityStore for NoStore {
    fn describe(&self) -> String {
        "memory".to_owned()
    }

    async fn load(&self) -> Result<Option<Vec<u8>>> {
        Ok(None)
    }

    async fn save(&self, _: Vec<u8>) -> Result<()> {
        Ok(())
    }
}

struct FakeMember {
    renewer: CertificateRenewer<NoStore>,
    address: String,
    copies: BTreeMap<ServiceRef, CopyReport>,
    deliveries: Deliveries,
}

/// Starts a member, which dies when the result is dropped: its agent falls silent, and its copies refuse connections.
pub async fn start(name: &str, token: &str, host: Ipv4Addr, deliveries: Deliveries) -> Result<JoinSet<()>> {
    let identity = join::load_or_join(&NoStore, Some(token), Role::Member, name)
        .await?
        .context("it did not join")?;
    let (listener, mut tasks) = (ELSEWHERE.spawn(TcpListener::bind((host, 0))).await??, JoinSet::new());
    let (renewer, address) = (
        CertificateRenewer::new(NoStore, identity, Default::default()),
        format!("http://{}", listener.local_addr()?),
    );
    let mut member = FakeMember {
        renewer,
        address,
        copies: BTreeMap::new(),
        deliveries,
    };
    tasks.spawn(async move {
        let mut reconnect = Reconnect::default();
        loop {
            let Err(error) = member.session().await;
            reconnect.wait_before_retry(&error).await;
        }
    });
    tasks.spawn_on(
        async move {
            let mut connections = JoinSet::new();
            while let Ok((stream, _)) = listener.accept().await {
                while connections.try_join_next().is_some() {}
                let answer = service_fn(async |_| Ok::<_, Infallible>(Response::new("success".to_owned())));
                connections.spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), answer));
            }
        },
        ELSEWHERE.handle(),
    );
    Ok(tasks)
}

fn inventory() -> InventoryUpdate {
    let free = [("cpu", 96), ("memory", 768 << 30), ("nvidia.com/gpu", 8), ("pods", 110)];
    let free = BTreeMap::from(free.map(|(name, amount): (_, u64)| (name.to_owned(), amount * 1000)));
    let nodes = (0..NODES).map(|index| Node {
        name: format!("node-{index}"),
        free: free.clone(),
        ..Node::default()
    });
    InventoryUpdate {
        complete: true,
        nodes: nodes.collect(),
        ..InventoryUpdate::default()
    }
}

impl FakeMember {
    async fn session(&mut self) -> Result<Infallible> {
        let channel = {
            let _permit = HANDSHAKES.acquire().await?;
            self.renewer.connect().await?
        };
        let mut client = AgentApiClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let (reports, outgoing) = mpsc::channel(1);
        let mut request = tonic::Request::new(ReceiverStream::new(outgoing));
        request
            .metadata_mut()
            .insert(CLUSTER_ID_KEY, self.renewer.identity.borrow().name.parse()?);
        let mut incoming = client.session(request).await?.into_inner();
        let (copies, agent_version) = (self.copies.values().cloned().collect(), VERSION.to_owned());
        let mut report = SessionRequest {
            copies,
            agent_version,
            inventory: Some(inventory()),
            ..SessionRequest::default()
        };
        loop {
            reports.send(std::mem::take(&mut report)).await?;
            if let Ok(message) = timeout(HEARTBEAT, incoming.message()).await {
                let instructions = message?.context("the session has ended")?.instructions;
                let found = |it: &Instruction| DependencyReport {
                    service: it.service.clone(),
                    present: it.checks.clone(),
                    missing: Vec::new(),
                };
                report.dependencies = instructions
                    .iter()
                    .filter(|it| !it.checks.is_empty())
                    .map(found)
                    .collect();
                report.copies = instructions
                    .into_iter()
                    .filter_map(|instruction| self.apply(instruction))
                    .collect();
            }
        }
    }

    fn apply(&mut self, Instruction { service, action, .. }: Instruction) -> Option<CopyReport> {
        let (name, mut report) = (
            service.clone()?,
            CopyReport {
                service,
                ..CopyReport::default()
            },
        );
        let (action, before) = (action?, self.copies.remove(&name));
        let Action::Run(Assignment {
            revision,
            capacity_percent,
            rebuild,
            ..
        }) = action
        else {
            return Some(CopyReport { gone: true, ..report });
        };
        if before.is_none_or(|before| before.revision != revision) {
            self.deliveries
                .lock()
                .entry(name.name.clone())
                .or_insert_with(Instant::now);
        }
        let met = |kind: &str| Condition {
            r#type: kind.into(),
            status: "True".into(),
            reason: kind.into(),
            ..Condition::default()
        };
        let deployments = [(
            "Model".to_owned(),
            DeploymentStatus {
                status: "HEALTHY".into(),
                message: String::new(),
            },
        )]
        .into();
        report.applications.insert(
            "app".to_owned(),
            ApplicationStatus {
                status: "RUNNING".into(),
                message: String::new(),
                deployments,
            },
        );
        let (conditions, address) = (
            ["Applied", "Ready", "Serving", "Settled"].map(met).into(),
            self.address.clone(),
        );
        report = CopyReport {
            revision,
            capacity_percent,
            rebuild,
            settled: true,
            serving: true,
            ready_replicas: 1,
            conditions,
            address,
            ..report
        };
        self.copies.insert(name, report.clone());
        Some(report)
    }
}

/// A unique manifest of about 4 KiB. Every tenth is autoscaled and names a Secret, which gives the planner more to do.
pub fn manifest(index: usize, revision: usize, placement: &Value) -> Manifest {
    let variable = |it| json!({"name": format!("SETTING_{it}"), "value": format!("{index}-{revision}-{it:032}")});
    let (variables, resources): (Vec<_>, _) = (
        (0..24).map(variable).collect(),
        json!({"limits": {"cpu": 2, "memory": "8Gi"}}),
    );
    let container =
        json!({"name": "ray", "image": format!("model:{revision}"), "env": variables, "resources": resources});
    let template = json!({"spec": {"containers": [container]}});
    let workers = json!([{"groupName": "cpu", "replicas": 1, "template": template}]);
    let mut cluster = json!({"headGroupSpec": {"template": template}, "workerGroupSpecs": workers});
    if index.is_multiple_of(10) {
        cluster["enableInTreeAutoscaling"] = true.into();
        cluster["headGroupSpec"]["template"]["spec"]["imagePullSecrets"] = json!([{"name": SECRET}]);
    }
    let ray_service =
        json!({"serveConfigV2": "applications: [{import_path: 'model:app'}]", "rayClusterConfig": cluster});
    let spec = json!({"placement": placement, "rollout": {"bake": "0s"}, "rayService": ray_service});
    let service = json!({"apiVersion": "rayfleet.dev/v1", "kind": "FleetService", "metadata": {"name": format!("s{index}")}, "spec": spec});
    Manifest {
        name: String::new(),
        text: service.to_string(),
    }
}
