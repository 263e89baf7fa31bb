//! A RayCluster whose spec is known to be valid, with its templates parsed.

use std::collections::BTreeMap;

use kube::ResourceExt;
use rayfleet_resources::{
    Problems, names,
    ray::{
        Embedded, RayCluster, RayClusterSpec, WorkerGroupSpec, labels,
        pod::{Container, PodTemplate},
    },
};

pub const SERVE_PORT: u16 = 8000;
pub const DASHBOARD_PORT: u16 = 8265;
pub const GCS_PORT: u16 = 6379;
pub const AGENT_PORT: u16 = 52365;
pub const METRICS_PORT: u16 = 8080;

pub struct Blueprint<'a> {
    pub cluster: &'a RayCluster,
    pub name: String,
    pub head: Group<'a>,
    pub workers: Vec<Group<'a>>,
}

pub struct Group<'a> {
    pub name: &'a str,
    /// Its template's first container.
    pub ray: Container,
    /// Its template, without `ray`.
    pub template: PodTemplate,
    pub params: &'a BTreeMap<String, String>,
    /// Nothing for the head.
    pub scaling: Option<&'a WorkerGroupSpec>,
}

impl<'a> Blueprint<'a> {
    pub fn of(cluster: &'a RayCluster) -> Result<Self, Problems> {
        let (name, spec) = (cluster.name_any(), &cluster.spec);
        let mut problems = Problems::default();
        problems.check("metadata.name", names::service_name(&name, RayClusterSpec::LONGEST_NAME));
        problems.nest("spec", spec.problems());
        problems.into_result()?;

        let head = &spec.head_group_spec;
        let workers = spec.worker_group_specs.iter();
        Ok(Self {
            cluster,
            name,
            head: Group::new(labels::HEAD_GROUP, &head.template, &head.ray_start_params, None),
            workers: workers
                .map(|group| Group::new(&group.group_name, &group.template, &group.ray_start_params, Some(group)))
                .collect(),
        })
    }

    /// Whether a RayService made it.
    pub fn is_for_serve(&self) -> bool {
        self.cluster.labels().get(labels::ORIGIN_KIND).is_some_and(|kind| kind == "RayService")
    }

    pub fn dashboard_port(&self) -> u16 {
        self.head.ray.port("dashboard").unwrap_or_else(|| self.head.port_param("dashboard-port", DASHBOARD_PORT))
    }
}

pub fn head_service_name(owner: &str) -> String {
    format!("{owner}-head-svc")
}

impl<'a> Group<'a> {
    /// Validation has shown that the template parses, and has a container.
    fn new(
        name: &'a str,
        template: &Embedded<PodTemplate>,
        params: &'a BTreeMap<String, String>,
        scaling: Option<&'a WorkerGroupSpec>,
    ) -> Self {
        let mut template = template.parse().unwrap_or_default();
        let containers = &mut template.spec.containers;
        let ray = if containers.is_empty() { Container::default() } else { containers.remove(0) };
        Self { name, ray, template, params, scaling }
    }

    pub fn is_head(&self) -> bool {
        self.scaling.is_none()
    }

    pub fn node_type(&self) -> &'static str {
        if self.is_head() { labels::HEAD } else { labels::WORKER }
    }

    pub fn port_param(&self, name: &str, default: u16) -> u16 {
        self.params.get(name).and_then(|value| value.parse().ok()).unwrap_or(default)
    }

    pub fn serve_port(&self) -> u16 {
        self.ray.port("serve").unwrap_or(SERVE_PORT)
    }
}
