//! Ray's autoscaler: its container in the head's pod, and its permissions.

use k8s_openapi::api::{
    core::v1::ServiceAccount,
    rbac::v1::{Role, RoleBinding},
};
use kube::ResourceExt;
use rayfleet_resources::ray::{
    autoscaler_resources, labels,
    pod::{Container, EnvVar, Named, PodSpec},
};
use serde_json::{Value, json};

use super::{auth, pod::bash};
use crate::{
    kubernetes::write,
    ray::cluster::{GCS_PORT, ParsedCluster},
};

pub const CONTAINER: &str = "autoscaler";

pub struct Permissions {
    /// `None` if the head's template names an account.
    pub account: Option<Value>,
    pub role: Value,
    pub binding: Value,
}

fn users_account<'a>(parsed: &'a ParsedCluster<'_>) -> Option<&'a str> {
    let named = |field| {
        parsed
            .head
            .template
            .spec
            .other
            .get(field)?
            .as_str()
            .filter(|name| !name.is_empty())
    };
    named("serviceAccountName").or_else(|| named("serviceAccount"))
}

pub fn permissions(parsed: &ParsedCluster<'_>) -> Option<Permissions> {
    let cluster = parsed.cluster;
    let name = &parsed.name;
    let metadata = || json!({"name": name, "labels": parsed.labels()});
    let rules = json!({"rules": [
        {"apiGroups": [""], "resources": ["pods"], "verbs": ["get", "list", "watch", "patch"]},
        {"apiGroups": [""], "resources": ["pods/resize"], "verbs": ["patch"]},
        {"apiGroups": ["ray.io"], "resources": ["rayclusters"], "verbs": ["get", "patch"]},
    ]});
    let account = users_account(parsed);
    let grant = json!({
        "subjects": [{"kind": "ServiceAccount", "name": account.unwrap_or(name), "namespace": cluster.namespace()}],
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": name},
    });
    cluster.spec.enable_in_tree_autoscaling.then(|| Permissions {
        account: account
            .is_none()
            .then(|| write::child::<ServiceAccount>(cluster, metadata(), json!({}))),
        role: write::child::<Role>(cluster, metadata(), rules),
        binding: write::child::<RoleBinding>(cluster, metadata(), grant),
    })
}

/// Version 2 knows a node by its pod, so a container that restarted would be a second node of the same name.
pub fn forbids_restarts(parsed: &ParsedCluster<'_>) -> bool {
    let spec = &parsed.cluster.spec;
    spec.enable_in_tree_autoscaling && spec.autoscaler_version() == Some("v2")
}

pub fn add_to_head(parsed: &ParsedCluster<'_>, ray: &mut Container, spec: &mut PodSpec) {
    if !parsed.cluster.spec.enable_in_tree_autoscaling {
        return;
    }
    if let Some(version) = parsed.cluster.spec.autoscaler_version() {
        ray.add_missing_env([EnvVar::literal(
            "RAY_enable_autoscaler_v2",
            (version == "v2").to_string(),
        )]);
    }
    if users_account(parsed).is_none() {
        spec.other
            .insert("serviceAccountName".into(), parsed.name.clone().into());
    }
    // The autoscaler writes its log among Ray's, where the dashboard finds it.
    let logs = "/tmp/ray";
    spec.mount_unless_taken(ray, logs, Named::new("ray-logs", "emptyDir", json!({})));
    let mut sidecar = container(parsed);
    if sidecar.mount_at(logs).is_none() {
        sidecar.volume_mounts.extend(ray.mount_at(logs).cloned());
    }
    auth::add_kubernetes_token(parsed, &mut sidecar, spec);
    spec.containers.push(sidecar);
}

fn container(parsed: &ParsedCluster<'_>) -> Container {
    let options = parsed.cluster.spec.autoscaler_options.clone().unwrap_or_default();
    // Kubernetes expands these, not bash.
    let mut start =
        "ray kuberay-autoscaler --cluster-name $(RAY_CLUSTER_NAME) --cluster-namespace $(RAY_CLUSTER_NAMESPACE)"
            .to_owned();
    let port = parsed.head.port_param("port", GCS_PORT);
    if port != GCS_PORT {
        start += &format!(" --gcs-address 127.0.0.1:{port}");
    }

    let own = |list: Vec<String>, default: Vec<String>| if list.is_empty() { default } else { list };
    let mut fields = json!({
        "name": CONTAINER,
        "image": options.image.map(Value::from).or(parsed.head.ray.other.get("image").cloned()),
        "imagePullPolicy": options.image_pull_policy.as_deref().unwrap_or("IfNotPresent"),
        "command": own(options.command, bash()),
        "args": own(options.args, vec![start.clone()]),
        "resources": options.resources.map_or_else(autoscaler_resources, |own| own.json),
        "securityContext": options.security_context,
        "env": options.env,
        "envFrom": Some(options.env_from).filter(|sources| !sources.is_empty()),
        "volumeMounts": options.volume_mounts,
    });
    fields
        .as_object_mut()
        .into_iter()
        .for_each(|fields| fields.retain(|_, value| !value.is_null()));
    // Validation has parsed each of these.
    let mut sidecar: Container = serde_json::from_value(fields).unwrap_or_default();
    let users_env = std::mem::take(&mut sidecar.env);
    sidecar.env = vec![
        EnvVar::from_label("RAY_CLUSTER_NAME", labels::CLUSTER),
        EnvVar::from_field("RAY_CLUSTER_NAMESPACE", "metadata.namespace"),
        EnvVar::from_field("RAY_HEAD_POD_NAME", "metadata.name"),
        EnvVar::literal("KUBERAY_CRD_VER", "v1"),
        EnvVar::literal("KUBERAY_GEN_AUTOSCALER_START_CMD", start),
    ];
    sidecar.env.extend(auth::environment(parsed));
    sidecar
        .env
        .retain(|variable| users_env.iter().all(|own| own.name != variable.name));
    sidecar.env.extend(users_env);
    sidecar
}
