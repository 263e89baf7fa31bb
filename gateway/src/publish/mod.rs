//! Lets DNS and the Gateway API follow the fleet, by writing where each service's traffic should go to Kubernetes.
//!
//! To the control plane this is a gateway like any other. It reports a copy as draining for as long as a published
//! object may still lead to it.

mod cluster;
mod objects;
mod options;
mod publication;
mod targets;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    convert::Infallible,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use rayfleet_proto::{CopyRef, ServiceRef, StreamRoutesRequest, Tier};
use rayfleet_startup::process::describe;
use tokio::time::{Instant, sleep};

pub use self::options::PublishOptions;
use self::{cluster::Cluster, objects::Kind, publication::Publication};
use crate::routing::{Route, RouteTable};

const PASS_PERIOD: Duration = Duration::from_millis(250);
const PRUNE_PERIOD: Duration = Duration::from_secs(300);
const PRUNE_RETRY: Duration = Duration::from_secs(5);
const SERVICES_AT_ONCE: usize = 16;

/// What the publisher and the link to the control plane tell each other.
#[derive(Default)]
pub struct Progress(Mutex<Generations>);

#[derive(Default)]
struct Generations {
    /// Of the table that the link has saved.
    saved: u64,
    /// Of the last table that has been written to Kubernetes.
    written: u64,
    draining: Vec<CopyRef>,
}

impl Progress {
    /// Holds back a report's acknowledgement until its table has been published.
    pub fn amend(&self, report: &mut StreamRoutesRequest) {
        let mut generations = self.0.lock();
        generations.saved = report.generation;
        report.generation = report.generation.min(generations.written);
        report.draining.extend(generations.draining.iter().cloned());
    }
}

pub struct Publisher {
    pub progress: Arc<Progress>,
    table: Arc<RouteTable>,
    options: PublishOptions,
    cluster: Cluster,
    publications: BTreeMap<ServiceRef, Publication>,
    /// The services that have hosts and are not published, with the cause that was logged.
    skipped: BTreeMap<ServiceRef, &'static str>,
    last_pruned: Option<(Instant, bool)>,
}

fn declared_hosts<'a>(service: &ServiceRef, route: &'a Route) -> impl Iterator<Item = &'a String> {
    let own = format!("{}.{}", service.name, service.namespace);
    route.config.hosts.iter().filter(move |host| **host != own)
}

fn why_unfit(route: &Route, shares_host: bool) -> Option<&'static str> {
    if route.config.needs_key {
        Some("it needs client keys, which only a gateway checks")
    } else if shares_host {
        Some("it shares a host by model, which only a gateway can route")
    } else if !route.backends.is_empty() && !route.backends.iter().any(targets::is_plain) {
        Some("its copies are behind member ingresses; give their agents --plain or --url-template")
    } else {
        None
    }
}

impl Publisher {
    /// `table` must hold the saved routes, and no newer ones yet.
    pub async fn connect(options: PublishOptions, table: Arc<RouteTable>, gateway: String) -> Result<Self> {
        let client = kube::Client::try_default()
            .await
            .context("finding the Kubernetes API to publish to")?;
        Ok(Self::new(options, table, Cluster { client, gateway }))
    }

    fn new(options: PublishOptions, table: Arc<RouteTable>, cluster: Cluster) -> Self {
        let publications = table.services().into_iter().map(|service| {
            let route = service.route();
            let members = route
                .backends
                .iter()
                .filter(|it| targets::is_plain(it))
                .map(|it| it.upstream.member_name().to_owned());
            (service.name.clone(), Publication::after_restart(members.collect()))
        });
        Self {
            progress: Arc::default(),
            publications: publications.collect(),
            table,
            options,
            cluster,
            skipped: BTreeMap::new(),
            last_pruned: None,
        }
    }

    pub async fn run(mut self) -> Infallible {
        loop {
            if self.table.is_loaded() {
                self.pass().await;
            }
            sleep(PASS_PERIOD).await;
        }
    }

    async fn pass(&mut self) {
        let generation = self.progress.0.lock().saved;
        let services = self.table.services().into_iter();
        let services = services.filter(|service| self.table.scope.includes(&service.name));
        let routes: BTreeMap<_, _> = services
            .map(|service| (service.name.clone(), service.route()))
            .collect();
        let held = self.decide(&routes).await;
        let is_written = self.write().await;
        self.prune(&held).await;

        let ttl = if self.options.publish_dns {
            self.options.dns_ttl
        } else {
            Duration::ZERO
        };
        let mut draining = Vec::new();
        self.publications.retain(|name, publication| {
            publication.forget_drained(ttl + self.options.publish_drain, Instant::now());
            let backends = routes.get(name).map_or(&[][..], |route| &route.backends);
            let is_primary = |member: &str| {
                backends
                    .iter()
                    .any(|it| it.tier == Tier::Primary && it.upstream.member_name() == member)
            };
            let members = publication.members_in_use().filter(|member| !is_primary(member));
            draining.extend(members.map(|member| CopyRef {
                service: Some(name.clone()),
                member: member.clone(),
            }));
            !publication.is_over()
        });
        let mut progress = self.progress.0.lock();
        progress.draining = draining;
        if is_written {
            progress.written = generation;
        }
    }

    /// Sets what each service's objects should be. Returns the services whose objects stay as they are, since no
    /// copy is known to answer: an old record is better than none, which resolvers would remember.
    async fn decide(&mut self, routes: &BTreeMap<ServiceRef, Arc<Route>>) -> BTreeSet<ServiceRef> {
        let mut claims = HashMap::<&String, usize>::new();
        for host in routes.iter().flat_map(|(name, route)| declared_hosts(name, route)) {
            *claims.entry(host).or_default() += 1;
        }
        let (mut held, mut published, mut skipped) = (BTreeSet::new(), BTreeSet::new(), BTreeMap::new());
        for (name, route) in routes {
            let hosts: Vec<_> = declared_hosts(name, route).cloned().collect();
            if hosts.is_empty() && !route.config.uncertain {
                continue;
            }
            if let Some(cause) = why_unfit(route, hosts.iter().any(|host| claims[host] > 1)) {
                if self.skipped.get(name) != Some(&cause) {
                    tracing::warn!(service = %name, cause, "not publishing a service");
                }
                skipped.insert(name.clone(), cause);
                continue;
            }
            let targets = targets::of(route).await;
            if targets.is_empty() || targets::is_undecided(route) || hosts.is_empty() {
                held.insert(name.clone());
                continue;
            }
            let objects = objects::build(&self.options, name, &hosts, &targets);
            let in_use = targets
                .into_iter()
                .filter(|target| target.weight > 0)
                .map(|target| target.member);
            self.publications
                .entry(name.clone())
                .or_default()
                .set(objects, in_use.collect(), Instant::now());
            published.insert(name);
        }
        for (name, publication) in &mut self.publications {
            if !published.contains(name) && !held.contains(name) {
                publication.set(Vec::new(), BTreeSet::new(), Instant::now());
            }
        }
        self.skipped = skipped;
        held
    }

    /// Returns whether Kubernetes has every object, but for those that it refuses.
    async fn write(&mut self) -> bool {
        let cluster = &self.cluster;
        let writes = self
            .publications
            .iter_mut()
            .map(|(name, publication)| write_due(cluster, name, publication));
        let writes: Vec<_> = writes.collect();
        stream::iter(writes)
            .buffer_unordered(SERVICES_AT_ONCE)
            .collect::<()>()
            .await;
        let mut entries = self.publications.values().flat_map(|publication| &publication.entries);
        entries.all(|entry| entry.is_written)
    }

    /// A backend stays until the route that no longer names it is in force.
    async fn prune(&mut self, held: &BTreeSet<ServiceRef>) {
        let has_leftovers = self
            .publications
            .values()
            .any(|it| it.has_leftovers && it.is_taken_up());
        let is_due = match self.last_pruned {
            None => true,
            Some((at, true)) => has_leftovers || at.elapsed() > PRUNE_PERIOD,
            Some((at, false)) => at.elapsed() > PRUNE_RETRY,
        };
        if !is_due {
            return;
        }
        let held: BTreeSet<_> = held.iter().map(objects::prefix).collect();
        let by_prefix: HashMap<_, _> = self
            .publications
            .iter()
            .map(|(name, it)| (objects::prefix(name), it))
            .collect();
        let mut is_done = true;
        for kind in Kind::all(&self.options).into_iter().rev() {
            let is_wanted = |prefix: &str, name: &str| {
                held.contains(prefix)
                    || by_prefix
                        .get(prefix)
                        .is_some_and(|it| !it.is_taken_up() || it.has(kind, name))
            };
            if let Err(error) = self.cluster.prune(kind, is_wanted).await {
                tracing::warn!(cause = describe(&error), "cannot remove what is no longer published");
                is_done = false;
            }
        }
        for publication in self.publications.values_mut().filter(|it| is_done && it.is_taken_up()) {
            publication.has_leftovers = false;
        }
        self.last_pruned = Some((Instant::now(), is_done));
    }
}

async fn write_due(cluster: &Cluster, service: &ServiceRef, publication: &mut Publication) {
    let mut has_failed = false;
    for entry in publication
        .entries
        .iter_mut()
        .filter(|entry| entry.is_due(Instant::now()))
    {
        // The rest wait, since a route must not name a backend that is missing.
        if has_failed {
            entry.record(false, false, Instant::now());
            continue;
        }
        match cluster.apply(&objects::prefix(service), &entry.object).await {
            Ok(live) => entry.record(true, entry.object.kind.is_taken_up(&live), Instant::now()),
            Err(error) => {
                tracing::warn!(%service, cause = describe(&error), "cannot publish");
                has_failed = !cluster::is_refusal(&error);
                entry.record(!has_failed, false, Instant::now());
            }
        }
    }
}
