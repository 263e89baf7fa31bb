//! Pinned clusters: plain RayClusters that are placed once, and never moved.

use std::{collections::BTreeMap, iter};

use rayfleet_kuberay_api::Cluster;
use rayfleet_planner::Presence;
use rayfleet_proto::{ClusterInstruction, ClusterReport, PinnedCluster, Removal, cluster_instruction::Action};
use rayfleet_resources::{names::ObjectKey, ray::Requirements};
use tonic::Status;

use super::{Coordinator, members::no_member, service_key, service_ref};
use crate::{
    clock,
    store::{self, Changes, Snapshot, records::ClusterRecord},
};

const MAX_CLUSTERS: usize = 20_000;
const MAX_RECORD_BYTES: usize = 512 << 10;

pub struct Pinned {
    record: ClusterRecord,
    report: ClusterReport,
}

pub fn load(stored: &mut Snapshot) -> BTreeMap<ObjectKey, Pinned> {
    let key = |record: &ClusterRecord| ObjectKey::new(&record.body.namespace, &record.body.name);
    let records = stored.take::<ClusterRecord>().into_values();
    records.map(|record| (key(&record), Pinned { record, report: ClusterReport::default() })).collect()
}

fn no_cluster(key: &ObjectKey) -> Status {
    Status::not_found(format!("there is no cluster {key}"))
}

impl Coordinator {
    pub async fn create_cluster(
        &mut self,
        body: Cluster,
        asked: Option<String>,
    ) -> Result<(Cluster, PinnedCluster), Status> {
        let key = ObjectKey::new(&body.namespace, &body.name);
        let ray_cluster =
            body.ray_cluster(&self.templates_in(&key.namespace)).map_err(crate::api::validation::of_fields)?;
        if let Some(Pinned { record, .. }) = self.clusters.get(&key) {
            let state = if record.deleted.is_some() { "is still being deleted" } else { "exists already" };
            return Err(Status::already_exists(format!("the cluster {key} {state}, in {}", record.member)));
        }
        if self.clusters.len() >= MAX_CLUSTERS {
            return Err(Status::resource_exhausted(format!("there are {MAX_CLUSTERS} clusters: delete some first")));
        }
        if let Some(name) = asked.as_ref().filter(|name| self.view.members.get(name).is_none()) {
            return Err(no_member(name));
        }
        let member = self.view.pin(&key, &Requirements::of_cluster(&ray_cluster.spec, iter::empty()), asked.as_deref());
        let member = member
            .map_err(|refusal| Status::failed_precondition(format!("{key} has no place: {}", refusal.message)))?;
        let record = ClusterRecord { member, ray_cluster, body, created: clock::now(), deleted: None };
        if serde_json::json!(record).to_string().len() > MAX_RECORD_BYTES {
            return Err(Status::invalid_argument(format!("the cluster takes more than {MAX_RECORD_BYTES} bytes")));
        }
        self.store_cluster(&key, record, "ClusterPinned").await?;
        self.cluster(&key).map(|(body, state)| (body.clone(), state))
    }

    pub async fn delete_cluster(&mut self, key: ObjectKey) -> Result<(), Status> {
        let record = &self.clusters.get(&key).ok_or_else(|| no_cluster(&key))?.record;
        match record.deleted {
            Some(_) => Ok(()),
            None if self.view.is_frozen => Err(Status::failed_precondition("the fleet is frozen: unfreeze it first")),
            None => {
                self.store_cluster(
                    &key,
                    ClusterRecord { deleted: Some(clock::now()), ..record.clone() },
                    "ClusterDeleted",
                )
                .await
            }
        }
    }

    async fn store_cluster(&mut self, key: &ObjectKey, record: ClusterRecord, reason: &str) -> Result<(), Status> {
        let mut changes = self.order(Some(&key.as_pinned()), &record.member, reason, "");
        changes.put(key, &record);
        self.writer.commit(changes).await?;
        self.clusters.insert(key.clone(), Pinned { record, report: ClusterReport::default() });
        self.post_cluster(key);
        Ok(())
    }

    fn post_cluster(&mut self, key: &ObjectKey) {
        let Some(Pinned { record, .. }) = self.clusters.get(key) else { return };
        let (needs, action) = match record.deleted {
            Some(_) => (None, Action::Remove(Removal::default())),
            None => (
                Some(Requirements::of_cluster(&record.ray_cluster.spec, iter::empty())),
                Action::Run(serde_json::json!(record.ray_cluster).to_string()),
            ),
        };
        self.view.hold_for_pinned(&record.member, key, needs);
        self.agenda.note_change_in(&record.member);
        if let Some(member) = self.members.get_mut(&record.member).filter(|_| self.review.is_none()) {
            let instruction = ClusterInstruction {
                cluster: service_ref(key),
                action: Some(action),
                id: record.created.0.to_string(),
            };
            member.clusters.post(self.writer.latest_revision(), [(key.clone(), Some(instruction))]);
        }
    }

    pub(super) fn post_all_clusters(&mut self) {
        self.clusters.keys().cloned().collect::<Vec<_>>().iter().for_each(|key| self.post_cluster(key));
    }

    /// They are left running there.
    pub(super) fn forget_clusters_in(&mut self, member: &str, changes: &mut Changes) {
        let gone = self.clusters.extract_if(.., |_, pinned| pinned.record.member == member);
        gone.for_each(|(key, _)| changes.delete::<ClusterRecord>(key));
    }

    pub(super) fn hear_clusters(&mut self, member: &str, reports: Vec<ClusterReport>) {
        for report in reports {
            let Some(key) = service_key(report.cluster.as_ref()) else { continue };
            let Some(pinned) = self.clusters.get_mut(&key).filter(|it| it.record.member == member) else { continue };
            self.has_gone_clusters |= report.gone;
            pinned.report = report;
        }
    }

    pub(super) async fn bury_clusters(&mut self) -> Result<(), store::Error> {
        let is_gone = |_: &_, it: &mut Pinned| it.record.deleted.is_some() && it.report.gone;
        let (gone, mut changes): (Vec<_>, _) = (self.clusters.extract_if(.., is_gone).collect(), Changes::default());
        gone.iter().for_each(|(key, _)| changes.delete::<ClusterRecord>(key));
        self.writer.commit(changes).await?;
        for (key, Pinned { record, .. }) in gone {
            let Some(member) = self.members.get_mut(&record.member) else { continue };
            member.clusters.post(self.writer.latest_revision(), [(key, None)]);
        }
        Ok(())
    }

    /// What it was asked for with, and how it is.
    pub fn cluster(&self, key: &ObjectKey) -> Result<(&Cluster, PinnedCluster), Status> {
        let Pinned { record, report } = self.clusters.get(key).ok_or_else(|| no_cluster(key))?;
        let is_live = self.view.members.get(&record.member).is_some_and(|member| member.presence == Presence::Live);
        let state = match record.deleted {
            Some(_) => "deleting",
            None if is_live => &report.state,
            None => "unknown",
        };
        let ObjectKey { namespace, name } = key.clone();
        let (member, message, endpoints) = (record.member.clone(), report.message.clone(), report.endpoints.clone());
        let create_time = Some(clock::timestamp(record.created));
        Ok((
            &record.body,
            PinnedCluster { namespace, name, member, state: state.to_owned(), message, endpoints, create_time },
        ))
    }

    pub fn clusters(&self, is_wanted: impl Fn(&ObjectKey) -> bool) -> impl Iterator<Item = (&Cluster, PinnedCluster)> {
        self.clusters.keys().filter(move |key| is_wanted(key)).filter_map(|key| self.cluster(key).ok())
    }
}
