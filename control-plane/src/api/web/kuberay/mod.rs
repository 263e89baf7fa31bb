//! The routes of KubeRay's API server.

mod clusters;
mod services;
mod templates;

use std::{collections::HashMap, sync::Arc};

use axum::{
    Router,
    body::Bytes,
    extract::{FromRequestParts, Query, RawPathParams, Request, State},
    response::Response,
    routing::{MethodFilter, MethodRouter, on},
};
use http::{HeaderValue, Method, header};
use rayfleet_resources::names::ObjectKey;
use rayfleet_startup::join::Role;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tonic::Status;
use tracing::Instrument;

use super::{refusal, reply};
use crate::{
    access::Principal,
    api::{Api, invalid, span_of, validation},
};

/// A request whose caller has the role for it in its namespace.
struct Call {
    api: Arc<Api>,
    caller: Principal,
    /// From the path. Either part may be empty.
    key: ObjectKey,
    query: HashMap<String, String>,
    body: Bytes,
}

struct Answer {
    body: Value,
    warnings: Vec<String>,
}

impl From<Value> for Answer {
    fn from(body: Value) -> Self {
        Self { body, warnings: Vec::new() }
    }
}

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
        ("services", handle(M::GET, services::list), handle(M::POST, services::create), service),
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
    F: Future<Output = Result<Answer, Status>> + Send + 'static,
{
    on(filter, move |State(api), request| async move {
        serve(api, request, work).await.unwrap_or_else(|status| refusal(&status))
    })
}

async fn serve<F>(api: Arc<Api>, request: Request, work: fn(Call) -> F) -> Result<Response, Status>
where
    F: Future<Output = Result<Answer, Status>>,
{
    let (mut head, body) = request.into_parts();
    let role = if [Method::GET, Method::HEAD].contains(&head.method) { Role::Viewer } else { Role::Editor };
    let (caller, body) = api.let_in(role, &head, body).await?;
    let path = RawPathParams::from_request_parts(&mut head, &()).await.map_err(invalid)?;
    let step = |wanted| path.iter().find(|(name, _)| *name == wanted).map(|(_, value)| value);
    step("namespace").map_or(Ok(()), |namespace| caller.require(role, namespace))?;
    let key = ObjectKey::new(step("namespace").unwrap_or_default(), step("name").unwrap_or_default());
    let Query(query) = Query::try_from_uri(&head.uri).map_err(invalid)?;
    let span = span_of(role, "KubeRay API", &head.headers);
    let Answer { body, warnings } = work(Call { api, caller, key, query, body }).instrument(span).await?;
    let mut response = reply(body);
    for warning in warnings.iter().take(10) {
        let plain: String =
            warning.chars().take(300).map(|c| if c.is_ascii() && !c.is_control() { c } else { ' ' }).collect();
        if let Ok(value) = HeaderValue::try_from(format!("299 - {plain:?}")) {
            response.headers_mut().append(header::WARNING, value);
        }
    }
    Ok(response)
}

impl Call {
    /// With a warning for each field that is not known.
    fn read<T: DeserializeOwned>(&self, namespace: fn(&T) -> &String) -> Result<(T, Vec<String>), Status> {
        let (body, ignored) = rayfleet_kuberay_api::parse(&self.body).map_err(validation::of_fields)?;
        if *namespace(&body) != self.key.namespace {
            return Err(invalid("namespace: must be the one in the URL"));
        }
        Ok((body, ignored.into_iter().map(|field| format!("{field}: is unknown, and was ignored")).collect()))
    }

    fn parameter(&self, names: &[&str]) -> Option<String> {
        names.iter().find_map(|name| self.query.get(*name)).filter(|value| !value.is_empty()).cloned()
    }

    fn number(&self, names: &[&str]) -> Result<u32, Status> {
        self.parameter(names)
            .map_or(Ok(0), |text| text.parse().map_err(|_| invalid(format!("{}: must be a number", names[0]))))
    }
}

/// `more` is added to `object`. KubeRay's API server leaves out what is empty.
fn merged(mut object: Value, more: Value) -> Value {
    let empty = [Value::Null, json!(""), json!([]), json!({})];
    for (name, value) in more.as_object().into_iter().flatten().filter(|(_, value)| !empty.contains(value)) {
        object[name] = value.clone();
    }
    object
}

fn sparse(fields: Value) -> Value {
    merged(json!({}), fields)
}
