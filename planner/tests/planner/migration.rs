//! Plans that release 0.1.0 stored.
//!
//! Each line of `format1.jsonl` has a plan as that release wrote it, and what that release told users, agents and
//! gateways about each of its copies. Never edit that file.

use std::collections::BTreeSet;

use rayfleet_planner::{CopyReason, Lifecycle, Plan, PlannedCopy, Tier, Update, format1, reasons::Reason};
use serde::Deserialize;
use serde_json::{Value, json};

#[derive(Deserialize)]
struct Case {
    plan: Value,
    expected: Value,
}

impl Case {
    fn migrate(&self) -> Plan {
        serde_json::from_str::<format1::Plan>(&self.plan.to_string())
            .expect("format 1 can be read")
            .into()
    }
}

fn cases() -> Vec<Case> {
    let cases: Vec<_> = include_str!("format1.jsonl")
        .lines()
        .map(|line| serde_json::from_str(line).expect("a valid case"))
        .collect();
    assert!(!cases.is_empty());
    cases
}

fn instruction(plan: &Plan, copy: &PlannedCopy) -> Value {
    if copy.is_removing() {
        return json!("remove");
    }
    json!({
        "revision": copy.revision,
        "capacityPercent": copy.capacity_percent,
        "rebuild": copy.rebuild,
        "knownWakes": copy.endpoints.wakes,
        "role": plan.advertised_role(copy).name(),
    })
}

fn backend(copy: &PlannedCopy) -> Value {
    let (address, tier, wake_address) = match (copy.route(), copy.warm_standby()) {
        (Some((address, Tier::Primary)), _) => (address, "Primary", None),
        (Some((address, Tier::Standby)), _) => (address, "Standby", None),
        (Some((address, Tier::LastResort)), _) => (address, "LastResort", None),
        (None, Some((address, wake_address))) => (address, "Asleep", Some(wake_address)),
        (None, None) => return Value::Null,
    };
    json!({
        "address": address,
        "tier": tier,
        "wakeAddress": wake_address,
        "grpcAddress": copy.endpoints.grpc_address,
        "weight": copy.weight,
        "canServe": copy.health.can_serve,
        "isRelocating": copy.is_relocating(),
    })
}

#[test]
fn a_migrated_plan_gives_the_same_roles_instructions_and_routes() {
    for case in cases() {
        let plan = case.migrate();
        let describe = |copy: &PlannedCopy| {
            json!({
                "role": copy.role().name(),
                "reason": copy.eviction().map_or(copy.reason, CopyReason::from).name(),
                "instruction": instruction(&plan, copy),
                "backend": backend(copy),
            })
        };
        let actual: Value = plan
            .copies
            .iter()
            .map(|(member, copy)| (member.to_string(), describe(copy)))
            .collect();
        assert_eq!(actual, case.expected, "for {}", case.plan);
    }
}

#[test]
fn a_migrated_plan_keeps_its_timers_and_its_history() {
    let copy_fields = [
        ("/previous", "/previous"),
        ("/drainStarted", "/drainStarted"),
        ("/reached", "/health/reached"),
        ("/hasServed", "/health/hasServed"),
        ("/fit", "/health/canServe"),
        ("/givenUp", "/health/givenUp"),
        ("/troubledSince", "/health/unhealthySince"),
        ("/restsUntil", "/health/backoffUntil"),
        ("/displaced", "/failback/displaced"),
        ("/steadySince", "/failback/steadySince"),
        ("/bakingSince", "/update/since"),
        ("/relocation/from", "/lifecycle/from"),
        ("/relocation/step", "/lifecycle/step"),
    ];
    let plan_fields = [
        ("/flaps", "/flaps"),
        ("/avoided", "/avoided"),
        ("/revisions/good", "/revisions/good"),
        ("/revisions/usualErrorPercent", "/revisions/baseline/errorPercent"),
    ];
    let compare = |old: &Value, new: &Value, fields: &[(&str, &str)]| {
        for (old_path, new_path) in fields {
            let old_value = old.pointer(old_path).unwrap_or(&Value::Null);
            assert_eq!(
                new.pointer(new_path).unwrap_or(&Value::Null),
                old_value,
                "{old_path} of {old}"
            );
        }
    };
    for case in cases() {
        let plan = case.migrate();
        compare(&case.plan, &json!(plan), &plan_fields);
        let failures = case.plan["revisions"]["failures"].as_object().unwrap().iter();
        let causes = failures.map(|(revision, failure)| (revision.clone(), json!({"cause": failure["cause"]})));
        assert_eq!(json!(plan.revisions.failures), causes.collect::<Value>());
        for (member, copy) in &plan.copies {
            let old = &case.plan["copies"][member.as_str()];
            compare(old, &json!(copy), &copy_fields);
            assert_eq!(old["proven"], copy.is_proven(), "{old}");
            assert_eq!(old["vacating"], copy.is_vacating(), "{old}");
        }
    }
}

#[test]
fn format_2_keeps_everything_and_does_not_misread_format_1() {
    for case in cases() {
        let plan = case.migrate();
        let stored = serde_json::to_string(&plan).unwrap();
        assert_eq!(serde_json::from_str::<Plan>(&stored).unwrap(), plan);
        if !plan.copies.is_empty() {
            assert!(serde_json::from_value::<Plan>(case.plan).is_err());
        }
    }
}

#[test]
fn the_fixture_has_a_copy_in_every_state() {
    let mut states = BTreeSet::new();
    for copy in cases().iter().flat_map(|case| case.migrate().copies.into_values()) {
        states.insert(match copy.lifecycle() {
            Lifecycle::Relocating(_) => "relocating",
            Lifecycle::Standby => "standby",
            Lifecycle::Active => "active",
            Lifecycle::Evicted { is_active: true, .. } => "evicted and active",
            Lifecycle::Evicted { is_active: false, .. } => "evicted",
            Lifecycle::Draining { eviction: Some(_) } => "draining after an eviction",
            Lifecycle::Draining { eviction: None } => "draining",
            Lifecycle::Removing { eviction: Some(_) } => "removing after an eviction",
            Lifecycle::Removing { eviction: None } => "removing",
        });
        states.insert(match copy.update() {
            Update::Proven => "proven",
            Update::Vacating => "vacating",
            Update::Deploying { is_vacating: true } => "deploying without traffic",
            Update::Deploying { is_vacating: false } => "deploying",
            Update::Baking { is_vacating: true, .. } => "baking without traffic",
            Update::Baking { is_vacating: false, .. } => "baking",
        });
    }
    assert_eq!(states.len(), 15, "{states:?}");
}
