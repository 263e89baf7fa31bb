//! The objects that go to each member beside a copy's RayService.

use std::{collections::BTreeMap, fmt, str::FromStr};

use serde::Deserialize;
use serde_json::Value;

use crate::{Problem, Problems, names, problem, ray::Dependency};

/// No other kind passes through the fleet, so neither Secrets nor RBAC do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum CompanionKind {
    ServiceAccount,
    PersistentVolumeClaim,
    Service,
    PodDisruptionBudget,
    NetworkPolicy,
    ServiceMonitor,
    PodMonitor,
    ExternalSecret,
}

impl CompanionKind {
    const ALL: [Self; 8] = [
        Self::ServiceAccount,
        Self::PersistentVolumeClaim,
        Self::Service,
        Self::PodDisruptionBudget,
        Self::NetworkPolicy,
        Self::ServiceMonitor,
        Self::PodMonitor,
        Self::ExternalSecret,
    ];

    /// The kind of an object. `None` also for one of the same name in another API group, such as Knative's Service.
    pub fn of(object: &Value) -> Option<Self> {
        let kind: Self = object["kind"].as_str()?.parse().ok()?;
        let group = object["apiVersion"].as_str()?.rsplit_once('/').map_or("", |it| it.0);
        (group == kind.group_and_plural().0).then_some(kind)
    }

    pub fn group_and_plural(self) -> (&'static str, &'static str) {
        match self {
            Self::ServiceAccount => ("", "serviceaccounts"),
            Self::PersistentVolumeClaim => ("", "persistentvolumeclaims"),
            Self::Service => ("", "services"),
            Self::PodDisruptionBudget => ("policy", "poddisruptionbudgets"),
            Self::NetworkPolicy => ("networking.k8s.io", "networkpolicies"),
            Self::ServiceMonitor => ("monitoring.coreos.com", "servicemonitors"),
            Self::PodMonitor => ("monitoring.coreos.com", "podmonitors"),
            Self::ExternalSecret => ("external-secrets.io", "externalsecrets"),
        }
    }

    fn listed() -> String {
        Self::ALL.map(|kind| kind.to_string()).join(", ")
    }
}

impl fmt::Display for CompanionKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

impl FromStr for CompanionKind {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = Self::ALL.into_iter().find(|kind| kind.to_string() == text);
        found.ok_or_else(|| format!("must be one of {}", Self::listed()))
    }
}

/// What identifies a companion in its namespace.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CompanionId {
    pub kind: CompanionKind,
    pub name: String,
}

impl fmt::Display for CompanionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind, self.name)
    }
}

/// A valid companion.
pub struct Companion {
    pub id: CompanionId,
    /// The version in its `apiVersion`.
    pub version: String,
    pub object: Value,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Metadata {
    name: String,
    #[serde(default)]
    labels: BTreeMap<String, String>,
    #[serde(default)]
    annotations: BTreeMap<String, String>,
}

impl Companion {
    /// Checks what rayfleet relies on. The member's API server checks the rest.
    pub fn parse(object: Value) -> Result<Self, Problems> {
        let Some(kind) = CompanionKind::of(&object) else {
            let cause = format_args!(
                "must be one of {}, with its own apiVersion. Secrets and RBAC never pass through the fleet",
                CompanionKind::listed()
            );
            return Err(Problem::new("kind", cause).into());
        };
        if !object["metadata"].is_object() {
            return Err(Problem::new("metadata", "must be an object with a name").into());
        }
        let metadata: Metadata = problem::parse(&object["metadata"]).map_err(|it| it.under("metadata"))?;
        let api_version = object["apiVersion"].as_str().unwrap_or_default();
        let version = api_version.rsplit('/').next().unwrap_or_default().to_owned();

        let mut problems = Problems::default();
        problems.check("apiVersion", names::dns_label(&version));
        problems.check("metadata.name", names::dns_subdomain(&metadata.name));
        names::check_labels(&mut problems, "metadata.labels", &metadata.labels);
        for (field, entries) in [("labels", &metadata.labels), ("annotations", &metadata.annotations)] {
            let is_free = entries.keys().all(|key| !key.starts_with("rayfleet.dev/"));
            problems.require(
                is_free,
                format!("metadata.{field}"),
                "keys under rayfleet.dev/ are reserved",
            );
        }
        if kind == CompanionKind::Service {
            problems.require(!is_exposed_service(&object), "spec", EXPOSED);
            let is_reserved = metadata.name.starts_with("rayfleet-") || metadata.name.ends_with("-fleet-svc");
            problems.require(
                !is_reserved,
                "metadata.name",
                "is reserved for the agent's own Services",
            );
        }
        problems.into_result()?;
        let id = CompanionId {
            kind,
            name: metadata.name,
        };
        Ok(Self { id, version, object })
    }

    /// The object that pods may need, and that this one is or brings about.
    pub fn provides(&self) -> Option<Dependency> {
        let CompanionId { kind, name } = &self.id;
        match kind {
            CompanionKind::ServiceAccount | CompanionKind::PersistentVolumeClaim => {
                Some(Dependency::new(&kind.to_string(), name))
            }
            CompanionKind::ExternalSecret => {
                let target = self.object["spec"]["target"]["name"].as_str();
                Some(Dependency::new("Secret", target.unwrap_or(name)))
            }
            _ => None,
        }
    }
}

pub(crate) const EXPOSED: &str = "only a Service of type ClusterIP without externalIPs goes with a copy, since any other \
    would open a way past the gateways";

pub(crate) fn is_exposed_service(object: &Value) -> bool {
    let spec = &object["spec"];
    let is_internal = spec["type"].is_null() || spec["type"] == "ClusterIP";
    let has_external_ips = spec["externalIPs"].as_array().is_some_and(|it| !it.is_empty());
    CompanionKind::of(object) == Some(CompanionKind::Service) && (!is_internal || has_external_ips)
}
