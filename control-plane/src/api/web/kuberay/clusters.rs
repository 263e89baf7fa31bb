//! `clusters`, which are pinned clusters.

use rayfleet_kuberay_api::Cluster;
use rayfleet_proto::PinnedCluster;
use rayfleet_resources::names::ObjectKey;
use serde_json::{Value, json};
use tonic::Status;

use super::{Answer, Call, merged, sparse};
use crate::api::{invalid, listing::shows};

const LARGEST_PAGE: u32 = 100;

fn describe((body, pinned): (&Cluster, PinnedCluster)) -> Value {
    let PinnedCluster { member, state, message, endpoints, create_time, .. } = pinned;
    let events = (!message.is_empty())
        .then(|| [json!({"name": body.name, "type": "Warning", "reason": state, "message": message})]);
    let more = json!({"createdAt": create_time, "clusterState": state, "serviceEndpoint": endpoints, "events": events, "member": member});
    merged(json!(body), more)
}

pub async fn create(call: Call) -> Result<Answer, Status> {
    let ((body, warnings), member) = (call.read(|it: &Cluster| &it.namespace)?, call.parameter(&["member"]));
    let (body, state) =
        call.api.fleet.order(&call.caller.actor, |fleet| Box::pin(fleet.create_cluster(body, member))).await?;
    Ok(Answer { body: describe((&body, state)), warnings })
}

pub async fn get(Call { api, key, .. }: Call) -> Result<Answer, Status> {
    api.fleet.with(move |fleet| Ok(describe(fleet.cluster(&key)?).into())).await
}

pub async fn list(call: Call) -> Result<Answer, Status> {
    let size =
        Some(call.number(&["limit"])?).filter(|size| *size > 0).unwrap_or(LARGEST_PAGE).min(LARGEST_PAGE) as usize;
    let after = call
        .parameter(&["continue"])
        .map(|token| token.split_once('/').map(|(namespace, name)| ObjectKey::new(namespace, name)));
    let after = after.map(|key| key.ok_or_else(|| invalid("continue: must be that of the page before"))).transpose()?;
    let shows = shows(call.caller, call.key.namespace)?;
    let is_wanted = move |key: &ObjectKey| shows(&key.namespace) && Some(key) > after.as_ref();
    let page = call.api.fleet.with(move |fleet| {
        let mut clusters = fleet.clusters(is_wanted);
        let page: Vec<_> = clusters.by_ref().take(size).collect();
        let token = clusters.next().and(page.last()).map(|(last, _)| format!("{}/{}", last.namespace, last.name));
        Ok(json!({"clusters": page.into_iter().map(describe).collect::<Vec<_>>(), "continue": token}))
    });
    Ok(sparse(page.await?).into())
}

pub async fn delete(Call { api, caller, key, .. }: Call) -> Result<Answer, Status> {
    api.fleet.order(&caller.actor, |fleet| Box::pin(fleet.delete_cluster(key))).await.map(|()| json!({}).into())
}
