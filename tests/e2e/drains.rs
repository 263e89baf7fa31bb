//! Planned disruptions under long requests. None is retryable, so each must finish where it began.

use std::time::Duration;

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use rayfleet_lab::{Fleet, ask, until};
use serde_json::json;
use tokio::time::Instant;

use crate::support::{
    example::{
        AT_REST, Example, HOST, MIN_ANSWERS, NAME, WORKER_GROUPS, active_cluster, in_two_members, load_on_east,
        on_extra_node, stop_load, with_deployment,
    },
    objects::RAY_TIMEOUT_SECONDS,
};

const LONG_REQUESTS: u32 = 5;

/// Each long request leaves a file in its worker's `/tmp`.
fn without_retries(example: Example) -> Example {
    let mark = "if question['seconds'] > 10:\n            open(f'/tmp/long-{question[\"id\"]}', 'w').close()\n        await asyncio.sleep(";
    example
        .with("traffic", json!({}))
        .with_code_edit("await asyncio.sleep(", mark)
}

async fn until_running(fleet: &Fleet, count: u32) -> Result<()> {
    until("the long requests run", RAY_TIMEOUT_SECONDS, async || {
        let files = fleet.members["east"].run_in("worker", "ls /tmp/long-*").await?;
        ensure!(files.lines().count() == count as usize, "only these do: {files}");
        Ok(())
    })
    .await
}

pub async fn a_drained_node_gives_up_its_traffic_and_finishes_its_long_requests(fleet: &mut Fleet) -> Result<()> {
    let node = fleet.member("east")?.add_node().await?;
    let settings = json!({"max_ongoing_requests": 200, "graceful_shutdown_timeout_s": 90});
    let example = without_retries(with_deployment(in_two_members()?, settings));
    let mut group =
        on_extra_node(example.service["spec"]["rayService"]["rayClusterConfig"]["workerGroupSpecs"][0].clone());
    group["template"]["spec"]["terminationGracePeriodSeconds"] = 90.into();
    example.with(WORKER_GROUPS, json!([group])).deploy(fleet).await?;
    fleet.until_copies(NAME, &AT_REST).await?;
    let load = load_on_east(fleet).await?;
    let east = &fleet.members["east"];
    let budget = east.get(&format!("pdb/{}", active_cluster(east).await?)).await?;
    assert!(
        budget["spec"]["minAvailable"] == 1 && budget["status"]["disruptionsAllowed"] == 1,
        "{budget}"
    );

    let long = (0..LONG_REQUESTS).map(|id| ask(fleet.gateway.address, HOST, id, Duration::from_secs(60)));
    let drain = async {
        until_running(fleet, LONG_REQUESTS).await?;
        let command = ["drain", &node, "--delete-emptydir-data", "--timeout=150s"];
        tokio::try_join!(east.kubectl(&command), async {
            load.until_answers_from("west", Instant::now(), 1).await?;
            let budget = east.get(&format!("pdb/{}", active_cluster(east).await?)).await?;
            ensure!(
                budget["status"]["disruptionsAllowed"] == 0,
                "the head may go too: {budget}"
            );
            Ok(())
        })
    };
    let (answers, _) = tokio::try_join!(try_join_all(long), drain)?;
    assert!(
        answers
            .iter()
            .all(|answer| answer.member == "east" && !answer.was_repeated)
    );
    fleet.until_copies(NAME, &AT_REST).await?;
    load.until_answers_from("east", Instant::now(), MIN_ANSWERS).await?;
    fleet.member("east")?.kill_node(&node).await?;
    stop_load(load).await.map(drop)
}

pub async fn a_gateway_that_is_told_to_stop_lets_a_three_minute_stream_finish(fleet: &mut Fleet) -> Result<()> {
    // JSON may start with any number of spaces, so the answer is checked like any other.
    let stream = "question = await request.json()
        async def slowly():
            for _ in range(int(question['seconds'])):
                yield ' '
                await asyncio.sleep(1)
            yield json.dumps({'id': question['id'], 'words': len(question['text'].split()), 'pod': ''})
        if question.get('seconds'):
            open('/tmp/long-stream', 'w').close()
            return StreamingResponse(slowly(), media_type='text/plain')";
    let imports = "import json\nimport socket\nfrom starlette.responses import StreamingResponse";
    let example = Example::read()?
        .without_standby()
        .with_code_edit("import socket", imports);
    let example = example.with_code_edit("question = await request.json()", stream);
    example.with("traffic", json!({})).deploy(fleet).await?;

    let address = fleet.gateway.address;
    let restart = async {
        until_running(fleet, 1).await?;
        fleet.gateway.stop().await?;
        fleet.gateway.start().await
    };
    tokio::try_join!(ask(address, HOST, 1, Duration::from_secs(180)), restart)?;
    ask(address, HOST, 2, Duration::ZERO).await.map(drop)
}
