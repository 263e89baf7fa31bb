//! `clusters`, which are pinned clusters.

use rayfleet_kuberay_api::Cluster;
use rayfleet_proto::PinnedCluster;
use rayfleet_resources::names::ObjectKey;
use serde_json::{Value, json};

use super::{Answer, Call, merged, without_empty};
use crate::{
    core::{Command, Reply},
    error::{Error, Result},
    query::services::NamespaceFilter,
};

const MAX_PAGE_SIZE: u32 = 100;

fn describe(body: &Cluster, pinned: PinnedCluster) -> Value {
    let PinnedCluster {
        member,
        state,
        message,
        endpoints,
        create_time,
        ..
    } = pinned;
    let events = (!message.is_empty())
        .then(|| [json!({"name": body.name, "type": "Warning", "reason": state, "message": message})]);
    let status = json!({
        "createdAt": create_time,
        "clusterState": state,
        "serviceEndpoint": endpoints,
        "events": events,
        "member": member,
    });
    merged(json!(body), status)
}

pub async fn create(call: Call) -> Result<Answer> {
    let (body, warnings) = call.parse_body(|cluster: &Cluster| &cluster.namespace)?;
    let member = call.parameter(&["member"]).map(Into::into);
    match call
        .fleet
        .command(
            &call.caller.actor,
            Command::CreateCluster {
                body: body.clone().into(),
                member,
            },
        )
        .await?
    {
        Reply::ClusterCreated(pinned) => Ok(Answer {
            body: describe(&body, *pinned),
            warnings,
        }),
        other => Err(other.unexpected()),
    }
}

pub async fn get(Call { fleet, key, .. }: Call) -> Result<Answer> {
    let found = fleet.query(move |data, _| {
        let cluster = data.clusters.require(&key)?;
        Ok(describe(&cluster.record.body, cluster.describe(&data.members)).into())
    });
    found.await
}

/// The token is the last cluster of the page before, as `NAMESPACE/NAME`.
fn parse_continue(token: String) -> Result<ObjectKey> {
    let key = token
        .split_once('/')
        .map(|(namespace, name)| ObjectKey::new(namespace, name));
    key.ok_or_else(|| Error::invalid_field("continue: must be that of the page before"))
}

pub async fn list(call: Call) -> Result<Answer> {
    let size = match call.number(&["limit"])? {
        0 => MAX_PAGE_SIZE,
        limit => limit.min(MAX_PAGE_SIZE),
    };
    let after = call.parameter(&["continue"]).map(parse_continue).transpose()?;
    let namespaces = NamespaceFilter::new(call.caller, call.key.namespace)?;
    let listed = call.fleet.query(move |data, _| {
        let mut rest = data
            .clusters
            .iter()
            .filter(|(key, _)| namespaces.shows(&key.namespace) && Some(*key) > after.as_ref());
        let page: Vec<_> = rest.by_ref().take(size as usize).collect();
        let token = rest.next().and(page.last()).map(|(key, _)| key.to_string());
        let clusters = page
            .iter()
            .map(|(_, cluster)| describe(&cluster.record.body, cluster.describe(&data.members)));
        Ok(without_empty(json!({"clusters": clusters.collect::<Vec<_>>(), "continue": token})).into())
    });
    listed.await
}

pub async fn delete(Call { fleet, caller, key, .. }: Call) -> Result<Answer> {
    fleet.command(&caller.actor, Command::DeleteCluster(key)).await?;
    Ok(json!({}).into())
}
