//! The API as REST and JSON.

use std::fs;

use anyhow::{Context, Result};
use rayfleet_lab::{Fleet, Run, repository, until_logged};
use serde_json::json;

use crate::support::{
    curl::Curl,
    objects::{text, with_light_member},
};

const SERVICE: &str = "/api/v1/namespaces/ml/services/word-count";

pub async fn a_service_is_driven_over_rest_and_every_documented_route_keeps_to_its_role(
    fleet: &mut Fleet,
) -> Result<()> {
    with_light_member(fleet).await?;
    let nobody = Curl::anonymous(fleet).await?;
    let (viewer, editor) = (
        nobody.as_role("viewer", "ml").await?,
        nobody.as_role("editor", "ml").await?.with(&["--http1.1"]),
    );
    let log = fleet.control_plane.log.with_file_name("watch.log");
    let _watch = viewer.command("GET /api/v1/watch/services?brief=true").start(&log)?;
    until_logged(&log, "caughtUp").await?;

    let (example, as_yaml) = (
        fs::read_to_string(repository().join("examples/word-count.yaml"))?,
        ["--header", "content-type: application/yaml"],
    );
    let mistake = editor
        .with(&as_yaml)
        .expect(
            400,
            "POST /api/v1/services?namespace=ml",
            example.replace("count: 1", "count: many"),
        )
        .await?;
    assert_eq!(
        mistake["details"][0]["fieldViolations"][0]["field"],
        "spec.placement.standby.count"
    );
    editor
        .with(&as_yaml)
        .expect(403, "POST /api/v1/services", &example)
        .await?;
    let create =
        json!({"manifests": [{"text": example}], "namespace": "ml", "expectedVersions": {"ml/word-count": ""}});
    assert_eq!(
        editor.expect(200, "POST /api/v1/services", &create).await?["services"][0]["outcome"],
        "created"
    );
    editor.expect(409, "POST /api/v1/services", &create).await?;
    until_logged(&log, r#""name":"word-count""#).await?;

    editor
        .expect(
            200,
            &format!("PUT {SERVICE}/paused"),
            json!({"paused": true, "service": {"namespace": "other"}}),
        )
        .await?;
    let service = viewer.expect(200, &format!("GET {SERVICE}"), "").await?["service"].take();
    assert_eq!(
        (
            &service["status"]["rolloutPaused"],
            &service["spec"]["placement"]["active"]
        ),
        (&json!(true), &json!(1))
    );
    let events = viewer
        .expect(
            200,
            "GET /api/v1/events?service.namespace=ml&service.name=word-count&limit=50",
            "",
        )
        .await?;
    assert_eq!(events["events"][0]["actor"], "editor/editor");
    assert_eq!(
        viewer.expect(200, "GET /api/v1/summary", "").await?["members"],
        json!({"Ready": 1})
    );
    assert_eq!(
        viewer.expect(200, "GET /api/v1/what-if?lose=east", "").await?["lostMembers"],
        json!(["east"])
    );
    for query in [
        "labelSelecter=a",
        "brief=yes",
        "pageSize=-1",
        "phase=Well",
        "pageToken=x",
    ] {
        viewer.expect(400, &format!("GET /api/v1/services?{query}"), "").await?;
    }
    let from_a_page = nobody
        .as_admin()
        .with(&["--header", "origin: https://elsewhere.invalid"]);
    from_a_page.expect(403, "POST /api/v1/authority/rotate", "").await?;
    editor
        .expect(409, &format!("DELETE {SERVICE}?resourceVersion=1"), "")
        .await?;
    editor
        .expect(
            200,
            &format!(
                "DELETE {SERVICE}?resourceVersion={}",
                text(&service["metadata"]["resourceVersion"])
            ),
            "",
        )
        .await?;

    let document = nobody.expect(200, "GET /api/v1/openapi.json", "").await?;
    let paths = document["paths"].as_object().context("no paths")?;
    assert!(
        paths.contains_key("/api/v1/services"),
        "{:?}",
        paths.keys().collect::<Vec<_>>()
    );
    for (path, operations) in paths {
        for (method, operation) in operations.as_object().context("no operations")? {
            // A parameter that no route has is refused after the caller is let in, and before anything is done.
            let request = format!(
                "{} {}?probe=1",
                method.to_uppercase(),
                path.replace("{namespace}", "ml").replace("{name}", "x")
            );
            let expected = match text(&operation["description"]).rsplit(' ').next() {
                Some("viewer.") => [401, 400, 400],
                Some("editor.") => [401, 403, 400],
                _ => [401, 403, 403],
            };
            for (caller, code) in [&nobody, &viewer, &editor].into_iter().zip(expected) {
                caller.expect(code, &request, "").await?;
            }
        }
    }
    Ok(())
}
