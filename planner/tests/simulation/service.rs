//! What a user has asked for, and what each revision is really worth.

use std::{collections::BTreeMap, sync::Arc};

use rand::{Rng, rngs::StdRng, seq::IndexedRandom};
use rayfleet_planner::{Catalog, Desired};
use rayfleet_resources::{
    fleet::FleetServiceSpec,
    names::{ObjectKey, RevisionNumber},
    ray::{Dependency, GroupRequirements, Requirements},
};
use serde_json::json;

pub const GPU: &str = "nvidia.com/gpu";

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

pub struct Service {
    pub key: ObjectKey,
    pub spec: FleetServiceSpec,
    pub generation: u32,
    pub deleting: bool,
    pub paused: bool,
    revisions: Vec<(Quality, Arc<Requirements>)>,
}

pub fn pick<T: Clone>(random: &mut StdRng, choices: &[T]) -> T {
    choices.choose(random).expect("there are choices").clone()
}

impl Service {
    /// Each copy takes one GPU.
    pub fn new(name: &str, random: &mut StdRng) -> Self {
        let spec = json!({
            "placement": {
                "prefer": pick(random, &[&[][..], &["a"], &["a", "b", "c"], &["d", "a"]]),
                "active": pick(random, &[1, 1, 2]),
                "capacity": pick(random, &["Full", "Shared"]),
                "standby": {"count": pick(random, &[0, 1, 1]), "capacityPercent": pick(random, &[0, 30, 100])},
                "priority": random.random_range(0..2),
            },
            "failover": {"appAfter": "30s", "failback": pick(random, &["Automatic", "Manual", "Never"]), "failbackAfter": "20s"},
            "rollout": {
                "strategy": pick(random, &["MemberByMember", "MemberByMember", "Relocate", "Relocate", "AllAtOnce"]),
                "bake": "5s",
                "autoRollback": random.random_bool(0.8),
            },
            "traffic": {"drain": "10s"},
            "rayService": {},
        });
        let secret = Dependency { kind: "Secret".into(), name: "token".into() };
        let needs = Requirements {
            groups: vec![GroupRequirements {
                pods: 1,
                requests: [(GPU.into(), 1000)].into(),
                ..GroupRequirements::default()
            }],
            dependencies: random.random_bool(0.5).then_some(secret).into_iter().collect(),
            replica_digests: [("model".into(), String::new())].into(),
            can_rebuild: true,
            is_autoscaled: false,
        };
        Self {
            key: ObjectKey::new("ml", name),
            spec: serde_json::from_value(spec).expect("a valid spec"),
            generation: 1,
            deleting: false,
            paused: false,
            revisions: vec![(if random.random_bool(0.9) { Quality::Good } else { Quality::Rejected }, Arc::new(needs))],
        }
    }

    pub fn revision(&self) -> RevisionNumber {
        RevisionNumber(self.revisions.len().try_into().expect("they are few"))
    }

    pub fn revise(&mut self, quality: Quality, restarts_replicas: bool) {
        let mut needs = Requirements::clone(self.needs_of(self.revision()));
        if restarts_replicas {
            needs.replica_digests.insert("model".into(), self.revision().to_string());
        }
        self.revisions.push((quality, Arc::new(needs)));
        self.generation += 1;
    }

    pub fn quality(&self, revision: RevisionNumber) -> Quality {
        self.revisions[revision.0 as usize - 1].0
    }

    pub fn needs_of(&self, revision: RevisionNumber) -> &Arc<Requirements> {
        &self.revisions[revision.0 as usize - 1].1
    }

    pub fn restarts_replicas(&self, from: RevisionNumber, to: RevisionNumber) -> bool {
        self.needs_of(from).replica_digests != self.needs_of(to).replica_digests
    }

    pub fn desired(&self) -> Desired<'_> {
        let &Self { generation, deleting, paused, .. } = self;
        Desired {
            key: &self.key,
            spec: &self.spec,
            generation,
            revision: self.revision(),
            deleting,
            paused,
            catalog: self,
        }
    }
}

impl Catalog for Service {
    fn requirements(
        &self,
        revision: RevisionNumber,
        _: &BTreeMap<String, String>,
    ) -> Result<Arc<Requirements>, String> {
        Ok(self.needs_of(revision).clone())
    }
}
