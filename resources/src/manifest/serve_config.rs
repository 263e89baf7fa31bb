//! Looks a Serve config over before Ray sees it. No message quotes a value, since any may be a secret.

use std::collections::BTreeSet;

use serde_json::Value;

use super::{
    error::nearest,
    proofread::{Proofs, child},
};

const TOP: &str = "applications grpc_options http_options logging_config proxy_location target_capacity";
const APPLICATION: &str = "args autoscaling_policy deployments external_scaler_enabled host import_path logging_config \
    name port route_prefix runtime_env";
const DEPLOYMENT: &str = "autoscaling_config graceful_shutdown_timeout_s graceful_shutdown_wait_loop_s \
    health_check_period_s health_check_timeout_s logging_config max_ongoing_requests max_queued_requests \
    max_replicas_per_node name num_replicas placement_group_bundles placement_group_strategy ray_actor_options \
    request_router_config user_config";

pub fn proofread(config: &Value) -> Proofs {
    let (mut proofs, mut prefixes) = (Proofs::default(), BTreeSet::new());
    check_keys(&mut proofs, config, "", TOP);
    for (index, application) in config["applications"].as_array().into_iter().flatten().enumerate() {
        let path = format!("applications[{index}]");
        check_keys(&mut proofs, application, &path, APPLICATION);
        let (field, errors) = (child(&path, "route_prefix"), &mut proofs.errors);
        // Ray takes a missing one for "/", and null for none.
        match application.get("route_prefix").map_or(Some(Some("/")), |it| (!it.is_null()).then(|| it.as_str())) {
            Some(Some(prefix)) if prefix.starts_with('/') && (prefix == "/" || !prefix.ends_with('/')) => {
                errors.require(prefixes.insert(prefix), field, "is another application's too; give each its own");
            }
            Some(_) => errors.add(field, "must start with / and not end with one"),
            None => {}
        }
        let deployments = &application["deployments"];
        let is_list = deployments.is_null() || deployments.is_array();
        errors.require(is_list, child(&path, "deployments"), "must be a list; start each item with '- '");
        for (index, deployment) in deployments.as_array().into_iter().flatten().enumerate() {
            check_deployment(&mut proofs, deployment, &format!("{path}.deployments[{index}]"));
        }
    }
    proofs
}

fn check_deployment(proofs: &mut Proofs, deployment: &Value, path: &str) {
    check_keys(proofs, deployment, path, DEPLOYMENT);
    let (errors, replicas) = (&mut proofs.errors, &deployment["num_replicas"]);
    errors.require(deployment["name"].is_string(), child(path, "name"), "must be the name of a deployment in the code");
    let is_count = replicas.is_null() || replicas == "auto" || replicas.is_u64();
    errors.require(is_count, child(path, "num_replicas"), "must be a whole number, or auto");
    let is_clear = !replicas.is_u64() || deployment["autoscaling_config"].is_null();
    errors.require(is_clear, child(path, "num_replicas"), "must be auto, or left out, beside autoscaling_config");
}

fn check_keys(proofs: &mut Proofs, object: &Value, path: &str, known: &str) {
    for name in object.as_object().into_iter().flat_map(|fields| fields.keys()) {
        if let Some(meant) = nearest(name, known.split(' ')).filter(|meant| meant != name) {
            proofs
                .doubts
                .add(child(path, name), format_args!("is passed on, but Ray may ignore it; did you mean {meant}?"));
        }
    }
}
