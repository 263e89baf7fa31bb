//! The `ray.io/v1` resources, compatible with KubeRay's.

pub mod annotations;
mod cluster;
mod cluster_status;
pub(crate) mod dependency;
mod embedded;
pub mod healing;
pub mod labels;
mod network_policy;
mod options;
pub mod pod;
mod probe;
mod requirements;
mod serve_config;
mod service;
pub mod shape;
pub mod sizing;
mod split;
mod validate;

pub use cluster::*;
pub use cluster_status::*;
pub use dependency::Dependency;
pub use embedded::Embedded;
pub use network_policy::*;
pub use options::*;
pub use probe::Probe;
pub use requirements::{GroupRequirements, Requirements};
pub use serve_config::ServeConfig;
pub use service::*;
pub use split::Split;

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
