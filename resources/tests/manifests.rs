//! Manifests, from text to services.

use rayfleet_resources::{
    fleet::{FleetService, FleetServiceSpec},
    manifest::{self, Input, Invalid, Source},
    yaml,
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
            "preemptible": "Standbys", "overflow": {"maxCopies": 0, "after": "30s", "calm": "10m"},
        },
        "health": {"period": "1s", "failureThreshold": 3, "startupDeadline": "30m", "rotateAfter": "1m"},
        "failover": {"memberAfter": "5s", "appAfter": "2m", "failback": "Automatic", "failbackAfter": "5m"},
        "rollout": {
            "strategy": "MemberByMember", "bake": "30s", "steps": [10, 50, 100], "maxSurgePercent": 25, "autoRollback": true,
        },
        "traffic": {"hosts": [], "retry": "Idempotent", "hold": "30s", "drain": "5m", "minDrain": "0s", "access": "Open"},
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
    let merged = read(&plain.to_string())
        .unwrap()
        .services
        .remove(0)
        .merged_into(Some(&existing.spec));
    let mut expected = existing;
    expected.spec.ray_service = plain["spec"].clone().into();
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
    for text in [
        export,
        format!("\u{feff}{}", EXAMPLE.replace('\n', "\r\n")),
        format!("---\n---\n{EXAMPLE}\n---\n"),
    ] {
        assert_eq!(service(&text), service(EXAMPLE));
    }
}

#[test]
fn an_error_names_its_file_field_and_cause() {
    let cases = [
        (
            "standby:",
            "standbys:",
            "spec.placement.standbys: unknown field `standbys`",
        ),
        (
            "capacityPercent: 100",
            "capacityPercent: 101",
            "spec.placement.standby.capacityPercent: must be from 0 to 100",
        ),
        (
            "retry: Always",
            "hold: 30",
            "spec.traffic.hold: \"30\" is not a duration with a unit",
        ),
        (
            "retry: Always",
            "hosts: [Chat.Example]",
            "spec.traffic.hosts[0]: \"Chat.Example\" must be a DNS name",
        ),
        (
            "prefer: [east, west, north]",
            "memberSelector: {tier: gpu}",
            "spec.placement.memberSelector.tier: unknown field",
        ),
        (
            "  traffic:",
            "  rollout: {steps: [50, 10]}\n  traffic:",
            "spec.rollout.steps: must be rising",
        ),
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
        (
            "  name: word-count\nspec",
            "  name: 1st\nspec",
            "metadata.name: \"1st\" must be at most 47",
        ),
        (
            "rayVersion: 2.61.0",
            "historyServerOptions: {}",
            "spec.rayService.rayClusterConfig.historyServerOptions: is unknown, or not supported",
        ),
        (
            "rayVersion: 2.61.0",
            "networkPolicy: {head: {ingressRules: [{form: []}]}}",
            "ingressRules[0].form: is unknown; did you mean from?",
        ),
        (
            "  name: word-count\nspec",
            "  name: word-count\n  annotations: {'owned by': ml}\nspec",
            "metadata.annotations: \"owned by\" must be",
        ),
        (
            "memory: 3Gi",
            "memory: 3GB",
            "headGroupSpec.template.spec.containers[0].resources.limits.memory: \"3GB\" is not",
        ),
        (
            " replicas: 1",
            " maxReplicas: -1",
            "workerGroupSpecs[0].maxReplicas: must be at least minReplicas",
        ),
        (
            "import_path:",
            "importPath:",
            "spec.rayService.serveConfigV2.applications[0]: missing field `import_path`",
        ),
        (
            "rayfleet.dev/v1",
            "rayfleet.dev/v2",
            "apiVersion: must be rayfleet.dev/v1",
        ),
        (
            "\ndata:",
            "\nbinaryData:",
            "ConfigMap default/word-count-code: binaryData: cannot go through",
        ),
        ("west, north]", "west, north", "line"),
    ];
    for (old, new, expected) in cases {
        let error = read(&EXAMPLE.replacen(old, new, 1)).expect_err(new).to_string();
        assert!(
            error.starts_with("app.yaml:") && error.contains(expected),
            "{new}: {error}"
        );
    }
}

#[test]
fn input_that_is_empty_repeated_or_huge_is_refused() {
    let laughs: String = (1..30)
        .map(|level| format!("l{level}: &l{level} [*l{0}, *l{0}, *l{0}]\n", level - 1))
        .collect();
    let cases = [
        (r#"{"kind": "a", "kind": "b"}"#.to_owned(), "remove one of the two"),
        ("# nothing\n".to_owned(), "there is no FleetService or RayService"),
        (format!("{EXAMPLE}---\n{EXAMPLE}"), "appears twice"),
        (
            format!("{EXAMPLE}    # {}\n", "x".repeat(600 << 10)),
            "the limit is 524288",
        ),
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
fn an_error_has_its_line_and_a_suggestion() {
    for (old, new, expected) in [
        ("standby:", "standbys:", "did you mean standby?"),
        ("retry: Always", "retry: always", "did you mean Always?"),
        ("kind: FleetService", "kind: Fleetservice", "did you mean FleetService?"),
        ("rayVersion:", "ray_version:", "did you mean rayVersion?"),
        ("volumeMounts:", "volumeMount:", "did you mean volumeMounts?"),
        (
            r#"num-cpus: "0""#,
            "num-cpus: 0",
            "rayStartParams.num-cpus: must be text; put it in quotes",
        ),
        ("Seconds: 5", "Seconds: '5'", "must be a whole number, without quotes"),
        (
            "num_replicas: 1",
            "num_replicas: many",
            "deployments[0].num_replicas: must be a whole number, or auto",
        ),
        (
            "excludeHeadPodFromServeSvc: true",
            "serveConfig: {}",
            "write it as serveConfigV2",
        ),
        (
            "  traffic:",
            "  overrides: [{patch: [{op: add, path: /rayClusterConfig/headGroupSpec/template/spec/volume, value: []}]}]\n  traffic:",
            "did you mean volumes?",
        ),
    ] {
        let line = EXAMPLE.lines().position(|line| line.contains(old)).unwrap() + 1;
        let error = read(&EXAMPLE.replacen(old, new, 1)).expect_err(new).to_string();
        assert!(
            error
                .lines()
                .all(|it| it.starts_with(&format!("app.yaml:{line}: ")) && it.contains(expected)),
            "{error}"
        );
    }
}

#[test]
fn what_is_not_known_passes_through_with_a_notice() {
    let text = EXAMPLE
        .replace("max_ongoing_requests", "max_ongoing_request")
        .replace("terminationGracePeriodSeconds", "later");
    let others = "apiVersion: kustomize.config.k8s.io/v1beta1\nkind: Kustomization\n---\n\
        {apiVersion: v1, kind: ConfigMap, metadata: {name: logo}, binaryData: {a: AA==}}";
    let input = read(&format!("{text}---\n{others}")).unwrap();
    let notices = input.notices.join("\n");
    for part in [
        "did you mean max_ongoing_requests?",
        "spec.later: is passed on",
        "Kustomization: skipped",
        "logo: skipped",
    ] {
        assert!(notices.contains(part), "{part}: {notices}");
    }
    assert_eq!(
        input.services[0].service.spec.ray_service.tree(),
        yaml::documents(&text).unwrap()[0]["spec"]["rayService"]
    );
}

#[test]
fn an_export_with_the_servers_defaults_changes_nothing() {
    let (existing, (_, mut plain, code)) = (service(EXAMPLE), example_documents());
    plain["apiVersion"] = json!("ray.io/v1alpha1");
    plain["metadata"]["labels"] = json!({"rayfleet.dev/fleet": "f", "kustomize.toolkit.fluxcd.io/name": "apps"});
    let group = &mut plain["spec"]["rayClusterConfig"]["workerGroupSpecs"][0];
    (group["numOfHosts"], group["maxReplicas"], group["scaleStrategy"]) = (json!(1), json!(i32::MAX), json!({}));
    group["template"]["metadata"] = json!({"creationTimestamp": null});
    assert_eq!(
        read(&format!("{plain:#}\n{code:#}"))
            .unwrap()
            .services
            .remove(0)
            .merged_into(Some(&existing.spec)),
        existing
    );
}

#[test]
fn the_manual_has_every_setting_with_its_default() {
    let manual = include_str!("../../docs/manifest.md")
        .split("```yaml")
        .nth(1)
        .and_then(|it| it.split("```").next());
    let mut documented = yaml::documents(manual.unwrap()).unwrap().remove(0)["spec"].take();
    // This one is left out while it is empty.
    assert_eq!(
        documented.as_object_mut().unwrap().remove("companions"),
        Some(json!([]))
    );
    assert_eq!(
        documented,
        json!(serde_json::from_value::<FleetServiceSpec>(json!({"rayService": {}})).unwrap())
    );
}

#[test]
fn what_is_too_deep_to_be_read_from_the_store_is_refused() {
    let (mut service, ..) = example_documents();
    let nested = (0..70).fold(json!("core"), |inner, _| json!([inner]));
    service["spec"]["rayService"]["rayClusterConfig"]["headGroupSpec"]["template"]["spec"]["future"] = nested;
    let refusal = read(&service.to_string()).expect_err("a refusal").to_string();
    assert!(refusal.contains("app.yaml") && refusal.contains("deep"), "{refusal}");
}

#[test]
fn one_anchor_can_be_used_a_hundred_times() {
    let (mut document, ..) = example_documents();
    document["spec"]["rayService"]["rayClusterConfig"]["headGroupSpec"]["template"]["spec"]["tolerations"] = json!("@");
    let tolerations = format!("[&any {{operator: Exists}}{}]", ", *any".repeat(120));
    let spec = service(&document.to_string().replace("\"@\"", &tolerations)).spec;
    assert_eq!(spec.ray_service.to_string().matches("Exists").count(), 121);
}

#[test]
fn the_files_of_an_apply_share_one_budget_for_their_aliases() {
    let text = format!(
        "{{apiVersion: v1, kind: Secret, data: [&text {}{}]}}",
        "x".repeat(10_000),
        ", *text".repeat(1000)
    );
    let with_files = |count| {
        let mut sources = vec![
            Source {
                name: "large.yaml",
                text: &text
            };
            count
        ];
        sources.push(Source {
            name: "app.yaml",
            text: EXAMPLE,
        });
        manifest::read(&sources, "default")
    };
    with_files(3).unwrap();
    let refusal = with_files(4).unwrap_err().to_string();
    assert!(
        refusal.contains("large.yaml") && refusal.contains("apply it in parts"),
        "{refusal}"
    );
}

#[test]
fn a_config_map_counts_for_each_service_that_names_it() {
    let (mut service, _, mut code) = example_documents();
    code["data"]["large"] = "x".repeat(500_000).into();
    let mut text = code.to_string();
    for number in 0..70 {
        service["metadata"]["name"] = format!("s{number}").into();
        text += &format!("\n---\n{service}");
    }
    let refusal = read(&text).map(drop).unwrap_err().to_string();
    assert!(refusal.contains("apply it in parts"), "{refusal}");
}

#[test]
fn the_language_model_examples_are_valid_and_name_their_models() {
    for (example, model) in [
        (include_str!("../../examples/storyteller.yaml"), "smol"),
        (include_str!("../../examples/llm-on-gpus.yaml"), "qwen2.5-7b"),
    ] {
        let service = service(example);
        let settings = service.spec.open_ai().unwrap().settings;
        assert!(settings.resume_streams && settings.models == [model] && service.warnings().is_empty());
    }
}

#[test]
fn an_empty_open_ai_marks_a_service_and_mistakes_in_traffic_are_named() {
    let with_traffic = |traffic: Value| {
        let (mut fleet, _, code) = example_documents();
        fleet["spec"]["traffic"] = traffic;
        read(&format!("{fleet}\n---\n{code}")).map_err(|invalid| invalid.to_string())
    };
    let marked = with_traffic(json!({"openAI": {}})).unwrap().services.remove(0).service;
    assert!(marked.spec.open_ai().is_some());
    for (traffic, field) in [
        (json!({"openAi": {}}), "openAI"),
        (
            json!({"openAI": {"streamIdleTimeout": "0s"}}),
            "traffic.openAI.streamIdleTimeout",
        ),
        (json!({"openAI": {"models": [""]}}), "traffic.openAI.models[0]"),
        (json!({"affinity": {}}), "traffic.affinity: needs `header`"),
        (json!({"affinity": {"header": "x session"}}), "traffic.affinity.header"),
        (json!({"affinity": {"promptPrefix": true}}), "needs traffic.openAI"),
        (json!({"hosts": ["*.ml"]}), "two labels"),
        (json!({"hosts": ["a.*.example.com"]}), "traffic.hosts[0]"),
    ] {
        let error = with_traffic(traffic).err().unwrap();
        assert!(error.contains(field), "{error}");
    }
}

#[test]
fn a_feature_that_the_specs_ray_lacks_is_named() {
    let notices = |version: &str| {
        let deployment = "{name: a, gang_scheduling_config: {}, user_config: {tracing_config: 1}}";
        let config = format!("applications: [{{import_path: 'ray.serve.llm:build', deployments: [{deployment}]}}]");
        let head = json!({"template": {"spec": {"containers": [{"name": "ray"}]}}});
        let spec = json!({"serveConfigV2": config, "rayClusterConfig": {"rayVersion": version, "headGroupSpec": head}});
        let service = json!({"apiVersion": "ray.io/v1", "kind": "RayService", "metadata": {"name": "a"}, "spec": spec});
        manifest::read_object("a", &service).unwrap().notices
    };
    let counts = ["2.9.0", "2.42.1", "2.54.0", "2.55.0", "nightly"].map(|version| notices(version).len());
    assert_eq!(counts, [3, 2, 1, 0, 0]);
    let cause = "deployments[0].gang_scheduling_config: needs Ray 2.55 or later, and rayVersion is 2.54";
    assert!(notices("2.54.0")[0].ends_with(cause));
}

#[test]
fn ray_clusters_are_validated_only_where_there_is_no_service() {
    let cluster = "{apiVersion: ray.io/v1, kind: RayCluster, metadata: {name: a}, spec: {tlsOptions: {enabled: true}, \
                   headGroupSpec: {template: {spec: {containers: [{name: ray, env: [{name: OTHER}]}]}}}}}";
    let read = |text: &str| manifest::read_clusters(&[Source { name: "a.yaml", text }], "ml");
    assert_eq!(read(cluster).unwrap().keys[0].to_string(), "ml/a");
    let invalid = cluster.replace("OTHER", "RAY_USE_TLS");
    let error = read(&invalid).unwrap_err().to_string();
    assert!(
        error.contains("a.yaml:1: RayCluster ml/a: spec.tlsOptions.enabled: cannot"),
        "{error}"
    );
    assert!(read(&format!("{invalid}\n---\n{EXAMPLE}")).unwrap().keys.is_empty());
}

#[test]
fn an_old_autoscaler_needs_each_groups_cpus() {
    let notices = |version: &str, parameters: &str| {
        let text = format!(
            "{{apiVersion: ray.io/v1, kind: RayCluster, metadata: {{name: a}}, spec: {{rayVersion: '{version}', \
             enableInTreeAutoscaling: true, headGroupSpec: {{rayStartParams: {{{parameters}}}, \
             template: {{spec: {{containers: [{{name: ray, resources: {{requests: {{cpu: 1}}}}}}]}}}}}}}}}}"
        );
        let sources = [Source {
            name: "a.yaml",
            text: &text,
        }];
        manifest::read_clusters(&sources, "ml").unwrap().notices
    };
    assert!(notices("2.40.0", "")[0].contains("spec.headGroupSpec: needs a CPU limit"));
    assert!(notices("2.40.0", "num-cpus: '1'").is_empty());
    assert!(notices("2.41.0", "").is_empty());
}

#[test]
fn a_way_past_the_gateways_gets_a_warning() {
    let (mut fleet_service, _, code) = example_documents();
    let warnings = |manifest: &Value| service(&format!("{manifest}\n---\n{code}")).warnings();
    fleet_service["spec"]["rayService"]["serveService"] = json!({"spec": {"type": "ClusterIP"}});
    assert_eq!(warnings(&fleet_service), [""; 0]);
    fleet_service["spec"]["rayService"]["serveService"]["spec"]["type"] = "LoadBalancer".into();
    assert!(warnings(&fleet_service)[0].contains("serveService.spec.type exposes each copy"));
}
