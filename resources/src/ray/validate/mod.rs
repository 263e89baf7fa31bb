//! The rules for Ray specs. The CLI, the control plane and the agent all apply these same ones.

mod features;
mod groups;
mod isolation;

use k8s_openapi::api::core::v1::Service;
use serde::de::DeserializeOwned;

use super::{
    Embedded, INCREMENTAL_UPGRADE, NEW_CLUSTER, NO_UPGRADE, OPERATOR, RayClusterSpec, RayServiceSpec, ServeConfig,
    annotations::{Annotations, STORAGE_NAMESPACE},
};
use crate::{Problems, names};

const MANAGERS: [&str; 2] = [OPERATOR, "kueue.x-k8s.io/multikueue"];

impl RayServiceSpec {
    /// The longest name that leaves room for `-xxxxx-serve-svc` in the 63 characters of a Service's name.
    pub const LONGEST_NAME: usize = 47;

    /// Validates the spec. `annotations` are those of its object, since some of them are settings.
    pub fn problems(&self, annotations: &Annotations) -> Problems {
        let mut problems = Problems::default();
        problems.refuse_unknown("", &self.unknown);
        problems.keep("serveConfigV2", ServeConfig::parse(&self.serve_config_v2));
        let delay = self.ray_cluster_deletion_delay_seconds.unwrap_or(0);
        problems.require(delay >= 0, "rayClusterDeletionDelaySeconds", "must not be negative");
        one_of(&mut problems, "managedBy", self.managed_by.as_deref(), &MANAGERS);
        check_service(&mut problems, "serveService", self.serve_service.as_ref());
        if let Some(strategy) = &self.upgrade_strategy {
            problems.refuse_unknown("upgradeStrategy", &strategy.unknown);
            let kinds = [NEW_CLUSTER, INCREMENTAL_UPGRADE, NO_UPGRADE];
            one_of(&mut problems, "upgradeStrategy.type", strategy.kind.as_deref(), &kinds);
        }

        let cluster = &self.ray_cluster_config;
        let mut found = cluster.problems(annotations);
        found.require(
            !cluster.recreates_pods(),
            "upgradeStrategy.type",
            "would end every replica at once. A RayService has an upgradeStrategy of its own",
        );
        found.require(
            cluster
                .auth_options
                .as_ref()
                .is_none_or(|auth| !auth.uses_kubernetes_tokens),
            "authOptions.enableK8sTokenAuth",
            "is not supported in a RayService",
        );
        problems.nest("rayClusterConfig", found);
        problems
    }

    /// Warns of settings that are valid, but may not do what their author expects. Each warning starts with its field.
    pub fn warnings(&self, annotations: &Annotations) -> Vec<String> {
        let mut warnings = Vec::new();
        if let Some(pinned) = self.ray_cluster_config.pinned_storage_namespace(annotations) {
            warnings.push(format!(
                "rayClusterConfig.gcsFaultToleranceOptions.externalStorageNamespace: every RayCluster of this service \
                 would keep its state under {pinned:?}. An upgrade's new RayCluster is refused for that, and copies in \
                 members that share a Redis would read each other's state. Remove it, or the annotation \
                 {STORAGE_NAMESPACE}, to give each its own"
            ));
        }
        warnings
    }
}

impl RayClusterSpec {
    /// The longest name that leaves room for `-serve-svc` in the 63 characters of a Service's name.
    pub const LONGEST_NAME: usize = 53;

    /// Validates the spec. `annotations` are those of its object, since some of them are settings.
    pub fn problems(&self, annotations: &Annotations) -> Problems {
        let mut problems = Problems::default();
        problems.refuse_unknown("", &self.unknown);
        one_of(&mut problems, "managedBy", self.managed_by.as_deref(), &MANAGERS);
        problems.nest("headGroupSpec", groups::head_problems(&self.head_group_spec));
        groups::check_workers(&mut problems, &self.worker_group_specs);
        features::check_auth(&mut problems, self);
        features::check_autoscaler(&mut problems, self);
        features::check_fault_tolerance(&mut problems, self, annotations);
        isolation::check_tls(&mut problems, self);
        isolation::check_network_policy(&mut problems, self);
        if let Some(strategy) = &self.upgrade_strategy {
            problems.refuse_unknown("upgradeStrategy", &strategy.unknown);
            let kinds = ["Recreate", NO_UPGRADE];
            one_of(&mut problems, "upgradeStrategy.type", strategy.kind.as_deref(), &kinds);
        }
        problems
    }

    /// The prefix of the cluster's keys in Redis. `None` unless the user chose one.
    pub fn pinned_storage_namespace<'a>(&'a self, annotations: &'a Annotations) -> Option<&'a str> {
        let pinned = match &self.gcs_fault_tolerance_options {
            Some(options) => &options.external_storage_namespace,
            None => annotations.get(STORAGE_NAMESPACE)?,
        };
        Some(pinned.as_str()).filter(|pinned| !pinned.is_empty())
    }
}

fn one_of(problems: &mut Problems, field: &str, value: Option<&str>, choices: &[&str]) {
    let is_known = value.is_none_or(|value| value.is_empty() || choices.contains(&value));
    problems.require(is_known, field, format_args!("must be one of {}", choices.join(", ")));
}

fn check_each<'a, T: DeserializeOwned + 'a>(
    problems: &mut Problems,
    field: &str,
    items: impl IntoIterator<Item = &'a Embedded<T>>,
) {
    for (index, item) in items.into_iter().enumerate() {
        problems.keep(&format!("{field}[{index}]"), item.parse());
    }
}

fn check_service(problems: &mut Problems, field: &str, service: Option<&Embedded<Service>>) {
    let Some(service) = service.and_then(|service| problems.keep(field, service.parse())) else {
        return;
    };
    if let Some(name) = service.metadata.name.filter(|name| !name.is_empty()) {
        problems.check(
            format!("{field}.metadata.name"),
            names::service_name(&name, names::MAX_LABEL),
        );
    }
    names::check_labels(
        problems,
        &format!("{field}.metadata.labels"),
        &service.metadata.labels.unwrap_or_default(),
    );
    let annotations = service.metadata.annotations.unwrap_or_default();
    names::check_annotations(problems, &format!("{field}.metadata.annotations"), &annotations);
}
