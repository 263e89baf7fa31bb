//! Converts a `clusterSpec` to a RayCluster's spec.

use std::collections::BTreeMap;

use rayfleet_resources::Problems;
use serde_json::{Value, json};

use crate::{
    Templates,
    generated::{Autoscaler, ClusterSpec, Group, Variables, Volume, variables::reference::Source},
    without_empty,
};

const HEAD_PORTS: [(&str, u16); 4] = [("redis", 6379), ("head", 10001), ("dashboard", 8265), ("metrics", 8080)];
const SERVE_PORTS: [(&str, u16); 2] = [("dashboard-agent", 52365), ("serve", 8000)];

/// Environment variables by name, so that a later one replaces an earlier one and their order is stable.
type Environment = BTreeMap<String, Value>;

pub(crate) struct ClusterBuilder<'a> {
    pub templates: &'a Templates,
    pub version: &'a str,
    pub variables: Option<&'a Variables>,
    pub has_serve_ports: bool,
    pub problems: Problems,
}

fn from_field(path: &str) -> Value {
    json!({"valueFrom": {"fieldRef": {"fieldPath": path}}})
}

fn from_resource(container: &str, resource: &str) -> Value {
    json!({"valueFrom": {"resourceFieldRef": without_empty(json!({"containerName": container, "resource": resource}))}})
}

fn env_list<'a>(mut all: Environment, given: impl IntoIterator<Item = &'a Variables>) -> Vec<Value> {
    for Variables { values, values_from } in given {
        all.extend(
            values
                .iter()
                .map(|(name, value)| (name.clone(), json!({"value": value}))),
        );
        all.extend(values_from.iter().map(|(name, it)| {
            let entry = json!({"name": it.name, "key": it.key});
            let variable = match it.source() {
                Source::Configmap => json!({"valueFrom": {"configMapKeyRef": entry}}),
                Source::Secret => json!({"valueFrom": {"secretKeyRef": entry}}),
                Source::Resourcefield => from_resource(&it.name, &it.key),
                Source::Field => from_field(&it.key),
            };
            (name.clone(), variable)
        }));
    }
    let named = all.into_iter().map(|(name, mut variable)| {
        variable["name"] = name.into();
        variable
    });
    // References first, since a literal may use one as `$(NAME)`.
    let (references, literals): (Vec<_>, Vec<_>) = named.partition(|variable| variable["value"].is_null());
    [references, literals].concat()
}

fn worker_environment() -> Environment {
    let own = |resource| from_resource("ray-worker", resource);
    let all = [
        ("RAY_DISABLE_DOCKER_CPU_WARNING", json!({"value": "1"})),
        ("TYPE", json!({"value": "worker"})),
        ("CPU_REQUEST", own("requests.cpu")),
        ("CPU_LIMITS", own("limits.cpu")),
        ("MEMORY_REQUESTS", own("requests.memory")),
        ("MEMORY_LIMITS", own("limits.memory")),
        ("MY_POD_NAME", from_field("metadata.name")),
    ];
    all.map(|(name, variable)| (name.to_owned(), variable)).into()
}

impl ClusterBuilder<'_> {
    pub fn cluster(mut self, spec: Option<&ClusterSpec>) -> Result<Value, Problems> {
        let Some(
            spec @ ClusterSpec {
                head_group_spec: Some(head),
                ..
            },
        ) = spec
        else {
            self.problems.add("clusterSpec.headGroupSpec", "is missing");
            return Err(self.problems);
        };
        let autoscaler = spec.autoscaler_options.as_ref();
        let head = self.head(head, autoscaler.map_or(&[], |it| &it.volumes));
        let workers: Vec<_> = spec
            .worker_group_spec
            .iter()
            .enumerate()
            .map(|(index, it)| self.workers(index, it))
            .collect();
        let cluster = json!({
            "rayVersion": self.version, "headGroupSpec": head, "workerGroupSpecs": workers,
            "enableInTreeAutoscaling": spec.enable_in_tree_autoscaling, "autoscalerOptions": autoscaler.map(autoscaler_options),
            "headServiceAnnotations": spec.head_service_annotations,
        });
        self.problems.into_result().map(|()| without_empty(cluster))
    }

    fn head(&mut self, group: &Group, autoscaler_volumes: &[Volume]) -> Value {
        let serve_ports: &[_] = if self.has_serve_ports { &SERVE_PORTS } else { &[] };
        let ports = HEAD_PORTS.iter().chain(serve_ports);
        let ports: Vec<_> = ports
            .map(|(name, port)| json!({"name": name, "containerPort": port}))
            .collect();
        let container = json!({"name": "ray-head", "ports": ports});
        let mut template = self.pod("clusterSpec.headGroupSpec", group, container, Environment::new());
        self.check_volumes("clusterSpec.autoscalerOptions", autoscaler_volumes);
        let extra = autoscaler_volumes
            .iter()
            .filter(|volume| group.volumes.iter().all(|own| own.name != volume.name));
        template["spec"]["volumes"] = group.volumes.iter().chain(extra).map(Volume::pod_volume).collect();
        without_empty(json!({
            "template": template, "rayStartParams": group.ray_start_params,
            "serviceType": group.service_type, "enableIngress": group.enable_ingress,
        }))
    }

    fn workers(&mut self, index: usize, group: &Group) -> Value {
        let path = format!("clusterSpec.workerGroupSpec[{index}]");
        self.problems
            .require(!group.group_name.is_empty(), format!("{path}.groupName"), "is missing");
        self.problems.require(
            group.max_replicas > 0,
            format!("{path}.maxReplicas"),
            "must be at least 1",
        );
        let lifecycle = json!({"preStop": {"exec": {"command": ["/bin/sh", "-c", "ray stop"]}}});
        let container = json!({"name": "ray-worker", "ports": [{"containerPort": 80}], "lifecycle": lifecycle});
        json!({
            "groupName": group.group_name, "replicas": group.replicas, "maxReplicas": group.max_replicas,
            "minReplicas": if group.min_replicas == 0 { group.replicas } else { group.min_replicas },
            "rayStartParams": group.ray_start_params, "template": self.pod(&path, group, container, worker_environment()),
        })
    }

    fn check_volumes(&mut self, path: &str, volumes: &[Volume]) {
        for (index, volume) in volumes.iter().enumerate() {
            self.problems
                .nest(&format!("{path}.volumes[{index}]"), volume.problems());
        }
    }

    fn pod(&mut self, path: &str, group: &Group, mut container: Value, mut environment: Environment) -> Value {
        let template = self.templates.get(&group.compute_template);
        let field = |name| format!("{path}.{name}");
        let missing = format_args!("this namespace has no compute template {:.64?}", group.compute_template);
        self.problems
            .require(template.is_some(), field("computeTemplate"), missing);
        let has_image = !group.image.is_empty() || !self.version.is_empty();
        self.problems.require(
            has_image,
            field("image"),
            "is missing, and so is the version to choose one by",
        );
        let is_policy = matches!(&*group.image_pull_policy, "" | "Always" | "IfNotPresent");
        self.problems
            .require(is_policy, field("imagePullPolicy"), "must be Always or IfNotPresent");
        self.check_volumes(path, &group.volumes);

        let image = if group.image.is_empty() {
            format!("rayproject/ray:{}", self.version)
        } else {
            group.image.clone()
        };
        environment.insert("MY_POD_IP".to_owned(), from_field("status.podIP"));
        container["image"] = json!(image);
        container["imagePullPolicy"] = json!(group.image_pull_policy);
        container["env"] = env_list(environment, self.variables.into_iter().chain(&group.environment)).into();
        container["resources"] = json!(template.map(|it| it.resources()));
        container["volumeMounts"] = group.volumes.iter().map(Volume::mount).collect();
        container["securityContext"] = json!(group.security_context);

        let mut annotations = json!(group.annotations);
        annotations["ray.io/compute-template"] = json!(group.compute_template);
        annotations["ray.io/compute-image"] = json!(image);
        let secret = Some(&group.image_pull_secret).filter(|name| !name.is_empty());
        let spec = json!({
            "containers": [without_empty(container)],
            "volumes": group.volumes.iter().map(Volume::pod_volume).collect::<Vec<_>>(),
            "tolerations": template.map(|it| it.pod_tolerations()),
            "serviceAccountName": group.service_account,
            "imagePullSecrets": secret.map(|name| [json!({"name": name})]),
        });
        json!({"metadata": {"labels": group.labels, "annotations": annotations}, "spec": without_empty(spec)})
    }
}

fn autoscaler_options(options: &Autoscaler) -> Value {
    let mut resources = rayfleet_resources::ray::autoscaler_resources();
    for (name, amount) in [("cpu", &options.cpu), ("memory", &options.memory)] {
        if !amount.is_empty() {
            resources["requests"][name] = json!(amount);
            resources["limits"][name] = json!(amount);
        }
    }
    without_empty(json!({
        "idleTimeoutSeconds": Some(options.idle_timeout_seconds).filter(|seconds| *seconds > 0),
        "upscalingMode": options.upscaling_mode, "image": options.image, "imagePullPolicy": options.image_pull_policy,
        "resources": resources, "env": env_list(Environment::new(), &options.envs),
        "volumeMounts": options.volumes.iter().map(Volume::mount).collect::<Vec<_>>(),
    }))
}
