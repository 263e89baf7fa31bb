//! Sizing deployments whose settings are in the application's code.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{super::code_settings::CodeSettings, Desired, desired};
use crate::serve::state::ServeState;

fn kept_at(least: u32, config: &str) -> Desired {
    Desired {
        min_replicas: Some([("chat#Model".to_owned(), least)].into()),
        ..desired(&[("serveConfigV2", &format!("{config:?}"))])
    }
}

fn built(status: &str, in_force: &Value, replica: &str) -> ServeState {
    let model = json!({"deployment_config": in_force, "replicas": [{"state": replica}]});
    let application = json!({"status": status, "deployments": {"Model": model}});
    serde_json::from_value(json!({"applications": {"chat": application}})).unwrap()
}

fn deployments(settings: &CodeSettings, desired: &Desired) -> Value {
    settings.submission(desired).config.application("chat")["deployments"].clone()
}

const CONFIG: &str = "applications: [{name: chat, import_path: a}]";

#[test]
fn autoscaling_is_copied_into_the_config_only_while_no_replica_would_be_lost_and_then_stays() {
    let in_force = json!({"autoscaling_config": {"min_replicas": 1, "max_replicas": 8, "initial_replicas": null}});
    let (mut settings, mut building) = (CodeSettings::default(), BTreeSet::new());
    let wanted = kept_at(4, CONFIG);
    settings.learn(&wanted, &built("DEPLOYING", &in_force, "RUNNING"), &mut building);
    assert_eq!(deployments(&settings, &wanted), Value::Null);

    building.insert("chat".to_owned());
    settings.learn(&wanted, &built("DEPLOYING", &in_force, "RUNNING"), &mut building);
    let with_minimum =
        |least| json!([{"name": "Model", "autoscaling_config": {"min_replicas": least, "max_replicas": 8}}]);
    assert_eq!(deployments(&settings, &wanted), with_minimum(4));

    // Ray now shows the raised minimum, which must not be taken for the code's own.
    let raised = json!({"autoscaling_config": {"min_replicas": 4, "max_replicas": 8}});
    settings.learn(&wanted, &built("DEPLOYING", &raised, "STARTING"), &mut building);
    let released = Desired {
        min_replicas: None,
        ..wanted
    };
    assert_eq!(deployments(&settings, &released), with_minimum(1));
    let other_code = kept_at(4, "applications: [{name: chat, import_path: b}]");
    assert_eq!(deployments(&settings, &other_code), Value::Null);
}

#[test]
fn a_policy_of_the_applications_own_is_left_alone() {
    let in_force = json!({"autoscaling_config": {"max_replicas": 8, "policy": {"policy_function": "own:policy"}}});
    let mut settings = CodeSettings::default();
    settings.learn(
        &kept_at(4, CONFIG),
        &built("DEPLOYING", &in_force, "STARTING"),
        &mut BTreeSet::new(),
    );
    assert!(settings.is_empty());
}

#[test]
fn a_share_is_raised_until_it_cuts_no_gang() {
    let in_force = json!({"num_replicas": 8, "gang_scheduling_config": {"gang_size": 4}});
    let capacity = |share| {
        let wanted = kept_at(0, &format!("{{target_capacity: {share}, {CONFIG}}}"));
        let mut settings = CodeSettings::default();
        settings.learn(
            &wanted,
            &built("DEPLOYING", &in_force, "STARTING"),
            &mut BTreeSet::new(),
        );
        settings.submission(&wanted).config.target_capacity()
    };
    assert_eq!([0, 10, 50, 60, 100].map(capacity), [0.0, 44.0, 50.0, 94.0, 100.0]);
}
