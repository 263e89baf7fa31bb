//! The CRD of a `FleetService`, for a control plane that takes its services from Kubernetes.

use schemars::{Schema, generate::SchemaSettings, transform::RecursiveTransform};
use serde_json::{Value, json};

use super::{FleetServiceSpec, KIND};

/// Removes the keywords that the CRD should not have. Defaults are left to the control plane, so that the API server
/// does not write them into every object.
fn make_structural(schema: &mut Schema) {
    for keyword in ["$schema", "title", "default", "format", "minimum", "maximum"] {
        schema.remove(keyword);
    }
    if schema.get("additionalProperties") == Some(&Value::Bool(false)) {
        schema.remove("additionalProperties");
    }
}

pub fn definition() -> Value {
    let settings = SchemaSettings::openapi3().with(|settings| settings.inline_subschemas = true);
    let spec = settings
        .with_transform(RecursiveTransform(make_structural))
        .into_generator()
        .into_root_schema_for::<FleetServiceSpec>();
    // Without the default, Flux would take a new object for one that is up to date.
    let status =
        json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true, "default": {"observedGeneration": 0}});
    let schema = json!({
        "description": "A RayService spec, and how to run it across the members of a fleet.",
        "type": "object", "required": ["spec"], "properties": {"spec": spec, "status": status},
    });
    let condition = |kind: &str, field: &str| format!(r#".status.conditions[?(@.type=="{kind}")].{field}"#);
    let columns = [
        ("Phase", "string", ".status.phase".to_owned()),
        ("Ready", "string", condition("Ready", "status")),
        ("Protected", "string", condition("Protected", "status")),
        ("Reason", "string", condition("Ready", "reason")),
        ("Age", "date", ".metadata.creationTimestamp".to_owned()),
    ];
    let columns = columns.map(|(name, kind, path)| json!({"name": name, "type": kind, "jsonPath": path}));
    let version = json!({
        "name": "v1", "served": true, "storage": true, "subresources": {"status": {}},
        "additionalPrinterColumns": columns, "schema": {"openAPIV3Schema": schema},
    });
    let names = json!({"kind": KIND, "plural": "fleetservices", "singular": "fleetservice", "shortNames": ["fsvc"]});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": "fleetservices.rayfleet.dev"},
        "spec": {"group": "rayfleet.dev", "scope": "Namespaced", "names": names, "versions": [version]},
    })
}
