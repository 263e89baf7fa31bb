//! What a fleet says of itself in JSON, through the CLI and REST, and whether it still says what a release did.

use std::{collections::BTreeMap, time::SystemTime};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::{
    loopback::Loopback,
    scenario::{SERVICES, manifest},
};

/// By question, which is a command of the CLI's or a REST request.
pub type Answers = BTreeMap<String, Value>;

const EVENTS: &str = "events --limit=1000";
const DRY_RUN: &str = "POST /api/v1/services";
const QUESTIONS: [&str; 21] = [
    "status",
    "get services -A",
    "get service weighted",
    "get members",
    "get member east",
    "get clusters",
    "get cluster pinned",
    EVENTS,
    "what-if --lose=east",
    "differences",
    "identities",
    "GET /api/v1/summary",
    "GET /api/v1/members",
    "GET /api/v1/clusters",
    "GET /api/v1/services?brief=true&member=south",
    "GET /api/v1/namespaces/default/services/warm-standby",
    "GET /apis/v1/compute_templates",
    "GET /apis/v1/namespaces/default/clusters/pinned",
    "GET /apis/v1/namespaces/default/services/through-kuberay",
    "GET /apis/v1alpha2/namespaces/default/clusters",
    DRY_RUN,
];
/// Only their types are compared.
const VOLATILE_FIELDS: [&str; 3] = ["lastTransitionTime", "lastHeartbeatTime", "resumeToken"];

pub async fn ask_all(fleet: &Loopback<'_>) -> Result<Answers> {
    let of_services = SERVICES
        .iter()
        .flat_map(|name| [format!("explain {name}"), format!("rollout history {name}")]);
    let mut answers = Answers::new();
    for question in QUESTIONS.map(str::to_owned).into_iter().chain(of_services) {
        let mut answer = ask(fleet, &question).await?;
        if question == EVENTS {
            // The stored events end with the freeze. Later ones have the time of this run.
            let events = answer["events"].as_array_mut().context("there are no events")?;
            let freeze = events
                .iter()
                .position(|event| event["reason"] == "Frozen")
                .context("nothing froze it")?;
            events.truncate(freeze + 1);
        }
        answers.insert(question, answer);
    }
    Ok(answers)
}

pub async fn ask(fleet: &Loopback<'_>, question: &str) -> Result<Value> {
    if question == DRY_RUN {
        // The proposed spec shows the default of every field of a manifest.
        let manifests = json!([{"text": manifest("defaults", "first", json!({})).to_string()}]);
        let mut answer = fleet
            .rest(question, Some(json!({"manifests": manifests, "dryRun": true})))
            .await?;
        Ok(answer["services"][0]["proposed"]["spec"].take())
    } else if question.starts_with("GET ") {
        fleet.rest(question, None).await
    } else {
        Ok(serde_json::from_str(
            &fleet.rayfleet(&format!("{question} -o json")).await?,
        )?)
    }
}

/// Fails unless `today` has all that `released` has. It may have more fields, and more events after the old ones.
pub fn ensure_contains(path: &str, today: &Value, released: &Value) -> Result<()> {
    match (today, released) {
        (Value::Object(_), Value::Object(fields)) => {
            // An event's message is stored. Any other is put into words anew, and may hold a duration.
            let is_event = fields.contains_key("evidence");
            for (name, released) in fields {
                let path = format!("{path}.{name}");
                if VOLATILE_FIELDS.contains(&name.as_str()) || (name == "message" && !is_event) {
                    ensure!(
                        today[name].is_string() == released.is_string(),
                        "{path} is {}",
                        today[name]
                    );
                } else {
                    ensure_contains(&path, &today[name], released)?;
                }
            }
        }
        (Value::Array(today), Value::Array(released)) => {
            let today: Vec<_> = today.iter().filter(|item| !has_expired(item)).collect();
            let released: Vec<_> = released.iter().filter(|item| !has_expired(item)).collect();
            let may_grow = path.ends_with(".events") || path.ends_with(".conditions");
            ensure!(
                today.len() == released.len() || (may_grow && today.len() > released.len()),
                "{path} has {} items, and had {}",
                today.len(),
                released.len()
            );
            for (index, (today, released)) in today.into_iter().zip(released).enumerate() {
                ensure_contains(&format!("{path}[{index}]"), today, released)?;
            }
        }
        _ => ensure!(today == released, "{path} is {today}, and was {released}"),
    }
    Ok(())
}

/// The control plane forgets a token some time after that.
fn has_expired(item: &Value) -> bool {
    let now = humantime::format_rfc3339(SystemTime::now()).to_string();
    item["expireTime"].as_str().is_some_and(|time| *time < *now)
}
