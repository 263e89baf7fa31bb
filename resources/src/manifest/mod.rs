//! Turns the files that a user applies into services.

mod document;
pub mod references;

use std::collections::{BTreeMap, BTreeSet};

use document::{Body, Document};

use crate::{
    Problem,
    fleet::{ConfigMap, FleetService, FleetServiceSpec},
    names::ObjectKey,
    yaml,
};

/// All the files of one apply together.
pub const MAX_INPUT_BYTES: usize = 4 << 20;
/// So that a file of garbage does not bury the first mistake.
const MAX_REPORTED: usize = 20;

#[derive(Clone, Copy)]
pub struct Source<'a> {
    /// What errors call it.
    pub name: &'a str,
    pub text: &'a str,
}

/// One line for each mistake, naming file, object, field and cause.
#[derive(Debug, thiserror::Error)]
#[error("{}", .0.iter().take(MAX_REPORTED).map(String::as_str).collect::<Vec<_>>().join("\n"))]
pub struct Invalid(pub Vec<String>);

/// The valid services of an input.
#[derive(Debug)]
pub struct Input {
    pub services: Vec<Submitted>,
    /// What was left out, and why.
    pub notices: Vec<String>,
}

#[derive(Debug)]
pub struct Submitted {
    /// A plain RayService has the default fleet settings here.
    pub service: FleetService,
    is_plain_ray_service: bool,
}

impl Submitted {
    /// What applying this makes of the existing service. A plain RayService keeps its fleet settings, and
    /// those of its ConfigMaps that are still named and not replaced.
    pub fn merged_into(self, existing: Option<&FleetServiceSpec>) -> FleetService {
        let mut service = self.service;
        if let Some(existing) = existing.filter(|_| self.is_plain_ray_service) {
            let FleetServiceSpec { ray_service, mut config_maps, .. } = service.spec;
            let mut missing = references::config_maps(&ray_service.json);
            missing.retain(|name| config_maps.iter().all(|map| map.name != *name));
            config_maps.extend(existing.config_maps.iter().filter(|map| missing.contains(&map.name)).cloned());
            config_maps.sort_by(|a, b| a.name.cmp(&b.name));
            service.spec = FleetServiceSpec { ray_service, config_maps, ..existing.clone() };
        }
        service
    }
}

/// Reads and validates every document. `namespace` is for those that name none.
pub fn read(sources: &[Source<'_>], namespace: &str) -> Result<Input, Invalid> {
    let all_names = || sources.iter().map(|source| source.name).collect::<Vec<_>>().join(", ");
    if sources.iter().map(|source| source.text.len()).sum::<usize>() > MAX_INPUT_BYTES {
        return Err(Invalid(vec![format!("{}: the input is larger than {MAX_INPUT_BYTES} bytes", all_names())]));
    }
    let mut errors = Vec::new();
    let documents = read_documents(sources, namespace, &mut errors);
    let input = assemble(documents, &mut errors);
    if errors.is_empty() && input.services.is_empty() {
        errors.push(format!("{}: there is no FleetService or RayService", all_names()));
    }
    if errors.is_empty() { Ok(input) } else { Err(Invalid(errors)) }
}

fn read_documents(sources: &[Source<'_>], namespace: &str, errors: &mut Vec<String>) -> Vec<Document> {
    let mut documents = Vec::new();
    for source in sources {
        match yaml::documents(source.text) {
            Err(cause) => errors.push(format!("{}: {cause}", source.name)),
            Ok(values) => {
                for (index, value) in values.into_iter().flat_map(document::unwrap_list).enumerate() {
                    match Document::read(source.name, index, value, namespace) {
                        Ok(document) => documents.push(document),
                        Err(error) => errors.push(error),
                    }
                }
            }
        }
    }
    documents
}

fn assemble(documents: Vec<Document>, errors: &mut Vec<String>) -> Input {
    let mut notices = Vec::new();
    let mut config_maps = BTreeMap::new();
    let mut services = Vec::new();
    let mut service_keys = BTreeSet::new();
    for Document { origin, key, body } in documents {
        let is_repeated = match body {
            Body::Other => {
                notices.push(format!("{origin}: skipped; only FleetService, RayService and ConfigMap are applied"));
                false
            }
            Body::ConfigMap(data) => config_maps.insert(key, (origin.clone(), data)).is_some(),
            Body::Service(submitted) => {
                services.push((origin.clone(), *submitted));
                !service_keys.insert(key)
            }
        };
        if is_repeated {
            errors.push(format!("{origin}: appears twice in the input"));
        }
    }

    let mut folded = BTreeSet::new();
    for (origin, Submitted { service, is_plain_ray_service }) in &mut services {
        for name in references::config_maps(&service.spec.ray_service.json) {
            let key = ObjectKey::new(&service.key.namespace, &name);
            if let Some((_, data)) = config_maps.get(&key) {
                service.spec.config_maps.retain(|map| map.name != name);
                service.spec.config_maps.push(ConfigMap { name, data: data.clone() });
                folded.insert(key);
            }
        }
        for Problem { field, cause } in service.problems().0 {
            let field = if *is_plain_ray_service { field.replacen("spec.rayService", "spec", 1) } else { field };
            errors.push(format!("{origin}: {field}: {cause}"));
        }
        service.spec.config_maps.sort_by(|a, b| a.name.cmp(&b.name));
    }
    for (_, (origin, _)) in config_maps.iter().filter(|(key, _)| !folded.contains(key)) {
        notices.push(format!("{origin}: skipped; no service of its namespace in this input names it"));
    }
    Input { services: services.into_iter().map(|(_, submitted)| submitted).collect(), notices }
}
