//! A member's agent. It knows only its cluster, and the messages of its session.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Duration,
};

use rand::{Rng, rngs::StdRng};
use rayfleet_control_plane::core::{Command, Observation, SessionId};
use rayfleet_planner::Time;
use rayfleet_proto::{
    CopyReport, Dependency, DependencyReport, Fence, Instruction, InventoryUpdate, SessionRequest, instruction::Action,
};

use crate::{
    cluster::{Cluster, Config},
    runtime::first_fence,
    service::{DEPLOYMENT, Service, build_number, index_of, reference},
    world::World,
};

pub struct Agent {
    fence: Fence,
    pub session: Option<Session>,
}

pub struct Session {
    id: SessionId,
    /// What is on its way, with when each arrives. None overtakes another.
    in_flight: VecDeque<(Time, News)>,
    /// By service.
    last_reports: BTreeMap<usize, CopyReport>,
    /// The services whose standing instruction is a removal.
    removals: BTreeSet<usize>,
    /// By service: what to look for, and whether it was there at the last answer.
    checks: BTreeMap<usize, (Vec<Dependency>, Option<bool>)>,
    last_inventory: InventoryUpdate,
}

enum News {
    Copy(Box<CopyReport>),
    Dependencies(DependencyReport),
    Inventory(InventoryUpdate),
}

impl Agent {
    pub fn new() -> Self {
        Self {
            fence: first_fence(),
            session: None,
        }
    }
}

impl Session {
    /// Returns the first message too, which holds everything and is never late.
    fn open(id: SessionId, member: &str, cluster: &Cluster, now: Time) -> (Self, SessionRequest) {
        let reports = cluster
            .copies
            .keys()
            .map(|service| (*service, cluster.report(member, *service, now)));
        let session = Self {
            id,
            in_flight: VecDeque::new(),
            last_reports: reports.collect(),
            removals: BTreeSet::new(),
            checks: BTreeMap::new(),
            last_inventory: cluster.inventory(false),
        };
        let message = SessionRequest {
            copies: session.last_reports.values().cloned().collect(),
            inventory: Some(cluster.inventory(true)),
            ..SessionRequest::default()
        };
        (session, message)
    }

    /// An agent answers each instruction, even with what it has said before.
    fn obey(
        &mut self,
        order: Instruction,
        cluster: &mut Cluster,
        services: &[Service],
        now: Time,
        random: &mut StdRng,
    ) {
        let service = index_of(&order.service.expect("an instruction names its service").name);
        self.checks.insert(service, (order.checks, None));
        self.removals.remove(&service);
        let Some(action) = order.action else { return };
        self.last_reports.remove(&service);
        match action {
            Action::Run(run) => {
                let config = Config {
                    revision: run.revision,
                    build: services[service].build(build_number(&run.ray_service)),
                    capacity_percent: run.capacity_percent,
                    rebuild: run.rebuild,
                };
                cluster.assign(service, config, run.split, now, random);
                let least = run.min_replicas.get(DEPLOYMENT).copied().unwrap_or(0);
                let copy = cluster.copies.get_mut(&service).expect("it has just been assigned");
                copy.min_replicas = services[service].is_autoscaled.then_some(least);
            }
            Action::Remove(_) => {
                cluster.copies.remove(&service);
                self.removals.insert(service);
            }
        }
    }

    /// Late at times, and at times again although nothing has changed.
    fn report_copies(&mut self, member: &str, cluster: &Cluster, now: Time, random: &mut StdRng) {
        let known = cluster
            .copies
            .keys()
            .chain(&self.removals)
            .chain(self.last_reports.keys());
        for service in known.copied().collect::<BTreeSet<_>>() {
            let report = CopyReport {
                gone: self.removals.contains(&service),
                ..cluster.report(member, service, now)
            };
            if self.last_reports.get(&service) != Some(&report) || random.random_bool(0.01) {
                let delay = Duration::from_secs(if random.random_bool(0.1) {
                    random.random_range(1..5)
                } else {
                    0
                });
                self.in_flight
                    .push_back((now + delay, News::Copy(report.clone().into())));
                self.last_reports.insert(service, report);
            }
        }
        self.last_reports
            .retain(|service, report| report.gone || cluster.copies.contains_key(service));
    }

    fn report_surroundings(&mut self, cluster: &Cluster, now: Time) {
        let is_present = !cluster.lacks_secret;
        for (service, (asked, last_answer)) in &mut self.checks {
            if !asked.is_empty() && last_answer.replace(is_present) != Some(is_present) {
                let (present, missing) = if is_present {
                    (asked.clone(), vec![])
                } else {
                    (vec![], asked.clone())
                };
                let report = DependencyReport {
                    service: reference(*service),
                    present,
                    missing,
                };
                self.in_flight.push_back((now, News::Dependencies(report)));
            }
        }
        let inventory = cluster.inventory(false);
        if self.last_inventory != inventory {
            self.last_inventory = inventory.clone();
            self.in_flight.push_back((now, News::Inventory(inventory)));
        }
    }

    /// All that has arrived by now. Without any news it is a heartbeat.
    fn next_message(&mut self, now: Time) -> SessionRequest {
        let mut message = SessionRequest::default();
        while let Some((_, news)) = self.in_flight.pop_front_if(|(arrival, _)| *arrival <= now) {
            match news {
                News::Copy(report) => message.copies.push(*report),
                News::Dependencies(report) => message.dependencies.push(report),
                News::Inventory(update) => message.inventory = Some(update),
            }
        }
        message
    }

    pub fn repeat_reports(&mut self) {
        self.last_reports.clear();
    }
}

impl World {
    /// One second of an agent's life.
    pub fn run_agent(&mut self, member: &'static str) {
        let agent = self.agents.get_mut(member).expect("a known member");
        let cluster = self.clusters.get_mut(member).expect("a known member");
        let Some(term) = &mut self.term else { return };
        if !cluster.is_connected() {
            agent.session = None;
            return;
        }
        let Some(session) = &mut agent.session else {
            return self.connect_agent(member);
        };
        if self.random.random_bool(0.9)
            && let Some(response) = term.take_instructions(member, agent.fence.position())
        {
            agent
                .fence
                .advance(response.fence.as_ref())
                .expect("a fence never goes back");
            for instruction in response.instructions {
                session.obey(instruction, cluster, &self.services, self.now, &mut self.random);
            }
        }
        session.report_copies(member, cluster, self.now, &mut self.random);
        session.report_surroundings(cluster, self.now);
        let message = session.next_message(self.now);
        let session = session.id;
        self.observe(Observation::Agent {
            member: member.into(),
            session,
            message,
        });
    }

    fn connect_agent(&mut self, member: &'static str) {
        let id = self.new_session();
        let position = self.agents[member].fence.position();
        let connect = Command::ConnectAgent {
            member: member.into(),
            session: id,
            cluster_id: member.into(),
            position,
        };
        self.insist(connect);
        let Some(term) = &mut self.term else { return };
        term.subscribe_agent(member);
        let (session, message) = Session::open(id, member, &self.clusters[member], self.now);
        self.agents.get_mut(member).expect("a known member").session = Some(session);
        self.observe(Observation::Agent {
            member: member.into(),
            session: id,
            message,
        });
    }
}
