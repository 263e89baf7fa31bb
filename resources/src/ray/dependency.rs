//! The objects that a spec's pods need in their namespace.

use std::{collections::BTreeSet, fmt};

use serde_json::Value;

use crate::fleet::CompanionKind;

/// The kind of object, the field that refers to it, and that field's field with the name.
const REFERENCES: [(&str, &str, &str); 9] = [
    ("Secret", "secret", "secretName"),
    ("Secret", "secret", "name"),
    ("Secret", "secretRef", "name"),
    ("Secret", "secretKeyRef", "name"),
    ("Secret", "authOptions", "secretName"),
    ("ConfigMap", "configMap", "name"),
    ("ConfigMap", "configMapRef", "name"),
    ("ConfigMap", "configMapKeyRef", "name"),
    ("PersistentVolumeClaim", "persistentVolumeClaim", "claimName"),
];

/// An object in the service's namespace, or one key of it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Dependency {
    pub kind: String,
    pub name: String,
    pub key: Option<String>,
    /// The kind of the companion that brings it about, in a member that accepts that kind.
    pub provider: Option<CompanionKind>,
}

impl Dependency {
    pub fn new(kind: &str, name: &str) -> Self {
        Self {
            kind: kind.to_owned(),
            name: name.to_owned(),
            key: None,
            provider: None,
        }
    }

    /// The object as a whole.
    pub fn object(&self) -> Self {
        Self::new(&self.kind, &self.name)
    }
}

impl fmt::Display for Dependency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, name, key, .. } = self;
        match key {
            Some(key) => write!(f, "the key {key} of {kind} {name}"),
            None if kind == "PersistentVolumeClaim" => write!(f, "a {kind} {name} that can bind"),
            None => write!(f, "{kind} {name}"),
        }
    }
}

/// Collects what `value` refers to at any depth, except for references that are marked optional.
pub(crate) fn collect(value: &Value, found: &mut BTreeSet<Dependency>) {
    match value {
        Value::Array(items) => items.iter().for_each(|item| collect(item, found)),
        Value::Object(fields) => {
            for (kind, parent, field) in REFERENCES {
                let reference = &value[parent];
                if reference["optional"] != true {
                    add(kind, &reference[field], keys(reference), found);
                }
            }
            for secret in value["imagePullSecrets"].as_array().into_iter().flatten() {
                add("Secret", &secret["name"], [], found);
            }
            if fields.contains_key("containers") {
                add("ServiceAccount", &value["serviceAccountName"], [], found);
            }
            fields.values().for_each(|field| collect(field, found));
        }
        _ => {}
    }
}

/// An environment variable names one key, and a volume may list some.
fn keys(reference: &Value) -> impl Iterator<Item = &str> {
    let items = reference["items"].as_array().into_iter().flatten();
    items.chain([reference]).filter_map(|it| it["key"].as_str())
}

fn add<'a>(kind: &str, name: &Value, keys: impl IntoIterator<Item = &'a str>, found: &mut BTreeSet<Dependency>) {
    let Some(name) = name.as_str().filter(|name| !name.is_empty()) else {
        return;
    };
    found.insert(Dependency::new(kind, name));
    found.extend(keys.into_iter().filter(|key| !key.is_empty()).map(|key| Dependency {
        key: Some(key.to_owned()),
        ..Dependency::new(kind, name)
    }));
}
