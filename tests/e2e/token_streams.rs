//! Token streams of a real model, read by the stock OpenAI client, whose copy fails in the middle.
//!
//! A copy holds each stream at a fixed token until its fault comes. So the seams are the same in every run, as they must
//! be for the text to be compared: a model may well go on differently from a prompt than from its own tokens.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Context, Result, ensure};
use rayfleet_lab::{
    Fleet,
    story::{self, NAME, Story},
    until,
};
use serde_json::json;
use tokio::time::timeout;

use crate::support::{
    example::{AT_REST, Example},
    failure,
    objects::{RAY_TIMEOUT_SECONDS, text},
};

const TOKENS: u32 = 60;
/// A stream that begins while its worker has the file `/tmp/hold` stops for good after so many events.
const HOLD_AFTER: usize = 20;
const IDLE_TIMEOUT: &str = "traffic.openAI.streamIdleTimeout";
/// Far less than the idle timeout while that is not the fault, so that no other fault can pass as a stall.
const STORY_TIMEOUT: Duration = Duration::from_secs(RAY_TIMEOUT_SECONDS);
const KILL_REPLICA: &str = "rm /tmp/hold; kill -9 $(pgrep -f ^ray::ServeReplica) $(pgrep llama-server)";

fn example(fleet: &Fleet) -> Result<Example> {
    let hold = format!(
        "sent += 1
                    while sent > {HOLD_AFTER} and is_held:
                        await asyncio.sleep(1)
                    yield event"
    );
    Ok(story::example(fleet)?
        .with_code_edit("import socket", "import asyncio\nimport os\nimport socket")
        .with_code_edit(
            "async with session:",
            "sent, is_held = 0, os.path.exists('/tmp/hold')\n            async with session:",
        )
        .with_code_edit("yield event", &hold)
        .with("traffic.hold", json!("2m"))
        .with("traffic.drain", json!("5s"))
        .with(IDLE_TIMEOUT, json!("1h")))
}

async fn in_worker(fleet: &Fleet, member: &str, command: &str) -> Result<()> {
    fleet.members[member].run_in("worker", command).await.map(drop)
}

/// A story that this member has begun, and holds.
async fn held_in(fleet: &Fleet, member: &str) -> Result<Story> {
    until(&format!("{member} begins a story"), RAY_TIMEOUT_SECONDS, async || {
        in_worker(fleet, member, "touch /tmp/hold").await?;
        let mut story = Story::begin(fleet, TOKENS).await?;
        ensure!(story.member == member, "{} does", story.member);
        story.read_to(HOLD_AFTER).await?;
        Ok(story)
    })
    .await
}

async fn assert_same(fault: &str, story: Story, uncut: &Story) -> Result<()> {
    let story = timeout(STORY_TIMEOUT, story.finish())
        .await?
        .context(fault.to_owned())?;
    assert_eq!(story.text(), uncut.text(), "{fault}");
    let ids: BTreeSet<_> = story.chunks.iter().map(|chunk| text(&chunk["id"])).collect();
    assert_eq!(ids.len(), 1, "{fault}");
    let usage = |story: &Story| {
        let usage = &story.chunks[story.chunks.len() - 1]["usage"];
        ["prompt_tokens", "completion_tokens"].map(|name| usage[name].as_u64().expect("a count"))
    };
    assert_eq!(usage(&story), usage(uncut), "{fault}");
    Ok(())
}

async fn set_idle_timeout(fleet: &mut Fleet, seconds: u32, with_control_plane: bool) -> Result<()> {
    fleet.start_control_planes().await?;
    example(fleet)?
        .with(IDLE_TIMEOUT, json!(format!("{seconds}s")))
        .deploy(fleet)
        .await?;
    fleet.until_copies(NAME, &AT_REST).await?;
    story::until_resumable(fleet).await?;
    fleet
        .until_gateway_has_saved(&format!(r#""streamIdleMillis":{seconds}000,"#))
        .await?;
    if !with_control_plane {
        fleet.control_plane.kill().await?;
    }
    Ok(())
}

/// Returns the uncut story.
async fn stall_and_kill_replicas(fleet: &mut Fleet, with_control_plane: bool) -> Result<Story> {
    set_idle_timeout(fleet, 10, with_control_plane).await?;
    let uncut = Story::begin(fleet, TOKENS).await?.finish().await?;
    assert!(uncut.chunks.len() > TOKENS as usize);
    assert_same("a stall", held_in(fleet, "east").await?, &uncut).await?;

    set_idle_timeout(fleet, 3600, with_control_plane).await?;
    let story = held_in(fleet, "east").await?;
    in_worker(fleet, "east", KILL_REPLICA).await?;
    assert_same("a replica's death", story, &uncut).await?;

    let mut story = held_in(fleet, "east").await?;
    in_worker(fleet, "west", "touch /tmp/hold").await?;
    in_worker(fleet, "east", KILL_REPLICA).await?;
    // The continuation's first event has only the role, and is dropped.
    story.read_to(2 * HOLD_AFTER - 1).await?;
    in_worker(fleet, "west", KILL_REPLICA).await?;
    assert_same("two deaths", story, &uncut).await?;
    Ok(uncut)
}

pub async fn a_real_models_story_is_the_same_after_each_fault(fleet: &mut Fleet) -> Result<()> {
    let uncut = stall_and_kill_replicas(fleet, true).await?;
    fleet.until_copies(NAME, &AT_REST).await?;
    let story = held_in(fleet, "east").await?;
    fleet.rayfleet(&["drain", "east"]).await?;
    assert_same("a drain's limit", story, &uncut).await?;

    fleet
        .until_copies(NAME, &["north standby Serving 0%", "west active Serving 100%"])
        .await?;
    let story = held_in(fleet, "west").await?;
    fleet.member("west")?.kill().await?;
    assert_same("a cluster's death", story, &uncut).await
}

pub async fn a_real_models_story_is_the_same_with_the_control_plane_dead(fleet: &mut Fleet) -> Result<()> {
    let uncut = stall_and_kill_replicas(fleet, false).await?;
    // Only Kubernetes can drain now. Its limit is the pod's grace period.
    let story = held_in(fleet, "east").await?;
    let delete = ["delete", "pods", "--selector=ray.io/node-type=worker"];
    fleet.members["east"].kubectl(&delete).await?;
    assert_same("a drain's limit", story, &uncut).await?;

    let story = held_in(fleet, "east").await?;
    fleet.member("east")?.kill().await?;
    assert_same("a cluster's death", story, &uncut).await
}

pub async fn an_engine_that_starts_afresh_shows_in_the_status_and_its_cut_streams_raise(
    fleet: &mut Fleet,
) -> Result<()> {
    // As an application does that passes on only the fields which it knows.
    let drop_fields =
        "data=(await request.body()).replace(b'continue_final_message', b'x').replace(b'add_generation', b'y')";
    let example = example(fleet)?
        .without_standby()
        .with_code_edit("data=await request.body()", drop_fields);
    example
        .with_code_edit("--threads 1", "--threads 1 --no-prefill-assistant")
        .deploy(fleet)
        .await?;
    fleet
        .until_condition(NAME, "Resumable", "False EngineStartsAfresh", "revision 1")
        .await?;
    let story = held_in(fleet, "east").await?;
    in_worker(fleet, "east", KILL_REPLICA).await?;
    let exception = failure(story.finish().await.map(drop));
    assert!(
        exception.starts_with("openai.APIError") && exception.contains("its engine"),
        "{exception}"
    );
    Ok(())
}
