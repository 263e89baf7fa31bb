//! The rules for Ray specs. The CLI, the control plane and the agent all apply these same ones.

use std::collections::{BTreeMap, BTreeSet};

use super::{Embedded, RayClusterSpec, RayServiceSpec, ServeConfig, labels, pod::PodTemplate};
use crate::{Problems, names};

impl RayServiceSpec {
    /// Leaves room for `-xxxxx-serve-svc` in the 63 characters of a Service's name.
    pub const LONGEST_NAME: usize = 47;

    pub fn problems(&self) -> Problems {
        let mut problems = Problems::default();
        problems.refuse_unknown("", &self.unknown);
        problems.keep("serveConfigV2", ServeConfig::parse(&self.serve_config_v2));
        let delay = self.ray_cluster_deletion_delay_seconds.unwrap_or(0);
        problems.require(delay >= 0, "rayClusterDeletionDelaySeconds", "must not be negative");
        problems.nest("rayClusterConfig", self.ray_cluster_config.problems());
        problems
    }
}

impl RayClusterSpec {
    /// Leaves room for `-serve-svc` in the 63 characters of a Service's name.
    pub const LONGEST_NAME: usize = 53;

    pub fn problems(&self) -> Problems {
        let mut problems = Problems::default();
        problems.refuse_unknown("", &self.unknown);
        self.check_head(&mut problems);
        self.check_workers(&mut problems);
        self.check_auth(&mut problems);
        problems
    }

    fn check_head(&self, problems: &mut Problems) {
        let head = &self.head_group_spec;
        problems.refuse_unknown("headGroupSpec", &head.unknown);
        problems.nest("headGroupSpec", group_problems(&head.template, &head.ray_start_params));
        problems.require(
            matches!(head.service_type.as_deref(), None | Some("" | "ClusterIP" | "NodePort" | "LoadBalancer")),
            "headGroupSpec.serviceType",
            "must be ClusterIP, NodePort or LoadBalancer",
        );
    }

    fn check_workers(&self, problems: &mut Problems) {
        let mut taken = BTreeSet::from([labels::HEAD_GROUP]);
        for (index, group) in self.worker_group_specs.iter().enumerate() {
            let mut found = group_problems(&group.template, &group.ray_start_params);
            found.refuse_unknown("", &group.unknown);
            found.refuse_unknown("scaleStrategy", &group.scale_strategy.unknown);
            let name = group.group_name.as_str();
            found.require(!name.is_empty(), "groupName", "must not be empty");
            found.check("groupName", names::label_value(name));
            found.require(taken.insert(name), "groupName", format_args!("{name:?} is already in use"));
            found.require(group.min_replicas >= 0, "minReplicas", "must not be negative");
            found.require(group.min_replicas <= group.max_replicas, "maxReplicas", "must be at least minReplicas");
            found.require(group.num_of_hosts == 1, "numOfHosts", "only 1 is supported by this version");
            problems.nest(&format!("workerGroupSpecs[{index}]"), found);
        }
    }

    fn check_auth(&self, problems: &mut Problems) {
        let Some(auth) = &self.auth_options else { return };
        problems.refuse_unknown("authOptions", &auth.unknown);
        match self.auth_mode() {
            None | Some("disabled") => {}
            Some("token") => problems.require(
                self.ray_is_at_least(2, 52) != Some(false),
                "authOptions.mode",
                "token needs a rayVersion of 2.52.0 or later",
            ),
            Some(_) => problems.add("authOptions.mode", "must be token or disabled"),
        }
        if let Some(name) = &auth.secret_name {
            problems.check("authOptions.secretName", names::dns_subdomain(name));
        }
    }
}

fn group_problems(template: &Embedded<PodTemplate>, params: &BTreeMap<String, String>) -> Problems {
    let mut problems = Problems::default();
    if let Some(template) = problems.keep("template", template.parse()) {
        problems.require(!template.spec.containers.is_empty(), "template.spec.containers", "needs a container for Ray");
        names::check_labels(&mut problems, "template.metadata.labels", &template.metadata.labels);
    }
    for name in ["port", "dashboard-port", "dashboard-agent-listen-port", "metrics-export-port"] {
        let is_port = params.get(name).is_none_or(|value| value.parse::<u16>().is_ok());
        problems.require(is_port, format!("rayStartParams.{name}"), "must be a port number");
    }
    problems
}
