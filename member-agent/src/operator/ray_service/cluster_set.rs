//! Which of a RayService's RayClusters is active, which is to run the spec, and the Serve config that each should hold.

use std::sync::Arc;

use kube::ResourceExt;
use rayfleet_reasons::member::UnhealthyReason;
use rayfleet_resources::ray::{RayCluster, RayService, Split, annotations::KEPT_CLUSTER};

use super::{
    applied_spec::AppliedSpec,
    desired::Desired,
    record::{self, MissedDeadline, Record},
};
use crate::serve::{health::HealthIssue, submission::Submission};

pub struct OwnedCluster {
    pub cluster: Arc<RayCluster>,
    /// The record as it should be after this pass.
    pub record: Record,
    /// The RayCluster runs what the spec says, or can be changed to in place.
    pub fits: bool,
}

pub struct ClusterSet {
    pub clusters: Vec<OwnedCluster>,
    /// The index of the RayCluster that the Services select.
    pub active: Option<usize>,
    /// The index of the RayCluster that is to run the spec. `None` if it has yet to be created.
    pub wanted: Option<usize>,
    /// The index of a replaced RayCluster that a rollback may need.
    pub kept: Option<usize>,
}

impl ClusterSet {
    /// Without `desired`, no RayCluster is wanted, and the active RayCluster stays as it is.
    pub fn of(
        service: &RayService,
        desired: Option<&Desired>,
        clusters: Vec<Arc<RayCluster>>,
        selected: Option<&str>,
    ) -> Self {
        let owned = |cluster: Arc<RayCluster>| {
            let name = cluster.name_any();
            // KubeRay selects a RayCluster only once it works, and keeps the one before for a while.
            let is_pending = service
                .status
                .as_ref()
                .is_some_and(|it| it.pending_service_status.ray_cluster_name == name);
            let unrecorded = || Record {
                has_served: selected == Some(&name) || !is_pending,
                ..Record::default()
            };
            let mut record = Record::of(&cluster).unwrap_or_else(unrecorded);
            if record.applied_spec.is_none()
                && let Some(desired) = desired
            {
                record.applied_spec = AppliedSpec::adopt(service, &cluster, &desired.submission.config);
            }
            let fits = desired
                .zip(record.applied_spec.as_ref())
                .is_some_and(|(desired, applied_spec)| applied_spec.can_become(&desired.applied_spec));
            OwnedCluster { cluster, record, fits }
        };
        let mut clusters: Vec<_> = clusters.into_iter().map(owned).collect();
        clusters.sort_by_key(|owned| (owned.cluster.creation_timestamp(), owned.cluster.name_any()));
        let active = clusters
            .iter()
            .position(|owned| Some(&*owned.cluster.name_any()) == selected);

        let wanted = desired.and_then(|desired| {
            let is_usable = |OwnedCluster { record, fits, .. }: &OwnedCluster| {
                // Deleting the active one makes room, which earns another try just as an edit does.
                let stays_suspended =
                    |missed_deadline: &MissedDeadline| missed_deadline.attempt == desired.attempt && active.is_some();
                *fits && !record.is_rotating && record.missed_deadline.as_ref().is_none_or(stays_suspended)
            };
            let stays = |owned: &OwnedCluster| is_usable(owned) || (!desired.may_replace && owned.record.has_served);
            active
                .filter(|active| stays(&clusters[*active]))
                .or_else(|| clusters.iter().position(is_usable))
        });
        Self {
            clusters,
            active,
            wanted,
            kept: None,
        }
    }

    /// Keeps the RayCluster that the service names, unless the wanted one has an `issue` that its room would end.
    pub fn keep(&mut self, service: &RayService, issue: Option<&HealthIssue>) {
        let needs_its_room = self.wanted != self.active && issue.is_some_and(|it| it.reason == UnhealthyReason::NoRoom);
        if let Some(name) = service.annotations().get(KEPT_CLUSTER)
            && !needs_its_room
            && !service.spec.suspend
        {
            let is_kept = |owned: &OwnedCluster| owned.cluster.name_any() == *name && owned.record.has_served;
            self.kept = self.clusters.iter().position(is_kept);
        }
    }

    /// The step of an incremental upgrade. `None` unless a RayCluster that has served is being replaced.
    pub fn split(&self, desired: Option<&Desired>) -> Option<Split> {
        let is_replacing = self.wanted != self.active && self.clusters[self.active?].record.has_served;
        desired?.split.filter(|_| is_replacing)
    }

    /// The share of the service that the active or the wanted RayCluster runs. `None` if it runs all of it.
    pub fn share_of(&self, index: usize, desired: Option<&Desired>) -> Option<u32> {
        let split = self.split(desired)?;
        Some(if self.active == Some(index) {
            split.old_percent
        } else {
            split.new_percent
        })
    }

    /// An outdated RayCluster keeps its own config, but grows with the spec's capacity: a standby may be
    /// called on in the middle of an upgrade.
    pub fn submission_for(&self, index: usize, desired: Option<&Desired>) -> Option<Submission> {
        let owned = &self.clusters[index];
        let settings = &owned.record.code_settings;
        let capacity = desired.map_or(0.0, |desired| desired.submission.config.target_capacity());
        let whole = match desired {
            Some(desired) if owned.fits || self.wanted == Some(index) => settings.submission(desired),
            _ => Submission::new(record::kept_config(&owned.cluster)?.with_min_capacity(capacity)),
        };
        Some(match self.share_of(index, desired) {
            Some(percent) if percent < 100 => settings.at_capacity(whole.config, capacity * f64::from(percent) / 100.0),
            _ => whole,
        })
    }

    /// The record that a new RayCluster starts with.
    pub fn successor_record(&self, desired: &Desired) -> Record {
        let rotating = self
            .clusters
            .iter()
            .filter(|owned| owned.fits && owned.record.is_rotating);
        let parent = rotating
            .map(|owned| &owned.record)
            .max_by_key(|record| record.rotations.last);
        Record {
            applied_spec: Some(desired.applied_spec.clone()),
            config: desired.submission.id.clone(),
            proven: parent.map(|parent| parent.proven.clone()).unwrap_or_default(),
            rotations: parent.map(|parent| parent.rotations).unwrap_or_default(),
            ..Record::default()
        }
    }
}
