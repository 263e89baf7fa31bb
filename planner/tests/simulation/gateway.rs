//! A gateway as it really is: its table, its probes and its requests.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use rand::{Rng, rngs::StdRng};
use rayfleet_planner::{Plan, Tier, Time};
use rayfleet_resources::names::MemberName;

/// The tier and the weight, by member.
pub type Route = BTreeMap<MemberName, (Tier, u32)>;

pub fn route_of(plan: &Plan) -> Route {
    plan.copies.iter().filter_map(|(member, copy)| Some((member.clone(), (copy.route()?.1, copy.weight)))).collect()
}

/// What it holds for one service.
#[derive(Default)]
pub struct Entry {
    pub route: Route,
    pub ever_answered: BTreeSet<MemberName>,
    /// By member: when the last request was sent there, and when every one will have ended.
    pub requests: BTreeMap<MemberName, (Time, Time)>,
}

impl Entry {
    pub fn weight(&self, member: &str) -> u32 {
        self.route.get(member).map_or(0, |(_, weight)| *weight)
    }

    pub fn has_requests(&self, member: &str, now: Time) -> bool {
        self.requests.get(member).is_some_and(|(_, end)| *end > now)
    }

    /// One second's worth, of which some outlast the drain limit.
    pub fn serve(&mut self, answers: impl Fn(&str) -> bool, now: Time, random: &mut StdRng) {
        self.ever_answered.retain(|member| self.route.contains_key(member));
        self.requests.retain(|member, _| answers(member));
        for (member, (_, weight)) in self.route.iter().filter(|(member, _)| answers(member)) {
            self.ever_answered.insert(member.clone());
            if *weight > 0 {
                let end = now + Duration::from_secs(if random.random_bool(0.03) { 30 } else { 2 });
                let (last, all_ended) = self.requests.entry(member.clone()).or_default();
                (*last, *all_ended) = (now, end.max(*all_ended));
            }
        }
    }
}
