//! The `ray start` line.

use std::collections::BTreeMap;

use rayfleet_resources::{quantity::Quantity, ray::pod::Resources};

use super::Recipe;
use crate::ray_cluster::blueprint::{AGENT_PORT, METRICS_PORT};

/// Flags that take `true` or `false` as a value, instead of being there or not.
const VALUED_SWITCHES: [&str; 3] = ["log-color", "include-dashboard", "include-log-monitor"];

pub fn ray_start(recipe: &Recipe<'_>) -> String {
    let group = recipe.group;
    let resources = &group.ray.resources;
    let whole = |quantity: Option<Quantity>| quantity.filter(|it| !it.is_zero()).map(|it| it.rounded_up().to_string());
    let defaults = [
        ("metrics-export-port", Some(METRICS_PORT.to_string())),
        ("dashboard-agent-listen-port", Some(AGENT_PORT.to_string())),
        ("dashboard-host", group.is_head().then(|| "0.0.0.0".to_owned())),
        ("address", (!group.is_head()).then(|| recipe.gcs_address())),
        ("num-cpus", whole(resources.limit_or_request("cpu"))),
        ("memory", whole(resources.limits.get("memory").copied())),
        ("num-gpus", whole(gpus(resources))),
    ];
    let mut flags: BTreeMap<_, _> = defaults.into_iter().filter_map(|(name, value)| Some((name, value?))).collect();
    flags.extend(group.params.iter().map(|(name, value)| (name.as_str(), value.clone())));
    flags.insert("block", "true".to_owned());

    // Values are shell text, as in KubeRay: users quote them themselves, and refer to variables in them.
    let flags = flags.into_iter().filter_map(|(name, value)| match value.to_lowercase().as_str() {
        "true" if !VALUED_SWITCHES.contains(&name) => Some(format!(" --{name}")),
        "false" if !VALUED_SWITCHES.contains(&name) => None,
        _ => Some(format!(" --{name}={value}")),
    });
    format!("ray start{}{}", if group.is_head() { " --head" } else { "" }, flags.collect::<String>())
}

fn gpus(resources: &Resources) -> Option<Quantity> {
    let is_gpu = |name: &str| name.ends_with("gpu") || name.starts_with("nvidia.com/mig-");
    resources.limits.iter().find(|(name, amount)| is_gpu(name) && !amount.is_zero()).map(|(_, amount)| *amount)
}
