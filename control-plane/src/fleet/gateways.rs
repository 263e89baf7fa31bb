//! Gateway replicas: which route table each holds, and what its probes find.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use rayfleet_planner::{Probe, Tally, Time};
use rayfleet_proto::{CopyRef, Position, ProbeResult, StreamRoutesRequest};
use rayfleet_resources::names::ObjectKey;
use tonic::Status;

use super::{Coordinator, service_key};
use crate::{
    clock,
    store::{self, Changes, Revision, records::GatewayRecord},
};

/// After this its probes no longer count.
const SILENT_AFTER: Duration = Duration::from_secs(3);
/// Until then it may still route by an old table, so drains wait for it.
const FORGET_AFTER: Duration = Duration::from_secs(10 * 60);

/// By the id of the replica's key.
pub struct Gateways(BTreeMap<String, Gateway>);

#[derive(Default)]
struct Gateway {
    name: String,
    /// Counts up, so that the messages of an earlier stream can be told apart.
    stream: u64,
    last_heard: Time,
    acknowledged: Revision,
    /// By service, then member.
    probes: BTreeMap<ObjectKey, BTreeMap<String, Box<ProbeResult>>>,
    is_silent: bool,
    draining: BTreeSet<(ObjectKey, String)>,
    hosted_in: String,
}

fn copy_key(copy: &CopyRef) -> Option<(ObjectKey, String)> {
    Some((service_key(copy.service.as_ref())?, copy.member.clone()))
}

impl Gateways {
    pub fn new(records: BTreeMap<String, GatewayRecord>, now: Time) -> Self {
        let known = |GatewayRecord { name }| Gateway { name, last_heard: now, ..Gateway::default() };
        Self(records.into_iter().map(|(id, record)| (id, known(record))).collect())
    }

    /// For time in which no heartbeat could have been heard.
    pub fn excuse_silence(&mut self, now: Time) {
        self.0.values_mut().filter(|gateway| !gateway.is_silent).for_each(|gateway| gateway.last_heard = now);
    }

    pub fn knows(&self, id: &str) -> bool {
        self.0.contains_key(id)
    }

    pub fn all_acknowledged(&self, generation: Revision) -> bool {
        self.0.values().all(|gateway| gateway.acknowledged >= generation)
    }

    pub fn have_requests_on(&self, key: &ObjectKey, member: &str) -> bool {
        let copy = (key.clone(), member.to_owned());
        self.0.values().any(|gateway| gateway.draining.contains(&copy))
    }

    pub fn probes_of(&self, key: &ObjectKey, member: &str, address: Option<&str>) -> Vec<Probe> {
        (self.0.values().filter(|gateway| !gateway.is_silent))
            .filter_map(|gateway| gateway.probes.get(key)?.get(member))
            .filter(|result| Some(result.address.as_str()) == address)
            .map(|result| Probe {
                by_gateway: true,
                answers: Some(result.answering),
                ever_answered: result.ever_answered,
            })
            .collect()
    }

    /// Drops the results for copies that are no longer routed, and so no longer probed.
    pub fn keep_probes(&mut self, key: &ObjectKey, is_routed: impl Fn(&str) -> bool) {
        for gateway in self.0.values_mut() {
            if let Some(results) = gateway.probes.get_mut(key) {
                results.retain(|member, _| is_routed(member));
                if results.is_empty() {
                    gateway.probes.remove(key);
                }
            }
        }
    }
}

impl Coordinator {
    pub fn live_gateways(&self) -> u32 {
        self.gateways.0.values().filter(|gateway| !gateway.is_silent).fold(0, |count, _| count + 1)
    }

    /// Returns the stream's number. The replica is stored first, so that no table is out there unaccounted for.
    pub async fn open_route_stream(&mut self, id: Arc<str>, name: String, position: Position) -> Result<u64, Status> {
        self.check_position(position, None).await?;
        if !self.gateways.knows(&id) {
            let mut changes = Changes::default();
            changes.put(&id, &GatewayRecord { name: name.clone() });
            self.writer.commit(changes).await?;
        }
        let gateway = self.gateways.0.entry(id.to_string()).or_default();
        // Its probe results stay until it sends new ones: without them a copy could seem to have no witness.
        (gateway.name, gateway.last_heard) = (name, clock::now());
        gateway.stream += 1;
        Ok(gateway.stream)
    }

    pub fn hear_gateway(&mut self, id: &str, stream: u64, message: StreamRoutesRequest) -> Result<(), Status> {
        let gateway = self.gateways.0.get_mut(id).filter(|gateway| gateway.stream == stream);
        let gateway = gateway.ok_or_else(|| Status::aborted("a newer stream of this gateway replica has begun"))?;
        gateway.last_heard = clock::now();
        // Results for anything but a routed copy are dropped, which also bounds what is kept.
        let planned = |(key, member): &(ObjectKey, String)| self.services.get(key)?.plan.copies.get(member);
        for result in message.probes {
            let copy = result.copy.as_ref().and_then(copy_key);
            if let Some((key, member)) = copy.filter(|copy| planned(copy).is_some_and(|copy| copy.route().is_some())) {
                gateway
                    .probes
                    .entry(key.clone())
                    .or_default()
                    .insert(member, ProbeResult { copy: None, ..result }.into());
                self.agenda.stale.extend([key]);
            }
        }
        let draining = message.draining.iter().filter_map(copy_key).filter(|copy| planned(copy).is_some()).collect();
        self.agenda.stale.extend(gateway.draining.symmetric_difference(&draining).map(|(key, _)| key.clone()));
        gateway.draining = draining;
        gateway.acknowledged = message.generation;
        gateway.hosted_in = message.hosted_in;
        self.agenda.note_acknowledgements(&self.gateways);
        for count in message.answers {
            if let Some((key, member)) = count.copy.as_ref().and_then(copy_key) {
                self.hear_answers(key, member, Tally { answers: count.answers, errors: count.errors });
            }
        }
        Ok(())
    }

    pub(super) async fn check_gateways(&mut self, now: Time) -> Result<(), store::Error> {
        for gateway in self.gateways.0.values_mut() {
            let is_silent = now >= gateway.last_heard + SILENT_AFTER;
            if std::mem::replace(&mut gateway.is_silent, is_silent) != is_silent {
                tracing::info!(gateway = gateway.name, is_silent, "a gateway replica's state changed");
                self.agenda.stale.extend(gateway.probes.keys().cloned());
            }
        }
        let mut hosts = self.gateways.0.values().filter(|gateway| !gateway.is_silent).map(|gateway| &gateway.hosted_in);
        let only_host = hosts.next().filter(|first| !first.is_empty() && hosts.all(|other| other == *first));
        if self.view.gateways_in.as_ref() != only_host {
            self.view.gateways_in = only_host.cloned();
            self.note_change_for_all();
        }
        let mut changes = Changes::default();
        for (id, gateway) in self.gateways.0.extract_if(.., |_, gateway| now >= gateway.last_heard + FORGET_AFTER) {
            tracing::warn!(gateway = gateway.name, "forgetting a replica that has been away for {FORGET_AFTER:?}");
            changes.delete::<GatewayRecord>(id);
            self.agenda.stale.extend(gateway.draining.into_iter().map(|(key, _)| key));
        }
        self.agenda.note_acknowledgements(&self.gateways);
        self.writer.commit(changes).await
    }
}
