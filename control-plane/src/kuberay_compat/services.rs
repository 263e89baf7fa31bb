//! `services`, which are FleetServices. These routes see only the services that they have made.

use rayfleet_kuberay_api::Service;
use rayfleet_planner::CopyRole;
use rayfleet_proto::{ApplicationStatus, CopyStatus, FleetService, ListServicesRequest, well_known::Timestamp};
use rayfleet_reasons::Reason;
use rayfleet_resources::{fleet::API_SERVER_BODY, manifest, names::ObjectKey};
use serde_json::{Value, json};

use super::{Answer, Call, merged, without_empty};
use crate::{
    core::{Apply, Command, Preconditions},
    error::{Error, Result},
    query,
    runtime::FleetHandle,
};

fn saved_body(service: &FleetService) -> Option<&String> {
    service.metadata.as_ref()?.annotations.get(API_SERVER_BODY)
}

fn find(fleet: &FleetHandle, key: &ObjectKey) -> Result<FleetService> {
    match fleet.published.services.get(key) {
        Some(service) if saved_body(&service).is_some() => Ok(service.whole()),
        _ => Err(Error::NotFound(format!(
            "there is no service {key} that was made through these routes"
        ))),
    }
}

/// The service must still be as it is now.
fn unchanged(fleet: &FleetHandle, key: &ObjectKey) -> Result<Preconditions> {
    let version = find(fleet, key)?.metadata.unwrap_or_default().resource_version;
    Ok(Preconditions::version(key, version))
}

fn application_status(name: &str, application: &ApplicationStatus) -> Value {
    let deployments = application.deployments.iter().map(|(name, deployment)| {
        without_empty(json!({"deploymentName": name, "status": deployment.status, "message": deployment.message}))
    });
    without_empty(json!({
        "name": name,
        "status": application.status,
        "message": application.message,
        "serveDeploymentStatus": deployments.collect::<Vec<_>>(),
    }))
}

fn copy_status(copy: &CopyStatus) -> Value {
    let applications = copy
        .applications
        .iter()
        .map(|(name, application)| application_status(name, application));
    without_empty(json!({
        "rayClusterState": copy.ready.then_some("ready"),
        "serviceEndpoint": without_empty(json!({"serve": copy.address})),
        "serveApplicationStatus": applications.collect::<Vec<_>>(),
    }))
}

/// The status is that of the copy which has the most traffic.
fn describe(service: &FleetService) -> Value {
    let metadata = service.metadata.clone().unwrap_or_default();
    let copies = service.status.iter().flat_map(|status| &status.copies);
    let busiest = copies.max_by_key(|copy| (copy.weight, copy.role == CopyRole::Active.name()));
    let status = json!({
        "createdAt": metadata.creation_timestamp,
        "deleteAt": metadata.deletion_timestamp.unwrap_or(Timestamp { seconds: -1, nanos: 0 }),
        "rayServiceStatus": busiest.map(copy_status),
    });
    let body =
        saved_body(service).and_then(|saved| Service::from_annotation(saved, json!(service.spec)["rayService"].take()));
    merged(
        json!(Service {
            name: metadata.name,
            namespace: metadata.namespace,
            ..body.unwrap_or_default()
        }),
        status,
    )
}

async fn apply(call: &Call, body: Service, mut warnings: Vec<String>, preconditions: Preconditions) -> Result<Answer> {
    let key = ObjectKey::new(&body.namespace, &body.name);
    let parsed = call.fleet.query(move |data, _| {
        let manifest = body.ray_service(&data.templates.in_namespace(&body.namespace))?;
        Ok(manifest::read_object("body", &manifest)?)
    });
    let request = Apply {
        input: parsed.await?,
        preconditions,
        adopt: false,
    };
    warnings.extend(call.fleet.apply(&call.caller.actor, request).await?.warnings);
    Ok(Answer {
        body: describe(&find(&call.fleet, &key)?),
        warnings,
    })
}

pub async fn create(call: Call) -> Result<Answer> {
    let (body, warnings) = call.parse_body(|service: &Service| &service.namespace)?;
    let absent = Preconditions::version(&ObjectKey::new(&body.namespace, &body.name), String::new());
    apply(&call, body, warnings, absent).await
}

pub async fn replace(call: Call) -> Result<Answer> {
    let (body, warnings) = call.parse_body(|service: &Service| &service.namespace)?;
    if body.name != call.key.name {
        return Err(Error::invalid_field("name: must be the one in the URL"));
    }
    apply(&call, body, warnings, unchanged(&call.fleet, &call.key)?).await
}

pub async fn get(Call { fleet, key, .. }: Call) -> Result<Answer> {
    Ok(describe(&find(&fleet, &key)?).into())
}

pub async fn list(call: Call) -> Result<Answer> {
    let request = ListServicesRequest {
        page_size: call.number(&["pageSize", "page_size"])?,
        page_token: call.parameter(&["pageToken", "page_token"]).unwrap_or_default(),
        namespace: call.key.namespace,
        ..Default::default()
    };
    let views = &call.fleet.published.services;
    let page = query::services::list(views, call.caller, request, |service| saved_body(service).is_some())?;
    let services: Vec<_> = page.services.iter().map(describe).collect();
    Ok(without_empty(json!({"services": services, "nextPageToken": page.next_page_token})).into())
}

pub async fn delete(Call { fleet, caller, key, .. }: Call) -> Result<Answer> {
    let preconditions = unchanged(&fleet, &key)?;
    fleet
        .command(
            &caller.actor,
            Command::Delete {
                service: key,
                preconditions,
                orphan: false,
            },
        )
        .await?;
    Ok(json!({}).into())
}
