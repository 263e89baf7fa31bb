//! The rules for Ray's specs.

use rayfleet_resources::{
    ray::{RayServiceSpec, Requirements, annotations::Annotations, healing::Healing},
    yaml,
};

const POD: &str = "template: {spec: {containers: [{name: ray}]}}";

/// Each part is the inside of a YAML mapping.
fn spec(service: &str, cluster: &str, head: &str, group: &str) -> RayServiceSpec {
    let with_pod = |part: &str| {
        if part.contains("template") {
            part.to_owned()
        } else {
            format!("{POD}, {part}")
        }
    };
    let text = format!(
        "{{serveConfigV2: 'applications: [{{import_path: a}}]', rayClusterConfig: {{headGroupSpec: {{{}}}, \
         workerGroupSpecs: [{{groupName: g, {}}}], {cluster}}}, {service}}}",
        with_pod(head),
        with_pod(group),
    );
    serde_json::from_value(yaml::documents(&text).expect("YAML").remove(0)).expect("a spec")
}

#[test]
fn what_cannot_work_or_is_not_implemented_is_refused_by_name() {
    let v2 = "enableInTreeAutoscaling: true, autoscalerOptions: {version: v2}";
    let redis = "gcsFaultToleranceOptions: {redisAddress: r}";
    let restarts = "template: {spec: {restartPolicy: Always, containers: [{name: ray}]}}";
    let redis_env = "template: {spec: {containers: [{name: ray, env: [{name: RAY_REDIS_ADDRESS, value: r}]}]}}";
    let cases = [
        (
            spec("upgradeStrategy: {type: Rolling}", "", "", ""),
            "upgradeStrategy.type: must be one of NewCluster,",
        ),
        (
            spec("serveService: {spec: {ports: 80}}", "", "", ""),
            "serveService.spec.ports: invalid type",
        ),
        (
            spec("", "networkPolicy: {workerGroups: [{groupName: h}]}", "", ""),
            "networkPolicy.workerGroups[0].groupName: must be the name of a worker group",
        ),
        (
            spec("", "upgradeStrategy: {type: Recreate}", "", ""),
            "rayClusterConfig.upgradeStrategy.type: would end every replica",
        ),
        (spec("", "managedBy: me", "", ""), "managedBy: must be one of"),
        (
            spec("", "", "enableIngres: true", ""),
            "headGroupSpec.enableIngres: is unknown",
        ),
        (
            spec("", "", "headService: {metadata: {name: Fixed}}", ""),
            "headService.metadata.name: \"Fixed\" must",
        ),
        (
            spec("", "", "ingressOptions: {pathType: Regex}", ""),
            "ingressOptions.pathType: must be one of",
        ),
        (
            spec("", "", "", "replica: 1"),
            "workerGroupSpecs[0].replica: is unknown",
        ),
        (
            spec("", "", "", "numOfHosts: 0"),
            "workerGroupSpecs[0].numOfHosts: must be from 1",
        ),
        (
            spec("", "", "", "resources: {GPU: many}"),
            "workerGroupSpecs[0].resources.GPU: \"many\" is not a quantity",
        ),
        (
            spec("", "", "", "resources: {a: '1'}, rayStartParams: {num-cpus: '1'}"),
            "num-cpus: cannot be used with",
        ),
        (
            spec("", "", "", "labels: {'a b': c}"),
            "workerGroupSpecs[0].labels: \"a b\" must be a label key",
        ),
        (
            spec("", "", "", "idleTimeoutSeconds: 5"),
            "idleTimeoutSeconds: needs autoscalerOptions.version v2",
        ),
        (
            spec("", v2, "", "suspend: true"),
            "workerGroupSpecs[0].suspend: cannot be used with the autoscaler",
        ),
        (
            spec("", v2, "", restarts),
            "workerGroupSpecs[0].template.spec.restartPolicy: must be Never",
        ),
        (
            spec("", "autoscalerOptions: {env: [{value: a}]}", "", ""),
            "autoscalerOptions.env[0]: missing field `name`",
        ),
        (
            spec("", "rayVersion: 2.9.0, authOptions: {mode: token}", "", ""),
            "authOptions.mode: token needs",
        ),
        (
            spec("", "gcsFaultToleranceOptions: {backend: rocksdb}", "", ""),
            "backend: only redis is supported",
        ),
        (
            spec("", "gcsFaultToleranceOptions: {}", "", ""),
            "gcsFaultToleranceOptions.redisAddress: is required",
        ),
        (
            spec("", redis, "rayStartParams: {redis-password: x}", ""),
            "redis-password: use gcsFaultToleranceOptions",
        ),
        (
            spec("", "", redis_env, ""),
            "env: RAY_REDIS_ADDRESS: use gcsFaultToleranceOptions",
        ),
    ];
    for (spec, expected) in cases {
        let problems = spec.problems(&Annotations::new());
        assert!(
            problems.0.len() == 1 && problems.to_string().contains(expected),
            "{expected}: {problems}"
        );
    }
    let legacy = Annotations::from([("ray.io/ft-enabled".to_owned(), "true".to_owned())]);
    assert_eq!(spec("", "", redis_env, "priority: 0").problems(&legacy).0, []);
    assert_eq!(
        spec("", v2, "", "idleTimeoutSeconds: 5, priority: 2")
            .problems(&Annotations::new())
            .0,
        []
    );
}

#[test]
fn a_pinned_storage_namespace_gets_a_warning() {
    let pinned = "gcsFaultToleranceOptions: {redisAddress: r, externalStorageNamespace: chat}";
    let (spec, none) = (spec("", pinned, "", ""), Annotations::new());
    assert_eq!(spec.problems(&none).0, []);
    let warnings = spec.warnings(&none);
    assert!(
        warnings[0].contains("externalStorageNamespace") && warnings[0].contains("\"chat\""),
        "{warnings:?}"
    );
}

#[test]
fn kuberays_incremental_upgrade_gives_a_surge() {
    for (kind, options, surge) in [
        (
            "NewClusterWithIncrementalUpgrade",
            "{maxSurgePercent: 20, gatewayClassName: istio}",
            Some(20),
        ),
        ("NewClusterWithIncrementalUpgrade", "{maxSurgePercent: 0}", Some(1)),
        ("NewClusterWithIncrementalUpgrade", "{}", Some(100)),
        ("NewCluster", "{maxSurgePercent: 20}", None),
    ] {
        let strategy = format!("upgradeStrategy: {{type: {kind}, clusterUpgradeOptions: {options}}}");
        let spec = spec(&strategy, "", "", "");
        assert_eq!(spec.problems(&Annotations::new()).0, []);
        assert_eq!(spec.max_surge_percent(), surge, "{strategy}");
    }
}

#[test]
fn a_wrong_health_setting_is_named_and_keeps_its_default() {
    let settings = [
        ("rayfleet.dev/health-period", "1ms"),
        ("rayfleet.dev/failure-threshold", "0"),
        ("rayfleet.dev/rotate-after", "soon"),
        ("ray.io/initializing-timeout", "90"),
    ];
    let (healing, problems) = Healing::read(&settings.map(|(name, value)| (name.to_owned(), value.to_owned())).into());
    let initializing_timeout = Some(std::time::Duration::from_secs(90));
    assert_eq!(
        healing,
        Healing {
            initializing_timeout,
            ..Healing::default()
        }
    );
    assert_eq!(problems.0.len(), 3);
    assert!(
        problems
            .to_string()
            .contains("metadata.annotations[rayfleet.dev/rotate-after]: \"soon\" is not")
    );
}

#[test]
fn a_spec_needs_what_it_names_unless_that_is_optional_or_delivered() {
    let pod = "numOfHosts: 2, replicas: 3, template: {spec: {serviceAccountName: runner, imagePullSecrets: [{name: pull}], \
        containers: [{name: ray, envFrom: [{secretRef: {name: maybe, optional: true}}, {configMapRef: {name: flags}}]}], \
        volumes: [{name: a, secret: {secretName: certs, items: [{key: ca, path: p}]}}, {name: b, configMap: {name: code}}, \
        {name: c, persistentVolumeClaim: {claimName: weights}}]}}";
    let redis = "gcsFaultToleranceOptions: {redisPassword: {valueFrom: {secretKeyRef: {name: redis, key: k}}}}";
    let needs = Requirements::of(&spec("", redis, "", pod), ["code"].into_iter());
    let named = needs
        .dependencies
        .iter()
        .map(ToString::to_string)
        .collect::<Vec<_>>()
        .join(", ");
    let expected = "ConfigMap flags, a PersistentVolumeClaim weights that can bind, Secret certs, \
        the key ca of Secret certs, Secret pull, Secret redis, the key k of Secret redis, ServiceAccount runner";
    assert_eq!((&*named, needs.groups[1].pods), (expected, 6));
}

#[test]
fn only_some_changes_of_a_serve_config_restart_replicas() {
    let needs = |applications: &str| {
        let serve_config_v2 = format!("applications: [{applications}]");
        Requirements::of(
            &RayServiceSpec {
                serve_config_v2,
                ..spec("", "", "", "")
            },
            [].into_iter(),
        )
    };
    for (applications, restarts) in [
        (
            "{import_path: a, route_prefix: /b, deployments: [{name: D, num_replicas: 3}]}",
            false,
        ),
        ("{import_path: a, deployments: [{name: D, user_config: {a: 1}}]}", true),
        (
            "{import_path: a, deployments: [{name: D, autoscaling_config: {max_replicas: 2}}]}",
            true,
        ),
        ("{import_path: a}, {name: other, import_path: b}", false),
        ("{import_path: b}", true),
        ("{import_path: a, name: renamed}", true),
        (
            "{import_path: a, deployments: [{name: D, ray_actor_options: {num_gpus: 1}}]}",
            true,
        ),
        ("{import_path: a, setting_of_the_future: 1}", true),
    ] {
        assert_eq!(
            needs("{import_path: a}").restarts_replicas_for(&needs(applications)),
            restarts,
            "{applications}"
        );
    }
    let autoscaled = |config| {
        needs(&format!(
            "{{import_path: a, deployments: [{{name: D, autoscaling_config: {config}}}]}}"
        ))
    };
    let before = autoscaled("{max_replicas: 2}");
    assert!(!before.restarts_replicas_for(&autoscaled("{max_replicas: 9, upscale_delay_s: 1}")));
    assert!(before.restarts_replicas_for(&autoscaled("{max_replicas: 2, policy: {policy_function: m:f}}")));
}

#[test]
fn a_probe_is_read_from_its_annotation_and_each_wrong_field_is_named() {
    let read = |probe: &str| Healing::read(&[("rayfleet.dev/probe".to_owned(), probe.to_owned())].into());
    let (healing, problems) = read(r#"{"method": "POST", "path": "/ask?q=1", "body": "hello"}"#);
    assert!(problems.0.is_empty() && healing.probe.unwrap().body == "hello");

    let too_large = format!(r#"{{"method": "PUT", "body": "{}"}}"#, "x".repeat(16 << 10));
    for (probe, cause) in [
        (r#"{"path": "@elsewhere/"}"#, "path: must start with /"),
        (r#"{"path": "/a b"}"#, "path: must start with /"),
        (r#"{"method": "CONNECT"}"#, "method: must be"),
        (r#"{"body": "hello"}"#, "body: needs the method POST or PUT"),
        (r#"{"headers": {"a": "1\r\nb: 2"}}"#, "headers[a]: has a control"),
        (r#"{"headers": {"Content-Length": "9"}}"#, "is set by the agent"),
        (r#"{"period": "10ms"}"#, "period: must be at least 1s"),
        (r#"{"pth": "/"}"#, "unknown field `pth`"),
        (&too_large, "larger than 16 KiB"),
    ] {
        let (healing, problems) = read(probe);
        assert!(healing.probe.is_none());
        assert!(problems.to_string().contains(cause), "{problems}");
    }
}

#[test]
fn an_empty_selector_in_a_network_policy_is_part_of_a_ray_clusters_shape() {
    let digest = |selector: &str| {
        let rules = format!("networkPolicy: {{head: {{ingressRules: [{{from: [{{{selector}: {{}}}}]}}]}}}},");
        let config = rayfleet_resources::ray::ServeConfig::parse("applications: [{import_path: 'a:b'}]").unwrap();
        rayfleet_resources::ray::shape::base_digest(&spec("", &rules, "", "").ray_cluster_config, &config)
    };
    assert_ne!(digest("namespaceSelector"), digest("podSelector"));
}
