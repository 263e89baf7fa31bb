//! Which service each host belongs to.

use std::collections::BTreeMap;

use rayfleet_resources::names::ObjectKey;
use tonic::Status;

use crate::store::records::ServiceRecord;

#[derive(Default)]
pub struct Hosts(BTreeMap<String, ObjectKey>);

/// One that is being deleted gives up its hosts at once, so that another can claim them.
pub fn claimed_by(key: &ObjectKey, record: &ServiceRecord) -> Vec<String> {
    if record.deleted.is_some() { Vec::new() } else { record.spec.hosts(key) }
}

impl Hosts {
    pub fn check(&self, changed: &BTreeMap<ObjectKey, ServiceRecord>) -> Result<(), Status> {
        let mut claims = BTreeMap::new();
        for (key, record) in changed {
            for host in claimed_by(key, record) {
                let renewer = self.0.get(&host).filter(|owner| !changed.contains_key(owner));
                if let Some(owner) = claims.insert(host.clone(), key).or(renewer).filter(|owner| *owner != key) {
                    let message = format!("{key}: spec.traffic.hosts: {host} already belongs to {owner}");
                    return Err(Status::invalid_argument(message));
                }
            }
        }
        Ok(())
    }

    pub fn replace(&mut self, key: &ObjectKey, before: Option<&ServiceRecord>, after: &ServiceRecord) {
        // Another service of the same apply may have taken one over already.
        for host in before.map(|before| claimed_by(key, before)).unwrap_or_default() {
            if self.0.get(&host) == Some(key) {
                self.0.remove(&host);
            }
        }
        self.0.extend(claimed_by(key, after).into_iter().map(|host| (host, key.clone())));
    }
}
