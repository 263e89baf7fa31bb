//! The control plane's API, as programs and the CLI see it.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Context, Result, ensure};
use futures::{future::join_all, stream};
use parking_lot::Mutex;
use rayfleet_lab::{Fleet, Run, until};
use rayfleet_proto::{
    agent_api_client::AgentApiClient, fleet_api_client::FleetApiClient, gateway_api_client::GatewayApiClient,
    watch_services_response::Event, *,
};
use rayfleet_startup::{
    config,
    join::{self, Identity, IdentityStore, Role},
    tls,
    token::JoinToken,
};
use serde_json::{Value, json};
use tonic::{Code, transport::Channel};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

use crate::example::{Example, NAME};

/// Keeps everything that was ever saved, oldest first.
#[derive(Default)]
struct Saves(Mutex<Vec<Vec<u8>>>);

impl IdentityStore for Saves {
    fn describe(&self) -> String {
        "memory".into()
    }

    async fn load(&self) -> Result<Option<Vec<u8>>> {
        Ok(self.0.lock().last().cloned())
    }

    async fn save(&self, contents: Vec<u8>) -> Result<()> {
        self.0.lock().push(contents);
        Ok(())
    }
}

async fn join_with(saves: &Saves, token: &str, role: Role) -> Result<Identity> {
    join::load_or_join(saves, Some(token), role).await?.context("no identity")
}

fn code<T>(result: Result<T, tonic::Status>) -> Code {
    result.map_or_else(|status| status.code(), |_| Code::Ok)
}

/// What the health, fleet, agent and gateway services say to this caller.
async fn answers(channel: Channel) -> [Code; 4] {
    [
        code(HealthClient::new(channel.clone()).check(HealthCheckRequest::default()).await),
        code(FleetApiClient::new(channel.clone()).list_members(ListMembersRequest {}).await),
        code(AgentApiClient::new(channel.clone()).session(stream::pending()).await),
        code(GatewayApiClient::new(channel).stream_routes(stream::pending()).await),
    ]
}

pub async fn each_service_is_open_only_to_its_role(fleet: &mut Fleet) -> Result<()> {
    use Code::{Ok as Open, PermissionDenied as Denied, Unauthenticated as Closed};
    let member_token = fleet.rayfleet(&["token", "create", "--member", "east"]).await?;
    let gateway_token = fleet.rayfleet(&["token", "create", "--gateway", "edge"]).await?;
    let JoinToken { addresses, authority_pin, .. } = member_token.parse()?;
    let member = join_with(&Saves::default(), &member_token, Role::Member).await?.credentials;
    let gateway = join_with(&Saves::default(), &gateway_token, Role::Gateway).await?.credentials;
    let admin = config::read(&fleet.admin_config())?;

    assert_eq!(answers(tls::connect_pinned(&addresses, &authority_pin).await?).await, [Open, Closed, Closed, Closed]);
    assert_eq!(answers(admin.connect().await?).await, [Open, Open, Denied, Denied]);
    assert_eq!(answers(member.connect().await?).await, [Open, Denied, Open, Denied]);
    assert_eq!(answers(gateway.connect().await?).await, [Open, Denied, Denied, Open]);

    let other_fleet = Fleet::start(&fleet.lab).await?;
    let foreign = config::read(&other_fleet.admin_config())?;
    assert!(tls::connect_pinned(&foreign.addresses, &authority_pin).await.is_err());
    // In TLS 1.3 a client hears that its certificate was refused only after the handshake.
    if let Ok(channel) = (tls::Credentials { addresses, authority: admin.authority, ..foreign }).connect().await {
        assert!(!answers(channel).await.contains(&Open));
    }
    Ok(())
}

pub async fn a_token_admits_only_whom_it_was_made_for(fleet: &mut Fleet) -> Result<()> {
    let refusal = async |token: &str, role| {
        join_with(&Saves::default(), token, role).await.err().map(|error| format!("{error:#}")).unwrap_or_default()
    };
    let token = fleet.rayfleet(&["token", "create", "--member", "east", "--label", "tier=gpu"]).await?;
    let guessed = JoinToken { secret: "0".repeat(64), ..token.parse()? }.reveal();
    assert!(refusal(&guessed, Role::Member).await.contains("unknown or has expired"));
    assert!(refusal(&token, Role::Gateway).await.contains("is for a member"));

    let saves = Saves::default();
    join_with(&saves, &token, Role::Member).await?;
    assert!(refusal(&token, Role::Member).await.contains("already joined"));
    // As if it had been killed between joining and saving its certificate.
    saves.0.lock().pop();
    let first = join_with(&saves, &token, Role::Member).await?;
    let shown: Value = serde_json::from_str(&fleet.rayfleet(&["get", "members", "east", "-o", "json"]).await?)?;
    assert_eq!((&*first.name, &shown["labels"]), ("east", &json!({"tier": "gpu"})));

    let again = fleet.rayfleet(&["token", "create", "--member", "east"]).await?;
    join_with(&Saves::default(), &again, Role::Member).await?;
    assert_eq!(answers(first.credentials.connect().await?).await[2], Code::PermissionDenied);

    let brief = fleet.rayfleet(&["token", "create", "--gateway", "edge", "--ttl", "1ms"]).await?;
    until("the token has expired", 10, async || {
        ensure!(refusal(&brief, Role::Gateway).await.contains("expired"), "it still works");
        Ok(())
    })
    .await?;

    let secret = token.parse::<JoinToken>()?.secret;
    for file in [fleet.control_plane.data_dir.join("store.redb"), fleet.control_plane.log.clone()] {
        assert!(!String::from_utf8_lossy(&std::fs::read(file)?).contains(&secret));
    }
    Ok(())
}

pub async fn acknowledged_writes_survive_kill_9(fleet: &mut Fleet) -> Result<()> {
    const WRITERS: usize = 4;
    const MOST_WRITES: usize = 2000;
    let example = Example::read()?;
    let acknowledged = Mutex::new(BTreeSet::new());
    for round in 1..=5 {
        let api = until("the control plane answers", 30, async || fleet.api().await).await?;
        let write = async |writer: usize| {
            for name in (0..MOST_WRITES).map(|index| format!("s{round}-{writer}-{index}")) {
                let text = example.clone().named(&name).service.to_string();
                let request = ApplyServicesRequest {
                    manifests: vec![Manifest { name: name.clone(), text }],
                    ..Default::default()
                };
                if api.clone().apply_services(request).await.is_err() {
                    break;
                }
                acknowledged.lock().insert(name);
            }
        };
        let enough = acknowledged.lock().len() + 10;
        let kill = async {
            until("some writes are acknowledged", 60, async || {
                (acknowledged.lock().len() >= enough).then_some(()).context("too few")
            })
            .await?;
            fleet.control_plane.kill().await
        };
        tokio::join!(join_all((0..WRITERS).map(write)), kill).1?;
        fleet.control_plane.start().await?;
    }
    let mut api = until("the control plane answers", 30, async || fleet.api().await)
        .await?
        .max_decoding_message_size(MAX_MESSAGE_BYTES);
    let services = api.list_services(ListServicesRequest::default()).await?.into_inner().services;
    let stored: BTreeSet<_> = services.into_iter().filter_map(|service| Some(service.metadata?.name)).collect();
    let lost: Vec<_> = acknowledged.lock().difference(&stored).cloned().collect();
    ensure!(lost.is_empty(), "these were acknowledged and lost: {lost:?}");
    Ok(())
}

pub async fn an_apply_is_all_or_nothing_and_a_watch_follows_it(fleet: &mut Fleet) -> Result<()> {
    let mut events = fleet.api().await?.watch_services(WatchServicesRequest::default()).await?.into_inner();
    let mut next_event = async || {
        tokio::time::timeout(Duration::from_secs(30), events.message())
            .await??
            .and_then(|it| it.event)
            .context("no event")
    };
    let get = async || {
        anyhow::Ok(serde_json::from_str::<Value>(&fleet.rayfleet(&["get", "services", NAME, "-o", "json"]).await?)?)
    };
    let example = Example::read()?.with("traffic.hosts", json!(["words.example.com"]));

    let invalid = example.clone().named("second").with("placement.active", json!(0)).service;
    let same_host = example.clone().named("second").service;
    for (second, cause) in [
        (invalid, "standard input: FleetService default/second: spec.placement.active: must be at least 1"),
        (same_host, "words.example.com already belongs to"),
    ] {
        let error = fleet.apply(&[example.service.clone(), second]).await.err().context("it was accepted")?.to_string();
        assert!(error.contains(cause), "{error}");
    }
    assert_eq!(fleet.rayfleet(&["get", "services", "-o", "json"]).await?, "{\n  \"items\": []\n}\n");

    assert_eq!(example.apply(fleet).await?, "default/word-count created\n");
    assert!(matches!(next_event().await?, Event::Changed(_)));
    let created = get().await?;
    assert_eq!(created["status"]["conditions"][1]["reason"], "NotEnoughMembers");
    assert_eq!(fleet.apply(std::slice::from_ref(&created)).await?, "default/word-count unchanged\n");

    let plain = example.with("rayService.excludeHeadPodFromServeSvc", json!(false)).as_ray_service();
    assert_eq!(fleet.apply(&[plain]).await?, "default/word-count configured\n");
    let mut expected = created["spec"].clone();
    expected["rayService"]["excludeHeadPodFromServeSvc"] = json!(false);
    let changed = get().await?;
    assert_eq!((&changed["spec"], &changed["metadata"]["generation"]), (&expected, &json!(2)));

    fleet.rayfleet(&["delete", "service", NAME, "--wait"]).await?;
    while next_event().await? != Event::Removed(ServiceRef::new("default", NAME)) {}
    assert!(get().await.is_err_and(|error| error.to_string().contains("there is no service default/word-count")));
    Ok(())
}

pub async fn grpcurl_lists_the_api_and_reads_global_status(fleet: &mut Fleet) -> Result<()> {
    Example::read()?.deploy(fleet).await?;
    let folder = fleet.control_plane.data_dir.with_file_name("credentials");
    fleet.cli().args(["credentials", "--out"]).arg(&folder).run().await?;
    let address = fleet.control_plane.address.to_string();
    let grpcurl = async |options: &[&str], what: &str| {
        fleet
            .lab
            .command("grpcurl")
            .current_dir(&folder)
            .arg("-cacert=ca.crt")
            .args(options)
            .args([&address, what])
            .run()
            .await
    };
    let admin = ["-cert=tls.crt", "-key=tls.key"];

    assert!(grpcurl(&[], "list").await.is_err_and(|error| error.to_string().contains("needs a client certificate")));
    let listed = grpcurl(&admin, "list").await?;
    for service in [
        "grpc.health.v1.Health",
        "rayfleet.v1.AgentApi",
        "rayfleet.v1.FleetApi",
        "rayfleet.v1.GatewayApi",
        "rayfleet.v1.JoinApi",
    ] {
        assert!(listed.lines().any(|line| line == service), "{listed}");
    }

    let answer =
        grpcurl(&[admin[0], admin[1], "-d", r#"{"name": "word-count"}"#], "rayfleet.v1.FleetApi/GetService").await?;
    let status = serde_json::from_str::<Value>(&answer)?["service"]["status"].take();
    assert_eq!(status["phase"], "Healthy");
    for (index, member) in ["east", "west"].into_iter().enumerate() {
        let copy = &status["copies"][index];
        assert_eq!((&copy["member"], &copy["applications"][NAME]["status"]), (&json!(member), &json!("RUNNING")));
        let conditions = copy["conditions"].as_array().context("no conditions")?;
        let met: Vec<_> = conditions.iter().filter(|it| it["status"] == "True").map(|it| &it["type"]).collect();
        assert_eq!(met, ["Applied", "Ready", "Serving", "Settled"]);
    }
    Ok(())
}
