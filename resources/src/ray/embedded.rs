//! A Kubernetes object inside a Ray spec, such as a pod template.

use std::{borrow::Cow, marker::PhantomData};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;

use crate::{Problem, problem};

/// JSON that should be a `T`. The CRD accepts any object here, and it is kept exactly as written, so that a malformed
/// value affects only its own object and cannot fail a whole list or watch.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(transparent, bound = "")]
pub struct Embedded<T> {
    pub json: Value,
    #[serde(skip)]
    shape: PhantomData<fn() -> T>,
}

impl<T: DeserializeOwned> Embedded<T> {
    pub fn parse(&self) -> Result<T, Problem> {
        problem::parse(&self.json)
    }
}

impl<T> Embedded<T> {
    /// The object's `metadata.name`. `None` if that is missing or empty.
    pub fn name(&self) -> Option<&str> {
        self.json["metadata"]["name"].as_str().filter(|name| !name.is_empty())
    }
}

impl<T> JsonSchema for Embedded<T> {
    fn schema_name() -> Cow<'static, str> {
        "Embedded".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
    }
}
