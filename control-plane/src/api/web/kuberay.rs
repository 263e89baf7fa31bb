//! The URLs of KubeRay's API server. `kuberay_compat` has what each does.

use std::sync::Arc;

use axum::{
    Router,
    extract::{FromRequestParts, Query, RawPathParams, Request, State},
    response::Response,
    routing::{MethodFilter, MethodRouter, on},
};
use http::{HeaderValue, Method, header};
use rayfleet_resources::names::ObjectKey;
use rayfleet_startup::join::Role;
use tonic::Status;
use tracing::Instrument;

use super::{error_response, reply};
use crate::{
    api::{Api, invalid, span_of},
    error::Error,
    kuberay_compat::{Answer, Call, clusters, services, templates},
};

pub fn router() -> Router<Arc<Api>> {
    use MethodFilter as M;
    let service = handle(M::GET, services::get)
        .merge(handle(M::PUT, services::replace))
        .merge(handle(M::DELETE, services::delete));
    let kinds = [
        (
            "compute_templates",
            handle(M::GET, templates::list),
            handle(M::POST, templates::create),
            handle(M::GET, templates::get).merge(handle(M::DELETE, templates::delete)),
        ),
        (
            "clusters",
            handle(M::GET, clusters::list),
            handle(M::POST, clusters::create),
            handle(M::GET, clusters::get).merge(handle(M::DELETE, clusters::delete)),
        ),
        (
            "services",
            handle(M::GET, services::list),
            handle(M::POST, services::create),
            service,
        ),
    ];
    let mut router = Router::new();
    for (kind, list, create, one) in kinds {
        for version in ["v1", "v1alpha2"] {
            let inside = format!("/apis/{version}/namespaces/{{namespace}}/{kind}");
            router = router
                .route(&format!("/apis/{version}/{kind}"), list.clone())
                .route(&inside, list.clone().merge(create.clone()));
            router = router.route(&format!("{inside}/{{name}}"), one.clone());
        }
    }
    router
}

fn handle<F>(filter: MethodFilter, work: fn(Call) -> F) -> MethodRouter<Arc<Api>>
where
    F: Future<Output = Result<Answer, Error>> + Send + 'static,
{
    on(filter, move |State(api), request| async move {
        serve(api, request, work)
            .await
            .unwrap_or_else(|status| error_response(&status))
    })
}

async fn serve<F>(api: Arc<Api>, request: Request, work: fn(Call) -> F) -> Result<Response, Status>
where
    F: Future<Output = Result<Answer, Error>>,
{
    let (mut head, body) = request.into_parts();
    let role = if [Method::GET, Method::HEAD].contains(&head.method) {
        Role::Viewer
    } else {
        Role::Editor
    };
    let (caller, body) = api.authenticate_and_read(role, &head, body).await?;
    let path = RawPathParams::from_request_parts(&mut head, &())
        .await
        .map_err(invalid)?;
    let segment = |wanted| path.iter().find(|(name, _)| *name == wanted).map(|(_, value)| value);
    segment("namespace").map_or(Ok(()), |namespace| caller.require(role, namespace))?;
    let key = ObjectKey::new(
        segment("namespace").unwrap_or_default(),
        segment("name").unwrap_or_default(),
    );
    let Query(query) = Query::try_from_uri(&head.uri).map_err(invalid)?;
    let span = span_of(role, "KubeRay API", &head.headers);
    let Answer { body, warnings } = work(Call {
        fleet: api.fleet.clone(),
        caller,
        key,
        query,
        body,
    })
    .instrument(span)
    .await?;
    let mut response = reply(body);
    for warning in warnings.iter().take(10) {
        let plain: String = warning
            .chars()
            .take(300)
            .map(|c| if c.is_ascii() && !c.is_control() { c } else { ' ' })
            .collect();
        if let Ok(value) = HeaderValue::try_from(format!("299 - {plain:?}")) {
            response.headers_mut().append(header::WARNING, value);
        }
    }
    Ok(response)
}
