//! Gateway replicas: whether each is there, which route table it holds, and where it still has requests in flight.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use rayfleet_planner::Time;
use rayfleet_proto::GatewayReplica;
use rayfleet_resources::names::{MemberName, ObjectKey};

use crate::{
    convert::timestamp,
    error::{Error, Result},
    store::{Generation, records::GatewayRecord},
};

/// After this a replica's probes no longer count.
const SILENT_AFTER: Duration = Duration::from_secs(3);
/// Until then a replica may still route by an old table, so drains wait for it.
const FORGET_AFTER: Duration = Duration::from_secs(10 * 60);

/// By the replica's id.
#[derive(Clone)]
pub struct Gateways(BTreeMap<Arc<str>, Gateway>);

#[derive(Clone, Default)]
struct Gateway {
    record: GatewayRecord,
    session: Option<u64>,
    last_heartbeat: Time,
    is_silent: bool,
    acknowledged: Generation,
    /// The copies that should get no traffic, on which it still has requests in flight.
    draining: BTreeSet<(ObjectKey, MemberName)>,
    /// The member that it runs in, or empty.
    hosted_in: String,
}

impl Gateway {
    fn label(&self, id: &str) -> String {
        match &*self.record.replica {
            "" => format!("{} ({id:.12})", self.record.name),
            replica => format!("{}/{replica} ({id:.12})", self.record.name),
        }
    }

    fn has_expired(&self, now: Time) -> bool {
        now >= self.last_heartbeat + FORGET_AFTER
    }
}

impl Gateways {
    pub fn new(records: BTreeMap<String, GatewayRecord>, now: Time) -> Self {
        let stored = |record| Gateway {
            record,
            last_heartbeat: now,
            ..Gateway::default()
        };
        Self(
            records
                .into_iter()
                .map(|(id, record)| (id.into(), stored(record)))
                .collect(),
        )
    }

    pub fn contains(&self, id: &str) -> bool {
        self.0.contains_key(id)
    }

    pub fn record(&self, id: &str) -> Option<&GatewayRecord> {
        self.0.get(id).map(|gateway| &gateway.record)
    }

    /// The first few replicas that do not route by this generation yet.
    pub fn behind(&self, generation: Generation) -> Vec<String> {
        let behind = self.0.iter().filter(|(_, gateway)| gateway.acknowledged < generation);
        behind.take(3).map(|(id, gateway)| gateway.label(id)).collect()
    }

    /// `newest` is the generation of the latest change of a route.
    pub fn describe(&self, newest: Generation) -> impl Iterator<Item = GatewayReplica> {
        self.0.iter().map(move |(id, gateway)| {
            let state = if gateway.is_silent || gateway.session.is_none() {
                "Silent"
            } else if gateway.acknowledged < newest {
                "Behind"
            } else {
                "Ready"
            };
            GatewayReplica {
                name: gateway.record.name.clone(),
                replica: gateway.record.replica.clone(),
                id: id.to_string(),
                state: state.to_owned(),
                last_heartbeat_time: gateway.session.map(|_| timestamp(gateway.last_heartbeat)),
                version: gateway.record.version.clone(),
                hosted_in: gateway.hosted_in.clone(),
                tunnel_address: String::new(),
            }
        })
    }

    pub fn is_live(&self, id: &str) -> bool {
        self.0.get(id).is_some_and(|gateway| !gateway.is_silent)
    }

    pub fn live_count(&self) -> u32 {
        self.live().count().try_into().unwrap_or(u32::MAX)
    }

    fn live(&self) -> impl Iterator<Item = &Gateway> {
        self.0.values().filter(|gateway| !gateway.is_silent)
    }

    /// Whether every replica, silent or not, routes by this generation or a later one.
    pub fn is_in_force(&self, generation: Generation) -> bool {
        self.0.values().all(|gateway| gateway.acknowledged >= generation)
    }

    pub fn have_requests_on(&self, key: &ObjectKey, member: &MemberName) -> bool {
        let mut draining = self
            .0
            .values()
            .map(|gateway| &gateway.draining)
            .filter(|copies| !copies.is_empty());
        draining.any(|copies| copies.contains(&(key.clone(), member.clone())))
    }

    /// The member that all live replicas run in, if there is just one.
    pub fn only_host(&self) -> Option<&str> {
        let host = &self.live().next()?.hosted_in;
        let is_shared = !host.is_empty() && self.live().all(|gateway| gateway.hosted_in == *host);
        is_shared.then_some(host)
    }

    pub fn open_session(&mut self, id: Arc<str>, record: GatewayRecord, session: u64, now: Time) {
        let gateway = self.0.entry(id).or_default();
        gateway.record = record;
        gateway.session = Some(session);
        gateway.last_heartbeat = now;
    }

    pub fn heartbeat(&mut self, id: &str, session: u64, held: Generation, hosted_in: String, now: Time) -> Result<()> {
        match self.0.get_mut(id) {
            Some(gateway) if gateway.session == Some(session) => {
                gateway.last_heartbeat = now;
                gateway.acknowledged = held;
                gateway.hosted_in = hosted_in;
                Ok(())
            }
            _ => Err(Error::Conflict(
                "a newer stream of this gateway replica has begun".into(),
            )),
        }
    }

    /// Returns the services for which this changes anything.
    pub fn set_draining(&mut self, id: &str, draining: BTreeSet<(ObjectKey, MemberName)>) -> Vec<ObjectKey> {
        let Some(gateway) = self.0.get_mut(id) else {
            return Vec::new();
        };
        let changed = gateway
            .draining
            .symmetric_difference(&draining)
            .map(|(key, _)| key.clone())
            .collect();
        gateway.draining = draining;
        changed
    }

    /// For time in which no heartbeat could have been heard. A replica that was silent before stays so.
    pub fn reset_grace_periods(&mut self, now: Time) {
        for gateway in self.0.values_mut().filter(|gateway| !gateway.is_silent) {
            gateway.last_heartbeat = now;
        }
    }

    /// Returns the ids of the replicas that have fallen silent, or have come back.
    pub fn check_liveness(&mut self, now: Time) -> Vec<Arc<str>> {
        let mut changed = Vec::new();
        for (id, gateway) in &mut self.0 {
            let is_silent = now >= gateway.last_heartbeat + SILENT_AFTER;
            if gateway.is_silent != is_silent {
                tracing::info!(
                    gateway = gateway.label(id),
                    is_silent,
                    "a gateway replica's state changed"
                );
                gateway.is_silent = is_silent;
                changed.push(id.clone());
            }
        }
        changed
    }

    pub fn has_expired(&self, now: Time) -> bool {
        self.0.values().any(|gateway| gateway.has_expired(now))
    }

    pub fn expired(&self, now: Time) -> Vec<Arc<str>> {
        let mut ids = Vec::new();
        for (id, gateway) in self.0.iter().filter(|(_, gateway)| gateway.has_expired(now)) {
            tracing::warn!(
                gateway = gateway.label(id),
                "forgetting a replica that has been away for {FORGET_AFTER:?}"
            );
            ids.push(id.clone());
        }
        ids
    }

    /// Returns whether there was such a replica.
    pub fn remove(&mut self, id: &str) -> bool {
        self.0.remove(id).is_some()
    }
}
