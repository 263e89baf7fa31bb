//! Changes the number of replicas in a Serve config, in the ways that restart none.
//!
//! Ray scales an autoscaled deployment's bounds by `target_capacity`, and not its size. So only a higher `min_replicas`
//! makes a copy grow ahead of its traffic.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::ServeConfig;
use crate::digest;

/// The least size of autoscaled deployments at full capacity, by [`deployment_id`].
pub type MinReplicas = BTreeMap<String, u32>;

/// Ray's `max_replicas` for `num_replicas: auto`.
const AUTO_MAX_REPLICAS: u64 = 100;

pub fn deployment_id(application: &str, deployment: &str) -> String {
    format!("{application}#{deployment}")
}

/// What Ray makes of a number of replicas at a `target_capacity`.
pub fn at_capacity(replicas: u64, capacity: f64) -> u64 {
    if replicas == 0 || capacity == 0.0 {
        return 0;
    }
    ((replicas as f64 * capacity / 100.0).round() as u64).max(1)
}

/// The numbers of replicas that a deployment's settings name, which Ray scales by `target_capacity`.
pub fn replica_counts(deployment: &Value) -> Vec<u64> {
    let autoscaling = &deployment["autoscaling_config"];
    let bounds = ["min_replicas", "initial_replicas", "max_replicas"].map(|name| &autoscaling[name]);
    let counts = bounds.into_iter().chain([&deployment["num_replicas"]]);
    counts.filter_map(Value::as_u64).collect()
}

pub fn gang_size(deployment: &Value) -> Option<u64> {
    deployment["gang_scheduling_config"]["gang_size"]
        .as_u64()
        .filter(|size| *size > 1)
}

/// The settings of a deployment in an application's config. They are null if the config does not name it.
pub fn deployment<'a>(application: &'a Value, name: &str) -> &'a Value {
    let mut deployments = application["deployments"].as_array().into_iter().flatten();
    deployments.find(|it| it["name"] == name).unwrap_or(&Value::Null)
}

fn application_name(application: &Value) -> &str {
    application["name"].as_str().unwrap_or("default")
}

impl ServeConfig {
    /// Null if there is no such application.
    pub fn application(&self, name: &str) -> &Value {
        let mut applications = self.json["applications"].as_array().into_iter().flatten();
        applications
            .find(|it| application_name(it) == name)
            .unwrap_or(&Value::Null)
    }

    /// A digest of what decides which deployments an application has, and which settings its code gives them.
    pub fn code_digest(&self, application: &str) -> String {
        let application = self.application(application);
        digest(&json!(
            ["import_path", "runtime_env", "args"].map(|name| &application[name])
        ))
    }

    /// Writes a deployment's `autoscaling_config` into the config.
    pub fn set_autoscaling(&mut self, application: &str, name: &str, autoscaling: Value) {
        let Some(application) = self.applications_mut().find(|it| application_name(it) == application) else {
            return;
        };
        let mut deployments = application["deployments"].as_array().cloned().unwrap_or_default();
        match deployments.iter_mut().find(|it| it["name"] == name) {
            Some(deployment) => deployment["autoscaling_config"] = autoscaling,
            None => deployments.push(json!({"name": name, "autoscaling_config": autoscaling})),
        }
        application["deployments"] = deployments.into();
    }

    /// Raises `min_replicas`, up to `max_replicas`. It leaves out the deployments that have no `autoscaling_config` in
    /// this config, since adding one makes Ray restart the application's replicas.
    pub fn with_min_replicas(mut self, min_replicas: &MinReplicas) -> Self {
        for application in self.applications_mut() {
            let name = application_name(application).to_owned();
            let deployments = application.get_mut("deployments").and_then(Value::as_array_mut);
            for deployment in deployments.into_iter().flatten() {
                let id = deployment_id(&name, deployment["name"].as_str().unwrap_or_default());
                if let Some(least) = min_replicas.get(&id) {
                    raise_min_replicas(deployment, (*least).into());
                }
            }
        }
        self
    }

    fn applications_mut(&mut self) -> impl Iterator<Item = &mut Value> {
        let applications = self.json["applications"].as_array_mut().into_iter().flatten();
        applications.filter(|application| application.is_object())
    }
}

fn raise_min_replicas(deployment: &mut Value, least: u64) {
    let default_max = if deployment["num_replicas"] == "auto" {
        AUTO_MAX_REPLICAS
    } else {
        1
    };
    let least = least.next_multiple_of(gang_size(deployment).unwrap_or(1));
    let Some(Value::Object(autoscaling)) = deployment.get_mut("autoscaling_config") else {
        return;
    };
    // Ray takes a number in quotes too.
    let bound = |name: &str, default: u64| match autoscaling.get(name) {
        None => Some(default),
        Some(Value::String(text)) => text.parse().ok(),
        Some(number) => number.as_u64(),
    };
    let (Some(min), Some(max)) = (bound("min_replicas", 1), bound("max_replicas", default_max)) else {
        return;
    };
    if least.min(max) > min {
        autoscaling.insert("min_replicas".to_owned(), least.min(max).into());
    }
    // Ray goes back to `initial_replicas` at each change of the config, however many replicas are in use.
    if let Some(initial) = autoscaling.get_mut("initial_replicas") {
        *initial = Value::Null;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn raised(deployment: &Value, least: u32) -> Value {
        let config = json!({"applications": [{"import_path": "a:b", "deployments": [deployment]}]});
        let config = ServeConfig::parse(&config.to_string()).unwrap();
        let config = config.with_min_replicas(&[("default#Model".to_owned(), least)].into());
        config.application("default")["deployments"][0].clone()
    }

    #[test]
    fn the_minimum_is_raised_within_the_users_bounds() {
        let model = json!({"name": "Model", "autoscaling_config": {"min_replicas": 2, "max_replicas": "6"}});
        let minimum = |least| raised(&model, least)["autoscaling_config"]["min_replicas"].clone();
        assert_eq!([0, 1, 4, 9].map(minimum), [2, 2, 4, 6]);
        let auto = json!({"name": "Model", "num_replicas": "auto", "autoscaling_config": {"initial_replicas": 2}});
        assert_eq!(
            raised(&auto, 400)["autoscaling_config"],
            json!({"min_replicas": 100, "initial_replicas": null})
        );
    }

    #[test]
    fn a_deployment_without_autoscaling_in_the_config_stays_as_it_is() {
        for deployment in [
            json!({"name": "Model", "num_replicas": 2}),
            json!({"name": "Model", "num_replicas": "auto"}),
            json!({"name": "Model", "autoscaling_config": [1]}),
            json!({"name": "Other", "autoscaling_config": {"max_replicas": 9}}),
            json!("Model"),
        ] {
            assert_eq!(raised(&deployment, 4), deployment);
        }
    }

    #[test]
    fn replicas_are_scaled_as_ray_does() {
        let scaled = [(4, 0.0), (0, 50.0), (1, 10.0), (5, 50.0), (4, 30.0)].map(|(n, it)| at_capacity(n, it));
        assert_eq!(scaled, [0, 0, 1, 3, 1]);
    }
}
