//! The rules for authentication, the autoscaler and GCS fault tolerance.

use super::{check_each, one_of};
use crate::{
    Problems, names,
    ray::{
        NodeSpec, RayClusterSpec,
        annotations::{self, Annotations, FAULT_TOLERANCE, STORAGE_NAMESPACE},
        pod::Container,
    },
};

const HEAD_ENV: &str = "headGroupSpec.template.spec.containers[0].env";
const VERSION_VARIABLE: &str = "RAY_enable_autoscaler_v2";

/// The container that runs Ray. It is empty if the template is invalid, which is reported elsewhere.
pub fn ray_container(node: &NodeSpec) -> Container {
    node.template
        .parse()
        .ok()
        .and_then(|template| template.spec.containers.into_iter().next())
        .unwrap_or_default()
}

pub fn check_auth(problems: &mut Problems, spec: &RayClusterSpec) {
    let Some(auth) = &spec.auth_options else { return };
    problems.refuse_unknown("authOptions", &auth.unknown);
    one_of(problems, "authOptions.mode", spec.auth_mode(), &["token", "disabled"]);
    let is_token = spec.auth_mode() == Some("token");
    let is_too_old = |minor| spec.ray_is_at_least(2, minor) == Some(false);
    problems.require(
        !(is_token && is_too_old(52)),
        "authOptions.mode",
        "token needs a rayVersion of 2.52.0 or later",
    );
    if let Some(name) = &auth.secret_name {
        problems.check("authOptions.secretName", names::dns_subdomain(name));
    }
    problems.require(
        !auth.uses_kubernetes_tokens || (is_token && !is_too_old(55) && auth.secret_name.is_none()),
        "authOptions.enableK8sTokenAuth",
        "needs mode token, a rayVersion of 2.55.0 or later, and no secretName",
    );
}

pub fn check_autoscaler(problems: &mut Problems, spec: &RayClusterSpec) {
    let is_on = spec.enable_in_tree_autoscaling;
    let head = ray_container(&spec.head_group_spec.node);
    let variable = head.env_var(VERSION_VARIABLE);
    let variable_says_v2 = variable.is_some_and(|it| matches!(it.value.as_deref(), Some("1" | "true")));
    let is_v2 = variable_says_v2 || spec.autoscaler_version() == Some("v2");
    let cause = format_args!("{VERSION_VARIABLE} needs enableInTreeAutoscaling");
    problems.require(is_on || !variable_says_v2, HEAD_ENV, cause);
    let cause = format_args!("{VERSION_VARIABLE} cannot be used with autoscalerOptions.version");
    problems.require(
        !is_on || variable.is_none() || spec.autoscaler_version().is_none(),
        HEAD_ENV,
        cause,
    );

    let check_restarts = |problems: &mut Problems, group: &str, node: &NodeSpec| {
        let policy = node.template.json["spec"]["restartPolicy"].as_str();
        let is_valid =
            !(is_on && spec.autoscaler_version() == Some("v2")) || matches!(policy, None | Some("" | "Never"));
        let field = format!("{group}.template.spec.restartPolicy");
        problems.require(
            is_valid,
            field,
            "must be Never, or unset, with version v2 of the autoscaler",
        );
    };
    check_restarts(problems, "headGroupSpec", &spec.head_group_spec.node);
    for (index, group) in spec.worker_group_specs.iter().enumerate() {
        let path = format!("workerGroupSpecs[{index}]");
        check_restarts(problems, &path, &group.node);
        let mut found = Problems::default();
        found.require(
            !(is_on && group.suspend),
            "suspend",
            "cannot be used with the autoscaler",
        );
        if let Some(seconds) = group.idle_timeout_seconds {
            found.require(seconds >= 0, "idleTimeoutSeconds", "must not be negative");
            found.require(is_v2, "idleTimeoutSeconds", "needs autoscalerOptions.version v2");
        }
        found.require(
            group.priority == 0 || (is_v2 && spec.ray_is_at_least(2, 56) != Some(false)),
            "priority",
            "needs autoscalerOptions.version v2, and a rayVersion of 2.56.0 or later",
        );
        problems.nest(&path, found);
    }

    let Some(options) = &spec.autoscaler_options else {
        return;
    };
    let mut found = Problems::default();
    found.refuse_unknown("", &options.unknown);
    one_of(&mut found, "version", options.version.as_deref(), &["v1", "v2"]);
    one_of(
        &mut found,
        "upscalingMode",
        options.upscaling_mode.as_deref(),
        &["Default", "Aggressive", "Conservative"],
    );
    found.require(
        options.idle_timeout_seconds.unwrap_or(0) >= 0,
        "idleTimeoutSeconds",
        "must not be negative",
    );
    if let Some(resources) = &options.resources {
        found.keep("resources", resources.parse());
    }
    if let Some(context) = &options.security_context {
        found.keep("securityContext", context.parse());
    }
    check_each(&mut found, "env", &options.env);
    check_each(&mut found, "envFrom", &options.env_from);
    check_each(&mut found, "volumeMounts", &options.volume_mounts);
    let reserved = "KUBERAY_GEN_AUTOSCALER_START_CMD";
    let is_free = options.env.iter().all(|variable| variable.json["name"] != reserved);
    found.require(is_free, "env", format_args!("{reserved} is set by the operator"));
    problems.nest("autoscalerOptions", found);
}

pub fn check_fault_tolerance(problems: &mut Problems, spec: &RayClusterSpec, annotations: &Annotations) {
    let head = ray_container(&spec.head_group_spec.node);
    let params = &spec.head_group_spec.node.ray_start_params;
    let refuse = |problems: &mut Problems, variable: &str, param: &str, field: &str| {
        let instead = format!("use gcsFaultToleranceOptions.{field} instead");
        problems.require(
            head.env_var(variable).is_none(),
            HEAD_ENV,
            format_args!("{variable}: {instead}"),
        );
        problems.require(
            !params.contains_key(param),
            format!("headGroupSpec.rayStartParams.{param}"),
            instead,
        );
    };
    refuse(problems, "REDIS_USERNAME", "redis-username", "redisUsername");
    let Some(options) = &spec.gcs_fault_tolerance_options else {
        let is_valid = head.env_var("RAY_REDIS_ADDRESS").is_none() || annotations::is_on(annotations, FAULT_TOLERANCE);
        return problems.require(
            is_valid,
            HEAD_ENV,
            "RAY_REDIS_ADDRESS: use gcsFaultToleranceOptions instead",
        );
    };
    refuse(problems, "REDIS_PASSWORD", "redis-password", "redisPassword");
    refuse(problems, "RAY_REDIS_ADDRESS", "redis-address", "redisAddress");

    let mut found = Problems::default();
    found.refuse_unknown("", &options.unknown);
    for name in [FAULT_TOLERANCE, STORAGE_NAMESPACE] {
        found.require(
            !annotations.contains_key(name),
            "",
            format_args!("cannot be used with the annotation {name}"),
        );
    }
    match options.backend.as_deref() {
        None | Some("" | "redis") => found.require(!options.redis_address.is_empty(), "redisAddress", "is required"),
        Some(_) => found.add("backend", "only redis is supported by this version"),
    }
    for (field, credential) in [
        ("redisUsername", &options.redis_username),
        ("redisPassword", &options.redis_password),
    ] {
        let Some(credential) = credential else { continue };
        found.refuse_unknown(field, &credential.unknown);
        if let Some(source) = &credential.value_from {
            found.keep(&format!("{field}.valueFrom"), source.parse());
        }
    }
    problems.nest("gcsFaultToleranceOptions", found);
}
