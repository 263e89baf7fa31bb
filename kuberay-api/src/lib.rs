//! The request bodies of KubeRay's API server, and their conversion to Ray specs. This crate does no I/O.

mod body;
mod group;
mod objects;
mod template;
mod volume;

pub use body::parse;
pub use generated::{Cluster, ComputeTemplate, Service};
pub use template::Templates;

#[allow(clippy::all, clippy::unwrap_used)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/bodies.rs"));
    include!(concat!(env!("OUT_DIR"), "/bodies.serde.rs"));
}

/// Removes an object's fields that are null or an empty string, so that Kubernetes' defaults apply.
fn without_empty(mut value: serde_json::Value) -> serde_json::Value {
    if let Some(fields) = value.as_object_mut() {
        fields.retain(|_, field| !field.is_null() && field != "");
    }
    value
}
