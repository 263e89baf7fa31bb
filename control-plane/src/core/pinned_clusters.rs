//! Pinned clusters: plain RayClusters that are placed once, and never moved.

use std::{collections::BTreeMap, iter, mem, sync::Arc};

use rayfleet_proto::{self as proto, ClusterInstruction, ClusterReport, Removal, cluster_instruction::Action};
use rayfleet_resources::{names::ObjectKey, ray::Requirements};
use rpds::RedBlackTreeMapSync;

use super::{members::Members, step::Step};
use crate::{
    convert::{service_key, service_ref, timestamp},
    error::{Error, Result},
    store::records::ClusterRecord,
};

#[derive(Clone)]
pub struct PinnedCluster {
    pub record: ClusterRecord,
    report: ClusterReport,
}

impl PinnedCluster {
    fn new(record: ClusterRecord) -> Self {
        Self {
            record,
            report: ClusterReport::default(),
        }
    }

    /// `None` once it is being deleted.
    pub(super) fn requirements(&self) -> Option<Requirements> {
        self.record
            .deleted
            .is_none()
            .then(|| Requirements::of_cluster(&self.record.ray_cluster.spec, iter::empty()))
    }

    pub(super) fn instruction(&self, key: &ObjectKey) -> Arc<ClusterInstruction> {
        let action = match self.record.deleted {
            Some(_) => Action::Remove(Removal::default()),
            None => Action::Run(serde_json::json!(self.record.ray_cluster).to_string()),
        };
        let id = self.record.created.0.to_string();
        Arc::new(ClusterInstruction {
            cluster: service_ref(key),
            action: Some(action),
            id,
        })
    }

    pub fn describe(&self, members: &Members) -> proto::PinnedCluster {
        let Self { record, report } = self;
        let is_live = members.get(&record.member).is_some_and(|member| member.is_live());
        let state = match record.deleted {
            Some(_) => "deleting",
            None if is_live => &report.state,
            None => "unknown",
        };
        proto::PinnedCluster {
            namespace: record.body.namespace.clone(),
            name: record.body.name.clone(),
            member: record.member.to_string(),
            state: state.to_owned(),
            message: report.message.clone(),
            endpoints: report.endpoints.clone(),
            create_time: Some(timestamp(record.created)),
        }
    }
}

#[derive(Clone)]
pub struct PinnedClusters {
    by_key: RedBlackTreeMapSync<ObjectKey, PinnedCluster>,
    has_gone_reports: bool,
}

impl PinnedClusters {
    pub(super) fn new(stored: BTreeMap<String, ClusterRecord>) -> Self {
        let by_key = stored
            .into_values()
            .map(|record| {
                (
                    ObjectKey::new(&record.body.namespace, &record.body.name),
                    PinnedCluster::new(record),
                )
            })
            .collect();
        Self {
            by_key,
            has_gone_reports: false,
        }
    }

    pub fn require(&self, key: &ObjectKey) -> Result<&PinnedCluster> {
        self.by_key
            .get(key)
            .ok_or_else(|| Error::NotFound(format!("there is no cluster {key}")))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&ObjectKey, &PinnedCluster)> {
        self.by_key.iter()
    }

    pub(super) fn count(&self) -> usize {
        self.by_key.size()
    }

    pub(super) fn put(&mut self, key: &ObjectKey, record: ClusterRecord, step: &mut Step) {
        step.put(key, &record);
        self.by_key.insert_mut(key.clone(), PinnedCluster::new(record));
    }

    pub(super) fn record_report(&mut self, member: &str, report: ClusterReport) {
        let Some(key) = service_key(report.cluster.as_ref()) else {
            return;
        };
        if let Some(cluster) = self.by_key.get_mut(&key)
            && cluster.record.member.as_str() == member
        {
            self.has_gone_reports |= report.gone;
            cluster.report = report;
        }
    }

    pub(super) fn has_gone_reports(&self) -> bool {
        self.has_gone_reports
    }

    /// Drops the tombstones of the clusters that their members have confirmed to be gone.
    pub(super) fn collect_deleted(&mut self, step: &mut Step) {
        if mem::take(&mut self.has_gone_reports) {
            self.remove_where(|cluster| cluster.record.deleted.is_some() && cluster.report.gone, step);
        }
    }

    /// Forgets the clusters of a member that is removed. They are left running there.
    pub(super) fn forget_member(&mut self, member: &str, step: &mut Step) {
        self.remove_where(|cluster| cluster.record.member.as_str() == member, step);
    }

    fn remove_where(&mut self, is_removed: impl Fn(&PinnedCluster) -> bool, step: &mut Step) {
        for (key, cluster) in &self.by_key.clone() {
            if is_removed(cluster) {
                self.by_key.remove_mut(key);
                step.delete::<ClusterRecord>(key);
                let updates = step
                    .effects
                    .cluster_instructions
                    .entry(cluster.record.member.clone())
                    .or_default();
                updates.push((key.clone(), None));
            }
        }
    }
}
