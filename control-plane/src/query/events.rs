//! The events that a caller may see.

use rayfleet_proto::{Event, ListEventsResponse};
use rayfleet_resources::names::ObjectKey;
use rayfleet_startup::join::Role;

use crate::{
    convert::{service_ref, timestamp},
    core::FleetData,
    identity::Principal,
    store::records::EventRecord,
};

pub struct EventFilter {
    pub service: Option<ObjectKey>,
    /// Empty for any member.
    pub member: String,
    /// Only so many of the newest. 0 stands for all.
    pub limit: u32,
}

impl EventFilter {
    fn matches(&self, event: &EventRecord) -> bool {
        let is_service = self.service.is_none() || event.service == self.service;
        is_service && (self.member.is_empty() || event.member == self.member)
    }
}

/// Only admins see the events that are about no service.
fn may_see(caller: &Principal, event: &EventRecord) -> bool {
    match &event.service {
        Some(key) => caller.is_in(Role::Viewer, &key.namespace),
        None => caller.is(Role::Admin),
    }
}

/// Oldest first.
pub fn events(data: &FleetData, caller: &Principal, filter: &EventFilter) -> ListEventsResponse {
    let limit = if filter.limit == 0 {
        usize::MAX
    } else {
        filter.limit as usize
    };
    let newest = data
        .events
        .newest_first()
        .filter(|event| filter.matches(event) && may_see(caller, event));
    let mut events: Vec<_> = newest.take(limit).cloned().map(describe).collect();
    events.reverse();
    ListEventsResponse { events }
}

fn describe(event: EventRecord) -> Event {
    let EventRecord {
        time,
        service,
        member,
        reason,
        message,
        evidence,
        actor,
    } = event;
    let service = service.as_ref().and_then(service_ref);
    Event {
        time: Some(timestamp(time)),
        service,
        member,
        reason,
        message,
        evidence,
        actor,
    }
}
