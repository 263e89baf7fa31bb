//! Turns the files that a user applies into services.

mod budget;
mod companions;
mod document;
mod error;
mod exports;
mod lines;
mod ray_versions;
pub mod references;
mod schema;
mod serve_config;

use std::{
    cell::OnceCell,
    collections::{BTreeMap, BTreeSet},
};

use self::{
    budget::Budget,
    companions::{Beside, Owners},
    document::Body,
    error::MAX_REPORTED,
    lines::LineIndex,
};
pub use self::{
    error::{Invalid, ManifestError},
    exports::equal_but_for_defaults,
};
use crate::{
    Problem, Problems,
    fleet::{ConfigMap, FleetService, FleetServiceSpec, JsonText},
    names::ObjectKey,
    yaml,
};

/// The size limit of all the files of one apply together.
pub const MAX_INPUT_BYTES: usize = 4 << 20;
const MAX_NOTICES: usize = 1000;

#[derive(Clone, Copy)]
pub struct Source<'a> {
    /// The name that error messages use for the source.
    pub name: &'a str,
    pub text: &'a str,
}

/// The valid services of an input.
#[derive(Debug)]
pub struct Input {
    pub services: Vec<Submitted>,
    /// Warnings about skipped documents, and about fields that may not mean what their author intended.
    pub notices: Vec<String>,
}

#[derive(Debug)]
pub struct Submitted {
    /// The service. For a plain RayService, it has the default fleet settings.
    pub service: FleetService,
    /// The `metadata.resourceVersion` in the manifest, which may be that of a Kubernetes object.
    pub resource_version: Option<String>,
    is_plain_ray_service: bool,
}

impl Submitted {
    /// Returns the service that results from applying this one over `existing`. A plain RayService keeps the existing
    /// fleet settings, the companions that it does not replace, and such ConfigMaps if it still refers to them.
    pub fn merged_into(self, existing: Option<&FleetServiceSpec>) -> FleetService {
        let mut service = self.service;
        let Some(existing) = existing else { return service };
        // Overrides are patches, and may rely on a default being written out.
        if (self.is_plain_ray_service || service.spec.overrides == existing.overrides)
            && equal_but_for_defaults(&service.spec.ray_service.tree(), &existing.ray_service.tree())
        {
            service.spec.ray_service = existing.ray_service.clone();
        }
        if self.is_plain_ray_service {
            let FleetServiceSpec {
                ray_service,
                config_maps,
                companions,
                ..
            } = service.spec;
            service.spec = FleetServiceSpec {
                ray_service,
                config_maps,
                companions: companions::merged(&existing.companions, &companions),
                ..existing.clone()
            };
            let mut missing = service.spec.named_config_maps();
            let config_maps = &mut service.spec.config_maps;
            missing.retain(|name| config_maps.iter().all(|map| map.name != *name));
            config_maps.extend(
                existing
                    .config_maps
                    .iter()
                    .filter(|map| missing.contains(&map.name))
                    .cloned(),
            );
            config_maps.sort_by(|a, b| a.name.cmp(&b.name));
        }
        service
    }
}

/// Where a document is in the input.
#[derive(Clone)]
struct Origin {
    source: usize,
    /// The document's path in the source's [`LineIndex`].
    path: String,
    object: String,
    is_plain_ray_service: bool,
}

struct Reader<'a> {
    sources: &'a [Source<'a>],
    line_indexes: Vec<OnceCell<LineIndex>>,
    budget: Budget,
    errors: Vec<ManifestError>,
    notices: Vec<String>,
}

/// Reads and validates every document. `namespace` is the default for documents that have none.
pub fn read(sources: &[Source<'_>], namespace: &str) -> Result<Input, Invalid> {
    let input_error = |cause| input_error(sources, cause);
    let mut reader = Reader::new(sources)?;
    let documents = reader.read_documents(namespace).map_err(input_error)?;
    let services = reader.assemble(documents).map_err(input_error)?;
    if !reader.errors.is_empty() {
        return Err(Invalid(reader.errors));
    }
    if services.is_empty() {
        return Err(input_error("there is no FleetService or RayService".to_owned()));
    }
    Ok(Input {
        services,
        notices: reader.notices,
    })
}

#[derive(Debug, Default)]
pub struct Clusters {
    pub keys: Vec<ObjectKey>,
    pub notices: Vec<String>,
}

/// Validates the RayClusters of an input that has no service.
pub fn read_clusters(sources: &[Source<'_>], namespace: &str) -> Result<Clusters, Invalid> {
    let mut reader = Reader::new(sources)?;
    let documents = reader.read_documents(namespace);
    let documents = documents.map_err(|cause| input_error(sources, cause))?;
    let mut keys = Vec::new();
    if !reader.errors.is_empty() || documents.iter().any(|(_, body)| matches!(body, Body::Service(_))) {
        return Ok(Clusters::default());
    }
    for (origin, body) in documents {
        if let Body::Cluster(key, diagnostics) = body {
            reader.add_errors(&origin, diagnostics.errors);
            reader.add_notices(&origin, diagnostics.warnings);
            keys.push(key);
        }
    }
    if reader.errors.is_empty() {
        let notices = reader.notices;
        Ok(Clusters { keys, notices })
    } else {
        Err(Invalid(reader.errors))
    }
}

fn input_error(sources: &[Source<'_>], cause: String) -> Invalid {
    let names: Vec<_> = sources.iter().take(MAX_REPORTED).map(|source| source.name).collect();
    Invalid(vec![ManifestError {
        file: names.join(", "),
        cause,
        ..ManifestError::default()
    }])
}

/// Like [`read`], for an object that did not come from a file. Its errors have no file or line.
pub fn read_object(name: &str, object: &serde_json::Value) -> Result<Input, Invalid> {
    let text = object.to_string();
    let without_location = |error| ManifestError {
        file: String::new(),
        line: None,
        object: String::new(),
        ..error
    };
    read(&[Source { name, text: &text }], "default")
        .map_err(|it| Invalid(it.0.into_iter().map(without_location).collect()))
}

impl<'a> Reader<'a> {
    fn new(sources: &'a [Source<'a>]) -> Result<Self, Invalid> {
        if sources.iter().map(|source| source.text.len()).sum::<usize>() > MAX_INPUT_BYTES {
            let cause = format!("the input is larger than {MAX_INPUT_BYTES} bytes");
            return Err(input_error(sources, cause));
        }
        Ok(Self {
            sources,
            line_indexes: sources.iter().map(|_| OnceCell::new()).collect(),
            budget: Budget::default(),
            errors: Vec::new(),
            notices: Vec::new(),
        })
    }

    fn locate(&self, origin: &Origin, Problem { field, cause }: Problem) -> ManifestError {
        let Source { name, text } = self.sources[origin.source];
        let field = if origin.is_plain_ray_service {
            field.replacen("spec.rayService", "spec", 1)
        } else {
            field
        };
        let line_index = self.line_indexes[origin.source].get_or_init(|| LineIndex::of(text));
        let line = line_index.line(text, &format!("{}.{field}", origin.path));
        ManifestError {
            file: name.to_owned(),
            line,
            object: origin.object.clone(),
            field,
            cause: error::with_suggestion(&cause),
        }
    }

    fn add_errors(&mut self, origin: &Origin, problems: impl Into<Problems>) {
        for problem in problems
            .into()
            .0
            .into_iter()
            .take(MAX_REPORTED.saturating_sub(self.errors.len()))
        {
            self.errors.push(self.locate(origin, problem));
        }
    }

    fn add_notices(&mut self, origin: &Origin, problems: impl Into<Problems>) {
        for problem in problems
            .into()
            .0
            .into_iter()
            .take(MAX_NOTICES.saturating_sub(self.notices.len()))
        {
            self.notices.push(self.locate(origin, problem).to_string());
        }
    }

    fn skip(&mut self, origin: &Origin, reason: &str) {
        self.add_notices(origin, Problem::new("", format_args!("skipped; {reason}")));
    }

    /// Fails only when the budget is spent. Other errors are collected.
    fn read_documents(&mut self, namespace: &str) -> Result<Vec<(Origin, Body)>, String> {
        let mut documents = Vec::new();
        for (source, Source { name, text }) in self.sources.iter().enumerate() {
            let values = yaml::documents(text).unwrap_or_else(|cause| {
                if self.errors.len() < MAX_REPORTED {
                    self.errors.push(ManifestError {
                        file: (*name).to_owned(),
                        cause,
                        ..ManifestError::default()
                    });
                }
                Vec::new()
            });
            values.iter().for_each(|value| self.budget.charge_document(value));
            self.budget.check()?;
            for (path, value) in (0..)
                .zip(values)
                .flat_map(|(index, it)| document::unwrap_list(format!("[{index}]"), it))
            {
                let key = document::key(&value, namespace);
                let kind = value["kind"].as_str().unwrap_or_default();
                let object = if key.name.is_empty() {
                    format!("{kind:.64}")
                } else {
                    format!("{kind:.64} {:.128}", key.to_string())
                };
                let origin = Origin {
                    source,
                    path,
                    object,
                    is_plain_ray_service: kind == "RayService",
                };
                match document::read(value, key) {
                    Ok(body) => documents.push((origin, body)),
                    Err(problems) => self.add_errors(&origin, problems),
                }
            }
        }
        Ok(documents)
    }

    fn assemble(&mut self, documents: Vec<(Origin, Body)>) -> Result<Vec<Submitted>, String> {
        let mut config_maps = BTreeMap::new();
        let mut beside = BTreeMap::new();
        let mut services = Vec::new();
        let mut service_keys = BTreeSet::new();
        for (origin, body) in documents {
            let is_repeated = match body {
                Body::Skipped(reason) => {
                    self.skip(&origin, reason);
                    false
                }
                Body::Cluster(..) => {
                    self.skip(&origin, document::NOT_FOR_THE_FLEET);
                    false
                }
                Body::Companion(it) => {
                    let id = (it.namespace.clone(), it.companion.id.clone());
                    beside.insert(id, (origin.clone(), *it)).is_some()
                }
                Body::ConfigMap(key, data) => config_maps.insert(key, (origin.clone(), data)).is_some(),
                Body::Service(submitted) => {
                    let is_new = service_keys.insert(submitted.service.key.clone());
                    services.push((origin.clone(), *submitted));
                    !is_new
                }
            };
            if is_repeated {
                self.add_errors(&origin, Problem::new("", "appears twice in the input"));
            }
        }
        self.add_companions(beside.into_values().collect(), &mut services)?;
        let mut referenced = BTreeSet::new();
        for (origin, Submitted { service, .. }) in &mut services {
            for name in service.spec.named_config_maps() {
                let key = ObjectKey::new(&service.key.namespace, &name);
                if let Some((_, Ok(data))) = config_maps.get(&key) {
                    self.budget.charge_config_map(data);
                    self.budget.check()?;
                    service.spec.config_maps.retain(|map| map.name != name);
                    service.spec.config_maps.push(ConfigMap {
                        name,
                        data: data.clone(),
                    });
                }
                referenced.insert(key);
            }
            self.check(origin, service);
            service.spec.companions = companions::merged(&[], &service.spec.companions);
            service.spec.config_maps.sort_by(|a, b| a.name.cmp(&b.name));
        }
        for (key, (origin, data)) in config_maps {
            if !referenced.contains(&key) {
                self.skip(&origin, "no service of its namespace in this input names it");
            } else if let Err(problems) = data {
                self.add_errors(&origin, problems);
            }
        }
        Ok(services.into_iter().map(|(_, submitted)| submitted).collect())
    }

    fn add_companions(
        &mut self,
        beside: Vec<(Origin, Beside)>,
        services: &mut [(Origin, Submitted)],
    ) -> Result<(), String> {
        if beside.is_empty() {
            return Ok(());
        }
        let owners = Owners::of(services.iter().map(|(_, submitted)| &submitted.service));
        let mut added = BTreeMap::<_, Vec<_>>::new();
        for (origin, beside) in beside {
            let text = JsonText::from(beside.companion.object.clone());
            for index in owners
                .find(&beside)
                .map_err(|notice| self.add_notices(&origin, notice))
                .unwrap_or_default()
            {
                self.budget.charge_document(&beside.companion.object);
                self.budget.check()?;
                added.entry(index).or_default().push(text.clone());
            }
        }
        for (index, added) in added {
            let companions = &mut services[index].1.service.spec.companions;
            *companions = companions::merged(companions, &added);
        }
        Ok(())
    }

    fn check(&mut self, origin: &Origin, service: &FleetService) {
        let diagnostics = schema::check_ray_service(&service.spec.ray_service.tree());
        let mut schema_errors = Problems::default();
        schema_errors.nest("spec.rayService", diagnostics.errors);
        let mut warnings = Problems::default();
        warnings.nest("spec.rayService", diagnostics.warnings);
        let mut other_errors = service.problems();
        if schema_errors.0.is_empty() && other_errors.0.is_empty() {
            schema_errors = override_schema_errors(service);
        }
        // Validation finds some of the same errors as the schema check, but describes them less well.
        let known: BTreeSet<_> = schema_errors.0.iter().map(|known| &known.field).collect();
        other_errors.0.retain(|other| {
            let next = known.range::<&String, _>(&other.field..).next();
            !next.is_some_and(|known| known.starts_with(&other.field))
        });
        self.add_errors(origin, schema_errors);
        self.add_errors(origin, other_errors);
        self.add_notices(origin, warnings);
    }
}

/// Checks the result of each override alone against the schemas.
fn override_schema_errors(service: &FleetService) -> Problems {
    let mut errors = Problems::default();
    if service.spec.overrides.is_empty() {
        return errors;
    }
    let revision = service.spec.revision();
    for index in 0..revision.overrides.len() {
        let Ok(variant) = revision.variant(&[index], &service.annotations) else {
            continue;
        };
        for problem in schema::check_ray_service(&variant.ray_service.tree()).errors.0 {
            errors.add(
                format!("spec.overrides[{index}]"),
                format_args!("after it, rayService.{problem}"),
            );
        }
    }
    errors
}
