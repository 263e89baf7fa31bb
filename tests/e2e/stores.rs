//! What holds for both stores. Each test runs once on the embedded one, and once on etcd.

use std::{collections::BTreeMap, fs, net::SocketAddr, path::Path};

use anyhow::{Context, Result, ensure};
use futures::future::join_all;
use parking_lot::Mutex;
use rayfleet_lab::{
    Fleet, HUB, Member, Run, get,
    releases::{self, Release},
    until,
};
use rayfleet_proto::{ApplyServicesRequest, Condition, ListServicesRequest, Manifest};
use rayfleet_startup::tls::fingerprint;
use serde_json::{Value, json};

use crate::{
    api_server::{V1, body, template},
    support::{
        curl::Curl,
        example::{Example, NAME},
        failure,
        objects::{Objects, name, text, with_light_member},
    },
};

/// How many services each writer applies at once, and the bytes of each. The last two are too much for one of etcd's
/// transactions: by their number, and by their size.
const BATCHES: [(usize, usize); 4] = [(1, 0), (2, 0), (45, 0), (3, 400_000)];

fn batch(name: &str, (services, bytes): (usize, usize)) -> Result<ApplyServicesRequest> {
    let example = Example::read()?.with(
        "configMaps",
        json!([{"name": "large", "data": {"text": "x".repeat(bytes)}}]),
    );
    let documents =
        (0..services).map(|index| format!("---\n{}\n", example.clone().named(&format!("{name}-{index}")).service));
    let manifests = vec![Manifest {
        name: name.to_owned(),
        text: documents.collect(),
    }];
    Ok(ApplyServicesRequest {
        manifests,
        ..Default::default()
    })
}

/// How many services there are of each batch.
async fn stored(fleet: &Fleet) -> Result<BTreeMap<String, usize>> {
    let (mut api, mut request, mut counts) = (fleet.api().await?, ListServicesRequest::default(), BTreeMap::new());
    loop {
        let page = api.list_services(request.clone()).await?.into_inner();
        for service in page.services {
            let name = service
                .metadata
                .filter(|_| service.spec.is_some())
                .context("a service is damaged")?
                .name;
            *counts
                .entry(name.rsplit_once('-').map_or(&*name, |(batch, _)| batch).to_owned())
                .or_default() += 1;
        }
        request.page_token = page.next_page_token;
        if request.page_token.is_empty() {
            return Ok(counts);
        }
    }
}

pub async fn kill_9_loses_no_acknowledged_write_and_halves_none(fleet: &mut Fleet) -> Result<()> {
    const MOST_WRITES: usize = 50;
    let acknowledged = Mutex::new(BTreeMap::new());
    for round in 1..=4 {
        let api = fleet.api().await?;
        let write = async |writer: usize| {
            for name in (0..MOST_WRITES).map(|index| format!("s{writer}-{round}-{index}")) {
                api.clone().apply_services(batch(&name, BATCHES[writer])?).await?;
                acknowledged.lock().insert(name, BATCHES[writer].0);
            }
            anyhow::Ok(())
        };
        let kill = async {
            until("each writer has had an answer", 120, async || {
                let has_one = |writer| acknowledged.lock().contains_key(&format!("s{writer}-{round}-0"));
                (0..BATCHES.len()).all(has_one).then_some(()).context("some have not")
            })
            .await?;
            fleet.control_plane.kill().await
        };
        tokio::join!(join_all((0..BATCHES.len()).map(write)), kill).1?;
        if let Some(etcd) = &fleet.etcd {
            let now: Value = serde_json::from_str(&etcd.ctl(&["get", "anything", "--write-out=json"]).await?)?;
            etcd.ctl(&["compaction", &now["header"]["revision"].to_string()])
                .await?;
        }
        fleet.start_control_planes().await?;
    }
    let stored = stored(fleet).await?;
    for (name, count) in acknowledged.into_inner() {
        assert_eq!(stored.get(&name), Some(&count), "{name} was acknowledged");
    }
    for (name, count) in stored {
        assert_eq!(count, BATCHES[name[1..2].parse::<usize>()?].0, "{name} is not whole");
    }
    Ok(())
}

pub async fn a_full_disk_is_named_and_loses_nothing(fleet: &mut Fleet) -> Result<()> {
    let small = fleet.path("small-disk");
    let mount = async |fleet: &Fleet, options: &str| {
        fleet
            .lab
            .command("mount")
            .args(["-t", "tmpfs", "-o", options, "none"])
            .arg(&small)
            .run()
            .await
    };
    fleet.control_plane.kill().await?;
    let cause = if let Some(etcd) = &mut fleet.etcd {
        etcd.kill(0).await?;
        etcd.flags.push("--quota-backend-bytes=8000000".into());
        etcd.revive().await?;
        "database space exceeded"
    } else {
        fs::create_dir(&small)?;
        mount(fleet, "size=8m").await?;
        fleet.control_plane.data_dir = small.clone();
        "No space left on device"
    };
    fleet.start_control_planes().await?;
    let mut acknowledged = Vec::new();
    let refusal = loop {
        ensure!(acknowledged.len() < 50, "the disk does not fill up");
        let name = format!("s{:02}", acknowledged.len());
        match fleet.api().await?.apply_services(batch(&name, (1, 300_000))?).await {
            Ok(_) => acknowledged.push(name),
            Err(status) => break status,
        }
    };
    assert!(
        refusal.message().contains(cause) && !acknowledged.is_empty(),
        "{refusal}"
    );

    if let Some(etcd) = &mut fleet.etcd {
        etcd.kill(0).await?;
        etcd.flags.clear();
        etcd.revive().await?;
        etcd.ctl(&["alarm", "disarm"]).await?;
    } else {
        mount(fleet, "remount,size=64m").await?;
    }
    until("it takes writes again, without a restart", 60, async || {
        Example::read()?.apply(fleet).await
    })
    .await?;
    fleet.leader().await?;
    let stored = stored(fleet).await?;
    assert!(acknowledged.iter().all(|name| stored.contains_key(name)), "{stored:?}");
    Ok(())
}

/// All that a fleet has stored, as far as the API shows it without asking a member.
async fn contents(fleet: &Fleet) -> Result<Value> {
    let pick = async |command: &[&str], list: &str, fields: &[&str]| {
        let items = fleet.json(command).await?[list].take();
        let items = items
            .as_array()
            .into_iter()
            .flatten()
            .map(|it| fields.iter().map(|path| it.pointer(path).cloned()).collect());
        anyhow::Ok(items.collect::<Vec<Vec<_>>>())
    };
    let services = [
        "/metadata/name",
        "/metadata/generation",
        "/spec/traffic/hosts",
        "/status/copies/0/member",
    ];
    let mut identities = pick(&["identities"], "items", &["/kind", "/role", "/name", "/namespaces"]).await?;
    identities.retain(|it| it[0] == Some(json!("Key")) && it[1] != Some(json!("admin")));
    // A fixture's CA expires one day, and curl would then refuse it.
    let curl = Curl::anonymous(fleet).await?.as_admin().with(&["--insecure"]);
    Ok(json!({
        "services": pick(&["get", "services"], "items", &services).await?,
        "revisions": pick(&["rollout", "history", NAME], "revisions", &["/revision", "/createTime"]).await?,
        "members": pick(&["get", "members"], "items", &["/name", "/labels", "/use", "/joinTime"]).await?,
        "events": pick(&["events", NAME], "events", &["/reason", "/actor"]).await?[..3],
        "identities": identities,
        "clusters": pick(&["get", "clusters"], "items", &["/name", "/member", "/createTime"]).await?,
        "templates": curl.expect(200, "GET /apis/v1/compute_templates", "").await?,
    }))
}

/// With `$NEW_FIXTURE` set to a folder, it leaves a store and a backup of this release there.
pub async fn a_backup_restores_whole_and_only_into_an_empty_store(fleet: &mut Fleet) -> Result<()> {
    with_light_member(fleet).await?;
    let example = Example::read()?.with("traffic.hosts", json!(["words.example.com"]));
    example.apply(fleet).await?;
    fleet
        .until_status(NAME, "it is placed", |status| !status.copies.is_empty())
        .await?;
    example
        .with_code_edit("import socket", "import socket, os")
        .apply(fleet)
        .await?;
    let curl = Curl::anonymous(fleet).await?.as_admin();
    curl.expect(200, &format!("POST {V1}/compute_templates"), template())
        .await?;
    curl.expect(200, &format!("POST {V1}/clusters"), body("lab")).await?;
    fleet.rayfleet(&["cordon", "east"]).await?;
    let token = fleet
        .rayfleet(&["token", "create", "--user=ci", "--role=editor", "--namespaces=default"])
        .await?;
    let (before, backup) = (contents(fleet).await?, fleet.backup("backup.json").await?);
    let whole = fs::read_to_string(&backup)?;
    assert!(!whole.contains("PRIVATE KEY"));
    fleet.control_plane.kill().await?;
    if let Some(folder) = std::env::var_os("NEW_FIXTURE").filter(|_| fleet.etcd.is_none()) {
        let folder = Path::new(&folder);
        fs::write(folder.join("backup.json"), &whole)?;
        fs::write(folder.join("contents.json"), format!("{before:#}\n"))?;
        fs::copy(
            fleet.control_plane.data_dir.join("store.redb"),
            folder.join("store.redb"),
        )?;
        fleet
            .lab
            .command("gzip")
            .args(["--force", "--no-name"])
            .arg(folder.join("store.redb"))
            .run()
            .await?;
    }

    let onto_itself = fleet
        .control_plane
        .command(&["restore"])
        .arg("--from")
        .arg(&backup)
        .run()
        .await;
    assert!(failure(onto_itself).contains("is not empty"));
    if fleet.etcd.is_some() {
        let flags = fleet.control_plane.store_flags.clone();
        fleet
            .control_plane
            .store_flags
            .retain(|flag| !flag.starts_with("--key-file"));
        assert!(failure(fleet.restore(&backup).await).contains("pass the --key-file"));
        fleet.control_plane.store_flags = flags;
        fleet
            .control_plane
            .store_flags
            .push("--etcd-prefix=/rayfleet/restored/".into());
    }
    for (edited, cause) in [
        (whole.replace("words.example", "wards.example"), "checksum"),
        (whole[..whole.len() / 2].to_owned(), "EOF"),
        (whole.replacen("\"format\": 1", "\"format\": 2", 1), "it has format 2"),
    ] {
        fs::write(fleet.path("edited.json"), edited)?;
        let refusal = failure(fleet.restore(&fleet.path("edited.json")).await);
        assert!(refusal.contains(cause) && refusal.contains("edited.json"), "{refusal}");
    }
    let listed = fleet.restore(&backup).await?;
    assert!(
        ["member/east", "gateway/edge", "editor/ci"]
            .iter()
            .all(|name| listed.contains(name)),
        "{listed}"
    );
    fleet.start_control_planes().await?;
    assert_eq!(contents(fleet).await?, before);
    assert!(!fleet.rayfleet(&["identities"]).await?.contains("JoinToken"));
    fleet
        .cli()
        .env("RAYFLEET_TOKEN", token.trim())
        .args(["get", "services"])
        .run()
        .await?;
    fleet.until_member_is("east", "Ready").await
}

/// The members and gateways that they name are not there, and their addresses lead nowhere in the lab.
pub async fn the_store_and_the_backup_of_every_release_open_whole(fleet: &mut Fleet) -> Result<()> {
    fleet.gateway.kill().await?;
    for Release { version: name, folder } in releases::all()? {
        let expected: Value = serde_json::from_str(&fs::read_to_string(folder.join("contents.json"))?)?;
        assert_eq!(text(&expected["services"][0][0]), NAME);
        fleet.control_plane.kill().await?;
        fleet.control_plane.data_dir = fleet.path(&name);
        fs::create_dir(fleet.path(&name))?;
        fs::copy(folder.join("store.redb.gz"), fleet.path(&name).join("store.redb.gz"))?;
        fleet
            .lab
            .command("gunzip")
            .arg(fleet.path(&name).join("store.redb.gz"))
            .run()
            .await?;
        fleet.start_control_planes().await?;
        assert_eq!(contents(fleet).await?, expected, "the store of {name}");
        assert!(!fs::read_to_string(fleet.backup("sealed.json").await?)?.contains("PRIVATE KEY"));

        fleet.control_plane.kill().await?;
        fleet.restore(&folder.join("backup.json")).await?;
        fleet.start_control_planes().await?;
        assert_eq!(contents(fleet).await?, expected, "the backup of {name}");
    }
    Ok(())
}

/// Creates objects that were saved in another cluster. Owners come first, since they get new UIDs here.
async fn recreate(member: &Member, objects: &[Value]) -> Result<()> {
    let mut new_uids = BTreeMap::<String, Value>::new();
    for saved in objects {
        let mut object = saved.clone();
        let owners = object["metadata"]
            .get_mut("ownerReferences")
            .and_then(Value::as_array_mut);
        for owner in owners.into_iter().flatten() {
            owner["uid"] = new_uids
                .get(text(&owner["uid"]))
                .context("an owner was not saved")?
                .clone();
        }
        let mut create = member.command("kubectl");
        let created = create
            .args(["create", "--filename=-", "--output=json"])
            .run_with_input(&object.to_string())
            .await?;
        let created: Value = serde_json::from_str(&created)?;
        new_uids.insert(
            text(&saved["metadata"]["uid"]).to_owned(),
            created["metadata"]["uid"].clone(),
        );
    }
    Ok(())
}

/// Restores a backup as if `east` had always been this cluster. A cluster's id is a UID, which nobody can choose.
async fn restore_with_east_in(fleet: &mut Fleet, backup: &str, east: &Member) -> Result<()> {
    let mut backup: Value = serde_json::from_str(backup)?;
    let mut record: Value = serde_json::from_str(text(&backup["records"]["members/east"]))?;
    record["cluster"] = east.get("namespace/kube-system").await?["metadata"]["uid"].take();
    backup["records"]["members/east"] = record.to_string().into();
    let records: BTreeMap<String, String> = serde_json::from_value(backup["records"].clone())?;
    backup["sha256"] = fingerprint(&serde_json::to_vec(&(&backup["revision"], records))?).into();
    fs::write(fleet.path("edited.json"), backup.to_string())?;
    fleet.control_plane.kill().await?;
    fleet.restore(&fleet.path("edited.json")).await?;
    fleet.start_control_planes().await
}

fn record_of(ray_cluster: &Value) -> Value {
    serde_json::from_str(text(&ray_cluster["metadata"]["annotations"]["rayfleet.dev/record"])).unwrap_or_default()
}

/// `./dev write-fixtures` saved them from a member that was serving. Here no pod runs.
pub async fn an_agent_carries_on_from_the_objects_of_every_release(fleet: &mut Fleet) -> Result<()> {
    fleet.gateway.kill().await?;
    for release in releases::all()? {
        let objects: Vec<Value> = serde_json::from_str(&release.read("member/objects.json")?)?;
        let saved_cluster = objects
            .iter()
            .find(|it| it["kind"] == "RayCluster")
            .context("no RayCluster was saved")?;
        let mut east = Member::start_light(&fleet.lab, "east").await?;
        east.install_crds().await?;
        recreate(&east, &objects).await?;
        // But for the recorded choice of operator, this would make the agent leave Ray to KubeRay.
        let cluster = format!("raycluster/{}", name(saved_cluster));
        east.kubectl(&["annotate", &cluster, "ray.io/kuberay-version=v1.4.0"])
            .await?;
        restore_with_east_in(fleet, &release.read("member/backup.json")?, &east).await?;

        let metrics = SocketAddr::from((HUB, fleet.control_plane.address.port() + 10_000));
        let control_plane = format!("--control-plane={}", fleet.control_plane.address);
        east.resume_agent(&[&control_plane, &format!("--metrics-listen={metrics}")])
            .await?;
        fleet.members.insert("east".to_owned(), east);
        fleet.until_member_is("east", "Ready").await?;
        fleet.rayfleet(&["unfreeze"]).await?;
        let is_applied = |it: &Condition| it.r#type == "Applied" && it.status == "True";
        fleet
            .until_status(NAME, "east holds its assignment", |status| {
                status
                    .copy("east")
                    .is_some_and(|copy| copy.conditions.iter().any(is_applied))
            })
            .await?;

        let east = &fleet.members["east"];
        let rewritten = east.until_object(&cluster, "has its record written anew", |it| {
            record_of(it)["unwellSince"].is_string()
        });
        let (before, after) = (record_of(saved_cluster), record_of(&rewritten.await?));
        for field in ["build", "config", "proven", "hasServed"] {
            assert!(
                !before[field].is_null(),
                "the record of {} has no {field}",
                release.version
            );
            assert_eq!(
                after[field], before[field],
                "{field} in the record of {}",
                release.version
            );
        }
        assert_eq!(
            east.list("rayclusters").await?.len(),
            1,
            "the RayCluster is being replaced"
        );
        assert_eq!(east.selected(NAME).await?, name(saved_cluster));
        until("the agent has the released metrics", 30, async || {
            release.ensure_kept(
                "member/metrics.txt",
                &releases::metric_names(&get(metrics, "/metrics").await?),
            )
        })
        .await?;
        fleet.member("east")?.stop_agent().await?;
    }
    Ok(())
}

pub async fn the_fleets_history_does_not_fill_etcd(fleet: &mut Fleet) -> Result<()> {
    const QUOTA_BYTES: usize = 150 << 20;
    const SERVICE_BYTES: usize = 400_000;
    let etcd = fleet.etcd()?;
    etcd.kill(0).await?;
    etcd.flags.push(format!("--quota-backend-bytes={QUOTA_BYTES}"));
    etcd.revive().await?;
    fleet.leader().await?;
    // Each apply stores the service and a revision, so this writes twice the quota.
    for round in 0..QUOTA_BYTES / SERVICE_BYTES {
        fleet
            .api()
            .await?
            .apply_services(batch("churn", (1, SERVICE_BYTES + round))?)
            .await?;
    }
    assert_eq!(fleet.etcd()?.ctl(&["alarm", "list"]).await?, "");
    Ok(())
}
