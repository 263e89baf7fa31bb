//! The image and the charts, installed as `docs/install.md` says.

use std::{fs, time::Duration};

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use rayfleet_lab::{Etcd, Fleet, Load, Member, Run, ask, repository, until, write_certificates};
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::support::{
    example::{Example, HOST, MIN_ANSWERS, NAME, ask_directly, ray_pods, stop_load},
    failure,
    monitoring::{Collector, prometheus_finds_every_metric},
};

const CONTROL_PLANE: &str = "statefulset/rayfleet-control-plane";
const GATEWAY: &str = "statefulset/rayfleet-gateway";
const AGENT: &str = "deployment/rayfleet-agent";
const API_PORT: u16 = 30443;
const GATEWAY_PORT: u16 = 30080;
const TUNNEL_PORT: u16 = 30744;
/// Long enough to join, and over before the test needs it to be.
const TOKEN_TTL: &str = "--ttl=100s";

async fn kubectl(cluster: &Member, line: &str) -> Result<String> {
    cluster
        .command("kubectl")
        .arg("--namespace=rayfleet")
        .args(line.split(' '))
        .run()
        .await
}

/// Starts clusters in place of the fleet's own control plane and gateway. Returns the chart values for the image.
async fn start_clusters<const N: usize>(fleet: &mut Fleet, names: [&str; N]) -> Result<Value> {
    fleet.control_plane.kill().await?;
    fleet.gateway.kill().await?;
    let clusters = try_join_all(names.map(|name| Member::start(&fleet.lab, name)));
    let (clusters, (archive, image)) = tokio::try_join!(clusters, fleet.lab.build_release_image())?;
    for cluster in clusters {
        cluster.import_image(&archive).await?;
        // It admits no pod that is not hardened.
        cluster.kubectl(&["create", "namespace", "rayfleet"]).await?;
        cluster
            .kubectl(&[
                "label",
                "namespace",
                "rayfleet",
                "pod-security.kubernetes.io/enforce=restricted",
            ])
            .await?;
        fleet.members.insert(cluster.name.clone(), cluster);
    }
    Ok(image)
}

async fn install_control_plane(fleet: &mut Fleet, mut values: Value) -> Result<()> {
    let hub = &fleet.members["hub"];
    values["advertise"] = json!([format!("{}:{API_PORT}", hub.address)]);
    values["service"] = json!({"type": "NodePort", "nodePort": API_PORT});
    let notes = hub.helm("control-plane", values).await?;
    hub.until_rolled_out(CONTROL_PLANE).await?;
    let fetch = "exec rayfleet-control-plane-0 -- rayfleet credentials --print";
    assert!(notes.contains(fetch), "{notes}");
    let config = until("it has written its config", 60, async || kubectl(hub, fetch).await).await?;
    fleet.log_in(&config)?;
    until("it answers", 60, async || fleet.rayfleet(&["status"]).await)
        .await
        .map(drop)
}

async fn install_gateway(fleet: &mut Fleet, mut values: Value) -> Result<()> {
    values["join"]["token"] = fleet
        .rayfleet(&["token", "create", "--gateway=edge", TOKEN_TTL])
        .await?
        .trim()
        .into();
    (values["service"]["type"], values["service"]["nodePort"]) = (json!("NodePort"), json!(GATEWAY_PORT));
    let tunnel_address = format!("{}:{TUNNEL_PORT}", fleet.members["hub"].address);
    values["tunnel"] = json!({"advertise": tunnel_address, "service": {"type": "NodePort", "nodePort": TUNNEL_PORT}});
    fleet.members["hub"].helm("gateway", values).await?;
    fleet.gateway.address = (fleet.members["hub"].address, GATEWAY_PORT).into();
    fleet.members["hub"].until_rolled_out(GATEWAY).await
}

/// Installs `east` by the line that the CLI prints, and `west` with a node port, rights in one namespace and a Secret of its own.
async fn install_agents(fleet: &Fleet, shared: &Value) -> Result<()> {
    let (east, west) = (&fleet.members["east"], &fleet.members["west"]);
    let line = fleet
        .rayfleet(&["token", "create", "--member=east", TOKEN_TTL, "--helm"])
        .await?;
    let values = fleet.path("values.json");
    fs::write(&values, shared.to_string())?;
    let line = format!("{} --values {}", line.trim(), values.display());
    east.command("sh")
        .current_dir(repository())
        .args(["-c", &line])
        .run()
        .await?;

    let token = fleet.rayfleet(&["token", "create", "--member=west", TOKEN_TTL]).await?;
    kubectl(
        west,
        &format!("create secret generic ours --from-literal=token={}", token.trim()),
    )
    .await?;
    let mut values = shared.clone();
    (values["join"], values["expose"]) = (json!({"existingSecret": "ours"}), json!({"nodeAddress": west.address}));
    (values["watchNamespaces"], values["rayOperator"], values["replicas"]) =
        (json!(["default"]), json!("builtin"), json!(2));
    west.helm("member-agent", values).await?;
    assert!(
        !kubectl(west, "get clusterroles --output=name")
            .await?
            .contains("rayfleet")
    );
    try_join_all(["east", "west"].map(|name| fleet.until_member_is(name, "Ready")))
        .await
        .map(drop)
}

/// Upgrades the charts in the order that the manual gives.
async fn upgrade_everything(fleet: &mut Fleet) -> Result<()> {
    let pods = async |fleet: &Fleet| {
        anyhow::Ok([
            ray_pods(&fleet.members["east"]).await?,
            ray_pods(&fleet.members["west"]).await?,
        ])
    };
    let before = pods(fleet).await?;
    let steps = [
        ("hub", "control-plane", CONTROL_PLANE),
        ("hub", "gateway", GATEWAY),
        ("east", "member-agent", AGENT),
        ("west", "member-agent", AGENT),
    ];
    for (cluster, chart, workload) in steps {
        fleet.members[cluster]
            .helm(chart, json!({"podAnnotations": {"release": "next"}}))
            .await?;
        fleet.members[cluster].until_rolled_out(workload).await?;
    }
    for name in ["east", "west"] {
        until("only new agents are left", 60, async || {
            let marks = kubectl(
                &fleet.members[name],
                "get pods --output=custom-columns=:metadata.annotations.release",
            )
            .await?;
            ensure!(marks.contains("next") && !marks.contains("<none>"), "{marks}");
            Ok(())
        })
        .await?;
    }
    fleet
        .until_copies(NAME, &["east active Serving 100%", "west standby Serving 0%"])
        .await?;
    assert_eq!(pods(fleet).await?, before);
    assert!(!fleet.rayfleet(&["events", NAME]).await?.contains("standby -> active"));
    Ok(())
}

async fn restart_all_pods_without_a_control_plane_or_a_token(fleet: &Fleet) -> Result<()> {
    until("the join tokens have expired", 120, async || {
        ensure!(!fleet.rayfleet(&["identities"]).await?.contains("JoinToken"));
        Ok(())
    })
    .await?;
    let (hub, east) = (&fleet.members["hub"], &fleet.members["east"]);
    kubectl(hub, &format!("scale {CONTROL_PLANE} --replicas=0")).await?;
    kubectl(hub, "wait --for=delete pod/rayfleet-control-plane-0").await?;
    try_join_all(
        fleet
            .members
            .values()
            .map(|cluster| kubectl(cluster, "delete pods --all")),
    )
    .await?;
    for (cluster, workload) in [(hub, GATEWAY), (east, AGENT), (&fleet.members["west"], AGENT)] {
        cluster.until_rolled_out(workload).await?;
    }
    let answer = until("traffic resumes", 60, async || {
        ask(fleet.gateway.address, HOST, 1, Duration::ZERO).await
    })
    .await?;
    assert_eq!(answer.member, "east");
    kubectl(hub, &format!("scale {CONTROL_PLANE} --replicas=1")).await?;
    fleet
        .until_copies(NAME, &["east active Serving 100%", "west standby Serving 0%"])
        .await
        .map(drop)
}

pub async fn a_fleet_from_the_charts_is_driven_by_kubectl_watched_upgraded_and_survives_a_death(
    fleet: &mut Fleet,
) -> Result<()> {
    let (image, collector) = (
        start_clusters(fleet, ["hub", "east", "west"]).await?,
        Collector::start()?,
    );
    let shared = json!({"image": image, "otlpEndpoint": collector.url, "log": {"format": "json"}});
    for name in ["a", "b", "c"] {
        fleet.members["hub"].add_volume(name).await?;
    }
    let mut values = shared.clone();
    (values["gitops"], values["sealKey"]) = (
        json!({"enabled": true}),
        json!({"value": "the secret that seals the key of this fleet"}),
    );
    install_control_plane(fleet, values).await?;
    install_gateway(fleet, shared.clone()).await?;
    install_agents(fleet, &shared).await?;

    let hub = &fleet.members["hub"];
    hub.apply(&Example::read()?.as_object()).await?;
    for condition in ["Ready", "Protected"] {
        kubectl(
            hub,
            &format!("wait --namespace=default fleetservice/{NAME} --for=condition={condition} --timeout=300s"),
        )
        .await?;
    }
    let from_decision_to_ray = [
        "rayfleet-control-plane: decide",
        "rayfleet-agent: carry out",
        "rayfleet-agent: settle",
        "rayfleet-agent: submit to Ray",
    ];
    collector
        .until_span_path(
            "placed as active",
            &[&["rayfleet-control-plane: apply object"], &from_decision_to_ray[..]].concat(),
        )
        .await?;
    for (cluster, workload) in [(hub, CONTROL_PLANE), (hub, GATEWAY), (&fleet.members["east"], AGENT)] {
        let log = kubectl(cluster, &format!("logs {workload}")).await?;
        let is_json = |line| serde_json::from_str::<Value>(line).is_ok_and(|it| it["message"].is_string());
        assert!(
            !log.is_empty() && log.lines().all(is_json) && !log.contains("import_path"),
            "{log}"
        );
    }

    let load = Load::light(fleet.gateway.address, HOST);
    load.until_answers_from("east", Instant::now(), MIN_ANSWERS).await?;
    prometheus_finds_every_metric(fleet, &fleet.members.values().collect::<Vec<_>>()).await?;
    upgrade_everything(fleet).await?;
    // A probe that is late on a busy machine sends a few to the standby.
    let answers = stop_load(load).await?.answers;
    assert!(answers.iter().filter(|answer| answer.member != "east").count() < answers.len() / 20);
    restart_all_pods_without_a_control_plane_or_a_token(fleet).await?;

    let load = Load::start(fleet.gateway.address, HOST);
    load.until_answers_from("east", Instant::now(), MIN_ANSWERS).await?;
    fleet.member("east")?.kill().await?;
    load.until_answers_from("west", Instant::now(), MIN_ANSWERS).await?;
    stop_load(load).await?;
    kubectl(
        &fleet.members["hub"],
        &format!("wait --namespace=default fleetservice/{NAME} --for=condition=Protected=False"),
    )
    .await?;
    collector
        .until_span_path("standby -> active", &from_decision_to_ray[..2])
        .await?;
    collector
        .until_span_path(
            "standby -> active",
            &[from_decision_to_ray[0], "rayfleet-gateway: take routes"],
        )
        .await?;

    let west = &fleet.members["west"];
    let pods = ray_pods(west).await?;
    west.command("helm")
        .args(["uninstall", "agent", "--namespace=rayfleet", "--wait"])
        .run()
        .await?;
    assert_eq!(
        (west.list("rayservices,rayclusters").await?.len(), ray_pods(west).await?),
        (2, pods)
    );
    ask_directly(west).await.map(drop)
}

pub async fn the_charts_take_an_etcd_a_ca_and_certificates_from_secrets(fleet: &mut Fleet) -> Result<()> {
    let (image, etcd) = (start_clusters(fleet, ["hub"]).await?, Etcd::start(&fleet.lab, 1).await?);
    let (hub, flags, own) = (&fleet.members["hub"], etcd.store_flags(), fleet.path("own"));
    let flag = |name: &str| {
        flags
            .iter()
            .find_map(|it| it.strip_prefix(&format!("--{name}=")))
            .unwrap_or_default()
    };
    write_certificates(&own, &[HOST])?;
    let file = |name| own.join(name).display().to_string();
    for (secret, files) in [
        (
            "etcd",
            format!(
                "ca.crt={},tls.crt={},tls.key={}",
                flag("etcd-ca"),
                flag("etcd-cert"),
                flag("etcd-key")
            ),
        ),
        (
            "keys",
            format!("password={},key={}", flag("etcd-password-file"), flag("key-file")),
        ),
        ("ca", format!("tls.crt={},tls.key={}", file("ca.crt"), file("ca.key"))),
        (
            "edge",
            format!("tls.crt={},tls.key={}", file("tls.crt"), file("tls.key")),
        ),
    ] {
        kubectl(hub, &format!("create secret generic {secret} --from-file={files}")).await?;
    }
    hub.add_volume("a").await?;
    let store = json!({"endpoints": [flag("etcd")], "caSecret": "etcd", "clientSecret": "etcd", "user": "fleet", "existingPasswordSecret": "keys"});
    let gitops = json!({"enabled": true, "namespaces": ["default"]});
    let values = json!({"image": image, "etcd": store, "sealKey": {"existingSecret": "keys"}, "caSecret": "ca", "gitops": gitops});
    install_control_plane(fleet, values).await?;
    assert_eq!(
        fs::read_to_string(fleet.certificates().await?.join("ca.crt"))?,
        fs::read_to_string(own.join("ca.crt"))?
    );
    install_gateway(
        fleet,
        json!({"image": image, "replicas": 1, "tlsSecrets": ["edge"], "service": {"tlsNodePort": 30444}}),
    )
    .await?;

    let hub = &fleet.members["hub"];
    hub.apply(&Example::read()?.with("traffic.hold", json!("0s")).as_object())
        .await?;
    kubectl(
        hub,
        &format!("wait --namespace=default fleetservice/{NAME} --for=condition=Accepted"),
    )
    .await?;
    assert_eq!(
        kubectl(hub, "get poddisruptionbudgets --output=name").await?,
        "poddisruptionbudget.policy/rayfleet-control-plane\n"
    );
    hub.helm("control-plane", json!({"podAnnotations": {"release": "next"}}))
        .await?;
    hub.until_rolled_out(CONTROL_PLANE).await?;
    kubectl(hub, "wait pods --selector=app.kubernetes.io/name=rayfleet-control-plane --for=jsonpath={.metadata.annotations.release}=next").await?;
    until("the gateway has the route, and serves it over TLS", 60, async || {
        let mut curl = fleet.lab.command("curl");
        curl.args([
            "--silent",
            "--show-error",
            "--cacert",
            &file("ca.crt"),
            "--resolve",
            &format!("{HOST}:30444:{}", hub.address),
        ]);
        let answer = curl.arg(format!("https://{HOST}:30444/")).run().await?;
        ensure!(answer.contains("no copy of this service can answer"), "{answer}");
        Ok(())
    })
    .await?;
    kubectl(
        hub,
        &format!("delete --namespace=default fleetservice/{NAME} --timeout=60s"),
    )
    .await?;
    until("its service is gone", 60, async || {
        fleet.rayfleet(&["wait", NAME, "--for=delete"]).await
    })
    .await
    .map(drop)
}

pub async fn a_backup_is_restored_onto_the_charts_volume(fleet: &mut Fleet) -> Result<()> {
    let (image, key) = (
        start_clusters(fleet, ["hub"]).await?,
        "the secret that seals the key of this fleet",
    );
    fleet.members["hub"].add_volume("a").await?;
    install_control_plane(fleet, json!({"image": image, "sealKey": {"value": key}})).await?;
    Example::read()?.apply(fleet).await?;
    let (backup, hub) = (
        fs::read_to_string(fleet.backup("fleet.json").await?)?,
        &fleet.members["hub"],
    );
    let start_in = async |folder: &str| {
        hub.helm("control-plane", json!({"volume": {"folder": folder}})).await?;
        kubectl(hub, "delete pods --all").await?;
        hub.until_rolled_out(CONTROL_PLANE).await
    };
    start_in("empty").await?;
    let restore = "--namespace=rayfleet exec --stdin rayfleet-control-plane-0 -- rayfleet-control-plane restore --from /dev/stdin \
--data-dir /var/lib/rayfleet/restored --key-file /etc/rayfleet/key-file";
    until("it is restored", 60, async || {
        hub.command("kubectl")
            .args(restore.split(' '))
            .run_with_input(&backup)
            .await
    })
    .await?;
    start_in("restored").await?;
    let summary = until("the old config works", 60, async || fleet.json(&["status"]).await).await?;
    assert_eq!(
        (&summary["frozen"], &summary["services"]),
        (&json!(true), &json!({"Unhealthy": 1}))
    );
    Ok(())
}

pub async fn the_agents_chart_keeps_its_own_crds_and_leaves_any_other_alone(fleet: &mut Fleet) -> Result<()> {
    let (ours, theirs) = tokio::try_join!(
        Member::start_light(&fleet.lab, "ours"),
        Member::start_light(&fleet.lab, "theirs")
    )?;
    let public = json!({"expose": {"loadBalancer": true, "plain": true}});
    assert!(failure(ours.helm("member-agent", public).await).contains("would publish every model"));
    for alone in [
        json!({"loadBalancerClass": "internal"}),
        json!({"grpcUrlTemplate": "https://{name}.example.com"}),
        json!({"annotations": {"a": "b"}}),
    ] {
        assert!(failure(ours.helm("member-agent", json!({"expose": alone})).await).contains("needs expose."));
    }
    let front_door = async || kubectl(&ours, "get service rayfleet-gateway --output=jsonpath={.spec.type}").await;
    ours.helm("gateway", json!({})).await?;
    assert_eq!(front_door().await?, "ClusterIP");
    ours.helm("gateway", json!({"service": {"sourceRanges": ["10.0.0.0/8"]}}))
        .await?;
    assert_eq!(front_door().await?, "LoadBalancer");
    let unlimited = failure(ours.helm("gateway", json!({"service": {"sourceRanges": []}})).await);
    assert!(unlimited.contains("set service.sourceRanges"), "{unlimited}");

    let misspelt = failure(ours.helm("member-agent", json!({"expose": {"nodeAdress": "x"}})).await);
    assert!(misspelt.contains("nodeAdress"), "{misspelt}");
    theirs.install_crds().await?;
    let before = theirs.list("crds").await?;
    assert!(!before.is_empty());
    for cluster in [&ours, &theirs] {
        cluster.helm("member-agent", json!({})).await?;
        cluster.helm("member-agent", json!({"replicas": 2})).await?;
        let manifest = cluster
            .command("helm")
            .args(["get", "manifest", "agent", "--namespace=rayfleet"])
            .run()
            .await?;
        assert_eq!(
            manifest.contains("kind: CustomResourceDefinition"),
            cluster.name == "ours"
        );
        cluster
            .command("helm")
            .args(["uninstall", "agent", "--namespace=rayfleet"])
            .run()
            .await?;
        cluster.get("crd/rayservices.ray.io").await?;
    }
    assert_eq!(theirs.list("crds").await?, before);

    // The Prometheus operator's kinds, as schemas that take anything.
    for (kind, plural) in [
        ("ServiceMonitor", "servicemonitors"),
        ("PrometheusRule", "prometheusrules"),
    ] {
        let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        let versions = json!([{"name": "v1", "served": true, "storage": true, "schema": schema}]);
        let spec = json!({"group": "monitoring.coreos.com", "scope": "Namespaced", "names": {"kind": kind, "plural": plural}, "versions": versions});
        let metadata = json!({"name": format!("{plural}.monitoring.coreos.com")});
        ours.apply(&json!({"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": metadata, "spec": spec})).await?;
    }
    ours.kubectl(&["wait", "--for=condition=Established", "crds", "--all"])
        .await?;
    let on = json!({"enabled": true});
    ours.helm(
        "control-plane",
        json!({"serviceMonitor": on, "prometheusRule": on, "grafanaDashboard": true}),
    )
    .await?;
    let found = "{.items[*].spec.endpoints[0].port},{.items[*].spec.groups[0].rules[0].alert},{.items[*].metadata.labels.grafana_dashboard}";
    let found = kubectl(
        &ours,
        &format!("get servicemonitors,prometheusrules,configmaps --output=jsonpath={found}"),
    )
    .await?;
    assert_eq!(found, "metrics,RayfleetMemberSilent,1");
    Ok(())
}
