//! Finds the objects that a spec refers to.

use std::collections::BTreeSet;

use serde_json::Value;

/// The ConfigMaps in volumes, projected volumes, `envFrom` and `valueFrom`, wherever those are nested.
pub fn config_maps(spec: &Value) -> BTreeSet<String> {
    match spec {
        Value::Object(fields) => {
            let references = ["configMap", "configMapRef", "configMapKeyRef"].map(|field| spec[field]["name"].as_str());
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
