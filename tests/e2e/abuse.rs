//! A viewer, an editor and a stranger do their worst while a member dies.

use std::{
    fs,
    sync::atomic::{AtomicUsize, Ordering},
};

use anyhow::{Result, ensure};
use futures::future::{join_all, try_join_all};
use rayfleet_lab::{Fleet, until};
use rayfleet_proto::{
    ApplyServicesRequest, ListServicesRequest, MAX_MESSAGE_BYTES, Manifest, WhatIfRequest,
    fleet_api_client::FleetApiClient,
};
use rayfleet_startup::{config, connect::Bearer};
use serde_json::json;
use tokio::{net::TcpStream, time::Instant};
use tokio_util::task::AbortOnDropHandle;
use tonic::{service::interceptor::InterceptedService, transport::Channel};

use crate::support::example::{Example, NAME, stop_load};

const MEMORY_CAP_MIB: f64 = 1024.0;
/// More than the control plane keeps.
const IDLE_CONNECTIONS: usize = 5000;
/// More than one caller may have.
const CALLS_AT_ONCE: usize = 48;

type Client = FleetApiClient<InterceptedService<Channel, Bearer>>;

static ANSWERS: AtomicUsize = AtomicUsize::new(0);

async fn client(fleet: &Fleet, role: &str) -> Result<Client> {
    let token = fleet.api_token(role, role, "dev").await?;
    let channel = config::read(&fleet.admin_config())?.public().connect().await?;
    let client = FleetApiClient::with_interceptor(channel, Bearer::new(Some(&token))?);
    Ok(client.max_decoding_message_size(MAX_MESSAGE_BYTES))
}

fn apply_request(text: String, dry_run: bool) -> ApplyServicesRequest {
    ApplyServicesRequest {
        manifests: vec![Manifest {
            name: "worst.yaml".to_owned(),
            text,
        }],
        namespace: "dev".to_owned(),
        dry_run,
        ..ApplyServicesRequest::default()
    }
}

/// As many services as one apply may have. No member fits them, so they take no CPU from Ray.
fn many_services(priority: usize) -> Result<String> {
    let example = Example::read()?
        .with("placement.memberSelector.matchLabels", json!({"no": "where"}))
        .with("placement.priority", json!(priority));
    let services =
        (0..1000).map(|number| format!("---\n{}\n", example.clone().named(&format!("s{number}")).as_object()));
    Ok(services
        .collect::<String>()
        .replace(r#""namespace":"default""#, r#""namespace":"dev""#))
}

fn alias_bomb() -> String {
    let levels = (1..12).map(|level| format!("a{level}: &a{level} [{}]\n", format!("*a{},", level - 1).repeat(9)));
    format!("a0: &a0 [x]\n{}", levels.collect::<String>())
}

async fn edit(client: Client, requests: &[ApplyServicesRequest], first: usize) {
    for request in requests.iter().cycle().skip(first) {
        let _ = client.clone().apply_services(request.clone()).await;
        ANSWERS.fetch_add(1, Ordering::Relaxed);
    }
}

async fn view(mut client: Client) {
    loop {
        let lose = vec!["east".to_owned(); 1000];
        let _ = client.what_if(WhatIfRequest { lose }).await;
        let _ = client.list_services(ListServicesRequest::default()).await;
        ANSWERS.fetch_add(1, Ordering::Relaxed);
    }
}

pub async fn a_dead_member_is_replaced_while_tenants_do_their_worst(fleet: &mut Fleet) -> Result<()> {
    fleet.add_members(&["east", "west"]).await?;
    let load = Example::read()?.deploy_under_load(fleet).await?;
    let (mut editor, viewer) = (client(fleet, "editor").await?, client(fleet, "viewer").await?);
    editor.apply_services(apply_request(many_services(0)?, false)).await?;
    let requests = [
        apply_request(many_services(1000)?, false),
        apply_request(many_services(1001)?, true),
        apply_request(alias_bomb(), false),
        apply_request(many_services(1002)?, false),
    ];
    let address = fleet.control_plane.address;
    let mut strangers = Vec::new();
    for _ in 0..IDLE_CONNECTIONS / 50 {
        strangers.extend(try_join_all([(); 50].map(|()| TcpStream::connect(address))).await?);
    }
    let _abuse = AbortOnDropHandle::new(tokio::spawn(async move {
        let edits = join_all((0..CALLS_AT_ONCE).map(|number| edit(editor.clone(), &requests, number)));
        let views = join_all((0..CALLS_AT_ONCE).map(|_| view(viewer.clone())));
        tokio::join!(edits, views);
    }));
    until("the tenants are under way", 120, async || {
        ensure!(ANSWERS.load(Ordering::Relaxed) > CALLS_AT_ONCE);
        Ok(())
    })
    .await?;

    let log_length = fs::read_to_string(&fleet.control_plane.log)?.len();
    let killed = Instant::now();
    fleet.member("east")?.kill().await?;
    fleet
        .until_copies(NAME, &["east standby Lost 0%", "west active Serving 100%"])
        .await?;
    let peak = fleet.control_plane.usage()?.peak_mib()?;
    print!(
        "[replaced after {:.1} s, with at most {peak:.0} MiB] ",
        killed.elapsed().as_secs_f64()
    );
    let log = fs::read_to_string(&fleet.control_plane.log)?;
    assert!(!log[log_length..].contains("fresh grace period"));
    assert!(peak < MEMORY_CAP_MIB);
    fleet.rayfleet(&["status"]).await?;
    stop_load(load).await.map(drop)
}
