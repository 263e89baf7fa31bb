//! Which service may declare which host.
//!
//! A service's own host, `NAME.NAMESPACE`, is not in this index. It needs no claim, and gateways put it before a
//! declared one.

use std::{
    cell::LazyCell,
    collections::{BTreeMap, BTreeSet},
};

use rayfleet_resources::names::ObjectKey;
use rpds::RedBlackTreeMapSync;

use crate::{
    core::FleetData,
    error::{Error, Result},
    store::records::ServiceRecord,
    tenants::Amount,
};

/// The service that has declared each host in `traffic.hosts`.
#[derive(Clone, Default)]
pub struct Hosts(RedBlackTreeMapSync<String, ObjectKey>);

type Changed<'a> = BTreeMap<&'a ObjectKey, &'a ServiceRecord>;

fn declared(key: &ObjectKey, record: &ServiceRecord) -> Vec<String> {
    let mut hosts = record.hosts(key);
    let own = key.host();
    hosts.retain(|host| *host != own);
    hosts
}

impl Hosts {
    pub fn replace(&mut self, key: &ObjectKey, before: Option<&ServiceRecord>, after: &ServiceRecord) {
        for host in before.map(|before| declared(key, before)).unwrap_or_default() {
            // Another service of the same apply may have taken the host over already.
            if self.0.get(&host) == Some(key) {
                self.0.remove_mut(&host);
            }
        }
        for host in declared(key, after) {
            self.0.insert_mut(host, key.clone());
        }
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
    let mut claims = BTreeMap::new();
    for (&key, record) in changed {
        for host in declared(key, record) {
            let refuse = |cause: String| Err(Error::invalid(format!("{key}: spec.traffic.hosts: {host} {cause}")));
            let owners = data.tenants.owners_of(&host);
            if !owners.is_empty() && !owners.contains(&key.namespace.as_str()) {
                return refuse("is tied to another namespace".into());
            }
            let holder = data.services.hosts.0.get(&host);
            // A service that has such a host already can still be changed.
            if holder != Some(key)
                && let Some((name, namespace)) = host.split_once('.')
            {
                let named = ObjectKey::new(namespace, name);
                if namespace != key.namespace && owners.is_empty() && is_in_use(namespace) {
                    return refuse(format!("is kept for the services of the namespace {namespace}"));
                }
                let exists = data.services.get(&named).is_some_and(|it| it.record.deleted.is_none());
                if exists || changed.contains_key(&named) {
                    return refuse(format!("already belongs to {named}"));
                }
            }
            if let Some(other) = claims.insert(host.clone(), key).filter(|other| *other != key) {
                return refuse(format!("already belongs to {other}"));
            }
            match holder.filter(|holder| !changed.contains_key(holder)) {
                Some(holder) if holder.namespace == key.namespace => {
                    return refuse(format!("already belongs to {holder}"));
                }
                Some(_) => return refuse("already belongs to a service in another namespace".into()),
                None => {}
            }
        }
    }
    Ok(())
}
