//! Members that are reached through a load balancer, or through an ingress controller of their own.

use anyhow::Result;
use rayfleet_lab::{Fleet, HUB, LoadBalancer};
use serde_json::json;
use tokio::time::Instant;

use crate::support::example::{AT_REST, MIN_ANSWERS, NAME, in_two_members, load_on_east, stop_load};

const TRAEFIK_PORT: u16 = 9083;
const IN_WEST: &str = "word-count.default.west.test";

pub async fn a_slow_one_that_changes_its_address_and_an_ingress_controller_fail_no_request(
    fleet: &mut Fleet,
) -> Result<()> {
    let template = format!("http://{{name}}.{{namespace}}.west.test:{TRAEFIK_PORT}");
    fleet
        .member("east")?
        .expose_by(json!({"nodeAddress": "", "loadBalancer": true}))
        .await?;
    fleet
        .member("west")?
        .expose_by(json!({"nodeAddress": "", "urlTemplate": template}))
        .await?;
    let (lab, east, west) = (fleet.lab.clone(), &fleet.members["east"], &fleet.members["west"]);
    let _traefik = lab.start_traefik(west, "kubernetesingress", TRAEFIK_PORT)?;
    let backend = json!({"service": {"name": format!("{NAME}-fleet-svc"), "port": {"name": "serve"}}});
    let rule = json!({"host": IN_WEST, "http": {"paths": [{"path": "/", "pathType": "Prefix", "backend": backend}]}});
    let ingress = json!({"apiVersion": "networking.k8s.io/v1", "kind": "Ingress", "metadata": {"name": NAME}, "spec": {"rules": [rule]}});
    west.apply(&ingress).await?;

    in_two_members()?.apply(fleet).await?;
    let mut balancer = LoadBalancer::provision(&lab, east, "rayfleet-ingress").await?;
    lab.set_host_names(&[(&balancer.host, balancer.address), (IN_WEST, HUB)])
        .await?;
    fleet.until_copies(NAME, &AT_REST).await?;
    let load = load_on_east(fleet).await?;

    let old = balancer.change_address().await?;
    lab.set_host_names(&[(&balancer.host, balancer.address), (IN_WEST, HUB)])
        .await?;
    drop(old);
    load.until_answers_from("east", Instant::now(), MIN_ANSWERS).await?;

    fleet.member("east")?.kill().await?;
    load.until_answers_from("west", Instant::now(), MIN_ANSWERS).await?;
    stop_load(load).await?;
    fleet.members["west"]
        .kubectl(&["delete", "ingress", NAME])
        .await
        .map(drop)
}
