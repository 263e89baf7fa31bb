//! Joins the parts, and lets time pass a second at a time.

use std::{collections::BTreeMap, time::Duration};

use rand::{Rng, SeedableRng, rngs::StdRng};
use rayfleet_planner::{Member, Plan, PlanningOrder, Presence, Probe, ResponseCounts, Time, plan};
use rayfleet_resources::scheduling::Node;

use serde_json::{Value, json};

use crate::{
    checker::Step,
    cluster::Cluster,
    control_plane::{ControlPlane, Kept},
    gateway::{Entry, route_of},
    service::{GPU, Quality, Service, pick},
};

pub const MEMBERS: [&str; 5] = ["a", "b", "c", "d", "e"];
pub const SERVICES: usize = 2;
const SECONDS_OF_FAULTS: u32 = 300;
const SECOND: Duration = Duration::from_secs(1);

pub struct World {
    pub seed: u64,
    pub now: Time,
    pub random: StdRng,
    pub services: Vec<Service>,
    pub clusters: BTreeMap<&'static str, Cluster>,
    pub gateway: Vec<Entry>,
    pub is_gateway_cut_off: bool,
    pub control_plane: ControlPlane,
    pub last_change_of_plan: Time,
    is_telling: bool,
}

/// Panics if a rule is broken.
pub fn run(seed: u64, is_telling: bool) {
    let mut world = World::new(seed, is_telling);
    let fault_rate = pick(&mut world.random, &[0.02, 0.05, 0.15]);
    for _ in 0..SECONDS_OF_FAULTS {
        if world.random.random_bool(fault_rate) {
            world.suffer_something();
        }
        world.tick();
    }
    world.end_all_faults();
    world.come_to_rest();
}

/// What is new in `after`, for telling a seed's story.
fn changes(before: &Value, after: &Value) -> Value {
    let Some(fields) = after.as_object() else { return after.clone() };
    let is_news =
        |(name, value): &(&String, &Value)| before[name] != **value && (before.is_object() || **value != false);
    fields.iter().filter(is_news).map(|(name, value)| (name.clone(), changes(&before[name], value))).collect()
}

impl World {
    fn new(seed: u64, is_telling: bool) -> Self {
        let (mut random, now) = (StdRng::seed_from_u64(seed), Time(1_000_000));
        let mut control_plane = ControlPlane { started: now, ..ControlPlane::default() };
        control_plane.services.resize_with(SERVICES, Kept::default);
        let clusters = MEMBERS.map(|name| (name, Cluster::with_gpus(pick(&mut random, &[1, 2, 2]))));
        for (name, cluster) in &clusters {
            let labels = [("topology.kubernetes.io/region".into(), pick(&mut random, &["x", "y", "z"]).into())].into();
            let member = Member {
                labels,
                presence: Presence::Awaited,
                is_cordoned: false,
                is_draining: false,
                namespaces: Default::default(),
            };
            control_plane.fleet.members.insert((*name).into(), member);
            let node = Node { free: [(GPU.into(), cluster.gpus * 1000)].into(), ..Node::default() };
            control_plane
                .fleet
                .capacity
                .update_inventory(&(*name).into(), |inventory| inventory.nodes = [(String::new(), node)].into());
        }
        let world = Self {
            seed,
            now,
            services: (0..SERVICES).map(|index| Service::new(&index.to_string(), &mut random)).collect(),
            random,
            clusters: clusters.into(),
            gateway: (0..SERVICES).map(|_| Entry::default()).collect(),
            is_gateway_cut_off: false,
            control_plane,
            last_change_of_plan: now,
            is_telling,
        };
        world.services.iter().for_each(|service| world.tell(|| json!(service.spec).to_string()));
        world
    }

    pub fn tell(&self, story: impl FnOnce() -> String) {
        if self.is_telling {
            println!("{:5} {}", self.now.0 / 1000, story());
        }
    }

    pub fn tick(&mut self) {
        self.now = self.now + SECOND;
        self.clusters.values_mut().for_each(|cluster| cluster.work(&self.services, self.now));
        let is_gateway_heard = !self.is_gateway_cut_off && !self.control_plane.is_dead;
        for (index, entry) in self.gateway.iter_mut().enumerate() {
            if is_gateway_heard && self.random.random_bool(0.9) {
                entry.route = route_of(&self.control_plane.services[index].plan);
            }
            entry.serve(|member| self.clusters[member].answers(index), self.now, &mut self.random);
        }
        if self.control_plane.is_dead {
            return;
        }
        if is_gateway_heard {
            self.control_plane.gateway_heard = self.now;
        }
        MEMBERS.into_iter().for_each(|member| self.talk_to_agent(member));
        (0..SERVICES).for_each(|index| self.hear_probers(index));
        self.replan();
    }

    fn talk_to_agent(&mut self, name: &'static str) {
        let Self { now, random, services, control_plane, .. } = self;
        let cluster = self.clusters.get_mut(name).expect("a known member");
        if !cluster.is_connected() {
            cluster.end_session();
            return control_plane.check_member(name, *now);
        }
        // A session's first message holds every report, so those are never late.
        let is_first = control_plane.heartbeats.insert(name.to_owned(), *now).is_none_or(|last| last + SECOND < *now);
        for (index, (service, kept)) in services.iter().zip(&mut control_plane.services).enumerate() {
            if let Some(order) = kept.plan.copies.get(name) {
                if !is_first && random.random_bool(0.9) {
                    cluster.obey(index, service, order, *now, random);
                }
                if order.is_removing() || cluster.copies.contains_key(&index) {
                    cluster.report(name, index, service, *now, random);
                }
            }
            let asked = kept.outcome.as_ref().and_then(|outcome| outcome.checks.get(name));
            match asked.map(|asked| asked.iter().map(|it| (it.clone(), !cluster.lacks_secret)).collect()) {
                Some(found) => drop(kept.observed.dependencies.insert(name.into(), found)),
                None => drop(kept.observed.dependencies.remove(name)),
            }
        }
        while let Some((_, index, report)) = cluster.reports.pop_front_if(|(at, ..)| is_first || at <= now) {
            let kept = &mut control_plane.services[index];
            if kept.plan.copies.contains_key(name) {
                kept.observed.copies.entry(name.into()).or_default().report = Some(report);
            }
        }
        control_plane.check_member(name, *now);
    }

    fn hear_probers(&mut self, index: usize) {
        let ControlPlane { services, gateway_heard, heartbeats, .. } = &mut self.control_plane;
        let (Kept { plan, observed, .. }, entry) = (&mut services[index], &self.gateway[index]);
        let (is_heard, is_silent) = (*gateway_heard == self.now, *gateway_heard + 3 * SECOND <= self.now);
        observed.route_acknowledged = entry.route == route_of(plan) && (is_heard || observed.route_acknowledged);
        for (member, copy) in &plan.copies {
            let (seen, cluster) = (observed.copies.entry(member.clone()).or_default(), &self.clusters[member.as_str()]);
            let own = seen.probes.pop_if(|probe| !probe.by_gateway);
            if is_heard || is_silent || copy.route().is_none() {
                seen.probes.clear();
            }
            if is_heard {
                seen.has_requests = entry.weight(member) == 0 && entry.has_requests(member, self.now);
                let (answers, ever_answered) = (Some(cluster.answers(index)), entry.ever_answered.contains(member));
                let is_probed = entry.route.contains_key(member) && copy.route().is_some();
                seen.probes.extend(is_probed.then_some(Probe { by_gateway: true, answers, ever_answered }));
                let has_settled = seen.report.as_ref().is_some_and(|it| it.settled && it.revision == copy.revision);
                let errs = self.services[index].quality(copy.revision) == Quality::AnswersWithErrors;
                if errs && has_settled && cluster.answers(index) && entry.weight(member) > 0 {
                    let total = if plan.revisions.good == Some(copy.revision) {
                        &mut observed.baseline
                    } else {
                        &mut seen.responses
                    };
                    total.add(ResponseCounts { total: 5, errors: 5 });
                }
            }
            let is_late = heartbeats.get(member.as_str()).is_none_or(|last| *last + SECOND < self.now);
            if copy.serving_address().is_some() && (is_late || !copy.health.reached) {
                let answers = cluster.answers(index) && !cluster.is_cut_from_control_plane;
                let ever_answered = answers || own.is_some_and(|own| own.ever_answered);
                seen.probes.push(Probe { by_gateway: false, answers: Some(answers), ever_answered });
            }
        }
    }

    fn replan(&mut self) {
        let mut order: Vec<_> = (0..SERVICES).collect();
        order.sort_by_key(|index| PlanningOrder::of(&self.services[*index].spec));
        for _ in 0..12 {
            let due: Vec<_> =
                order.iter().filter(|index| self.control_plane.services[**index].is_due(self.now)).collect();
            if due.is_empty() {
                return;
            }
            due.into_iter().for_each(|index| self.plan(*index));
        }
        panic!("seed {}: planning goes round in circles", self.seed);
    }

    pub fn plan(&mut self, index: usize) {
        let (service, kept) = (&self.services[index], &self.control_plane.services[index]);
        let outcome = plan(service.desired(), &kept.plan, &self.control_plane.fleet, &kept.observed, self.now);
        if outcome.plan != kept.plan {
            self.tell(|| {
                format!("service {index}: {:?} {}", outcome.verdicts, changes(&json!(kept.plan), &json!(outcome.plan)))
            });
        }
        Step::new(self, index, &outcome.plan).check();
        if self.control_plane.fleet.record_outcome(service.desired(), &kept.plan, &outcome) {
            self.control_plane.note_change_of_members();
        }
        let kept = &mut self.control_plane.services[index];
        (kept.planned_from, kept.is_stale) = (kept.observed.clone(), false);
        let plan = kept.outcome.insert(outcome).plan.clone();
        self.store(index, plan);
    }

    pub fn store(&mut self, index: usize, plan: Plan) {
        let kept = &mut self.control_plane.services[index];
        if plan == kept.plan {
            return;
        }

        kept.observed.route_acknowledged &= route_of(&plan) == route_of(&kept.plan);
        kept.observed.copies.retain(|member, _| plan.copies.contains_key(member));
        // An agent answers each new instruction, even with what it has said before.
        for (_, cluster) in self.clusters.iter_mut().filter(|(member, _)| !plan.copies.contains_key(**member)) {
            cluster.forget_reports(index);
        }
        for (member, seen) in &mut kept.observed.copies {
            if plan.copies[member].revision != kept.plan.copies[member].revision
                || plan.revisions.good != kept.plan.revisions.good
            {
                seen.responses = ResponseCounts::default();
            }
        }
        (kept.plan, kept.is_stale, self.last_change_of_plan) = (plan, true, self.now);
    }
}
