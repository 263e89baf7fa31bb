//! What the routes of KubeRay's API server do. `api/web/kuberay.rs` has their URLs, and checks the caller's role.

pub mod clusters;
pub mod services;
pub mod templates;

use std::collections::HashMap;

use bytes::Bytes;
use rayfleet_resources::names::ObjectKey;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{
    error::{Error, Result},
    identity::Principal,
    runtime::FleetHandle,
};

/// A request whose caller has the role for it in its namespace.
pub struct Call {
    pub fleet: FleetHandle,
    pub caller: Principal,
    /// From the path. Either part may be empty.
    pub key: ObjectKey,
    pub query: HashMap<String, String>,
    pub body: Bytes,
}

pub struct Answer {
    pub body: Value,
    pub warnings: Vec<String>,
}

impl From<Value> for Answer {
    fn from(body: Value) -> Self {
        Self {
            body,
            warnings: Vec::new(),
        }
    }
}

impl Call {
    /// Returns the body, and a warning for each field that is not known.
    fn parse_body<T: DeserializeOwned>(&self, namespace: fn(&T) -> &String) -> Result<(T, Vec<String>)> {
        let (body, ignored) = rayfleet_kuberay_api::parse(&self.body)?;
        if *namespace(&body) != self.key.namespace {
            return Err(Error::invalid_field("namespace: must be the one in the URL"));
        }
        Ok((
            body,
            ignored
                .into_iter()
                .map(|field| format!("{field}: is unknown, and was ignored"))
                .collect(),
        ))
    }

    /// The query parameter that has any of these spellings. `None` if it is missing or empty.
    fn parameter(&self, names: &[&str]) -> Option<String> {
        names
            .iter()
            .find_map(|name| self.query.get(*name))
            .filter(|value| !value.is_empty())
            .cloned()
    }

    /// 0 if the parameter is missing.
    fn number(&self, names: &[&str]) -> Result<u32> {
        let Some(text) = self.parameter(names) else {
            return Ok(0);
        };
        text.parse()
            .map_err(|_| Error::invalid_field(format!("{}: must be a number", names[0])))
    }
}

/// Adds the fields of `more` to `object`. KubeRay's API server leaves out what is empty, and so does this.
fn merged(mut object: Value, more: Value) -> Value {
    let empty = [Value::Null, json!(""), json!([]), json!({})];
    for (name, value) in more
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(_, value)| !empty.contains(value))
    {
        object[name] = value.clone();
    }
    object
}

fn without_empty(fields: Value) -> Value {
    merged(json!({}), fields)
}
