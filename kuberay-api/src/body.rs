//! Reading a request's body.

use rayfleet_resources::{Problem, yaml};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

/// What an answer adds, and a client may send back.
const OUTPUT_ONLY: [&str; 8] =
    ["createdAt", "deleteAt", "deletedAt", "clusterState", "events", "serviceEndpoint", "rayServiceStatus", "member"];
const MAX_IGNORED: usize = 20;

/// With the fields that are not known. KubeRay's API server takes those too.
pub fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<(T, Vec<String>), Problem> {
    let mut value: Value = serde_json::from_slice(body)
        .map_err(|error| Problem::new("", format_args!("the body is not JSON: {error}")))?;
    yaml::normalize(&mut value);
    value.as_object_mut().into_iter().for_each(|fields| fields.retain(|name, _| !OUTPUT_ONLY.contains(&name.as_str())));
    nest_flat_variables(&mut value);
    let mut ignored = Vec::new();
    let mut note = |path: serde_ignored::Path<'_>| {
        ignored.extend((ignored.len() < MAX_IGNORED).then(|| path.to_string().replace("?.", "")))
    };
    let parsed = serde_path_to_error::deserialize(serde_ignored::Deserializer::new(&value, &mut note));
    let parsed = parsed.map_err(|error| Problem::new(error.path().to_string().trim_matches('.'), error.inner()))?;
    Ok((parsed, ignored))
}

/// The first clients of `/apis/v1alpha2` give variables as a plain map.
fn nest_flat_variables(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(nest_flat_variables),
        Value::Object(fields) => {
            for (name, field) in fields {
                let is_flat = field.as_object().is_some_and(|it| !it.is_empty() && it.values().all(Value::is_string));
                match name.as_str() {
                    "envs" | "environment" if is_flat => *field = json!({"values": field.take()}),
                    _ => nest_flat_variables(field),
                }
            }
        }
        _ => {}
    }
}
