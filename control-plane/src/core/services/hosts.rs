//! Which service may declare which host.
//!
//! A service's own host, `NAME.NAMESPACE`, is not in this index. It needs no claim, and gateways put it before a
//! declared one.

use std::{
    cell::LazyCell,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use rayfleet_resources::names::{self, ObjectKey};
use rpds::RedBlackTreeMapSync;

use crate::{
    core::FleetData,
    error::{Error, Result},
    store::records::ServiceRecord,
    tenants::Amount,
};

/// A gateway looks through them for each request's model.
const MAX_SERVICES_OF_HOST: usize = 256;

/// The services that have declared each host in `traffic.hosts`. A key is its host backwards, so that the hosts under
/// a wildcard are one range.
#[derive(Clone, Default)]
pub struct Hosts(RedBlackTreeMapSync<String, Vec<Arc<Claim>>>);

struct Claim {
    service: ObjectKey,
    models: BTreeSet<String>,
}

type Changed<'a> = BTreeMap<&'a ObjectKey, &'a ServiceRecord>;

fn backwards(host: &str) -> String {
    host.chars().rev().collect()
}

fn declared(key: &ObjectKey, record: &ServiceRecord) -> BTreeSet<String> {
    let own = key.host();
    record.hosts(key).into_iter().filter(|host| *host != own).collect()
}

impl Claim {
    fn new(key: &ObjectKey, record: &ServiceRecord) -> Arc<Self> {
        let models = record.spec.open_ai().into_iter().flat_map(|api| api.settings.models);
        Arc::new(Self {
            service: key.clone(),
            models: models.collect(),
        })
    }

    /// Why the two cannot have one host. `None` if a request's model can choose between them.
    fn conflict_with(&self, holder: &Self, may_name_holder: bool) -> Option<String> {
        let name = &holder.service;
        if name.namespace != self.service.namespace && !may_name_holder {
            Some("already belongs to a service in another namespace".into())
        } else if name.namespace != self.service.namespace || (self.models.is_empty() && holder.models.is_empty()) {
            Some(format!("already belongs to {name}"))
        } else if self.models.is_empty() || holder.models.is_empty() {
            Some(format!(
                "already belongs to {name}; to share it, both need traffic.openAI.models"
            ))
        } else {
            let model = self.models.intersection(&holder.models).next()?;
            Some(format!("already has the model {model:?}, in {name}"))
        }
    }
}

impl Hosts {
    pub fn claim(&mut self, key: &ObjectKey, record: &ServiceRecord) {
        let claim = LazyCell::new(|| Claim::new(key, record));
        for host in declared(key, record) {
            self.add(&host, &claim);
        }
    }

    fn add(&mut self, host: &str, claim: &Arc<Claim>) {
        let mut claims = self.claims(host).to_vec();
        claims.push(claim.clone());
        self.0.insert_mut(backwards(host), claims);
    }

    pub fn release(&mut self, key: &ObjectKey, record: &ServiceRecord) {
        for host in declared(key, record) {
            let mut claims = self.claims(&host).to_vec();
            claims.retain(|claim| claim.service != *key);
            if claims.is_empty() {
                self.0.remove_mut(&backwards(&host));
            } else {
                self.0.insert_mut(backwards(&host), claims);
            }
        }
    }

    fn claims(&self, host: &str) -> &[Arc<Claim>] {
        self.0.get(&backwards(host)).map_or(&[], Vec::as_slice)
    }

    /// Whether a service outside the namespace has a wildcard that covers `host`.
    fn is_under_foreign_wildcard(&self, host: &str, namespace: &str) -> bool {
        let mut claims = names::wildcards_over(host).filter_map(|wildcard| self.claims(&wildcard).first());
        claims.next().is_some_and(|claim| claim.service.namespace != namespace)
    }

    /// Whether `host` is a wildcard that covers a host of a service outside the namespace.
    fn covers_foreign_host(&self, host: &str, namespace: &str) -> bool {
        let Some(start) = host.strip_prefix('*').map(backwards) else {
            return false;
        };
        let covered = self
            .0
            .range(start.clone()..)
            .take_while(|(other, _)| other.starts_with(&start));
        covered
            .flat_map(|(_, claims)| claims)
            .any(|claim| claim.service.namespace != namespace)
    }
}

/// Fails if one of these records declares a host that its service may not have. No error names a service of another
/// namespace, unless the caller has sent that too.
pub fn check_hosts(data: &FleetData, changed: &Changed<'_>) -> Result<()> {
    let granted = LazyCell::new(|| data.credentials.granted_namespaces());
    let applied: BTreeSet<_> = changed.keys().map(|key| key.namespace.as_str()).collect();
    let is_in_use = |namespace: &str| {
        applied.contains(namespace)
            || data.usage.amount(namespace) != Amount::default()
            || data.tenants.has(namespace)
            || granted.contains(namespace)
    };
    let mut hosts = data.services.hosts.clone();
    for key in changed.keys() {
        if let Some(service) = data.services.get(key) {
            hosts.release(key, &service.record);
        }
    }
    for (&key, record) in changed {
        let claim = LazyCell::new(|| Claim::new(key, record));
        for host in declared(key, record) {
            // A service that has a host already can still be changed, whatever has been added around it since.
            let is_new = !data.services.hosts.claims(&host).iter().any(|it| it.service == *key);
            let mut cause = tie_conflict(data, key, &host);
            if is_new {
                cause = cause
                    .or_else(|| own_host_conflict(data, changed, key, &host, is_in_use))
                    .or_else(|| wildcard_conflict(data, &hosts, key, &host));
            }
            if let Some(cause) = cause.or_else(|| sharing_conflict(hosts.claims(&host), &claim, changed)) {
                return Err(Error::invalid(format!("{key}: spec.traffic.hosts: {host} {cause}")));
            }
            hosts.add(&host, &claim);
        }
    }
    Ok(())
}

fn tie_conflict(data: &FleetData, key: &ObjectKey, host: &str) -> Option<String> {
    let owners = data.tenants.owners_of(host);
    if !owners.is_empty() && !owners.contains(&key.namespace.as_str()) {
        Some("is tied to another namespace".into())
    } else if data.tenants.covers_foreign_host(host, &key.namespace) {
        Some("covers a host that is tied to another namespace".into())
    } else {
        None
    }
}

/// For a host that has the form `NAME.NAMESPACE`.
fn own_host_conflict(
    data: &FleetData,
    changed: &Changed<'_>,
    key: &ObjectKey,
    host: &str,
    is_in_use: impl Fn(&str) -> bool,
) -> Option<String> {
    let (name, namespace) = host.split_once('.')?;
    if namespace != key.namespace && data.tenants.owners_of(host).is_empty() && is_in_use(namespace) {
        return Some(format!("is kept for the services of the namespace {namespace}"));
    }
    let named = ObjectKey::new(namespace, name);
    let exists = data.services.get(&named).is_some_and(|it| it.record.deleted.is_none());
    (exists || changed.contains_key(&named)).then(|| format!("already belongs to {named}"))
}

/// A wildcard would get another namespace's requests once their own host was given up, and a host under a wildcard
/// takes requests from it.
fn wildcard_conflict(data: &FleetData, hosts: &Hosts, key: &ObjectKey, host: &str) -> Option<String> {
    if hosts.covers_foreign_host(host, &key.namespace) {
        Some("covers a host of a service in another namespace".into())
    } else if hosts.is_under_foreign_wildcard(host, &key.namespace) && data.tenants.owners_of(host).is_empty() {
        Some("is under a wildcard of a service in another namespace".into())
    } else {
        None
    }
}

fn sharing_conflict(holders: &[Arc<Claim>], claim: &Claim, changed: &Changed<'_>) -> Option<String> {
    let conflict = |holder: &Arc<Claim>| claim.conflict_with(holder, changed.contains_key(&holder.service));
    let is_full = holders.len() >= MAX_SERVICES_OF_HOST;
    let full = is_full.then(|| format!("is shared by {MAX_SERVICES_OF_HOST} services, which is the limit"));
    holders.iter().find_map(conflict).or(full)
}
