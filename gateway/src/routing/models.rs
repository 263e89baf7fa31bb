//! Chooses by the request's model among the services that share a host.

use std::sync::Arc;

use http::{HeaderMap, Method, request::Parts};
use percent_encoding::percent_decode_str;
use rayfleet_openai::Request;
use rayfleet_reasons::gateway::GatewayError;
use serde_json::{Value, json};

use super::{Service, access::Access};
use crate::message::RequestBody;

const MODELS_PATH: &str = "/v1/models";

/// The services of a host that one caller may use. There is at least one. The caller learns nothing of the others.
pub struct Models<'a>(Vec<&'a Arc<Service>>);

impl<'a> Models<'a> {
    pub fn admit(services: &'a [Arc<Service>], access: &Access, headers: &HeaderMap) -> Result<Self, GatewayError> {
        let key = access.services_for(headers);
        let is_usable = |service: &&Arc<Service>| {
            !service.route().config.needs_key || key.is_some_and(|names| names.contains(&service.name))
        };
        let usable: Vec<_> = services.iter().filter(is_usable).collect();
        match key {
            _ if !usable.is_empty() => Ok(Self(usable)),
            Some(_) => Err(GatewayError::KeyNotAllowed),
            None => Err(GatewayError::KeyRequired),
        }
    }

    /// The one that uses the least memory.
    pub fn least_loaded(&self) -> &'a Arc<Service> {
        let services = self.0.iter().copied();
        services
            .min_by_key(|service| service.memory.bytes())
            .unwrap_or(self.0[0])
    }

    /// `None` unless the request asks for the list of models.
    pub fn list_for(&self, head: &Parts) -> Option<Value> {
        if head.method != Method::GET || !head.uri.path().ends_with(MODELS_PATH) {
            return None;
        }
        let mut data = Vec::new();
        for service in &self.0 {
            let describe = |id| json!({"id": id, "object": "model", "created": 0, "owned_by": service.name.namespace});
            data.extend(service.route().config.models().iter().map(describe));
        }
        Some(json!({"object": "list", "data": data}))
    }

    pub fn choose(&self, head: &Parts, body: &RequestBody) -> Result<&'a Arc<Service>, GatewayError> {
        let model = named_model(head, body).ok_or(if body.lacked_memory {
            GatewayError::TooManyHeld
        } else {
            GatewayError::ModelRequired
        })?;
        let with = |model: &str| {
            let mut services = self.0.iter().copied();
            services.find(|service| service.route().config.models().iter().any(|it| it == model))
        };
        // `ray.serve.llm` calls a LoRA adapter BASE:ADAPTER.
        with(&model)
            .or_else(|| with(model.split_once(':')?.0))
            .ok_or(GatewayError::UnknownModel)
    }
}

fn named_model(head: &Parts, body: &RequestBody) -> Option<String> {
    match head.uri.path().split_once(MODELS_PATH) {
        Some((_, rest)) => Some(
            percent_decode_str(rest.strip_prefix('/')?)
                .decode_utf8_lossy()
                .into_owned(),
        ),
        None => Request::parse(body.whole()?)?.model(),
    }
}
