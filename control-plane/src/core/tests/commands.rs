use rayfleet_proto::{CopyReport, instruction::Action};
use rayfleet_resources::manifest::{Source, read};
use serde_json::json;

use super::{Fleet, apply, key, manifest, serving};
use crate::{
    core::{Apply, Command, Event, Observation, Origin, Preconditions, SessionId},
    error::Error,
    query,
    store::records::MemberUse,
};

#[test]
fn an_apply_is_stored_with_its_plan_in_one_transaction_and_the_same_again_writes_nothing() {
    let mut fleet = Fleet::with_members(&["east"]);
    let before = fleet.store.revision;
    fleet
        .handle(Event::Command(apply(manifest("chat", json!({}))), Origin::default()))
        .unwrap();
    assert_eq!(fleet.store.revision, before + 1);
    assert_eq!(fleet.assignment("east", "chat").unwrap().revision, 1);

    fleet.settle();
    let stored = fleet.store.clone();
    fleet.command(apply(manifest("chat", json!({})))).unwrap();
    assert_eq!(fleet.store, stored);
}

#[test]
fn an_apply_with_one_refused_service_changes_nothing() {
    let mut fleet = Fleet::serving();
    let stored = fleet.store.clone();
    let fine = manifest("fine", json!({})).to_string();
    let thief = manifest("thief", json!({"traffic": {"hosts": ["chat.default"]}})).to_string();
    let sources = [
        Source {
            name: "fine",
            text: &fine,
        },
        Source {
            name: "thief",
            text: &thief,
        },
    ];
    let input = read(&sources, "default").unwrap();
    let refusal = fleet.command(Command::Apply(Apply {
        input,
        preconditions: Preconditions::default(),
        adopt: false,
    }));
    assert!(
        refusal
            .unwrap_err()
            .to_string()
            .contains("chat.default already belongs to default/chat")
    );
    assert_eq!(fleet.store, stored);
    assert!(fleet.state.data().services.get(&key("fine")).is_none());
}

#[test]
fn a_dry_run_places_the_copy_only_in_its_answer() {
    let fleet = Fleet::with_members(&["east"]);
    let Command::Apply(request) = apply(manifest("chat", json!({}))) else {
        unreachable!()
    };
    let response = query::dry_run(fleet.state.data(), request, fleet.now).unwrap();
    assert_eq!(response.services[0].preview.as_ref().unwrap().copies[0].member, "east");
    assert!(fleet.state.data().services.get(&key("chat")).is_none());
}

#[test]
fn a_deleted_service_stays_until_the_gateways_and_its_member_have_confirmed() {
    let mut fleet = Fleet::serving();
    fleet
        .command(Command::Delete {
            service: key("chat"),
            preconditions: Preconditions::default(),
            orphan: false,
        })
        .unwrap();
    assert!(fleet.routed_members("chat").is_empty());
    assert!(
        fleet.assignment("east", "chat").is_some(),
        "the gateway has not acknowledged"
    );

    fleet.wait(2, &["east", "west"]);
    assert!(matches!(
        fleet.actions[&("east".to_owned(), key("chat"))],
        Action::Remove(_)
    ));
    assert!(fleet.store.entries.contains_key("services/default/chat"));

    fleet.report(
        "east",
        CopyReport {
            gone: true,
            ..serving("chat", "east", 0)
        },
    );
    let left: Vec<_> = fleet
        .store
        .entries
        .keys()
        .filter(|name| name.contains("default/chat"))
        .collect();
    assert!(left.is_empty(), "{left:?}");
    assert!(fleet.routes.is_empty() && fleet.actions.is_empty());
}

#[test]
fn a_higher_priority_gets_planned_first() {
    let mut fleet = Fleet::with_members(&["east"]);
    fleet
        .command(Command::SetMemberUse {
            member: "east".into(),
            usage: MemberUse::Cordoned,
        })
        .unwrap();
    for (name, priority) in [("a", 0), ("urgent", 5), ("b", 1)] {
        fleet
            .command(apply(manifest(name, json!({"placement": {"priority": priority}}))))
            .unwrap();
    }
    fleet.events.clear();
    fleet
        .command(Command::SetMemberUse {
            member: "east".into(),
            usage: MemberUse::Open,
        })
        .unwrap();
    assert_eq!(fleet.events, ["MemberOpen ", "Placed urgent", "Placed b", "Placed a"]);
}

#[test]
fn the_messages_of_a_replaced_session_are_refused() {
    let mut fleet = Fleet::with_members(&["east"]);
    let stale = Observation::Agent {
        member: "east".into(),
        session: SessionId(0),
        message: Default::default(),
    };
    assert!(matches!(
        fleet.handle(Event::Observation(stale)),
        Err(Error::Conflict(_))
    ));
}
