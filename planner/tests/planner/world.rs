//! A pretend fleet around the real planner. Agents obey at once, and copies start when a test says so.

use std::{collections::BTreeMap, time::Duration};

use rayfleet_planner::*;
use rayfleet_resources::fleet::FleetServiceSpec;
use serde_json::{Value, json};

pub struct World {
    pub spec: FleetServiceSpec,
    pub revision: u32,
    pub deleting: bool,
    pub members: Members,
    pub observed: Observed,
    pub plan: Plan,
    pub now: Time,
    outcome: Option<Outcome>,
}

pub fn probe(by_gateway: bool, answers: Option<bool>, ever_answered: bool) -> Probe {
    Probe { by_gateway, answers, ever_answered }
}

impl World {
    /// With the members `a`, `b` and `c`, preferred in that order. Nothing is planned yet.
    pub fn new(mut spec: Value) -> Self {
        spec["rayService"] = json!({});
        if spec["placement"]["prefer"].is_null() {
            spec["placement"]["prefer"] = json!(["a", "b", "c"]);
        }
        let mut world = Self {
            spec: serde_json::from_value(spec).expect("a valid spec"),
            revision: 1,
            deleting: false,
            members: Members::default(),
            observed: Observed { route_acknowledged: true, ..Observed::default() },
            plan: Plan::default(),
            now: Time(1_000_000),
            outcome: None,
        };
        for name in ["a", "b", "c"] {
            world.add_member(name, name);
        }
        world
    }

    /// With every copy started.
    pub fn running(spec: Value) -> Self {
        let mut world = Self::new(spec);
        world.settle();
        for member in world.plan.copies.keys().cloned().collect::<Vec<_>>() {
            world.start(&member);
        }
        world
    }

    pub fn add_member(&mut self, name: &str, region: &str) {
        let labels = BTreeMap::from([("topology.kubernetes.io/region".to_owned(), region.to_owned())]);
        self.members.insert(name, Member { labels, presence: Presence::Live });
    }

    /// Plans until nothing changes, as the control plane does.
    pub fn settle(&mut self) -> &mut Self {
        for _ in 0..8 {
            let desired = Desired { spec: &self.spec, revision: self.revision, deleting: self.deleting };
            let outcome = plan(desired, &self.plan, &self.members, &self.observed, self.now);
            let is_still = outcome.plan == self.plan;
            self.plan = outcome.plan.clone();
            self.observed.copies.retain(|member, _| outcome.plan.copies.contains_key(member));
            self.outcome = Some(outcome);
            if is_still {
                return self;
            }
        }
        panic!("the plan does not come to rest: {:#?}", self.plan);
    }

    pub fn seen(&mut self, member: &str) -> &mut ObservedCopy {
        self.observed.copies.entry(member.to_owned()).or_default()
    }

    /// Ray has come to run what the plan says.
    pub fn start(&mut self, member: &str) -> &mut Self {
        let PlannedCopy { revision, capacity_percent, .. } = self.plan.copies[member];
        let (serving, address) = (capacity_percent > 0, Some(format!("http://{member}:1")));
        self.seen(member).report =
            Some(Report { revision, capacity_percent, settled: true, serving, address, ..Report::default() });
        self.seen(member).probes = if serving { vec![probe(true, Some(true), true)] } else { Vec::new() };
        self.settle()
    }

    pub fn set_presence(&mut self, name: &str, presence: Presence) {
        let member = self.members.get(name).expect("a known member").clone();
        self.members.insert(name, Member { presence, ..member });
    }

    pub fn silence(&mut self, member: &str) -> &mut Self {
        self.set_presence(member, Presence::Silent { since: self.now });
        self.settle()
    }

    fn set_answers(&mut self, member: &str, answers: bool) {
        self.seen(member).probes.iter_mut().for_each(|probe| probe.answers = Some(answers));
    }

    pub fn fail_probes(&mut self, member: &str) -> &mut Self {
        self.set_answers(member, false);
        self.settle()
    }

    pub fn kill(&mut self, member: &str) -> &mut Self {
        self.fail_probes(member).silence(member)
    }

    pub fn revive(&mut self, member: &str) -> &mut Self {
        self.set_presence(member, Presence::Live);
        self.set_answers(member, true);
        self.settle()
    }

    pub fn confirm_removal(&mut self, member: &str) -> &mut Self {
        self.seen(member).report = Some(Report { gone: true, ..Report::default() });
        self.settle()
    }

    /// Plans only when the planner has asked for it, so that a forgotten timer fails a test.
    pub fn wait(&mut self, seconds: u64) -> &mut Self {
        let end = self.now + Duration::from_secs(seconds);
        while let Some(at) = self.outcome().replan_at.filter(|at| *at <= end) {
            self.now = at;
            self.settle();
        }
        self.now = end;
        self
    }

    pub fn outcome(&self) -> &Outcome {
        self.outcome.as_ref().expect("it has been planned")
    }

    /// Each copy as `MEMBER ROLE VERDICT CAPACITY/WEIGHT`.
    #[track_caller]
    pub fn expect(&mut self, expected: &[&str]) -> &mut Self {
        let describe = |(member, copy): (&String, &PlannedCopy)| {
            let role = if copy.removing { "removing" } else { copy.role.as_str() };
            format!("{member} {role} {:?} {}/{}", self.outcome().verdicts[member], copy.capacity_percent, copy.weight)
        };
        assert_eq!(self.plan.copies.iter().map(describe).collect::<Vec<_>>(), expected);
        self
    }
}
