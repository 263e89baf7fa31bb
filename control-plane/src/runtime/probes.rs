//! Runs the probes that the core asks for.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use rayfleet_link::{Port, Target};
use rayfleet_probe::{Address, Destination, Dialer, Endpoint, ProbeGroup, Prober};
use rayfleet_resources::names::{MemberName, ObjectKey};
use tokio::sync::Notify;

use crate::core::Observation;

pub struct Probes {
    dialer: Dialer,
    /// By service and member, with the address that each prober dials.
    running: BTreeMap<ObjectKey, BTreeMap<MemberName, (String, Prober)>>,
    /// The probers of one member share one of these.
    groups: BTreeMap<MemberName, Weak<ProbeGroup>>,
    changed: Arc<ChangedCopies>,
}

/// The copies whose probers have a new result.
#[derive(Default)]
struct ChangedCopies {
    copies: Mutex<BTreeSet<(ObjectKey, MemberName)>>,
    notify: Notify,
}

impl Probes {
    pub fn new(dialer: Dialer) -> Self {
        Self {
            dialer,
            running: BTreeMap::new(),
            groups: BTreeMap::new(),
            changed: Arc::default(),
        }
    }

    /// Starts and stops probers, so that each service named has exactly these.
    pub fn set_targets(&mut self, services: Vec<(ObjectKey, BTreeMap<MemberName, String>)>) {
        if services.is_empty() {
            return;
        }
        self.groups.retain(|_, group| group.strong_count() > 0);
        for (key, targets) in services {
            let mut probers = self.running.remove(&key).unwrap_or_default();
            probers.retain(|member, (address, _)| targets.get(member) == Some(address));
            for (member, address) in targets {
                if !probers.contains_key(&member)
                    && let Some(prober) = self.start(&key, &member, &address)
                {
                    probers.insert(member, (address, prober));
                }
            }
            if !probers.is_empty() {
                self.running.insert(key, probers);
            }
        }
    }

    fn start(&mut self, key: &ObjectKey, member: &MemberName, address: &str) -> Option<Prober> {
        let address: Address = address.parse().ok()?;
        let target = Target::Copy {
            namespace: key.namespace.clone(),
            name: key.name.clone(),
            port: Port::Http,
        };
        let endpoint = Arc::new(Endpoint::new(
            self.dialer.clone(),
            address,
            Destination { member, target },
        ));
        let group = self.groups.get(member).and_then(Weak::upgrade).unwrap_or_default();
        self.groups.insert(member.clone(), Arc::downgrade(&group));
        let changed = self.changed.clone();
        let copy = (key.clone(), member.clone());
        Some(Prober::start(endpoint, group, move || {
            changed.copies.lock().insert(copy.clone());
            changed.notify.notify_one();
        }))
    }

    pub async fn changed(&self) {
        self.changed.notify.notified().await;
    }

    /// Each result is read from the prober that runs now, so that of a stopped one cannot arrive late.
    pub fn take_results(&self) -> Vec<Observation> {
        let copies = mem::take(&mut *self.changed.copies.lock());
        let result = |(service, member): (ObjectKey, MemberName)| {
            let (_, prober) = self.running.get(&service)?.get(&member)?;
            let status = prober.status();
            Some(Observation::Probe {
                service,
                member,
                answers: status.answers(),
                ever_answered: status.ever_answered,
            })
        };
        copies.into_iter().filter_map(result).collect()
    }
}
