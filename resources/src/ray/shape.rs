//! The parts of a spec that a running RayCluster cannot change.

use serde_json::{Value, json};

use super::{RayClusterSpec, ScaleStrategy, ServeConfig, WorkerGroupSpec};
use crate::{digest, quantity::Quantity};

/// The digest of all but the worker groups, with the Serve options that Ray fixes at start-up.
pub fn base_digest(spec: &RayClusterSpec, config: &ServeConfig) -> String {
    digest(&json!([
        canonical(base_of(spec), "", &[]),
        canonical(config.startup_options(), "", &[])
    ]))
}

/// The digest of all but a group's counts.
pub fn group_digest(group: &WorkerGroupSpec) -> String {
    digest(&canonical(shape_of(group), "", &[]))
}

/// Whether a RayCluster that runs `old` can take `new`. It can change its counts, and gain groups.
pub fn can_become(old: (&RayClusterSpec, &ServeConfig), new: (&RayClusterSpec, &ServeConfig)) -> bool {
    let new_groups: Vec<_> = new.0.worker_group_specs.iter().map(group_digest).collect();
    let mut old_groups = old.0.worker_group_specs.iter().map(group_digest);
    base_digest(old.0, old.1) == base_digest(new.0, new.1) && old_groups.all(|group| new_groups.contains(&group))
}

/// Whether KubeRay would leave a RayCluster with the spec `live` as it is for `wanted`.
pub fn satisfies_kuberay(live: &RayClusterSpec, wanted: &RayClusterSpec) -> bool {
    // KubeRay does not carry changes of these over to a running RayCluster.
    let compared = |part| canonical(part, "", &["tolerations", "schedulingGates"]);
    let has_group = |live: &WorkerGroupSpec| {
        let mut wanted = wanted.worker_group_specs.iter();
        wanted.any(|wanted| compared(shape_of(live)) == compared(shape_of(wanted)))
    };
    compared(base_of(live)) == compared(base_of(wanted)) && live.worker_group_specs.iter().all(has_group)
}

fn base_of(spec: &RayClusterSpec) -> Value {
    json!(RayClusterSpec {
        worker_group_specs: Vec::new(),
        suspend: false,
        ..spec.clone()
    })
}

fn shape_of(group: &WorkerGroupSpec) -> Value {
    let (replicas, min_replicas, max_replicas, scale_strategy) = (0, 0, 0, ScaleStrategy::default());
    json!(WorkerGroupSpec {
        replicas,
        min_replicas,
        max_replicas,
        scale_strategy,
        suspend: false,
        ..group.clone()
    })
}

/// The same for all spellings of a spec: as its author wrote it, and as KubeRay's CRD and Go's encoder leave it.
fn canonical(value: Value, parent: &str, ignored: &[&str]) -> Value {
    let Value::Object(fields) = value else {
        let Value::Array(items) = value else { return value };
        return items.into_iter().map(|item| canonical(item, parent, ignored)).collect();
    };
    let fields = fields
        .into_iter()
        .filter(|(name, _)| !ignored.contains(&name.as_str()))
        .filter_map(|(name, field)| {
            let is_amount = matches!(parent, "limits" | "requests") || matches!(&*name, "sizeLimit" | "divisor");
            let amount = is_amount
                .then(|| serde_json::from_value::<Quantity>(field.clone()).ok())
                .flatten();
            let field = amount.map_or_else(|| canonical(field, &name, ignored), |amount| json!(amount));
            let is_default = match (&*name, &field) {
                ("protocol", Value::String(protocol)) => protocol == "TCP",
                ("divisor", Value::String(divisor)) => divisor == "0",
                ("targetPort" | "initialDelaySeconds" | "hostPort", number) => *number == 0,
                ("readOnly" | "hostNetwork" | "hostIPC" | "hostPID" | "stdin" | "tty", flag) => *flag == false,
                (_, Value::String(text)) => text.is_empty() && !matches!(parent, "labels" | "nodeSelector"),
                // An empty selector in a NetworkPolicy's peer selects everything.
                (_, Value::Object(inner)) => inner.is_empty() && !matches!(parent, "from" | "to"),
                (_, Value::Array(inner)) => inner.is_empty(),
                (_, other) => other.is_null(),
            };
            (!is_default).then_some((name, field))
        });
    Value::Object(fields.collect())
}
