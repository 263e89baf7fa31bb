//! From a host to the services that have it.

use std::{collections::HashMap, sync::Arc};

use rayfleet_proto::{self as proto, ServiceRef};

use super::Service;

/// The services of one host, in the order of their names.
pub type Services = Arc<[Arc<Service>]>;

#[derive(Default)]
pub struct Hosts {
    /// By `NAME.NAMESPACE`, which belongs to its service even if another has declared it.
    own: HashMap<String, Services>,
    /// A wildcard is here without its `*`.
    declared: HashMap<String, Services>,
}

impl Hosts {
    pub fn own(&self, host: &str) -> Option<&Services> {
        self.own.get(host)
    }

    /// The host itself comes first, and then the narrowest wildcard.
    pub fn declared(&self, host: &str) -> Option<&Services> {
        let mut domains = host.match_indices('.').map(|(dot, _)| &host[dot..]);
        self.declared
            .get(host)
            .or_else(|| domains.find_map(|domain| self.declared.get(domain)))
    }

    /// Any service that cannot share a host with this one loses it. Each must have its present route.
    pub fn add(&mut self, service: &Arc<Service>, route: &proto::Route) {
        for host in &route.hosts {
            self.update(&service.name, host, |services| {
                services.retain(|other| other.route().config.can_share_host_with(route));
                services.push(service.clone());
                services.sort_by(|a, b| a.name.cmp(&b.name));
            });
        }
    }

    pub fn remove(&mut self, service: &Service) {
        for host in &service.route().config.hosts {
            self.update(&service.name, host, |_| {});
        }
    }

    /// `change` gets the host's services other than `service`.
    fn update(&mut self, service: &ServiceRef, host: &str, change: impl FnOnce(&mut Vec<Arc<Service>>)) {
        let is_own = host.split_once('.') == Some((&service.name, &service.namespace));
        let map = if is_own { &mut self.own } else { &mut self.declared };
        let key = host.trim_start_matches('*');
        let mut services = map.remove(key).map_or(Vec::new(), |services| services.to_vec());
        services.retain(|other| other.name != *service);
        change(&mut services);
        if !services.is_empty() {
            map.insert(key.to_owned(), services.into());
        }
    }
}
