//! The copies that a member runs and that no plan has.

use std::collections::BTreeMap;

use rayfleet_proto::{Backend, CopyReport, Tier};
use rayfleet_resources::names::{ObjectKey, RevisionNumber};

/// For each member.
const MAX_COPIES: usize = 20_000;
/// Two of Kubernetes' labels and a slash.
const MAX_KEY_BYTES: usize = 127;

/// What is kept of the agent's report.
#[derive(Clone)]
pub struct UnmanagedCopy {
    pub revision: RevisionNumber,
    pub capacity_percent: u32,
    pub rebuild: u32,
    pub needs_key: bool,
    /// `None` unless the copy serves.
    pub backend: Option<Backend>,
}

impl UnmanagedCopy {
    pub fn to_report(&self) -> CopyReport {
        let Backend {
            address,
            grpc_address,
            behind_ingress,
            ..
        } = self.backend.clone().unwrap_or_default();
        CopyReport {
            revision: self.revision.0,
            capacity_percent: self.capacity_percent,
            rebuild: self.rebuild,
            serving: self.backend.is_some(),
            address,
            grpc_address,
            behind_ingress,
            ..CopyReport::default()
        }
    }
}

#[derive(Clone, Default)]
pub struct UnmanagedCopies(BTreeMap<ObjectKey, UnmanagedCopy>);

impl UnmanagedCopies {
    pub fn get(&self, key: &ObjectKey) -> Option<&UnmanagedCopy> {
        self.0.get(key)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&ObjectKey, &UnmanagedCopy)> {
        self.0.iter()
    }

    pub fn remove(&mut self, key: &ObjectKey) {
        self.0.remove(key);
    }

    pub fn record(&mut self, key: ObjectKey, member: &str, report: CopyReport) {
        self.remove(&key);
        if report.revision == 0 || self.0.len() >= MAX_COPIES || key.to_string().len() > MAX_KEY_BYTES {
            return;
        }
        let CopyReport {
            revision,
            capacity_percent,
            rebuild,
            address,
            grpc_address,
            behind_ingress,
            serving,
            needs_key,
            ..
        } = report;
        let backend = (serving && !address.is_empty()).then(|| Backend {
            member: member.to_owned(),
            address,
            grpc_address,
            behind_ingress,
            tier: Tier::Standby.into(),
            ..Backend::default()
        });
        self.0.insert(
            key,
            UnmanagedCopy {
                revision: RevisionNumber(revision),
                capacity_percent,
                rebuild,
                needs_key,
                backend,
            },
        );
    }
}
