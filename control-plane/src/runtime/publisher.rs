//! What has been committed, for streams and callers to read without waiting for the runtime's task.

use std::{
    collections::BTreeMap,
    mem,
    sync::{Arc, LazyLock},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use prometheus_client::metrics::{counter::Counter, family::Family};
use rayfleet_proto::{AccessList, ClusterInstruction, Fence, GatewayDirectory, Route};
use rayfleet_resources::names::MemberName;
use tokio::sync::watch;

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

const STUCK_AFTER: Duration = Duration::from_secs(10);

pub static DECISIONS: LazyLock<Family<[(&str, String); 1], Counter>> = LazyLock::new(Family::default);

pub struct Published {
    pub services: Arc<WatchMap<ServiceView>>,
    pub routes: Arc<WatchMap<Traced<Route>>>,
    pub trust: TrustStore,
    pub access: watch::Sender<AccessList>,
    pub gateways: watch::Sender<GatewayDirectory>,
    members: Mutex<BTreeMap<MemberName, MemberInstructions>>,
    /// When the runtime last looked for heartbeats.
    last_turn: Mutex<Instant>,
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
            access: watch::Sender::default(),
            gateways: watch::Sender::default(),
            members: Mutex::default(),
            last_turn: Mutex::new(Instant::now()),
            fleet_id: root.id.clone(),
            epoch: root.epoch,
        }
    }

    pub(super) fn record_turn(&self) {
        *self.last_turn.lock() = Instant::now();
    }

    /// Whether the runtime has stopped noticing failures.
    pub fn is_stuck(&self) -> bool {
        self.last_turn.lock().elapsed() > STUCK_AFTER
    }

    pub fn fence(&self, generation: Generation) -> Fence {
        Fence {
            fleet_id: self.fleet_id.clone(),
            epoch: self.epoch,
            generation,
            proof: String::new(),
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
        if let Some(peers) = effects.peers.take() {
            send_if_different(&self.access, peers.for_gateways);
            send_if_different(&self.gateways, peers.for_members);
        }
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

fn send_if_different<T: PartialEq>(sender: &watch::Sender<T>, value: T) {
    if *sender.borrow() != value {
        sender.send_replace(value);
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
