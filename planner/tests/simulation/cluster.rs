//! A member as it really is: its agent, and the Ray that it runs.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use rand::{Rng, rngs::StdRng};
use rayfleet_planner::{Fault, FaultKind, PlannedCopy, Report, Time};
use rayfleet_resources::names::RevisionNumber;

use crate::service::{Quality, Service};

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
    /// Reports on their way, with when each arrives and its service.
    pub reports: VecDeque<(Time, usize, Report)>,
    last_sent: BTreeMap<usize, Report>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Config {
    pub revision: RevisionNumber,
    pub capacity_percent: u32,
    rebuild: u32,
}

#[derive(Debug)]
pub struct Copy {
    pub assigned: Config,
    pub running: Option<Config>,
    /// By a fault of this member alone.
    pub is_broken: bool,
    is_scheduled: bool,
    ready_at: Time,
}

impl Copy {
    pub fn serves(&self) -> bool {
        !self.is_broken && self.running.is_some_and(|running| running.capacity_percent > 0)
    }
}

impl Cluster {
    pub fn with_gpus(gpus: u64) -> Self {
        Self { gpus, ..Self::default() }
    }

    pub fn is_connected(&self) -> bool {
        !self.is_dead && !self.is_cut_from_control_plane
    }

    pub fn answers(&self, service: usize) -> bool {
        !self.is_dead && !self.is_cut_from_gateway && self.copies.get(&service).is_some_and(Copy::serves)
    }

    fn start_time(&self, random: &mut StdRng) -> Duration {
        Duration::from_secs(random.random_range(if self.is_slow { 40..100 } else { 1..8 }))
    }

    /// What was on its way is lost, and the next session starts with everything.
    pub fn end_session(&mut self) {
        self.reports.clear();
        self.last_sent.clear();
    }

    pub fn reboot(&mut self, now: Time, random: &mut StdRng) {
        let ready_at = now + self.start_time(random);
        self.copies.values_mut().for_each(|copy| (copy.running, copy.ready_at) = (None, ready_at));
        self.is_dead = false;
    }

    pub fn obey(&mut self, index: usize, service: &Service, order: &PlannedCopy, now: Time, random: &mut StdRng) {
        if order.is_removing() {
            self.copies.remove(&index);
            return;
        }
        let assigned =
            Config { revision: order.revision, capacity_percent: order.capacity_percent, rebuild: order.rebuild };
        if self.copies.get(&index).is_some_and(|copy| copy.assigned == assigned) {
            return;
        }
        let ready_at = now + self.start_time(random);
        let new = Copy { assigned, running: None, is_broken: false, is_scheduled: false, ready_at };
        let copy = self.copies.entry(index).or_insert(new);
        // With another `rebuild`, the old RayCluster serves until the new one does.
        copy.running.take_if(|running| {
            running.rebuild == assigned.rebuild
                && (service.restarts_replicas(running.revision, assigned.revision) || assigned.capacity_percent == 0)
        });
        (copy.assigned, copy.ready_at) = (assigned, ready_at);
    }

    pub fn work(&mut self, services: &[Service], now: Time) {
        for (index, copy) in self.copies.iter_mut().filter(|_| !self.is_dead) {
            copy.is_scheduled |= !self.is_jammed;
            // Without replicas, nothing shows that a revision is bad.
            let starts =
                services[*index].quality(copy.assigned.revision).starts() || copy.assigned.capacity_percent == 0;
            if copy.is_scheduled && now >= copy.ready_at && starts {
                copy.running = Some(copy.assigned);
            }
        }
    }

    /// Late at times, and at times again although nothing has changed.
    pub fn report(&mut self, name: &str, index: usize, service: &Service, now: Time, random: &mut StdRng) {
        let report = self.copies.get(&index).map_or(Report { gone: true, ..Report::default() }, |copy| {
            let settled = copy.running == Some(copy.assigned) && !copy.is_broken;
            let fault = match service.quality(copy.assigned.revision) {
                _ if !copy.is_scheduled => Some(FaultKind::Unschedulable),
                _ if copy.is_broken => Some(FaultKind::Unhealthy),
                _ if settled || now < copy.ready_at => None,
                Quality::Rejected => Some(FaultKind::Rejected),
                _ => Some(FaultKind::Unhealthy),
            };
            Report {
                revision: copy.assigned.revision,
                capacity_percent: copy.assigned.capacity_percent,
                settled,
                serving: copy.serves(),
                ready_replicas: copy.running.filter(|_| copy.serves()).map_or(0, |it| it.capacity_percent.div_ceil(10)),
                fault: fault.map(|kind| Fault { kind, message: String::new() }),
                address: Some(format!("http://{name}:1")),
                ..Report::default()
            }
        });
        if self.last_sent.get(&index) != Some(&report) || random.random_bool(0.01) {
            let delay = Duration::from_secs(if random.random_bool(0.1) { random.random_range(1..5) } else { 0 });
            self.reports.push_back((now + delay, index, report.clone()));
            self.last_sent.insert(index, report);
        }
    }

    pub fn forget_reports(&mut self, index: usize) {
        self.last_sent.remove(&index);
    }
}
