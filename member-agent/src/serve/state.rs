//! What Ray says of Serve, and whether that is the config which it was given.

use std::collections::BTreeMap;

use rayfleet_proto::{ApplicationRoute, DeploymentSize};
use rayfleet_resources::{
    digest,
    ray::{ServeConfig, sizing},
};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Value, json};

/// The part of Ray's answer that the agent reads. It has no `Debug`, since it echoes the Serve config.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct ServeState {
    pub applications: BTreeMap<String, Application>,
    pub target_capacity: Option<f64>,
    pub applied_config_id: Option<String>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Application {
    pub status: String,
    #[serde(deserialize_with = "null_as_empty")]
    pub message: String,
    pub deployments: BTreeMap<String, Deployment>,
    pub deployed_app_config: Value,
    /// `imperative` for an application that `serve.run` has made.
    pub source: Option<String>,
    pub route_prefix: Option<String>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Deployment {
    pub status: String,
    #[serde(deserialize_with = "null_as_empty")]
    pub message: String,
    pub status_trigger: Option<String>,
    pub target_num_replicas: Option<u64>,
    pub deployment_config: DeploymentConfig,
    pub replicas: Vec<Replica>,
}

/// The settings in force, from the code and the Serve config together.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct DeploymentConfig {
    pub max_ongoing_requests: Option<u64>,
    pub num_replicas: Value,
    pub autoscaling_config: Value,
    pub gang_scheduling_config: Value,
}

/// What runs in a RayCluster.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Contents {
    pub running_replicas: u32,
    /// How many requests those can take at once, or 0 if Ray does not say.
    pub max_ongoing_requests: u32,
    /// Empty unless there are several.
    pub applications: Vec<ApplicationRoute>,
    /// By `sizing::deployment_id`.
    pub deployments: BTreeMap<String, DeploymentSize>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Replica {
    pub state: String,
    pub start_time_s: f64,
    pub replica_id: String,
    /// `None` until Ray has found a node for it.
    pub node_ip: Option<String>,
}

fn null_as_empty<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

impl Replica {
    pub fn is_running(&self) -> bool {
        matches!(&*self.state, "RUNNING" | "UPDATING" | "PENDING_MIGRATION")
    }

    pub fn is_starting(&self) -> bool {
        self.state == "STARTING"
    }
}

impl Deployment {
    pub fn running_replicas(&self) -> u32 {
        let running = self.replicas.iter().filter(|replica| replica.is_running());
        running.count().try_into().unwrap_or(u32::MAX)
    }
}

impl Application {
    /// An application that has autoscaled to zero counts: a request is what wakes it.
    pub fn can_answer(&self) -> bool {
        !self.deployments.is_empty()
            && self.deployments.values().all(|deployment| {
                let is_scaled_to_zero =
                    deployment.target_num_replicas == Some(0) && deployment.status != "DEPLOY_FAILED";
                let is_scaling_from_zero = deployment.status == "UPSCALING" && self.status == "RUNNING";
                // While an application is first deployed, a deployment at zero is no sign that it is up.
                let is_up = self.status == "RUNNING" || self.replicas().any(Replica::is_running);
                deployment.replicas.iter().any(Replica::is_running)
                    || (is_scaled_to_zero && is_up)
                    || is_scaling_from_zero
            })
    }

    /// Empty if the application takes no HTTP requests. Ray gives it only once the application has been built.
    fn route_prefix(&self) -> &str {
        let declared = self.deployed_app_config.get("route_prefix");
        let declared = declared.map_or("/", |prefix| prefix.as_str().unwrap_or_default());
        self.route_prefix.as_deref().unwrap_or(declared)
    }

    /// Whether the application's import or its `runtime_env` has failed. Ray does not try that again by itself.
    pub fn has_failed_to_build(&self) -> bool {
        self.status == "DEPLOY_FAILED" && self.deployments.values().all(|it| it.status != "DEPLOY_FAILED")
    }

    /// Whether its deployments have failed only by health checks. Ray leaves that state once the replicas pass them.
    pub fn may_recover(&self) -> bool {
        let mut failed = self.deployments.values().filter(|it| it.status == "DEPLOY_FAILED");
        !self.has_failed_to_build() && failed.all(|it| it.status_trigger.as_deref() == Some("HEALTH_CHECK_FAILED"))
    }

    pub fn is_building(&self) -> bool {
        self.status == "DEPLOYING" && self.deployments.values().all(|it| it.status == "HEALTHY")
    }

    /// That of the largest deployment, since not every Ray says which one takes the requests.
    fn max_ongoing_requests(&self) -> u64 {
        let of_deployment = |deployment: &Deployment| {
            let each = deployment.deployment_config.max_ongoing_requests.unwrap_or(0);
            each.saturating_mul(deployment.running_replicas().into())
        };
        self.deployments.values().map(of_deployment).max().unwrap_or(0)
    }

    pub fn replicas(&self) -> impl Iterator<Item = &Replica> {
        self.deployments.values().flat_map(|deployment| &deployment.replicas)
    }
}

impl ServeState {
    /// Keeps only the applications of the Serve config. An older Ray lists the others too, whatever it is asked for.
    pub fn parse(answer: &[u8]) -> serde_json::Result<Self> {
        let mut state: Self = serde_json::from_slice(answer)?;
        state
            .applications
            .retain(|_, application| application.source.as_deref() != Some("imperative"));
        Ok(state)
    }

    /// Whether Serve's controller has restarted, and is still finding the replicas again. They serve meanwhile.
    pub fn is_recovering(&self) -> bool {
        let mut replicas = self.applications.values().flat_map(Application::replicas);
        replicas.any(|replica| replica.state == "RECOVERING")
    }

    pub fn contents(&self) -> Contents {
        let applications = self
            .live_applications()
            .map(|(_, application)| application.max_ongoing_requests());
        Contents {
            running_replicas: self.running_replicas(),
            max_ongoing_requests: applications.fold(0, u64::saturating_add).try_into().unwrap_or(u32::MAX),
            applications: self.application_routes(),
            deployments: self.deployment_sizes(),
        }
    }

    fn deployment_sizes(&self) -> BTreeMap<String, DeploymentSize> {
        let mut sizes = BTreeMap::new();
        for (application_name, application) in self.live_applications() {
            for (name, deployment) in &application.deployments {
                let autoscaling = &deployment.deployment_config.autoscaling_config;
                let declared = &sizing::deployment(&application.deployed_app_config, name)["autoscaling_config"];
                let max_replicas = match autoscaling["max_replicas"].as_u64() {
                    Some(max_replicas) if declared.is_object() => max_replicas,
                    _ => 0,
                };
                let limit = sizing::at_capacity(max_replicas, self.target_capacity.unwrap_or(100.0));
                let running = deployment.running_replicas();
                let target = deployment.target_num_replicas.unwrap_or(running.into());
                let size = DeploymentSize {
                    target: target.try_into().unwrap_or(u32::MAX),
                    running,
                    autoscaled: autoscaling.is_object(),
                    limit: limit.try_into().unwrap_or(u32::MAX),
                    startup_seconds: 0,
                };
                sizes.insert(sizing::deployment_id(application_name, name), size);
            }
        }
        sizes
    }

    /// Each deployment of the live applications, with its `sizing::deployment_id`.
    pub fn deployments(&self) -> impl Iterator<Item = (String, &Deployment)> {
        self.live_applications().flat_map(|(application_name, application)| {
            let deployments = application.deployments.iter();
            deployments.map(|(name, deployment)| (sizing::deployment_id(application_name, name), deployment))
        })
    }

    fn application_routes(&self) -> Vec<ApplicationRoute> {
        if self.live_applications().count() < 2 {
            return Vec::new();
        }
        let route = |(name, application): (&String, &Application)| ApplicationRoute {
            name: name.clone(),
            route_prefix: application.route_prefix().to_owned(),
            serving: self.target_capacity != Some(0.0) && application.can_answer(),
        };
        self.live_applications().map(route).collect()
    }

    pub fn live_applications(&self) -> impl Iterator<Item = (&String, &Application)> {
        self.applications
            .iter()
            .filter(|(_, application)| application.status != "DELETING")
    }

    /// A Ray with no application counts, since it is about to be given one.
    pub fn is_deploying(&self) -> bool {
        self.applications.is_empty() || self.applications.values().any(|it| it.status == "DEPLOYING")
    }

    pub fn running_replicas(&self) -> u32 {
        let replicas = self
            .live_applications()
            .flat_map(|(_, application)| application.replicas());
        replicas
            .filter(|replica| replica.is_running())
            .count()
            .try_into()
            .unwrap_or(u32::MAX)
    }

    /// Changes whenever Ray is given another config, by anyone, or loses the one that it had.
    pub fn fingerprint(&self) -> String {
        let configs: BTreeMap<_, _> = self
            .live_applications()
            .map(|(name, it)| (name, &it.deployed_app_config))
            .collect();
        digest(&json!([configs, self.target_capacity, self.applied_config_id]))
    }

    /// Whether Ray holds a config that somebody else submitted. Ray echoes it without the keys that it does not know.
    pub fn seems_to_hold(&self, config: &ServeConfig) -> bool {
        let is_held = |wanted: &Value| {
            let held = self.applications.get(wanted["name"].as_str().unwrap_or("default"));
            held.is_some_and(|held| agrees(&held.deployed_app_config, wanted, false))
        };
        self.target_capacity.unwrap_or(100.0) == config.target_capacity()
            && self.live_applications().count() == config.applications().len()
            && config.json()["applications"]
                .as_array()
                .into_iter()
                .flatten()
                .all(is_held)
    }
}

/// Keys that Ray is known to echo whole, in an application and in a deployment.
const ECHOED: [&str; 8] = [
    "import_path",
    "runtime_env",
    "args",
    "deployments",
    "num_replicas",
    "autoscaling_config",
    "user_config",
    "ray_actor_options",
];

/// Ray drops keys that it does not know, adds defaults, and converts some values, such as `"2"` to `2`. With
/// `is_whole`, this is inside a value that it leaves as it is.
fn agrees(held: &Value, wanted: &Value, is_whole: bool) -> bool {
    match (held, wanted) {
        (Value::Object(fields), Value::Object(others)) => fields.keys().chain(others.keys()).all(|key| {
            let has_both = !held[key].is_null() && !wanted[key].is_null();
            let must_have_both = is_whole || ECHOED.contains(&key.as_str());
            if !has_both {
                return !must_have_both || held[key].is_null() == wanted[key].is_null();
            }
            let is_whole = is_whole || matches!(key.as_str(), "args" | "user_config" | "env_vars");
            agrees(&held[key], &wanted[key], is_whole)
        }),
        (Value::Array(held), Value::Array(wanted)) => {
            held.len() == wanted.len()
                && held
                    .iter()
                    .zip(wanted)
                    .all(|(held, wanted)| agrees(held, wanted, is_whole))
        }
        (Value::Number(held), Value::Number(wanted)) => held.as_f64() == wanted.as_f64(),
        (Value::String(_), Value::String(_)) | (Value::Bool(_), Value::Bool(_)) => held == wanted,
        _ => true,
    }
}
