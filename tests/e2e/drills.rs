//! Drills, with real Ray under load.

use anyhow::Result;
use rayfleet_lab::{Fleet, Run};
use serde_json::json;
use tokio::time::Instant;

use crate::support::{
    example::{MIN_ANSWERS, NAME, in_two_members, ray_pods, stop_load},
    objects::{Objects, text},
    reports::{last_report, step_names},
};

const WARM: [&str; 2] = ["east active Serving 100%", "west standby Idle 0%"];

pub async fn a_standby_that_cannot_load_its_model_is_found_and_passes_once_it_can(fleet: &mut Fleet) -> Result<()> {
    let loads_model = "class WordCount:
    def __init__(self) -> None:
        if __import__('os').path.exists('/tmp/damaged'):
            raise OSError('the weights are damaged')
";
    let probe = json!({"method": "POST", "body": r#"{"text": "a probe"}"#});
    let example = (in_two_members()?.with_code_edit("class WordCount:", loads_model))
        .with("placement.standby.capacityPercent", json!(0))
        .with("health.probe", probe);
    let load = example.deploy_under_load(fleet).await?;
    let (east, west) = (&fleet.members["east"], &fleet.members["west"]);
    let pods = ray_pods(east).await?;
    west.run_in("worker", "touch /tmp/damaged").await?;
    fleet.until_condition(NAME, "Protected", "True WarmStandby", "").await?;

    let failure = fleet
        .cli()
        .args(["drill", NAME, "--timeout=4m"])
        .run()
        .await
        .expect_err("the drill fails");
    assert!(
        format!("{failure:#}").contains("1 of 1 drills did not pass"),
        "{failure:#}"
    );
    let report = last_report(fleet).await?;
    print!("[{}: {}] ", report["result"], report["message"]);
    assert_eq!(step_names(&report)?, ["Start", "Restore"]);
    fleet
        .until_condition(
            NAME,
            "Protected",
            "False DrillFailed",
            "the copy in west could not take over",
        )
        .await?;
    fleet.until_copies(NAME, &WARM).await?;

    west.run_in("worker", "rm /tmp/damaged").await?;
    let output = fleet.rayfleet(&["drill", NAME, "--timeout=4m"]).await?;
    print!("[{}] ", output.replace('\n', "; "));
    let report = last_report(fleet).await?;
    assert_eq!(step_names(&report)?, ["Start", "Canary", "Takeover", "Hold", "Restore"]);
    assert!(
        report["requests"]["total"].as_u64() > Some(200) && report["requests"]["failed"] == 0,
        "{report}"
    );
    fleet
        .until_condition(NAME, "Protected", "True WarmStandby", "A drill last passed at")
        .await?;
    fleet.until_copies(NAME, &WARM).await?;
    assert_eq!(ray_pods(east).await?, pods);
    let answers = stop_load(load).await?.answers;
    assert!(answers.iter().filter(|answer| answer.member == "west").count() > MIN_ANSWERS);
    Ok(())
}

pub async fn a_members_cold_drill_passes_and_a_crash_in_another_leaves_nothing_behind(fleet: &mut Fleet) -> Result<()> {
    let load = in_two_members()?.without_standby().deploy_under_load(fleet).await?;
    fleet
        .until_condition(NAME, "Protected", "True ColdFailover", "")
        .await?;
    let output = fleet.rayfleet(&["drill", "--member=east", "--timeout=4m"]).await?;
    print!("[{}] ", output.replace('\n', "; "));
    assert!(output.contains("Passed: west took over, and answered"), "{output}");
    assert!(fleet.members["west"].list("rayservices,pods").await?.is_empty());

    let long_hold = in_two_members()?.without_standby().with("rollout.bake", json!("1h"));
    long_hold.apply(fleet).await?;
    fleet.rayfleet(&["drill", NAME, "--detach"]).await?;
    fleet
        .until_condition(NAME, "Progressing", "True Drilling", "at the step Hold")
        .await?;
    fleet.control_plane.kill().await?;
    load.until_answers_from("west", Instant::now(), MIN_ANSWERS).await?;
    fleet.control_plane.start().await?;
    fleet.until_condition(NAME, "Progressing", "False UpToDate", "").await?;
    assert_eq!(Fleet::copies(&fleet.status(NAME).await?), ["east active Serving 100%"]);
    fleet.members["west"].until_count("pods", 0).await?;
    let report = last_report(fleet).await?;
    assert_eq!(
        (text(&report["result"]), text(&report["message"])),
        ("Aborted", "the control plane restarted")
    );
    load.until_answers_from("east", Instant::now(), MIN_ANSWERS).await?;
    stop_load(load).await.map(drop)
}
