//! Holds a RayService spec to the schemas of Ray's kinds and of Kubernetes' own. The API server would drop a field
//! of a pod template that it does not know without a word, and only when the pod is created.

use std::sync::LazyLock;

use k8s_openapi::api::core::v1::{PodTemplateSpec, Service};
use schemars::{JsonSchema, generate::SchemaSettings};
use serde_json::Value;

use super::error::nearest;
use crate::{
    Problems,
    ray::{RayServiceSpec, ServeConfig},
};

fn schema_of<T: JsonSchema>() -> Value {
    let settings = SchemaSettings::openapi3().with(|settings| settings.inline_subschemas = true);
    settings.into_generator().into_root_schema_for::<T>().to_value()
}

static RAY_SERVICE: LazyLock<Value> = LazyLock::new(schema_of::<RayServiceSpec>);
static POD_TEMPLATE: LazyLock<Value> = LazyLock::new(schema_of::<PodTemplateSpec>);
static SERVICE: LazyLock<Value> = LazyLock::new(schema_of::<Service>);

#[derive(Default)]
pub struct Proofs {
    pub errors: Problems,
    /// What may be right, for a newer Kubernetes or Ray.
    pub doubts: Problems,
}

pub fn of(ray_service: &Value) -> Proofs {
    let mut proofs = Proofs::default();
    proofs.check(ray_service, &RAY_SERVICE, "", false);
    if let Some(config) = ray_service["serveConfigV2"].as_str().and_then(|text| ServeConfig::parse(text).ok()) {
        let Proofs { errors, doubts } = super::serve_config::proofread(config.json());
        proofs.errors.nest("serveConfigV2", errors);
        proofs.doubts.nest("serveConfigV2", doubts);
    }
    proofs
}

pub(super) fn child(path: &str, name: &str) -> String {
    if path.is_empty() { name.to_owned() } else { format!("{path}.{name}") }
}

/// What the value should be, if it is not.
fn misfit(value: &Value, schema: &Value, path: &str) -> Option<&'static str> {
    // The schemas call a quantity a string, and Kubernetes takes a number too.
    let is_quantity = schema["description"].as_str().is_some_and(|it| it.starts_with("Quantity is"))
        || [".sizeLimit", ".divisor"].iter().any(|field| path.ends_with(field));
    match (schema["type"].as_str()?, value) {
        ("string", Value::String(_)) | ("boolean", Value::Bool(_)) => None,
        ("array", Value::Array(_)) | ("object", Value::Object(_)) | ("number", Value::Number(_)) => None,
        ("integer", Value::Number(number)) if !number.is_f64() => None,
        ("string", Value::Number(_)) if is_quantity => None,
        ("string", Value::Number(_) | Value::Bool(_)) => Some("must be text; put it in quotes"),
        ("string", _) => Some("must be text"),
        ("integer", Value::String(_)) => Some("must be a whole number, without quotes"),
        ("integer" | "number", _) => Some("must be a whole number"),
        ("boolean", _) => Some("must be true or false, without quotes"),
        ("array", _) => Some("must be a list; start each item with '- '"),
        _ => Some("must be a map of fields"),
    }
}

impl Proofs {
    fn check(&mut self, value: &Value, schema: &Value, path: &str, is_kubernetes: bool) {
        if let Some(cause) = misfit(value, schema, path) {
            return self.errors.add(path, cause);
        }
        for (index, item) in value.as_array().into_iter().flatten().enumerate() {
            self.check(item, &schema["items"], &format!("{path}[{index}]"), is_kubernetes);
        }
        let known = schema["properties"].as_object();
        for (name, field) in value.as_object().into_iter().flatten() {
            let path = child(path, name);
            match (name.as_str(), known.map(|known| (known, known.get(name)))) {
                (_, None) => self.check(field, &schema["additionalProperties"], &path, is_kubernetes),
                ("template", Some((_, Some(_)))) if !is_kubernetes => self.check(field, &POD_TEMPLATE, &path, true),
                ("serveService" | "headService", Some((_, Some(_)))) => self.check(field, &SERVICE, &path, true),
                (_, Some((_, Some(schema)))) => self.check(field, schema, &path, is_kubernetes),
                (_, Some((known, None))) => self.doubt(&path, name, known.keys().map(String::as_str), is_kubernetes),
            }
        }
    }

    fn doubt<'a>(&mut self, path: &str, name: &str, known: impl Iterator<Item = &'a str>, is_kubernetes: bool) {
        match nearest(name, known) {
            _ if path == "serveConfig" => self.errors.add(path, "is Serve's old format; write it as serveConfigV2"),
            Some(meant) => self.errors.add(path, format_args!("is unknown; did you mean {meant}?")),
            None if is_kubernetes => {
                self.doubts.add(path, "is passed on, but only a recent Kubernetes can know it. Check its indentation");
            }
            // Validation refuses it.
            None => {}
        }
    }
}
