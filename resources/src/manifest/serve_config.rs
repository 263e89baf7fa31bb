//! Checks a Serve config before Ray sees it. No message quotes a value, since any value may be a secret.

use std::collections::BTreeSet;

use serde_json::Value;

use super::{
    error::closest_match,
    schema::{Diagnostics, child},
};

const TOP_LEVEL_KEYS: &str = "applications grpc_options http_options logging_config proxy_location target_capacity";
const APPLICATION_KEYS: &str = "args autoscaling_policy deployments external_scaler_enabled host import_path logging_config \
    name port route_prefix runtime_env";
const DEPLOYMENT_KEYS: &str = "autoscaling_config gang_scheduling_config graceful_shutdown_timeout_s graceful_shutdown_wait_loop_s \
    health_check_period_s health_check_timeout_s logging_config max_ongoing_requests max_queued_requests \
    max_replicas_per_node name num_replicas placement_group_bundles placement_group_strategy ray_actor_options \
    request_router_config user_config";

pub fn check(config: &Value) -> Diagnostics {
    let mut diagnostics = Diagnostics::default();
    let mut prefixes = BTreeSet::new();
    check_keys(&mut diagnostics, config, "", TOP_LEVEL_KEYS);
    for (index, application) in config["applications"].as_array().into_iter().flatten().enumerate() {
        let path = format!("applications[{index}]");
        check_keys(&mut diagnostics, application, &path, APPLICATION_KEYS);
        let field = child(&path, "route_prefix");
        let errors = &mut diagnostics.errors;
        // In Ray, a missing prefix means "/", and null means that the application has no route.
        let route_prefix = application.get("route_prefix");
        if !route_prefix.is_some_and(Value::is_null) {
            match route_prefix.map_or(Some("/"), Value::as_str) {
                Some(prefix) if prefix.starts_with('/') && (prefix == "/" || !prefix.ends_with('/')) => {
                    errors.require(
                        prefixes.insert(prefix),
                        field,
                        "is another application's too; give each its own",
                    );
                }
                _ => errors.add(field, "must start with / and not end with one"),
            }
        }
        let deployments = &application["deployments"];
        let is_list = deployments.is_null() || deployments.is_array();
        errors.require(
            is_list,
            child(&path, "deployments"),
            "must be a list; start each item with '- '",
        );
        for (index, deployment) in deployments.as_array().into_iter().flatten().enumerate() {
            check_deployment(&mut diagnostics, deployment, &format!("{path}.deployments[{index}]"));
        }
    }
    diagnostics
}

fn check_deployment(diagnostics: &mut Diagnostics, deployment: &Value, path: &str) {
    check_keys(diagnostics, deployment, path, DEPLOYMENT_KEYS);
    let errors = &mut diagnostics.errors;
    let replicas = &deployment["num_replicas"];
    errors.require(
        deployment["name"].is_string(),
        child(path, "name"),
        "must be the name of a deployment in the code",
    );
    let is_count = replicas.is_null() || replicas == "auto" || replicas.is_u64();
    errors.require(is_count, child(path, "num_replicas"), "must be a whole number, or auto");
    let has_no_conflict = !replicas.is_u64() || deployment["autoscaling_config"].is_null();
    errors.require(
        has_no_conflict,
        child(path, "num_replicas"),
        "must be auto, or left out, beside autoscaling_config",
    );
}

fn check_keys(diagnostics: &mut Diagnostics, object: &Value, path: &str, known: &str) {
    for name in object.as_object().into_iter().flat_map(|fields| fields.keys()) {
        if let Some(suggestion) = closest_match(name, known.split(' ')).filter(|suggestion| suggestion != name) {
            diagnostics.warnings.add(
                child(path, name),
                format_args!("is passed on, but Ray may ignore it; did you mean {suggestion}?"),
            );
        }
    }
}
