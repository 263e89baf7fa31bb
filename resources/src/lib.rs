//! The `FleetService`, `RayService` and `RayCluster` types, with manifest parsing, defaults and validation.

pub mod fleet;
pub mod manifest;
pub mod names;
pub mod namespaces;
pub mod quantity;
pub mod ray;
pub mod scheduling;
pub mod yaml;

mod problem;

pub use problem::{Problem, Problems, parse};

/// Fields that rayfleet does not know, kept as they were written.
pub type Unknown = serde_json::Map<String, serde_json::Value>;

/// A stable digest of a JSON value, in hex. Object keys are sorted, so their order does not matter.
pub fn digest(value: &serde_json::Value) -> String {
    use sha2::{Digest, Sha256};
    let mut value = value.clone();
    value.sort_all_objects();
    hex::encode(&Sha256::digest(value.to_string())[..16])
}
