//! What is observed of one service's copies. None of it is stored.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::Arc,
};

use rayfleet_planner::{
    NewClusterProbes, Observed, ObservedCopy, Outcome, Plan, Probe, Refusal, ResponseCounts, Saturation, Time,
};
use rayfleet_proto::{self as proto, AnswerCount, Continuation, DependencyReport, ProbeResult};
use rayfleet_resources::{
    names::{MemberName, ObjectKey, RevisionNumber},
    ray::Dependency,
};

use super::{report::CopyReport, request_tally::RequestTally};
use crate::traffic::Gateways;

#[derive(Clone, Default)]
pub struct Observations {
    /// The latest from each member that has a copy.
    pub reports: BTreeMap<MemberName, Arc<CopyReport>>,
    probes: Vec<ProbeOfCopy>,
    /// Whether each object that a member was asked to look for is there.
    dependencies: BTreeMap<MemberName, BTreeMap<Dependency, bool>>,
    /// What each copy has answered on the revision that is being tried, or as a drill's stand-in.
    responses: BTreeMap<MemberName, ResponseCounts>,
    baseline: ResponseCounts,
    last_request: Option<Time>,
    pub requests: RequestTally,
    /// Only for the copies that have been saturated.
    saturation: BTreeMap<MemberName, Saturation>,
    simulated_replacement: Option<Result<MemberName, Refusal>>,
    growth_refusals: BTreeMap<MemberName, Refusal>,
}

#[derive(Clone)]
struct ProbeOfCopy {
    /// The id of the gateway replica that probes. `None` stands for the control plane itself.
    gateway: Option<Arc<str>>,
    member: MemberName,
    address: String,
    answers: Option<bool>,
    ever_answered: bool,
    fails_requests: bool,
    next_answers: bool,
    new_cluster: NewClusterProbes,
    engine: Option<(RevisionNumber, Continuation)>,
}

impl Observations {
    /// All but the gateways' acknowledgements, which are no observations of a copy.
    pub fn for_planner(&self, key: &ObjectKey, plan: &Plan, gateways: &Gateways) -> Observed {
        let copies = plan.copies.iter().map(|(member, copy)| {
            let current = self
                .probes
                .iter()
                .filter(|probe| probe.member == *member && Some(probe.address.as_str()) == copy.serving_address())
                .filter(|probe| probe.gateway.as_ref().is_none_or(|id| gateways.is_live(id)));
            let new_cluster = NewClusterProbes {
                is_missed: current.clone().any(|probe| probe.new_cluster.is_missed),
                fails_requests: current.clone().any(|probe| probe.new_cluster.fails_requests),
            };
            let probes = current.map(|probe| Probe {
                by_gateway: probe.gateway.is_some(),
                answers: probe.answers,
                ever_answered: probe.ever_answered,
                fails_requests: probe.fails_requests,
            });
            let observed = ObservedCopy {
                report: self.reports.get(member).map(|copy| copy.report.clone()),
                probes: probes.collect(),
                has_requests: gateways.have_requests_on(key, member),
                responses: self.responses.get(member).copied().unwrap_or_default(),
                saturation: self.saturation.get(member).copied().unwrap_or_default(),
                new_cluster,
            };
            (member.clone(), observed)
        });
        Observed {
            copies: copies.collect(),
            route_acknowledged: false,
            awaited_gateways: Vec::new(),
            dependencies: self.dependencies.clone(),
            baseline: self.baseline,
            last_request: self.last_request,
            requests_in_drill: self.requests.in_drill,
            requests_in_failover: self.requests.in_failover,
            simulated_replacement: self.simulated_replacement.clone(),
            growth_refusals: self.growth_refusals.clone(),
        }
    }

    /// A gateway's results stay when it reconnects, until it sends new ones. A copy could otherwise seem unprobed.
    pub fn record_gateway_probe(&mut self, id: &Arc<str>, member: MemberName, result: ProbeResult) {
        self.probes
            .retain(|probe| probe.gateway.as_ref() != Some(id) || probe.member != member);
        self.probes.push(ProbeOfCopy {
            gateway: Some(id.clone()),
            member,
            engine: Some((RevisionNumber(result.revision), result.continuation())),
            address: result.address,
            answers: Some(result.answering),
            ever_answered: result.ever_answered,
            fails_requests: result.fails_requests,
            next_answers: result.next_answering,
            new_cluster: NewClusterProbes {
                is_missed: result.answering && !result.new_cluster_answering,
                fails_requests: result.new_cluster_fails_requests,
            },
        });
    }

    /// Whether some gateway reaches the copy at its next address, and so does each that has reached the present one. A
    /// silent gateway counts too, since it may still be serving.
    pub fn is_next_address_reached(&self, member: &MemberName) -> bool {
        let of_gateways = || {
            let own = self.probes.iter().filter(|probe| probe.member == *member);
            own.filter(|probe| probe.gateway.is_some())
        };
        of_gateways().any(|probe| probe.next_answers)
            && of_gateways().all(|probe| probe.next_answers || !probe.ever_answered)
    }

    /// Whether some gateway has found this of the revision's engine.
    pub fn has_found(&self, revision: RevisionNumber, continuation: Continuation) -> bool {
        self.probes
            .iter()
            .any(|probe| probe.engine == Some((revision, continuation)))
    }

    pub fn is_probed_by(&self, gateway: &str) -> bool {
        self.probes
            .iter()
            .any(|probe| probe.gateway.as_deref() == Some(gateway))
    }

    pub fn forget_gateway(&mut self, gateway: &str) {
        self.probes.retain(|probe| probe.gateway.as_deref() != Some(gateway));
    }

    /// Sets the addresses that the control plane itself probes. Returns whether they have changed.
    pub fn set_probe_targets(&mut self, targets: &BTreeMap<MemberName, String>) -> bool {
        let before = self.probes.len();
        self.probes
            .retain(|probe| probe.gateway.is_some() || targets.get(&probe.member) == Some(&probe.address));
        let kept = self.probes.len();
        for (member, address) in targets {
            if self.own_probe(member).is_none() {
                self.probes.push(ProbeOfCopy {
                    gateway: None,
                    member: member.clone(),
                    address: address.clone(),
                    answers: None,
                    ever_answered: false,
                    fails_requests: false,
                    next_answers: false,
                    new_cluster: NewClusterProbes::default(),
                    engine: None,
                });
            }
        }
        kept != before || kept != self.probes.len()
    }

    fn own_probe(&mut self, member: &MemberName) -> Option<&mut ProbeOfCopy> {
        self.probes
            .iter_mut()
            .find(|probe| probe.gateway.is_none() && probe.member == *member)
    }

    pub fn record_own_probe(&mut self, member: &MemberName, answers: Option<bool>, ever_answered: bool) {
        if let Some(probe) = self.own_probe(member) {
            probe.answers = answers;
            probe.ever_answered = ever_answered;
        }
    }

    pub fn record_dependencies(&mut self, member: &MemberName, report: DependencyReport, asked: &BTreeSet<Dependency>) {
        let mut reported = BTreeMap::new();
        for (objects, is_present) in [(report.present, true), (report.missing, false)] {
            for proto::Dependency {
                kind,
                name,
                key,
                provider,
            } in objects
            {
                let key = Some(key).filter(|key| !key.is_empty());
                let provider = provider.parse().ok();
                reported.insert(
                    Dependency {
                        kind,
                        name,
                        key,
                        provider,
                    },
                    is_present,
                );
            }
        }
        let found = self.dependencies.entry(member.clone()).or_default();
        for dependency in asked {
            if let Some(is_present) = reported.get(dependency) {
                found.insert(dependency.clone(), *is_present);
            }
        }
    }

    /// Returns whether a rollout or a drill may depend on it.
    pub fn record_responses(&mut self, member: MemberName, count: &AnswerCount, plan: &Plan, now: Time) -> bool {
        self.last_request = Some(now);
        let drill = plan.failovers.running_drill();
        let is_watched = drill.is_some() || plan.copies.values().any(|copy| copy.baking_since().is_some());
        let revision = RevisionNumber(count.revision);
        let is_current = plan.copies.get(&member).is_some_and(|copy| copy.revision == revision);
        let is_disrupted = self.reports.get(&member).is_some_and(|copy| copy.report.is_disrupted);
        if !is_current || is_disrupted {
            return is_watched;
        }
        let counts = ResponseCounts {
            total: count.answers,
            errors: count.errors,
            not_found: count.not_found,
            timed: count.timed,
            typical_millis: count.typical_millis.into(),
        };
        let stands_in = drill.is_some_and(|drill| drill.stand_ins.contains(&member));
        if plan.revisions.good == Some(revision) && !stands_in {
            self.baseline.add(counts);
            // The baseline decides what is too much for the revision that is being tried.
            return is_watched || !self.responses.is_empty();
        }
        self.responses.entry(member).or_default().add(counts);
        true
    }

    /// Returns whether the copy has only now become full.
    pub fn record_full(&mut self, member: &MemberName, now: Time) -> bool {
        self.saturation.entry(member.clone()).or_default().record_full(now)
    }

    pub fn record_report(&mut self, member: &MemberName, report: proto::CopyReport, now: Time) {
        if report.short_of_replicas || self.saturation.contains_key(member) {
            let saturation = self.saturation.entry(member.clone()).or_default();
            saturation.record_shortage(report.short_of_replicas, now);
        }
        self.reports.insert(member.clone(), Arc::new(report.into()));
    }

    pub fn has_simulation(&self) -> bool {
        self.simulated_replacement.is_some() || !self.growth_refusals.is_empty()
    }

    /// Takes the outcome of simulating the loss of an active copy's member. Returns whether it is new.
    pub fn record_simulation(
        &mut self,
        lost: &MemberName,
        replacement: Option<Result<MemberName, Refusal>>,
        growth_refusal: Option<Refusal>,
    ) -> bool {
        if self.simulated_replacement == replacement && self.growth_refusals.get(lost) == growth_refusal.as_ref() {
            return false;
        }
        self.simulated_replacement = replacement;
        match growth_refusal {
            Some(refusal) => self.growth_refusals.insert(lost.clone(), refusal),
            None => self.growth_refusals.remove(lost),
        };
        true
    }

    /// Drops what does not hold for the outcome's plan, which follows the plan `before`.
    pub fn drop_outdated(&mut self, before: &Plan, outcome: &Outcome, now: Time) {
        let after = &outcome.plan;
        self.requests.follow(&before.failovers, &after.failovers, now);
        // An operator's command may have ended the drill in between.
        if after.failovers.running_drill().is_none() {
            let is_on_good =
                |member: &MemberName| after.copies.get(member).map(|it| it.revision) == before.revisions.good;
            self.responses.retain(|member, _| !is_on_good(member));
        }
        let revision_in = |plan: &Plan, member: &str| plan.copies.get(member).map(|copy| copy.revision);
        self.responses
            .retain(|member, _| revision_in(after, member) == revision_in(before, member));
        if after.revisions.good != before.revisions.good {
            self.baseline = ResponseCounts::NONE;
            for (member, counts) in mem::take(&mut self.responses) {
                if revision_in(after, &member) == after.revisions.good {
                    self.baseline.add(counts);
                }
            }
        }
        self.dependencies.retain(|member, found| {
            let asked = outcome.checks.get(member);
            found.retain(|dependency, _| asked.is_some_and(|asked| asked.contains(dependency)));
            !found.is_empty()
        });
        self.reports.retain(|member, _| after.copies.contains_key(member));
        self.saturation.retain(|member, _| after.copies.contains_key(member));
        self.growth_refusals
            .retain(|member, _| after.copies.get(member).is_some_and(|copy| copy.is_active()));
        self.probes.retain(|probe| {
            probe.gateway.is_none()
                || after
                    .copies
                    .get(&probe.member)
                    .is_some_and(|copy| copy.is_probed_by_gateways())
        });
    }
}
