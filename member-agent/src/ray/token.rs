//! The authentication token of a running head.

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{Pod, Secret};
use kube::Client;
use rayfleet_resources::ray::pod::EnvVar;
use serde_json::json;

use crate::kubernetes::{pods, write};

pub const MODE: &str = "RAY_AUTH_MODE";
pub const TOKEN: &str = "RAY_AUTH_TOKEN";

/// The token variables of a running head. They may come from an older spec, or from another operator's defaults.
pub fn environment_of(head: &Pod) -> Vec<EnvVar> {
    let variables = pods::ray_container(head)
        .into_iter()
        .flat_map(|ray| ray.env.iter().flatten());
    let variables = variables.filter(|variable| [MODE, TOKEN].contains(&variable.name.as_str()));
    variables
        .filter_map(|variable| serde_json::from_value(json!(variable)).ok())
        .collect()
}

/// The token that the head was started with. `None` if it wants none, since Ray then refuses one.
pub async fn read(client: &Client, head: &Pod) -> Result<Option<String>> {
    let variables = environment_of(head);
    let find = |name| variables.iter().find(|variable| variable.name == name);
    let is_off = find(MODE)
        .and_then(|it| it.value.as_ref())
        .is_some_and(|it| it.eq_ignore_ascii_case("disabled"));
    if is_off {
        return Ok(None);
    }
    let Some(variable) = find(TOKEN) else { return Ok(None) };
    let Some(source) = &variable.value_from else {
        return Ok(variable.value.clone());
    };
    let field = |name| {
        source["secretKeyRef"][name]
            .as_str()
            .context("RAY_AUTH_TOKEN must be a value or a secretKeyRef")
    };
    let name = field("name")?;
    let key = field("key")?;
    let secret = write::api::<Secret>(client, head).get(name).await;
    let secret = secret.with_context(|| format!("reading Ray's token from the Secret {name}"))?;
    let token = secret
        .data
        .and_then(|mut data| String::from_utf8(data.remove(key)?.0).ok());
    token
        .map(Some)
        .with_context(|| format!("the Secret {name} has no text under {key}"))
}
