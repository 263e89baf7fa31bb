//! One service's records, while no term has taken them up yet.

use std::collections::BTreeSet;

use rayfleet_planner::Plan;
use rayfleet_resources::names::RevisionNumber;

use super::{Service, catalog::Catalog, service::revisions_in_use};
use crate::store::records::{RevisionRecord, ServiceRecord};

/// A record that is there but cannot be read has what is wrong with it.
#[derive(Default)]
pub struct StoredService {
    record: Option<Result<Box<ServiceRecord>, String>>,
    plan: Option<Result<Box<Plan>, String>>,
    pub catalog: Catalog,
}

impl StoredService {
    pub fn is_empty(&self) -> bool {
        self.record.is_none() && self.plan.is_none() && self.catalog.history().next().is_none()
    }

    pub fn set_plan(&mut self, plan: Option<Result<Plan, String>>) {
        self.plan = plan.map(|plan| plan.map(Box::new));
        self.unload_unused();
    }

    pub fn set_revision(&mut self, number: RevisionNumber, revision: Option<RevisionRecord>) {
        match revision {
            Some(revision) => self.catalog.insert(number, revision),
            None => drop(self.catalog.remove_where(|other| other == number)),
        }
        self.unload_unused();
    }

    pub fn set_record(&mut self, record: Option<Result<ServiceRecord, String>>) {
        self.record = record.map(|record| record.map(Box::new));
        if let Some(Ok(record)) = &mut self.record {
            self.catalog.load_newest(record);
        }
        self.unload_unused();
    }

    fn in_use(&self) -> BTreeSet<RevisionNumber> {
        let planned = self.plan.iter().flatten().flat_map(|plan| revisions_in_use(plan));
        planned
            .chain(self.record.iter().flatten().map(|it| it.revision))
            .collect()
    }

    fn unload_unused(&mut self) {
        let in_use = self.in_use();
        self.catalog.retain_loaded(|number| in_use.contains(&number));
    }

    pub fn missing_revisions(&self) -> impl Iterator<Item = RevisionNumber> {
        self.in_use().into_iter().filter(|it| self.catalog.get(*it).is_none())
    }

    /// `None` if only a plan or revisions are left of it.
    pub(super) fn into_service(self) -> Option<Result<Service, String>> {
        let missing = self.missing_revisions().min();
        let record = self.record?;
        Some(record.and_then(|record| {
            let plan = self.plan.transpose()?.unwrap_or_default();
            match missing {
                Some(number) => Err(format!("the store's record of revision {number} is missing or damaged")),
                None => Ok(Service::from_stored(*record, *plan, self.catalog)),
            }
        }))
    }
}
