//! Manifests, from text to services.

use rayfleet_resources::{
    fleet::FleetService,
    manifest::{self, Input, Invalid, Source},
    ray, yaml,
};
use serde_json::{Value, json};

const EXAMPLE: &str = include_str!("../../examples/word-count.yaml");

fn read(text: &str) -> Result<Input, Invalid> {
    manifest::read(&[Source { name: "app.yaml", text }], "default")
}

fn service(text: &str) -> FleetService {
    read(text).expect("a valid manifest").services.remove(0).service
}

/// The example's FleetService, its RayService as a document of its own, and its ConfigMap.
fn example_documents() -> (Value, Value, Value) {
    let mut documents = yaml::documents(EXAMPLE).expect("valid YAML");
    let (fleet, code) = (documents.remove(0), documents.remove(0));
    let plain = json!({"apiVersion": "ray.io/v1", "kind": "RayService", "metadata": fleet["metadata"], "spec": fleet["spec"]["rayService"]});
    (fleet, plain, code)
}

#[test]
fn a_plain_ray_service_gets_the_defaults_and_the_config_maps_that_it_names() {
    let (_, plain, code) = example_documents();
    let others = "{apiVersion: v1, kind: ConfigMap, metadata: {name: unused}}\n---\n{apiVersion: v1, kind: Secret, metadata: {name: s}}";
    let input = read(&format!("{plain}\n---\n{code}\n---\n{others}")).unwrap();
    let expected = json!({
        "placement": {
            "memberSelector": {}, "prefer": [], "spreadBy": "topology.kubernetes.io/region", "active": 1, "capacity": "Full",
            "standby": {"count": 0, "capacityPercent": 0}, "weights": {}, "priority": 0,
        },
        "health": {"period": "1s", "failureThreshold": 3, "startupDeadline": "30m", "rotateAfter": "1m"},
        "failover": {"memberAfter": "5s", "appAfter": "2m", "failback": "Automatic", "failbackAfter": "5m"},
        "rollout": {"strategy": "MemberByMember", "bake": "30s", "steps": [10, 50, 100], "autoRollback": true},
        "traffic": {"hosts": [], "retry": "Idempotent", "hold": "30s", "drain": "5m", "minDrain": "0s"},
        "overrides": [],
        "configMaps": [{"name": "word-count-code", "data": code["data"]}],
        "rayService": plain["spec"],
    });
    let service = &input.services[0].service;
    assert_eq!(json!(service.spec), expected);
    assert!(matches!(&service.warnings()[..], [only] if only.contains("has no standby")));
    assert!(
        matches!(&input.notices[..], [secret, map] if secret.contains("Secret default/s") && map.contains("default/unused"))
    );
}

#[test]
fn a_plain_ray_service_replaces_only_that_part_of_an_existing_service() {
    let existing = service(EXAMPLE);
    let (_, mut plain, _) = example_documents();
    plain["spec"]["rayClusterConfig"]["rayVersion"] = json!("2.62.0");
    let merged = read(&plain.to_string()).unwrap().services.remove(0).merged_into(Some(&existing.spec));
    let mut expected = existing;
    expected.spec.ray_service.json = plain["spec"].clone();
    assert_eq!(merged, expected);
}

#[test]
fn exports_and_windows_files_give_the_same_service() {
    let (mut fleet, _, code) = example_documents();
    fleet["metadata"]["uid"] = json!("1");
    fleet["metadata"]["annotations"] = json!({"kubectl.kubernetes.io/last-applied-configuration": "{}"});
    fleet["spec"]["failover"] = Value::Null;
    fleet["status"] = json!({"phase": "Healthy"});
    let export = json!({"apiVersion": "v1", "kind": "List", "items": [code, fleet]}).to_string();
    for text in [export, format!("\u{feff}{}", EXAMPLE.replace('\n', "\r\n")), format!("---\n---\n{EXAMPLE}\n---\n")] {
        assert_eq!(service(&text), service(EXAMPLE));
    }
}

#[test]
fn a_mistake_is_named_by_file_field_and_cause() {
    let cases = [
        ("standby:", "standbys:", "spec.placement.standbys: unknown field `standbys`"),
        (
            "capacityPercent: 100",
            "capacityPercent: 101",
            "spec.placement.standby.capacityPercent: must be from 0 to 100",
        ),
        ("retry: Always", "hold: 30", "spec.traffic.hold: \"30\" is not a duration with a unit"),
        ("retry: Always", "hosts: [Chat.Example]", "spec.traffic.hosts[0]: \"Chat.Example\" must be a DNS name"),
        (
            "prefer: [east, west, north]",
            "memberSelector: {tier: gpu}",
            "spec.placement.memberSelector.tier: unknown field",
        ),
        ("  traffic:", "  rollout: {steps: [50, 10]}\n  traffic:", "spec.rollout.steps: must be rising"),
        (
            "  traffic:",
            "  overrides: [{patch: [{op: remove, path: /nothing}]}]\n  traffic:",
            "spec.overrides[0].patch[0]: /nothing: path is invalid",
        ),
        (
            "  traffic:",
            "  overrides: [{patch: [{op: erase}]}]\n  traffic:",
            "spec.overrides[0].patch[0].op: unknown variant `erase`",
        ),
        (
            "  traffic:",
            "  overrides: [{patch: [{op: add, path: /rayClusterConfig/typo, value: 1}]}]\n  traffic:",
            "rayClusterConfig.typo: is unknown, or not supported by this version (after overrides[0])",
        ),
        ("  name: word-count\nspec", "  name: 1st\nspec", "metadata.name: \"1st\" must be at most 47"),
        (
            "rayVersion: 2.61.0",
            "tlsOptions: {}",
            "spec.rayService.rayClusterConfig.tlsOptions: is unknown, or not supported",
        ),
        (
            "memory: 3Gi",
            "memory: 3GB",
            "headGroupSpec.template.spec.containers[0].resources.limits.memory: \"3GB\" is not",
        ),
        (" replicas: 1", " maxReplicas: -1", "workerGroupSpecs[0].maxReplicas: must be at least minReplicas"),
        ("import_path:", "importPath:", "spec.rayService.serveConfigV2.applications[0]: missing field `import_path`"),
        ("rayfleet.dev/v1", "rayfleet.dev/v2", "apiVersion: must be rayfleet.dev/v1"),
        ("\ndata:", "\nbinaryData:", "ConfigMap default/word-count-code: binaryData: is unknown"),
        ("west, north]", "west, north", "line"),
    ];
    for (old, new, expected) in cases {
        let error = read(&EXAMPLE.replacen(old, new, 1)).expect_err(new).to_string();
        assert!(error.starts_with("app.yaml: ") && error.contains(expected), "{new}: {error}");
    }
}

#[test]
fn input_that_is_empty_repeated_or_huge_is_refused() {
    let laughs: String =
        (1..30).map(|level| format!("l{level}: &l{level} [*l{0}, *l{0}, *l{0}]\n", level - 1)).collect();
    let cases = [
        ("# nothing\n".to_owned(), "there is no FleetService or RayService"),
        (format!("{EXAMPLE}---\n{EXAMPLE}"), "appears twice"),
        (format!("{EXAMPLE}    # {}\n", "x".repeat(600 << 10)), "the limit is 524288"),
        ("#".repeat(manifest::MAX_INPUT_BYTES + 1), "larger than"),
        ("[".repeat(100_000), "app.yaml: "),
        (format!("l0: &l0 x\n{laughs}"), "app.yaml: "),
    ];
    for (text, expected) in cases {
        let error = read(&text).expect_err(expected).to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn the_charts_crds_are_those_of_the_types() {
    for (name, expected) in ray::crd_files().unwrap() {
        let path = format!("{}/../charts/member-agent/crds/{name}", env!("CARGO_MANIFEST_DIR"));
        assert!(std::fs::read_to_string(path).unwrap() == expected, "{name} is stale: run ./dev generate");
    }
}
