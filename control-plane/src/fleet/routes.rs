//! What gateways are told.

use std::mem;

use rayfleet_planner::{Members, Tier};
use rayfleet_proto as proto;
use rayfleet_resources::{
    fleet::{Failover, REGION_LABEL, Retry, Traffic},
    names::ObjectKey,
};

use super::{Coordinator, Traced, hosts, service::Service, service_ref};

pub fn empty_route(key: &ObjectKey, traffic: &Traffic, failover: &Failover) -> proto::Route {
    proto::Route {
        service: service_ref(key),
        hosts: vec![format!("{}.{}", key.name, key.namespace)],
        retry_always: traffic.retry == Retry::Always,
        hold_millis: traffic.hold.millis(),
        silence_millis: failover.member_after.millis(),
        ..proto::Route::default()
    }
}

impl Service {
    pub fn route(&self, key: &ObjectKey, members: &Members) -> proto::Route {
        let spec = &self.record.spec;
        let backends = self.plan.copies.iter().filter_map(|(member, copy)| {
            let (address, tier, wake_address) = match (copy.route(), copy.sleeper()) {
                (Some((address, Tier::Primary)), _) => (address, proto::Tier::Primary, ""),
                (Some((address, Tier::Standby)), _) => (address, proto::Tier::Standby, ""),
                (Some((address, Tier::LastResort)), _) => (address, proto::Tier::LastResort, ""),
                (None, sleeper) => sleeper.map(|(address, agent)| (address, proto::Tier::Asleep, agent))?,
            };
            Some(proto::Backend {
                member: member.clone(),
                address: address.to_owned(),
                tier: tier.into(),
                weight: copy.weight,
                grpc_address: copy.grpc_address.clone().unwrap_or_default(),
                region: members.get(member).and_then(|it| it.labels.get(REGION_LABEL)).cloned().unwrap_or_default(),
                wake_address: wake_address.to_owned(),
                doubted: tier == proto::Tier::LastResort && !copy.fit,
            })
        });
        let is_shifting = self.plan.copies.values().any(|copy| copy.relocation.is_some() && copy.weight > 0);
        proto::Route {
            hosts: hosts::claimed_by(key, &self.record),
            backends: backends.collect(),
            binding_weights: is_shifting || !spec.placement.weights.is_empty(),
            ..empty_route(key, &spec.traffic, &spec.failover)
        }
    }
}

impl Coordinator {
    pub(super) fn post_routes(&mut self, keys: Vec<ObjectKey>) {
        let generation = self.writer.latest_revision();
        let latest = |key| self.services.get(key).map(|service| service.trace.latest.clone()).unwrap_or_default();
        let routes: Vec<_> = keys
            .iter()
            .map(|key| (key.clone(), self.route(key).map(|value| Traced { value, traceparent: latest(key) })))
            .collect();
        for key in self.routes.post(generation, routes) {
            if let Some(service) = self.services.get_mut(&key) {
                self.agenda
                    .waiting_for_gateways
                    .remove(&(mem::replace(&mut service.route_generation, generation), key.clone()));
                self.agenda.stale.extend([key]);
            }
        }
    }

    pub(super) fn route(&self, key: &ObjectKey) -> Option<proto::Route> {
        let (planned, inherited) = (self.services.get(key), self.inherited.get(key));
        if self.damaged.contains_key(key) {
            let known =
                inherited.cloned().unwrap_or_else(|| empty_route(key, &Default::default(), &Default::default()));
            return Some(proto::Route { uncertain: true, ..known });
        }
        let Some(service) = planned.filter(|_| self.review.is_none() || inherited.is_none()) else {
            return inherited.cloned();
        };
        let mut route = service.route(key, &self.view.members);
        let is_newer =
            |other: &ObjectKey| other != key && (self.review.is_some() || !self.services.contains_key(other));
        route.hosts.retain(|host| !self.inherited.iter().any(|(other, it)| it.hosts.contains(host) && is_newer(other)));
        for backend in inherited.iter().flat_map(|route| &route.backends) {
            if route.backends.iter().all(|known| known.member != backend.member) {
                route
                    .backends
                    .push(proto::Backend { tier: backend.tier().max(proto::Tier::Standby).into(), ..backend.clone() });
            }
        }
        Some(route)
    }
}
