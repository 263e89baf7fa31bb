//! The conversion of request bodies to Ray specs.

use rayfleet_kuberay_api::{Cluster, ComputeTemplate, Service, Templates, parse};
use rayfleet_resources::manifest;
use serde_json::{Value, json};

fn templates() -> Templates {
    let body = json!({
        "name": "big", "namespace": "ml", "cpu": 4, "memory": 8, "gpu": 1, "extended_resources": {"vpc.example.com/efa": 2},
        "tolerations": [{"key": "pool", "operator": "Is", "value": "gpu", "effect": "Sometimes"}],
    });
    let (template, _) = parse::<ComputeTemplate>(body.to_string().as_bytes()).expect("a template");
    assert_eq!(template.problems().0, []);
    Templates::from([(template.name.clone(), template)])
}

fn body(head: Value) -> Value {
    let workers = json!([{"groupName": "gpu", "computeTemplate": "big", "replicas": 2, "maxReplicas": 5}]);
    json!({"name": "lab", "namespace": "ml", "user": "ci", "version": "2.61.0", "clusterSpec": {"headGroupSpec": head, "workerGroupSpec": workers}})
}

fn expand(body: &Value) -> Result<Value, String> {
    let (cluster, _) = parse::<Cluster>(body.to_string().as_bytes()).map_err(|problem| problem.to_string())?;
    Ok(json!(
        cluster
            .ray_cluster(&templates())
            .map_err(|problems| problems.to_string())?
            .spec
    ))
}

#[test]
fn each_kind_of_volume_becomes_a_volume_and_a_mount() {
    let claim = json!({
        "metadata": {"labels": {"app.kubernetes.io/managed-by": "kuberay-apiserver"}},
        "spec": {"accessModes": ["ReadWriteMany"], "storageClassName": "fast", "resources": {"requests": {"storage": "1Gi"}}},
    });
    let items = json!([{"key": "a", "path": "b"}]);
    for (mut volume, mut expected) in [
        (
            json!({"source": "s", "readOnly": true}),
            json!({"persistentVolumeClaim": {"claimName": "s", "readOnly": true}}),
        ),
        (
            json!({"volumeType": 1, "source": "/s", "hostPathType": "FILE"}),
            json!({"hostPath": {"path": "/s", "type": "File"}}),
        ),
        (
            json!({"volume_type": "EPHEMERAL", "storage": "1Gi", "storageClassName": "fast", "accessMode": 2}),
            json!({"ephemeral": {"volumeClaimTemplate": claim}}),
        ),
        (
            json!({"volumeType": "CONFIGMAP", "source": "s", "items": {"a": "b"}}),
            json!({"configMap": {"name": "s", "items": items}}),
        ),
        (
            json!({"volumeType": 4, "source": "s"}),
            json!({"secret": {"secretName": "s"}}),
        ),
        (
            json!({"volumeType": "EMPTY_DIR", "storage": "1Mi"}),
            json!({"emptyDir": {"sizeLimit": "1Mi"}}),
        ),
    ] {
        (volume["name"], volume["mountPath"], volume["mountPropagationMode"]) = (json!("v"), json!("/v"), json!(1));
        expected["name"] = json!("v");
        let spec = expand(&body(json!({"computeTemplate": "big", "volumes": [volume]}))).unwrap();
        let pod = &spec["headGroupSpec"]["template"]["spec"];
        assert_eq!(pod["volumes"], json!([expected]));
        let mount = &pod["containers"][0]["volumeMounts"][0];
        assert_eq!(
            (&mount["mountPath"], &mount["mountPropagation"]),
            (&json!("/v"), &json!("HostToContainer"))
        );
    }
}

#[test]
fn a_group_gets_its_templates_sizes_and_both_forms_of_variables() {
    let secret = json!({"source": "SECRET", "name": "keys", "key": "hub"});
    let mut body =
        body(json!({"computeTemplate": "big", "environment": {"values": {"A": "head"}, "valuesFrom": {"T": secret}}}));
    body["envs"] = json!({"A": "all", "B": "all"});
    let spec = expand(&body).unwrap();
    let head = &spec["headGroupSpec"]["template"]["spec"]["containers"][0];
    let expected = json!([
        {"name": "MY_POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
        {"name": "T", "valueFrom": {"secretKeyRef": {"name": "keys", "key": "hub"}}},
        {"name": "A", "value": "head"},
        {"name": "B", "value": "all"},
    ]);
    assert_eq!(
        (&head["env"], &head["image"]),
        (&expected, &json!("rayproject/ray:2.61.0"))
    );
    let (group, sizes) = (
        &spec["workerGroupSpecs"][0],
        json!({"cpu": "4", "memory": "8Gi", "nvidia.com/gpu": "1", "vpc.example.com/efa": "2"}),
    );
    assert_eq!(
        group["template"]["spec"]["containers"][0]["resources"],
        json!({"requests": sizes, "limits": sizes})
    );
    let toleration = json!({"key": "pool", "operator": "Equal", "value": "gpu", "effect": "PreferNoSchedule"});
    assert_eq!(
        (&group["template"]["spec"]["tolerations"][0], &group["minReplicas"]),
        (&toleration, &json!(2))
    );
}

#[test]
fn an_error_names_its_field_and_an_unknown_field_is_reported() {
    for (head, expected) in [
        (
            json!({"computeTemplate": "small"}),
            "headGroupSpec.computeTemplate: this namespace has no compute template",
        ),
        (
            json!({"computeTemplate": "big", "volumes": [{"volumeType": "DISK"}]}),
            "volumes[0].volumeType: unknown variant",
        ),
        (
            json!({"computeTemplate": "big", "volumes": [{"volumeType": 2, "storage": "1GB"}]}),
            "volumes[0].storage: \"1GB\"",
        ),
        (
            json!({"computeTemplate": "big", "serviceType": "Open"}),
            "serviceType: must be one of",
        ),
        (Value::Null, "clusterSpec.headGroupSpec: is missing"),
    ] {
        let error = expand(&body(head)).unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
    let (_, ignored) = parse::<Cluster>(body(json!({"enableIngres": true})).to_string().as_bytes()).unwrap();
    assert_eq!(ignored, ["clusterSpec.headGroupSpec.enableIngres"]);
}

#[test]
fn a_service_becomes_a_ray_service_without_warnings() {
    let mut body =
        body(json!({"computeTemplate": "big", "securityContext": {"capabilities": {"add": ["SYS_PTRACE"]}}}));
    body["serve_config_V2"] = json!("applications: [{import_path: 'app:main'}]");
    body["clusterSpec"]["enableInTreeAutoscaling"] = json!(true);
    body["clusterSpec"]["autoscalerOptions"] =
        json!({"cpu": "1", "upscalingMode": "Default", "envs": {"values": {"A": "b"}}});
    let (service, ignored) = parse::<Service>(body.to_string().as_bytes()).unwrap();
    let input = manifest::read_object("body", &service.ray_service(&templates()).unwrap()).unwrap();
    assert_eq!((ignored, input.notices, input.services.len()), (vec![], vec![], 1));
}
