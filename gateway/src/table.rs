//! The route table, which requests read and the control plane changes.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    mem,
    sync::{Arc, Weak},
};

use parking_lot::{Mutex, RwLock};
use rayfleet_probe::Dialer;
use rayfleet_proto::{self as proto, AnswerCount, CopyRef, ProbeResult, ServiceRef, StreamRoutesResponse, Tier};
use tokio::sync::Notify;

use crate::{
    route::{Backend, Route, Service},
    upstream::{Place, Upstream},
};

pub struct Table {
    dialer: Dialer,
    /// Nothing until a table has been received or read from disk.
    contents: RwLock<Option<Contents>>,
    unreported: Arc<Unreported>,
    /// Copies that have left the table. Each lives on for as long as a request uses it.
    retired: Mutex<Vec<(CopyRef, Weak<Upstream>)>>,
}

#[derive(Default)]
struct Contents {
    services: BTreeMap<ServiceRef, Arc<Service>>,
    hosts: HashMap<String, Arc<Service>>,
}

/// The services whose probes have found something that the control plane has not been told.
#[derive(Default)]
struct Unreported {
    services: Mutex<BTreeSet<ServiceRef>>,
    added: Notify,
}

impl Unreported {
    fn add(&self, service: &ServiceRef) {
        self.services.lock().insert(service.clone());
        self.added.notify_one();
    }
}

fn copy_ref(service: &ServiceRef, backend: &Backend) -> CopyRef {
    CopyRef { service: Some(service.clone()), member: backend.member.clone() }
}

fn place(backend: &proto::Backend) -> Option<Place> {
    let wake_address = if backend.tier() == Tier::Asleep { Some(backend.wake_address.parse().ok()?) } else { None };
    Some(Place {
        address: backend.address.parse().ok()?,
        grpc_address: backend.grpc_address.parse().ok(),
        wake_address,
    })
}

impl Table {
    pub fn new(dialer: Dialer) -> Self {
        Self { dialer, contents: RwLock::default(), unreported: Arc::default(), retired: Mutex::default() }
    }

    pub fn is_loaded(&self) -> bool {
        self.contents.read().is_some()
    }

    pub fn find(&self, host: &str) -> Option<Arc<Service>> {
        self.contents.read().as_ref()?.hosts.get(host).cloned()
    }

    pub fn services(&self) -> BTreeMap<ServiceRef, Arc<Service>> {
        self.contents.read().as_ref().map(|contents| contents.services.clone()).unwrap_or_default()
    }

    pub fn routes(&self) -> Vec<proto::Route> {
        let contents = self.contents.read();
        contents
            .iter()
            .flat_map(|contents| contents.services.values())
            .map(|service| service.route().source.clone())
            .collect()
    }

    pub fn apply(&self, update: StreamRoutesResponse) {
        let mut contents = self.contents.write();
        let contents = contents.get_or_insert_default();
        let mut routes: BTreeMap<_, _> = update.removed.into_iter().map(|name| (name, None)).collect();
        if update.complete {
            routes.extend(contents.services.keys().map(|name| (name.clone(), None)));
        }
        routes.extend(update.routes.into_iter().filter_map(|route| Some((route.service.clone()?, Some(route)))));

        routes.retain(|name, route| {
            !(route.as_ref().is_some_and(|it| it.uncertain)
                && contents.services.get(name).is_some_and(|held| !held.route().source.uncertain))
        });

        // All old hosts go first, since one update may pass a host from one service to another.
        for service in routes.keys().filter_map(|name| contents.services.get(name)) {
            service.route().source.hosts.iter().for_each(|host| drop(contents.hosts.remove(host)));
        }
        for (name, route) in routes {
            let service = contents.services.entry(name.clone()).or_default().clone();
            match &route {
                Some(route) => contents.hosts.extend(route.hosts.iter().map(|host| (host.clone(), service.clone()))),
                None => drop(contents.services.remove(&name)),
            }
            self.replace_route(&name, &service, route.unwrap_or_default());
        }
    }

    /// A backend that stays keeps its connections, and what its probes have found.
    fn replace_route(&self, name: &ServiceRef, service: &Arc<Service>, source: proto::Route) {
        let mut leaving = service.route().backends.clone();
        let mut backends = Vec::new();
        for backend in &source.backends {
            let Some(place) = place(backend) else {
                tracing::warn!(service = %name, member = backend.member, "ignoring a copy whose address is not valid");
                continue;
            };
            let known = leaving.iter().position(|old| old.member == backend.member && old.upstream.place == place);
            let upstream = known.map(|index| leaving.swap_remove(index).upstream).unwrap_or_else(|| {
                let (service, name, unreported) = (Arc::downgrade(service), name.clone(), self.unreported.clone());
                Upstream::start(self.dialer.clone(), place, move || {
                    service.upgrade().inspect(|service| service.announce_change());
                    unreported.add(&name);
                })
            });
            backends.push(Backend {
                member: backend.member.clone(),
                region: backend.region.as_str().into(),
                tier: backend.tier(),
                is_doubted: backend.doubted,
                weight: backend.weight,
                upstream,
            });
        }
        let mut retired = self.retired.lock();
        retired.extend(leaving.iter().map(|backend| (copy_ref(name, backend), Arc::downgrade(&backend.upstream))));
        service.set_route(Route { source, backends });
        self.unreported.add(name);
    }

    /// Resolves when there are probe results to take.
    pub async fn news(&self) {
        self.unreported.added.notified().await;
    }

    pub fn report_everything(&self) {
        self.contents
            .read()
            .iter()
            .flat_map(|contents| contents.services.keys())
            .for_each(|name| self.unreported.add(name));
    }

    pub fn take_probe_results(&self) -> Vec<ProbeResult> {
        let names = mem::take(&mut *self.unreported.services.lock());
        let contents = self.contents.read();
        let mut results = Vec::new();
        for name in names {
            let Some(service) = contents.as_ref().and_then(|contents| contents.services.get(&name)) else { continue };
            for backend in service.route().backends.iter().filter(|backend| backend.tier != Tier::Asleep) {
                let liveness = backend.upstream.prober.liveness();
                results.extend(liveness.answers().map(|answering| ProbeResult {
                    copy: Some(copy_ref(&name, backend)),
                    address: backend.upstream.place.address.to_string(),
                    answering,
                    ever_answered: liveness.ever_answered,
                }));
            }
        }
        results
    }

    pub fn close_old_connections(&self) {
        for service in self.contents.read().iter().flat_map(|contents| contents.services.values()) {
            service.route().backends.iter().for_each(|backend| backend.upstream.connections.close_old());
        }
    }

    pub fn take_answer_counts(&self) -> Vec<AnswerCount> {
        let mut counts = Vec::new();
        for (name, service) in self.contents.read().iter().flat_map(|contents| &contents.services) {
            for backend in &service.route().backends {
                let (answers, errors) = backend.upstream.outcomes.lock().take_counts();
                counts.extend((answers > 0).then(|| AnswerCount {
                    copy: Some(copy_ref(name, backend)),
                    answers,
                    errors,
                }));
            }
        }
        counts
    }

    /// The copies that the plan gives no traffic, and that still have requests in flight or may get more.
    pub fn draining(&self) -> Vec<CopyRef> {
        let mut copies = Vec::new();
        for (name, service) in self.contents.read().iter().flat_map(|contents| &contents.services) {
            let route = service.route();
            // Besides its route, only requests hold an upstream.
            let is_used = |it: &Backend| {
                Arc::strong_count(&it.upstream) > 1
                    || (matches!(it.tier, Tier::Standby | Tier::Asleep) && route.leans_on_standbys())
            };
            let draining = route.backends.iter().filter(|backend| backend.tier != Tier::Primary && is_used(backend));
            copies.extend(draining.map(|backend| copy_ref(name, backend)));
        }
        let mut retired = self.retired.lock();
        retired.retain(|(_, upstream)| upstream.strong_count() > 0);
        copies.extend(retired.iter().map(|(copy, _)| copy.clone()));
        copies
    }
}
