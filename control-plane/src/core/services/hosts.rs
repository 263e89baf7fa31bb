//! Which service each host belongs to.

use std::collections::BTreeMap;

use rayfleet_resources::names::ObjectKey;
use rpds::RedBlackTreeMapSync;

use crate::{
    error::{Error, Result},
    store::records::ServiceRecord,
};

#[derive(Clone, Default)]
pub struct Hosts(RedBlackTreeMapSync<String, ObjectKey>);

impl Hosts {
    /// Fails if a host would belong to two services once these records are stored.
    pub fn check(&self, changed: &BTreeMap<&ObjectKey, &ServiceRecord>) -> Result<()> {
        let mut claims = BTreeMap::new();
        for (&key, record) in changed {
            for host in record.hosts(key) {
                let unchanged_owner = self.0.get(&host).filter(|owner| !changed.contains_key(owner));
                if let Some(owner) = claims.insert(host.clone(), key).or(unchanged_owner)
                    && owner != key
                {
                    return Err(Error::invalid(format!(
                        "{key}: spec.traffic.hosts: {host} already belongs to {owner}"
                    )));
                }
            }
        }
        Ok(())
    }

    pub fn replace(&mut self, key: &ObjectKey, before: Option<&ServiceRecord>, after: &ServiceRecord) {
        for host in before.map(|before| before.hosts(key)).unwrap_or_default() {
            // Another service of the same apply may have taken the host over already.
            if self.0.get(&host) == Some(key) {
                self.0.remove_mut(&host);
            }
        }
        for host in after.hosts(key) {
            self.0.insert_mut(host, key.clone());
        }
    }
}
