//! Chart values, manifest fields and REST routes, each as a flat list of facts.

use std::{fs, path::Path};

use anyhow::Result;
use rayfleet_lab::{example::text, releases::Facts};
use serde_json::Value;

const CHARTS: [&str; 3] = ["control-plane", "gateway", "member-agent"];
const DEFINITIONS: [&str; 3] = [
    "control-plane/definitions/fleetservices.rayfleet.dev.yaml",
    "member-agent/definitions/rayclusters.ray.io.yaml",
    "member-agent/definitions/rayservices.ray.io.yaml",
];

fn read_chart_file(source: &Path, file: &str) -> Result<Value> {
    Ok(serde_saphyr::from_str(&fs::read_to_string(
        source.join("charts").join(file),
    )?)?)
}

fn fields(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}

/// The items of a list, or the one value that stands in for a list.
fn one_or_many(value: &Value) -> &[Value] {
    match value {
        Value::Null => &[],
        Value::Array(items) => items,
        one => std::slice::from_ref(one),
    }
}

/// Every field of a JSON Schema, with its types, choices and default.
fn add_schema(facts: &mut Facts, path: &str, schema: &Value) {
    facts.insert(path.to_owned());
    for keyword in ["type", "enum", "$ref"] {
        facts.extend(
            one_or_many(&schema[keyword])
                .iter()
                .map(|value| format!("{path} {keyword} {value}")),
        );
    }
    if let Some(default) = schema.get("default") {
        add_defaults(facts, path, default);
    }
    for (name, field) in fields(&schema["properties"]) {
        add_schema(facts, &format!("{path}.{name}"), field);
    }
    for (keyword, suffix) in [("items", "[]"), ("additionalProperties", ".*")] {
        if schema[keyword].is_object() {
            add_schema(facts, &format!("{path}{suffix}"), &schema[keyword]);
        }
    }
}

fn add_defaults(facts: &mut Facts, path: &str, value: &Value) {
    if value.is_object() {
        fields(value).for_each(|(name, field)| add_defaults(facts, &format!("{path}.{name}"), field));
    } else {
        facts.insert(format!("{path} defaults to {value}"));
    }
}

pub fn chart_values(source: &Path) -> Result<Facts> {
    let mut facts = Facts::new();
    for chart in CHARTS {
        add_schema(
            &mut facts,
            chart,
            &read_chart_file(source, &format!("{chart}/values.schema.json"))?,
        );
        add_defaults(
            &mut facts,
            chart,
            &read_chart_file(source, &format!("{chart}/values.yaml"))?,
        );
    }
    Ok(facts)
}

/// From the CRDs, which other tests hold to the types that parse manifests.
pub fn manifest_fields(source: &Path) -> Result<Facts> {
    let mut facts = Facts::new();
    for file in DEFINITIONS {
        let spec = &read_chart_file(source, file)?["spec"];
        for version in one_or_many(&spec["versions"]) {
            let kind = format!("{}/{}", text(&version["name"]), text(&spec["names"]["kind"]));
            add_schema(&mut facts, &kind, &version["schema"]["openAPIV3Schema"]);
        }
    }
    Ok(facts)
}

/// The routes, parameters and bodies in an OpenAPI document.
pub fn rest_api(document: &Value) -> Facts {
    let mut facts = Facts::new();
    for (path, methods) in fields(&document["paths"]) {
        for (method, operation) in fields(methods) {
            let route = format!("{} {path}", method.to_uppercase());
            for parameter in one_or_many(&operation["parameters"]) {
                let name = format!("{route} {} {}", text(&parameter["in"]), text(&parameter["name"]));
                add_schema(&mut facts, &name, &parameter["schema"]);
            }
            for (verb, body) in [
                ("takes", &operation["requestBody"]),
                ("returns", &operation["responses"]["200"]),
            ] {
                for (media_type, content) in fields(&body["content"]) {
                    add_schema(&mut facts, &format!("{route} {verb} {media_type}"), &content["schema"]);
                }
            }
        }
    }
    for (name, schema) in fields(&document["components"]["schemas"]) {
        add_schema(&mut facts, name, schema);
    }
    facts
}
