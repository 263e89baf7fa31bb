//! A member as it really is: its faults, and the Ray that it runs.

use std::{collections::BTreeMap, time::Duration};

use rand::{Rng, rngs::StdRng};
use rayfleet_planner::Time;
use rayfleet_proto::{
    Amounts, BoundPods, CopyReport, DeploymentSize, Fault, InventoryUpdate, Node, ReachedSplit, Split,
};
use rayfleet_resources::ray::labels::HEAD_GROUP;

use crate::service::{Build, DEPLOYMENT, GPU, MAX_REPLICAS, Quality, reference};

const MAX_PODS: u64 = 110;
const NODE: &str = "node";
const NODE_START: Duration = Duration::from_secs(240);

#[derive(Default)]
pub struct Cluster {
    pub gpus: u64,
    /// Its node autoscaler adds these, one at a time, for pods that wait. Nobody has declared them.
    pub spare_gpus: u64,
    waiting_since: Option<Time>,
    pub is_dead: bool,
    pub is_cut_from_control_plane: bool,
    pub is_cut_from_gateway: bool,
    pub lacks_secret: bool,
    /// Its scheduler takes no new pod, although the nodes seem to have room.
    pub is_jammed: bool,
    pub is_slow: bool,
    /// No replica starts here, which nothing shows until one is asked for.
    pub lacks_model: bool,
    /// Its copies are exposed plainly, so it cannot take an update in steps.
    pub is_plain: bool,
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
    /// The step of an incremental update that it has been told to take.
    split: Option<Split>,
    /// What a second RayCluster runs beside `running`, and the last step that it has reached.
    pub beside: Option<(Config, Split)>,
    /// By a fault of this member alone.
    pub is_broken: bool,
    /// The copy has had no instruction since the store was restored.
    pub predates_restore: bool,
    /// `None` if the service does not autoscale.
    pub min_replicas: Option<u32>,
    /// The load that the gateway sends it, in replicas.
    pub load: u32,
    is_scheduled: bool,
    ready_at: Time,
}

impl Copy {
    pub fn serves(&self) -> bool {
        !self.is_broken && self.running.is_some_and(|running| running.capacity_percent > 0)
    }

    /// What answers under the name of the new RayCluster. That name outlasts the switch.
    fn in_new_cluster(&self) -> Option<Config> {
        let switched = self
            .running
            .filter(|_| self.split.is_some_and(|split| split.may_switch));
        let config = self.beside.map(|(config, _)| config).or(switched);
        config.filter(|config| config.capacity_percent > 0 && !self.is_broken)
    }

    /// Ray has come to run what was assigned.
    fn start(&mut self) {
        let is_beside = |running: &Config| running.rebuild != self.assigned.rebuild && running.build.quality.starts();
        match (
            self.split.filter(|split| !split.may_switch),
            self.running.filter(is_beside),
        ) {
            (Some(split), Some(old)) => {
                let capacity_percent = self.assigned.capacity_percent;
                self.running = Some(Config {
                    capacity_percent,
                    ..old
                });
                self.beside = Some((self.assigned, split));
            }
            _ => (self.running, self.beside) = (Some(self.assigned), None),
        }
    }

    fn at_capacity(&self, replicas: u32) -> u32 {
        let percent = self.running.map_or(0, |running| running.capacity_percent);
        (replicas * percent).div_ceil(100)
    }

    pub fn max_replicas(&self) -> u32 {
        self.at_capacity(MAX_REPLICAS)
    }

    pub fn replicas(&self) -> u32 {
        let least = self.at_capacity(self.min_replicas.map_or(MAX_REPLICAS, |least| least.max(1)));
        self.load.max(least).min(self.max_replicas())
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

    /// The quality of the copy's second RayCluster. `None` if that does not answer.
    pub fn new_cluster(&self, service: usize) -> Option<Quality> {
        let config = self.copies.get(&service)?.in_new_cluster()?;
        (!self.is_dead && !self.is_cut_from_gateway).then_some(config.build.quality)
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
        self.lacks_model = false;
        self.copies.values_mut().for_each(|copy| copy.is_broken = false);
        if self.is_dead {
            let ready_at = now + self.start_time(random);
            self.copies
                .values_mut()
                .for_each(|copy| (copy.running, copy.beside, copy.ready_at) = (None, None, ready_at));
            self.is_dead = false;
        }
    }

    pub fn assign(&mut self, service: usize, assigned: Config, split: Option<Split>, now: Time, random: &mut StdRng) {
        let ready_at = now + self.start_time(random);
        let new = Copy {
            assigned,
            running: None,
            split,
            beside: None,
            is_broken: false,
            predates_restore: false,
            min_replicas: None,
            load: 0,
            is_scheduled: false,
            ready_at,
        };
        let copy = self.copies.entry(service).or_insert(new);
        copy.predates_restore = false;
        if (copy.assigned, copy.split) == (assigned, split) {
            return;
        }
        copy.split = split;
        copy.beside = copy
            .beside
            .filter(|(config, _)| split.is_some() && config.build == assigned.build);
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
        self.add_node_if_due(now);
        let mut free = self.gpus - self.scheduled().len() as u64;
        for copy in self.copies.values_mut() {
            if !copy.is_scheduled && !self.is_jammed && free > 0 {
                copy.is_scheduled = true;
                free -= 1;
            }
            // Without replicas, nothing shows that a revision is bad.
            let starts =
                (copy.assigned.build.quality.starts() && !self.lacks_model) || copy.assigned.capacity_percent == 0;
            if copy.is_scheduled && now >= copy.ready_at && starts {
                copy.start();
            }
        }
    }

    fn add_node_if_due(&mut self, now: Time) {
        let is_needed = self.spare_gpus > 0 && self.copies.len() as u64 > self.gpus;
        self.waiting_since = is_needed.then(|| self.waiting_since.unwrap_or(now));
        if self.waiting_since.is_some_and(|since| since + NODE_START <= now) {
            self.waiting_since = None;
            self.spare_gpus -= 1;
            self.gpus += 1;
        }
    }

    pub fn is_adding_node(&self) -> bool {
        self.waiting_since.is_some()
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
        let reached = copy
            .split
            .filter(|split| copy.beside == Some((copy.assigned, *split)) && !copy.is_broken);
        let fault = match copy.assigned.build.quality {
            _ if !copy.is_scheduled => Fault::Unschedulable,
            _ if copy.is_broken => Fault::Ailing,
            _ if settled || reached.is_some() || now < copy.ready_at => Fault::Unspecified,
            _ if self.lacks_model => Fault::Rejected,
            Quality::Rejected => Fault::Rejected,
            _ => Fault::Ailing,
        };
        let replicas = copy.running.map_or(0, |running| running.capacity_percent.div_ceil(10));
        let size = DeploymentSize {
            target: copy.replicas(),
            running: copy.replicas(),
            autoscaled: copy.min_replicas.is_some(),
            limit: copy.min_replicas.map_or(0, |_| copy.max_replicas()),
            startup_seconds: 0,
        };
        CopyReport {
            deployments: copy
                .running
                .map(|_| (DEPLOYMENT.to_owned(), size))
                .into_iter()
                .collect(),
            revision: copy.assigned.revision,
            capacity_percent: copy.assigned.capacity_percent,
            rebuild: copy.assigned.rebuild,
            settled,
            serving: copy.serves(),
            ready_replicas: if copy.serves() { replicas } else { 0 },
            fault: fault.into(),
            address: address_of(member),
            can_split: !self.is_plain,
            split: reached.map(|split| ReachedSplit {
                split: Some(split),
                new_cluster: "new".to_owned(),
                max_ongoing_requests: 0,
            }),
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
        let held = Amounts {
            millis: [(GPU.into(), 1000), ("pods".into(), 1000)].into(),
        };
        let bound = |service| BoundPods {
            service: reference(service),
            groups: [(HEAD_GROUP.into(), 1)].into(),
            nodes: [(NODE.into(), held.clone())].into(),
        };
        InventoryUpdate {
            complete,
            nodes: vec![Node {
                name: NODE.into(),
                free: free.into(),
                ..Node::default()
            }],
            bound: scheduled.into_iter().map(bound).collect(),
            ..InventoryUpdate::default()
        }
    }
}
