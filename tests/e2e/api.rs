//! The control plane's API, as programs and the CLI see it.

use std::time::Duration;

use anyhow::{Context, Result};
use rayfleet_lab::{Fleet, Run};
use rayfleet_proto::{watch_services_response::Event, *};
use serde_json::{Value, json};

use crate::example::{Example, NAME};

pub async fn an_apply_is_all_or_nothing_and_a_watch_follows_it(fleet: &mut Fleet) -> Result<()> {
    let mut events = fleet.api().await?.watch_services(WatchServicesRequest::default()).await?.into_inner();
    let mut next_event = async || {
        tokio::time::timeout(Duration::from_secs(30), events.message())
            .await??
            .and_then(|it| it.event)
            .context("no event")
    };
    let get = async || {
        anyhow::Ok(serde_json::from_str::<Value>(&fleet.rayfleet(&["get", "services", NAME, "-o", "json"]).await?)?)
    };
    let example = Example::read()?.with("traffic.hosts", json!(["words.example.com"]));

    let invalid = example.clone().named("second").with("placement.active", json!(0)).service;
    let same_host = example.clone().named("second").service;
    for (second, cause) in [
        (invalid, "standard input: FleetService default/second: spec.placement.active: must be at least 1"),
        (same_host, "words.example.com already belongs to"),
    ] {
        let error = fleet.apply(&[example.service.clone(), second]).await.err().context("it was accepted")?.to_string();
        assert!(error.contains(cause), "{error}");
    }
    assert_eq!(fleet.rayfleet(&["get", "services", "-o", "json"]).await?, "{\n  \"items\": []\n}\n");

    assert_eq!(example.apply(fleet).await?, "default/word-count created\n");
    assert!(matches!(next_event().await?, Event::Changed(_)));
    let created = get().await?;
    assert_eq!(created["status"]["conditions"][1]["reason"], "NotEnoughMembers");
    assert_eq!(fleet.apply(std::slice::from_ref(&created)).await?, "default/word-count unchanged\n");

    let plain = example.with("rayService.excludeHeadPodFromServeSvc", json!(false)).as_ray_service();
    assert_eq!(fleet.apply(&[plain]).await?, "default/word-count configured\n");
    let mut expected = created["spec"].clone();
    expected["rayService"]["excludeHeadPodFromServeSvc"] = json!(false);
    let changed = get().await?;
    assert_eq!((&changed["spec"], &changed["metadata"]["generation"]), (&expected, &json!(2)));

    fleet.rayfleet(&["delete", "service", NAME, "--wait"]).await?;
    while next_event().await? != Event::Removed(ServiceRef::new("default", NAME)) {}
    assert!(get().await.is_err_and(|error| error.to_string().contains("there is no service default/word-count")));
    Ok(())
}

pub async fn grpcurl_lists_the_api_and_reads_global_status(fleet: &mut Fleet) -> Result<()> {
    Example::read()?.deploy(fleet).await?;
    let folder = fleet.control_plane.data_dir.with_file_name("credentials");
    fleet.cli().args(["credentials", "--out"]).arg(&folder).run().await?;
    let address = fleet.control_plane.address.to_string();
    let grpcurl = async |options: &[&str], what: &str| {
        fleet
            .lab
            .command("grpcurl")
            .current_dir(&folder)
            .arg("-cacert=ca.crt")
            .args(options)
            .args([&address, what])
            .run()
            .await
    };
    let admin = ["-cert=tls.crt", "-key=tls.key"];

    assert!(grpcurl(&[], "list").await.is_err_and(|error| error.to_string().contains("needs a client certificate")));
    let listed = grpcurl(&admin, "list").await?;
    for service in [
        "grpc.health.v1.Health",
        "rayfleet.v1.AgentApi",
        "rayfleet.v1.FleetApi",
        "rayfleet.v1.GatewayApi",
        "rayfleet.v1.JoinApi",
    ] {
        assert!(listed.lines().any(|line| line == service), "{listed}");
    }

    let answer =
        grpcurl(&[admin[0], admin[1], "-d", r#"{"name": "word-count"}"#], "rayfleet.v1.FleetApi/GetService").await?;
    let status = serde_json::from_str::<Value>(&answer)?["service"]["status"].take();
    assert_eq!(status["phase"], "Healthy");
    for (index, member) in ["east", "west"].into_iter().enumerate() {
        let copy = &status["copies"][index];
        assert_eq!((&copy["member"], &copy["applications"][NAME]["status"]), (&json!(member), &json!("RUNNING")));
        let conditions = copy["conditions"].as_array().context("no conditions")?;
        let met: Vec<_> = conditions.iter().filter(|it| it["status"] == "True").map(|it| &it["type"]).collect();
        assert_eq!(met, ["Applied", "Ready", "Serving", "Settled"]);
    }
    Ok(())
}
