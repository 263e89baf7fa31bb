//! The parts of a pod template that rayfleet reads or changes. Every other field passes through.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::is_default;
use crate::{Unknown, quantity::Quantity};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PodTemplate {
    #[serde(default)]
    pub metadata: Metadata,
    pub spec: PodSpec,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Metadata {
    #[serde(skip_serializing_if = "is_default")]
    pub labels: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "is_default")]
    pub annotations: BTreeMap<String, String>,
    #[serde(flatten)]
    pub other: Unknown,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    /// The first container runs Ray.
    pub containers: Vec<Container>,
    #[serde(skip_serializing_if = "is_default")]
    pub init_containers: Vec<Container>,
    #[serde(skip_serializing_if = "is_default")]
    pub volumes: Vec<Named>,
    #[serde(flatten)]
    pub other: Unknown,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Container {
    pub name: String,
    #[serde(skip_serializing_if = "is_default")]
    pub command: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub args: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub env: Vec<EnvVar>,
    #[serde(skip_serializing_if = "is_default")]
    pub ports: Vec<Port>,
    #[serde(skip_serializing_if = "is_default")]
    pub resources: Resources,
    #[serde(skip_serializing_if = "is_default")]
    pub volume_mounts: Vec<Named>,
    #[serde(flatten)]
    pub other: Unknown,
}

impl PodSpec {
    /// Mounts `volume` at `path` in one of the pod's containers, unless something is already mounted there.
    pub fn mount_unless_taken(&mut self, container: &mut Container, path: &str, volume: Named) {
        if container.mount_at(path).is_none() {
            container
                .volume_mounts
                .push(Named::new(&volume.name, "mountPath", path));
            if self.volumes.iter().all(|present| present.name != volume.name) {
                self.volumes.push(volume);
            }
        }
    }
}

impl Container {
    pub fn env_var(&self, name: &str) -> Option<&EnvVar> {
        self.env.iter().find(|variable| variable.name == name)
    }

    /// Adds the variables that the container does not set already.
    pub fn add_missing_env(&mut self, variables: impl IntoIterator<Item = EnvVar>) {
        for variable in variables {
            if self.env_var(&variable.name).is_none() {
                self.env.push(variable);
            }
        }
    }

    pub fn mount_at(&self, path: &str) -> Option<&Named> {
        let path_of = |mount: &Named| Some(mount.other.get("mountPath")?.as_str()?.trim_end_matches('/').to_owned());
        self.volume_mounts
            .iter()
            .find(|mount| path_of(mount).as_deref() == Some(path))
    }

    pub fn port(&self, name: &str) -> Option<u16> {
        self.ports
            .iter()
            .find(|port| port.name == name)
            .map(|port| port.container_port)
    }
}

/// A volume or a volume mount.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Named {
    pub name: String,
    #[serde(flatten)]
    pub other: Unknown,
}

impl Named {
    pub fn new(name: &str, field: &str, value: impl Into<Value>) -> Self {
        Self {
            name: name.to_owned(),
            other: Unknown::from_iter([(field.to_owned(), value.into())]),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct EnvVar {
    pub name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value_from: Option<Value>,
    #[serde(flatten)]
    pub other: Unknown,
}

impl EnvVar {
    pub fn literal(name: &str, value: impl Into<String>) -> Self {
        Self {
            name: name.to_owned(),
            value: Some(value.into()),
            ..Self::default()
        }
    }

    pub fn from_field(name: &str, path: &str) -> Self {
        Self::from_source(name, json!({"fieldRef": {"fieldPath": path}}))
    }

    pub fn from_label(name: &str, label: &str) -> Self {
        Self::from_field(name, &format!("metadata.labels['{label}']"))
    }

    pub fn from_source(name: &str, source: Value) -> Self {
        Self {
            name: name.to_owned(),
            value_from: Some(source),
            ..Self::default()
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Port {
    #[serde(default, skip_serializing_if = "is_default")]
    pub name: String,
    pub container_port: u16,
    #[serde(flatten)]
    pub other: Unknown,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Resources {
    #[serde(skip_serializing_if = "is_default")]
    pub limits: BTreeMap<String, Quantity>,
    #[serde(skip_serializing_if = "is_default")]
    pub requests: BTreeMap<String, Quantity>,
    #[serde(flatten)]
    pub other: Unknown,
}

impl Resources {
    pub fn limit_or_request(&self, resource: &str) -> Option<Quantity> {
        self.limits.get(resource).or(self.requests.get(resource)).copied()
    }
}
