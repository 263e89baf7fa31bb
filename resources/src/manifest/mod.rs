//! Turns the files that a user applies into services.

mod document;
mod error;
mod exports;
mod lines;
mod proofread;
pub mod references;
mod serve_config;

use std::{
    cell::OnceCell,
    collections::{BTreeMap, BTreeSet},
};

pub use self::error::{Invalid, ManifestError};
use self::{document::Body, error::MAX_REPORTED, lines::Outline};
use crate::{
    Problem, Problems,
    fleet::{ConfigMap, FleetService, FleetServiceSpec},
    names::ObjectKey,
    yaml,
};

/// All the files of one apply together.
pub const MAX_INPUT_BYTES: usize = 4 << 20;
const MAX_NOTICES: usize = 1000;

#[derive(Clone, Copy)]
pub struct Source<'a> {
    /// What errors call it.
    pub name: &'a str,
    pub text: &'a str,
}

/// The valid services of an input.
#[derive(Debug)]
pub struct Input {
    pub services: Vec<Submitted>,
    /// What was left out, and what may not mean what its author meant.
    pub notices: Vec<String>,
}

#[derive(Debug)]
pub struct Submitted {
    /// A plain RayService has the default fleet settings here.
    pub service: FleetService,
    /// As written, so perhaps that of a Kubernetes object.
    pub resource_version: Option<String>,
    is_plain_ray_service: bool,
}

impl Submitted {
    /// What applying this makes of the existing service. A plain RayService keeps its fleet settings, and
    /// those of its ConfigMaps that are still named and not replaced.
    pub fn merged_into(self, existing: Option<&FleetServiceSpec>) -> FleetService {
        let mut service = self.service;
        let Some(existing) = existing else { return service };
        // Overrides are patches, and may rely on a default being written out.
        if (self.is_plain_ray_service || service.spec.overrides == existing.overrides)
            && exports::mean_the_same(&service.spec.ray_service.tree(), &existing.ray_service.tree())
        {
            service.spec.ray_service = existing.ray_service.clone();
        }
        if self.is_plain_ray_service {
            let FleetServiceSpec { ray_service, config_maps, .. } = service.spec;
            service.spec = FleetServiceSpec { ray_service, config_maps, ..existing.clone() };
            let mut missing = service.spec.named_config_maps();
            let config_maps = &mut service.spec.config_maps;
            missing.retain(|name| config_maps.iter().all(|map| map.name != *name));
            config_maps.extend(existing.config_maps.iter().filter(|map| missing.contains(&map.name)).cloned());
            config_maps.sort_by(|a, b| a.name.cmp(&b.name));
        }
        service
    }
}

/// Where a document stands.
#[derive(Clone)]
struct Origin {
    source: usize,
    /// In the source's [`Outline`].
    path: String,
    object: String,
    is_plain_ray_service: bool,
}

struct Reader<'a> {
    sources: &'a [Source<'a>],
    outlines: Vec<OnceCell<Outline>>,
    mistakes: Vec<ManifestError>,
    notices: Vec<String>,
}

/// Reads and validates every document. `namespace` is for those that name none.
pub fn read(sources: &[Source<'_>], namespace: &str) -> Result<Input, Invalid> {
    let of_all = |cause: String| {
        let file = sources.iter().take(MAX_REPORTED).map(|source| source.name).collect::<Vec<_>>().join(", ");
        Invalid(vec![ManifestError { file, cause, ..ManifestError::default() }])
    };
    if sources.iter().map(|source| source.text.len()).sum::<usize>() > MAX_INPUT_BYTES {
        return Err(of_all(format!("the input is larger than {MAX_INPUT_BYTES} bytes")));
    }
    let outlines = sources.iter().map(|_| OnceCell::new()).collect();
    let mut reader = Reader { sources, outlines, mistakes: Vec::new(), notices: Vec::new() };
    let documents = reader.read_documents(namespace);
    let services = reader.assemble(documents);
    match () {
        () if !reader.mistakes.is_empty() => Err(Invalid(reader.mistakes)),
        () if services.is_empty() => Err(of_all("there is no FleetService or RayService".to_owned())),
        () => Ok(Input { services, notices: reader.notices }),
    }
}

/// The same for an object that a program holds, whose lines would mean nothing to anyone.
pub fn read_object(name: &str, object: &serde_json::Value) -> Result<Input, Invalid> {
    let text = object.to_string();
    let unplaced = |mistake| ManifestError { file: String::new(), line: None, object: String::new(), ..mistake };
    read(&[Source { name, text: &text }], "default").map_err(|it| Invalid(it.0.into_iter().map(unplaced).collect()))
}

impl Reader<'_> {
    fn locate(&self, origin: &Origin, Problem { field, cause }: Problem) -> ManifestError {
        let Source { name, text } = self.sources[origin.source];
        let field = if origin.is_plain_ray_service { field.replacen("spec.rayService", "spec", 1) } else { field };
        let outline = self.outlines[origin.source].get_or_init(|| Outline::of(text));
        let line = outline.line(text, &format!("{}.{field}", origin.path));
        ManifestError {
            file: name.to_owned(),
            line,
            object: origin.object.clone(),
            field,
            cause: error::with_fix(&cause),
        }
    }

    fn refuse(&mut self, origin: &Origin, problems: impl Into<Problems>) {
        for problem in problems.into().0.into_iter().take(MAX_REPORTED.saturating_sub(self.mistakes.len())) {
            self.mistakes.push(self.locate(origin, problem));
        }
    }

    fn remark(&mut self, origin: &Origin, problems: impl Into<Problems>) {
        for problem in problems.into().0.into_iter().take(MAX_NOTICES.saturating_sub(self.notices.len())) {
            self.notices.push(self.locate(origin, problem).to_string());
        }
    }

    fn read_documents(&mut self, namespace: &str) -> Vec<(Origin, Body)> {
        let mut documents = Vec::new();
        for (source, Source { name, text }) in self.sources.iter().enumerate() {
            let values = yaml::documents(text).unwrap_or_else(|cause| {
                let mistake = ManifestError { file: (*name).to_owned(), cause, ..ManifestError::default() };
                self.mistakes.extend((self.mistakes.len() < MAX_REPORTED).then_some(mistake));
                Vec::new()
            });
            for (path, value) in
                (0..).zip(values).flat_map(|(index, it)| document::unwrap_list(format!("[{index}]"), it))
            {
                let (key, kind) = (document::key(&value, namespace), value["kind"].as_str().unwrap_or_default());
                let object = if key.name.is_empty() {
                    format!("{kind:.64}")
                } else {
                    format!("{kind:.64} {:.128}", key.to_string())
                };
                let origin = Origin { source, path, object, is_plain_ray_service: kind == "RayService" };
                match document::read(value, key) {
                    Ok(body) => documents.push((origin, body)),
                    Err(problems) => self.refuse(&origin, problems),
                }
            }
        }
        documents
    }

    fn assemble(&mut self, documents: Vec<(Origin, Body)>) -> Vec<Submitted> {
        let (mut config_maps, mut services, mut service_keys) = (BTreeMap::new(), Vec::new(), BTreeSet::new());
        for (origin, body) in documents {
            let is_repeated = match body {
                Body::Other => {
                    self.remark(
                        &origin,
                        Problem::new("", "skipped; only FleetService, RayService and ConfigMap are applied"),
                    );
                    false
                }
                Body::ConfigMap(key, data) => config_maps.insert(key, (origin.clone(), data)).is_some(),
                Body::Service(submitted) => {
                    let is_new = service_keys.insert(submitted.service.key.clone());
                    services.push((origin.clone(), *submitted));
                    !is_new
                }
            };
            if is_repeated {
                self.refuse(&origin, Problem::new("", "appears twice in the input"));
            }
        }
        let mut folded = BTreeSet::new();
        for (origin, Submitted { service, .. }) in &mut services {
            for name in service.spec.named_config_maps() {
                let key = ObjectKey::new(&service.key.namespace, &name);
                if let Some((_, Ok(data))) = config_maps.get(&key) {
                    service.spec.config_maps.retain(|map| map.name != name);
                    service.spec.config_maps.push(ConfigMap { name, data: data.clone() });
                }
                folded.insert(key);
            }
            self.check(origin, service);
            service.spec.config_maps.sort_by(|a, b| a.name.cmp(&b.name));
        }
        for (key, (origin, data)) in config_maps {
            match data {
                _ if !folded.contains(&key) => {
                    self.remark(
                        &origin,
                        Problem::new("", "skipped; no service of its namespace in this input names it"),
                    );
                }
                Err(problems) => self.refuse(&origin, problems),
                Ok(_) => {}
            }
        }
        services.into_iter().map(|(_, submitted)| submitted).collect()
    }

    fn check(&mut self, origin: &Origin, service: &FleetService) {
        let (proofs, mut errors, mut doubts) =
            (proofread::of(&service.spec.ray_service.tree()), Problems::default(), Problems::default());
        errors.nest("spec.rayService", proofs.errors);
        doubts.nest("spec.rayService", proofs.doubts);
        let mut rest = service.problems();
        let revision = (errors.0.is_empty() && rest.0.is_empty() && !service.spec.overrides.is_empty())
            .then(|| service.spec.revision());
        for index in 0..revision.as_ref().map_or(0, |revision| revision.overrides.len()) {
            let Some(Ok(variant)) = revision.as_ref().map(|revision| revision.variant(&[index], &service.annotations))
            else {
                continue;
            };
            for problem in proofread::of(&variant.ray_service.tree()).errors.0 {
                errors.add(format!("spec.overrides[{index}]"), format_args!("after it, rayService.{problem}"));
            }
        }
        // Validation comes upon the same mistakes, but can say less about them.
        rest.0.retain(|other| !errors.0.iter().any(|known| known.field.starts_with(&other.field)));
        self.refuse(origin, errors);
        self.refuse(origin, rest);
        self.remark(origin, doubts);
    }
}
