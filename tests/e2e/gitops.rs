//! Services that come from FleetService objects.

use anyhow::{Result, ensure};
use rayfleet_lab::{Fleet, Member, holds_for, repository, until};
use serde_json::{Value, json};

use crate::support::{
    PAST_GRACE_SECONDS,
    example::{Example, NAME},
    failure,
    objects::{Objects, items, text},
};

const OBJECT: &str = "fleetservice/word-count";

/// Checks that the services are exactly these, each as `NAMESPACE NAME SOURCE`.
async fn sources(fleet: &Fleet, expected: &[&str]) -> Result<()> {
    let all = fleet.json(&["get", "services", "-A"]).await?["items"].take();
    let describe = |it: &Value| {
        ["namespace", "name", "source"]
            .map(|field| text(&it["metadata"][field]))
            .join(" ")
    };
    let found: Vec<_> = items(&all)?.iter().map(describe).collect();
    ensure!(found == expected, "they are {found:?}");
    Ok(())
}

async fn until_sources(fleet: &Fleet, expected: &[&str]) -> Result<()> {
    until(&format!("the services are {expected:?}"), 60, async || {
        sources(fleet, expected).await
    })
    .await
}

async fn install_definition(hub: &Member) -> Result<()> {
    hub.kubectl(&[
        "apply",
        "--filename",
        &repository()
            .join("charts/control-plane/definitions")
            .display()
            .to_string(),
    ])
    .await?;
    hub.kubectl(&["wait", "--for=condition=Established", "crds", "--all"])
        .await
        .map(drop)
}

pub async fn a_service_has_one_source_and_only_a_deliberate_delete_deletes_it(fleet: &mut Fleet) -> Result<()> {
    let mut hub = Member::start_light(&fleet.lab, "hub").await?;
    install_definition(&hub).await?;
    fleet.control_plane.kill().await?;
    // Nothing is at the collector's address, so its packets vanish.
    fleet
        .control_plane
        .flags
        .extend(["--gitops", "--otlp-endpoint=http://10.200.0.254:4317"].map(str::to_owned));
    fleet.control_plane.kubeconfig = Some(hub.kubeconfig());
    fleet.start_control_planes().await?;

    let example = Example::read()?;
    assert!(
        failure(
            hub.apply(&example.clone().with("placement.standbys", json!(1)).as_object())
                .await
        )
        .contains("standbys")
    );
    hub.apply(&example.clone().with("placement.active", json!(0)).as_object())
        .await?;
    hub.until_condition(
        OBJECT,
        "Stalled",
        "True Invalid",
        "spec.placement.active: must be at least 1",
    )
    .await?;
    example.apply(fleet).await?;
    hub.apply(&example.as_object()).await?;
    hub.until_condition(
        OBJECT,
        "Accepted",
        "False Refused",
        "default/word-count comes from the rayfleet API",
    )
    .await?;
    hub.kubectl(&["delete", OBJECT]).await?;
    sources(fleet, &["default word-count Api"]).await?;

    hub.apply(&example.as_object()).await?;
    hub.kubectl(&[
        "annotate",
        OBJECT,
        "rayfleet.dev/take-over=true",
        "argocd.argoproj.io/tracking-id=app",
    ])
    .await?;
    let object = hub
        .until_condition(OBJECT, "Ready", "False NotEnoughMembers", "")
        .await?;
    let service = fleet.json(&["get", "services", NAME]).await?;
    assert_eq!(
        (&service["metadata"]["annotations"], &service["metadata"]["generation"]),
        (&json!({}), &json!(1))
    );
    for refusal in [
        example.apply(fleet).await,
        fleet.rayfleet(&["delete", "service", NAME]).await,
    ] {
        assert!(failure(refusal).contains("default/word-count comes from the FleetService object"));
    }
    fleet.control_plane.kill().await?;
    fleet.start_control_planes().await?;
    holds_for("a restart writes nothing", PAST_GRACE_SECONDS, async || {
        ensure!(
            hub.get(OBJECT).await?["metadata"] == object["metadata"]
                && fleet.json(&["get", "services", NAME]).await?["metadata"] == service["metadata"]
        );
        Ok(())
    })
    .await?;

    fleet.rayfleet(&["freeze"]).await?;
    hub.kubectl(&["delete", OBJECT, "--wait=false"]).await?;
    hub.until_condition(OBJECT, "Ready", "False Refused", "frozen").await?;
    fleet.rayfleet(&["unfreeze"]).await?;
    hub.until_count("fleetservices", 0).await?;
    until_sources(fleet, &[]).await?;

    let mut doomed = example.as_object();
    doomed["metadata"]["namespace"] = json!("doomed");
    hub.kubectl(&["create", "namespace", "doomed"]).await?;
    hub.apply(&doomed).await?;
    hub.apply(&example.as_object()).await?;
    until_sources(
        fleet,
        &["default word-count Kubernetes", "doomed word-count Kubernetes"],
    )
    .await?;
    hub.kubectl(&["delete", "namespace", "doomed", "--wait=false"]).await?;
    // The namespace controller's part, since a light member has none.
    hub.kubectl(&["delete", "fleetservices", "--all", "--namespace=doomed"])
        .await?;
    sources(fleet, &["default word-count Kubernetes", "doomed word-count Orphaned"]).await?;
    hub.kubectl(&["delete", "crds", "--all"]).await?;
    sources(fleet, &["default word-count Orphaned", "doomed word-count Orphaned"]).await?;
    fleet.rayfleet(&["delete", "service", "doomed/word-count"]).await?;

    install_definition(&hub).await?;
    until("the kind is served again", 30, async || {
        hub.apply(&example.as_object()).await
    })
    .await?;
    until_sources(fleet, &["default word-count Kubernetes"]).await?;
    hub.kill().await?;
    let rebuilt = Member::start_light(&fleet.lab, "hub").await?;
    install_definition(&rebuilt).await?;
    rebuilt.apply(&example.named("other").as_object()).await?;
    fleet.control_plane.kill().await?;
    fleet.control_plane.kubeconfig = Some(rebuilt.kubeconfig());
    fleet.start_control_planes().await?;
    until_sources(fleet, &["default other Kubernetes", "default word-count Kubernetes"]).await?;
    fleet.rayfleet(&["delete", "service", NAME, "--take-over"]).await?;
    until_sources(fleet, &["default other Kubernetes"]).await?;
    fleet.rayfleet(&["delete", "service", "other", "--take-over"]).await?;
    rebuilt
        .until_condition(
            "fleetservice/other",
            "Accepted",
            "False Refused",
            "deleted through the rayfleet API",
        )
        .await?;
    until_sources(fleet, &[]).await
}
