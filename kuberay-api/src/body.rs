//! Parses a request's body.

use rayfleet_resources::{Problem, yaml};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

/// The fields that only responses have. A client may send them back, so they are dropped without a warning.
const OUTPUT_ONLY: [&str; 8] = [
    "createdAt",
    "deleteAt",
    "deletedAt",
    "clusterState",
    "events",
    "serviceEndpoint",
    "rayServiceStatus",
    "member",
];
const MAX_IGNORED: usize = 20;

/// Parses a body, and also returns the paths of its unknown fields. As in KubeRay's API server, those are no error.
pub fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<(T, Vec<String>), Problem> {
    let mut value: Value = serde_json::from_slice(body)
        .map_err(|error| Problem::new("", format_args!("the body is not JSON: {error}")))?;
    yaml::normalize(&mut value);
    if let Some(fields) = value.as_object_mut() {
        fields.retain(|name, _| !OUTPUT_ONLY.contains(&name.as_str()));
    }
    nest_flat_variables(&mut value);
    let mut ignored = Vec::new();
    let mut record_ignored = |path: serde_ignored::Path<'_>| {
        if ignored.len() < MAX_IGNORED {
            ignored.push(path.to_string().replace("?.", ""));
        }
    };
    let parsed = serde_path_to_error::deserialize(serde_ignored::Deserializer::new(&value, &mut record_ignored));
    let parsed = parsed.map_err(|error| Problem::new(error.path().to_string().trim_matches('.'), error.inner()))?;
    Ok((parsed, ignored))
}

/// Moves a plain map of environment variables, as the first clients of `/apis/v1alpha2` send it, under `values`.
fn nest_flat_variables(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(nest_flat_variables),
        Value::Object(fields) => {
            for (name, field) in fields {
                let is_flat = field
                    .as_object()
                    .is_some_and(|it| !it.is_empty() && it.values().all(Value::is_string));
                match name.as_str() {
                    "envs" | "environment" if is_flat => *field = json!({"values": field.take()}),
                    _ => nest_flat_variables(field),
                }
            }
        }
        _ => {}
    }
}
