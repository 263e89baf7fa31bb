//! Creating and deleting pinned clusters.

use std::iter;

use rayfleet_kuberay_api::Cluster;
use rayfleet_planner::place_pinned_cluster;
use rayfleet_proto::PinnedCluster;
use rayfleet_resources::{
    names::{MemberName, ObjectKey},
    ray::Requirements,
};

use crate::{
    core::{
        FleetData,
        step::{Step, Subject},
    },
    error::{Error, Result},
    reasons::Action,
    store::records::ClusterRecord,
};

const MAX_CLUSTERS: usize = 20_000;
const MAX_RECORD_BYTES: usize = 512 << 10;

pub fn create(
    data: &mut FleetData,
    body: Cluster,
    requested: Option<MemberName>,
    step: &mut Step,
) -> Result<PinnedCluster> {
    let key = ObjectKey::new(&body.namespace, &body.name);
    let ray_cluster = body.ray_cluster(&data.templates.in_namespace(&key.namespace))?;
    if let Ok(existing) = data.clusters.require(&key) {
        let state = if existing.record.deleted.is_some() {
            "is still being deleted"
        } else {
            "exists already"
        };
        return Err(Error::AlreadyExists(format!(
            "the cluster {key} {state}, in {}",
            existing.record.member
        )));
    }
    if data.clusters.count() >= MAX_CLUSTERS {
        return Err(Error::LimitReached(format!(
            "there are {MAX_CLUSTERS} clusters: delete some first"
        )));
    }
    if let Some(name) = &requested {
        data.members.require(name)?;
    }
    let requirements = Requirements::of_cluster(&ray_cluster.spec, iter::empty());
    let member = place_pinned_cluster(&data.fleet, &key, &requirements, requested.as_deref())
        .map_err(|refusal| Error::Precondition(format!("{key} has no place: {refusal}")))?;
    let record = ClusterRecord {
        member,
        ray_cluster,
        body,
        created: step.now,
        deleted: None,
    };
    if serde_json::json!(record).to_string().len() > MAX_RECORD_BYTES {
        return Err(Error::invalid(format!(
            "the cluster takes more than {MAX_RECORD_BYTES} bytes"
        )));
    }
    data.check_quota(&key, &record)?;
    store(data, &key, record, Action::ClusterPinned, step);
    Ok(data.clusters.require(&key)?.describe(&data.members))
}

/// Leaves a tombstone, which stays until the member has confirmed that the cluster is gone.
pub fn delete(data: &mut FleetData, key: &ObjectKey, step: &mut Step) -> Result<()> {
    let record = &data.clusters.require(key)?.record;
    if record.deleted.is_some() {
        return Ok(());
    }
    if data.fleet.is_frozen {
        return Err(Error::frozen());
    }
    let tombstone = ClusterRecord {
        deleted: Some(step.now),
        ..record.clone()
    };
    store(data, key, tombstone, Action::ClusterDeleted, step);
    Ok(())
}

fn store(data: &mut FleetData, key: &ObjectKey, record: ClusterRecord, action: Action, step: &mut Step) {
    step.record(Subject::Copy(&key.pinned_cluster_key(), &record.member), action);
    data.clusters.put(key, record, step);
    data.publish_cluster(key, step);
}
