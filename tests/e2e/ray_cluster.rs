//! The RayCluster reconciler against a real API server, with nothing running the pods.

use anyhow::{Result, ensure};
use rayfleet_lab::{Fleet, Member, holds_for, metric_in, until};
use serde_json::{Value, json};

use crate::support::{
    example::Example,
    objects::{Objects, condition, field, name, text, with_stand_alone_agent, yaml},
};

fn cluster(name: &str) -> Result<Value> {
    Ok(Example::read()?.named(name).as_ray_cluster())
}

async fn pods_of(member: &Member, cluster: &str) -> Result<Vec<Value>> {
    let mut pods = member.list("pods").await?;
    pods.retain(|pod| pod["metadata"]["labels"]["ray.io/cluster"] == cluster);
    Ok(pods)
}

/// How often the API server has refused to create a pod.
async fn refused_pods(member: &Member) -> Result<f64> {
    let labels = [r#"resource="pods""#, r#"verb="POST""#, r#"code="403""#];
    metric_in(
        &member.api_requests().await?.join("\n"),
        "apiserver_request_total",
        &labels,
    )
}

pub async fn its_children_follow_the_spec_under_the_longest_name(fleet: &mut Fleet) -> Result<()> {
    let (east, long) = (with_stand_alone_agent(fleet).await?, "x".repeat(53));
    let (mut cluster, what) = (cluster(&long)?, format!("raycluster/{long}"));
    cluster["metadata"]["annotations"] =
        json!({"kubernetes.io/ingress.class": "inner", "ray.io/enable-serve-service": "true"});
    cluster["spec"]["enableInTreeAutoscaling"] = json!(true);
    cluster["spec"]["headGroupSpec"]["enableIngress"] = json!(true);
    *field(&mut cluster, "spec.workerGroupSpecs.0.numOfHosts") = json!(2);
    east.apply(&cluster).await?;
    east.until_count("pods", 3).await?;
    east.get(&format!("rolebinding/{long}")).await?;
    east.until_count("services", 4).await?;
    let ingress = format!("ingress/{long}-head-ingress");
    let path = |ingress: &Value| ingress["spec"]["rules"][0]["http"]["paths"][0]["path"].clone();
    east.until_object(&ingress, "has its class", |it| {
        it["spec"]["ingressClassName"] == "inner" && path(it) == "/"
    })
    .await?;

    cluster["metadata"]["annotations"] = json!({"nginx.ingress.kubernetes.io/rewrite-target": "/$1"});
    east.apply(&cluster).await?;
    let rewritten = east
        .until_object(&ingress, "is rewritten", |it| path(it) == format!("/{long}/(.*)"))
        .await?;
    assert_eq!(rewritten["spec"]["ingressClassName"], Value::Null);
    assert_eq!(
        rewritten["metadata"]["annotations"]["ray.io/enable-serve-service"],
        Value::Null
    );
    east.until_count("services", 3).await?;
    east.patch(
        &ingress,
        json!([{"op": "replace", "path": "/spec/rules/0/http/paths/0/path", "value": "/x"}]),
    )
    .await?;
    east.until_object(&ingress, "is repaired", |it| path(it) == path(&rewritten))
        .await?;

    east.patch(
        &what,
        json!({"spec": {"suspend": true, "headGroupSpec": {"enableIngress": false}}}),
    )
    .await?;
    let suspended = east.until_condition(&what, "RayClusterSuspended", "True", "").await?;
    assert_eq!(suspended["status"]["state"], "suspended");
    east.until_count("pods,ingresses", 0).await?;
    east.patch(
        &what,
        json!({"spec": {"suspend": null, "headGroupSpec": {"serviceType": "NodePort"}}}),
    )
    .await?;
    east.until_count("pods", 3).await?;
    east.until_object(&what, "shows a node port", |it| {
        text(&it["status"]["endpoints"]["dashboard"]).len() == 5
    })
    .await?;

    let expected = [
        ("CreatedHeadPod", 2),
        ("CreatedWorkerPod", 4),
        ("DeletedWorkerPod", 2),
        ("DeletedIngress", 1),
    ];
    until("each change has one event", 30, async || {
        let events = east.events(&long).await?;
        ensure!(
            expected
                .iter()
                .all(|(reason, count)| events.get(*reason).map(Vec::len) == Some(*count)),
            "{events:#?}"
        );
        Ok(())
    })
    .await
}

pub async fn a_refused_invalid_or_foreign_cluster_delays_no_other_and_makes_no_noise(fleet: &mut Fleet) -> Result<()> {
    let east = with_stand_alone_agent(fleet).await?;
    let [mut refused, mut invalid, mut queued, mut of_job, fine] = ["refused", "invalid", "queued", "of-job", "fine"]
        .map(cluster)
        .map(Result::unwrap_or_default);
    *field(&mut refused, "spec.workerGroupSpecs.0.template.spec.serviceAccountName") = json!("later");
    invalid["spec"]["historyServerOptions"] = json!({"collectorOptions": {}});
    queued["spec"]["managedBy"] = json!("kueue.x-k8s.io/multikueue");
    of_job["metadata"]["ownerReferences"] =
        json!([{"apiVersion": "ray.io/v1", "kind": "RayJob", "name": "job", "uid": "1", "controller": true}]);
    // KubeRay's CRD admits even this, and it must not fail the watch for all the others.
    east.patch(
        "crd/rayclusters.ray.io",
        json!([{"op": "add", "path": "/spec/versions/0/schema/openAPIV3Schema/required", "value": []}]),
    )
    .await?;
    let empty = json!({"apiVersion": "ray.io/v1", "kind": "RayCluster", "metadata": {"name": "empty"}});
    until("a RayCluster needs no spec", 30, async || east.apply(&empty).await).await?;
    east.stop_agent().await?;
    east.resume_agent(&[]).await?;
    for cluster in [&refused, &invalid, &queued, &of_job, &cluster(&"x".repeat(54))?, &fine] {
        east.apply(cluster).await?;
    }
    let failure = async |name: &str, reason: &str, part: &str| {
        east.until_condition(
            &format!("raycluster/{name}"),
            "ReplicaFailure",
            &format!("True {reason}"),
            part,
        )
        .await
    };
    failure(
        "invalid",
        "InvalidRayClusterSpec",
        "spec.historyServerOptions: is unknown, or not supported",
    )
    .await?;
    failure(&"x".repeat(54), "InvalidRayClusterSpec", "metadata.name").await?;
    failure("refused", "FailedCreateWorkerPod", "serviceaccount \"later\" not found").await?;
    east.until_count("pods", 3).await?;
    let before = east
        .until_object("raycluster/refused", "has its head", |it| {
            it["status"]["head"]["podName"].is_string()
        })
        .await?;
    // The pause between retries doubles, so a fixed time might hold none.
    let refusals = refused_pods(east).await?;
    until("the agent has tried again", 60, async || {
        ensure!(refused_pods(east).await? > refusals, "it has not");
        Ok(())
    })
    .await?;
    holds_for("its retries write nothing", 2, async || {
        ensure!(east.get("raycluster/refused").await? == before, "its status changed");
        Ok(())
    })
    .await?;
    assert_eq!(east.events("refused").await?["FailedToCreateWorkerPod"].len(), 1);
    for left_alone in ["raycluster/queued", "raycluster/of-job"] {
        assert_eq!(east.get(left_alone).await?["status"], Value::Null);
    }

    east.kubectl(&["create", "serviceaccount", "later"]).await?;
    east.until_object("raycluster/refused", "has recovered", |it| {
        condition(it, "ReplicaFailure").is_empty()
    })
    .await?;
    assert_eq!(pods_of(east, "refused").await?.len(), 2);
    Ok(())
}

const NO_JOBS: &str = "
apiVersion: v1
kind: List
items:
  - apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicy
    metadata: {name: no-jobs}
    spec:
      matchConstraints: {resourceRules: [{apiGroups: [batch], apiVersions: [v1], operations: [CREATE], resources: [jobs]}]}
      validations: [{expression: 'false', message: no Jobs here}]
  - apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicyBinding
    metadata: {name: no-jobs}
    spec: {policyName: no-jobs, validationActions: [Deny]}
";

pub async fn redis_keys_have_one_user_and_a_failed_cleanup_says_what_it_left(fleet: &mut Fleet) -> Result<()> {
    let east = with_stand_alone_agent(fleet).await?;
    let on_redis = |name: &str| {
        let mut cluster = cluster(name)?;
        cluster["spec"]["gcsFaultToleranceOptions"] =
            json!({"redisAddress": "redis:6379", "externalStorageNamespace": "same"});
        anyhow::Ok(cluster)
    };
    east.apply(&on_redis("first")?).await?;
    east.until_count("pods", 2).await?;
    east.apply(&on_redis("second")?).await?;
    east.until_condition(
        "raycluster/second",
        "ReplicaFailure",
        "True StorageNamespaceInUse",
        "default/first",
    )
    .await?;

    east.kubectl(&["delete", "raycluster/first", "--wait=false"]).await?;
    let job = east.until_count("jobs", 1).await?.remove(0);
    assert!(east.list("pods").await?.is_empty());
    let conditions = ["FailureTarget", "Failed"].map(|kind| json!({"type": kind, "status": "True"}));
    let status = json!({"startTime": job["metadata"]["creationTimestamp"], "conditions": conditions});
    east.patch(&format!("job/{}", name(&job)), json!({"status": status}))
        .await?;
    east.until_count("rayclusters", 1).await?;
    let left = east.until_event("first", "ForceDeletedStuckCluster").await?;
    assert!(
        left.contains("RAYsame@") && left.contains("first-redis-cleanup failed"),
        "{left}"
    );

    east.until_count("pods", 2).await?;
    east.apply(&yaml(NO_JOBS)?).await?;
    until("Jobs are refused", 30, async || {
        ensure!(
            east.kubectl(&["create", "job", "try", "--image=x", "--dry-run=server"])
                .await
                .is_err(),
            "not yet"
        );
        Ok(())
    })
    .await?;
    east.kubectl(&["annotate", "raycluster/second", "ray.io/gcs-ft-deletion-timeout=3"])
        .await?;
    east.kubectl(&["delete", "raycluster/second", "--timeout=19s"]).await?;
    let left = east.until_event("second", "ForceDeletedStuckCluster").await?;
    assert!(left.contains("RAYsame@") && left.contains("no Jobs here"), "{left}");
    Ok(())
}
