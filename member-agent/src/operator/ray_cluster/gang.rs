//! Has a batch scheduler place a RayCluster's pods all together, or not at all.

use anyhow::{Context, Result};
use clap::ValueEnum;
use kube::{
    Api, Client, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams},
};
use rayfleet_resources::{
    names,
    quantity::Quantity,
    ray::{GroupRequirements, Requirements},
    scheduling::{self, Amounts},
};
use serde_json::{Value, json};

use crate::{
    kubernetes::{ensure, key_of, write},
    ray::cluster::{Group, ParsedCluster},
};

const PRIORITY_CLASS: &str = "ray.io/priority-class-name";
const GANG_ENABLED: &str = "ray.io/gang-scheduling-enabled";
const VOLCANO_QUEUE: &str = "volcano.sh/queue-name";
const TASK_GROUPS: &str = "yunikorn.apache.org/task-groups";

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum BatchScheduler {
    Volcano,
    Yunikorn,
}

/// Each group with the pods that must start together. Under the autoscaler, that is its minimum.
fn gang<'a>(parsed: &'a ParsedCluster<'a>) -> impl Iterator<Item = (&'a Group<'a>, GroupRequirements)> {
    let spec = &parsed.cluster.spec;
    let groups = Requirements::of_cluster(spec, std::iter::empty()).groups;
    let members = parsed.groups().zip(groups).map(|(group, mut needs)| {
        if let Some(scaling) = group.scaling.filter(|_| spec.enable_in_tree_autoscaling) {
            needs.pods = scaling.pods_of(scaling.min_replicas);
        }
        needs.requests.remove("pods");
        (group, needs)
    });
    members.filter(|(_, needs)| needs.pods > 0)
}

fn quantities(amounts: &Amounts) -> Value {
    let all = amounts
        .iter()
        .map(|(name, millis)| (name, json!(Quantity::from_millis(*millis))));
    all.collect()
}

fn pod_group_name(parsed: &ParsedCluster<'_>) -> String {
    format!("ray-{}-pg", parsed.name)
}

/// Volcano's PodGroup.
pub fn pod_group(parsed: &ParsedCluster<'_>) -> Value {
    let (mut pods, mut total) = (0, Amounts::new());
    for (_, needs) in gang(parsed) {
        pods += needs.pods;
        scheduling::combine(
            &mut total,
            &scheduling::times(&needs.requests, needs.pods),
            u64::saturating_add,
        );
    }
    let label = |name| parsed.cluster.labels().get(name);
    let mut spec = json!({"minMember": pods, "minResources": quantities(&total)});
    for (field, name) in [("queue", VOLCANO_QUEUE), ("priorityClassName", PRIORITY_CLASS)] {
        if let Some(value) = label(name) {
            spec[field] = value.as_str().into();
        }
    }
    if let Some(mode) = label("volcano.sh/network-topology-mode") {
        spec["networkTopology"]["mode"] = mode.as_str().into();
        if let Some(tier) = label("volcano.sh/network-topology-highest-tier-allowed") {
            // The API server then names a tier that is no number.
            spec["networkTopology"]["highestTierAllowed"] = tier.parse::<u32>().map_or(json!(tier), Value::from);
        }
    }
    json!({
        "apiVersion": "scheduling.volcano.sh/v1beta1",
        "kind": "PodGroup",
        "metadata": {
            "namespace": parsed.cluster.namespace(),
            "name": pod_group_name(parsed),
            "ownerReferences": write::controlled_by(parsed.cluster),
        },
        "spec": spec,
    })
}

pub async fn apply_pod_group(client: &Client, wanted: &Value) -> Result<()> {
    let kind = ApiResource::from_gvk(&GroupVersionKind::gvk("scheduling.volcano.sh", "v1beta1", "PodGroup"));
    let key = ensure::key(wanted);
    let api = Api::<DynamicObject>::namespaced_with(client.clone(), &key.namespace, &kind);
    let params = PatchParams::apply(write::FIELD_MANAGER).force();
    let applied = api.patch(&key.name, &params, &Patch::Apply(wanted)).await;
    applied
        .map(drop)
        .with_context(|| format!("applying Volcano's PodGroup {key}"))
}

pub fn add_to_pod(scheduler: BatchScheduler, parsed: &ParsedCluster<'_>, group: &Group<'_>, pod: &mut Value) {
    match scheduler {
        BatchScheduler::Volcano => add_for_volcano(parsed, group, pod),
        BatchScheduler::Yunikorn => add_for_yunikorn(parsed, group, pod),
    }
}

fn copy_label(parsed: &ParsedCluster<'_>, from: &str, to: &str, pod: &mut Value) {
    if let Some(value) = parsed.cluster.labels().get(from) {
        pod["metadata"]["labels"][to] = value.as_str().into();
    }
}

fn add_for_volcano(parsed: &ParsedCluster<'_>, group: &Group<'_>, pod: &mut Value) {
    pod["spec"]["schedulerName"] = "volcano".into();
    copy_label(parsed, VOLCANO_QUEUE, VOLCANO_QUEUE, pod);
    copy_label(parsed, PRIORITY_CLASS, PRIORITY_CLASS, pod);
    let annotations = &mut pod["metadata"]["annotations"];
    annotations["scheduling.k8s.io/group-name"] = pod_group_name(parsed).into();
    annotations["volcano.sh/task-spec"] = group.name.into();
}

fn add_for_yunikorn(parsed: &ParsedCluster<'_>, group: &Group<'_>, pod: &mut Value) {
    pod["spec"]["schedulerName"] = "yunikorn".into();
    let key = key_of(parsed.cluster);
    let application = format!("{}.{}", key.namespace, key.name);
    pod["metadata"]["labels"]["applicationId"] = names::fit(&application, "", names::MAX_LABEL).into();
    // YuniKorn forms one gang for each application, so the RayClusters of a RayService cannot share its id.
    if !parsed.is_for_serve() {
        copy_label(parsed, "yunikorn.apache.org/app-id", "applicationId", pod);
    }
    copy_label(parsed, "yunikorn.apache.org/queue", "queue", pod);
    let is_in_gang = gang(parsed).any(|(member, _)| member.name == group.name);
    if !is_in_gang || !parsed.cluster.labels().contains_key(GANG_ENABLED) {
        return;
    }
    let groups = gang(parsed).map(|(member, needs)| {
        let mut task =
            json!({"name": member.name, "minMember": needs.pods, "minResource": quantities(&needs.requests)});
        for field in ["nodeSelector", "tolerations", "affinity"] {
            if let Some(value) = member.template.spec.other.get(field) {
                task[field] = value.clone();
            }
        }
        task
    });
    let users = parsed.cluster.annotations().get(TASK_GROUPS).cloned();
    let annotations = &mut pod["metadata"]["annotations"];
    annotations[TASK_GROUPS] = users.unwrap_or_else(|| Value::from_iter(groups).to_string()).into();
    annotations["yunikorn.apache.org/task-group-name"] = group.name.into();
}
