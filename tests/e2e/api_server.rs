//! The routes of KubeRay's API server.

use anyhow::{Context, Result, ensure};
use rayfleet_lab::{Fleet, Run, until};
use serde_json::{Value, json};

use crate::support::{
    curl::Curl,
    objects::{Objects, RAY_TIMEOUT_SECONDS, name, text, with_light_member},
};

pub const V1: &str = "/apis/v1/namespaces/default";

pub fn template() -> Value {
    json!({"name": "small", "namespace": "default", "cpu": 1, "memory": 1})
}

pub fn body(name: &str) -> Value {
    let group = json!({"computeTemplate": "small", "rayStartParams": {"object-store-memory": "100000000"}});
    let mut workers = group.clone();
    (workers["groupName"], workers["replicas"], workers["maxReplicas"]) = (json!("cpu"), json!(1), json!(1));
    let spec = json!({"headGroupSpec": group, "workerGroupSpec": [workers]});
    json!({"name": name, "namespace": "default", "user": "ci", "version": "2.61.0", "clusterSpec": spec})
}

pub async fn a_cluster_from_a_compute_template_runs_with_its_volume_and_its_ingress(fleet: &mut Fleet) -> Result<()> {
    let (curl, west) = (
        Curl::anonymous(fleet).await?.as_role("editor", "default").await?,
        &fleet.members["west"],
    );
    west.add_volume("scratch").await?;
    curl.expect(
        200,
        "POST /apis/v1alpha2/namespaces/default/compute_templates",
        template(),
    )
    .await?;
    let mut cluster = body("lab");
    cluster["annotations"] =
        json!({"kubernetes.io/ingress.class": "nginx", "nginx.ingress.kubernetes.io/rewrite-target": "/$1"});
    let head = &mut cluster["clusterSpec"]["headGroupSpec"];
    head["enableIngress"] = json!(true);
    head["volumes"] = json!([{"name": "data", "mountPath": "/data", "volumeType": "EPHEMERAL", "storage": "1Gi"}]);
    curl.expect(200, &format!("POST {V1}/clusters?member=west"), &cluster)
        .await?;
    until("the cluster is ready", RAY_TIMEOUT_SECONDS, async || {
        let answer = curl.expect(200, &format!("GET {V1}/clusters/lab"), "").await?;
        ensure!(answer["clusterState"] == "ready", "{answer}");
        Ok(())
    })
    .await?;

    let pods = west.list("pods").await?;
    let kinds: Vec<_> = pods
        .iter()
        .map(|pod| [&pod["metadata"]["labels"]["ray.io/node-type"], &pod["status"]["phase"]].map(text))
        .collect();
    assert_eq!(kinds, [["worker", "Running"], ["head", "Running"]]);
    assert_eq!(
        west.kubectl(&[
            "exec",
            name(&pods[1]),
            "--",
            "sh",
            "-c",
            "echo kept >/data/note && cat /data/note"
        ])
        .await?,
        "kept\n"
    );
    assert_eq!(
        west.list("persistentvolumeclaims").await?[0]["spec"]["resources"]["requests"]["storage"],
        "1Gi"
    );
    let ingress = west.list("ingresses").await?.remove(0);
    let rule = &ingress["spec"]["rules"][0]["http"]["paths"][0];
    assert_eq!(
        [&ingress["spec"]["ingressClassName"], &rule["path"]].map(text),
        ["nginx", "/lab/(.*)"]
    );
    assert_eq!(
        ingress["metadata"]["annotations"]["nginx.ingress.kubernetes.io/rewrite-target"],
        "/$1"
    );
    // As an ingress controller finds it.
    let backend = &rule["backend"]["service"];
    let endpoints = west.get(&format!("endpoints/{}", text(&backend["name"]))).await?;
    let ports = west.get(&format!("service/{}", text(&backend["name"]))).await?["spec"]["ports"].take();
    let port = ports
        .as_array()
        .into_iter()
        .flatten()
        .find(|it| it["port"] == backend["port"]["number"])
        .context("no such port")?;
    let dashboard = format!(
        "http://{}:{}/api/version",
        text(&endpoints["subsets"][0]["addresses"][0]["ip"]),
        port["targetPort"]
    );
    let token = west
        .kubectl(&["get", "secret/lab", "--template={{.data.auth_token | base64decode}}"])
        .await?;
    let answer = fleet
        .lab
        .command("curl")
        .args([
            "--silent",
            "--show-error",
            "--fail",
            "--oauth2-bearer",
            &token,
            &dashboard,
        ])
        .run()
        .await?;
    assert!(answer.contains("2.61.0"), "{answer}");

    curl.expect(200, &format!("DELETE {V1}/clusters/lab"), "").await?;
    curl.expect(200, &format!("DELETE {V1}/compute_templates/small"), "")
        .await?;
    until("it is gone", RAY_TIMEOUT_SECONDS, async || {
        curl.expect(404, &format!("GET {V1}/clusters/lab"), "").await
    })
    .await?;
    assert!(west.list("rayclusters,pods").await?.is_empty());
    Ok(())
}

async fn every_route_keeps_to_its_role_and_its_namespace(nobody: &Curl<'_>) -> Result<()> {
    let (viewer, outsider) = (
        nobody.as_role("viewer", "default").await?,
        nobody.as_role("editor", "other").await?,
    );
    for (kind, name) in [("compute_templates", "small"), ("clusters", "a"), ("services", "chat")] {
        for version in ["v1", "v1alpha2"] {
            let all = format!("/apis/{version}/namespaces/default/{kind}");
            for (request, for_viewer) in [
                (format!("GET {all}"), 200),
                (format!("GET {all}/{name}"), 200),
                (format!("POST {all}"), 403),
                (format!("DELETE {all}/{name}"), 403),
            ] {
                for (caller, code) in [(nobody, 401), (&viewer, for_viewer), (&outsider, 403)] {
                    caller.expect(code, &request, "").await?;
                }
            }
            assert_eq!(
                outsider.expect(200, &format!("GET /apis/{version}/{kind}"), "").await?,
                json!({})
            );
            assert_ne!(
                viewer.expect(200, &format!("GET /apis/{version}/{kind}"), "").await?,
                json!({})
            );
        }
    }
    viewer
        .expect(403, &format!("PUT {V1}/services/chat"), "")
        .await
        .map(drop)
}

pub async fn the_same_body_changes_nothing_and_what_was_made_outlasts_a_restart(fleet: &mut Fleet) -> Result<()> {
    with_light_member(fleet).await?;
    let mut service = body("chat");
    service["serveConfigV2"] = json!("applications: [{import_path: 'app:main'}]");
    service["clusterSpec"]["headGroupSpec"]["environment"]["values"] =
        (0..20).map(|index| (format!("V{index}"), "x")).collect();
    let curl = Curl::anonymous(fleet).await?.as_admin();
    curl.expect(400, &format!("POST {V1}/services"), &service).await?;
    curl.expect(400, "POST /apis/v1/namespaces/other/compute_templates", template())
        .await?;
    for (kind, body) in [
        ("compute_templates", template()),
        ("services", service.clone()),
        ("clusters", body("a")),
        ("clusters", body("b")),
    ] {
        assert_eq!(
            curl.expect(200, &format!("POST {V1}/{kind}"), &body).await?["name"],
            body["name"]
        );
        curl.expect(409, &format!("POST {V1}/{kind}"), &body).await?;
    }
    curl.expect(404, &format!("POST {V1}/clusters?member=south"), body("c"))
        .await?;
    every_route_keeps_to_its_role_and_its_namespace(&Curl::anonymous(fleet).await?).await?;
    let before = fleet.members["east"].until_count("rayclusters", 3).await?;

    fleet.control_plane.kill().await?;
    fleet.start_control_planes().await?;
    let (curl, east) = (Curl::anonymous(fleet).await?.as_admin(), &fleet.members["east"]);
    let echo = curl.expect(200, &format!("PUT {V1}/services/chat"), &service).await?;
    assert_eq!(
        (&echo["clusterSpec"], &echo["serveConfigV2"]),
        (&service["clusterSpec"], &service["serveConfigV2"])
    );
    curl.expect(200, &format!("PUT {V1}/services/chat"), &echo).await?;
    assert_eq!(fleet.status("chat").await?.observed_generation, 1);
    service["clusterSpec"]["workerGroupSpec"][0]["maxReplicas"] = json!(2);
    curl.expect(200, &format!("PUT {V1}/services/chat"), &service).await?;
    assert_eq!(fleet.status("chat").await?.revision, 2);
    fleet.rayfleet(&["rollout", "undo", "chat"]).await?;
    let undone = curl.expect(200, &format!("GET {V1}/services/chat"), "").await?;
    assert_eq!((text(&undone["name"]), &undone["clusterSpec"]), ("chat", &Value::Null));

    let first = curl.expect(200, &format!("GET {V1}/clusters?limit=1"), "").await?;
    let second = curl
        .expect(
            200,
            &format!("GET {V1}/clusters?limit=1&continue={}", text(&first["continue"])),
            "",
        )
        .await?;
    assert_eq!(
        [
            &first["clusters"][0]["name"],
            &second["clusters"][0]["name"],
            &second["continue"]
        ]
        .map(text),
        ["a", "b", ""]
    );
    assert_eq!(
        east.get("raycluster/a").await?["metadata"]["uid"],
        before[0]["metadata"]["uid"]
    );
    east.kubectl(&["delete", "raycluster/a"]).await?;
    east.until_object("raycluster/a", "is made again", |it| {
        it["metadata"]["uid"] != before[0]["metadata"]["uid"]
    })
    .await?;
    assert_eq!(fleet.json(&["get", "clusters", "b"]).await?["member"], "east");
    assert!(
        fleet
            .rayfleet(&["describe", "cluster", "b"])
            .await?
            .contains("ClusterPinned")
    );
    Ok(())
}
