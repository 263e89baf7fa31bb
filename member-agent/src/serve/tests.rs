//! How Ray's answers are judged.

use std::time::Duration;

use anyhow::anyhow;
use rayfleet_reasons::member::UnhealthyReason;
use rayfleet_resources::ray::ServeConfig;
use serde_json::json;
use tokio::time::Instant;

use super::{
    checks::{HeadChecks, RECOVERY_GRACE, Reading},
    dashboard::AnswerTimeout,
    drain::{Drain, IDLE_NEEDED, Traffic, read_traffic},
    health::{Health, IssueKind, ServeHealth, serve_issue},
    state::ServeState,
    submission::Submission,
};
use crate::samples::{self, SERVE_CONFIG, at};

/// One application with one deployment, whose replicas started at second 0.
fn state(status: &str, target: u32, replicas: &[&str]) -> ServeState {
    let replicas: Vec<_> = replicas
        .iter()
        .map(|state| json!({"state": state, "start_time_s": at(0).as_second()}))
        .collect();
    let deployment = json!({"target_num_replicas": target, "replicas": replicas, "message": "Traceback\nKeyError\n"});
    let config = json!({"name": "chat", "import_path": "chat:app"});
    let application =
        json!({"status": status, "message": null, "deployments": {"Model": deployment}, "deployed_app_config": config});
    serde_json::from_value(json!({"applications": {"chat": application}})).unwrap()
}

#[test]
fn health_means_replicas() {
    let at_capacity_zero = ServeState {
        target_capacity: Some(0.0),
        ..state("RUNNING", 0, &[])
    };
    for (state, second, can_answer, issue) in [
        (state("RUNNING", 1, &["RUNNING"]), 0, true, None),
        (state("RUNNING", 0, &[]), 0, true, None),
        (at_capacity_zero, 0, false, None),
        (state("RUNNING", 1, &[]), 0, false, Some(IssueKind::Starting)),
        (
            state("DEPLOYING", 1, &["STARTING"]),
            0,
            false,
            Some(IssueKind::Starting),
        ),
        (
            state("DEPLOY_FAILED", 1, &[]),
            0,
            false,
            Some(IssueKind::ApplicationFailing),
        ),
        (
            state("UNHEALTHY", 2, &["RUNNING", "STARTING"]),
            29,
            true,
            Some(IssueKind::ApplicationFailing),
        ),
        (
            state("UNHEALTHY", 1, &["STARTING"]),
            31,
            false,
            Some(IssueKind::Starting),
        ),
    ] {
        let found = serve_issue(&state, Duration::from_secs(30), at(second));
        assert_eq!(
            (ServeHealth::of(&state).can_answer, found.map(|found| found.kind)),
            (can_answer, issue)
        );
    }
    let mut partly_resting = state("DEPLOYING", 2, &["RUNNING", "STARTING"]);
    let resting = state("RUNNING", 0, &[]).applications["chat"].deployments["Model"].clone();
    partly_resting
        .applications
        .get_mut("chat")
        .unwrap()
        .deployments
        .insert("Resting".into(), resting);
    assert!(ServeHealth::of(&partly_resting).all_answer);
    let failed = serve_issue(&state("DEPLOY_FAILED", 1, &[]), Duration::ZERO, at(0)).unwrap();
    assert_eq!(failed.message, "application chat is DEPLOY_FAILED: KeyError");
}

#[tokio::test(start_paused = true)]
async fn a_head_that_is_only_slow_keeps_its_last_answer_for_two_minutes() {
    let (mut checks, limit) = (HeadChecks::default(), Duration::from_secs(5));
    checks.record(Ok(state("RUNNING", 1, &["RUNNING"])), 3);
    let started = Instant::now();
    while matches!(checks.reading(3), Reading::State(_)) {
        tokio::time::sleep(limit).await;
        checks.record(Err(anyhow!(AnswerTimeout(limit)).context("asking")), 3);
    }
    assert_eq!(started.elapsed().as_secs(), 130);
}

#[test]
fn a_failure_counts_after_the_threshold_but_a_lost_config_at_once() {
    let outcome = |answers: &str| {
        let mut checks = HeadChecks::default();
        for answer in answers.chars() {
            let answer = match answer {
                'w' => Ok(state("RUNNING", 1, &["RUNNING"])),
                'u' => Ok(state("UNHEALTHY", 1, &[])),
                'e' => Ok(ServeState::default()),
                _ => Err(anyhow!("refused")),
            };
            checks.record(answer, 3);
        }
        match checks.reading(3) {
            Reading::State(state) if ServeHealth::of(&state).can_answer => "serving",
            Reading::State(_) => "down",
            Reading::Unreachable(_) => "unreachable",
            Reading::Undecided => "undecided",
        }
    };
    let cases = ["wxx", "wxxwxx", "wxxx", "wuu", "wuxu", "wuuuw", "we", "xx", "xxx"];
    let expected = [
        "serving",
        "serving",
        "unreachable",
        "serving",
        "down",
        "serving",
        "down",
        "undecided",
        "unreachable",
    ];
    assert_eq!(cases.map(outcome), expected);
}

#[test]
fn a_receipt_holds_until_ray_has_lost_or_changed_the_config() {
    let (submission, accepted) = (
        Submission::new(ServeConfig::parse(SERVE_CONFIG).unwrap()),
        state("DEPLOYING", 1, &[]),
    );
    let receipt = submission.receipt(&accepted);
    assert_eq!(submission.receipt(&state("RUNNING", 4, &["RUNNING"])), receipt);
    assert!(accepted.seems_to_hold(&submission.config));
    let mut other_code = accepted.clone();
    other_code.applications.get_mut("chat").unwrap().deployed_app_config["import_path"] = "other:app".into();
    let mut with_arguments = accepted.clone();
    with_arguments.applications.get_mut("chat").unwrap().deployed_app_config["args"] = json!({"old": 1});
    for changed in [
        ServeState::default(),
        other_code,
        with_arguments,
        ServeState {
            target_capacity: Some(5.0),
            ..accepted
        },
    ] {
        assert_ne!(submission.receipt(&changed), receipt);
        assert!(!changed.seems_to_hold(&submission.config));
    }
}

#[test]
fn a_drain_ends_only_after_a_stretch_with_no_request_in_flight_or_arriving() {
    let page = |ongoing, finished, checks| {
        read_traffic(&format!(
            "# HELP ray_serve_num_ongoing_http_requests The number of requests.\n\
             ray_serve_num_ongoing_http_requests{{node=\"a b\"}} {ongoing}.0\n\
             ray_serve_num_http_requests_total{{route=\"/\"}} {finished}\n\
             ray_serve_num_http_requests_total{{route=\"/-/healthz\"}} {checks}\n"
        ))
    };
    assert_eq!(
        (page(1, 2, 3), read_traffic("<html>")),
        (
            Some(Traffic {
                ongoing: 1.0,
                finished: 2.0
            }),
            None
        )
    );
    let (mut drain, start) = (Drain::default(), Instant::now());
    let samples = [
        page(1, 5, 1),
        page(1, 5, 2),
        page(0, 6, 3),
        page(0, 7, 4),
        None,
        page(0, 7, 5),
        page(0, 7, 6),
    ];
    let idle = (0..).zip(samples).map(|(step, sample)| {
        drain.record(sample, start + IDLE_NEEDED * step);
        drain.has_been_idle()
    });
    assert_eq!(
        idle.collect::<Vec<_>>(),
        [false, false, false, false, false, false, true]
    );
}

#[tokio::test(start_paused = true)]
async fn a_restart_of_serves_controller_is_no_outage_unless_it_lasts() {
    let mut checks = HeadChecks::default();
    checks.record(Ok(state("RUNNING", 1, &["RUNNING"])), 3);
    let mut replicas_after_a_check = || {
        checks.record(Ok(state("DEPLOYING", 1, &["RECOVERING"])), 3);
        checks.accepted().unwrap().running_replicas()
    };
    assert_eq!([(); 5].map(|()| replicas_after_a_check()), [1; 5]);
    tokio::time::advance(RECOVERY_GRACE).await;
    assert_eq!(replicas_after_a_check(), 0);
}

#[test]
fn only_declared_applications_count_and_each_takes_as_much_as_its_largest_deployment() {
    let deployment = |replicas: &[&str], each: u32| {
        let replicas: Vec<_> = replicas.iter().map(|state| json!({"state": state})).collect();
        json!({"replicas": replicas, "deployment_config": {"max_ongoing_requests": each}})
    };
    let chat = json!({"Ingress": deployment(&["RUNNING"], 100), "Model": deployment(&["RUNNING"; 2], 5)});
    let answer = json!({"applications": {
        "chat": {"source": "declarative", "deployments": chat},
        "rank": {"deployments": {"Model": deployment(&["RUNNING", "STARTING"], 7)}},
        "scratch": {"source": "imperative", "deployments": {"Model": deployment(&["RUNNING"], 1000)}},
    }});
    let size = ServeState::parse(answer.to_string().as_bytes()).unwrap().contents();
    assert_eq!((size.running_replicas, size.max_ongoing_requests), (4, 107));
}

#[test]
fn each_of_several_applications_has_its_prefix_also_before_it_is_built() {
    let running = json!({"status": "RUNNING", "route_prefix": "/quick", "deployments": {"Model": {"replicas": [{"state": "RUNNING"}]}}});
    let unbuilt = |config| json!({"status": "DEPLOYING", "route_prefix": null, "deployed_app_config": config});
    let applications = json!({
        "a": running,
        "b": unbuilt(json!({"route_prefix": "/slow"})),
        "c": unbuilt(json!({})),
        "d": unbuilt(json!({"route_prefix": null})),
    });
    let several: ServeState = serde_json::from_value(json!({"applications": applications})).unwrap();
    let routes = several.contents().applications;
    let routes: Vec<_> = routes.iter().map(|it| (&*it.route_prefix, it.serving)).collect();
    assert_eq!(routes, [("/quick", true), ("/slow", false), ("/", false), ("", false)]);
    assert!(state("RUNNING", 1, &["RUNNING"]).contents().applications.is_empty());
}

#[test]
fn a_raycluster_is_disrupted_by_the_eviction_of_its_head_or_of_a_quarter_of_its_workers() {
    let is_disrupted = |pods| {
        let health = Health::new(&samples::cluster(&[]), &samples::pods(pods), None, None, at(0));
        health.disruption.is_some()
    };
    assert!(is_disrupted("head evicted, gpu-0 ready"));
    assert!(is_disrupted(
        "head ready, gpu-0 evicted, gpu-1 ready, gpu-2 ready, gpu-3 ready"
    ));
    assert!(!is_disrupted(
        "head ready, gpu-0 evicted, gpu-1 ready, gpu-2 ready, gpu-3 ready, gpu-4 ready"
    ));
    assert!(!is_disrupted("head ready, gpu-0 unready"));
}

#[test]
fn a_replica_is_short_of_room_only_when_no_worker_is_on_its_way() {
    let mut state = state("RUNNING", 1, &["STARTING"]);
    for deployment in state
        .applications
        .values_mut()
        .flat_map(|it| it.deployments.values_mut())
    {
        deployment.status = "UPSCALING".to_owned();
    }
    let is_total = |state: &ServeState, pods, second| {
        let serve = Some(ServeHealth::of(state));
        let health = Health::new(&samples::cluster(&[]), &samples::pods(pods), serve, None, at(second));
        health.shortage.map(|shortage| shortage.is_total)
    };
    assert_eq!(is_total(&state, "head ready", 30), None);
    assert_eq!(is_total(&state, "head ready", 31), Some(true));
    assert_eq!(is_total(&state, "head ready, gpu-0 pulling", 999), None);
    assert_eq!(is_total(&state, "head ready, gpu-0 unschedulable", 1), Some(true));

    for deployment in state
        .applications
        .values_mut()
        .flat_map(|it| it.deployments.values_mut())
    {
        let placed = json!({"state": "RUNNING", "node_ip": "10.0.0.1"});
        deployment.replicas.push(serde_json::from_value(placed).unwrap());
    }
    assert_eq!(
        is_total(&state, "head ready, gpu-0 ready, gpu-1 unschedulable", 1),
        Some(false)
    );
}

#[test]
fn a_deployment_that_only_failed_its_health_check_has_not_been_given_up() {
    for (trigger, reason) in [
        ("HEALTH_CHECK_FAILED", UnhealthyReason::HealthCheckFailed),
        ("REPLICA_STARTUP_FAILED", UnhealthyReason::ApplicationFailed),
    ] {
        let deployments = json!({"Model": {"status": "DEPLOY_FAILED", "status_trigger": trigger}});
        let state = json!({"applications": {"chat": {"status": "DEPLOY_FAILED", "deployments": deployments}}});
        let issue = serve_issue(&serde_json::from_value(state).unwrap(), Duration::ZERO, at(0));
        assert_eq!(issue.unwrap().reason, reason);
    }
}
