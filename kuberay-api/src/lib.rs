//! The bodies that KubeRay's API server takes, and the Ray specs that they stand for. There is no I/O in here.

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

/// Leaves out what is null or an empty string, so that Kubernetes' defaults hold.
fn compact(mut value: serde_json::Value) -> serde_json::Value {
    value.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, field| !field.is_null() && field != ""));
    value
}
