//! What a RayCluster reports.

use rayfleet_resources::ray::RayCluster;

use crate::{
    operator::ray_cluster::{
        FeatureGates,
        status::{self, Observed},
    },
    samples::{at, cluster, pods},
};

const ALL_READY: &str = "head ready, cpu-0 ready, cpu-1 ready";

/// Takes a pass, and sums up the result as the state, the ready and available workers, and the true conditions.
fn observe(cluster: &mut RayCluster, list: &str, gates: FeatureGates) -> String {
    let observed = Observed {
        pods: &pods(list),
        head_service: None,
        fault: None,
    };
    cluster.status = status::next(cluster, &observed, gates, at(1)).or(cluster.status.take());
    assert_eq!(
        status::next(cluster, &observed, gates, at(2)),
        None,
        "the same world must need no second write"
    );
    let status = cluster.status.as_ref().unwrap();
    let holding = status
        .conditions
        .iter()
        .filter(|it| it.status == "True")
        .map(|it| it.type_.replace("RayCluster", ""));
    let counts = format!("{}/{}", status.ready_worker_replicas, status.available_worker_replicas);
    [status.state.clone(), counts]
        .into_iter()
        .chain(holding)
        .collect::<Vec<_>>()
        .join(" ")
        .trim()
        .to_owned()
}

fn reason(cluster: &RayCluster) -> &str {
    &cluster.status.as_ref().unwrap().reason
}

#[test]
fn once_it_has_been_ready_the_state_counts_and_conditions_follow_the_pods() {
    let (mut cluster, gates) = (cluster(&[]), FeatureGates::default());
    let steps = [
        ("head ready, cpu-0 ready", "1/1 HeadPodReady", ""),
        (
            "head ready, cpu-0 ready, cpu-1 unpullable",
            "1/1 HeadPodReady",
            "cpu-1: its container ray cannot pull",
        ),
        (ALL_READY, "ready 2/2 HeadPodReady Provisioned", ""),
        (
            "head ready, cpu-0 unready, cpu-1 pulling",
            "ready 0/1 HeadPodReady Provisioned",
            "",
        ),
        (
            "head ready, cpu-0 ready, cpu-1 unschedulable",
            "ready 1/1 HeadPodReady Provisioned",
            "nodes have a GPU",
        ),
        (
            "head ready, cpu-0 ready, cpu-1 crashing",
            "unhealthy 1/2 HeadPodReady Provisioned",
            "cpu-1: its container",
        ),
        (
            "head ready, cpu-0 ready, cpu-1 unpullable",
            "unhealthy 1/1 HeadPodReady Provisioned",
            "no such image",
        ),
        (
            "head crashing, cpu-0 crashing, cpu-1 crashing",
            "unhealthy 0/2 Provisioned",
            "CrashLoopBackOff: pod head",
        ),
        (
            "head unschedulable, cpu-0 unschedulable",
            "unhealthy 0/0 Provisioned",
            "Unschedulable: pod head",
        ),
        ("", "unhealthy 0/0 Provisioned", "HeadPodNotFound"),
        (ALL_READY, "ready 2/2 HeadPodReady Provisioned", ""),
    ];
    for (list, expected, cause) in steps {
        assert_eq!(observe(&mut cluster, list, gates), expected, "{list}");
        assert!(
            reason(&cluster).contains(cause) && cause.is_empty() == reason(&cluster).is_empty(),
            "{}",
            reason(&cluster)
        );
    }
}

#[test]
fn each_gate_brings_back_a_part_of_the_older_status() {
    let broken = "head crashing, cpu-0 ready, cpu-1 ready";
    for (gates, expected) in [
        ("UnhealthyState=false", "ready 2/2 Provisioned"),
        ("RayClusterStatusConditions=false", "unhealthy 2/2"),
    ] {
        let mut cluster = cluster(&[]);
        observe(&mut cluster, ALL_READY, gates.parse().unwrap());
        assert_eq!(observe(&mut cluster, broken, gates.parse().unwrap()), expected);
    }
}

#[test]
fn suspending_runs_to_its_end_even_if_the_flag_is_taken_back() {
    let (mut cluster, gates) = (cluster(&[]), FeatureGates::default());
    observe(&mut cluster, ALL_READY, gates);
    for (suspend, list, expected) in [
        (true, ALL_READY, "2/2 HeadPodReady Suspending"),
        (false, "cpu-0 ready", "1/1 Suspending"),
        (false, "", "0/0"),
        (true, "", "suspended 0/0 Suspended"),
        (false, "head pulling", "0/0"),
    ] {
        cluster.spec.suspend = suspend;
        assert_eq!(observe(&mut cluster, list, gates), expected);
    }
}

#[test]
fn sizes_count_every_host_and_do_not_overflow() {
    let resources = "{requests: {cpu: 500m}, limits: {cpu: 9, memory: 1Gi, nvidia.com/gpu: 2, google.com/tpu: 1}}";
    let mut cluster = cluster(&[
        ("workerGroupSpecs.0.numOfHosts", "4"),
        ("workerGroupSpecs.0.minReplicas", "3"),
        ("workerGroupSpecs.0.template.spec.containers.0.resources", resources),
    ]);
    observe(&mut cluster, "", FeatureGates::default());
    let status = cluster.status.unwrap();
    assert_eq!(
        (
            status.desired_worker_replicas,
            status.min_worker_replicas,
            status.max_worker_replicas
        ),
        (12, 12, i32::MAX)
    );
    let totals = [
        status.desired_cpu,
        status.desired_memory,
        status.desired_gpu,
        status.desired_tpu,
    ];
    assert_eq!(totals.map(|total| total.unwrap().0), ["6", "12Gi", "24", "12"]);
}
