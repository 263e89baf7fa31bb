//! The settings that an application's code gives its deployments, as far as sizing a copy needs them. Ray shows them only
//! once it has built the application.
//!
//! To raise `min_replicas`, the Serve config must have the deployment's `autoscaling_config`. Adding that restarts the
//! application's replicas, and so does taking it out. So it is added only while there are none to lose, and then stays.

use std::collections::BTreeSet;

use rayfleet_resources::{
    digest,
    ray::{
        ServeConfig,
        sizing::{self, MinReplicas},
    },
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::desired::Desired;
use crate::serve::{
    state::{DeploymentConfig, ServeState},
    submission::Submission,
};

const DEFAULT_POLICY: &str = "ray.serve.autoscaling_policy:default_autoscaling_policy";
/// They are kept in an annotation.
const MAX_DEPLOYMENTS: usize = 32;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CodeSettings(Vec<DeploymentSettings>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct DeploymentSettings {
    application: String,
    name: String,
    /// The settings hold for as long as [`source`] gives this.
    source: String,
    autoscaling: Option<Value>,
    gang: Option<Gang>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Gang {
    size: u64,
    replica_counts: Vec<u64>,
}

fn source(config: &ServeConfig, application: &str, name: &str) -> String {
    let declared = sizing::deployment(config.application(application), name);
    digest(&json!([config.code_digest(application), declared["num_replicas"]]))
}

/// Whether the Serve config leaves it to the code how the deployment scales.
fn scales_by_code(config: &ServeConfig, application: &str, name: &str) -> bool {
    let declared = sizing::deployment(config.application(application), name);
    declared.get("autoscaling_config").is_none() && !declared["num_replicas"].is_number()
}

/// `None` if the deployment does not autoscale, or has a policy of its own, which a config could not name again.
fn autoscaling_of(in_force: &DeploymentConfig) -> Option<Value> {
    let mut settings = in_force.autoscaling_config.as_object()?.clone();
    let policy = settings.remove("policy").unwrap_or_default();
    settings.retain(|name, value| !name.starts_with('_') && !value.is_null());
    (policy.is_null() || policy["policy_function"] == DEFAULT_POLICY).then_some(settings.into())
}

fn gang_of(in_force: &DeploymentConfig) -> Option<Gang> {
    let in_force = json!(in_force);
    Some(Gang {
        size: sizing::gang_size(&in_force)?,
        replica_counts: sizing::replica_counts(&in_force),
    })
}

impl CodeSettings {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn valid_for<'a>(&'a self, config: &'a ServeConfig) -> impl Iterator<Item = &'a DeploymentSettings> {
        let is_valid = |it: &&DeploymentSettings| it.source == source(config, &it.application, &it.name);
        self.0.iter().filter(is_valid)
    }

    /// Takes in the state of a Ray that holds [`Self::submission`]. `building` is kept from one call to the next.
    pub fn learn(&mut self, desired: &Desired, state: &ServeState, building: &mut BTreeSet<String>) {
        if desired.min_replicas.is_none() {
            return;
        }
        let config = &desired.submission.config;
        let mut known: Vec<_> = self.valid_for(config).cloned().collect();
        for (application_name, application) in state.live_applications() {
            if application.deployments.is_empty() {
                building.insert(application_name.clone());
                continue;
            }
            // After a build, Ray replaces whatever replicas there are.
            let is_just_built = building.remove(application_name) && application.status == "DEPLOYING";
            let may_restart = is_just_built || !application.replicas().any(|replica| replica.is_running());
            for (name, deployment) in &application.deployments {
                let index = known
                    .iter()
                    .position(|it| it.application == *application_name && it.name == *name);
                let mut autoscaling = index.and_then(|index| known[index].autoscaling.clone());
                if autoscaling.is_none() && may_restart && scales_by_code(config, application_name, name) {
                    autoscaling = autoscaling_of(&deployment.deployment_config);
                }
                let settings = DeploymentSettings {
                    application: application_name.clone(),
                    name: name.clone(),
                    source: source(config, application_name, name),
                    autoscaling,
                    gang: gang_of(&deployment.deployment_config),
                };
                let is_of_use = settings.autoscaling.is_some() || settings.gang.is_some();
                match index {
                    Some(index) => known[index] = settings,
                    None if is_of_use && known.len() < MAX_DEPLOYMENTS => known.push(settings),
                    None => {}
                }
            }
        }
        self.0 = known;
    }

    /// The spec's Serve config, at the size that is asked for.
    pub fn submission(&self, desired: &Desired) -> Submission {
        if self.is_empty() && desired.min_replicas.is_none() {
            return desired.submission.clone();
        }
        let declared = &desired.submission.config;
        let mut config = declared.clone();
        let mut min_replicas: MinReplicas = desired.min_replicas.clone().unwrap_or_default();
        for DeploymentSettings {
            application,
            name,
            autoscaling,
            gang,
            ..
        } in self.valid_for(declared)
        {
            if let Some(autoscaling) = autoscaling
                && scales_by_code(declared, application, name)
            {
                config.set_autoscaling(application, name, autoscaling.clone());
            }
            if let Some(gang) = gang
                && let Some(least) = min_replicas.get_mut(&sizing::deployment_id(application, name))
            {
                *least = u64::from(*least)
                    .next_multiple_of(gang.size)
                    .try_into()
                    .unwrap_or(u32::MAX);
            }
        }
        let config = config.with_min_replicas(&min_replicas);
        let capacity = self.capacity_for_whole_gangs(&config, declared);
        Submission::new(config.with_min_capacity(capacity))
    }

    /// The config at this `target_capacity`, or at the next that cuts no gang.
    pub fn at_capacity(&self, config: ServeConfig, capacity: f64) -> Submission {
        let config = config.with_capacity(capacity.into());
        let capacity = self.capacity_for_whole_gangs(&config, &config);
        Submission::new(config.with_min_capacity(capacity))
    }

    /// The lowest `target_capacity`, from the config's own up, that cuts no gang. Ray fails a deployment otherwise.
    fn capacity_for_whole_gangs(&self, config: &ServeConfig, declared: &ServeConfig) -> f64 {
        let is_whole = |settings: &DeploymentSettings, capacity: f64| {
            let Some(gang) = &settings.gang else { return true };
            let deployment = sizing::deployment(config.application(&settings.application), &settings.name);
            let mut counts = sizing::replica_counts(deployment);
            if counts.is_empty() {
                counts.clone_from(&gang.replica_counts);
            }
            counts
                .into_iter()
                .all(|count| sizing::at_capacity(count, capacity).is_multiple_of(gang.size))
        };
        let settings: Vec<_> = self.valid_for(declared).collect();
        let wanted = config.target_capacity();
        let higher = (1..=100).map(f64::from).filter(|capacity| *capacity > wanted);
        [wanted]
            .into_iter()
            .chain(higher)
            .find(|capacity| settings.iter().all(|settings| is_whole(settings, *capacity)))
            .unwrap_or(wanted)
    }
}
