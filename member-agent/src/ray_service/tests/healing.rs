//! When a RayCluster is rotated, given up on, or switched away from.

use rayfleet_reasons::{Reason, member::UnhealthyReason};
use rayfleet_resources::ray::healing::Healing;

use super::goal;
use crate::{
    ray_service::{
        cast::Goal,
        decide::{self, Remedy, Switch},
        health::{Ailment, Health, Kind, ServeHealth},
        record::Record,
    },
    samples::at,
};

fn health(kind: Option<Kind>) -> Health {
    let answers = kind.is_none();
    let serve = ServeHealth { can_answer: answers, running_replicas: answers.into(), ..ServeHealth::default() };
    Health {
        serve: Some(serve).filter(|_| kind != Some(Kind::HeadFailing)),
        ailment: kind.map(|kind| Ailment {
            kind,
            reason: UnhealthyReason::ApplicationFailed,
            message: "Ray's words".to_owned(),
        }),
        endpoints: 1,
        ..Health::default()
    }
}

fn once_well() -> Record {
    let mut record = Record::default();
    decide::take_note(&mut record, Some(&goal(&[]).submission), &health(None), true, at(0));
    record
}

/// Has it ail from `start` on, and returns after how many seconds something other than waiting comes of that.
fn ail(record: &mut Record, goal: &Goal, kind: Kind, start: i64) -> (i64, String) {
    let health = health(Some(kind));
    for second in 0..4000 {
        let now = at(start + second);
        decide::take_note(record, Some(&goal.submission), &health, false, now);
        match decide::remedy(record, &health, goal, &Healing::default(), false, now) {
            Remedy::Wait => {}
            Remedy::Report(ailment) => {
                assert!(ailment.message.ends_with("Ray's words"));
                return (second, ailment.reason.name().to_owned());
            }
            other => return (second, format!("{other:?}")),
        }
    }
    panic!("nothing ever came of it");
}

#[test]
fn what_once_ran_is_rotated_with_back_off_and_a_limit_which_time_lifts() {
    for kind in [Kind::ApplicationFailing, Kind::HeadFailing] {
        let (mut record, mut now) = (once_well(), 0);
        for expected in [(61, "Rotated"), (121, "Rotated"), (241, "Rotated"), (481, "RotationLimitReached")] {
            let (waited, outcome) = ail(&mut record, &goal(&[]), kind, now);
            assert_eq!((waited, &*outcome), expected);
            (record, now) =
                (Record { proven: record.proven, rotations: record.rotations, ..Record::default() }, now + waited);
        }
        record.has_served = true;
        assert_eq!(ail(&mut record, &goal(&[]), kind, now + 3600), (61, "Rotated".to_owned()));
    }
}

#[test]
fn loading_and_a_config_that_has_never_worked_wait_for_the_deadline() {
    let other_code = goal(&[("serveConfigV2", "\"applications: [{name: chat, import_path: 'broken:app'}]\"")]);
    let no_upgrades = goal(&[("upgradeStrategy", "{type: None}")]);
    for (mut record, goal, kind, expected) in [
        (once_well(), &goal(&[]), Kind::Starting, "Rotated"),
        (once_well(), &other_code, Kind::ApplicationFailing, "StartupDeadlineExceeded"),
        (once_well(), &no_upgrades, Kind::ApplicationFailing, "StartupDeadlineExceeded"),
        (Record::default(), &goal(&[]), Kind::ApplicationFailing, "GaveUp"),
        (Record::default(), &goal(&[]), Kind::HeadFailing, "GaveUp"),
    ] {
        assert_eq!(ail(&mut record, goal, kind, 0), (1801, expected.to_owned()));
    }
}

#[test]
fn a_condemned_cluster_that_recovers_is_reprieved_and_its_count_stays() {
    let mut record = once_well();
    ail(&mut record, &goal(&[]), Kind::ApplicationFailing, 0);
    assert!(record.is_condemned);
    decide::take_note(&mut record, Some(&goal(&[]).submission), &health(None), true, at(70));
    assert_eq!((record.is_condemned, record.failing_since, record.rotations.count), (false, None, 1));
}

#[test]
fn only_a_cluster_that_is_known_to_serve_nobody_is_left_for_one_that_is_not_ready() {
    let (well, starting) = (health(None), health(Some(Kind::Starting)));
    let no_room = Health { ailment: Some(Ailment::starting(UnhealthyReason::NoRoom, "")), ..Health::default() };
    let (dead, headless) = (health(Some(Kind::ApplicationFailing)), health(Some(Kind::HeadFailing)));
    let failing = Record { failing_since: Some(at(0)), ..once_well() };
    for (old, new, second, expected) in [
        ((&once_well(), &well), &well, 0, Switch::Ready),
        ((&once_well(), &well), &no_room, 999, Switch::NotYet),
        ((&Record::default(), &starting), &starting, 0, Switch::NothingToLose),
        ((&failing, &dead), &starting, 999, Switch::NotYet),
        ((&failing, &dead), &no_room, 60, Switch::NotYet),
        ((&failing, &dead), &no_room, 61, Switch::NothingToLose),
        ((&failing, &headless), &no_room, 999, Switch::NotYet),
    ] {
        assert_eq!(decide::switch(old, new, &Healing::default(), at(second)), expected);
    }
}
