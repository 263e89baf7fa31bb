//! The `ray start` line.

use std::collections::BTreeMap;

use rayfleet_resources::quantity::{Quantity, is_gpu};
use serde_json::{Value, json};

use super::PodContext;
use crate::{
    operator::ray_cluster::redis,
    ray::cluster::{AGENT_PORT, Group, METRICS_PORT},
};

/// Flags that take `true` or `false` as a value, instead of being there or not.
const VALUED_SWITCHES: [&str; 3] = ["log-color", "include-dashboard", "include-log-monitor"];
/// A container's limit, and Ray's name for it.
const ACCELERATORS: [(&str, &str); 2] = [("aws.amazon.com/neuroncore", "neuron_cores"), ("google.com/tpu", "TPU")];

type Flags<'a> = BTreeMap<&'a str, String>;

pub fn ray_start(context: &PodContext<'_>) -> String {
    let cluster = context.parsed.cluster;
    let group = context.group;
    let resources = &group.ray.resources;
    let whole = |quantity: Option<Quantity>| {
        quantity
            .filter(|it| !it.is_zero())
            .map(|it| it.rounded_up().to_string())
    };
    let gpus = resources
        .limits
        .iter()
        .find(|(name, amount)| is_gpu(name) && !amount.is_zero());
    let node_labels: Vec<_> = group
        .node
        .labels
        .iter()
        .map(|(name, value)| format!("{name}={value}"))
        .collect();
    let defaults = [
        ("metrics-export-port", Some(METRICS_PORT.to_string())),
        ("dashboard-agent-listen-port", Some(AGENT_PORT.to_string())),
        ("dashboard-host", group.is_head().then(|| "0.0.0.0".to_owned())),
        ("address", (!group.is_head()).then(|| context.gcs_address())),
        ("num-cpus", whole(resources.limit_or_request("cpu"))),
        ("memory", whole(resources.limits.get("memory").copied())),
        ("num-gpus", whole(gpus.map(|(_, amount)| *amount))),
        ("labels", (!node_labels.is_empty()).then(|| node_labels.join(","))),
    ];
    let mut flags: Flags<'_> = defaults
        .into_iter()
        .filter_map(|(name, value)| Some((name, value?)))
        .collect();
    flags.extend(
        group
            .node
            .ray_start_params
            .iter()
            .map(|(name, value)| (name.as_str(), value.clone())),
    );
    add_resources(group, &mut flags);
    flags.insert("block", "true".to_owned());
    if group.is_head() {
        for (name, value) in redis::flags(cluster) {
            flags.insert(name, value);
        }
        flags.extend(
            cluster
                .spec
                .enable_in_tree_autoscaling
                .then(|| ("no-monitor", "true".to_owned())),
        );
    }

    // Values are shell text, as in KubeRay: users quote them themselves, and refer to variables in them.
    let flags = flags
        .into_iter()
        .filter_map(|(name, value)| match value.to_lowercase().as_str() {
            "true" if !VALUED_SWITCHES.contains(&name) => Some(format!(" --{name}")),
            "false" if !VALUED_SWITCHES.contains(&name) => None,
            _ => Some(format!(" --{name}={value}")),
        });
    format!(
        "ray start{}{}",
        if group.is_head() { " --head" } else { "" },
        flags.collect::<String>()
    )
}

/// The group's own `resources`, and the accelerators that Ray cannot count by itself.
fn add_resources(group: &Group<'_>, flags: &mut Flags<'_>) {
    let number = |amount: Quantity| match u64::try_from(amount.rounded_up()) {
        Ok(whole) if amount.as_f64().fract() == 0.0 => json!(whole),
        _ => json!(amount.as_f64()),
    };
    let mut custom = BTreeMap::new();
    for (name, amount) in group
        .node
        .resources
        .iter()
        .filter_map(|(name, text)| Some((name, text.parse().ok()?)))
    {
        let flag = match name.to_lowercase().as_str() {
            "cpu" => "num-cpus",
            "memory" => "memory",
            _ if is_gpu(name) => "num-gpus",
            _ => {
                custom.insert(name.clone(), number(amount));
                continue;
            }
        };
        flags.insert(flag, Quantity::rounded_up(amount).to_string());
    }

    let limit = |name| group.ray.resources.limits.get(name).filter(|amount| !amount.is_zero());
    let accelerator = ACCELERATORS
        .into_iter()
        .find_map(|(resource, name)| Some((name, *limit(resource)?)));
    if let Some(param) = flags.get("resources") {
        // One that needs nothing added, or that only the shell can read, stays exactly as written.
        let Some(parsed) = accelerator.and_then(|_| unquote(param)) else {
            return;
        };
        custom = parsed;
    }
    if let Some((name, amount)) = accelerator
        && ACCELERATORS.iter().all(|(_, name)| !custom.contains_key(*name))
    {
        custom.insert(name.to_owned(), number(amount));
    }
    if !custom.is_empty() {
        flags.insert(
            "resources",
            format!("'{}'", json!(custom).to_string().replace('\'', r"'\''")),
        );
    }
}

/// The JSON object in `'{"a": 1}'` or `"{\"a\": 1}"`.
fn unquote(param: &str) -> Option<BTreeMap<String, Value>> {
    let param = param.trim();
    let single_quoted = param
        .strip_prefix('\'')
        .and_then(|rest| rest.strip_suffix('\''))
        .map(str::to_owned);
    let text = match single_quoted {
        Some(text) => text,
        None if param.contains('$') => return None,
        None => serde_json::from_str(param).ok()?,
    };
    serde_json::from_str(&text).ok()
}
