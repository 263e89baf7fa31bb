//! A member as it really is: its faults, and the Ray that it runs.

use std::{collections::BTreeMap, time::Duration};

use rand::{Rng, rngs::StdRng};
use rayfleet_planner::Time;
use rayfleet_proto::{BoundPods, CopyReport, Fault, InventoryUpdate, Node};
use rayfleet_resources::ray::labels::HEAD_GROUP;

use crate::service::{Build, GPU, Quality, reference};

const MAX_PODS: u64 = 110;

#[derive(Default)]
pub struct Cluster {
    pub gpus: u64,
    pub is_dead: bool,
    pub is_cut_from_control_plane: bool,
    pub is_cut_from_gateway: bool,
    pub lacks_secret: bool,
    /// Its scheduler takes no new pod, although the nodes seem to have room.
    pub is_jammed: bool,
    pub is_slow: bool,
    /// By service.
    pub copies: BTreeMap<usize, Copy>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Config {
    pub revision: u32,
    pub build: Build,
    pub capacity_percent: u32,
    pub rebuild: u32,
}

#[derive(Debug)]
pub struct Copy {
    pub assigned: Config,
    pub running: Option<Config>,
    /// By a fault of this member alone.
    pub is_broken: bool,
    /// The copy has had no instruction since the store was restored.
    pub predates_restore: bool,
    is_scheduled: bool,
    ready_at: Time,
}

impl Copy {
    pub fn serves(&self) -> bool {
        !self.is_broken && self.running.is_some_and(|running| running.capacity_percent > 0)
    }
}

pub fn address_of(member: &str) -> String {
    format!("http://{member}:1")
}

impl Cluster {
    pub fn with_gpus(gpus: u64) -> Self {
        Self {
            gpus,
            ..Self::default()
        }
    }

    pub fn is_connected(&self) -> bool {
        !self.is_dead && !self.is_cut_from_control_plane
    }

    pub fn answers(&self, service: usize) -> bool {
        !self.is_dead && !self.is_cut_from_gateway && self.copies.get(&service).is_some_and(Copy::serves)
    }

    pub fn answers_with_errors(&self, service: usize) -> bool {
        let running = self.copies.get(&service).and_then(|copy| copy.running);
        running.is_some_and(|running| running.build.quality == Quality::AnswersWithErrors)
    }

    fn start_time(&self, random: &mut StdRng) -> Duration {
        Duration::from_secs(random.random_range(if self.is_slow { 40..100 } else { 1..8 }))
    }

    pub fn mend(&mut self, now: Time, random: &mut StdRng) {
        self.is_cut_from_control_plane = false;
        self.is_cut_from_gateway = false;
        self.is_jammed = false;
        self.is_slow = false;
        self.lacks_secret = false;
        self.copies.values_mut().for_each(|copy| copy.is_broken = false);
        if self.is_dead {
            let ready_at = now + self.start_time(random);
            self.copies
                .values_mut()
                .for_each(|copy| (copy.running, copy.ready_at) = (None, ready_at));
            self.is_dead = false;
        }
    }

    pub fn assign(&mut self, service: usize, assigned: Config, now: Time, random: &mut StdRng) {
        let ready_at = now + self.start_time(random);
        let new = Copy {
            assigned,
            running: None,
            is_broken: false,
            predates_restore: false,
            is_scheduled: false,
            ready_at,
        };
        let copy = self.copies.entry(service).or_insert(new);
        copy.predates_restore = false;
        if copy.assigned == assigned {
            return;
        }
        // With another `rebuild`, the old RayCluster serves until the new one does.
        if let Some(running) = copy.running
            && running.rebuild == assigned.rebuild
            && (running.build.code != assigned.build.code || assigned.capacity_percent == 0)
        {
            copy.running = None;
        }
        copy.assigned = assigned;
        copy.ready_at = ready_at;
    }

    pub fn work(&mut self, now: Time) {
        if self.is_dead {
            return;
        }
        for copy in self.copies.values_mut() {
            copy.is_scheduled |= !self.is_jammed;
            // Without replicas, nothing shows that a revision is bad.
            let starts = copy.assigned.build.quality.starts() || copy.assigned.capacity_percent == 0;
            if copy.is_scheduled && now >= copy.ready_at && starts {
                copy.running = Some(copy.assigned);
            }
        }
    }

    /// An empty report if there is no copy.
    pub fn report(&self, member: &str, service: usize, now: Time) -> CopyReport {
        let empty = CopyReport {
            service: reference(service),
            ..CopyReport::default()
        };
        let Some(copy) = self.copies.get(&service) else {
            return empty;
        };
        let settled = copy.running == Some(copy.assigned) && !copy.is_broken;
        let fault = match copy.assigned.build.quality {
            _ if !copy.is_scheduled => Fault::Unschedulable,
            _ if copy.is_broken => Fault::Ailing,
            _ if settled || now < copy.ready_at => Fault::Unspecified,
            Quality::Rejected => Fault::Rejected,
            _ => Fault::Ailing,
        };
        let replicas = copy.running.map_or(0, |running| running.capacity_percent.div_ceil(10));
        CopyReport {
            revision: copy.assigned.revision,
            capacity_percent: copy.assigned.capacity_percent,
            rebuild: copy.assigned.rebuild,
            settled,
            serving: copy.serves(),
            ready_replicas: if copy.serves() { replicas } else { 0 },
            fault: fault.into(),
            address: address_of(member),
            ..empty
        }
    }

    /// The services whose pods have a node.
    pub fn scheduled(&self) -> Vec<usize> {
        self.copies
            .iter()
            .filter(|(_, copy)| copy.is_scheduled)
            .map(|(service, _)| *service)
            .collect()
    }

    pub fn inventory(&self, complete: bool) -> InventoryUpdate {
        let scheduled = self.scheduled();
        let pods = scheduled.len() as u64;
        let free = [
            (GPU.into(), self.gpus.saturating_sub(pods) * 1000),
            ("pods".into(), (MAX_PODS - pods) * 1000),
        ];
        let bound = |service| BoundPods {
            service: reference(service),
            groups: [(HEAD_GROUP.into(), 1)].into(),
        };
        InventoryUpdate {
            complete,
            nodes: vec![Node {
                name: "node".into(),
                free: free.into(),
                ..Node::default()
            }],
            removed_nodes: Vec::new(),
            bound: scheduled.into_iter().map(bound).collect(),
        }
    }
}
