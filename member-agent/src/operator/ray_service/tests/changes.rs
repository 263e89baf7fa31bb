//! Which edits go in place, and which need a new RayCluster.

use rayfleet_resources::ray::RayCluster;
use serde_json::json;

use super::{desired, service};
use crate::operator::ray_service::{applied_spec::AppliedSpec, children, record::Record};

const GROUP: &str = "rayClusterConfig.workerGroupSpecs.0";
const HEAD_POD: &str = "rayClusterConfig.headGroupSpec.template.spec";

#[test]
fn a_change_goes_the_cheapest_safe_way() {
    let template = "template: {spec: {containers: [{name: worker, image: ray}]}}";
    let group_in_front = format!("[{{groupName: new, {template}}}, {{groupName: cpu, {template}}}]");
    let with_option = |option| format!("\"{{applications: [{{name: chat, import_path: a}}], {option}}}\"");
    let cases = [
        ("serveConfigV2".to_owned(), with_option("target_capacity: 5"), true),
        (format!("{GROUP}.replicas"), "7".to_owned(), true),
        (format!("{GROUP}.maxReplicas"), "7".to_owned(), true),
        ("rayClusterConfig.workerGroupSpecs".to_owned(), group_in_front, true),
        (format!("{HEAD_POD}.volumes"), "[]".to_owned(), true),
        (
            "serveConfigV2".to_owned(),
            with_option("http_options: {port: 80}"),
            false,
        ),
        (
            "serveConfigV2".to_owned(),
            with_option("proxy_location: HeadOnly"),
            false,
        ),
        ("rayClusterConfig.workerGroupSpecs".to_owned(), "[]".to_owned(), false),
        (format!("{GROUP}.numOfHosts"), "2".to_owned(), false),
        (format!("{HEAD_POD}.containers.0.image"), "newer".to_owned(), false),
        (
            format!("{HEAD_POD}.tolerations"),
            "[{operator: Exists}]".to_owned(),
            false,
        ),
        (
            format!("{HEAD_POD}.automountServiceAccountToken"),
            "false".to_owned(),
            false,
        ),
    ];
    for (path, value, is_in_place) in cases {
        assert_eq!(
            desired(&[])
                .applied_spec
                .can_become(&desired(&[(&path, &value)]).applied_spec),
            is_in_place,
            "{path}: {value}"
        );
    }
}

#[test]
fn the_autoscalers_count_survives_a_sync_and_new_bounds() {
    let mut edits = vec![("rayClusterConfig.enableInTreeAutoscaling", "true")];
    let (mut applied_spec, mut live) = (desired(&edits).applied_spec, service(&edits).spec.ray_cluster_config);
    live.worker_group_specs[0].replicas = 9;
    live.worker_group_specs[0].scale_strategy.workers_to_delete = vec!["pod".to_owned()];
    let mut expected = live.clone();
    let (replicas, min) = (format!("{GROUP}.replicas"), format!("{GROUP}.minReplicas"));
    edits.extend([(replicas.as_str(), "1"), (min.as_str(), "3")]);
    applied_spec.update(
        &desired(&edits).applied_spec,
        &service(&edits).spec.ray_cluster_config,
        &mut live,
    );
    expected.worker_group_specs[0].min_replicas = 3;
    assert_eq!(live, expected);
}

#[test]
fn what_kuberay_made_is_recognised_in_its_own_spelling_and_keeps_its_pods() {
    let container = format!("{HEAD_POD}.containers.0");
    let (tolerations, replicas) = (format!("{HEAD_POD}.tolerations"), format!("{GROUP}.replicas"));
    let written = "{name: head, image: ray, ports: [{containerPort: 1}], env: [{name: A, value: ''}], \
        resources: {limits: {cpu: 0.5, memory: 1024Mi}}, volumeMounts: [{name: a, mountPath: /a, readOnly: false}]}";
    let encoded = "{name: head, image: ray, ports: [{containerPort: 1, protocol: TCP}], env: [{name: A}], \
        resources: {limits: {cpu: 500m, memory: 1Gi}}, volumeMounts: [{name: a, mountPath: /a}]}";
    let edits = [(&*container, written), (&*tolerations, "[{operator: Exists}]")];
    let (wanted, desired) = (service(&edits).spec.ray_cluster_config, desired(&edits));
    let left = |container_text| {
        let defaults = format!("{GROUP}.template.metadata");
        service(&[(&container, container_text), (&defaults, "{}"), (&replicas, "5")])
            .spec
            .ray_cluster_config
    };

    let adopt = |service: &_, text| {
        AppliedSpec::adopt(
            service,
            &RayCluster::new("theirs", left(text)),
            &desired.submission.config,
        )
    };
    let (mut live, mut service) = (left(encoded), service(&edits));
    let mut applied_spec = adopt(&service, encoded).unwrap();
    assert!(applied_spec.can_become(&desired.applied_spec));
    applied_spec.update(&desired.applied_spec, &wanted, &mut live);
    assert_eq!(live, left(encoded));

    // One that differs is kept only if KubeRay, having seen the spec, kept it.
    let changed = encoded.replace("500m", "1");
    assert_eq!(adopt(&service, &changed), None);
    let status = json!({"observedGeneration": 1, "activeServiceStatus": {"rayClusterName": "theirs"}});
    service.status = serde_json::from_value(status).unwrap();
    assert!(adopt(&service, &changed).is_some());
    service.metadata.generation = Some(2);
    assert_eq!(adopt(&service, &changed), None);
}

/// A release that read these differently would replace every RayCluster when the agent is upgraded.
#[test]
fn a_record_of_format_1_still_fits_the_spec_that_it_was_made_from() {
    let stored = include_str!("record_format_1.json");
    let mut cluster = crate::samples::cluster(&[]);
    cluster.metadata.annotations = serde_json::from_value(json!({"rayfleet.dev/record": stored})).unwrap();
    let (record, desired) = (Record::of(&cluster).unwrap(), desired(&[]));
    assert_eq!(json!(record.applied_spec), json!(desired.applied_spec));
    assert_eq!(
        (&record.config, &record.proven),
        (&desired.submission.id, &desired.submission.config.applications_id())
    );
    assert!(record.has_served && record.rotations.count == 1 && record.missed_deadline.is_some());
}

#[test]
fn every_field_of_a_record_is_written_under_its_stored_name() {
    let mut stored: serde_json::Value = serde_json::from_str(include_str!("record_format_1.json")).unwrap();
    stored["receipt"] = json!("a/b");
    stored["isCondemned"] = json!(true);
    for time in ["unwellSince", "failingSince", "retiredAt"] {
        stored[time] = json!("2027-01-15T08:00:00Z");
    }
    let written = serde_json::from_value::<Record>(stored.clone())
        .unwrap()
        .annotations(None);
    let written = written["rayfleet.dev/record"].as_str().unwrap();
    assert_eq!(serde_json::from_str::<serde_json::Value>(written).unwrap(), stored);
}

#[test]
fn a_name_is_the_same_until_it_is_taken() {
    let name = |taken: &[String]| children::cluster_name(&service(&[]), &Record::default(), taken);
    assert_eq!(name(&[]), name(&["chat-other".to_owned()]));
    assert_ne!(name(&[]), name(&[name(&[])]));
    assert_eq!(name(&[]).len(), "chat-xxxxx".len());
}
