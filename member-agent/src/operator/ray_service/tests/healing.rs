//! When a RayCluster is rotated, given up on, or switched away from.

use rayfleet_reasons::{Reason, member::UnhealthyReason};
use rayfleet_resources::ray::healing::Healing;

use super::desired;
use crate::{
    operator::ray_service::{
        decide::{self, HealingAction, Switch},
        desired::Desired,
        record::Record,
        status::{self, Observed},
    },
    samples::{self, at},
    serve::health::{Health, HealthIssue, IssueKind, ServeHealth},
};

fn health(kind: Option<IssueKind>) -> Health {
    let answers = kind.is_none();
    let serve = ServeHealth {
        can_answer: answers,
        running_replicas: answers.into(),
        ..ServeHealth::default()
    };
    Health {
        serve: Some(serve).filter(|_| kind != Some(IssueKind::HeadFailing)),
        issue: kind.map(|kind| HealthIssue {
            kind,
            reason: UnhealthyReason::ApplicationFailed,
            message: "Ray's words".to_owned(),
        }),
        endpoints: 1,
        ..Health::default()
    }
}

fn once_healthy() -> Record {
    let mut record = Record::default();
    decide::update_record(&mut record, Some(&desired(&[]).submission), &health(None), true, at(0));
    record
}

/// Lets the RayCluster fail from `start` on. Returns the first action other than waiting, and after how many seconds.
fn fail_from(record: &mut Record, desired: &Desired, kind: IssueKind, start: i64) -> (i64, String) {
    let health = health(Some(kind));
    for second in 0..4000 {
        let now = at(start + second);
        decide::update_record(record, Some(&desired.submission), &health, false, now);
        match decide::heal(record, &health, desired, &Healing::default(), false, now) {
            HealingAction::Wait => {}
            HealingAction::Report(issue) => {
                assert!(issue.message.ends_with("Ray's words"));
                return (second, issue.reason.name().to_owned());
            }
            other => return (second, format!("{other:?}")),
        }
    }
    panic!("nothing ever came of it");
}

#[test]
fn what_once_ran_is_rotated_with_back_off_and_a_limit_which_time_lifts() {
    for kind in [IssueKind::ApplicationFailing, IssueKind::HeadFailing] {
        let (mut record, mut now) = (once_healthy(), 0);
        for expected in [
            (61, "Rotated"),
            (121, "Rotated"),
            (241, "Rotated"),
            (481, "RotationLimitReached"),
        ] {
            let (waited, outcome) = fail_from(&mut record, &desired(&[]), kind, now);
            assert_eq!((waited, &*outcome), expected);
            (record, now) = (
                Record {
                    proven: record.proven,
                    rotations: record.rotations,
                    ..Record::default()
                },
                now + waited,
            );
        }
        record.has_served = true;
        assert_eq!(
            fail_from(&mut record, &desired(&[]), kind, now + 3600),
            (61, "Rotated".to_owned())
        );
    }
}

#[test]
fn loading_and_a_config_that_has_never_worked_wait_for_the_deadline() {
    let other_code = desired(&[(
        "serveConfigV2",
        "\"applications: [{name: chat, import_path: 'broken:app'}]\"",
    )]);
    let no_upgrades = desired(&[("upgradeStrategy", "{type: None}")]);
    for (mut record, desired, kind, expected) in [
        (once_healthy(), &desired(&[]), IssueKind::Starting, "Rotated"),
        (
            once_healthy(),
            &other_code,
            IssueKind::ApplicationFailing,
            "StartupDeadlineExceeded",
        ),
        (
            once_healthy(),
            &no_upgrades,
            IssueKind::ApplicationFailing,
            "StartupDeadlineExceeded",
        ),
        (
            Record::default(),
            &desired(&[]),
            IssueKind::ApplicationFailing,
            "GaveUp",
        ),
        (Record::default(), &desired(&[]), IssueKind::HeadFailing, "GaveUp"),
    ] {
        assert_eq!(fail_from(&mut record, desired, kind, 0), (1801, expected.to_owned()));
    }
}

#[test]
fn a_cluster_that_recovers_during_its_rotation_is_kept_and_its_count_stays() {
    let mut record = once_healthy();
    fail_from(&mut record, &desired(&[]), IssueKind::ApplicationFailing, 0);
    assert!(record.is_rotating);
    decide::update_record(&mut record, Some(&desired(&[]).submission), &health(None), true, at(70));
    assert_eq!(
        (record.is_rotating, record.failing_since, record.rotations.count),
        (false, None, 1)
    );
}

#[test]
fn only_a_cluster_that_is_known_to_serve_nobody_is_left_for_one_that_is_not_ready() {
    let (healthy, starting) = (health(None), health(Some(IssueKind::Starting)));
    let no_room = Health {
        issue: Some(HealthIssue::starting(UnhealthyReason::NoRoom, "")),
        ..Health::default()
    };
    let (dead, headless) = (
        health(Some(IssueKind::ApplicationFailing)),
        health(Some(IssueKind::HeadFailing)),
    );
    let failing = Record {
        failing_since: Some(at(0)),
        ..once_healthy()
    };
    for (old, new, second, expected) in [
        ((&once_healthy(), &healthy), &healthy, 0, Switch::Ready),
        ((&once_healthy(), &healthy), &no_room, 999, Switch::NotYet),
        ((&Record::default(), &starting), &starting, 0, Switch::NothingToLose),
        ((&failing, &dead), &starting, 999, Switch::NotYet),
        ((&failing, &dead), &no_room, 60, Switch::NotYet),
        ((&failing, &dead), &no_room, 61, Switch::NothingToLose),
        ((&failing, &headless), &no_room, 999, Switch::NotYet),
    ] {
        assert_eq!(decide::switch(old, new, &Healing::default(), at(second)), expected);
    }
}

#[test]
fn only_a_second_raycluster_misses_its_deadline_for_want_of_nodes() {
    let no_room = Health {
        issue: Some(HealthIssue::starting(UnhealthyReason::NoRoom, "")),
        ..Health::default()
    };
    for (is_first, expected) in [(true, HealingAction::Wait), (false, HealingAction::GaveUp)] {
        let mut record = Record {
            unhealthy_since: Some(at(0)),
            ..Record::default()
        };
        let action = decide::heal(
            &mut record,
            &no_room,
            &desired(&[]),
            &Healing::default(),
            is_first,
            at(86_400),
        );
        assert_eq!(action, expected);
    }
}

#[test]
fn a_raycluster_at_capacity_zero_is_not_settled_while_a_worker_has_no_node() {
    let settled = |pods| {
        let idle = Some(ServeHealth::default());
        let observed = Observed {
            active: Some(Health::new(
                &samples::cluster(&[]),
                &samples::pods(pods),
                idle,
                None,
                at(0),
            )),
            ..Observed::default()
        };
        let status = status::next(&samples::service(&[]), &Default::default(), &observed, at(0)).unwrap();
        status
            .conditions
            .into_iter()
            .find(|it| it.type_ == "Settled")
            .unwrap()
            .reason
    };
    assert_eq!(settled("head ready, gpu-0 pulling"), "ConfigRunning");
    assert_eq!(settled("head ready, gpu-0 unschedulable"), "NoRoom");
}
