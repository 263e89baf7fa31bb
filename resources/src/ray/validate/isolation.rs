//! The rules for `tlsOptions` and `networkPolicy`.

use super::{check_each, features::ray_container, one_of};
use crate::{
    Problems,
    ray::{DENY_ALL, DENY_EGRESS, DENY_INGRESS, NetworkRules, RayClusterSpec},
};

pub fn check_tls(problems: &mut Problems, spec: &RayClusterSpec) {
    let Some(options) = &spec.tls_options else { return };
    problems.refuse_unknown("tlsOptions", &options.unknown);
    let workers = spec.worker_group_specs.iter().map(|group| &group.node);
    let variables = workers
        .chain([&spec.head_group_spec.node])
        .flat_map(|node| ray_container(node).env);
    let mut names = variables.map(|variable| variable.name);
    if options.enabled
        && let Some(name) = names.find(|name| name == "RAY_USE_TLS" || name.starts_with("RAY_TLS_"))
    {
        problems.add(
            "tlsOptions.enabled",
            format_args!("cannot be used with {name} in a template"),
        );
    }
}

pub fn check_network_policy(problems: &mut Problems, spec: &RayClusterSpec) {
    let Some(options) = &spec.network_policy else { return };
    let mut found = Problems::default();
    found.refuse_unknown("", &options.unknown);
    one_of(
        &mut found,
        "mode",
        Some(&options.mode),
        &[DENY_ALL, DENY_INGRESS, DENY_EGRESS],
    );
    for (field, rules) in [("head", &options.head), ("worker", &options.worker)] {
        if let Some(rules) = rules {
            found.require(
                rules.group_name.is_none(),
                format!("{field}.groupName"),
                "is only for workerGroups",
            );
            found.nest(field, rule_problems(rules));
        }
    }
    for (index, rules) in options.worker_groups.iter().enumerate() {
        let mut of_group = rule_problems(rules);
        let mut groups = spec.worker_group_specs.iter();
        let is_known = groups.any(|group| Some(&group.group_name) == rules.group_name.as_ref());
        of_group.require(is_known, "groupName", "must be the name of a worker group");
        found.nest(&format!("workerGroups[{index}]"), of_group);
    }
    problems.nest("networkPolicy", found);
}

fn rule_problems(rules: &NetworkRules) -> Problems {
    let mut problems = Problems::default();
    problems.refuse_unknown("", &rules.unknown);
    check_each(&mut problems, "ingressRules", &rules.ingress_rules);
    check_each(&mut problems, "egressRules", &rules.egress_rules);
    problems
}
