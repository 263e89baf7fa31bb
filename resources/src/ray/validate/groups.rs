//! The rules for the head and the worker groups.

use std::collections::BTreeSet;

use super::{check_each, check_service, one_of};
use crate::{
    Problems, names,
    quantity::Quantity,
    ray::{HeadGroupSpec, NodeSpec, WorkerGroupSpec, labels},
};

/// The limit on `numOfHosts`, since all of a replica's pods are created in one reconcile.
const MAX_HOSTS: i32 = 1024;

pub fn head_problems(head: &HeadGroupSpec) -> Problems {
    let mut problems = node_problems(&head.node);
    problems.refuse_unknown("", &head.unknown);
    one_of(
        &mut problems,
        "serviceType",
        head.service_type.as_deref(),
        &["ClusterIP", "NodePort", "LoadBalancer"],
    );
    check_service(&mut problems, "headService", head.head_service.as_ref());
    if let Some(ingress) = &head.ingress_options {
        problems.refuse_unknown("ingressOptions", &ingress.unknown);
        let kinds = ["Exact", "Prefix", "ImplementationSpecific"];
        one_of(
            &mut problems,
            "ingressOptions.pathType",
            ingress.path_type.as_deref(),
            &kinds,
        );
        check_each(&mut problems, "ingressOptions.tls", &ingress.tls);
    }
    problems
}

pub fn check_workers(problems: &mut Problems, groups: &[WorkerGroupSpec]) {
    let mut taken = BTreeSet::from([labels::HEAD_GROUP]);
    for (index, group) in groups.iter().enumerate() {
        let mut found = node_problems(&group.node);
        found.refuse_unknown("", &group.unknown);
        found.refuse_unknown("scaleStrategy", &group.scale_strategy.unknown);
        let name = group.group_name.as_str();
        found.require(!name.is_empty(), "groupName", "must not be empty");
        found.check("groupName", names::label_value(name));
        found.require(
            taken.insert(name),
            "groupName",
            format_args!("{name:?} is already in use"),
        );
        found.require(group.min_replicas >= 0, "minReplicas", "must not be negative");
        found.require(
            group.min_replicas <= group.max_replicas,
            "maxReplicas",
            "must be at least minReplicas",
        );
        let hosts = 1..=MAX_HOSTS;
        found.require(
            hosts.contains(&group.num_of_hosts),
            "numOfHosts",
            format_args!("must be from 1 to {MAX_HOSTS}"),
        );
        problems.nest(&format!("workerGroupSpecs[{index}]"), found);
    }
}

fn node_problems(node: &NodeSpec) -> Problems {
    let mut problems = Problems::default();
    if let Some(template) = problems.keep("template", node.template.parse()) {
        problems.require(
            !template.spec.containers.is_empty(),
            "template.spec.containers",
            "needs a container for Ray",
        );
        names::check_labels(&mut problems, "template.metadata.labels", &template.metadata.labels);
        let annotations = &template.metadata.annotations;
        names::check_annotations(&mut problems, "template.metadata.annotations", annotations);
    }
    let params = &node.ray_start_params;
    for name in [
        "port",
        "dashboard-port",
        "dashboard-agent-listen-port",
        "metrics-export-port",
    ] {
        let is_port = params.get(name).is_none_or(|value| value.parse::<u16>().is_ok());
        problems.require(is_port, format!("rayStartParams.{name}"), "must be a port number");
    }
    problems.require(
        !params.contains_key("labels"),
        "rayStartParams.labels",
        "use the group's own `labels` instead",
    );
    names::check_labels(&mut problems, "labels", &node.labels);
    for (name, amount) in &node.resources {
        problems.check(format!("resources.{name}"), amount.parse::<Quantity>().map(drop));
    }
    for name in ["num-cpus", "num-gpus", "memory", "resources"] {
        let has_no_conflict = node.resources.is_empty() || !params.contains_key(name);
        problems.require(
            has_no_conflict,
            format!("rayStartParams.{name}"),
            "cannot be used with the group's `resources`",
        );
    }
    problems
}
