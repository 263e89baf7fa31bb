//! One service in memory, and how it is loaded.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use rayfleet_planner::{Desired, Plan, Refusal, Report, Tally, Time};
use rayfleet_probe::Prober;
use rayfleet_resources::{names::ObjectKey, ray::Dependency};

use super::{catalog::Catalog, reports::Heard, trace::Trace};
use crate::store::{
    Revision, Snapshot,
    records::{RevisionRecord, ServiceRecord},
};

pub struct Service {
    pub record: Arc<ServiceRecord>,
    pub catalog: Catalog,
    pub plan: Plan,
    /// The latest from each member that has a copy.
    pub reports: BTreeMap<String, Arc<Heard>>,
    /// The control plane's own probes, by member, with the address that each is of.
    pub probers: BTreeMap<String, (String, Prober)>,
    /// A gateway that has acknowledged this generation holds the current route.
    pub route_generation: Revision,
    pub replan_at: Option<Time>,
    /// By member: the objects that its agent is asked to look for, and whether it has found them.
    pub checks: BTreeMap<String, Vec<Dependency>>,
    pub dependencies: BTreeMap<String, BTreeMap<Dependency, bool>>,
    /// By member: what its copy has answered on the revision that is being tried.
    pub tallies: BTreeMap<String, Tally>,
    pub baseline: Tally,
    pub rehearsed: Option<Result<String, Refusal>>,
    pub crowded_out: BTreeMap<String, Refusal>,
    pub trace: Trace,
}

pub fn revision_id(key: &ObjectKey, number: u32) -> String {
    format!("{key}/{number}")
}

impl ServiceRecord {
    pub fn desired<'a>(&'a self, key: &'a ObjectKey, catalog: &'a Catalog) -> Desired<'a> {
        let &Self { generation, revision, paused, .. } = self;
        Desired { key, spec: &self.spec, generation, revision, deleting: self.deleted.is_some(), paused, catalog }
    }
}

impl Service {
    pub fn new(record: ServiceRecord) -> Self {
        Self {
            catalog: Catalog::new(BTreeMap::new(), &record.annotations),
            record: record.into(),
            plan: Plan::default(),
            reports: BTreeMap::new(),
            probers: BTreeMap::new(),
            route_generation: 0,
            replan_at: None,
            checks: BTreeMap::new(),
            dependencies: BTreeMap::new(),
            tallies: BTreeMap::new(),
            baseline: Tally::default(),
            rehearsed: None,
            crowded_out: BTreeMap::new(),
            trace: Trace::default(),
        }
    }

    /// Those that are whole, and the cause for each of the others.
    pub fn load_all(
        stored: &mut Snapshot,
        unreadable_members: &BTreeSet<String>,
    ) -> (BTreeMap<ObjectKey, Box<Self>>, BTreeMap<ObjectKey, String>) {
        let (mut plans, route_generation): (BTreeMap<_, _>, _) =
            (stored.take_each::<Plan>().collect(), stored.revision);
        let mut revisions = stored.take::<RevisionRecord>();
        let (mut services, mut damaged) = (BTreeMap::new(), BTreeMap::new());
        for (id, record) in stored.take_each::<ServiceRecord>() {
            let Some(key) = id.split_once('/').map(|(namespace, name)| ObjectKey::new(namespace, name)) else {
                continue;
            };
            let prefix = format!("{id}/");
            let own = revisions.extract_if(prefix.clone()..format!("{id}0"), |_, _| true);
            let own =
                own.filter_map(|(id, revision)| Some((id.strip_prefix(&prefix)?.parse().ok()?, revision))).collect();
            let loaded = record.and_then(|record| Self::assemble(record, plans.remove(&id).transpose()?, own));
            let loaded = loaded.map_err(|cause| format!("{cause}: apply the service again")).and_then(|service| {
                // It would seem to have been removed, and have its copy replaced.
                match service.plan.copies.keys().find(|member| unreadable_members.contains(*member)) {
                    Some(member) => Err(format!(
                        "the store's record of {member} is damaged: let that member join again, or remove it"
                    )),
                    None => Ok(Self { route_generation, ..service }),
                }
            });
            match loaded {
                Ok(service) => drop(services.insert(key, Box::new(service))),
                Err(cause) => {
                    tracing::error!(service = %key, cause, "leaving a service's copies as they are");
                    damaged.insert(key, cause);
                }
            }
        }
        (services, damaged)
    }

    fn assemble(
        mut record: ServiceRecord,
        plan: Option<Plan>,
        revisions: BTreeMap<u32, RevisionRecord>,
    ) -> Result<Self, String> {
        // So that the two share one text.
        if let Some(newest) =
            revisions.get(&record.revision).filter(|it| it.contents.ray_service == record.spec.ray_service)
        {
            record.spec.ray_service = newest.contents.ray_service.clone();
        }
        let catalog = Catalog::new(revisions, &record.annotations);
        let service = Self { catalog, plan: plan.unwrap_or_default(), ..Self::new(record) };
        match service.revisions_in_use(&service.plan).iter().find(|it| !service.catalog.revisions().contains_key(it)) {
            Some(number) => Err(format!("the store's record of revision {number} is missing or damaged")),
            None => Ok(service),
        }
    }

    pub fn desired<'a>(&'a self, key: &'a ObjectKey) -> Desired<'a> {
        self.record.desired(key, &self.catalog)
    }

    pub fn report(&self, member: &str) -> Option<&Report> {
        self.reports.get(member).map(|heard| &heard.report)
    }

    pub fn is_confirmed_gone_from(&self, member: &str) -> bool {
        self.plan.copies.get(member).is_some_and(|copy| copy.removing) && self.report(member).is_some_and(|it| it.gone)
    }

    pub fn revisions_in_use(&self, plan: &Plan) -> BTreeSet<u32> {
        plan.copies
            .values()
            .map(|copy| copy.revision)
            .chain(plan.revisions.good)
            .chain([self.record.revision])
            .collect()
    }
}
