//! One document of a manifest.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};

use super::Submitted;
use crate::{
    Problem, Problems, Unknown,
    fleet::{self, FleetService},
    names::ObjectKey,
    problem, yaml,
};

/// What Kubernetes adds to an object's metadata, and so appears in its exports.
const SERVER_METADATA: [&str; 10] = [
    "uid",
    "resourceVersion",
    "generation",
    "creationTimestamp",
    "deletionTimestamp",
    "deletionGracePeriodSeconds",
    "managedFields",
    "finalizers",
    "ownerReferences",
    "selfLink",
];
const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

pub struct Document {
    /// File and object, as errors name them.
    pub origin: String,
    pub key: ObjectKey,
    pub body: Body,
}

pub enum Body {
    Service(Box<Submitted>),
    ConfigMap(BTreeMap<String, String>),
    Other,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "an object with apiVersion, kind and metadata")]
struct Envelope {
    api_version: String,
    kind: String,
    metadata: Metadata,
    #[serde(flatten)]
    fields: Unknown,
}

#[derive(Deserialize)]
struct Metadata {
    name: String,
    #[serde(default)]
    namespace: String,
    #[serde(default)]
    labels: BTreeMap<String, String>,
    #[serde(default)]
    annotations: BTreeMap<String, String>,
    #[serde(flatten)]
    other: Unknown,
}

/// The items of a `kind: List`, as `kubectl get -o yaml` prints it; otherwise the document itself.
pub fn unwrap_list(mut value: Value) -> Vec<Value> {
    let is_list = value["kind"].as_str().is_some_and(|kind| kind.ends_with("List"));
    match value.get_mut("items") {
        Some(Value::Array(items)) if is_list => std::mem::take(items),
        _ => vec![value],
    }
}

impl Document {
    pub fn read(file: &str, index: usize, mut value: Value, default_namespace: &str) -> Result<Self, String> {
        yaml::drop_nulls(&mut value);
        let envelope: Envelope =
            problem::parse(&value).map_err(|problem| format!("{file}: document {}: {problem}", index + 1))?;
        let Metadata { name, namespace, .. } = &envelope.metadata;
        let key = ObjectKey::new(if namespace.is_empty() { default_namespace } else { namespace }, name);
        let origin = format!("{file}: {} {}", envelope.kind.escape_debug(), key.to_string().escape_debug());
        let body = envelope.into_body(&key).map_err(|problems| format!("{origin}: {problems}"))?;
        Ok(Self { origin, key, body })
    }
}

impl Envelope {
    fn into_body(mut self, key: &ObjectKey) -> Result<Body, Problems> {
        let versions: &[&str] = match self.kind.as_str() {
            fleet::KIND => &[fleet::API_VERSION],
            "RayService" => &["ray.io/v1", "ray.io/v1alpha1"],
            "ConfigMap" => &["v1"],
            _ if self.api_version == fleet::API_VERSION => {
                return Err(Problems(vec![Problem::new("kind", format_args!("must be {}", fleet::KIND))]));
            }
            _ => return Ok(Body::Other),
        };
        let mut problems = Problems::default();
        problems.require(versions.contains(&&*self.api_version), "apiVersion", format_args!("must be {}", versions[0]));
        self.metadata.other.retain(|field, _| !SERVER_METADATA.contains(&field.as_str()));
        self.metadata.annotations.remove(LAST_APPLIED);
        problems.refuse_unknown("metadata", &self.metadata.other);

        let body = if self.kind == "ConfigMap" {
            // Each revision brings its own ConfigMaps, so there is nothing for this flag to protect.
            self.fields.remove("immutable");
            let data = self.fields.remove("data").unwrap_or_else(|| json!({}));
            problems.keep("data", problem::parse(&data)).map(Body::ConfigMap)
        } else {
            self.fields.remove("status");
            let spec = self.fields.remove("spec").unwrap_or_else(|| json!({}));
            let is_plain_ray_service = self.kind == "RayService";
            let spec = if is_plain_ray_service { json!({"rayService": spec}) } else { spec };
            let Metadata { labels, annotations, .. } = self.metadata;
            problems.keep("spec", problem::parse(&spec)).map(|spec| {
                let service = FleetService { key: key.clone(), labels, annotations, spec };
                Body::Service(Box::new(Submitted { service, is_plain_ray_service }))
            })
        };
        problems.refuse_unknown("", &self.fields);
        match body {
            Some(body) if problems.0.is_empty() => Ok(body),
            _ => Err(problems),
        }
    }
}
