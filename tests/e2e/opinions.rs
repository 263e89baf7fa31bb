//! Clusters with opinions: admission policies, quotas, few rights, and schedulers of their own.
//! Every cluster of the lab has `OwnerReferencesPermissionEnforcement`.

use std::fs;

use anyhow::Result;
use base64::{Engine, prelude::BASE64_STANDARD};
use rayfleet_lab::{Fleet, HUB, Member, Run, repository, write_certificates};
use serde_json::{Value, json};
use tokio::{process::Child, time::Instant};

use crate::support::{
    example::{Example, MIN_ANSWERS, NAME, WORKER_GROUPS, active_cluster, load_on_east, stop_load},
    objects::{Objects, define_kind, field, name, with_stand_alone_agent},
};

const RANDOM_USER: u32 = 54_321;
const WEBHOOK_PORT: u16 = 9443;

fn restricted() -> Value {
    json!({
        "allowPrivilegeEscalation": false,
        "capabilities": {"drop": ["ALL"]},
        "runAsNonRoot": true,
        "runAsUser": RANDOM_USER,
        "seccompProfile": {"type": "RuntimeDefault"},
    })
}

fn object(kind: &str, spec: Value) -> Value {
    json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": "strict"}, "spec": spec})
}

/// As a service mesh does.
async fn inject_first_container(fleet: &Fleet, member: &Member) -> Result<Child> {
    let folder = fleet.path("webhook");
    write_certificates(&folder, &[&HUB.to_string()])?;
    let proxy = json!({"name": "proxy", "image": "rayproject/ray:2.61.0", "securityContext": restricted()});
    let mut server = fleet.lab.command("python");
    server.arg(repository().join("tests/e2e/support/webhook.py"));
    server.args([
        HUB.to_string(),
        WEBHOOK_PORT.to_string(),
        folder.display().to_string(),
        proxy.to_string(),
    ]);
    let server = server.start(&fleet.control_plane.log.with_file_name("webhook.log"))?;
    let authority = BASE64_STANDARD.encode(fs::read(folder.join("ca.crt"))?);
    let webhook = json!({
        "name": "mesh.example.com",
        "clientConfig": {"url": format!("https://{HUB}:{WEBHOOK_PORT}"), "caBundle": authority},
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]}],
        "objectSelector": {"matchLabels": {"ray.io/is-ray-node": "yes"}},
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
    });
    let (api_version, kind) = ("admissionregistration.k8s.io/v1", "MutatingWebhookConfiguration");
    member
        .apply(&json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": "mesh"}, "webhooks": [webhook]}))
        .await?;
    Ok(server)
}

async fn start_strict_member(fleet: &mut Fleet) -> Result<()> {
    let east = Member::start(&fleet.lab, "east").await?;
    east.kubectl(&["create", "namespace", "rayfleet"]).await?;
    east.kubectl(&[
        "label",
        "namespaces",
        "default",
        "rayfleet",
        "pod-security.kubernetes.io/enforce=restricted",
    ])
    .await?;
    let defaults = json!({"type": "Container", "default": {"memory": "256Mi"}, "defaultRequest": {"cpu": "10m", "memory": "32Mi"}});
    east.apply(&object("LimitRange", json!({"limits": [defaults]}))).await?;
    east.apply(&object(
        "ResourceQuota",
        json!({"hard": {"pods": 1, "limits.memory": "100Gi"}}),
    ))
    .await?;
    let values = json!({
        "watchNamespaces": ["default"],
        "rayOperator": "builtin",
        "clusterIdNamespace": "rayfleet",
        "podSecurityContext": {"runAsUser": RANDOM_USER},
        "networkPolicy": {"enabled": true, "rayNamespaces": ["default"]},
    });
    east.helm("member-agent", values).await?;
    fleet.join(vec![east]).await?;
    let grants = [
        "get",
        "rolebindings,clusterrolebindings",
        "--namespace=kube-system",
        "--output=name",
    ];
    assert!(!fleet.members["east"].kubectl(&grants).await?.contains("rayfleet"));
    Ok(())
}

fn strict_example() -> Result<Example> {
    let mut example = (Example::read()?.without_standby())
        .with("rayService.rayClusterDeletionDelaySeconds", json!(0))
        .with("rayService.rayClusterConfig.tlsOptions.enabled", json!(true))
        .with(
            "rayService.rayClusterConfig.headGroupSpec.headService.metadata.name",
            json!("dashboard"),
        );
    for group in [
        "rayService.rayClusterConfig.headGroupSpec",
        &format!("{WORKER_GROUPS}.0"),
    ] {
        let ray = field(
            &mut example.service["spec"],
            &format!("{group}.template.spec.containers.0"),
        );
        ray["securityContext"] = restricted();
        // The image has no entry for this user.
        let variables = [("PYTHONPATH", "/app"), ("HOME", "/tmp"), ("USER", "ray")];
        ray["env"] = json!(variables.map(|(name, value)| json!({"name": name, "value": value})));
    }
    Ok(example)
}

async fn assert_head_service_follows(member: &Member) -> Result<String> {
    let (cluster, service) = (active_cluster(member).await?, member.get("service/dashboard").await?);
    assert_eq!(service["spec"]["selector"]["ray.io/cluster"], cluster);
    Ok(cluster)
}

pub async fn a_service_with_tls_and_a_named_head_service_upgrades_in_a_strict_cluster(fleet: &mut Fleet) -> Result<()> {
    start_strict_member(fleet).await?;
    let east = &fleet.members["east"];
    let _webhook = inject_first_container(fleet, east).await?;
    let example = strict_example()?;
    example.apply(fleet).await?;
    fleet
        .until_condition(
            NAME,
            "Placed",
            "False NoRoom",
            "ResourceQuota leaves 0 of pods, and the pods need 1",
        )
        .await?;
    east.until_condition(
        &format!("rayservice/{NAME}"),
        "Settled",
        "False NoRoom",
        "exceeded quota: strict",
    )
    .await?;

    east.patch("resourcequota/strict", json!({"spec": {"hard": {"pods": 4}}}))
        .await?;
    example.deploy(fleet).await?;
    let first = assert_head_service_follows(east).await?;
    let pods = east.list("pods").await?;
    assert!(pods.iter().all(|pod| pod["spec"]["containers"][0]["name"] == "proxy"));
    let handshake = "openssl s_client -connect $FQ_RAY_IP:6379 -CAfile $RAY_TLS_CA_CERT </dev/null 2>&1 || true";
    let handshake = east.run_in("worker", handshake).await?;
    assert!(
        handshake.contains("Verification: OK") && handshake.contains("CN"),
        "{handshake}"
    );
    let findings = fleet.rayfleet(&["doctor"]).await?;
    assert!(
        !findings.contains("Missing") && !findings.contains("NotChecked"),
        "{findings}"
    );

    let load = load_on_east(fleet).await?;
    example
        .with_code_edit("import socket", "import socket  # the next revision")
        .apply(fleet)
        .await?;
    fleet
        .until_condition(NAME, "Progressing", "False UpToDate", "revision 2")
        .await?;
    assert_ne!(assert_head_service_follows(east).await?, first);
    load.until_answers_from("east", Instant::now(), MIN_ANSWERS).await?;
    stop_load(load).await.map(drop)
}

/// The lab enforces no NetworkPolicy and has no Volcano, so this shows only what Kubernetes is given.
pub async fn no_pod_is_made_before_its_network_policies_and_its_pod_group(fleet: &mut Fleet) -> Result<()> {
    let east = with_stand_alone_agent(fleet).await?;
    let (mut cluster, what) = (Example::read()?.as_ray_cluster(), format!("raycluster/{NAME}"));
    cluster["spec"]["networkPolicy"] =
        json!({"worker": {"egressRules": [{"ports": [{"port": 53, "protocol": "UDP"}]}]}});
    cluster["spec"]["upgradeStrategy"] = json!({"type": "Recreate"});
    east.apply(&cluster).await?;
    east.until_condition(
        &what,
        "ReplicaFailure",
        "True FailedCreateNetworkPolicy",
        "feature gate",
    )
    .await?;

    east.stop_agent().await?;
    east.resume_agent(&[
        "--feature-gates=RayClusterNetworkPolicy=true",
        "--batch-scheduler=volcano",
    ])
    .await?;
    east.until_condition(&what, "ReplicaFailure", "True FailedCreatePodGroup", "")
        .await?;
    east.until_count("networkpolicies", 2).await?;
    assert!(east.list("pods").await?.is_empty());
    define_kind(east, "scheduling.volcano.sh/v1beta1", "PodGroup", "podgroups").await?;
    let pods = east.until_count("pods", 2).await?;
    assert!(pods.iter().all(|pod| pod["spec"]["schedulerName"] == "volcano"));
    assert_eq!(east.list("podgroups").await?[0]["spec"]["minMember"], 2);

    cluster["spec"]["networkPolicy"] = Value::Null;
    *field(&mut cluster, "spec.workerGroupSpecs.0.rayStartParams.num-cpus") = json!("3");
    east.apply(&cluster).await?;
    east.until_count("networkpolicies", 0).await?;
    east.until_object("pods", "are all new", |list| {
        let live = list["items"].as_array().map_or(&[][..], Vec::as_slice);
        live.len() == 2 && live.iter().all(|pod| pods.iter().all(|old| name(old) != name(pod)))
    })
    .await
    .map(drop)
}
