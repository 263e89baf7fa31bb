//! The handling of one event, while it is under way.

use std::fmt::Display;

use rayfleet_planner::Time;
use rayfleet_reasons::Reason;
use rayfleet_resources::names::ObjectKey;

use super::{Effects, Origin, work_queue::Change};
use crate::{
    reasons::Action,
    store::records::{EventRecord, Record},
};

/// Collects what a handler has done. A handler checks everything that can refuse a command before it changes anything.
pub struct Step {
    pub now: Time,
    pub origin: Origin,
    pub effects: Effects,
    /// What has changed, from which the work queue finds the services to plan.
    pub changes: Vec<Change>,
    /// The services whose routes are built again once the transaction's generation is known.
    pub outdated_routes: Vec<ObjectKey>,
    /// What gateways and members are told about each other may have changed.
    pub are_peers_outdated: bool,
}

/// What an event in the log is about.
pub enum Subject<'a> {
    Fleet,
    Member(&'a str),
    Service(&'a ObjectKey),
    Copy(&'a ObjectKey, &'a str),
}

impl Step {
    pub fn new(now: Time, origin: Origin) -> Self {
        Self {
            now,
            origin,
            effects: Effects::default(),
            changes: Vec::new(),
            outdated_routes: Vec::new(),
            are_peers_outdated: false,
        }
    }

    pub fn put<R: Record>(&mut self, id: impl Display, record: &R) {
        self.effects.transaction.put(id, record);
    }

    pub fn delete<R: Record>(&mut self, id: impl Display) {
        self.effects.transaction.delete::<R>(id);
    }

    /// Records what was done, and who asked for it, in the same transaction.
    pub fn record(&mut self, subject: Subject<'_>, action: Action) {
        let (service, member) = match subject {
            Subject::Fleet => (None, ""),
            Subject::Member(member) => (None, member),
            Subject::Service(key) => (Some(key.clone()), ""),
            Subject::Copy(key, member) => (Some(key.clone()), member),
        };
        self.effects.events.push(EventRecord {
            time: self.now,
            service,
            member: member.to_owned(),
            reason: action.name().to_owned(),
            message: action.to_string(),
            evidence: String::new(),
            actor: self.origin.actor.clone(),
        });
    }
}
