//! `services`, which are FleetServices. These routes see only those that they have made.

use rayfleet_kuberay_api::Service;
use rayfleet_proto::{CopyStatus, FleetService, ListServicesRequest, well_known::Timestamp};
use rayfleet_resources::{fleet::API_SERVER_BODY, manifest, names::ObjectKey};
use serde_json::{Value, json};
use tonic::Status;

use super::{Answer, Call, merged, sparse};
use crate::{
    api::{Api, invalid, validation},
    fleet::Claim,
};

fn saved_body(service: &FleetService) -> Option<&String> {
    service.metadata.as_ref()?.annotations.get(API_SERVER_BODY)
}

fn find(api: &Api, key: &ObjectKey) -> Result<FleetService, Status> {
    let service = api.fleet.statuses.get(key).filter(|service| saved_body(service).is_some()).map(|it| it.whole());
    service.ok_or_else(|| Status::not_found(format!("there is no service {key} that was made through these routes")))
}

fn version(service: &FleetService) -> String {
    service.metadata.as_ref().map(|metadata| metadata.resource_version.clone()).unwrap_or_default()
}

fn copy_status(copy: &CopyStatus) -> Value {
    let applications = copy.applications.iter().map(|(name, application)| {
        let deployments = application.deployments.iter();
        let deployments = deployments.map(|(name, it)| sparse(json!({"deploymentName": name, "status": it.status, "message": it.message})));
        let (status, message) = (&application.status, &application.message);
        sparse(json!({"name": name, "status": status, "message": message, "serveDeploymentStatus": deployments.collect::<Vec<_>>()}))
    });
    sparse(json!({
        "rayClusterState": copy.ready.then_some("ready"),
        "serviceEndpoint": sparse(json!({"serve": copy.address})),
        "serveApplicationStatus": applications.collect::<Vec<_>>(),
    }))
}

/// With the status of the copy that has the most traffic.
fn describe(service: &FleetService) -> Value {
    let (metadata, copies) =
        (service.metadata.clone().unwrap_or_default(), service.status.iter().flat_map(|status| &status.copies));
    let busiest = copies.max_by_key(|copy| (copy.weight, copy.role == "active"));
    let (namespace, name) = (metadata.namespace, metadata.name);
    let more = json!({

        "createdAt": metadata.creation_timestamp,
        "deleteAt": metadata.deletion_timestamp.unwrap_or(Timestamp { seconds: -1, nanos: 0 }),
        "rayServiceStatus": busiest.map(copy_status),
    });
    let body = saved_body(service).and_then(|saved| Service::recall(saved, json!(service.spec)["rayService"].take()));
    merged(json!(Service { name, namespace, ..body.unwrap_or_default() }), more)
}

/// `expected` is the version that it must have now.
async fn store(call: &Call, body: Service, mut warnings: Vec<String>, expected: String) -> Result<Answer, Status> {
    let (key, fleet, namespace) =
        (ObjectKey::new(&body.namespace, &body.name), &call.api.fleet, body.namespace.clone());
    let templates = fleet.with(move |fleet| Ok(fleet.templates_in(&namespace))).await?;
    let input = manifest::read_object("body", &body.ray_service(&templates).map_err(validation::of_fields)?)
        .map_err(validation::of_manifests)?;
    let claim = Claim { expected_versions: [(key.to_string(), expected)].into(), ..Claim::default() };
    warnings.extend(
        fleet.order(&call.caller.actor, |fleet| Box::pin(fleet.apply(input, claim, false, false))).await?.warnings,
    );
    Ok(Answer { body: describe(&find(&call.api, &key)?), warnings })
}

pub async fn create(call: Call) -> Result<Answer, Status> {
    let (body, warnings) = call.read(|it: &Service| &it.namespace)?;
    store(&call, body, warnings, String::new()).await
}

pub async fn replace(call: Call) -> Result<Answer, Status> {
    let (body, warnings) = call.read(|it: &Service| &it.namespace)?;
    if body.name != call.key.name {
        return Err(invalid("name: must be the one in the URL"));
    }
    store(&call, body, warnings, version(&find(&call.api, &call.key)?)).await
}

pub async fn get(Call { api, key, .. }: Call) -> Result<Answer, Status> {
    Ok(describe(&find(&api, &key)?).into())
}

pub async fn list(call: Call) -> Result<Answer, Status> {
    let (page_size, page_token) =
        (call.number(&["pageSize", "page_size"])?, call.parameter(&["pageToken", "page_token"]));
    let request = ListServicesRequest {
        namespace: call.key.namespace,
        page_size,
        page_token: page_token.unwrap_or_default(),
        ..Default::default()
    };
    let page = call.api.list(call.caller, request, |service| saved_body(service).is_some())?;
    Ok(sparse(json!({"services": page.services.iter().map(describe).collect::<Vec<_>>(), "nextPageToken": page.next_page_token})).into())
}

pub async fn delete(Call { api, caller, key, .. }: Call) -> Result<Answer, Status> {
    let claim =
        Claim { expected_versions: [(key.to_string(), version(&find(&api, &key)?))].into(), ..Claim::default() };
    api.fleet.order(&caller.actor, |fleet| Box::pin(fleet.delete(key, claim, false))).await.map(|()| json!({}).into())
}
