//! Every protocol through the gateway, and the two ways in which traffic moves without the control plane.

use std::{
    fs,
    net::{IpAddr, SocketAddr},
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use rayfleet_lab::{Exposure, Fleet, HUB, Member, ask, get, repository, until};
use serde_json::json;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    time::{Instant, timeout},
};

use crate::support::{
    example::{HOST, MIN_ANSWERS, NAME, ask_directly, in_two_members, node_port, stop_load},
    objects::{RAY_TIMEOUT_SECONDS, text},
};

const APPLICATIONS: &str = "  - {name: streams, route_prefix: /streams, import_path: 'traffic_app:streams'}
  - {name: greeter, route_prefix: /greeter, import_path: 'traffic_app:greeter'}
";

async fn agent_port(member: &Member, name: &str) -> Result<SocketAddr> {
    let path = format!("--output=jsonpath={{.spec.ports[?(@.name=='{name}')].nodePort}}");
    let port = member
        .kubectl(&["get", "--namespace=rayfleet", "service/rayfleet-agent", &path])
        .await?;
    Ok((member.address, port.parse()?).into())
}

async fn agent_pods(member: &Member) -> Result<Vec<IpAddr>> {
    let selector = "--selector=app.kubernetes.io/name=rayfleet-agent";
    let output = "--output=jsonpath={..status.podIP}";
    let addresses = member
        .kubectl(&["get", "--namespace=rayfleet", "pods", selector, output])
        .await?;
    addresses.split(' ').map(|address| Ok(address.parse()?)).collect()
}

/// What `/ready` says, and what it says when it is asked for the role too.
async fn until_ready_says(agent: SocketAddr, expected: [&str; 2]) -> Result<()> {
    until(&format!("{agent} says {expected:?}"), RAY_TIMEOUT_SECONDS, async || {
        let path = format!("/ready/default/{NAME}");
        let answers = [
            get(agent, &path).await?,
            get(agent, &format!("{path}?role=active")).await?,
        ];
        ensure!(answers == expected, "{answers:?}");
        Ok(())
    })
    .await
}

pub async fn grpc_token_streams_and_websockets_work_and_end_cleanly_when_a_member_dies(
    fleet: &mut Fleet,
) -> Result<()> {
    let mut example = in_two_members()?.with_grpc();
    let config = format!(
        "{}{APPLICATIONS}",
        text(&example.service["spec"]["rayService"]["serveConfigV2"])
    );
    example.code["data"]["traffic_app.py"] = include_str!("support/traffic_app.py").into();
    let load = example
        .with("rayService.serveConfigV2", config.into())
        .deploy_under_load(fleet)
        .await?;

    let mut client = fleet.lab.command("python");
    client.args([
        "-c",
        include_str!("support/traffic_client.py"),
        &fleet.gateway.address.to_string(),
        HOST,
    ]);
    let mut client = client.stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
    let mut lines = BufReader::new(client.stdout.take().context("no pipe")?).lines();
    let mut next_line = async || {
        timeout(Duration::from_secs(RAY_TIMEOUT_SECONDS), lines.next_line())
            .await??
            .context("it failed")
    };
    assert_eq!(next_line().await?, "under way");
    load.until_answers_from("east", Instant::now(), MIN_ANSWERS).await?;
    let gateway = fleet.gateway.address;
    let cut_streams = async || {
        let state = get(gateway, "/-/rayfleet/ready").await?;
        let fields: serde_json::Value = serde_json::from_str(state.strip_prefix("200 ").context("it is not ready")?)?;
        fields["cutStreams"].as_u64().context(state)
    };
    let cut_before = cut_streams().await?;
    fleet.member("east")?.kill().await?;
    print!("[{}] ", next_line().await?);
    assert!(
        timeout(Duration::from_secs(RAY_TIMEOUT_SECONDS), client.wait())
            .await??
            .success()
    );
    assert!(cut_streams().await? > cut_before);
    load.until_answers_from("west", Instant::now(), MIN_ANSWERS).await?;
    stop_load(load).await.map(drop)
}

pub async fn a_gateway_wakes_a_warm_standby_with_the_control_plane_dead(fleet: &mut Fleet) -> Result<()> {
    let example = in_two_members()?
        .with("placement.standby.capacityPercent", json!(0))
        .with("traffic.hold", json!("2m"));
    let load = example.deploy_under_load(fleet).await?;
    fleet.until_gateway_has_saved("TIER_ASLEEP").await?;
    let west = &fleet.members["west"];
    let ready = SocketAddr::new(agent_pods(west).await?[0], 8081);
    until_ready_says(ready, ["503 not serving", "503 not active"]).await?;

    fleet.control_plane.kill().await?;
    fleet.member("east")?.kill().await?;
    load.until_answers_from("west", Instant::now(), MIN_ANSWERS).await?;
    until_ready_says(ready, ["200 ready", "503 not active"]).await?;

    // What the control plane has stored still says capacity 0.
    let replica = async |fleet: &Fleet| {
        fleet.members["west"]
            .run_in("worker", "pgrep -f ^ray::ServeReplica")
            .await
    };
    let woken = replica(fleet).await?;
    fleet.control_plane.start().await?;
    until_ready_says(ready, ["200 ready"; 2]).await?;
    load.until_answers_from("west", Instant::now(), MIN_ANSWERS).await?;
    assert_eq!(replica(fleet).await?, woken);
    stop_load(load).await.map(drop)
}

/// The manual's own configuration, with the lab's addresses.
async fn haproxy_config(fleet: &Fleet, frontend: SocketAddr) -> Result<String> {
    let manual = fs::read_to_string(repository().join("docs/traffic.md"))?;
    let block = manual
        .split("```")
        .find_map(|block| block.strip_prefix("haproxy"))
        .context("the manual has none")?;
    let mut config = block.replace("bind :8080", &format!("bind {frontend}"));
    for member in ["east", "west"].map(|name| &fleet.members[name]) {
        let (serve, ready) = (
            node_port(member, "fleet-svc", "serve").await?,
            agent_port(member, "ready").await?,
        );
        let example = format!("{}.example.com:30800 port 30081", member.name);
        config = config.replace(&example, &format!("{serve} port {}", ready.port()));
    }
    Ok(config)
}

pub async fn haproxy_follows_the_agents_also_with_the_control_plane_dead(fleet: &mut Fleet) -> Result<()> {
    for name in ["east", "west"] {
        fleet.member(name)?.set_exposure(Exposure::Plain).await?;
    }
    in_two_members()?.deploy(fleet).await?;
    let frontend = SocketAddr::from((HUB, 9080));
    let _haproxy = fleet.lab.start_haproxy(&haproxy_config(fleet, frontend).await?)?;
    let pod = async |member: &Member| anyhow::Ok(ask_directly(member).await?.pod);
    let (east, west) = (&fleet.members["east"], &fleet.members["west"]);
    let (east_pod, west_pod) = (pod(east).await?, pod(west).await?);
    let until_only = async |pod: &str| {
        until(
            &format!("HAProxy sends all to {pod}"),
            RAY_TIMEOUT_SECONDS,
            async || {
                for id in 0..10 {
                    ensure!(ask(frontend, HOST, id, Duration::ZERO).await?.pod == pod, "it does not");
                }
                Ok(())
            },
        )
        .await
    };
    until_only(&east_pod).await?;

    // Also on a replica that does not lead.
    west.kubectl(&[
        "scale",
        "--namespace=rayfleet",
        "deployment/rayfleet-agent",
        "--replicas=2",
    ])
    .await?;
    west.kubectl(&["rollout", "status", "--namespace=rayfleet", "deployment/rayfleet-agent"])
        .await?;
    let addresses = agent_pods(west).await?;
    assert_eq!(addresses.len(), 2);
    for address in addresses {
        until_ready_says(format!("{address}:8081").parse()?, ["200 ready", "503 not active"]).await?;
    }
    west.kubectl(&[
        "scale",
        "--namespace=rayfleet",
        "deployment/rayfleet-agent",
        "--replicas=1",
    ])
    .await?;
    assert!(
        get(agent_port(east, "ready").await?, "/ready/default/other")
            .await?
            .starts_with("404")
    );

    fleet.rayfleet(&["failover", NAME]).await?;
    until_only(&west_pod).await?;
    fleet.rayfleet(&["failback", NAME]).await?;
    until_only(&east_pod).await?;

    fleet.control_plane.kill().await?;
    fleet.member("east")?.kill().await?;
    let killed = Instant::now();
    until_only(&west_pod).await?;
    print!("[it had moved after {:.1} s] ", killed.elapsed().as_secs_f64());

    // Deleted, it drains: for as long as `minDrain` says, it still serves but is not ready.
    fleet.control_plane.start().await?;
    in_two_members()?
        .with("traffic.minDrain", json!("10s"))
        .apply(fleet)
        .await?;
    fleet.rayfleet(&["delete", "service", NAME]).await?;
    until_ready_says(agent_port(&fleet.members["west"], "ready").await?, ["503 draining"; 2]).await?;
    assert_eq!(pod(&fleet.members["west"]).await?, west_pod);
    Ok(())
}
