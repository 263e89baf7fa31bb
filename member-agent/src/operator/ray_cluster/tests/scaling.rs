//! Which pods come and go.

use std::sync::Arc;

use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::apis::meta::v1::Time};
use kube::ResourceExt;
use rayfleet_resources::ray::{RayCluster, labels};
use tokio::time::Instant;

use crate::{
    kubernetes::pod_failure::EARLY_DEATHS,
    operator::ray_cluster::{TEMPLATE_ANNOTATION, expectations::Expectations, scale},
    ray::cluster::ParsedCluster,
    samples::{at, cluster, pod, pods},
};

const REPLICAS: &str = "workerGroupSpecs.0.replicas";
const ON_REDIS: (&str, &str) = ("gcsFaultToleranceOptions", "{redisAddress: 'redis:6379'}");

/// `-` deletes, `!` deletes by force, `~` takes out of the head's Service, and `+` creates.
fn changes(cluster: &RayCluster, all: &[Arc<Pod>], second: i64) -> String {
    let parsed = ParsedCluster::of(cluster).unwrap();
    let changes = scale::changes(&parsed, all, &[], at(second));
    let removals = changes
        .removals
        .iter()
        .map(|it| format!("{}{}", if it.is_forced { '!' } else { '-' }, it.pod.name_any()));
    let former = changes.former_heads.iter().map(|head| format!("~{}", head.name_any()));
    let creations = changes
        .creations
        .iter()
        .map(|it| format!("+{}-{}", it.group.name, it.index));
    removals.chain(former).chain(creations).collect::<Vec<_>>().join(" ")
}

fn with(mut all: Vec<Arc<Pod>>, name: &str, edit: impl Fn(&mut Pod)) -> Vec<Arc<Pod>> {
    all.iter_mut()
        .filter(|pod| pod.name_any().starts_with(name))
        .for_each(|pod| edit(Arc::make_mut(pod)));
    all
}

#[test]
fn counts_are_clamped_and_gaps_are_filled_first() {
    assert_eq!(changes(&cluster(&[]), &[], 0), "+headgroup-0 +cpu-0 +cpu-1");
    let clamped = cluster(&[(REPLICAS, "9"), ("workerGroupSpecs.0.maxReplicas", "3")]);
    assert_eq!(changes(&clamped, &pods("head ready, cpu-1 ready"), 0), "+cpu-0 +cpu-2");
    assert_eq!(
        changes(&cluster(&[(REPLICAS, "2000000000")]), &pods("head ready"), 0)
            .split(' ')
            .count(),
        100
    );
}

#[test]
fn scaling_down_takes_the_least_useful_pods() {
    let all = pods("head ready, cpu-0 unschedulable, cpu-1 unready, cpu-2 ready, cpu-3 ready");
    assert_eq!(changes(&cluster(&[(REPLICAS, "3")]), &all, 0), "-cpu-0");
    assert_eq!(changes(&cluster(&[(REPLICAS, "1")]), &all, 0), "-cpu-3 -cpu-1 -cpu-0");
}

#[test]
fn while_the_watch_lags_going_from_six_to_five_deletes_one_pod_and_creates_none() {
    let (cluster, mut expectations) = (cluster(&[(REPLICAS, "5")]), Expectations::default());
    let six = "head ready, cpu-0 ready, cpu-1 ready, cpu-2 ready, cpu-3 ready, cpu-4 ready, cpu-5 ready";
    assert_eq!(changes(&cluster, &pods(six), 0), "-cpu-5");
    expectations.deleted(&pod("cpu-5", "ready"));
    // Without the expectation, this view from before the deletion would pick a second victim.
    let lagging = pods(&six.replace("cpu-2 ready", "cpu-2 unready"));
    assert_eq!(changes(&cluster, &lagging, 0), "-cpu-2");
    for cached in [pods(six), lagging, pods(&six.replace(", cpu-5 ready", ""))] {
        assert_eq!(changes(&cluster, &expectations.overlay(cached, Instant::now()), 0), "");
    }
    assert!(expectations.are_met());
}

#[test]
fn a_pod_that_the_watch_has_not_shown_is_not_made_twice() {
    let mut expectations = Expectations::default();
    expectations.created(Pod::clone(&pod("cpu-1", "pulling")), Instant::now());
    assert_eq!(
        changes(
            &cluster(&[]),
            &expectations.overlay(pods("head ready, cpu-0 ready"), Instant::now()),
            0
        ),
        ""
    );
}

#[test]
fn under_the_autoscaler_only_the_pods_that_it_names_go() {
    let all = pods("head ready, cpu-0 ready, cpu-1 unready, cpu-2 ready");
    let mut edits = vec![("enableInTreeAutoscaling", "true"), (REPLICAS, "1")];
    assert_eq!(changes(&cluster(&edits), &all, 0), "");
    edits.push((
        "workerGroupSpecs.0.scaleStrategy",
        "{workersToDelete: [cpu-0, head, gone]}",
    ));
    assert_eq!(changes(&cluster(&edits), &all, 0), "-cpu-0");
}

#[test]
fn a_removed_or_suspended_group_loses_its_pods() {
    let all = pods("head ready, cpu-0 ready, cpu-1 ready, old-0 ready");
    assert_eq!(changes(&cluster(&[]), &all, 0), "-old-0");
    assert_eq!(
        changes(&cluster(&[("workerGroupSpecs.0.suspend", "true")]), &all, 0),
        "-cpu-0 -cpu-1 -old-0"
    );
}

#[test]
fn pods_that_die_young_are_replaced_ever_more_slowly_but_within_30_seconds() {
    for (deaths, delay) in [("0", 1), ("3", 8), ("4000000000", 30)] {
        let all = pods("head ready, cpu-0 dead, cpu-1 ready");
        let all = with(all, "cpu-0", |pod| {
            drop(pod.annotations_mut().insert(EARLY_DEATHS.into(), deaths.into()))
        });
        assert_eq!(changes(&cluster(&[]), &all, delay - 1), "");
        assert_eq!(changes(&cluster(&[]), &all, delay), "-cpu-0 +cpu-0");
    }
}

#[test]
fn no_pod_is_stuck_for_ever_but_one_that_waits_for_a_node_keeps_its_place() {
    let cluster = cluster(&[(REPLICAS, "5")]);
    let all = pods("head ready, cpu-0 crashing, cpu-1 unpullable, cpu-2 pulling, cpu-3 unschedulable, cpu-4 unready");
    assert_eq!(changes(&cluster, &all, 599), "");
    assert_eq!(changes(&cluster, &all, 601), "-cpu-0 -cpu-1 +cpu-0 +cpu-1");
    assert_eq!(
        changes(&cluster, &all, 9999),
        "-cpu-0 -cpu-1 -cpu-2 +cpu-0 +cpu-1 +cpu-2"
    );
    let outdated = with(all, "", |pod| {
        drop(pod.annotations_mut().insert(TEMPLATE_ANNOTATION.into(), "old".into()))
    });
    assert_eq!(
        changes(&cluster, &outdated, 0),
        "-cpu-0 -cpu-1 -cpu-3 +cpu-0 +cpu-1 +cpu-3"
    );
}

#[test]
fn neither_a_sidecar_nor_a_long_wait_for_a_node_makes_a_pod_stuck() {
    let all = with(pods("head crashing, cpu-0 pulling, cpu-1 ready"), "head", |head| {
        let statuses = head.status.as_mut().unwrap().container_statuses.as_mut().unwrap();
        statuses[0].name = "sidecar".into();
        statuses.extend(pod("head", "ready").status.clone().unwrap().container_statuses.unwrap());
    });
    let all = with(all, "cpu-0", |pod| {
        pod.status.as_mut().unwrap().conditions.as_mut().unwrap()[1].last_transition_time = Some(Time(at(9000)));
    });
    assert_eq!(changes(&cluster(&[]), &all, 9999), "");
}

#[test]
fn a_head_that_is_stopping_is_replaced_at_once_unless_both_would_write_to_redis() {
    let all = pods("head ready, cpu-0 ready, cpu-1 ready");
    let all = with(all, "head", |head| {
        head.metadata.deletion_timestamp = Some(Time(at(30)))
    });
    assert_eq!(changes(&cluster(&[]), &all, 0), "~head +headgroup-0");
    assert_eq!(changes(&cluster(&[ON_REDIS]), &all, 0), "");
    assert_eq!(changes(&cluster(&[ON_REDIS]), &all, 91), "!head");
    let forced = with(all, "head", |head| {
        head.metadata.deletion_grace_period_seconds = Some(0)
    });
    assert_eq!(changes(&cluster(&[ON_REDIS]), &forced, 91), "~head +headgroup-0");
}

#[test]
fn the_hosts_of_a_replica_live_and_die_together() {
    let cluster = cluster(&[("workerGroupSpecs.0.numOfHosts", "2")]);
    let in_replicas = |list| {
        with(pods(list), "cpu", |pod| {
            let index = pod.name_any()[4..5].to_owned();
            pod.labels_mut()
                .extend([labels::REPLICA_NAME, labels::REPLICA_INDEX].map(|it| (it.into(), index.clone())));
        })
    };
    let whole = "head ready, cpu-0a ready, cpu-0b ready, cpu-1a ready, cpu-1b ready";
    assert_eq!(changes(&cluster, &in_replicas(whole), 9), "");
    assert_eq!(
        changes(&cluster, &pods(whole), 9),
        "",
        "older versions of KubeRay name no replicas"
    );
    let one_dead = "head ready, cpu-0a ready, cpu-0b dead, cpu-1a ready, cpu-1b ready";
    assert_eq!(changes(&cluster, &in_replicas(one_dead), 9), "-cpu-0a -cpu-0b +cpu-0");
    assert_eq!(
        changes(
            &cluster,
            &in_replicas("head ready, cpu-0a ready, cpu-0b ready, cpu-1b ready"),
            9
        ),
        "-cpu-1b +cpu-1"
    );
}

#[test]
fn an_orphaned_worker_is_replaced_at_once_and_is_the_first_surplus() {
    let all = pods("head ready, cpu-0 ready, cpu-1 ready");
    for (replicas, created) in [("2", 1), ("1", 0)] {
        let cluster = cluster(&[(REPLICAS, replicas)]);
        let parsed = ParsedCluster::of(&cluster).unwrap();
        let changes = scale::changes(&parsed, &all, &[&all[1]], at(0));
        let removed: Vec<_> = changes.removals.iter().map(|removal| removal.pod).collect();
        assert_eq!((removed, changes.creations.len()), (vec![&*all[1]], created));
    }
}

#[test]
fn a_worker_without_a_proxy_is_neither_stuck_nor_the_first_to_go() {
    let shard = |pod: &mut Pod| drop(pod.labels_mut().insert(labels::SERVE.into(), "true".into()));
    let all = with(pods("head ready, cpu-0 unready, cpu-1 ready"), "cpu", shard);
    assert_eq!(changes(&cluster(&[(REPLICAS, "1")]), &all, 100), "-cpu-1");
    let crashing = pod("cpu-0", "crashing")
        .status
        .clone()
        .unwrap()
        .container_statuses
        .unwrap();
    let all = with(all, "cpu-0", |pod| {
        let mut sidecar = crashing[0].clone();
        sidecar.name = "sidecar".into();
        pod.status
            .as_mut()
            .unwrap()
            .container_statuses
            .as_mut()
            .unwrap()
            .push(sidecar);
    });
    assert_eq!(changes(&cluster(&[]), &all, 1000), "");
}

#[test]
fn recreate_replaces_every_pod_once_one_is_outdated() {
    let outdated = |pod: &mut Pod| drop(pod.annotations_mut().insert(TEMPLATE_ANNOTATION.into(), "old".into()));
    let current = pods("head ready, cpu-0 ready, cpu-1 ready");
    let all = with(current.clone(), "cpu-0", outdated);
    let recreating = cluster(&[("upgradeStrategy.type", "Recreate")]);
    assert_eq!(changes(&recreating, &all, 0), "-head -cpu-1 -cpu-0");
    assert_eq!(changes(&recreating, &current, 0) + &changes(&cluster(&[]), &all, 0), "");
}
