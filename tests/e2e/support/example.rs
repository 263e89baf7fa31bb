//! The example application, and what the tests ask about it.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
pub use rayfleet_lab::example::{Example, HEAD, HOST, MIN_ANSWERS, NAME, WORKER_GROUPS, on_extra_node};
use rayfleet_lab::{Answer, Fleet, Load, Member, ask};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::objects::{active, name};

/// The copies of [`in_two_members`] while nothing is wrong.
pub const AT_REST: [&str; 2] = ["east active Serving 100%", "west standby Serving 0%"];

/// The example in `east` and `west`. A replacement that starts in a third member would only take the machine's time.
pub fn in_two_members() -> Result<Example> {
    let not_north = json!([{"key": "topology.kubernetes.io/region", "operator": "NotIn", "values": ["north"]}]);
    Ok(Example::read()?.with("placement.memberSelector.matchExpressions", not_north))
}

pub fn with_deployment(example: Example, settings: Value) -> Example {
    let mut deployment = settings;
    deployment["name"] = "WordCount".into();
    let application = json!({"name": NAME, "import_path": "word_count:app", "deployments": [deployment]});
    let config = json!({"logging_config": {"enable_access_log": false}, "applications": [application]});
    example.with("rayService.serveConfigV2", config.to_string().into())
}

pub async fn load_on_east(fleet: &Fleet) -> Result<Load> {
    let load = Load::light(fleet.gateway.address, HOST);
    load.until_answers_from("east", Instant::now(), MIN_ANSWERS).await?;
    Ok(load)
}

/// Stops the load and prints its report. Returns an error if any request failed.
pub async fn stop_load(load: Load) -> Result<rayfleet_lab::LoadReport> {
    let report = load.stop().await?;
    print!("[{report}] ");
    report.ensure_none_failed().map(|()| report)
}

/// The ids of a member's Ray pods and containers, which change if a pod is replaced or a container restarts.
pub async fn ray_pods(member: &Member) -> Result<Vec<String>> {
    let pods = member.list("pods").await?;
    ensure!(!pods.is_empty(), "{} has no pod", member.name);
    let ids = |pod: &Value| {
        let container = pod["status"]["containerStatuses"][0]["containerID"].as_str();
        let container = container.with_context(|| format!("the pod {} has not started", name(pod)))?;
        Ok(format!("{} {container}", pod["metadata"]["uid"]))
    };
    pods.iter().map(ids).collect()
}

/// The name of the example's active RayCluster in a member.
pub async fn active_cluster(member: &Member) -> Result<String> {
    let service = member.get(&format!("rayservice/{NAME}")).await?;
    ensure!(!active(&service).is_empty(), "{} has no active RayCluster", member.name);
    Ok(active(&service).to_owned())
}

/// The node port of one of the example's Services. `service` is the end of its name.
pub async fn node_port(member: &Member, service: &str, port: &str) -> Result<SocketAddr> {
    let service = member.get(&format!("service/{NAME}-{service}")).await?;
    let port = service["spec"]["ports"]
        .as_array()
        .into_iter()
        .flatten()
        .find(|it| it["name"] == port);
    Ok((
        member.address,
        port.and_then(|port| port["nodePort"].as_u64())
            .context("no node port")?
            .try_into()?,
    )
        .into())
}

/// Sends one request to a member's copy, without the gateway. The hub has a route to the pods, as no outsider would.
pub async fn ask_directly(member: &Member) -> Result<Answer> {
    let selector = format!("--selector=kubernetes.io/service-name={NAME}-fleet-svc");
    let ready = "--output=jsonpath={..endpoints[?(@.conditions.ready==true)].addresses[0]}";
    let pods = member.kubectl(&["get", "endpointslices", &selector, ready]).await?;
    let pod = pods.split_whitespace().next().context("no proxy is ready")?;
    ask((pod.parse::<IpAddr>()?, 8000).into(), HOST, 0, Duration::ZERO).await
}

/// Applies `count` small services, called `s0000` and on. Every tenth has the label `tier=gpu`.
pub async fn apply_many(fleet: &Fleet, count: usize) -> Result<()> {
    let example = Example::read()?;
    let services = (0..count).map(|index| {
        let mut service = example.clone().named(&format!("s{index:04}")).service;
        service["metadata"]["labels"] = json!({"tier": if index % 10 == 0 { "gpu" } else { "cpu" }});
        service
    });
    for batch in services.collect::<Vec<_>>().chunks(500) {
        fleet
            .apply(&[batch, std::slice::from_ref(&example.code)].concat())
            .await?;
    }
    Ok(())
}
