//! What holds for both stores. Each test runs once on the embedded one, and once on etcd.

use std::{collections::BTreeMap, fs, path::Path};

use anyhow::{Context, Result, ensure};
use futures::future::join_all;
use parking_lot::Mutex;
use rayfleet_lab::{Fleet, Run, repository, until};
use rayfleet_proto::{ApplyServicesRequest, ListServicesRequest, Manifest};
use serde_json::{Value, json};

use crate::{
    api_server::{V1, body, template},
    curl::Curl,
    example::{Example, NAME},
    identity::failure,
    objects::{text, with_light_member},
};

/// How many services each writer applies at once, and the bytes of each. The last two are too much for one of etcd's
/// transactions: by their number, and by their size.
const BATCHES: [(usize, usize); 4] = [(1, 0), (2, 0), (45, 0), (3, 400_000)];

fn batch(name: &str, (services, bytes): (usize, usize)) -> Result<ApplyServicesRequest> {
    let example = Example::read()?.with("configMaps", json!([{"name": "large", "data": {"text": "x".repeat(bytes)}}]));
    let documents =
        (0..services).map(|index| format!("---\n{}\n", example.clone().named(&format!("{name}-{index}")).service));
    let manifests = vec![Manifest { name: name.to_owned(), text: documents.collect() }];
    Ok(ApplyServicesRequest { manifests, ..Default::default() })
}

/// How many services there are of each batch.
async fn stored(fleet: &Fleet) -> Result<BTreeMap<String, usize>> {
    let (mut api, mut request, mut counts) = (fleet.api().await?, ListServicesRequest::default(), BTreeMap::new());
    loop {
        let page = api.list_services(request.clone()).await?.into_inner();
        for service in page.services {
            let name = service.metadata.filter(|_| service.spec.is_some()).context("a service is damaged")?.name;
            *counts.entry(name.rsplit_once('-').map_or(&*name, |(batch, _)| batch).to_owned()).or_default() += 1;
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
            etcd.ctl(&["compaction", &now["header"]["revision"].to_string()]).await?;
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
        fleet.lab.command("mount").args(["-t", "tmpfs", "-o", options, "none"]).arg(&small).run().await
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
    assert!(refusal.message().contains(cause) && !acknowledged.is_empty(), "{refusal}");

    if let Some(etcd) = &mut fleet.etcd {
        etcd.kill(0).await?;
        etcd.flags.clear();
        etcd.revive().await?;
        etcd.ctl(&["alarm", "disarm"]).await?;
    } else {
        mount(fleet, "remount,size=64m").await?;
    }
    until("it takes writes again, without a restart", 60, async || Example::read()?.apply(fleet).await).await?;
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
    let services = ["/metadata/name", "/metadata/generation", "/spec/traffic/hosts", "/status/copies/0/member"];
    let mut identities = pick(&["identities"], "items", &["/kind", "/role", "/name", "/namespaces"]).await?;
    identities.retain(|it| it[0] == Some(json!("Key")) && it[1] != Some(json!("admin")));
    Ok(json!({
        "services": pick(&["get", "services"], "items", &services).await?,
        "revisions": pick(&["rollout", "history", NAME], "revisions", &["/revision", "/createTime"]).await?,
        "members": pick(&["get", "members"], "items", &["/name", "/labels", "/use", "/joinTime"]).await?,
        "events": pick(&["events", NAME], "events", &["/reason", "/actor"]).await?[..3],
        "identities": identities,
    "clusters": pick(&["get", "clusters"], "items", &["/name", "/member", "/createTime"]).await?,
    "templates": Curl::anonymous(fleet).await?.as_admin().expect(200, "GET /apis/v1/compute_templates", "").await?,
    }))
}

/// With `$NEW_FIXTURE` set to a folder, it leaves a store and a backup of this release there.
pub async fn a_backup_restores_whole_and_only_into_an_empty_store(fleet: &mut Fleet) -> Result<()> {
    with_light_member(fleet).await?;
    let example = Example::read()?.with("traffic.hosts", json!(["words.example.com"]));
    example.apply(fleet).await?;
    fleet.until_status(NAME, "it is placed", |status| !status.copies.is_empty()).await?;
    example.with_code_edit("import socket", "import socket, os").apply(fleet).await?;
    let curl = Curl::anonymous(fleet).await?.as_admin();
    curl.expect(200, &format!("POST {V1}/compute_templates"), template()).await?;
    curl.expect(200, &format!("POST {V1}/clusters"), body("lab")).await?;
    fleet.rayfleet(&["cordon", "east"]).await?;
    let token = fleet.rayfleet(&["token", "create", "--user=ci", "--role=editor", "--namespaces=default"]).await?;
    let (before, backup) = (contents(fleet).await?, fleet.backup("backup.json").await?);
    let whole = fs::read_to_string(&backup)?;
    assert_eq!(whole.contains("PRIVATE KEY"), fleet.etcd.is_none());
    fleet.control_plane.kill().await?;
    if let Some(folder) = std::env::var_os("NEW_FIXTURE").filter(|_| fleet.etcd.is_none()) {
        let folder = Path::new(&folder);
        fs::write(folder.join("backup.json"), &whole)?;
        fs::write(folder.join("contents.json"), format!("{before:#}\n"))?;
        fs::copy(fleet.control_plane.data_dir.join("store.redb"), folder.join("store.redb"))?;
        fleet.lab.command("gzip").args(["--force", "--no-name"]).arg(folder.join("store.redb")).run().await?;
    }

    let onto_itself = fleet.control_plane.command(&["restore"]).arg("--from").arg(&backup).run().await;
    assert!(failure(onto_itself).contains("is not empty"));
    if fleet.etcd.is_some() {
        let flags = fleet.control_plane.store_flags.clone();
        fleet.control_plane.store_flags.retain(|flag| !flag.starts_with("--key-file"));
        assert!(failure(fleet.restore(&backup).await).contains("pass the --key-file"));
        fleet.control_plane.store_flags = flags;
        fleet.control_plane.store_flags.push("--etcd-prefix=/rayfleet/restored/".into());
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
    assert!(["member/east", "gateway/edge", "editor/ci"].iter().all(|name| listed.contains(name)), "{listed}");
    fleet.start_control_planes().await?;
    assert_eq!(contents(fleet).await?, before);
    assert!(!fleet.rayfleet(&["identities"]).await?.contains("JoinToken"));
    fleet.cli().env("RAYFLEET_TOKEN", token.trim()).args(["get", "services"]).run().await?;
    fleet.until_member_is("east", "Ready").await
}

/// The members and gateways that they name are not there, and their addresses lead nowhere in the lab.
pub async fn the_store_and_the_backup_of_every_release_open_whole(fleet: &mut Fleet) -> Result<()> {
    fleet.gateway.kill().await?;
    let releases = fs::read_dir(repository().join("tests/fixtures"))?.collect::<Result<Vec<_>, _>>()?;
    ensure!(!releases.is_empty(), "there is no fixture");
    for release in releases {
        let (folder, name) = (release.path(), release.file_name().display().to_string());
        let expected: Value = serde_json::from_str(&fs::read_to_string(folder.join("contents.json"))?)?;
        assert_eq!(text(&expected["services"][0][0]), NAME);
        fleet.control_plane.kill().await?;
        fleet.control_plane.data_dir = fleet.path(&name);
        fs::create_dir(fleet.path(&name))?;
        fs::copy(folder.join("store.redb.gz"), fleet.path(&name).join("store.redb.gz"))?;
        fleet.lab.command("gunzip").arg(fleet.path(&name).join("store.redb.gz")).run().await?;
        fleet.start_control_planes().await?;
        assert_eq!(contents(fleet).await?, expected, "the store of {name}");

        fleet.control_plane.kill().await?;
        fleet.restore(&folder.join("backup.json")).await?;
        fleet.start_control_planes().await?;
        assert_eq!(contents(fleet).await?, expected, "the backup of {name}");
    }
    Ok(())
}
