//! Capacity that follows demand, with real Serve and Ray autoscaling, and real pods that wait for GPUs.

use std::{ops::RangeInclusive, time::Duration};

use anyhow::{Context, Result, ensure};
use rayfleet_lab::{Answer, EXTRA_NODE, Fleet, Load, LoadReport, Member, ask, holds_for, until};
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::support::{
    example::{
        AT_REST, Example, HOST, MIN_ANSWERS, NAME, WORKER_GROUPS, in_two_members, load_on_east, on_extra_node,
        stop_load, with_deployment,
    },
    gpus::{set_gpus, set_gpus_everywhere, with_gpu_workers},
    objects::{Objects, RAY_TIMEOUT_SECONDS, condition, items, name, text},
};

/// With handlers of 4 s, this keeps 20 requests in flight.
const SLOW_RATE: u32 = 5;
const NODE_START_SECONDS: u64 = 240;

/// Ray's autoscaler adds up to two workers, each with room for two replicas.
fn with_ray_autoscaler(example: Example) -> Example {
    let options = json!({"idleTimeoutSeconds": 5, "resources": {"requests": {"cpu": "50m"}}});
    example
        .with("rayService.rayClusterConfig.enableInTreeAutoscaling", json!(true))
        .with("rayService.rayClusterConfig.autoscalerOptions", options)
        .with(&format!("{WORKER_GROUPS}.0.replicas"), json!(0))
        .with(&format!("{WORKER_GROUPS}.0.maxReplicas"), json!(2))
        .with(&format!("{WORKER_GROUPS}.0.rayStartParams.num-cpus"), json!("2"))
}

fn with_handler_seconds(example: Example, seconds: &str) -> Example {
    example.with_code_edit("question.get(\"seconds\", 0)", seconds)
}

async fn running_replicas(member: &Member) -> Result<u32> {
    let serving = condition(&member.get(&format!("rayservice/{NAME}")).await?, "Serving");
    let count = serving.strip_prefix("True ReplicasRunning: running replicas: ");
    Ok(count.with_context(|| format!("Serving is {serving}"))?.parse()?)
}

async fn until_replicas(member: &Member, wanted: RangeInclusive<u32>) -> Result<()> {
    until(
        &format!("{} runs {wanted:?} replicas", member.name),
        RAY_TIMEOUT_SECONDS,
        async || {
            let running = running_replicas(member).await?;
            ensure!(wanted.contains(&running), "it runs {running}");
            Ok(())
        },
    )
    .await
}

/// Each as its pod and its process id.
async fn replica_processes(member: &Member) -> Result<Vec<String>> {
    let mut processes = Vec::new();
    for pod in member.list("pods").await? {
        let ids = member.exec(name(&pod), "pgrep -f ^ray::ServeReplica || true").await?;
        processes.extend(ids.lines().map(|id| format!("{} {id}", name(&pod))));
    }
    Ok(processes)
}

/// The longest time that a request took, of the share `quantile` of those that were sent between these moments.
fn latency(report: &LoadReport, from: Instant, to: Instant, quantile: f64) -> Result<Duration> {
    let sent = report.answers.iter().filter(|answer| (from..to).contains(&answer.sent));
    let mut times: Vec<_> = sent.map(|answer| answer.received - answer.sent).collect();
    times.sort();
    let count = (times.len() as f64 * quantile).ceil() as usize;
    times[..count].last().copied().context("no request was sent then")
}

async fn event_reasons(fleet: &Fleet, service: &str) -> Result<Vec<String>> {
    let events = fleet.json(&["events", service, "--limit=10000"]).await?;
    let reasons: Vec<_> = items(&events["events"])?
        .iter()
        .map(|it| text(&it["reason"]).to_owned())
        .collect();
    // The fleet is shared, and has had services of this name before.
    let own = reasons.rsplit(|reason| reason == "Applied").next();
    Ok(own.unwrap_or_default().to_vec())
}

/// The autoscaling settings are in the code, so the agent has to learn them from Ray.
pub async fn a_hot_standby_follows_an_autoscaled_service_and_takes_its_whole_load(fleet: &mut Fleet) -> Result<()> {
    let decorator = "@serve.deployment(max_ongoing_requests=8, autoscaling_config={'min_replicas': 1, 'max_replicas': 4, \
        'target_ongoing_requests': 4, 'upscale_delay_s': 3, 'look_back_period_s': 5, 'metrics_interval_s': 1})";
    let example = with_ray_autoscaler(with_handler_seconds(in_two_members()?, "4"));
    let example = with_deployment(example.with_code_edit("@serve.deployment", decorator), json!({}));
    example.deploy(fleet).await?;
    fleet.until_copies(NAME, &AT_REST).await?;
    let first_replicas = replica_processes(&fleet.members["west"]).await?;
    assert_eq!(first_replicas.len(), 1);

    // The load grows with the service, so that little of it spills and the standby has no reason of its own to grow.
    let mut loads = Vec::new();
    for (rate, replicas) in [(2, 2), (1, 3), (2, 4)] {
        loads.push(Load::at_rate(fleet.gateway.address, HOST, rate));
        until_replicas(&fleet.members["east"], replicas..=4).await?;
    }
    until_replicas(&fleet.members["west"], 4..=4).await?;
    let replicas = replica_processes(&fleet.members["west"]).await?;
    assert!(
        replicas.contains(&first_replicas[0]),
        "{first_replicas:?} has become {replicas:?}"
    );
    until("the standby could take all of the load", 60, async || {
        let fate = fleet.json(&["what-if", "--lose=east"]).await?["services"][0].take();
        ensure!(fate["immediatePercent"] == 100, "{fate}");
        Ok(())
    })
    .await?;
    loads[2].until_answers_from("east", Instant::now(), 30).await?;

    let death = Instant::now();
    fleet.member("east")?.kill().await?;
    loads[2].until_answers_from("west", death, 60).await?;
    for load in loads {
        let report = stop_load(load).await?;
        let slowest = latency(&report, death - Duration::from_secs(5), Instant::now(), 1.0)?;
        print!("[with handlers of 4 s, the slowest around the death took {slowest:.1?}] ");
    }
    assert_eq!(replica_processes(&fleet.members["west"]).await?, replicas);
    Ok(())
}

pub async fn a_planned_move_grows_its_target_first(fleet: &mut Fleet) -> Result<()> {
    let autoscaling = json!({
        "min_replicas": 1, "initial_replicas": 1, "max_replicas": 4, "target_ongoing_requests": 4,
        "upscale_delay_s": 3, "look_back_period_s": 5, "metrics_interval_s": 1,
    });
    let example = with_ray_autoscaler(with_handler_seconds(in_two_members()?, "4"));
    let example = with_deployment(
        example,
        json!({"max_ongoing_requests": 8, "autoscaling_config": autoscaling}),
    );
    example
        .with("placement.standby.capacityPercent", json!(0))
        .deploy(fleet)
        .await?;
    let (east, west) = (&fleet.members["east"], &fleet.members["west"]);
    let load = Load::at_rate(fleet.gateway.address, HOST, SLOW_RATE);
    until_replicas(east, 4..=4).await?;
    fleet
        .until_condition(NAME, "Protected", "True WarmStandby", "takes about")
        .await?;
    until("the backlog has gone", RAY_TIMEOUT_SECONDS, async || {
        let is_prompt = |answer: &Answer| answer.received - answer.sent < Duration::from_secs(5);
        ensure!(load.with_report(|report| report.answers.iter().rev().take(40).all(is_prompt)));
        Ok(())
    })
    .await?;
    let steady = Instant::now();
    load.until_answers_from("east", steady, MIN_ANSWERS).await?;

    let moved = Instant::now();
    fleet.rayfleet(&["failover", NAME]).await?;
    fleet
        .until_status(NAME, "west has the traffic", |status| {
            status.copy("west").is_some_and(|it| it.weight == 100)
        })
        .await?;
    assert_eq!(running_replicas(west).await?, 4);
    let replicas = replica_processes(west).await?;

    // Ray would go back to `initial_replicas` when the copy is left to its own autoscaler again.
    until("west is left to its autoscaler", RAY_TIMEOUT_SECONDS, async || {
        let service = west.get(&format!("rayservice/{NAME}")).await?;
        let least = text(&service["metadata"]["annotations"]["rayfleet.dev/min-replicas"]);
        ensure!(least.ends_with(":0}"), "it is kept at {least}");
        Ok(())
    })
    .await?;
    load.until_answers_from("west", Instant::now(), 50).await?;
    assert_eq!(replica_processes(west).await?, replicas);
    let report = stop_load(load).await?;
    let before = latency(&report, steady, moved, 0.99)?;
    let after = latency(&report, moved, Instant::now(), 0.99)?;
    print!("[p99 was {before:.2?} before the move, and {after:.2?} from then on] ");
    Ok(())
}

pub async fn overflow_raises_the_standby_then_adds_a_copy_and_both_go_again(fleet: &mut Fleet) -> Result<()> {
    // A copy then takes 10 requests a second, and the light load has 20.
    let example = with_handler_seconds(Example::read()?, "1.5");
    let example = with_deployment(example, json!({"max_ongoing_requests": 15, "max_queued_requests": 2}))
        .with("placement.standby.capacityPercent", json!(0));
    example.deploy(fleet).await?;
    let load = Load::light(fleet.gateway.address, HOST);
    fleet
        .until_condition(NAME, "Sufficient", "False CapacityShort", "")
        .await?;

    let overflow = json!({"maxCopies": 1, "after": "10s", "calm": "20s"});
    example.with("placement.overflow", overflow).apply(fleet).await?;
    let status = fleet
        .until_condition(NAME, "Sufficient", "True Overflowing", "west, north")
        .await?;
    assert_eq!(
        status.condition("Protected").context("it is missing")?.reason,
        "UsedByOverflow"
    );
    load.until_answers_from("north", Instant::now(), 1).await?;
    let (shed, since) = (load.with_report(LoadReport::failed), Instant::now());
    load.until_answers_from("west", since, 3 * MIN_ANSWERS).await?;
    let report = load.stop().await?;
    print!("[{shed} were shed before the overflow copy served; in all {report}] ");
    assert_eq!(report.failed(), shed, "{:?}", report.failures);
    assert!(
        shed > 0 && report.failures.keys().all(|cause| cause.contains("backpressure")),
        "{:?}",
        report.failures
    );

    let at_rest = ["east active Serving 100%", "west standby Idle 0%"];
    let status = fleet.until_copies(NAME, &at_rest).await?;
    assert!(status.condition("Sufficient").is_none());
    Ok(())
}

pub async fn a_service_at_zero_wakes_and_a_copy_that_gets_no_gpu_leaves_the_request_to_another(
    fleet: &mut Fleet,
) -> Result<()> {
    set_gpus_everywhere(fleet, json!(1)).await?;
    let autoscaling = json!({
        "min_replicas": 0, "max_replicas": 1, "downscale_delay_s": 5, "look_back_period_s": 2, "metrics_interval_s": 0.5,
    });
    let example = with_gpu_workers(with_ray_autoscaler(in_two_members()?));
    let example = with_deployment(example, json!({"autoscaling_config": autoscaling}));
    example.deploy(fleet).await?;
    let east = &fleet.members["east"];
    east.until_count("pods", 1).await?;
    let answer = ask(fleet.gateway.address, HOST, 1, Duration::ZERO).await?;
    assert_eq!(answer.member, "east");

    until_replicas(east, 0..=0).await?;
    east.until_count("pods", 1).await?;
    set_gpus(east, json!(0)).await?;
    let is_failing = fleet.until_status(NAME, "east is failing", |status| {
        let east = status.copy("east").filter(|copy| copy.health == "Failing");
        east.is_some_and(|copy| {
            copy.conditions
                .iter()
                .any(|it| it.message.contains("cannot get its first replica"))
        })
    });
    let (answer, _) = tokio::try_join!(ask(fleet.gateway.address, HOST, 2, Duration::ZERO), is_failing)?;
    print!("[the other copy answered after {:.1?}] ", answer.delay);
    assert_eq!(answer.member, "west");
    set_gpus_everywhere(fleet, Value::Null).await
}

pub async fn a_share_that_would_cut_a_gang_is_rounded_up(fleet: &mut Fleet) -> Result<()> {
    let decorator = "@serve.deployment(num_replicas=4, ray_actor_options={'num_cpus': 0.25}, \
        gang_scheduling_config=serve.config.GangSchedulingConfig(gang_size=2))";
    let example = with_deployment(
        in_two_members()?.with_code_edit("@serve.deployment", decorator),
        json!({}),
    );
    example
        .with("placement.standby.capacityPercent", json!(25))
        .deploy(fleet)
        .await?;
    until_replicas(&fleet.members["west"], 2..=2).await?;
    fleet
        .until_condition(NAME, "Protected", "True SecondCopyServing", "50% of today's load")
        .await
        .map(drop)
}

/// The test is the node autoscaler: it adds a node four minutes after a pod has begun to wait for one.
pub async fn with_a_slow_node_autoscaler_the_defaults_place_serve_and_fail_over(fleet: &mut Fleet) -> Result<()> {
    let example = Example::read()?;
    let mut group =
        on_extra_node(example.service["spec"]["rayService"]["rayClusterConfig"]["workerGroupSpecs"][0].clone());
    group["template"]["spec"]["nodeSelector"] = json!({EXTRA_NODE: "true"});
    example.with(WORKER_GROUPS, json!([group])).apply(fleet).await?;
    for member in ["east", "west"] {
        until_a_pod_waits(&fleet.members[member]).await?;
    }
    fleet
        .until_condition(NAME, "Placed", "False NoRoom", "waits for nodes")
        .await?;
    holds_for("both copies wait where they are", NODE_START_SECONDS, async || {
        let copies = Fleet::copies(&fleet.status(NAME).await?);
        ensure!(
            copies == ["east active Starting 0%", "west standby Starting 0%"],
            "{copies:?}"
        );
        Ok(())
    })
    .await?;
    for member in ["east", "west"] {
        fleet.member(member)?.add_node().await?;
    }
    fleet.until_copies(NAME, &AT_REST).await?;

    let load = load_on_east(fleet).await?;
    fleet.member("east")?.kill().await?;
    until_a_pod_waits(&fleet.members["north"]).await?;
    load.until_answers_from("west", Instant::now(), MIN_ANSWERS).await?;
    stop_load(load).await?;
    fleet
        .until_condition(NAME, "Protected", "False NoRoom", "north")
        .await?;
    let reasons = event_reasons(fleet, NAME).await?;
    assert!(!reasons.iter().any(|reason| reason == "Unschedulable"), "{reasons:?}");
    Ok(())
}

async fn until_a_pod_waits(member: &Member) -> Result<()> {
    until(
        &format!("a pod waits for a node in {}", member.name),
        RAY_TIMEOUT_SECONDS,
        async || {
            let pods = member.list("pods").await?;
            ensure!(
                pods.iter()
                    .any(|pod| condition(pod, "PodScheduled").contains("Unschedulable"))
            );
            Ok(())
        },
    )
    .await
}

pub async fn a_failover_takes_the_only_gpu_from_a_lower_standby_which_returns(fleet: &mut Fleet) -> Result<()> {
    set_gpus_everywhere(fleet, json!(1)).await?;
    let example = with_gpu_workers(Example::read()?).with_heads_starting_in_turn();
    let high = example.clone().without_standby().with("placement.priority", json!(10));
    let high = high
        .with("traffic.hold", json!("5m"))
        .with("failover.failbackAfter", json!("5s"));
    high.deploy(fleet).await?;
    let low = example.named("low").with("placement.prefer", json!(["north", "west"]));
    low.with("placement.standby.capacityPercent", json!(0))
        .deploy(fleet)
        .await?;
    let at_rest = ["north active Serving 100%", "west standby Idle 0%"];
    assert_eq!(fleet.until_copies("low", &at_rest).await?.standby_gpus, 1);
    fleet
        .until_condition(NAME, "Protected", "True ColdFailover", "in west, which takes about")
        .await?;
    let answer = fleet.rayfleet(&["what-if", "--lose=east"]).await?;
    assert!(answer.contains("default/low in west would give way"), "{answer}");

    let loads = [HOST, "low.default"].map(|host| Load::at_rate(fleet.gateway.address, host, 2));
    fleet.member("east")?.kill().await?;
    loads[0].until_answers_from("west", Instant::now(), 10).await?;
    let reasons = event_reasons(fleet, "low").await?;
    assert!(reasons.iter().any(|reason| reason == "Preempted"), "{reasons:?}");
    assert!(fleet.status("low").await?.copy("west").is_none());

    fleet.member("east")?.recover().await?;
    // A kubelet that starts again forgets what no device plugin tells it.
    set_gpus(&fleet.members["east"], json!(1)).await?;
    fleet.until_copies(NAME, &["east active Serving 100%"]).await?;
    fleet.until_copies("low", &at_rest).await?;
    for load in loads {
        stop_load(load).await?;
    }
    set_gpus_everywhere(fleet, Value::Null).await
}
