//! One service in memory, and what agents and gateways are told about it.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use rayfleet_planner::{Plan, PlannedCopy, Tier, Time};
use rayfleet_probe::Prober;
use rayfleet_proto::{self as proto, instruction::Action};
use rayfleet_resources::{fleet::Retry, names::ObjectKey};

use super::service_ref;
use crate::store::{
    Revision, Snapshot,
    records::{RevisionRecord, ServiceRecord},
};

pub struct Service {
    pub record: ServiceRecord,
    /// The current revision, and every earlier one that a copy still runs.
    pub revisions: BTreeMap<u32, RevisionRecord>,
    pub plan: Plan,
    /// The latest from each member that has a copy.
    pub reports: BTreeMap<String, proto::CopyReport>,
    /// The control plane's own probes, by member, with the address that each is of.
    pub probers: BTreeMap<String, (String, Prober)>,
    /// A gateway that has acknowledged this generation holds the current route.
    pub route_generation: Revision,
    pub replan_at: Option<Time>,
}

pub fn revision_id(key: &ObjectKey, number: u32) -> String {
    format!("{key}/{number}")
}

impl Service {
    pub fn new(record: ServiceRecord) -> Self {
        Self {
            record,
            revisions: BTreeMap::new(),
            plan: Plan::default(),
            reports: BTreeMap::new(),
            probers: BTreeMap::new(),
            route_generation: 0,
            replan_at: None,
        }
    }

    pub fn load_all(stored: &Snapshot) -> Result<BTreeMap<ObjectKey, Self>> {
        let mut plans = stored.records::<Plan>()?;
        let mut revisions = stored.records::<RevisionRecord>()?;
        let mut services = BTreeMap::new();
        for (id, record) in stored.records::<ServiceRecord>()? {
            let (namespace, name) = id.split_once('/').with_context(|| format!("the store has a service {id:?}"))?;
            let key = ObjectKey::new(namespace, name);
            let mut service = Self::new(record);
            service.plan = plans.remove(&id).unwrap_or_default();
            let prefix = format!("{id}/");
            let own = revisions.extract_if(prefix.clone()..format!("{id}0"), |_, _| true);
            service.revisions =
                own.filter_map(|(id, revision)| Some((id.strip_prefix(&prefix)?.parse().ok()?, revision))).collect();
            for number in service.plan.copies.values().map(|copy| copy.revision).chain([service.record.revision]) {
                ensure!(service.revisions.contains_key(&number), "the store lacks revision {number} of {key}");
            }
            services.insert(key, service);
        }
        Ok(services)
    }

    pub fn instruction(&self, key: &ObjectKey, copy: &PlannedCopy) -> Option<proto::Instruction> {
        let action = if copy.removing {
            Action::Remove(proto::Removal {})
        } else {
            let revision = self.revisions.get(&copy.revision)?;
            let config_maps = revision.config_maps.iter().cloned();
            Action::Run(proto::Assignment {
                revision: copy.revision,
                ray_service: revision.ray_service.to_string(),
                config_maps: config_maps.map(|map| proto::ConfigMap { name: map.name, data: map.data }).collect(),
                capacity_percent: copy.capacity_percent,
                labels: self.record.labels.clone(),
                annotations: self.record.spec.copy_annotations(&self.record.annotations),
                adopt: self.record.adopt,
            })
        };
        Some(proto::Instruction { service: service_ref(key), action: Some(action) })
    }

    pub fn route(&self, key: &ObjectKey) -> proto::Route {
        let spec = &self.record.spec;
        let backends = self.plan.copies.iter().filter_map(|(member, copy)| {
            let (address, tier) = copy.route()?;
            let tier = match tier {
                Tier::Primary => proto::Tier::Primary,
                Tier::Standby => proto::Tier::Standby,
                Tier::LastResort => proto::Tier::LastResort,
            };
            let (member, address) = (member.clone(), address.to_owned());
            Some(proto::Backend { member, address, tier: tier.into(), weight: copy.weight })
        });
        proto::Route {
            service: service_ref(key),
            // A service that is being deleted gives up its hosts at once, so that another can claim them.
            hosts: if self.record.deleted.is_some() { Vec::new() } else { spec.hosts(key) },
            backends: backends.collect(),
            retry_always: spec.traffic.retry == Retry::Always,
            hold_millis: spec.traffic.hold.millis(),
            silence_millis: spec.failover.member_after.millis(),
        }
    }
}
