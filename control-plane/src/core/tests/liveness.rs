use std::time::Duration;

use rayfleet_proto::SessionRequest;

use super::{Fleet, SESSION, key, serving};
use crate::{
    core::{Event, Observation},
    reasons::MemberState,
};

impl Fleet {
    fn state_of(&self, member: &str) -> MemberState {
        self.state.data().members.require(member).unwrap().state()
    }
}

#[test]
fn an_idle_fleet_writes_nothing() {
    let mut fleet = Fleet::serving();
    let stored = fleet.store.clone();
    fleet.wait(600, &["east", "west"]);
    assert_eq!(fleet.store, stored);
}

#[test]
fn a_report_has_only_its_own_service_planned() {
    let mut fleet = Fleet::serving();
    fleet.deploy("other", "east");
    let message = SessionRequest {
        copies: vec![serving("chat", "east", 1)],
        ..SessionRequest::default()
    };
    fleet
        .handle(Event::Observation(Observation::Agent {
            member: "east".into(),
            session: SESSION,
            message,
        }))
        .unwrap();
    assert!(fleet.state.queue.contains(&key("chat")));
    assert!(!fleet.state.queue.contains(&key("other")));
}

#[test]
fn a_silent_member_is_probed_and_is_replaced_only_when_the_probes_fail() {
    let mut fleet = Fleet::serving();
    assert!(fleet.probed[&key("chat")].is_empty());
    fleet.wait(60, &["west"]);
    assert_eq!(fleet.state_of("east"), MemberState::Silent);
    assert_eq!(fleet.probed[&key("chat")], ["east"]);
    assert!(fleet.assignment("west", "chat").is_none());

    fleet.gateway_probes("chat", "east", false);
    assert!(fleet.assignment("west", "chat").is_some());
}

#[test]
fn silence_during_a_stall_is_held_against_nobody() {
    let mut fleet = Fleet::serving();
    fleet.now = fleet.now + Duration::from_secs(60);
    fleet.observe(Observation::Stalled);
    fleet.observe(Observation::Tick);
    assert_eq!(fleet.state_of("east"), MemberState::Awaited);

    fleet.wait(6, &["west"]);
    assert_eq!(fleet.state_of("east"), MemberState::Silent);
    assert_eq!(fleet.state_of("west"), MemberState::Ready);
}

#[test]
fn a_restart_publishes_the_same_routes_and_instructions() {
    let fleet = Fleet::serving();
    let restarted = Fleet::load(fleet.store.clone(), fleet.now);
    assert_eq!(restarted.routed_members("chat"), ["east"]);
    assert_eq!(restarted.routes, fleet.routes);
    assert_eq!(restarted.actions, fleet.actions);
    assert_eq!(restarted.store, fleet.store);
}
