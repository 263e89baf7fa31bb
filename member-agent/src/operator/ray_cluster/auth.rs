//! Ray's token authentication.

use base64::{Engine, prelude::BASE64_STANDARD};
use k8s_openapi::api::core::v1::Secret;
use rayfleet_resources::ray::{
    labels,
    pod::{Container, EnvVar, Named, PodSpec},
};
use serde_json::{Value, json};

use crate::{
    kubernetes::write,
    ray::{
        cluster::ParsedCluster,
        token::{MODE, TOKEN},
    },
};

const KUBERNETES_TOKENS: &str = "RAY_ENABLE_K8S_TOKEN_AUTH";
const SECRET_KEY: &str = "auth_token";
const TOKEN_VOLUME: &str = "ray-token";

fn uses_kubernetes_tokens(parsed: &ParsedCluster<'_>) -> bool {
    parsed
        .cluster
        .spec
        .auth_options
        .as_ref()
        .is_some_and(|auth| auth.uses_kubernetes_tokens)
}

fn users_secret<'a>(parsed: &'a ParsedCluster<'_>) -> Option<&'a str> {
    parsed.cluster.spec.auth_options.as_ref()?.secret_name.as_deref()
}

fn mode<'a>(parsed: &'a ParsedCluster<'_>) -> Option<&'a str> {
    let spec = &parsed.cluster.spec;
    // From 2.61 Ray does not start without a choice, and an unknown version may be that new.
    let by_default = (spec.ray_is_at_least(2, 61) != Some(false)).then_some("token");
    let in_template = parsed
        .head
        .ray
        .env_var(MODE)
        .and_then(|variable| variable.value.as_deref());
    in_template.or(spec.auth_mode()).or(by_default)
}

fn needs_token(parsed: &ParsedCluster<'_>) -> bool {
    let has_other_source = uses_kubernetes_tokens(parsed)
        || ["RAY_AUTH_TOKEN_PATH", KUBERNETES_TOKENS]
            .iter()
            .any(|name| parsed.head.ray.env_var(name).is_some());
    mode(parsed).is_some_and(|mode| mode.eq_ignore_ascii_case("token")) && !has_other_source
}

/// What a new head, and so every Ray process of the cluster, needs in its environment.
pub fn environment(parsed: &ParsedCluster<'_>) -> Vec<EnvVar> {
    let token = needs_token(parsed).then(|| {
        parsed.head.ray.env_var(TOKEN).cloned().unwrap_or_else(|| {
            let name = users_secret(parsed).unwrap_or(&parsed.name);
            EnvVar::from_source(TOKEN, json!({"secretKeyRef": {"name": name, "key": SECRET_KEY}}))
        })
    });
    mode(parsed)
        .map(|mode| EnvVar::literal(MODE, mode))
        .into_iter()
        .chain(token)
        .collect()
}

/// Gives a container its pod's service account token, where Ray checks tokens with Kubernetes.
pub fn add_kubernetes_token(parsed: &ParsedCluster<'_>, container: &mut Container, spec: &mut PodSpec) {
    if uses_kubernetes_tokens(parsed) {
        container.add_missing_env([EnvVar::literal(KUBERNETES_TOKENS, "true")]);
        let sources = json!({"sources": [{"serviceAccountToken": {"path": "token"}}]});
        let volume = Named::new(TOKEN_VOLUME, "projected", sources);
        spec.mount_unless_taken(container, "/var/run/secrets/ray.io/serviceaccount", volume);
    }
}

/// A Secret with a new token, if the cluster wants a token and its user has not supplied one.
pub fn generated_secret(parsed: &ParsedCluster<'_>) -> Option<Value> {
    let is_supplied = users_secret(parsed).is_some() || parsed.head.ray.env_var(TOKEN).is_some();
    (needs_token(parsed) && !is_supplied).then(|| {
        let metadata = json!({"name": parsed.name, "labels": {labels::CLUSTER: parsed.name}});
        let token = BASE64_STANDARD.encode(rand::random::<[u8; 32]>());
        write::child::<Secret>(parsed.cluster, metadata, json!({"stringData": {SECRET_KEY: token}}))
    })
}
