//! Which clients may call the services that need a key.

use std::{
    collections::{BTreeSet, HashMap},
    time::{SystemTime, UNIX_EPOCH},
};

use http::{HeaderMap, header::AUTHORIZATION};
use rayfleet_proto::{AccessList, ServiceRef};
use rayfleet_reasons::gateway::GatewayError;
use rayfleet_startup::tls::fingerprint;

#[derive(Default)]
pub struct Access {
    /// As the control plane sent it.
    pub list: AccessList,
    /// By the hash of the key.
    keys: HashMap<String, Key>,
}

struct Key {
    services: BTreeSet<ServiceRef>,
    /// In seconds since 1970.
    expires: u64,
}

impl Access {
    pub fn new(list: AccessList) -> Self {
        let keys = list.client_keys.iter().map(|key| {
            let services = key.services.iter().cloned().collect();
            let expires = key.expires;
            (key.id.clone(), Key { services, expires })
        });
        Self {
            keys: keys.collect(),
            list,
        }
    }

    /// Also takes the key out of the headers, so that it reaches no copy.
    pub fn admit(&self, service: &ServiceRef, headers: &mut HeaderMap) -> Result<(), GatewayError> {
        match self.take_key(headers) {
            Some(services) if services.contains(service) => Ok(()),
            Some(_) => Err(GatewayError::KeyNotAllowed),
            None => Err(GatewayError::KeyRequired),
        }
    }

    /// Takes a valid key out of the headers, and returns the services that it is for. Any other credential stays.
    pub(super) fn take_key(&self, headers: &mut HeaderMap) -> Option<&BTreeSet<ServiceRef>> {
        let (scheme, secret) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
        let key = self.keys.get(&fingerprint(secret.trim().as_bytes()))?;
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        if !scheme.eq_ignore_ascii_case("bearer") || key.expires <= now.as_secs() {
            return None;
        }
        headers.remove(AUTHORIZATION);
        Some(&key.services)
    }
}
