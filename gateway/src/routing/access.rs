//! Which clients may call the services that need a key.

use std::{
    collections::{BTreeSet, HashMap},
    time::{SystemTime, UNIX_EPOCH},
};

use http::{HeaderMap, HeaderValue, header::AUTHORIZATION};
use rayfleet_proto::{AccessList, CLIENT_KEY_PREFIX, ServiceRef};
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

    pub fn admit(&self, service: &ServiceRef, headers: &HeaderMap) -> Result<(), GatewayError> {
        match self.services_for(headers) {
            Some(services) if services.contains(service) => Ok(()),
            Some(_) => Err(GatewayError::KeyNotAllowed),
            None => Err(GatewayError::KeyRequired),
        }
    }

    /// The services that the request's key is for. `None` if it has no valid key.
    pub(super) fn services_for(&self, headers: &HeaderMap) -> Option<&BTreeSet<ServiceRef>> {
        let (scheme, secret) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
        let key = self.keys.get(&fingerprint(secret.trim().as_bytes()))?;
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        (scheme.eq_ignore_ascii_case("bearer") && now.as_secs() < key.expires).then_some(&key.services)
    }
}

/// No copy may see a client key, valid or not: an open service could use it for another's. Any other credential stays.
pub fn remove_client_key(headers: &mut HeaderMap) {
    let has_key = |value: &HeaderValue| {
        let mut words = value.to_str().unwrap_or_default().split_ascii_whitespace();
        words.any(|word| word.starts_with(CLIENT_KEY_PREFIX))
    };
    if headers.get_all(AUTHORIZATION).iter().any(has_key) {
        headers.remove(AUTHORIZATION);
    }
}
