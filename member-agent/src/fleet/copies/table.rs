//! What the agent knows about each copy beyond its Kubernetes objects, and which copies are due a report.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::Arc,
};

use anyhow::Result;
use parking_lot::Mutex;
use rayfleet_proto::{AddressChange, Position, instruction::Action};
use rayfleet_resources::names::ObjectKey;
use tokio::sync::Notify;

use crate::{kubernetes::write, operator::ray_service::ObservedStatus};

pub struct CopyInstruction {
    pub action: Action,
    pub position: Position,
    /// Taken by the first pass, so that later repairs are no part of that trace.
    pub traceparent: Mutex<Option<String>>,
}

/// What came of an instruction, where the RayService cannot show it.
#[derive(Clone)]
pub enum ApplyOutcome {
    Gone,
    Failed(String),
}

/// A copy that is due a report.
pub struct DirtyCopy {
    pub key: ObjectKey,
    pub outcome: Option<ApplyOutcome>,
}

pub struct CopyTable {
    rows: Mutex<Rows>,
    reports_ready: Arc<Notify>,
}

#[derive(Default)]
struct Rows {
    /// The newest instruction for each service. Without one, a copy is left as it is.
    instructions: BTreeMap<ObjectKey, Arc<CopyInstruction>>,
    outcomes: BTreeMap<ObjectKey, ApplyOutcome>,
    companion_failures: BTreeMap<ObjectKey, String>,
    /// What Ray says of the copies that KubeRay runs.
    observed: BTreeMap<ObjectKey, ObservedStatus>,
    /// The copies that the gateways have reached through the ingress, while they were exposed plainly too.
    switched: BTreeSet<ObjectKey>,
    dirty: BTreeSet<ObjectKey>,
}

impl CopyTable {
    pub fn new(reports_ready: Arc<Notify>) -> Self {
        Self {
            rows: Mutex::default(),
            reports_ready,
        }
    }

    pub fn instruct(&self, key: ObjectKey, action: Action, position: Position, traceparent: String) {
        let has_switched = matches!(&action, Action::Run(it) if it.address_change() != AddressChange::Unspecified);
        let instruction = CopyInstruction {
            action,
            position,
            traceparent: Mutex::new(Some(traceparent)),
        };
        let mut rows = self.rows.lock();
        if has_switched {
            rows.switched.insert(key.clone());
        }
        rows.outcomes.remove(&key);
        rows.instructions.insert(key, Arc::new(instruction));
    }

    /// The copies stay as they are, but are no longer repaired.
    pub fn forget_instructions(&self) {
        self.rows.lock().instructions.clear();
    }

    pub fn instruction(&self, key: &ObjectKey) -> Option<Arc<CopyInstruction>> {
        self.rows.lock().instructions.get(key).cloned()
    }

    pub fn has_switched(&self, key: &ObjectKey) -> bool {
        self.rows.lock().switched.contains(key)
    }

    pub fn instructed_keys(&self) -> Vec<ObjectKey> {
        self.rows.lock().instructions.keys().cloned().collect()
    }

    pub fn record_pass(
        &self,
        key: &ObjectKey,
        instruction: Option<&Arc<CopyInstruction>>,
        result: &Result<Option<ApplyOutcome>>,
    ) {
        let mut rows = self.rows.lock();
        // A newer instruction has its own pass coming, and this result says nothing about it.
        if rows.instructions.get(key).map(Arc::as_ptr) == instruction.map(Arc::as_ptr) {
            match result {
                Ok(None) => rows.outcomes.remove(key),
                Ok(Some(outcome)) => rows.outcomes.insert(key.clone(), outcome.clone()),
                Err(error) if write::is_conflict(error) => None,
                Err(error) => rows
                    .outcomes
                    .insert(key.clone(), ApplyOutcome::Failed(write::explain(error))),
            };
        }
        rows.dirty.insert(key.clone());
        self.reports_ready.notify_one();
    }

    pub fn companion_failure(&self, key: &ObjectKey) -> Option<String> {
        self.rows.lock().companion_failures.get(key).cloned()
    }

    pub fn set_companion_failure(&self, key: &ObjectKey, failure: Option<String>) {
        let failures = &mut self.rows.lock().companion_failures;
        match failure {
            Some(failure) => failures.insert(key.clone(), failure),
            None => failures.remove(key),
        };
    }

    pub fn observed(&self, key: &ObjectKey) -> Option<ObservedStatus> {
        self.rows.lock().observed.get(key).cloned()
    }

    pub fn set_observed(&self, key: &ObjectKey, observed: ObservedStatus) {
        self.rows.lock().observed.insert(key.clone(), observed);
        self.mark_dirty(key);
    }

    pub fn forget_observed(&self, key: &ObjectKey) {
        self.rows.lock().observed.remove(key);
    }

    pub fn mark_dirty(&self, key: &ObjectKey) {
        self.rows.lock().dirty.insert(key.clone());
        self.reports_ready.notify_one();
    }

    /// Marks the copies that exist, and those of which there is only an outcome.
    pub fn mark_all_dirty(&self, existing: Vec<ObjectKey>) {
        let Rows { outcomes, dirty, .. } = &mut *self.rows.lock();
        dirty.extend(existing.into_iter().chain(outcomes.keys().cloned()));
        self.reports_ready.notify_one();
    }

    pub fn take_dirty(&self) -> Vec<DirtyCopy> {
        let mut rows = self.rows.lock();
        let mut dirty = Vec::new();
        for key in mem::take(&mut rows.dirty) {
            let outcome = rows.outcomes.get(&key).cloned();
            // If this report is lost, the next session brings the removal again.
            if matches!(outcome, Some(ApplyOutcome::Gone)) {
                rows.outcomes.remove(&key);
                rows.instructions.remove(&key);
                rows.switched.remove(&key);
                rows.companion_failures.remove(&key);
            }
            dirty.push(DirtyCopy { key, outcome });
        }
        dirty
    }
}
