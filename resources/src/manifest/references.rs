//! Finds the objects that a spec refers to.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

const CONFIG_MAP_FIELDS: [&str; 3] = ["configMap", "configMapRef", "configMapKeyRef"];

/// The ConfigMaps in volumes, projected volumes, `envFrom` and `valueFrom`, wherever those are nested.
pub fn config_maps(spec: &Value) -> BTreeSet<String> {
    match spec {
        Value::Object(fields) => {
            let references = CONFIG_MAP_FIELDS.map(|field| spec[field]["name"].as_str());
            references
                .into_iter()
                .flatten()
                .map(str::to_owned)
                .chain(fields.values().flat_map(config_maps))
                .collect()
        }
        Value::Array(items) => items.iter().flat_map(config_maps).collect(),
        _ => BTreeSet::new(),
    }
}

/// Changes each reference that [`config_maps`] finds, if `new_names` has its name.
pub fn rename_config_maps(spec: &mut Value, new_names: &BTreeMap<String, String>) {
    match spec {
        Value::Object(fields) => {
            for (field, inner) in fields {
                if CONFIG_MAP_FIELDS.contains(&field.as_str())
                    && let Some(new_name) = inner["name"].as_str().and_then(|name| new_names.get(name))
                {
                    inner["name"] = new_name.as_str().into();
                }
                rename_config_maps(inner, new_names);
            }
        }
        Value::Array(items) => items.iter_mut().for_each(|item| rename_config_maps(item, new_names)),
        _ => {}
    }
}
