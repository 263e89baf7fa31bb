//! The operator's switches, with KubeRay's names where it has them.

use std::str::FromStr;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FeatureGates {
    pub status_conditions: bool,
    pub unhealthy_state: bool,
    /// Off by default: a tenant's rules could let in what the cluster's own policies keep out.
    pub network_policy: bool,
}

impl Default for FeatureGates {
    fn default() -> Self {
        Self {
            status_conditions: true,
            unhealthy_state: true,
            network_policy: false,
        }
    }
}

/// Reads `NAME=BOOL,...`, as Kubernetes' own programs do.
impl FromStr for FeatureGates {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut gates = Self::default();
        for setting in text.split(',').map(str::trim).filter(|setting| !setting.is_empty()) {
            let (name, value) = setting.split_once('=').unwrap_or((setting, ""));
            let gate = match name.trim() {
                "RayClusterStatusConditions" => &mut gates.status_conditions,
                "UnhealthyState" => &mut gates.unhealthy_state,
                "RayClusterNetworkPolicy" => &mut gates.network_policy,
                _ => {
                    return Err(format!(
                        "{name:?} is not RayClusterStatusConditions, UnhealthyState or RayClusterNetworkPolicy"
                    ));
                }
            };
            *gate = value
                .trim()
                .to_lowercase()
                .parse()
                .map_err(|_| format!("{name} must be =true or =false"))?;
        }
        Ok(gates)
    }
}
