//! Ray's token authentication.

use base64::{Engine, prelude::BASE64_STANDARD};
use k8s_openapi::api::core::v1::Secret;
use rayfleet_resources::ray::{labels, pod::EnvVar};
use serde_json::{Value, json};

use super::blueprint::Blueprint;
use crate::kubernetes::write;

const MODE: &str = "RAY_AUTH_MODE";
const TOKEN: &str = "RAY_AUTH_TOKEN";
const SECRET_KEY: &str = "auth_token";

/// What every Ray process of the cluster needs in its environment, unless its template says otherwise.
pub fn environment(blueprint: &Blueprint<'_>) -> Vec<EnvVar> {
    let spec = &blueprint.cluster.spec;
    let head = &blueprint.head.ray;
    // From 2.61 Ray does not start without a choice, and an unknown version may be that new.
    let by_default = (spec.ray_is_at_least(2, 61) != Some(false)).then_some("token");
    let Some(mode) = spec.auth_mode().or_else(|| head.env_var(MODE)?.value.as_deref()).or(by_default) else {
        return Vec::new();
    };
    let token = mode.eq_ignore_ascii_case("token").then(|| {
        head.env_var(TOKEN).cloned().unwrap_or_else(|| {
            let name = users_secret(blueprint).unwrap_or(&blueprint.name);
            EnvVar::from_source(TOKEN, json!({"secretKeyRef": {"name": name, "key": SECRET_KEY}}))
        })
    });
    [EnvVar::literal(MODE, mode)].into_iter().chain(token).collect()
}

/// Where the token comes from, if the cluster wants one.
pub fn token_variable(blueprint: &Blueprint<'_>) -> Option<EnvVar> {
    environment(blueprint).into_iter().find(|variable| variable.name == TOKEN)
}

fn users_secret<'a>(blueprint: &'a Blueprint<'_>) -> Option<&'a str> {
    blueprint.cluster.spec.auth_options.as_ref()?.secret_name.as_deref()
}

/// A Secret with a new token, if the cluster wants a token and its user has not supplied one.
pub fn generated_secret(blueprint: &Blueprint<'_>) -> Option<Value> {
    let is_supplied = users_secret(blueprint).is_some() || blueprint.head.ray.env_var(TOKEN).is_some();
    token_variable(blueprint).filter(|_| !is_supplied)?;
    let metadata = json!({"name": blueprint.name, "labels": {labels::CLUSTER: blueprint.name}});
    let token = BASE64_STANDARD.encode(rand::random::<[u8; 32]>());
    Some(write::child::<Secret>(blueprint.cluster, metadata, json!({"stringData": {SECRET_KEY: token}})))
}
