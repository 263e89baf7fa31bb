//! The route table, which requests read and the control plane changes.

use std::{
    collections::{BTreeMap, HashMap},
    convert::Infallible,
    sync::{Arc, Weak},
};

use parking_lot::{Mutex, RwLock};
use rayfleet_link::keep_revocations;
use rayfleet_probe::{Dialer, ProbeGroup};
use rayfleet_proto::{self as proto, ServiceRef, StreamRoutesResponse, Tier};
use tokio::time::{Instant, sleep};

use super::{
    Backend, Changes, Route, Scope, Service,
    access::Access,
    hosts::{Hosts, Services},
    new_cluster::{Half, halves},
};
use crate::upstream::{Addresses, MAX_CONNECTION_AGE, Upstream};

pub struct RouteTable {
    pub changes: Arc<Changes>,
    pub dialer: Dialer,
    pub scope: Scope,
    access: RwLock<Arc<Access>>,
    /// `None` until a table has been received or read from disk.
    index: RwLock<Option<Index>>,
    probe_groups: Mutex<HashMap<String, Weak<ProbeGroup>>>,
}

#[derive(Default)]
struct Index {
    by_name: BTreeMap<ServiceRef, Arc<Service>>,
    hosts: Hosts,
    /// The services that resume token streams.
    resuming: BTreeMap<ServiceRef, Arc<Service>>,
}

impl Index {
    /// The new route of each service that the update changes. `None` removes the service.
    fn changed_routes(&self, update: StreamRoutesResponse) -> BTreeMap<ServiceRef, Option<proto::Route>> {
        let mut changed: BTreeMap<_, _> = update.removed.into_iter().map(|name| (name, None)).collect();
        if update.complete {
            changed.extend(self.by_name.keys().map(|name| (name.clone(), None)));
        }
        for route in update.routes {
            let Some(name) = route.service.clone() else { continue };
            let has_certain_route = || {
                self.by_name
                    .get(&name)
                    .is_some_and(|service| !service.route().config.uncertain)
            };
            if route.uncertain && has_certain_route() {
                changed.remove(&name);
            } else {
                changed.insert(name, Some(route));
            }
        }
        changed
    }
}

/// `None` if an address that the copy needs is not valid.
fn parse_addresses(backend: &proto::Backend, new_cluster: Option<&str>) -> Option<Addresses> {
    let wake = if backend.tier() == Tier::Asleep {
        Some(backend.wake_address.parse().ok()?)
    } else {
        None
    };
    Some(Addresses {
        http: backend.address.parse().ok()?,
        grpc: backend.grpc_address.parse().ok(),
        next: backend.next_address.parse().ok(),
        wake,
        new_cluster: new_cluster.map(str::to_owned),
        // An `https` address can be nothing else, and the tables that 0.1.0 saved have no `behind_ingress`.
        is_ingress: backend.behind_ingress || backend.address.starts_with("https:"),
    })
}

impl RouteTable {
    pub fn new(dialer: Dialer, scope: Scope) -> Self {
        Self {
            changes: Arc::default(),
            dialer,
            scope,
            access: RwLock::default(),
            index: RwLock::default(),
            probe_groups: Mutex::default(),
        }
    }

    pub fn is_loaded(&self) -> bool {
        self.index.read().is_some()
    }

    pub fn access(&self) -> Arc<Access> {
        self.access.read().clone()
    }

    /// A host that is known but is not served here never leads to the default service, which would get requests and
    /// credentials that were meant for another.
    pub fn find(&self, host: &str) -> Option<Services> {
        let index = self.index.read();
        let hosts = &index.as_ref()?.hosts;
        let default = || {
            let host = self.scope.default_service.as_ref()?;
            hosts.own(host).or_else(|| hosts.declared(host))
        };
        let services = match hosts.own(host) {
            Some(_) if self.scope.declared_hosts_only => return None,
            Some(services) => services,
            None => hosts.declared(host).or_else(default)?,
        };
        self.scope.includes(&services.first()?.name).then(|| services.clone())
    }

    pub fn resuming_services(&self) -> Vec<Arc<Service>> {
        let index = self.index.read();
        index
            .iter()
            .flat_map(|index| index.resuming.values())
            .cloned()
            .collect()
    }

    /// All services, in the order of their names.
    pub fn services(&self) -> Vec<Arc<Service>> {
        self.index
            .read()
            .iter()
            .flat_map(|index| index.by_name.values())
            .cloned()
            .collect()
    }

    /// All routes, as the control plane sent them.
    pub fn routes(&self) -> Vec<proto::Route> {
        self.services()
            .iter()
            .map(|service| service.route().config.clone())
            .collect()
    }

    /// The whole table, without a fence.
    pub fn whole(&self) -> StreamRoutesResponse {
        StreamRoutesResponse {
            complete: true,
            routes: self.routes(),
            access: Some(self.access().list.clone()),
            ..Default::default()
        }
    }

    pub fn apply(&self, mut update: StreamRoutesResponse) {
        if let Some(mut list) = update.access.take() {
            keep_revocations(&mut list.revoked_members, &self.access().list.revoked_members);
            keep_revocations(&mut list.revoked_others, &self.access().list.revoked_others);
            self.dialer.links.trust.set_revoked(&list.revoked_members);
            *self.access.write() = Arc::new(Access::new(list));
        }
        let mut index = self.index.write();
        let index = index.get_or_insert_default();
        let changed = index.changed_routes(update);

        // All old hosts go first, since one update may pass a host from one service to another.
        for name in changed.keys() {
            if let Some(service) = index.by_name.get(name) {
                index.hosts.remove(service);
                index.resuming.remove(name);
            }
        }
        for (name, config) in changed {
            let service = index
                .by_name
                .remove(&name)
                .unwrap_or_else(|| Arc::new(Service::new(name.clone())));
            if let Some(config) = &config {
                index.hosts.add(&service, config);
                if config.open_ai.as_ref().is_some_and(|api| api.resume_streams) {
                    index.resuming.insert(name.clone(), service.clone());
                }
                index.by_name.insert(name, service.clone());
            }
            self.replace_route(&service, config.unwrap_or_default());
        }
    }

    /// A copy that stays keeps its connections and its probe results.
    fn replace_route(&self, service: &Arc<Service>, config: proto::Route) {
        let mut previous: Vec<_> = service
            .route()
            .backends
            .iter()
            .map(|backend| backend.upstream.clone())
            .collect();
        let mut backends = Vec::new();
        // A route that is out of scope is kept, for a restart with another scope. Its copies are not even probed.
        let planned = if self.scope.includes(&service.name) {
            &config.backends[..]
        } else {
            &[]
        };
        for Half { backend, new_cluster } in planned.iter().flat_map(halves) {
            let Some(addresses) = parse_addresses(&backend, new_cluster) else {
                tracing::warn!(service = %service.name, member = backend.member, "ignoring a copy whose address is not valid");
                continue;
            };
            let same = previous
                .iter()
                .position(|old| old.member_name() == backend.member && old.addresses == addresses);
            let upstream = match same {
                Some(position) => previous.swap_remove(position),
                None => self.start_upstream(service, &backend.member, addresses),
            };
            upstream.set_revision(backend.revision);
            backends.push(Backend {
                region: backend.region.clone(),
                tier: match backend.tier() {
                    Tier::Unspecified => Tier::LastResort,
                    tier => tier,
                },
                weight: backend.weight,
                overflow_rank: backend.overflow_rank,
                is_doubted: backend.doubted,
                max_ongoing_requests: (backend.max_ongoing_requests > 0)
                    .then_some(backend.max_ongoing_requests as usize),
                upstream,
            });
        }
        let applications = service.route().applications.updated(&config.backends);
        service.set_route(Route {
            config,
            backends,
            applications,
        });
        for upstream in &previous {
            self.changes.mark_removed(service, upstream);
        }
        self.changes.mark_dirty(service);
    }

    fn start_upstream(&self, service: &Arc<Service>, member: &str, addresses: Addresses) -> Arc<Upstream> {
        let name = &service.name;
        let service = Arc::downgrade(service);
        let changes = self.changes.clone();
        Upstream::start(
            name,
            member,
            addresses,
            self.dialer.clone(),
            self.probe_group_of(member),
            move || {
                if let Some(service) = service.upgrade() {
                    service.notify_subscribers();
                    changes.mark_dirty(&service);
                }
            },
        )
    }

    fn probe_group_of(&self, member: &str) -> Arc<ProbeGroup> {
        let mut all = self.probe_groups.lock();
        let group = all.get(member).and_then(Weak::upgrade).unwrap_or_default();
        all.insert(member.to_owned(), Arc::downgrade(&group));
        group
    }

    /// Now and then closes old connections, and forgets old failures and the members that have no copy left.
    pub async fn clean_up_forever(&self) -> Infallible {
        loop {
            sleep(MAX_CONNECTION_AGE).await;
            for service in self.services() {
                for backend in &service.route().backends {
                    backend.upstream.close_old_connections();
                }
                service.quarantine.forget_old_deaths();
                for outliers in service.route().applications.detectors() {
                    self.changes
                        .update_outliers(&service, outliers, |it| it.forget_old_failures(Instant::now()));
                }
            }
            self.probe_groups.lock().retain(|_, group| group.strong_count() > 0);
        }
    }
}
