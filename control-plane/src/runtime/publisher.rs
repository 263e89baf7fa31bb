//! What has been committed, for streams and callers to read without waiting for the runtime's task.

use std::{
    collections::BTreeMap,
    mem,
    sync::{Arc, LazyLock},
};

use parking_lot::Mutex;
use prometheus_client::metrics::{counter::Counter, family::Family};
use rayfleet_proto::{ClusterInstruction, Fence, Route};
use rayfleet_resources::names::MemberName;

use super::watch_map::WatchMap;
use crate::{
    core::{Effects, Instruction, ServiceView},
    identity::TrustStore,
    store::{
        Generation,
        records::{EventRecord, Root},
    },
    traffic::Traced,
};

pub static DECISIONS: LazyLock<Family<[(&str, String); 1], Counter>> = LazyLock::new(Family::default);

pub struct Published {
    pub services: Arc<WatchMap<ServiceView>>,
    pub routes: Arc<WatchMap<Traced<Route>>>,
    pub trust: TrustStore,
    members: Mutex<BTreeMap<MemberName, MemberInstructions>>,
    fleet_id: String,
    epoch: u64,
}

/// What one member's agent is told.
#[derive(Clone)]
pub struct MemberInstructions {
    pub services: Arc<WatchMap<Traced<Instruction>>>,
    pub clusters: Arc<WatchMap<ClusterInstruction>>,
}

impl Published {
    pub(super) fn new(root: &Root, generation: Generation) -> Self {
        Self {
            services: WatchMap::with_history(generation),
            routes: WatchMap::new(generation),
            trust: TrustStore::default(),
            members: Mutex::default(),
            fleet_id: root.id.clone(),
            epoch: root.epoch,
        }
    }

    pub fn fence(&self, generation: Generation) -> Fence {
        Fence {
            fleet_id: self.fleet_id.clone(),
            epoch: self.epoch,
            generation,
        }
    }

    pub fn instructions(&self, member: &MemberName) -> MemberInstructions {
        let empty = || MemberInstructions {
            services: WatchMap::new(0),
            clusters: WatchMap::new(0),
        };
        self.members.lock().entry(member.clone()).or_insert_with(empty).clone()
    }

    /// Routes go first, since traffic moves before anything else does.
    pub(super) fn publish(&self, effects: &mut Effects) {
        let generation = effects.generation;
        self.trust.update(mem::take(&mut effects.identities));
        self.routes.publish(generation, mem::take(&mut effects.routes));
        for (member, updates) in mem::take(&mut effects.instructions) {
            self.instructions(&member).services.publish(generation, updates);
        }
        for (member, updates) in mem::take(&mut effects.cluster_instructions) {
            self.instructions(&member).clusters.publish(generation, updates);
        }
        for member in &effects.removed_members {
            self.members.lock().remove(member);
        }
        self.services.publish(generation, mem::take(&mut effects.services));
        effects.events.iter().for_each(announce);
    }
}

/// The evidence stays out of the log, since it may quote Ray, and so a Serve config.
fn announce(event: &EventRecord) {
    let EventRecord {
        member,
        reason,
        actor,
        message,
        ..
    } = event;
    let service = event.service.as_ref().map(ToString::to_string);
    tracing::info!(service, member, reason, actor, "{message}");
    DECISIONS.get_or_create(&[("reason", reason.clone())]).inc();
}
