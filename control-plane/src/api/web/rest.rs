//! Turns a REST request's path, query and body into the request of a gRPC call.

use std::sync::Arc;

use axum::{
    Router,
    extract::{FromRequestParts, Query, RawPathParams, Request, State},
    response::Response,
    routing::{MethodFilter, get, on},
};
use http::header;
use prost_reflect::{Kind, MessageDescriptor};
use serde_json::{Value, json};
use tonic::Status;
use tracing::Instrument;

use super::{
    error_response, openapi, reply,
    routes::{PREFIX, ROUTES, Route},
};
use crate::api::{Api, invalid, span_of};

pub fn router() -> Router<Arc<Api>> {
    let router = Router::new().route(
        &format!("{PREFIX}/openapi.json"),
        get(async || reply(openapi::DOCUMENT.clone())),
    );
    ROUTES.iter().fold(router, |router, route| {
        let filter = MethodFilter::try_from(route.method.clone()).unwrap_or(MethodFilter::GET);
        let answer = async move |State(api), request| {
            serve(api, route, request)
                .await
                .unwrap_or_else(|status| error_response(&status))
        };
        router.route(&route.path, on(filter, answer))
    })
}

async fn serve(api: Arc<Api>, route: &Route, request: Request) -> Result<Response, Status> {
    let (mut head, body) = request.into_parts();
    let (caller, body) = api.authenticate_and_read(route.role(), &head, body).await?;
    let is_yaml = head
        .headers
        .get(header::CONTENT_TYPE)
        .and_then(|it| it.to_str().ok())
        .is_some_and(|it| it.contains("yaml"));
    let (message, text) = (
        route.call.input(),
        str::from_utf8(&body).map_err(|_| invalid("the body is not UTF-8"))?,
    );
    let mut fields = match text {
        "" => json!({}),
        _ if is_yaml && message.get_field_by_name("manifests").is_some() => {
            json!({"manifests": [{"name": "body", "text": text}]})
        }
        _ => Value::Object(
            serde_json::from_str(text).map_err(|error| invalid(format!("the body is no JSON object: {error}")))?,
        ),
    };
    let Query::<Vec<(String, String)>>(query) = Query::try_from_uri(&head.uri).map_err(invalid)?;
    query
        .iter()
        .try_for_each(|(name, text)| set(&mut fields, &message, name, text))?;
    // Last, so that neither body nor query can name another object than the path does.
    for (name, text) in &RawPathParams::from_request_parts(&mut head, &())
        .await
        .map_err(invalid)?
    {
        let name = if message.get_field_by_name(name).is_some() {
            name.to_owned()
        } else {
            format!("service.{name}")
        };
        set(&mut fields, &message, &name, text)?;
    }
    let span = span_of(route.role(), &route.grpc_path(), &head.headers);
    (route.handler)(api, caller, fields).instrument(span).await
}

/// `path` is a field's name, or `FIELD.FIELD`. The JSON form takes numbers in quotes, but no flags.
fn set(fields: &mut Value, message: &MessageDescriptor, path: &str, text: &str) -> Result<(), Status> {
    let (name, rest) = path
        .split_once('.')
        .map_or((path, None), |(name, rest)| (name, Some(rest)));
    let unknown = || invalid(format!("{path:.64}: is no parameter of this route"));
    let field = message
        .get_field_by_json_name(name)
        .or_else(|| message.get_field_by_name(name))
        .ok_or_else(unknown)?;
    if !fields.is_object() {
        *fields = json!({});
    }
    let slot = &mut fields[field.json_name()];
    *slot = match (field.kind(), rest) {
        (Kind::Message(inner), Some(rest)) if !field.is_list() && !field.is_map() => {
            return set(slot, &inner, rest, text);
        }
        (_, Some(_)) => return Err(unknown()),
        (Kind::Bool, _) => json!(
            text.parse::<bool>()
                .map_err(|_| invalid(format!("{name}: must be true or false")))?
        ),
        _ if field.is_list() => {
            let mut items = slot.as_array_mut().map(std::mem::take).unwrap_or_default();
            items.push(json!(text));
            items.into()
        }
        _ => json!(text),
    };
    Ok(())
}
