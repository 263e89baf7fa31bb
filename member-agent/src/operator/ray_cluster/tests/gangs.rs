//! What Volcano and YuniKorn are told.

use kube::ResourceExt;
use rayfleet_resources::ray::RayCluster;
use serde_json::{Value, json};

use crate::{
    operator::ray_cluster::gang::{self, BatchScheduler},
    ray::cluster::ParsedCluster,
    samples::cluster,
};

const RESOURCES: (&str, &str) = (
    "workerGroupSpecs.0.template.spec.containers.0.resources",
    "{limits: {cpu: 750m}}",
);

fn labelled(edits: &[(&str, &str)], labels: &[(&str, &str)]) -> RayCluster {
    let mut cluster = cluster(edits);
    (cluster.labels_mut()).extend(labels.iter().map(|(name, value)| (name.to_string(), value.to_string())));
    cluster
}

fn worker(scheduler: BatchScheduler, cluster: &RayCluster) -> Value {
    let (parsed, mut pod) = (ParsedCluster::of(cluster).unwrap(), json!({}));
    gang::add_to_pod(scheduler, &parsed, &parsed.workers[0], &mut pod);
    pod
}

#[test]
fn volcanos_group_has_every_pod_or_under_the_autoscaler_the_minimum() {
    let fixed = labelled(&[RESOURCES], &[("volcano.sh/queue-name", "ml")]);
    let group = gang::pod_group(&ParsedCluster::of(&fixed).unwrap());
    assert_eq!(
        group["spec"],
        json!({"minMember": 3, "minResources": {"cpu": "1500m"}, "queue": "ml"})
    );
    let pod = worker(BatchScheduler::Volcano, &fixed);
    assert_eq!(
        pod["metadata"]["annotations"]["scheduling.k8s.io/group-name"],
        group["metadata"]["name"]
    );
    assert_eq!(pod["spec"]["schedulerName"], "volcano");
    let autoscaled = cluster(&[RESOURCES, ("enableInTreeAutoscaling", "true")]);
    assert_eq!(
        gang::pod_group(&ParsedCluster::of(&autoscaled).unwrap())["spec"]["minMember"],
        1
    );
}

#[test]
fn yunikorn_gets_task_groups_on_request_and_an_application_for_each_cluster_of_a_service() {
    let app = ("yunikorn.apache.org/app-id", "shared");
    let plain = worker(BatchScheduler::Yunikorn, &labelled(&[], &[app]));
    assert_eq!(plain["metadata"], json!({"labels": {"applicationId": "shared"}}));
    let labels = [
        app,
        ("ray.io/gang-scheduling-enabled", "true"),
        ("ray.io/originated-from-crd", "RayService"),
    ];
    let metadata = &worker(BatchScheduler::Yunikorn, &labelled(&[RESOURCES], &labels))["metadata"];
    assert_eq!(metadata["labels"]["applicationId"], "ml.chat");
    let groups = metadata["annotations"]["yunikorn.apache.org/task-groups"]
        .as_str()
        .unwrap();
    let groups: Value = serde_json::from_str(groups).unwrap();
    assert_eq!(
        groups[1],
        json!({"name": "cpu", "minMember": 2, "minResource": {"cpu": "750m"}})
    );
}
