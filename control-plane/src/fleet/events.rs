//! The stored record of decisions and orders.

use std::{collections::BTreeMap, sync::LazyLock};

use prometheus_client::metrics::{counter::Counter, family::Family};
use rayfleet_proto::{Event, ListEventsResponse};
use rayfleet_resources::names::ObjectKey;
use rayfleet_startup::join::Role;

use super::{Coordinator, service_ref};
use crate::{
    access::Principal,
    clock,
    store::{Changes, records::EventRecord},
};

/// The oldest go first.
const MAX_EVENTS: usize = 10_000;
const MAX_TEXT_BYTES: usize = 500;

pub static DECISIONS: LazyLock<Family<[(&str, String); 1], Counter>> = LazyLock::new(Family::default);

/// By sequence number, in hex.
pub struct Events(BTreeMap<String, EventRecord>);

impl Events {
    pub fn new(stored: BTreeMap<String, EventRecord>) -> Self {
        Self(stored)
    }

    /// It is stored along with the change that it is about.
    pub fn stage(&mut self, changes: &mut Changes, mut event: EventRecord) {
        for text in [&mut event.message, &mut event.evidence] {
            text.truncate(text.floor_char_boundary(MAX_TEXT_BYTES));
        }
        // Not the evidence, which may quote Ray, and so a Serve config.
        let service = event.service.as_ref().map(ToString::to_string);
        let EventRecord { member, reason, actor, message, .. } = &event;
        tracing::info!(service, member, reason, actor, "{message}");
        DECISIONS.get_or_create(&[("reason", event.reason.clone())]).inc();
        let last = self.0.last_key_value().and_then(|(id, _)| u64::from_str_radix(id, 16).ok());
        let id = format!("{:016x}", last.map_or(0, |last| last + 1));
        changes.put(&id, &event);
        self.0.insert(id, event);
        while self.0.len() > MAX_EVENTS {
            self.0.pop_first().into_iter().for_each(|(id, _)| changes.delete::<EventRecord>(id));
        }
    }
}

impl Coordinator {
    /// The start of a transaction, with the event that says what it does and who has ordered that.
    pub(super) fn order(
        &mut self,
        service: Option<&ObjectKey>,
        member: &str,
        reason: &str,
        message: impl Into<String>,
    ) -> Changes {
        let mut changes = Changes::default();
        self.record_order(&mut changes, service, member, reason, message.into());
        changes
    }

    pub(super) fn record_order(
        &mut self,
        changes: &mut Changes,
        service: Option<&ObjectKey>,
        member: &str,
        reason: &str,
        message: String,
    ) {
        let (time, service, member, reason) = (clock::now(), service.cloned(), member.to_owned(), reason.to_owned());
        let (actor, evidence) = (self.actor.clone(), String::new());
        self.events.stage(changes, EventRecord { time, service, member, reason, message, evidence, actor });
    }

    /// Only admins see those that are about no service.
    pub fn list_events(
        &self,
        caller: &Principal,
        service: Option<&ObjectKey>,
        member: &str,
        limit: u32,
    ) -> ListEventsResponse {
        let matches = |event: &&EventRecord| {
            (service.is_none() || event.service.as_ref() == service)
                && (member.is_empty() || event.member == member)
                && event
                    .service
                    .as_ref()
                    .map_or(caller.is(Role::Admin), |key| caller.is_in(Role::Viewer, &key.namespace))
        };
        let newest =
            self.events.0.values().rev().filter(matches).take(if limit == 0 { MAX_EVENTS } else { limit as usize });
        let describe = |EventRecord { time, service, member, reason, message, evidence, actor }| {
            let (time, service) = (Some(clock::timestamp(time)), service.as_ref().and_then(service_ref));
            Event { time, service, member, reason, message, evidence, actor }
        };
        let mut events: Vec<_> = newest.cloned().map(describe).collect();
        events.reverse();
        ListEventsResponse { events }
    }
}
