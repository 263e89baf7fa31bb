//! The objects beside a service.

use std::collections::BTreeMap;

use rayfleet_resources::{
    fleet::{Companion, CompanionKind, FleetService},
    manifest::{self, Input, Source},
    yaml,
};
use serde_json::{Value, json};

const EXAMPLE: &str = include_str!("../../examples/word-count.yaml");

fn read(documents: &[Value]) -> Result<Input, String> {
    let text: String = documents.iter().map(|it| format!("---\n{it}\n")).collect();
    manifest::read(
        &[Source {
            name: "app.yaml",
            text: &text,
        }],
        "default",
    )
    .map_err(|it| it.to_string())
}

/// A plain RayService whose head runs as `account`, and reads the key `token` of the Secret `hub`.
fn service(name: &str, account: &str) -> Value {
    let mut spec = yaml::documents(EXAMPLE).expect("valid YAML")[0]["spec"]["rayService"].take();
    let pod = &mut spec["rayClusterConfig"]["headGroupSpec"]["template"]["spec"];
    pod["serviceAccountName"] = account.into();
    pod["containers"][0]["env"] =
        json!([{"name": "T", "valueFrom": {"secretKeyRef": {"name": "hub", "key": "token"}}}]);
    json!({"apiVersion": "ray.io/v1", "kind": "RayService", "metadata": {"name": name}, "spec": spec})
}

fn object(api_version: &str, kind: &str, name: &str) -> Value {
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}})
}

fn ids(service: &FleetService) -> Vec<String> {
    let companions = service.spec.companions.iter().map(|it| Companion::parse(it.tree()));
    companions.map(|it| it.expect("it is valid").id.to_string()).collect()
}

#[test]
fn an_object_goes_with_the_service_that_needs_it_or_that_it_names_and_otherwise_says_why_not() {
    let mut budget = object("policy/v1", "PodDisruptionBudget", "budget");
    budget["metadata"]["annotations"] = json!({"rayfleet.dev/service": "b"});
    let policy = object("networking.k8s.io/v1", "NetworkPolicy", "policy");
    let account = object("v1", "ServiceAccount", "runner");
    let input = read(&[
        service("a", "runner"),
        service("b", "default"),
        account,
        budget,
        policy.clone(),
    ])
    .unwrap();
    assert_eq!(ids(&input.services[0].service), ["ServiceAccount runner"]);
    assert_eq!(ids(&input.services[1].service), ["PodDisruptionBudget budget"]);
    assert!(
        input.notices[0].contains("policy: skipped; annotate it"),
        "{:?}",
        input.notices
    );

    let alone = read(&[service("a", "runner"), policy]).unwrap().services.remove(0);
    let merged = alone.merged_into(Some(&input.services[0].service.spec));
    assert_eq!(ids(&merged), ["ServiceAccount runner", "NetworkPolicy policy"]);
}

#[test]
fn secrets_rbac_and_exposed_services_never_pass() {
    let exposed = |spec| json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "s"}, "spec": spec});
    for refused in [
        object("v1", "Secret", "s"),
        object("rbac.authorization.k8s.io/v1", "RoleBinding", "s"),
        object("serving.knative.dev/v1", "Service", "s"),
        exposed(json!({"type": "LoadBalancer"})),
        exposed(json!({"externalIPs": ["192.0.2.1"]})),
    ] {
        let input = read(&[service("a", "default"), refused.clone()]).unwrap();
        assert!(
            ids(&input.services[0].service).is_empty() && input.notices[0].contains("skipped"),
            "{refused}"
        );

        let mut inline = yaml::documents(EXAMPLE).unwrap().remove(0);
        inline["spec"]["companions"] = json!([refused]);
        assert!(read(&[inline]).unwrap_err().contains("spec.companions[0]."));
    }
    assert!(Companion::parse(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": ["a"]})).is_err());
    for name in ["a-serve-svc", "other-fleet-svc"] {
        assert!(
            read(&[service("a", "default"), object("v1", "Service", name)]).is_err(),
            "{name}"
        );
    }
}

#[test]
fn an_export_gives_the_same_companion_as_its_authors_file() {
    let mut written = object("v1", "PersistentVolumeClaim", "weights");
    written["spec"] = json!({"accessModes": ["ReadOnlyMany"]});
    let mut exported = written.clone();
    let annotations = json!({"pv.kubernetes.io/bind-completed": "yes", "meta.helm.sh/release-name": "a"});
    exported["metadata"] = json!({"name": "weights", "namespace": "default", "uid": "7", "annotations": annotations});
    (exported["spec"]["volumeName"], exported["status"]) = (json!("pvc-7"), json!({"phase": "Bound"}));
    let companions = |claim| {
        read(&[service("a", "default"), claim])
            .unwrap()
            .services
            .remove(0)
            .service
            .spec
            .companions
    };
    assert_eq!(companions(exported), companions(written));
}

#[test]
fn a_dependency_that_a_companion_brings_about_names_that_kind() {
    let mut request = object("external-secrets.io/v1", "ExternalSecret", "request");
    request["spec"] = json!({"target": {"name": "hub"}});
    let spec = read(&[service("a", "runner"), request])
        .unwrap()
        .services
        .remove(0)
        .service
        .spec;
    let needs = spec
        .revision()
        .variant(&[], &BTreeMap::new())
        .unwrap()
        .requirements
        .dependencies;
    let providers: Vec<_> = needs.iter().map(|it| (it.name.as_str(), it.provider)).collect();
    assert_eq!(
        providers,
        [
            ("word-count-code", None),
            ("hub", Some(CompanionKind::ExternalSecret)),
            ("hub", Some(CompanionKind::ExternalSecret)),
            ("runner", None)
        ]
    );
}
