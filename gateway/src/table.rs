//! The route table, which requests read and the control plane changes.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Weak},
};

use parking_lot::{Mutex, RwLock};
use rayfleet_probe::{Dialer, Neighbours};
use rayfleet_proto::{self as proto, ServiceRef, StreamRoutesResponse, Tier};

use crate::{
    news::News,
    route::{Backend, Route},
    service::Service,
    upstream::{Place, Upstream},
};

pub struct Table {
    pub news: Arc<News>,
    dialer: Dialer,
    /// Nothing until a table has been received or read from disk.
    contents: RwLock<Option<Contents>>,
    /// By member.
    neighbours: Mutex<HashMap<String, Weak<Neighbours>>>,
}

#[derive(Default)]
struct Contents {
    services: BTreeMap<ServiceRef, Arc<Service>>,
    hosts: HashMap<String, Arc<Service>>,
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
        Self { dialer, contents: RwLock::default(), news: Arc::default(), neighbours: Mutex::default() }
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
            let service =
                contents.services.entry(name.clone()).or_insert_with(|| Service::new(name.clone()).into()).clone();
            match &route {
                Some(route) => contents.hosts.extend(route.hosts.iter().map(|host| (host.clone(), service.clone()))),
                None => drop(contents.services.remove(&name)),
            }
            self.replace_route(&service, route.unwrap_or_default());
        }
    }

    /// A backend that stays keeps its connections, and what its probes have found.
    fn replace_route(&self, service: &Arc<Service>, source: proto::Route) {
        let mut leaving = service.route().backends.clone();
        let mut backends = Vec::new();
        for backend in &source.backends {
            let Some(place) = place(backend) else {
                tracing::warn!(service = %service.name, member = backend.member, "ignoring a copy whose address is not valid");
                continue;
            };
            let known = leaving.iter().position(|old| old.member == backend.member && old.upstream.place == place);
            let upstream = known.map(|index| leaving.swap_remove(index).upstream).unwrap_or_else(|| {
                let (service, news) = (Arc::downgrade(service), self.news.clone());
                Upstream::start(self.dialer.clone(), place, self.neighbours_in(&backend.member), move || {
                    if let Some(service) = service.upgrade() {
                        service.announce_change();
                        news.note_change(&service);
                    }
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
        self.news.retire(service, &leaving);
        service.set_route(Route { source, backends });
        self.news.note_change(service);
    }

    fn neighbours_in(&self, member: &str) -> Arc<Neighbours> {
        let mut all = self.neighbours.lock();
        let neighbours = all.get(member).and_then(Weak::upgrade).unwrap_or_default();
        all.insert(member.to_owned(), Arc::downgrade(&neighbours));
        neighbours
    }

    pub fn report_everything(&self) {
        self.services().values().for_each(|service| self.news.note_change(service));
    }

    /// Closes old connections, and forgets the members that have no copy left.
    pub fn tidy(&self) {
        for service in self.contents.read().iter().flat_map(|contents| contents.services.values()) {
            service.route().backends.iter().for_each(|backend| backend.upstream.connections.close_old());
        }
        self.neighbours.lock().retain(|_, neighbours| neighbours.strong_count() > 0);
    }
}
