//! What a user asks for, and what each build of the application is really worth.

use rand::{Rng, rngs::StdRng, seq::IndexedRandom};
use rayfleet_proto::ServiceRef;
use rayfleet_resources::names::ObjectKey;
use serde_json::{Value, json};

pub const GPU: &str = "nvidia.com/gpu";
pub const DEPLOYMENT: &str = "model#Model";
pub const MAX_REPLICAS: u32 = 4;
const NAMESPACE: &str = "ml";
const NAMES: [&str; 3] = ["first", "second", "third"];
const BUILD_PREFIX: &str = "build-";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Quality {
    Good,
    Rejected,
    CrashLoops,
    AnswersWithErrors,
}

impl Quality {
    pub fn starts(self) -> bool {
        matches!(self, Self::Good | Self::AnswersWithErrors)
    }
}

/// The contents of a revision. Revision numbers cannot stand for them, since a deletion or a restore reuses those.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Build {
    number: usize,
    pub quality: Quality,
    /// Replicas restart when this changes.
    pub code: usize,
}

/// A service as its user has it in a file.
pub struct Service {
    /// The spec without its `rayService`.
    pub settings: Value,
    pub needs_secret: bool,
    pub is_deleted: bool,
    pub is_autoscaled: bool,
    /// How many replicas its requests need.
    pub load: u32,
    builds: Vec<Build>,
}

pub fn pick<T: Clone>(random: &mut StdRng, choices: &[T]) -> T {
    choices.choose(random).expect("there are choices").clone()
}

pub fn key(index: usize) -> ObjectKey {
    ObjectKey::new(NAMESPACE, NAMES[index])
}

pub fn reference(index: usize) -> Option<ServiceRef> {
    Some(ServiceRef::new(NAMESPACE, NAMES[index]))
}

pub fn index_of(name: &str) -> usize {
    NAMES.iter().position(|known| *known == name).expect("a known service")
}

/// The number of the build that a RayService spec names.
pub fn build_number(ray_service: &str) -> usize {
    let (_, rest) = ray_service.split_once(BUILD_PREFIX).expect("a spec names its build");
    rest.chars()
        .take_while(char::is_ascii_digit)
        .collect::<String>()
        .parse()
        .expect("a number")
}

impl Service {
    pub fn new(mut settings: Value, quality: Quality) -> Self {
        settings["failover"]["appAfter"] = "30s".into();
        settings["failover"]["failbackAfter"] = "20s".into();
        settings["rollout"]["bake"] = "5s".into();
        settings["traffic"]["drain"] = "10s".into();
        settings["placement"]["overflow"]["after"] = "10s".into();
        settings["placement"]["overflow"]["calm"] = "40s".into();
        Self {
            settings,
            needs_secret: false,
            is_deleted: false,
            is_autoscaled: false,
            load: 1,
            builds: vec![Build {
                number: 0,
                quality,
                code: 0,
            }],
        }
    }

    pub fn random(random: &mut StdRng) -> Self {
        let settings = json!({
            "placement": {
                "prefer": pick(random, &[&[][..], &["a"], &["a", "b", "c"], &["d", "a"]]),
                "active": pick(random, &[1, 1, 2]),
                "capacity": pick(random, &["Full", "Shared"]),
                "standby": {"count": pick(random, &[0, 1, 1]), "capacityPercent": pick(random, &[0, 30, 100])},
                "priority": random.random_range(0..3),
                "preemptible": pick(random, &["Nothing", "Standbys", "Standbys", "Everything"]),
                "overflow": {"maxCopies": pick(random, &[0, 1, 2])},
            },
            "drill": pick(random, &[json!(null), json!(null), json!(null), json!({"every": "1m"})]),
            "failover": {"failback": pick(random, &["Automatic", "Manual", "Never"])},
            "rollout": {
                "strategy": pick(random, &["MemberByMember", "MemberByMember", "Incremental", "Incremental", "Relocate", "Relocate", "AllAtOnce"]),
                "maxSurgePercent": pick(random, &[25, 40, 100]),
                "autoRollback": random.random_bool(0.8),
            },
        });
        let quality = if random.random_bool(0.9) {
            Quality::Good
        } else {
            Quality::Rejected
        };
        Self {
            needs_secret: random.random_bool(0.5),
            is_autoscaled: random.random_bool(0.5),
            ..Self::new(settings, quality)
        }
    }

    pub fn build(&self, number: usize) -> Build {
        self.builds[number]
    }

    pub fn newest_build(&self) -> Build {
        self.build(self.builds.len() - 1)
    }

    pub fn add_build(&mut self, quality: Quality, restarts_replicas: bool) {
        let number = self.builds.len();
        let code = if restarts_replicas {
            number
        } else {
            self.newest_build().code
        };
        self.builds.push(Build { number, quality, code });
    }

    /// Each copy is one pod that takes one GPU.
    pub fn manifest(&self, index: usize) -> Value {
        let Build { number, code, .. } = self.newest_build();
        let serve_config = json!({"applications": [{
            "name": "model",
            "import_path": format!("model_{code}:app"),
            "route_prefix": format!("/{BUILD_PREFIX}{number}"),
            "deployments": [{"name": "Model"}],
        }]});
        let mut container = json!({"name": "ray", "image": "ray", "resources": {"limits": {GPU: 1}}});
        if self.needs_secret {
            container["envFrom"] = json!([{"secretRef": {"name": "token"}}]);
        }
        let mut spec = self.settings.clone();
        spec["rayService"] = json!({
            "serveConfigV2": serve_config.to_string(),
            "rayClusterConfig": {"headGroupSpec": {"template": {"spec": {"containers": [container]}}}},
        });
        json!({
            "apiVersion": "rayfleet.dev/v1",
            "kind": "FleetService",
            "metadata": {"namespace": NAMESPACE, "name": NAMES[index]},
            "spec": spec,
        })
    }
}
