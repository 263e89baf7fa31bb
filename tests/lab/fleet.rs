//! A control plane, a gateway and members, run as a user would run them.

use std::{collections::BTreeMap, fs, path::PathBuf, sync::Arc};

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use rayfleet_proto::{
    GetMemberRequest, GetServiceRequest, ListMembersRequest, Route, ServiceStatus, StreamRoutesResponse,
    fleet_api_client::FleetApiClient,
};
use rayfleet_startup::config;
use serde_json::Value;
use tokio::{process::Command, sync::OnceCell};
use tonic::transport::Channel;

use crate::{Etcd, Exposure, Lab, Member, Run, Server, until};

/// The time limit for waiting on Ray, which is slow to start when several clusters share two cores.
const RAY_TIMEOUT_SECONDS: u64 = 300;

pub struct Fleet {
    pub lab: Arc<Lab>,
    pub control_plane: Server,
    /// The control plane's other replicas, when it is on etcd.
    pub replicas: Vec<Server>,
    pub etcd: Option<Etcd>,
    pub gateway: Server,
    pub members: BTreeMap<String, Member>,
    /// Tests ask for status several times a second, and a handshake for each would cost Ray its CPU.
    pub(crate) channel: OnceCell<Channel>,
}

impl Fleet {
    /// Starts a fleet on the embedded store, with no members yet.
    pub async fn start(lab: &Arc<Lab>) -> Result<Self> {
        Self::start_on(lab, None).await
    }

    /// Starts a fleet on an etcd of this size, with as many replicas. `None` means the embedded store.
    pub async fn start_on(lab: &Arc<Lab>, etcd: Option<usize>) -> Result<Self> {
        let number = u16::from(lab.take_number()?);
        let folder = format!("{number}-fleet");
        let mut fleet = Self {
            lab: lab.clone(),
            control_plane: Server::new(lab, &folder, "control-plane", 7000 + number)?,
            gateway: Server::new(lab, &folder, "gateway", 8000 + number)?,
            replicas: Vec::new(),
            etcd: None,
            members: BTreeMap::new(),
            channel: OnceCell::new(),
        };
        if let Some(size) = etcd {
            fleet.use_etcd(size).await?;
        }
        fleet.start_control_planes().await?;
        let token = fleet.rayfleet(&["token", "create", "--gateway", "edge"]).await?;
        fleet.gateway.join_token = Some(token.trim().to_owned());
        fleet.gateway.start().await?;
        Ok(fleet)
    }

    /// Starts whole clusters, each in its own region, and waits until their agents have joined. They take turns in how
    /// they are exposed, so that every test covers both ways.
    pub async fn add_members(&mut self, names: &[&str]) -> Result<()> {
        self.gateway.takes_tunnels = true;
        self.gateway.stop().await?;
        self.gateway.start().await?;
        let mut members = try_join_all(names.iter().map(|name| Member::start(&self.lab, name))).await?;
        for member in members.iter_mut().step_by(2) {
            member.exposure = Exposure::Tunnel;
        }
        self.join(members).await
    }

    pub async fn join(&mut self, mut members: Vec<Member>) -> Result<()> {
        try_join_all(members.iter_mut().map(async |member| {
            let region = format!("topology.kubernetes.io/region={}", member.name);
            let token = self
                .rayfleet(&["token", "create", "--member", &member.name, "--label", &region])
                .await?;
            member.start_agent(Some(token.trim())).await?;
            self.until_member_is(&member.name, "Ready").await
        }))
        .await?;
        self.members
            .extend(members.into_iter().map(|member| (member.name.clone(), member)));
        Ok(())
    }

    /// A further gateway with a name of its own. It is not started yet.
    pub async fn new_gateway(&self, name: &str) -> Result<Server> {
        let number = u16::from(self.lab.take_number()?);
        let mut gateway = Server::new(&self.lab, &format!("{number}-{name}"), "gateway", 8000 + number)?;
        let token = self.rayfleet(&["token", "create", "--gateway", name]).await?;
        gateway.join_token = Some(token.trim().to_owned());
        Ok(gateway)
    }

    pub fn member(&mut self, name: &str) -> Result<&mut Member> {
        self.members
            .get_mut(name)
            .with_context(|| format!("there is no member {name:?}"))
    }

    pub fn admin_config(&self) -> PathBuf {
        self.control_plane.data_dir.join("admin.yaml")
    }

    /// From here on, the CLI and the API go by this config, as for a control plane that runs in a cluster.
    pub fn log_in(&mut self, config: &str) -> Result<()> {
        self.channel.take();
        Ok(fs::write(self.admin_config(), config)?)
    }

    pub async fn api_token(&self, name: &str, role: &str, namespaces: &str) -> Result<String> {
        let token = self
            .rayfleet(&[
                "token",
                "create",
                "--user",
                name,
                "--role",
                role,
                "--namespaces",
                namespaces,
            ])
            .await?;
        Ok(token.trim().to_owned())
    }

    /// The folder with `ca.crt`, and with the admin's `tls.crt` and `tls.key`.
    pub async fn certificates(&self) -> Result<PathBuf> {
        self.cli()
            .args(["credentials", "--out"])
            .arg(self.path("credentials"))
            .run()
            .await
            .map(|_| self.path("credentials"))
    }

    pub async fn api(&self) -> Result<FleetApiClient<Channel>> {
        let channel = self
            .channel
            .get_or_try_init(async || config::read(&self.admin_config())?.connect().await)
            .await?;
        Ok(FleetApiClient::new(channel.clone()))
    }

    pub fn cli(&self) -> Command {
        let mut command = self.lab.command("rayfleet");
        command.env("RAYFLEET_CONFIG", self.admin_config());
        command
    }

    pub async fn rayfleet(&self, arguments: &[&str]) -> Result<String> {
        self.cli().args(arguments).run().await
    }

    /// What a command prints with `--output=json`.
    pub async fn json(&self, arguments: &[&str]) -> Result<Value> {
        Ok(serde_json::from_str(
            &self.cli().args(arguments).arg("--output=json").run().await?,
        )?)
    }

    pub async fn apply(&self, documents: &[Value]) -> Result<String> {
        self.apply_with(documents, &[]).await
    }

    pub async fn apply_with(&self, documents: &[Value], flags: &[&str]) -> Result<String> {
        let text: String = documents.iter().map(|document| format!("---\n{document}\n")).collect();
        self.cli()
            .args(["apply", "-f", "-"])
            .args(flags)
            .run_with_input(&text)
            .await
    }

    /// The status of a service in the namespace `default`.
    pub async fn status(&self, name: &str) -> Result<ServiceStatus> {
        let request = GetServiceRequest {
            name: name.to_owned(),
            namespace: String::new(),
        };
        let service = self.api().await?.get_service(request).await?.into_inner().service;
        service
            .and_then(|service| service.status)
            .context("the service has no status")
    }

    /// Waits until the copies are exactly these, each as `MEMBER ROLE HEALTH WEIGHT%`, in the members' order.
    pub async fn until_copies(&self, name: &str, expected: &[&str]) -> Result<ServiceStatus> {
        self.until_status(name, &format!("its copies are {expected:?}"), |status| {
            Self::copies(status) == expected
        })
        .await
    }

    /// Waits until a condition's `STATUS REASON` starts with `start`, and its message contains `part`.
    pub async fn until_condition(&self, name: &str, kind: &str, start: &str, part: &str) -> Result<ServiceStatus> {
        until(
            &format!("{name}: {kind} is {start:?} with {part:?}"),
            RAY_TIMEOUT_SECONDS,
            async || {
                let status = self.status(name).await?;
                let it = status.condition(kind).context("there is no such condition")?;
                ensure!(
                    format!("{} {}", it.status, it.reason).starts_with(start) && it.message.contains(part),
                    "{it:?}"
                );
                Ok(status)
            },
        )
        .await
    }

    pub async fn until_status(
        &self,
        name: &str,
        what: &str,
        test: impl Fn(&ServiceStatus) -> bool,
    ) -> Result<ServiceStatus> {
        until(&format!("{name}: {what}"), RAY_TIMEOUT_SECONDS, async || {
            let status = self.status(name).await?;
            ensure!(test(&status), "it is {} with {:?}", status.phase, Self::copies(&status));
            Ok(status)
        })
        .await
    }

    /// Waits until the service's copies are reached through the ingress, and their own Services are closed.
    pub async fn until_no_copy_is_exposed(&self, name: &str) -> Result<()> {
        until(&format!("no copy of {name} is exposed"), 120, async || {
            for copy in self.status(name).await?.copies {
                ensure!(!copy.address.starts_with("http"), "{copy:?}");
                let service = self.members[&copy.member]
                    .get(&format!("service/{name}-fleet-svc"))
                    .await?;
                ensure!(service["spec"]["type"] == "ClusterIP", "{service}");
            }
            Ok(())
        })
        .await
    }

    pub fn copies(status: &ServiceStatus) -> Vec<String> {
        status
            .copies
            .iter()
            .map(|copy| format!("{} {} {} {}%", copy.member, copy.role, copy.health, copy.weight))
            .collect()
    }

    pub async fn until_member_is(&self, name: &str, state: &str) -> Result<()> {
        until(&format!("the member {name} is {state}"), 180, async || {
            let member = self
                .api()
                .await?
                .get_member(GetMemberRequest { name: name.to_owned() })
                .await?
                .into_inner()
                .member;
            ensure!(
                member.as_ref().is_some_and(|member| member.state == state),
                "it is {member:?}"
            );
            Ok(())
        })
        .await
    }

    /// Why callers have lately been refused.
    pub async fn refusals(&self) -> Result<String> {
        let refused = self
            .api()
            .await?
            .list_members(ListMembersRequest {})
            .await?
            .into_inner()
            .refused;
        Ok(refused.into_iter().map(|peer| peer.cause + "\n").collect())
    }

    pub async fn until_gateway_has_saved(&self, part: &str) -> Result<()> {
        until(&format!("the gateway's saved table has {part}"), 30, async || {
            let table = serde_json::to_string(&self.saved_routes()?)?;
            ensure!(table.contains(part), "{table}");
            Ok(())
        })
        .await
    }

    /// A route is saved as soon as its service is applied, but gets a backend only when an agent has reported one.
    pub async fn until_gateway_has_backend(&self, service: &str) -> Result<()> {
        until(
            &format!("the gateway has saved a backend of {service}"),
            30,
            async || {
                let routes = self.saved_routes()?;
                let route = routes
                    .iter()
                    .find(|route| route.service.as_ref().is_some_and(|it| it.name == service));
                ensure!(route.is_some_and(|route| !route.backends.is_empty()), "{route:?}");
                Ok(())
            },
        )
        .await
    }

    fn saved_routes(&self) -> Result<Vec<Route>> {
        let mut routes = BTreeMap::new();
        for line in fs::read_to_string(self.gateway.data_dir.join("routes.json"))?.lines() {
            let update: StreamRoutesResponse =
                serde_json::from_value(serde_json::from_str::<Value>(line)?["table"].take())?;
            for name in update.removed {
                routes.remove(&Some(name));
            }
            routes.extend(update.routes.into_iter().map(|route| (route.service.clone(), route)));
        }
        Ok(routes.into_values().collect())
    }

    /// Writes the state of the fleet and of each member beside their logs.
    pub async fn save_state(&self) -> Result<()> {
        let services = self
            .rayfleet(&["get", "services", "--all-namespaces", "--output=json"])
            .await;
        let path = self.control_plane.log.with_file_name("services.json");
        fs::write(path, services.unwrap_or_else(|error| format!("{error:#}")))?;
        let events = self.rayfleet(&["events", "--limit=500"]).await.unwrap_or_default();
        fs::write(self.control_plane.log.with_file_name("events.txt"), events)?;
        try_join_all(self.members.values().map(Member::save_objects))
            .await
            .map(drop)
    }
}
