//! Saves what an agent keeps in its cluster, for the end-to-end test that gives it to a later agent.

use std::{fs, net::SocketAddr, path::Path};

use anyhow::Result;
use rayfleet_lab::{
    Fleet, Member,
    example::{NAME, text},
    get, releases,
};
use serde_json::{Value, json};

pub async fn write(fleet: &Fleet, folder: &Path) -> Result<()> {
    let east = &fleet.members["east"];
    let mut objects = vec![
        in_agents_namespace(east, "secret/rayfleet-agent-identity").await?,
        in_agents_namespace(east, "configmap/rayfleet-agent-operator").await?,
        east.get(&format!("rayservice/{NAME}")).await?,
    ];
    objects.extend(east.list("rayclusters").await?);
    objects.push(east.get(&format!("service/{NAME}-serve-svc")).await?);
    fs::create_dir_all(folder)?;
    fs::write(
        folder.join("objects.json"),
        format!("{:#}\n", objects.into_iter().map(portable).collect::<Value>()),
    )?;
    fs::write(
        folder.join("backup.json"),
        fs::read(fleet.backup("fixture.json").await?)?,
    )?;

    let pods = in_agents_namespace(east, "pods").await?;
    let metrics = SocketAddr::new(text(&pods["items"][0]["status"]["podIP"]).parse()?, 9090);
    releases::write_facts(
        &folder.join("metrics.txt"),
        &releases::metric_names(&get(metrics, "/metrics").await?),
    )
}

async fn in_agents_namespace(member: &Member, what: &str) -> Result<Value> {
    Ok(serde_json::from_str(
        &member
            .kubectl(&["get", "--namespace=rayfleet", what, "--output=json"])
            .await?,
    )?)
}

/// Without what only this cluster could take. A light member's agent has `default` as its own namespace.
fn portable(mut object: Value) -> Value {
    object["metadata"]["namespace"] = json!("default");
    for (parent, field) in [
        ("", "status"),
        ("/metadata", "resourceVersion"),
        ("/spec", "clusterIP"),
        ("/spec", "clusterIPs"),
    ] {
        if let Some(Value::Object(fields)) = object.pointer_mut(parent) {
            fields.remove(field);
        }
    }
    object
}
