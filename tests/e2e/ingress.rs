//! The member ingress: who gets in, what can be seen on the way, and what it outlasts.

use std::{fs, net::SocketAddr, time::Duration};

use anyhow::{Context, Result, ensure};
use rayfleet_lab::{Exposure, Fleet, Load, Member, Run, Server, ask, get, holds_for, until};
use rayfleet_link::{LinkSet, Port, Target, Trust};
use rayfleet_startup::{
    config,
    join::{self, Role},
    tls::Credentials,
};
use serde_json::json;
use tokio::{net::TcpStream, time::Instant};

use crate::support::{
    example::{AT_REST, Example, HOST, MIN_ANSWERS, NAME, ask_directly, in_two_members, load_on_east, stop_load},
    failure,
    join::{MemoryStore, join_with},
};

const INGRESS: &str = "deployment/rayfleet-ingress";
/// It is in every request and in every answer.
const CLEAR_TEXT: &[u8] = b"content-length";

fn has_clear_text(capture: &[u8]) -> bool {
    capture
        .windows(CLEAR_TEXT.len())
        .any(|bytes| bytes.eq_ignore_ascii_case(CLEAR_TEXT))
}

async fn fail_over_with_no_way_in(fleet: &mut Fleet, example: Example) -> Result<()> {
    for name in ["east", "west"] {
        let member = fleet.member(name)?;
        member.set_exposure(Exposure::Tunnel).await?;
        member.drop_inbound_connections().await?;
    }
    let load = example.deploy_under_load(fleet).await?;
    fleet.until_gateway_has_saved("tunnel://west").await?;
    load.until_answers_from("east", Instant::now(), MIN_ANSWERS).await?;
    fleet.member("east")?.kill().await?;
    load.until_answers_from("west", Instant::now(), MIN_ANSWERS).await?;
    fleet
        .until_status(NAME, "west is active", |it| {
            it.copy("west").is_some_and(|copy| copy.role == "active")
        })
        .await?;
    stop_load(load).await.map(drop)
}

pub async fn members_with_no_way_in_fail_over_to_a_hot_standby(fleet: &mut Fleet) -> Result<()> {
    fail_over_with_no_way_in(fleet, in_two_members()?).await
}

pub async fn members_with_no_way_in_fail_over_to_a_warm_standby(fleet: &mut Fleet) -> Result<()> {
    let example = in_two_members()?
        .with("placement.standby.capacityPercent", json!(0))
        .with("traffic.hold", json!("2m"));
    fail_over_with_no_way_in(fleet, example).await
}

/// It changes when the control plane moves any traffic.
/// A failover's report does not count, since it comes some seconds after the traffic has moved.
async fn latest_event(fleet: &Fleet) -> Result<String> {
    let table = fleet.rayfleet(&["events", NAME, "--limit=5"]).await?;
    let rows = table.lines().skip(1).filter(|row| !row.contains("FailoverEnded"));
    let unpadded = rows.map(|row| Vec::from_iter(row.split_whitespace()).join(" "));
    Ok(unpadded.last().expect("a service has events"))
}

async fn ingress_address(member: &Member) -> Result<SocketAddr> {
    let port = "--output=jsonpath={.spec.ports[0].nodePort}";
    let port = member
        .kubectl(&["get", "--namespace=rayfleet", "service/rayfleet-ingress", port])
        .await?;
    Ok((member.address, port.parse()?).into())
}

/// Opens a connection to the example's copy, as a gateway does.
async fn reach_copy(ingress: SocketAddr, credentials: &Credentials) -> Result<()> {
    let trust = Trust::new(Role::Member);
    trust.set_credentials(credentials)?;
    let session = trust.connect(TcpStream::connect(ingress).await?, "ingress").await?;
    let links = LinkSet::new(Duration::ZERO);
    drop(links.add(session).await?);
    let target = Target::Copy {
        namespace: "default".to_owned(),
        name: NAME.to_owned(),
        port: Port::Http,
    };
    links.links().await?[0].open(&target).await?;
    Ok(())
}

fn saved_credentials(gateway: &Server) -> Result<Credentials> {
    let identity = join::decode(&fs::read(gateway.data_dir.join("identity.json"))?);
    Ok(identity.context("it has not joined")?.credentials)
}

async fn only_the_fleets_gateways_get_in(fleet: &Fleet) -> Result<()> {
    let ingress = ingress_address(&fleet.members["west"]).await?;
    let token = fleet.rayfleet(&["token", "create", "--gateway=stolen"]).await?;
    let stolen = join_with(&MemoryStore::default(), &token, Role::Gateway, "")
        .await?
        .credentials;
    reach_copy(ingress, &stolen).await?;
    fleet.rayfleet(&["revoke", "gateway/stolen"]).await?;
    until("both replicas refuse the revoked gateway", 30, async || {
        for _ in 0..10 {
            ensure!(reach_copy(ingress, &stolen).await.is_err(), "one does not");
        }
        Ok(())
    })
    .await?;
    assert!(failure(reach_copy(ingress, &stolen).await).contains("CertificateRevoked"));

    let other_fleet = Fleet::start(&fleet.lab).await?;
    let foreign = Credentials {
        authority: stolen.authority,
        ..saved_credentials(&other_fleet.gateway)?
    };
    assert!(failure(reach_copy(ingress, &foreign).await).contains("UnknownCA"));
    assert!(failure(reach_copy(ingress, &config::read(&fleet.admin_config())?).await).contains("alert"));
    assert!(get(ingress, "/").await.is_err());
    let mut stranger = fleet.lab.command("curl");
    stranger.args(["--silent", "--show-error", "--insecure", &format!("https://{ingress}/")]);
    assert!(stranger.run().await.is_err());
    Ok(())
}

async fn nothing_passes_in_the_clear(fleet: &Fleet, load: &Load) -> Result<()> {
    for name in ["east", "west"] {
        let member = &fleet.members[name];
        let file = fleet.path(&format!("{name}.capture"));
        let _capture = member.capture(&file).await?;
        load.until_answers_from(name, Instant::now(), MIN_ANSWERS).await?;
        let seen = fs::read(&file)?;
        assert!(
            seen.len() > MIN_ANSWERS * 200 && !has_clear_text(&seen),
            "{} bytes",
            seen.len()
        );
        // The capture would have shown it.
        ask_directly(member).await?;
        until("a plain request shows", 10, async || {
            ensure!(has_clear_text(&fs::read(&file)?), "it does not");
            Ok(())
        })
        .await?;
    }
    Ok(())
}

/// `east` dials the gateway, and `west` has a node port.
pub async fn it_lets_in_only_gateways_shows_no_prompt_and_restarts_without_a_failed_request(
    fleet: &mut Fleet,
) -> Result<()> {
    let example = in_two_members()?
        .without_standby()
        .with("placement.weights", json!({"east": 1, "west": 1}))
        .with("placement.active", json!(2));
    example.deploy(fleet).await?;
    let load = Load::light(fleet.gateway.address, HOST);
    nothing_passes_in_the_clear(fleet, &load).await?;
    only_the_fleets_gateways_get_in(fleet).await?;
    let before = latest_event(fleet).await?;
    for name in ["east", "west"] {
        let member = &fleet.members[name];
        member.crash_agent().await?;
        member.crash_ingress(1).await?;
        load.until_answers_from(name, Instant::now(), MIN_ANSWERS).await?;
        let mark = json!({"podAnnotations": {"upgraded": rand::random::<u32>().to_string()}});
        member.helm("member-agent", mark).await?;
    }
    for name in ["east", "west"] {
        let member = &fleet.members[name];
        member.until_rolled_out(INGRESS).await?;
        until("the old pods have drained", 120, async || {
            let pods = member
                .kubectl(&["get", "pods", "--namespace=rayfleet", "--output=name"])
                .await?;
            ensure!(pods.lines().count() == 3, "{pods}");
            Ok(())
        })
        .await?;
        load.until_answers_from(name, Instant::now(), MIN_ANSWERS).await?;
    }
    assert_eq!(latest_event(fleet).await?, before);
    stop_load(load).await.map(drop)
}

pub async fn a_member_leaves_plain_exposure_without_moving_its_traffic(fleet: &mut Fleet) -> Result<()> {
    fleet.member("east")?.set_exposure(Exposure::Plain).await?;
    in_two_members()?.deploy(fleet).await?;
    fleet.until_copies(NAME, &AT_REST).await?;
    assert!(fleet.status(NAME).await?.copies[0].address.starts_with("http://"));
    let load = load_on_east(fleet).await?;
    let before = latest_event(fleet).await?;
    let long = tokio::spawn(ask(fleet.gateway.address, HOST, 0, Duration::from_secs(30)));
    fleet.member("east")?.set_exposure(Exposure::Tunnel).await?;
    fleet.until_no_copy_is_exposed(NAME).await?;
    let long = long.await??;
    assert!(long.member == "east" && !long.was_repeated);
    load.until_answers_from("east", Instant::now(), MIN_ANSWERS).await?;
    assert_eq!(latest_event(fleet).await?, before);
    stop_load(load).await.map(drop)
}

pub async fn it_restarts_and_serves_with_expired_certificates_and_no_control_plane_agent_or_api(
    fleet: &mut Fleet,
) -> Result<()> {
    fleet.control_plane.kill().await?;
    fleet.control_plane.flags.push("--certificate-lifetime=15s".into());
    fleet.start_control_planes().await?;
    // The gateway's first certificate has the usual lifetime.
    fleet.gateway.stop().await?;
    fs::remove_dir_all(&fleet.gateway.data_dir)?;
    fleet.gateway.start().await?;
    fleet.add_members(&["east", "west"]).await?;
    let example = Example::read()?.without_standby().with("placement.active", json!(2));
    example.deploy(fleet).await?;
    fleet.until_gateway_has_saved("ingress://").await?;
    fleet.until_gateway_has_saved("tunnel://").await?;
    let load = Load::light(fleet.gateway.address, HOST);

    fleet.control_plane.kill().await?;
    for member in fleet.members.values_mut() {
        member.stop_agent().await?;
        member.cut_pods_off_from_api().await?;
    }
    holds_for("it serves while every certificate expires", 20, async || {
        load.with_report(|report| report.ensure_none_failed())
    })
    .await?;
    stop_load(load).await?;
    let (issued, lifetime) = saved_credentials(&fleet.gateway)?
        .validity()
        .context("no certificate")?;
    assert!(issued.elapsed()? > lifetime);

    fleet.gateway.kill().await?;
    for member in fleet.members.values() {
        member.crash_ingress(2).await?;
    }
    fleet.gateway.start().await?;
    let load = Load::light(fleet.gateway.address, HOST);
    for name in ["east", "west"] {
        load.until_answers_from(name, Instant::now(), MIN_ANSWERS).await?;
    }
    stop_load(load).await.map(drop)
}

/// The agent runs on the hub, and its member has only an API server.
pub async fn a_bare_agent_serves_the_ingress_itself_at_an_address_or_through_a_tunnel(fleet: &mut Fleet) -> Result<()> {
    fleet.gateway.takes_tunnels = true;
    let metrics = fleet.gateway.expose_metrics().await?;
    let (mut east, west) = tokio::try_join!(
        Member::start_light(&fleet.lab, "east"),
        Member::start_light(&fleet.lab, "west")
    )?;
    east.exposure = Exposure::Tunnel;
    fleet.join(vec![east, west]).await?;
    until("east has dialled the gateway", 30, async || {
        ensure!(rayfleet_lab::metric(metrics, "rayfleet_gateway_member_links", "east").await? == 2.0);
        Ok(())
    })
    .await?;
    assert_eq!(fleet.members["east"].list("services").await?.len(), 1);

    let west = &fleet.members["west"];
    let slice = until("west has published its ingress", 30, async || {
        west.get("endpointslice/rayfleet-ingress").await
    })
    .await?;
    assert_eq!(west.get("service/rayfleet-ingress").await?["spec"]["type"], "NodePort");
    let host = slice["endpoints"][0]["addresses"][0].as_str().context("no address")?;
    let ingress = format!("{host}:{}", slice["ports"][0]["port"]).parse()?;
    until("the gateway is let in, and finds no such copy", 30, async || {
        let refusal = failure(reach_copy(ingress, &saved_credentials(&fleet.gateway)?).await);
        ensure!(refusal == "connection refused", "{refusal}");
        Ok(())
    })
    .await
}
