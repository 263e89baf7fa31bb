//! Joining, renewing and revoking, and what a member can and cannot do.

use std::{fs, net::SocketAddr};

use anyhow::{Context, Result, ensure};
use rayfleet_lab::{Fleet, HUB, Member, Run, holds_for, until, write_certificates};
use rayfleet_startup::{
    config,
    join::{self, Identity, Role},
    token::JoinToken,
};
use serde_json::json;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, copy_bidirectional},
    net::{TcpListener, TcpStream},
    task::JoinSet,
};

use crate::support::{
    example::{Example, NAME},
    failure,
    join::{MemoryStore, join_with},
    objects::{Objects, with_light_member},
};

const SECRET: &str = "secret/rayfleet-agent-identity";

async fn saved_identity(member: &Member) -> Result<Identity> {
    let template = r#"--template={{index .data "identity.json" | base64decode}}"#;
    join::decode(member.kubectl(&["get", SECRET, template]).await?.as_bytes()).context("it has not joined")
}

pub async fn a_token_admits_only_whom_it_was_made_for(fleet: &mut Fleet) -> Result<()> {
    let refusal = async |token: &str, role| failure(join_with(&MemoryStore::default(), token, role, "a").await);
    let token = fleet
        .rayfleet(&["token", "create", "--member", "east", "--label", "tier=gpu"])
        .await?;
    let guessed = JoinToken {
        secret: "0".repeat(64),
        ..token.parse()?
    }
    .reveal();
    assert!(refusal(&guessed, Role::Member).await.contains("unknown or has expired"));
    assert!(refusal(&token, Role::Gateway).await.contains("is for a member"));
    assert!(refusal(&token, Role::Admin).await.contains("must be member or gateway"));

    let store = MemoryStore::default();
    join_with(&store, &token, Role::Member, "a").await?;
    assert!(refusal(&token, Role::Member).await.contains("already joined"));
    // As if it had been killed between joining and saving its certificate.
    store.forget_last_save();
    let first = join_with(&store, &token, Role::Member, "a").await?;
    assert_eq!(
        (&*first.name, &fleet.json(&["get", "members", "east"]).await?["labels"]),
        ("east", &json!({"tier": "gpu"}))
    );

    let again = fleet.rayfleet(&["token", "create", "--member", "east"]).await?;
    join_with(&MemoryStore::default(), &again, Role::Member, "a").await?;
    assert_eq!(
        fleet.json(&["get", "members", "east"]).await?["labels"],
        json!({"tier": "gpu"})
    );
    assert!(failure(first.credentials.renewed().await).contains("not trusted"));
    store.forget_last_save();
    assert!(failure(join_with(&store, &token, Role::Member, "a").await).contains("revoked"));

    let brief = fleet
        .rayfleet(&["token", "create", "--gateway", "edge", "--ttl", "1ms"])
        .await?;
    assert!(refusal(&brief, Role::Gateway).await.contains("expired"));
    let secret = token.parse::<JoinToken>()?.secret;
    for file in [
        fleet.control_plane.data_dir.join("store.redb"),
        fleet.control_plane.log.clone(),
    ] {
        assert!(!String::from_utf8_lossy(&fs::read(file)?).contains(&secret));
    }

    let mut api = rayfleet_proto::join_api_client::JoinApiClient::new(first.credentials.public().connect().await?);
    for _ in 0..20 {
        api.join(rayfleet_proto::JoinRequest::default())
            .await
            .err()
            .context("it joined")?;
    }
    let limited = api
        .join(rayfleet_proto::JoinRequest::default())
        .await
        .err()
        .context("it joined")?;
    assert_eq!(limited.code(), tonic::Code::ResourceExhausted);
    let token = fleet
        .rayfleet(&["token", "create", "--gateway=behind-the-same-address"])
        .await?;
    join_with(&MemoryStore::default(), &token, Role::Gateway, "").await?;
    Ok(())
}

pub async fn a_name_belongs_to_one_cluster_until_an_admin_resets_it(fleet: &mut Fleet) -> Result<()> {
    with_light_member(fleet).await?;
    let mut twin = Member::start_light(&fleet.lab, "twin").await?;
    let data = fleet.members["east"].get(SECRET).await?["data"].take();
    twin.apply(
        &json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "rayfleet-agent-identity"}, "data": data}),
    )
    .await?;
    twin.start_agent(None).await?;
    twin.until_agent_logs("is another cluster").await?;

    twin.stop_agent().await?;
    twin.kubectl(&["delete", SECRET]).await?;
    let token = fleet
        .rayfleet(&["token", "create", "--member", "east", "--address-range=192.0.2.0/24"])
        .await?;
    twin.resume_agent(&["--join", token.trim(), "--allow-namespace=default,kube-*"])
        .await?;
    until("its join has been refused", 60, async || {
        let refused = fleet.refusals().await?;
        ensure!(refused.contains("than its member is bound to"), "{refused}");
        Ok(())
    })
    .await?;
    assert!(failure(saved_identity(&twin).await).contains("it has not joined"));

    fleet.rayfleet(&["reset", "member", "east"]).await?;
    fleet.members["east"]
        .until_agent_logs("the caller has been revoked")
        .await?;
    fleet.members["east"]
        .until_agent_logs("this key is not trusted")
        .await?;
    Example::read()?.apply(fleet).await?;
    twin.until_count("rayservices", 1).await?;
    assert!(fleet.members["east"].list("rayservices").await?.is_empty());

    let is_refused = |it: &rayfleet_proto::CopyStatus| it.conditions.iter().any(|it| it.reason == "AddressRefused");
    let status = fleet
        .until_status(NAME, "its address is refused", |status| {
            status.copies.iter().any(is_refused)
        })
        .await?;
    assert_eq!(status.copies[0].address, "");
    for namespace in ["kube-system", "ml"] {
        fleet
            .apply_with(&[Example::read()?.service], &["-n", namespace])
            .await?;
        assert_eq!(
            fleet.json(&["explain", NAME, "-n", namespace]).await?["members"][0]["reason"],
            "NamespaceRefused"
        );
    }
    Ok(())
}

async fn until_both_have_saved(fleet: &Fleet, what: &str, test: impl Fn(&Identity) -> bool) -> Result<()> {
    until(
        &format!("the agent and the gateway have saved {what}"),
        60,
        async || {
            let gateway =
                join::decode(&fs::read(fleet.gateway.data_dir.join("identity.json"))?).context("no identity")?;
            ensure!(
                test(&saved_identity(&fleet.members["east"]).await?) && test(&gateway),
                "they have not"
            );
            Ok(())
        },
    )
    .await
}

pub async fn certificates_are_renewed_and_the_ca_is_replaced_without_a_restart(fleet: &mut Fleet) -> Result<()> {
    fleet.control_plane.kill().await?;
    fleet.control_plane.flags.push("--certificate-lifetime=6s".into());
    fleet.start_control_planes().await?;
    with_light_member(fleet).await?;
    let first = saved_identity(&fleet.members["east"]).await?.credentials;
    until_both_have_saved(fleet, "a new certificate", |it| {
        it.credentials.certificate != first.certificate
    })
    .await?;

    fleet.member("east")?.stop_agent().await?;
    let last = saved_identity(&fleet.members["east"]).await?.credentials;
    until("its certificate has expired", 30, async || {
        drop(last.connect().await);
        ensure!(fleet.refusals().await?.contains("has expired"), "it has not");
        Ok(())
    })
    .await?;
    fleet.member("east")?.resume_agent(&[]).await?;
    fleet.until_member_is("east", "Ready").await?;

    let (folder, stale) = (fleet.path("own-ca"), config::read(&fleet.admin_config())?);
    write_certificates(&folder, &["anything"])?;
    let rotate = async |name: &str| {
        let files = [format!("--cert={name}.crt"), format!("--key={name}.key")];
        fleet
            .cli()
            .current_dir(&folder)
            .args(["ca", "rotate", "--overlap=15s"])
            .args(files)
            .run()
            .await
    };
    assert!(failure(rotate("tls").await).contains("not a CA's"));
    let mut openssl = fleet.lab.command("openssl");
    openssl.current_dir(&folder).args([
        "req",
        "-x509",
        "-nodes",
        "-subj",
        "/DC=com/DC=example",
        "-keyout",
        "odd.key",
    ]);
    openssl.args(["-out", "odd.crt"]).run().await?;
    assert!(failure(rotate("odd").await).contains("would not be accepted"));
    rotate("ca").await?;
    let own = fs::read_to_string(folder.join("ca.crt"))?;
    until_both_have_saved(fleet, "both CAs", |it| {
        it.credentials.authority == stale.authority.clone() + &own
    })
    .await?;
    let token = fleet
        .rayfleet(&["token", "create", "--user=new", "--role=admin"])
        .await?;
    let with_token = async || {
        fleet
            .lab
            .command("rayfleet")
            .env("RAYFLEET_TOKEN", token.trim())
            .args(["get", "members"])
            .run()
            .await
    };
    with_token().await?;
    let copied = fleet.path("copied.yaml");
    config::write(&copied, stale.clone())?;
    fleet
        .cli()
        .args(["credentials", "--renew", "--config"])
        .arg(&copied)
        .run()
        .await?;

    until_both_have_saved(fleet, "only the new CA", |it| it.credentials.authority == own).await?;
    with_token().await?;
    fleet
        .cli()
        .args(["get", "members", "--config"])
        .arg(&copied)
        .run()
        .await?;
    assert!(failure(stale.connect().await).contains("cannot authenticate the control plane"));
    fleet.leader().await?;
    fleet.until_member_is("east", "Ready").await?;

    // The new CA has ended every session, and this is about one that is open.
    until("the gateway is back", 30, async || {
        let gateways = fleet.json(&["get", "gateways"]).await?;
        ensure!(gateways["items"][0]["state"] == "Ready", "{gateways}");
        Ok(())
    })
    .await?;
    fleet.rayfleet(&["revoke", "gateway/edge"]).await?;
    fleet.gateway.until_logged("the caller has been revoked").await?;
    fleet.rayfleet(&["revoke", "member/east"]).await?;
    fleet.until_member_is("east", "Silent").await?;
    // Long enough for several attempts to reconnect, which are up to 2 s apart.
    holds_for("it cannot come back", 7, async || {
        ensure!(
            fleet.json(&["get", "members", "east"]).await?["state"] == "Silent",
            "it has"
        );
        Ok(())
    })
    .await?;
    assert!(fleet.refusals().await?.contains("its key is not trusted"));
    Ok(())
}

/// An HTTP proxy that connects every tunnel to `target`, whatever was asked for.
async fn serve_proxy(listener: TcpListener, target: SocketAddr) -> Result<()> {
    let mut tunnels = JoinSet::new();
    loop {
        let mut client = BufReader::new(listener.accept().await?.0);
        tunnels.spawn(async move {
            let mut head = String::new();
            while client.read_line(&mut head).await? > 2 {}
            ensure!(head.starts_with("CONNECT fleet.invalid:7443 "), "{head}");
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
            Ok(copy_bidirectional(&mut client, &mut TcpStream::connect(target).await?).await?)
        });
    }
}

pub async fn the_control_plane_can_move_and_be_reached_through_a_proxy(fleet: &mut Fleet) -> Result<()> {
    with_light_member(fleet).await?;
    let (old, new) = (fleet.control_plane.address, SocketAddr::from((HUB, 9443)));
    fleet.control_plane.kill().await?;
    fleet.control_plane.flags = vec![format!("--advertise={new},{old}")];
    fleet.start_control_planes().await?;
    until_both_have_saved(fleet, "the new address", |it| it.credentials.addresses.len() == 2).await?;
    fleet.control_plane.kill().await?;
    (fleet.control_plane.address, fleet.control_plane.flags) = (new, Vec::new());
    fleet.start_control_planes().await?;
    until_both_have_saved(fleet, "only that", |it| it.credentials.addresses == [new.to_string()]).await?;
    fleet.until_member_is("east", "Ready").await?;

    // Now without a warning, to where the agent can find it only through the proxy.
    fleet.member("east")?.stop_agent().await?;
    fleet.control_plane.kill().await?;
    fleet.control_plane.address = old;
    fleet.start_control_planes().await?;
    let (listener, mut tasks, east) = (
        TcpListener::bind((HUB, 0)).await?,
        JoinSet::new(),
        &fleet.members["east"],
    );
    let mut agent = east.command("rayfleet-agent");
    agent
        .env("HTTPS_PROXY", format!("http://{}", listener.local_addr()?))
        .env("NO_PROXY", east.address.to_string());
    tasks.spawn(serve_proxy(listener, old));
    let _agent = agent
        .args(["--replica-name=agent", "--control-plane=fleet.invalid:7443"])
        .start(&fleet.path("agent.log"))?;
    fleet.until_member_is("east", "Ready").await
}
