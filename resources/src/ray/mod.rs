//! The `ray.io/v1` resources, compatible with KubeRay's.

pub mod annotations;
mod cluster;
mod cluster_status;
mod embedded;
pub mod healing;
pub mod labels;
mod needs;
mod options;
pub mod pod;
mod serve_config;
mod service;
mod validate;

pub use cluster::*;
pub use cluster_status::*;
pub use embedded::Embedded;

pub use needs::{Dependency, GroupNeeds, Needs};
pub use options::*;
pub use serve_config::ServeConfig;
pub use service::*;

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
