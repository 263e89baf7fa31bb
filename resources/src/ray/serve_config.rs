//! `serveConfigV2`: checked as far as rayfleet relies on it, and otherwise passed to Ray unchanged.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use serde_json::{Value, json};

use crate::{Problem, Unknown, digest, problem, yaml};

/// A parsed Serve config. It has no `Debug`, because it may hold secrets and must stay out of logs.
#[derive(Clone)]
pub struct ServeConfig {
    pub(super) json: Value,
    applications: BTreeSet<String>,
}

#[derive(Deserialize)]
#[serde(expecting = "a Serve config with `applications`")]
struct CheckedFields {
    applications: Vec<CheckedApplicationFields>,
    target_capacity: Option<f64>,
}

#[derive(Deserialize)]
#[serde(expecting = "an application with `import_path`")]
struct CheckedApplicationFields {
    name: Option<String>,
    import_path: String,
}

impl ServeConfig {
    pub fn parse(text: &str) -> Result<Self, Problem> {
        let documents = yaml::documents(text).map_err(|cause| Problem::new("", cause))?;
        let Ok([json @ Value::Object(_)]) = <[Value; 1]>::try_from(documents) else {
            return Err(Problem::new("", "must be one YAML document with `applications`"));
        };
        let fields: CheckedFields = problem::parse(&json).map_err(without_value)?;
        if fields
            .target_capacity
            .is_some_and(|capacity| !(0.0..=100.0).contains(&capacity))
        {
            return Err(Problem::new("target_capacity", "must be from 0 to 100"));
        }
        let mut applications = BTreeSet::new();
        for (index, application) in fields.applications.into_iter().enumerate() {
            let name = application.name.unwrap_or_else(|| "default".to_owned());
            if application.import_path.is_empty() {
                return Err(Problem::new(
                    format!("applications[{index}].import_path"),
                    "must not be empty",
                ));
            }
            if let Some(name) = applications.replace(name) {
                return Err(Problem::new(
                    format!("applications[{index}].name"),
                    format!("{name:?} is used twice"),
                ));
            }
        }
        if applications.is_empty() {
            return Err(Problem::new("applications", "must not be empty"));
        }
        Ok(Self { json, applications })
    }

    pub fn applications(&self) -> &BTreeSet<String> {
        &self.applications
    }

    pub fn json(&self) -> &Value {
        &self.json
    }

    pub fn target_capacity(&self) -> f64 {
        self.json["target_capacity"].as_f64().unwrap_or(100.0)
    }

    /// The options that Ray fixes when Serve starts, so that changing them takes a new RayCluster.
    pub fn startup_options(&self) -> Value {
        let names = [
            "proxy_location",
            "http_options",
            "grpc_options",
            "controller_options",
            "tracing_config",
        ];
        names.into_iter().map(|name| (name, self.json[name].clone())).collect()
    }

    /// A digest of the applications, which does not depend on the capacity or the `config_id`.
    pub fn applications_id(&self) -> String {
        digest(&self.json["applications"])
    }

    /// For each application, a digest of the settings whose change restarts its replicas, or blocks them.
    pub fn replica_digests(&self) -> BTreeMap<String, String> {
        let shape = |application: &Value| {
            let mut shape = application.clone();
            let mut deployments: Vec<Unknown> = serde_json::from_value(shape["deployments"].take()).unwrap_or_default();
            deployments.iter_mut().for_each(drop_harmless_options);
            deployments.retain(|deployment| deployment.keys().any(|key| key != "name"));
            shape["deployments"] = deployments.into();
            shape["route_prefix"] = Value::Null;
            (
                application["name"].as_str().unwrap_or("default").to_owned(),
                digest(&shape),
            )
        };
        self.json["applications"]
            .as_array()
            .into_iter()
            .flatten()
            .filter(|it| it.is_object())
            .map(shape)
            .collect()
    }

    /// Raises `target_capacity` to `capacity`, if it is lower.
    pub fn with_min_capacity(mut self, capacity: f64) -> Self {
        if capacity > self.target_capacity() {
            self.json["target_capacity"] = capacity.into();
        }
        self
    }

    /// Sets `target_capacity`, or removes it if `capacity` is null.
    pub fn with_capacity(mut self, capacity: Value) -> Self {
        match self.json.as_object_mut() {
            Some(fields) if capacity.is_null() => drop(fields.remove("target_capacity")),
            _ => self.json["target_capacity"] = capacity,
        }
        self
    }

    /// Scales the user's own `target_capacity` by the fleet's share. This is the only place that does.
    pub fn scaled_to_percent(mut self, percent: u32) -> Self {
        if percent < 100 {
            self.json["target_capacity"] = (self.target_capacity() * f64::from(percent) / 100.0).into();
        }
        self
    }
}

/// Removes the options that Ray changes in running replicas while they go on answering. `user_config` is not among
/// them, since `reconfigure` may take long, or raise.
fn drop_harmless_options(deployment: &mut Unknown) {
    const HARMLESS: [&str; 8] = [
        "num_replicas",
        "autoscaling_config",
        "max_ongoing_requests",
        "max_queued_requests",
        "health_check_period_s",
        "health_check_timeout_s",
        "graceful_shutdown_timeout_s",
        "graceful_shutdown_wait_loop_s",
    ];
    // Ray's version of the code depends on whether there is an `autoscaling_config`, and on its policy.
    let policy = deployment.get("autoscaling_config").filter(|it| it.is_object());
    let policy = policy.map(|autoscaling| json!([autoscaling["policy"]]));
    deployment.retain(|key, _| !HARMLESS.contains(&key.as_str()));
    if let Some(policy) = policy {
        deployment.insert("autoscaling_config".to_owned(), policy);
    }
}

/// Removes the value that serde quotes in a type error, since it may be a secret.
fn without_value(problem: Problem) -> Problem {
    match problem.cause.rsplit_once(", expected ") {
        Some((_, expected)) => Problem::new(problem.field, format_args!("must be {expected}")),
        None => problem,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::ServeConfig;

    #[test]
    fn the_fleets_share_scales_the_users_capacity_and_nothing_else() {
        let config =
            ServeConfig::parse("{target_capacity: 50, later: [1], applications: [{import_path: a:b}]}").unwrap();
        assert_eq!(config.clone().scaled_to_percent(100).json(), config.json());
        let expected = json!({"target_capacity": 10.0, "later": [1], "applications": [{"import_path": "a:b"}]});
        assert_eq!(config.scaled_to_percent(20).json(), &expected);
    }

    #[test]
    fn errors_name_the_field_but_never_quote_the_config() {
        let cases = [
            ("applications: hunter2", "applications: must be a sequence"),
            (
                "applications: [{name: hunter2}]",
                "applications[0]: missing field `import_path`",
            ),
            ("applications: [hunter2", "line 1"),
            ("hunter2", "must be one YAML document"),
            (
                "applications: [{import_path: a}, {import_path: b}]",
                "applications[1].name: \"default\" is used twice",
            ),
        ];
        for (text, expected) in cases {
            let error = ServeConfig::parse(text).err().unwrap().to_string();
            assert!(error.contains(expected) && !error.contains("hunter2"), "{error}");
        }
    }
}
