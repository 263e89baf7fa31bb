//! Which of a RayService's RayClusters plays which part, and the Serve config that each should hold.

use std::sync::Arc;

use kube::ResourceExt;
use rayfleet_resources::{
    Problems, digest, names,
    ray::{NO_UPGRADE, RayCluster, RayService, RayServiceSpec, ServeConfig, healing::Healing},
};
use serde_json::json;

use super::{
    build::Build,
    record::{self, GivenUp, Record},
    submission::Submission,
};

/// What a valid RayService asks for.
pub struct Goal {
    pub submission: Submission,
    pub build: Build,
    /// Changes with any edit, which is what earns another try after a missed deadline.
    pub attempt: String,
    pub may_replace: bool,
}

impl Goal {
    pub fn of(service: &RayService) -> Result<Self, Problems> {
        let (spec, (healing, mut problems)) = (&service.spec, Healing::read(service.annotations()));
        problems.check("metadata.name", names::service_name(&service.name_any(), RayServiceSpec::LONGEST_NAME));
        problems.nest("spec", spec.problems(service.annotations()));
        problems.into_result()?;
        let config = ServeConfig::parse(&spec.serve_config_v2).map_err(|problem| Problems(vec![problem]))?;
        Ok(Self {
            build: Build::of(&spec.ray_cluster_config, &config),
            submission: Submission::new(config),
            attempt: digest(&json!([
                service.metadata.generation,
                healing.startup_deadline,
                healing.initializing_timeout
            ])),
            may_replace: spec.upgrade_kind() != NO_UPGRADE,
        })
    }
}

pub struct Member {
    pub cluster: Arc<RayCluster>,
    /// As it should be after this pass.
    pub record: Record,
    /// It runs what the spec says, or can be brought to in place.
    pub fits: bool,
}

pub struct Cast {
    pub members: Vec<Member>,
    /// The one that the Services select.
    pub active: Option<usize>,
    /// The one that is to run the spec. Nothing if it has yet to be made.
    pub wanted: Option<usize>,
}

impl Cast {
    /// Without a `goal`, nothing is wanted, and the active RayCluster stays as it is.
    pub fn of(
        service: &RayService,
        goal: Option<&Goal>,
        clusters: Vec<Arc<RayCluster>>,
        selected: Option<&str>,
    ) -> Self {
        let member = |cluster: Arc<RayCluster>| {
            let name = cluster.name_any();
            // KubeRay selects a RayCluster only once it works, and keeps the one before for a while.
            let is_pending =
                service.status.as_ref().is_some_and(|it| it.pending_service_status.ray_cluster_name == name);
            let unrecorded = || Record { has_served: selected == Some(&name) || !is_pending, ..Record::default() };
            let mut record = Record::of(&cluster).unwrap_or_else(unrecorded);
            if let Some(goal) = goal.filter(|_| record.build.is_none()) {
                record.build = Build::adopt(service, &cluster, &goal.submission.config);
            }
            let fits = goal.zip(record.build.as_ref()).is_some_and(|(goal, build)| build.can_become(&goal.build));
            Member { cluster, record, fits }
        };
        let mut members: Vec<_> = clusters.into_iter().map(member).collect();
        members.sort_by_key(|member| (member.cluster.creation_timestamp(), member.cluster.name_any()));
        let active = members.iter().position(|member| Some(&*member.cluster.name_any()) == selected);

        let wanted = goal.and_then(|goal| {
            let will_do = |Member { record, fits, .. }: &Member| {
                // Deleting the active one makes room, which earns another try just as an edit does.
                let stays_given_up = |given_up: &GivenUp| given_up.attempt == goal.attempt && active.is_some();
                *fits && !record.is_condemned && record.given_up.as_ref().is_none_or(stays_given_up)
            };
            let stays = |member: &Member| will_do(member) || (!goal.may_replace && member.record.has_served);
            active.filter(|active| stays(&members[*active])).or_else(|| members.iter().position(will_do))
        });
        Self { members, active, wanted }
    }

    /// One that the spec has left behind keeps its own config, but grows with the spec's capacity: a standby may be
    /// called on in the middle of an upgrade.
    pub fn submission_for(&self, index: usize, goal: Option<&Goal>) -> Option<Submission> {
        let member = &self.members[index];
        match goal {
            Some(goal) if member.fits || self.wanted == Some(index) => Some(goal.submission.clone()),
            _ => {
                let capacity = goal.map_or(0.0, |goal| goal.submission.config.target_capacity());
                record::kept_config(&member.cluster).map(|kept| Submission::new(kept.raised_to(capacity)))
            }
        }
    }

    /// The record that a new RayCluster starts with.
    pub fn heir(&self, goal: &Goal) -> Record {
        let condemned = self.members.iter().filter(|member| member.fits && member.record.is_condemned);
        let parent = condemned.map(|member| &member.record).max_by_key(|record| record.rotations.last);
        Record {
            build: Some(goal.build.clone()),
            config: goal.submission.id.clone(),
            proven: parent.map(|parent| parent.proven.clone()).unwrap_or_default(),
            rotations: parent.map(|parent| parent.rotations).unwrap_or_default(),
            ..Record::default()
        }
    }
}
