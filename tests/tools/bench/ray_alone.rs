//! What Ray needs by itself: the pods that an operator made, with no operator. Serve gets its config as soon as the
//! head takes it, and the worker is asked directly.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use http::{Request, header};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use rayfleet_lab::{
    Member, Run, USER_AGENT,
    example::{Example, text},
    time_of,
};
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::cluster::when_another_answers;

/// The object without the metadata and the status that its first cluster added.
fn as_new(mut object: Value) -> Value {
    object["metadata"] = json!({"name": object["metadata"]["name"], "labels": object["metadata"]["labels"]});
    if let Some(fields) = object.as_object_mut() {
        fields.remove("status");
    }
    object
}

/// Returns when the pods were created, and when the worker answered.
pub async fn start(member: &Member, example: &Example, objects: Vec<Value>) -> Result<(Instant, Instant)> {
    let is_needed = |it: &Value| it["kind"] != "Service" || it["spec"]["clusterIP"] == "None";
    let mut objects: Vec<_> = objects.into_iter().filter(is_needed).map(as_new).collect();
    // Pods come last.
    objects.reverse();
    let token = objects
        .iter()
        .find_map(|it| it["data"]["auth_token"].as_str())
        .context("there is no token")?;
    let authorization = format!("Bearer {}", String::from_utf8(BASE64_STANDARD.decode(token)?)?);
    let config: Value = serde_saphyr::from_str(text(&example.service["spec"]["rayService"]["serveConfigV2"]))?;
    let watch = |kind| {
        member.watch(
            &["pods", &format!("--selector=ray.io/node-type={kind}")],
            "{.status.podIP}",
        )
    };
    let (mut heads, mut workers) = (watch("head")?, watch("worker")?);
    member.apply(&example.code).await?;
    let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
    member
        .command("kubectl")
        .args(["create", "--filename=-"])
        .run_with_input(&list.to_string())
        .await?;
    let (started, client) = (Instant::now(), Client::builder(TokioExecutor::new()).build_http());

    let url = format!(
        "http://{}:8265/api/serve/applications/",
        heads.until(|address| !address.is_empty()).await?.0
    );
    time_of("the head has taken the config", async || {
        let request = Request::put(&url)
            .header(header::USER_AGENT, USER_AGENT)
            .header(header::AUTHORIZATION, &authorization);
        let status = client
            .request(
                request
                    .header(header::CONTENT_TYPE, "application/json")
                    .body(config.to_string())?,
            )
            .await?
            .status();
        ensure!(status.is_success(), "{status}");
        Ok(())
    })
    .await?;
    let worker = SocketAddr::new(workers.until(|address| !address.is_empty()).await?.0.parse()?, 8000);
    Ok((started, when_another_answers(worker, &mut String::new()).await?))
}
