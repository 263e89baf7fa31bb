//! Creating and changing services.

use std::collections::{BTreeMap, BTreeSet};

use rayfleet_planner::Time;
use rayfleet_proto::{AppliedService, ApplyServicesResponse};
use rayfleet_resources::{
    fleet::FleetService,
    names::{ObjectKey, RevisionNumber},
};

use crate::{
    convert::service_ref,
    core::{
        Apply, FleetData, Preconditions, recovery,
        services::{check_hosts, revision_id},
        step::{Step, Subject},
        work_queue::Change,
    },
    error::{Error, Result},
    reasons::Action,
    store::records::{RevisionRecord, ServiceRecord, Source},
};

/// An apply that has passed every check.
pub struct ValidApply {
    pub response: ApplyServicesResponse,
    /// The record that each service would get, whether it differs or not.
    pub records: BTreeMap<ObjectKey, ServiceRecord>,
}

pub fn apply(data: &mut FleetData, request: Apply, step: &mut Step) -> Result<ApplyServicesResponse> {
    let ValidApply { response, records } = validate_apply(data, request, step.now)?;
    for (key, record) in records {
        if data.services.get(&key).is_none_or(|service| *service.record != record) {
            let action = Action::Applied {
                generation: record.generation,
                revision: record.revision,
            };
            step.record(Subject::Service(&key), action);
            store_record(data, key, record, step);
        }
    }
    Ok(response)
}

/// A dry run uses this too, on a snapshot.
pub fn validate_apply(data: &FleetData, request: Apply, now: Time) -> Result<ValidApply> {
    let Apply {
        input,
        preconditions,
        adopt,
    } = request;
    let submitted: BTreeSet<_> = input
        .services
        .iter()
        .map(|submitted| submitted.service.key.to_string())
        .collect();
    if let Some(other) = preconditions
        .expected_versions
        .keys()
        .find(|name| !submitted.contains(*name))
    {
        return Err(Error::invalid(format!(
            "expected_versions: {other:.140} is not in the manifests"
        )));
    }
    let mut response = ApplyServicesResponse {
        services: Vec::new(),
        warnings: input.notices,
    };
    let mut records = BTreeMap::new();
    for submitted in input.services {
        let key = submitted.service.key.clone();
        let before = data.services.get(&key).map(|service| &*service.record);
        let existing = before.filter(|record| record.deleted.is_none());
        if before.is_some_and(|record| record.orphan) {
            let cause = "is being orphaned: wait until its members have confirmed that, or remove those members";
            return Err(Error::Precondition(format!("{key} {cause}")));
        }
        preconditions.check(&key, existing)?;
        if preconditions.source != Source::Api {
            require_reports(data, &key)?;
        }
        let service = submitted.merged_into(existing.map(|record| &record.spec));
        service
            .problems()
            .into_result()
            .map_err(|problems| Error::invalid(format!("{key}: {problems}")))?;
        check_overrides(data, &service)?;
        check_priority(data, &service)?;
        response.warnings.extend(service.warnings());

        let mut record = next_record(before, service, adopt, now);
        record.source = preconditions.source.clone();
        skip_reported_revisions(data, &key, &mut record);
        if let Some(stored) = data.services.get(&key)
            && stored.plan.revisions.failures.contains_key(&record.revision)
        {
            response.warnings.push(format!(
                "{key}: revision {} has failed, and this apply does not change it. To try it again, run \
                 `rayfleet rollout retry`",
                record.revision
            ));
        }
        let outcome = match existing {
            None => "created",
            Some(existing) if *existing == record => "unchanged",
            Some(_) => "configured",
        };
        response.services.push(AppliedService {
            service: service_ref(&key),
            outcome: outcome.into(),
            generation: record.generation,
            ..Default::default()
        });
        records.insert(key, record);
    }
    let is_changed = |(key, record): &(&ObjectKey, &ServiceRecord)| {
        data.services.get(key).is_none_or(|service| *service.record != **record)
    };
    let changed = records.iter().filter(is_changed).collect();
    check_hosts(data, &changed)?;
    check_quotas(data, &changed, now)?;
    if data.fleet.is_frozen && preconditions.source == Source::Api {
        response
            .warnings
            .push("the fleet is frozen, so no copy is placed or changed until it is unfrozen".into());
    }
    Ok(ValidApply { response, records })
}

/// A new revision must not have the number of one that a member runs and that the store has lost.
pub fn skip_reported_revisions(data: &FleetData, key: &ObjectKey, record: &mut ServiceRecord) {
    if data
        .services
        .get(key)
        .is_none_or(|it| it.record.revision != record.revision)
    {
        record.revision = record
            .revision
            .max(recovery::highest_reported_revision(data, key).next());
    }
}

/// A tombstone counts as `before` too: members may still hold its revisions, so the numbers go on.
pub fn next_record(before: Option<&ServiceRecord>, service: FleetService, adopt: bool, now: Time) -> ServiceRecord {
    let FleetService {
        labels,
        annotations,
        spec,
        ..
    } = service;
    let first = ServiceRecord {
        labels,
        annotations,
        spec,
        generation: 1,
        revision: RevisionNumber(1),
        restarted_in: None,
        created: now,
        adopt,
        paused: false,
        orphan: false,
        deleted: None,
        source: Source::default(),
        version: 0,
    };
    let Some(before) = before else { return first };
    let is_new_generation = before.spec != first.spec || before.deleted.is_some();
    let is_new_revision = before.spec.revision() != first.spec.revision();
    ServiceRecord {
        generation: before.generation + u32::from(is_new_generation),
        revision: if is_new_revision {
            before.revision.next()
        } else {
            before.revision
        },
        restarted_in: before.restarted_in,
        created: before.created,
        paused: before.paused && before.deleted.is_none(),
        source: before.source.clone(),
        version: before.version,
        ..first
    }
}

impl Preconditions {
    pub(super) fn check(&self, key: &ObjectKey, existing: Option<&ServiceRecord>) -> Result<()> {
        let version = existing.map(|record| record.version.to_string()).unwrap_or_default();
        if let Some(expected) = self.expected_versions.get(&key.to_string())
            && *expected != version
        {
            return Err(if expected.is_empty() {
                Error::AlreadyExists(format!("{key} exists already"))
            } else {
                Error::Conflict(format!("{key} has changed since it was read; read it again"))
            });
        }
        if self.takes_over {
            return Ok(());
        }
        let cause = match (existing.map(|record| &record.source), &self.source) {
            (Some(Source::Kubernetes(_)), Source::Api) => {
                "comes from the FleetService object of that name: change that, or pass --take-over"
            }
            (Some(Source::Api), Source::Kubernetes(_)) => {
                "comes from the rayfleet API: change it there, or annotate this object with rayfleet.dev/take-over=true"
            }
            _ => return Ok(()),
        };
        Err(Error::Precondition(format!("{key} {cause}")))
    }
}

/// Where the store is in doubt, the members' reports say which revisions exist. A person can wait for those, but
/// FleetService objects are applied as soon as a term begins.
fn require_reports(data: &FleetData, key: &ObjectKey) -> Result<()> {
    if !data.recovery.is_in_doubt(key) {
        return Ok(());
    }
    let unreported = data
        .members
        .iter()
        .find(|(_, member)| !member.has_reported && !member.liveness.is_silent());
    let mut awaited = unreported.map(|(name, _)| name);
    if awaited.is_none() && data.recovery.damaged.contains_key(key) {
        awaited = data.recovery.unreadable_members.first();
    }
    match awaited {
        Some(name) => Err(Error::Precondition(format!(
            "{key} waits to hear what runs in the member {name}"
        ))),
        None => Ok(()),
    }
}

pub fn check_quotas(data: &FleetData, changed: &BTreeMap<&ObjectKey, &ServiceRecord>, now: Time) -> Result<()> {
    let mut usage = data.usage.clone();
    for (key, record) in changed {
        let version = next_version(data);
        usage.add(
            key,
            &ServiceRecord {
                version,
                ..(*record).clone()
            },
        );
        if let Some(revision) = new_revision(data, key, record, now) {
            usage.add(revision_id(key, record.revision), &revision);
        }
    }
    changed
        .keys()
        .try_for_each(|key| usage.check_growth(&data.usage, &key.namespace, &data.tenants))
}

/// The epoch keeps a restored store from giving out a version a second time.
fn next_version(data: &FleetData) -> u64 {
    (data.root.epoch << 32).wrapping_add(data.generation + 1)
}

/// `None` if the record's revision is stored already.
fn new_revision(data: &FleetData, key: &ObjectKey, record: &ServiceRecord, now: Time) -> Option<RevisionRecord> {
    let before = data.services.get(key).map(|service| service.record.revision);
    (before != Some(record.revision)).then(|| record.revision_record(now))
}

fn check_priority(data: &FleetData, FleetService { key, spec, .. }: &FleetService) -> Result<()> {
    let highest = data.tenants.max_priority(&key.namespace);
    if spec.placement.priority <= highest {
        return Ok(());
    }
    let cause = format_args!("an admin allows this namespace at most {highest}");
    Err(Error::invalid(format!("{key}: spec.placement.priority: {cause}")))
}

/// Checks each combination of overrides that some selected member would get.
pub fn check_overrides(data: &FleetData, service: &FleetService) -> Result<()> {
    if service.spec.overrides.is_empty() {
        return Ok(());
    }
    let revision = service.spec.revision();
    let mut checked = BTreeSet::from([Vec::new()]);
    for (name, member) in data.members.iter() {
        let labels = &member.record.labels;
        let overrides = revision.overrides_for(labels);
        if service.spec.placement.member_selector.matches(labels)
            && checked.insert(overrides.clone())
            && let Err(problems) = revision.variant(&overrides, &service.annotations)
        {
            return Err(Error::invalid(format!(
                "{}: in the member {name}: spec.{problems}",
                service.key
            )));
        }
    }
    Ok(())
}

/// Stores a service's new record. Copies that are ahead of the store take it up.
pub fn store_record(data: &mut FleetData, key: ObjectKey, record: ServiceRecord, step: &mut Step) {
    let caught_up = recovery::caught_up(data, &key, &record);
    put_record(data, key.clone(), record, step);
    if let Some(plan) = caught_up {
        recovery::store_caught_up(data, &key, plan, step);
    }
}

/// Stores a record, with its revision if that is new. Alone, this is for a change that says nothing of what should run.
pub fn put_record(data: &mut FleetData, key: ObjectKey, mut record: ServiceRecord, step: &mut Step) {
    record.version = next_version(data);
    step.put(&key, &record);
    if let Some(revision) = new_revision(data, &key, &record, step.now) {
        step.put(revision_id(&key, record.revision), &revision);
    }
    data.recovery.damaged.remove_mut(&key);
    data.services.set_record(&key, record, step.now);
    plan_for_caller(data, key, step);
}

/// Has the service planned before the caller gets its reply, in the caller's trace.
pub fn plan_for_caller(data: &mut FleetData, key: ObjectKey, step: &mut Step) {
    if let Some(service) = data.services.get_mut(&key) {
        service.trace.begin(&step.origin.traceparent, step.now);
    }
    step.changes.push(Change::Commanded(key));
}
