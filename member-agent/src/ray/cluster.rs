//! A RayCluster whose spec is known to be valid, with its templates parsed.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use rayfleet_resources::{
    Problems, names,
    ray::{
        Embedded, NodeSpec, RayCluster, RayClusterSpec, WorkerGroupSpec, labels,
        pod::{Container, PodTemplate},
    },
};
use serde_json::{Value, json};

use crate::kubernetes::pods;

pub const SERVE_PORT: u16 = 8000;
pub const DASHBOARD_PORT: u16 = 8265;
pub const GCS_PORT: u16 = 6379;
pub const AGENT_PORT: u16 = 52365;
pub const METRICS_PORT: u16 = 8080;

/// The labels by which tools made for KubeRay find its objects.
pub const APP_LABELS: [(&str, &str); 2] = [(labels::APP_NAME, "kuberay"), (labels::CREATED_BY, "kuberay-operator")];

pub struct ParsedCluster<'a> {
    pub cluster: &'a RayCluster,
    pub name: String,
    pub head: Group<'a>,
    pub workers: Vec<Group<'a>>,
}

pub struct Group<'a> {
    pub name: &'a str,
    pub node: &'a NodeSpec,
    /// The template's first container.
    pub ray: Container,
    /// The template, without `ray`.
    pub template: PodTemplate,
    /// `None` for the head.
    pub scaling: Option<&'a WorkerGroupSpec>,
}

impl<'a> ParsedCluster<'a> {
    pub fn of(cluster: &'a RayCluster) -> Result<Self, Problems> {
        let mut problems = Problems::default();
        problems.check(
            "metadata.name",
            names::service_name(&cluster.name_any(), RayClusterSpec::LONGEST_NAME),
        );
        problems.nest("spec", cluster.spec.problems(cluster.annotations()));
        problems.into_result()?;
        Ok(Self::of_valid(cluster))
    }

    /// For a cluster that [`Self::of`] has accepted before.
    pub fn of_valid(cluster: &'a RayCluster) -> Self {
        let workers = cluster.spec.worker_group_specs.iter();
        Self {
            cluster,
            name: cluster.name_any(),
            head: Group::head(cluster),
            workers: workers
                .map(|group| Group::new(&group.group_name, &group.node, Some(group)))
                .collect(),
        }
    }

    pub fn groups(&self) -> impl Iterator<Item = &Group<'a>> {
        [&self.head].into_iter().chain(&self.workers)
    }

    pub fn wanted_pods(&self) -> usize {
        let groups = self.cluster.spec.worker_group_specs.iter();
        let workers = groups.map(|group| group.pods_of(group.wanted_replicas()));
        usize::try_from(workers.fold(1, u64::saturating_add)).unwrap_or(usize::MAX)
    }

    /// Whether a RayService made it.
    pub fn is_for_serve(&self) -> bool {
        self.cluster
            .labels()
            .get(labels::ORIGIN_KIND)
            .is_some_and(|kind| kind == "RayService")
    }

    /// The labels of most of the RayCluster's children.
    pub fn labels(&self) -> Value {
        let own = [(labels::CLUSTER, self.name.as_str())];
        json!(own.into_iter().chain(APP_LABELS).collect::<BTreeMap<_, _>>())
    }

    /// The labels of the children that lead to the head.
    pub fn head_labels(&self) -> Value {
        let mut all = self.labels();
        all[labels::IDENTIFIER] = format!("{}-{}", self.name, labels::HEAD).into();
        all
    }
}

pub fn head_service_name(cluster: &RayCluster) -> String {
    let chosen = cluster
        .spec
        .head_group_spec
        .head_service
        .as_ref()
        .and_then(Embedded::name);
    chosen.map_or_else(|| format!("{}-head-svc", cluster.name_any()), str::to_owned)
}

impl<'a> Group<'a> {
    /// If the spec is not valid, the template may be empty.
    pub fn head(cluster: &'a RayCluster) -> Self {
        Self::new(labels::HEAD_GROUP, &cluster.spec.head_group_spec.node, None)
    }

    fn new(name: &'a str, node: &'a NodeSpec, scaling: Option<&'a WorkerGroupSpec>) -> Self {
        let mut template = node.template.parse().unwrap_or_default();
        let containers = &mut template.spec.containers;
        let ray = if containers.is_empty() {
            Container::default()
        } else {
            containers.remove(0)
        };
        Self {
            name,
            node,
            ray,
            template,
            scaling,
        }
    }

    /// The running pod's counts, since the spec may have been edited after it was made.
    pub fn dashboard_port_of(&self, head: &Pod) -> u16 {
        pods::port(head, "dashboard").unwrap_or_else(|| self.dashboard_port())
    }

    pub fn is_head(&self) -> bool {
        self.scaling.is_none()
    }

    pub fn node_type(&self) -> &'static str {
        if self.is_head() { labels::HEAD } else { labels::WORKER }
    }

    /// Pods in each replica.
    pub fn hosts(&self) -> usize {
        self.scaling
            .map_or(1, |scaling| scaling.num_of_hosts.unsigned_abs() as usize)
    }

    pub fn port_param(&self, name: &str, default: u16) -> u16 {
        self.node
            .ray_start_params
            .get(name)
            .and_then(|value| value.parse().ok())
            .unwrap_or(default)
    }

    pub fn serve_port(&self) -> u16 {
        self.ray.port("serve").unwrap_or(SERVE_PORT)
    }

    pub fn dashboard_port(&self) -> u16 {
        self.ray
            .port("dashboard")
            .unwrap_or_else(|| self.port_param("dashboard-port", DASHBOARD_PORT))
    }
}
