use std::time::Duration;

use rayfleet_planner::format1;
use rayfleet_proto::{CopyReport, Position};
use rayfleet_resources::names::RevisionNumber;
use rayfleet_startup::join::Role;
use serde_json::{Value, json};

use super::{Fleet, apply, key, manifest, serving};
use crate::{
    core::{Command, Peers, restore},
    query,
    store::{
        Contents, Transaction, migrate,
        records::{Grant, IdentityRecord, Root},
    },
};

impl Fleet {
    /// The control plane that `backup` gives, once the gateway has offered it this fleet's routes.
    fn restored_from(&self, backup: Contents) -> Self {
        let root = Root::of(&backup).unwrap().unwrap();
        let mut store = Contents::default();
        store.apply(&restore(backup, root, self.now).unwrap());
        let mut restored = Self::load(store, self.now);
        let position = self.state.data().position();
        restored.connect_gateway(position).unwrap();
        restored
            .command(Command::OfferRoutes {
                position,
                routes: self.routes.values().cloned().collect(),
                revoked: Peers::of(self.state.data()).for_gateways.revoked().cloned().collect(),
            })
            .unwrap();
        restored
    }

    fn differences(&self) -> Vec<String> {
        let differences = query::differences(self.state.data()).differences.into_iter();
        differences
            .map(|difference| format!("{} {}", difference.reason, difference.member))
            .collect()
    }
}

#[test]
fn a_service_that_the_backup_lacks_stays_routed_and_is_taken_up_where_it_runs() {
    let mut fleet = Fleet::serving();
    let backup = fleet.store.clone();
    fleet.deploy("newer", "west");

    let mut restored = fleet.restored_from(backup);
    assert_eq!(restored.routes, fleet.routes);
    restored.connect("east", vec![serving("chat", "east", 1)]);
    restored.connect("west", vec![serving("newer", "west", 1)]);
    restored.wait(10, &["east", "west"]);
    assert_eq!(restored.differences(), ["UnknownCopy west", "InheritedRoute west"]);
    assert!(restored.actions.is_empty(), "no agent is instructed in restore mode");

    restored
        .command(apply(manifest("newer", json!({"placement": {"prefer": ["east"]}}))))
        .unwrap();
    restored.command(Command::SetFrozen(false)).unwrap();
    assert_eq!(
        restored.assignment("west", "newer").unwrap().revision,
        2,
        "1 may have had other contents"
    );
    assert_eq!(restored.routed_members("newer"), ["west"]);
}

#[test]
fn an_inherited_route_goes_with_its_copy() {
    let mut fleet = Fleet::serving();
    let backup = fleet.store.clone();
    fleet.deploy("newer", "west");
    let mut restored = fleet.restored_from(backup);
    restored.connect("west", vec![serving("newer", "west", 1)]);
    restored.command(Command::SetFrozen(false)).unwrap();
    restored.wait(1, &["west"]);
    assert_eq!(restored.routed_members("newer"), ["west"]);

    restored.report(
        "west",
        CopyReport {
            gone: true,
            ..serving("newer", "west", 0)
        },
    );
    restored.wait(1, &["west"]);
    assert!(!restored.routes.contains_key(&key("newer")));
}

#[test]
fn a_restore_voids_the_join_tokens_and_starts_a_later_epoch() {
    let fleet = Fleet::serving();
    assert!(fleet.state.data().credentials.join_token("token of east").is_some());
    let restored = fleet.restored_from(fleet.store.clone());
    let data = restored.state.data();
    assert!(data.credentials.join_token("token of east").is_none());
    assert!(data.credentials.identity("key of east").is_some());
    assert!(data.fleet.is_frozen && data.position() > fleet.state.data().position());
}

#[test]
fn a_gateway_that_is_ahead_of_the_store_freezes_the_fleet_and_a_member_is_only_refused() {
    let mut fleet = Fleet::serving();
    let ahead = Position {
        generation: fleet.store.revision + 100,
        ..fleet.state.data().position()
    };
    assert!(fleet.open_session("east", ahead).is_err());
    assert!(
        fleet.open_session("east", Position::default()).is_err(),
        "later writes must not make it good"
    );
    assert!(!fleet.has_term_ended && !fleet.state.data().fleet.is_frozen);

    assert!(fleet.connect_gateway(ahead).is_err());
    assert!(fleet.has_term_ended);
    let mut next_term = Fleet::load(fleet.store.clone(), fleet.now);
    assert!(next_term.state.data().fleet.is_frozen && next_term.state.data().recovery.is_restoring());
    next_term.connect_gateway(ahead).unwrap();
    next_term.open_session("east", ahead).unwrap();
}

#[test]
fn a_damaged_plan_affects_one_service_and_applying_it_again_keeps_its_copy() {
    let mut fleet = Fleet::serving();
    fleet.deploy("other", "east");
    fleet.store.entries.insert("plans/default/chat".into(), b"{".into());

    let mut fleet = Fleet::load(fleet.store, fleet.now);
    assert!(fleet.routes[&key("chat")].uncertain);
    assert!(fleet.assignment("east", "chat").is_none() && fleet.assignment("east", "other").is_some());
    fleet.connect("east", vec![serving("chat", "east", 1), serving("other", "east", 1)]);
    fleet.connect("west", Vec::new());
    fleet
        .command(apply(manifest("chat", json!({"placement": {"prefer": ["west"]}}))))
        .unwrap();
    assert!(fleet.assignment("east", "chat").is_some());
    assert_eq!(fleet.routed_members("chat"), ["east"]);
}

#[test]
fn a_store_of_format_1_is_migrated_once_and_a_damaged_plan_stays_as_it_is() {
    let fleet = Fleet::serving();
    let mut stored = fleet.store.clone();
    let mut root: Value = serde_json::from_slice(&stored.entries[Root::KEY]).unwrap();
    root["format"] = json!(1);
    let copy = json!({
        "role": "active", "revision": 1, "capacityPercent": 100, "weight": 100, "address": super::address("east"),
        "reached": true, "hasServed": true, "fit": true, "proven": true,
    });
    let plan = json!({"copies": {"east": copy}, "revisions": {"good": 1}});
    assert!(serde_json::from_value::<format1::Plan>(plan.clone()).is_ok());
    stored.entries.insert(Root::KEY.into(), root.to_string().into());
    stored
        .entries
        .insert("plans/default/chat".into(), plan.to_string().into());
    stored.entries.insert("plans/default/damaged".into(), b"{".into());

    for expected_writes in [1, 0] {
        let mut root = Root::of(&stored).unwrap().unwrap();
        let mut transaction = Transaction::default();
        migrate(&stored, &mut root, &mut transaction);
        transaction.put("", &root);
        let writes = transaction.encode().unwrap();
        assert_eq!(
            writes.keys().filter(|key| key.starts_with("plans/")).count(),
            expected_writes
        );
        stored.apply(&writes);
    }
    let migrated = Fleet::load(stored, fleet.now);
    assert_eq!(migrated.routes, fleet.routes);
    assert_eq!(migrated.actions, fleet.actions);
}

#[test]
fn a_service_that_needs_a_key_is_not_opened_by_a_restore() {
    let fleet = Fleet::serving();
    let mut restored = fleet.restored_from(fleet.store.clone());
    let keyed = CopyReport {
        needs_key: true,
        ..serving("newer", "west", 1)
    };
    restored.connect("west", vec![keyed, serving("open", "west", 1)]);
    restored.wait(1, &["west"]);
    assert!(restored.routes[&key("newer")].needs_key && !restored.routes[&key("open")].needs_key);

    let closed = manifest("open", json!({"traffic": {"access": "Key"}}));
    restored.command(apply(closed)).unwrap();
    assert!(restored.routes[&key("open")].needs_key);
}

#[test]
fn a_service_that_has_come_to_need_a_key_must_be_applied_before_the_fleet_is_unfrozen() {
    let mut fleet = Fleet::serving();
    let backup = fleet.store.clone();
    let closed = || apply(manifest("chat", json!({"traffic": {"access": "Key"}})));
    fleet.command(closed()).unwrap();

    let mut restored = fleet.restored_from(backup);
    let refusal = restored.command(Command::SetFrozen(false)).err().unwrap().to_string();
    assert!(
        refusal.contains("chat needs a client key") && restored.routes[&key("chat")].needs_key,
        "{refusal}"
    );
    restored.command(closed()).unwrap();
    restored.command(Command::SetFrozen(false)).unwrap();
    assert!(restored.routes[&key("chat")].needs_key);
}

#[test]
fn what_was_revoked_after_the_backup_is_revoked_again() {
    let mut fleet = Fleet::serving();
    for (id, role) in [("kept", Role::Client), ("client", Role::Client), ("admin", Role::Admin)] {
        let token = IdentityRecord {
            name: id.into(),
            grant: Grant {
                role,
                namespaces: Vec::new(),
                services: Vec::new(),
            },
            created: fleet.now,
            expires: Some(fleet.now + Duration::from_secs(3600)),
            ..fleet
                .state
                .data()
                .credentials
                .with_role(Role::Member)
                .next()
                .unwrap()
                .1
                .clone()
        };
        fleet.command(Command::CreateApiToken { id: id.into(), token }).unwrap();
    }
    let backup = fleet.store.clone();
    for subject in ["client/client", "admin/admin", "member/west"] {
        fleet
            .command(Command::Revoke {
                subject: subject.into(),
            })
            .unwrap();
    }
    let trusted = |fleet: &Fleet| fleet.state.data().credentials.list(fleet.now);
    assert_eq!(
        trusted(&fleet.restored_from(backup)),
        Vec::from_iter(trusted(&fleet).into_iter().filter(|it| it.kind != "JoinToken"))
    );
}

#[test]
fn after_a_restore_a_pause_adopts_no_copy_and_an_undo_reuses_no_revision_number() {
    let mut fleet = Fleet::serving();
    let first = fleet
        .state
        .data()
        .services
        .get(&key("chat"))
        .unwrap()
        .catalog
        .get(RevisionNumber(1))
        .unwrap()
        .clone();
    fleet.command(Command::RestartRollout(key("chat"))).unwrap();
    let mut restored = fleet.restored_from(fleet.store.clone());
    restored.connect("west", vec![serving("chat", "west", 7)]);
    let pause = Command::SetPaused {
        service: key("chat"),
        paused: true,
    };
    restored.command(pause).unwrap();
    assert!(restored.differences().contains(&"UnknownCopy west".into()));

    let mut older = first.contents.ray_service.tree();
    older["serveConfigV2"] = "applications: [{name: model, import_path: 'older:app'}]".into();
    let mut revision = Box::new((*first).clone());
    revision.contents.ray_service = older.into();
    restored
        .command(Command::UndoRollout {
            service: key("chat"),
            to: RevisionNumber(1),
            revision,
        })
        .unwrap();
    assert_eq!(
        restored
            .state
            .data()
            .services
            .get(&key("chat"))
            .unwrap()
            .record
            .revision,
        RevisionNumber(8)
    );
}
