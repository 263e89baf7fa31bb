//! What the simulation has delivered to the core in this term. The checker goes by this, not by what the core has kept.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use rayfleet_control_plane::core::Observation;
use rayfleet_planner::{Plan, Probe, Time};
use rayfleet_proto::{CopyRef, CopyReport, ServiceRef, SessionRequest, StreamRoutesRequest};

use crate::{service::index_of, store::Store};

pub const MEMBER_SILENT_AFTER: Duration = Duration::from_millis(2500);
const GATEWAY_SILENT_AFTER: Duration = Duration::from_secs(3);

/// A service and a member.
pub type CopyKey = (usize, String);

#[derive(Default)]
pub struct Delivered {
    /// The last of each member.
    pub heartbeats: BTreeMap<String, Time>,
    /// When the term began, or a member last came back from silence.
    pub last_arrival: Time,
    pub reports: BTreeMap<CopyKey, CopyReport>,
    /// Whether the last answer found every dependency.
    pub dependencies: BTreeMap<CopyKey, bool>,
    /// The copies that have answered with errors since they got their revision.
    pub errors: BTreeSet<CopyKey>,
    /// The results of the control plane's probers that still run.
    pub own_probes: BTreeMap<CopyKey, Probe>,
    gateway_probes: BTreeMap<CopyKey, Probe>,
    gateway_heartbeat: Time,
    sessions: BTreeMap<String, u64>,
}

fn copy_key(service: Option<&ServiceRef>, member: &str) -> CopyKey {
    (
        index_of(&service.expect("a message names its service").name),
        member.to_owned(),
    )
}

fn key_of(copy: Option<&CopyRef>) -> CopyKey {
    let copy = copy.expect("a message names its copy");
    copy_key(copy.service.as_ref(), &copy.member)
}

fn is_routed(plan: &Plan, member: &str) -> bool {
    plan.copies.get(member).is_some_and(|copy| copy.route().is_some())
}

impl Delivered {
    pub fn new(now: Time) -> Self {
        Self {
            last_arrival: now,
            ..Self::default()
        }
    }

    pub fn record(&mut self, observation: &Observation, store: &Store, now: Time) {
        match observation {
            Observation::Agent {
                member,
                session,
                message,
            } => self.record_agent(member, session.0, message, now),
            Observation::Gateway { message, .. } => self.record_gateway(message, store, now),
            Observation::Probe {
                service,
                member,
                answers,
                ever_answered,
            } => {
                let probe = Probe {
                    by_gateway: false,
                    answers: *answers,
                    ever_answered: *ever_answered,
                    fails_requests: false,
                };
                self.own_probes
                    .insert((index_of(&service.name), member.to_string()), probe);
            }
            Observation::Tick | Observation::Stalled => {}
        }
    }

    fn record_agent(&mut self, member: &str, session: u64, message: &SessionRequest, now: Time) {
        if self
            .heartbeats
            .insert(member.to_owned(), now)
            .is_none_or(|last| last + MEMBER_SILENT_AFTER <= now)
        {
            self.last_arrival = now;
        }
        if self.sessions.insert(member.to_owned(), session) != Some(session) {
            self.reports.retain(|(_, reporter), _| reporter != member);
        }
        for report in &message.copies {
            self.reports
                .insert(copy_key(report.service.as_ref(), member), report.clone());
        }
        for report in &message.dependencies {
            self.dependencies
                .insert(copy_key(report.service.as_ref(), member), report.missing.is_empty());
        }
    }

    fn record_gateway(&mut self, message: &StreamRoutesRequest, store: &Store, now: Time) {
        self.gateway_heartbeat = now;
        for result in &message.probes {
            let (service, member) = key_of(result.copy.as_ref());
            if is_routed(&store.services[service].plan, &member) {
                let probe = Probe {
                    by_gateway: true,
                    answers: Some(result.answering),
                    ever_answered: result.ever_answered,
                    fails_requests: result.fails_requests,
                };
                self.gateway_probes.insert((service, member), probe);
            }
        }
        let failing = message.answers.iter().filter(|count| count.errors > 0);
        self.errors.extend(failing.map(|count| key_of(count.copy.as_ref())));
    }

    /// A gateway's probe says nothing once its copy has left the table, and nor do the errors of an earlier revision.
    pub fn drop_outdated(&mut self, service: usize, before: &Plan, after: &Plan) {
        self.gateway_probes
            .retain(|(other, member), _| *other != service || is_routed(after, member));
        let revision_in = |plan: &Plan, member: &str| plan.copies.get(member).map(|copy| copy.revision);
        self.errors
            .retain(|(other, member)| *other != service || revision_in(before, member) == revision_in(after, member));
    }

    /// The results of the probers that can be heard.
    pub fn probes(&self, copy: &CopyKey, now: Time) -> Vec<Probe> {
        let mut probes = Vec::from_iter(self.own_probes.get(copy).copied());
        if now < self.gateway_heartbeat + GATEWAY_SILENT_AFTER {
            probes.extend(self.gateway_probes.get(copy));
        }
        probes
    }
}
