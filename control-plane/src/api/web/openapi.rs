//! The OpenAPI document, made from the routes and from the comments in the `.proto` files.

use std::sync::LazyLock;

use prost_reflect::{FieldDescriptor, FileDescriptor, Kind, MessageDescriptor};
use serde_json::{Value, json};

use super::routes::{ROUTES, Route, STREAM_TYPE};

pub static DOCUMENT: LazyLock<Value> = LazyLock::new(|| {
    let text = json!({"type": "string"});
    let error = json!({"code": {"type": "integer"}, "message": text, "details": {"type": "array", "items": {"type": "object"}}});
    let (mut paths, mut schemas) = (json!({}), json!({"Status": {"type": "object", "properties": error}}));
    for route in ROUTES.iter() {
        paths[&route.path][route.method.as_str().to_lowercase()] = operation(route, &mut schemas);
    }
    json!({
        "openapi": "3.1.0",
        "info": {"title": "rayfleet", "version": rayfleet_startup::VERSION},
        "security": [{"token": []}, {"certificate": []}],
        "paths": paths,
        "components": {
            "schemas": schemas,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}, "certificate": {"type": "mutualTLS"}},
        },
    })
});

fn comment(file: &FileDescriptor, path: &[i32]) -> String {
    let mut locations = file
        .file_descriptor_proto()
        .source_code_info
        .iter()
        .flat_map(|info| &info.location);
    let text = locations
        .find(|location| location.path == path)
        .map(|location| location.leading_comments());
    text.unwrap_or_default()
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ")
}

fn reference(name: &str) -> Value {
    json!({"$ref": format!("#/components/schemas/{name}")})
}

fn of_message(message: &MessageDescriptor, schemas: &mut Value) -> Value {
    match message.full_name() {
        "google.protobuf.Timestamp" => return json!({"type": "string", "format": "date-time"}),
        "google.protobuf.Duration" => return json!({"type": "string", "pattern": r"^[0-9]+(\.[0-9]+)?s$"}),
        "google.protobuf.Struct" => return json!({"type": "object"}),
        _ if schemas[message.name()].is_null() => {
            let properties: Value = message
                .fields()
                .map(|field| (field.json_name().to_owned(), of_field(&field, schemas)))
                .collect();
            let description = comment(&message.parent_file(), message.path());
            schemas[message.name()] = json!({"type": "object", "description": description, "properties": properties});
        }
        _ => {}
    }
    reference(message.name())
}

fn of_field(field: &FieldDescriptor, schemas: &mut Value) -> Value {
    let one = match field.kind() {
        Kind::Message(entry) if field.is_map() => {
            json!({"type": "object", "additionalProperties": of_field(&entry.map_entry_value_field(), schemas)})
        }
        Kind::Message(message) => of_message(&message, schemas),
        Kind::Enum(choices) => {
            json!({"type": "string", "enum": choices.values().map(|it| it.name().to_owned()).collect::<Vec<_>>()})
        }
        Kind::Bool => json!({"type": "boolean"}),
        Kind::Uint32 => json!({"type": "integer", "minimum": 0, "maximum": u32::MAX}),
        Kind::Bytes => json!({"type": "string", "contentEncoding": "base64"}),
        // So are numbers of 64 bits.
        _ => json!({"type": "string"}),
    };
    let mut schema = if field.is_list() {
        json!({"type": "array", "items": one})
    } else {
        one
    };
    if let Some(description) = Some(comment(&field.parent_file(), field.path())).filter(|it| !it.is_empty()) {
        schema["description"] = description.into();
    }
    schema
}

fn parameters(route: &Route, schemas: &mut Value) -> Vec<Value> {
    let in_path: Vec<_> = route
        .path
        .split('/')
        .filter_map(|step| step.strip_prefix('{')?.strip_suffix('}'))
        .collect();
    let mut all: Vec<_> = in_path
        .iter()
        .map(|name| json!({"name": name, "in": "path", "required": true, "schema": {"type": "string"}}))
        .collect();
    for field in route
        .call
        .input()
        .fields()
        .filter(|field| !route.takes_body() && !in_path.contains(&field.name()))
    {
        let named = match field.kind() {
            Kind::Message(_) if !in_path.is_empty() => Vec::new(),
            Kind::Message(inner) => inner
                .fields()
                .map(|it| (format!("{}.{}", field.json_name(), it.json_name()), it))
                .collect(),
            _ => vec![(field.json_name().to_owned(), field)],
        };
        all.extend(
            named
                .iter()
                .map(|(name, field)| json!({"name": name, "in": "query", "schema": of_field(field, schemas)})),
        );
    }
    all
}

fn operation(route: &Route, schemas: &mut Value) -> Value {
    let (call, content) = (
        &route.call,
        |kind: &str, schema: Value| json!({kind: {"schema": schema}}),
    );
    let (kind, what) = match call.is_server_streaming() {
        true => (
            STREAM_TYPE,
            r#"One message on each line. A stream that fails ends with {"error": Status}."#,
        ),
        false => ("application/json", "It is done."),
    };
    let mut operation = json!({
        "operationId": call.name(),
        "description": format!("{} Needs the role {}.", comment(&call.parent_file(), call.path()), route.role().as_str()),
        "parameters": parameters(route, schemas),
        "responses": {
            "200": {"description": what, "content": content(kind, of_message(&call.output(), schemas))},
            "default": {"description": "`code` is gRPC's.", "content": content("application/json", reference("Status"))},
        },
    });
    if route.takes_body() {
        operation["requestBody"]["content"] = content("application/json", of_message(&call.input(), schemas));
    }
    if call.input().get_field_by_name("manifests").is_some() {
        operation["requestBody"]["content"]["application/yaml"]["schema"] = json!({"type": "string"});
    }
    operation
}

#[cfg(test)]
mod tests {
    use super::{super::routes::POOL, *};

    #[test]
    fn every_call_for_people_and_programs_has_a_route() {
        let services = POOL
            .services()
            .filter(|service| matches!(service.name(), "FleetApi" | "AdminApi"));
        let calls: Vec<_> = services
            .flat_map(|service| service.methods().collect::<Vec<_>>())
            .collect();
        let unrouted: Vec<_> = calls
            .iter()
            .filter(|call| ROUTES.iter().all(|route| route.call != **call))
            .map(|it| it.name())
            .collect();
        assert!(unrouted.is_empty() && !calls.is_empty(), "{unrouted:?}");
    }

    #[test]
    fn generated_reference_is_that_of_the_routes() {
        let rows = ROUTES.iter().map(|route @ Route { method, path, call, .. }| {
            format!(
                "| {} | `{method} {path}` | {} | {} |\n",
                call.name(),
                route.role().as_str(),
                comment(&call.parent_file(), call.path())
            )
        });
        let head = "# API reference\n\nMade by `./dev generate`. [The API](api.md) explains what the calls share, and the files in\n\
            [`proto/rayfleet/v1`](../proto/rayfleet/v1) have every field.\n\n| Call | REST | Role | What it does |\n|---|---|---|---|\n";
        expect_test::expect_file!["../../../../docs/api-reference.md"]
            .assert_eq(&format!("{head}{}", rows.collect::<String>()));
    }
}
