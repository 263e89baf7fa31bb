//! The flags of the RayCluster reconciler.

use clap::Args;

use super::{FeatureGates, gang::BatchScheduler};

#[derive(Args)]
#[group(skip)]
pub struct Settings {
    /// Turn off parts of a RayCluster's status that older tooling does not expect, or turn on RayClusterNetworkPolicy
    #[arg(
        long,
        value_name = "NAME=BOOL,...",
        default_value = "RayClusterStatusConditions=true,UnhealthyState=true"
    )]
    pub feature_gates: FeatureGates,
    /// The cluster's DNS domain
    #[arg(long, value_name = "DOMAIN", env = "CLUSTER_DOMAIN", default_value = "cluster.local")]
    pub cluster_domain: String,
    /// Have this scheduler place Ray's pods, as gangs. Kueue needs no setting
    #[arg(long, value_enum)]
    pub batch_scheduler: Option<BatchScheduler>,
}
