//! What the operator and the monitor of Serve both need to know about a RayCluster.

pub mod cluster;
pub mod token;
