//! Reads the objects beside a service, and finds the services that each goes with.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::exports;
use crate::{
    Problem, Problems,
    fleet::{self, Companion, CompanionId, FleetService, JsonText},
    names::ObjectKey,
    problem,
    ray::{Dependency, dependency},
};

/// An annotation that names the service that an object goes with.
const SERVICE: &str = "rayfleet.dev/service";

/// The fields that a cluster fills in, and that hold only there.
const CLUSTER_FIELDS: [&str; 10] = [
    "/status",
    "/secrets",
    "/metadata/namespace",
    "/spec/clusterIPs",
    "/spec/ipFamilies",
    "/spec/volumeName",
    "/metadata/annotations/pv.kubernetes.io~1bind-completed",
    "/metadata/annotations/pv.kubernetes.io~1bound-by-controller",
    "/metadata/annotations/volume.kubernetes.io~1selected-node",
    "/metadata/annotations/rayfleet.dev~1service",
];

/// A companion in a document of its own.
pub struct Beside {
    pub namespace: String,
    pub companion: Companion,
    /// The value of [`SERVICE`].
    service: Option<String>,
}

/// Why an object of a companion's kind goes with no service, if that is clear from the object alone.
pub fn reason_to_skip(object: &Value) -> Option<&'static str> {
    let mut owners = object["metadata"]["ownerReferences"].as_array().into_iter().flatten();
    if owners.any(|owner| owner["controller"] == true) {
        Some("another object has made it")
    } else {
        fleet::is_exposed_service(object).then_some(fleet::EXPOSED)
    }
}

pub fn read(mut object: Value, key: ObjectKey) -> Result<Beside, Problems> {
    let service = object["metadata"]["annotations"][SERVICE].as_str().map(str::to_owned);
    let is_export = !object["metadata"]["uid"].is_null();
    let mut unwanted: Vec<_> = exports::SERVER_METADATA.map(|name| format!("/metadata/{name}")).into();
    // An author may bind a claim to a volume that every member has.
    let is_authors = |path: &str| !is_export && ["/spec/volumeName", "/spec/ipFamilies", "/secrets"].contains(&path);
    unwanted.extend(
        CLUSTER_FIELDS
            .into_iter()
            .filter(|path| !is_authors(path))
            .map(str::to_owned),
    );
    if object["spec"]["clusterIP"] != "None" {
        unwanted.push("/spec/clusterIP".to_owned());
    }
    for path in unwanted {
        let (parent, field) = path.rsplit_once('/').unwrap_or_default();
        if let Some(Value::Object(fields)) = object.pointer_mut(parent) {
            fields.remove(&field.replace("~1", "/"));
        }
    }
    if let Some(Value::Object(metadata)) = object.get_mut("metadata") {
        for field in ["labels", "annotations"] {
            let Some(entries) = metadata.remove(field) else {
                continue;
            };
            let mut entries: BTreeMap<String, String> =
                problem::parse(&entries).map_err(|it| it.under(&format!("metadata.{field}")))?;
            exports::drop_tracking_keys(&mut entries);
            if !entries.is_empty() {
                metadata.insert(field.to_owned(), json!(entries));
            }
        }
    }
    Ok(Beside {
        namespace: key.namespace,
        companion: Companion::parse(object)?,
        service,
    })
}

/// The services of an input, by what ties an object to them. Each is known by its index.
#[derive(Default)]
pub struct Owners {
    by_namespace: BTreeMap<String, BTreeMap<String, usize>>,
    by_dependency: BTreeMap<(String, Dependency), Vec<usize>>,
}

impl Owners {
    pub fn of<'a>(services: impl Iterator<Item = &'a FleetService>) -> Self {
        let mut owners = Self::default();
        for (index, FleetService { key, spec, .. }) in services.enumerate() {
            let neighbours = owners.by_namespace.entry(key.namespace.clone()).or_default();
            neighbours.insert(key.name.clone(), index);
            let mut needs = BTreeSet::new();
            dependency::collect(&spec.ray_service.tree(), &mut needs);
            for needed in needs {
                owners
                    .by_dependency
                    .entry((key.namespace.clone(), needed))
                    .or_default()
                    .push(index);
            }
        }
        owners
    }

    /// Fails with why it is skipped.
    pub fn find(&self, beside: &Beside) -> Result<Vec<usize>, Problem> {
        let skipped = |cause: &str| Problem::new("", format_args!("skipped; {cause}"));
        let neighbours = self.by_namespace.get(&beside.namespace);
        let neighbours = neighbours.ok_or_else(|| skipped("this input has no service in its namespace"))?;
        if let Some(name) = &beside.service {
            let found = neighbours.get(name).map(|index| vec![*index]);
            return found.ok_or_else(|| skipped(&format!("{SERVICE} names no service of its namespace in this input")));
        }
        let provided = beside.companion.provides().map(|it| (beside.namespace.clone(), it));
        match provided.and_then(|provided| self.by_dependency.get(&provided)) {
            Some(users) => Ok(users.clone()),
            None if neighbours.len() == 1 => Ok(neighbours.values().copied().collect()),
            None => Err(skipped(&format!(
                "annotate it with {SERVICE}: NAME to say which service it goes with"
            ))),
        }
    }
}

/// `older` and `newer` together, sorted. One in `newer` takes the place of its namesake in `older`.
pub fn merged(older: &[JsonText], newer: &[JsonText]) -> Vec<JsonText> {
    let id = |text: &JsonText| -> Option<CompanionId> { Some(Companion::parse(text.tree()).ok()?.id) };
    let replaced: BTreeSet<_> = newer.iter().filter_map(id).collect();
    let kept = older
        .iter()
        .filter(|it| id(it).is_none_or(|id| !replaced.contains(&id)));
    let mut all: Vec<_> = kept.chain(newer).cloned().collect();
    all.sort_by_cached_key(id);
    all
}
