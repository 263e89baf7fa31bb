//! Asks Kubernetes which of the rights that the agent needs it lacks.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::authorization::v1::{ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec};
use kube::{Api, Client, api::PostParams};
use rayfleet_resources::fleet::CompanionKind;

use crate::fleet::membership::Membership;

const REVIEWS_AT_ONCE: usize = 16;
/// Each namespace takes some 80 requests, and all are set up by one template.
const MAX_NAMESPACES: usize = 8;
const MANAGE: &str = "get list watch create patch delete";

/// An API group, its resources, and the verbs on each.
type Rule = (&'static str, &'static str, &'static str);

const WHERE_RAY_RUNS: [Rule; 15] = [
    ("ray.io", "rayservices rayclusters", MANAGE),
    ("ray.io", "rayservices/status rayclusters/status", "patch"),
    ("ray.io", "rayservices/finalizers rayclusters/finalizers", "update"),
    ("", "pods services", MANAGE),
    ("", "configmaps", "get create patch delete"),
    ("", "secrets serviceaccounts", "get create"),
    ("", "persistentvolumeclaims", "get"),
    ("", "events", "create list"),
    ("", "resourcequotas", "list watch"),
    ("networking.k8s.io", "ingresses", MANAGE),
    ("policy", "poddisruptionbudgets", MANAGE),
    ("batch", "jobs", "get create delete"),
    ("rbac.authorization.k8s.io", "roles", "get create"),
    ("rbac.authorization.k8s.io", "rolebindings", "get create patch"),
    ("", "pods/resize", "patch"),
];
const IN_THE_WHOLE_CLUSTER: [Rule; 3] = [
    ("", "nodes", "list watch"),
    ("", "namespaces", "get create"),
    ("storage.k8s.io", "storageclasses", "get"),
];

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Right {
    /// Empty for all.
    namespace: String,
    group: &'static str,
    resource: &'static str,
    verb: &'static str,
}

fn of_companion(kind: CompanionKind) -> Rule {
    let (group, plural) = kind.group_and_plural();
    let is_kept = kind == CompanionKind::PersistentVolumeClaim;
    (
        group,
        plural,
        if is_kept {
            "get create patch"
        } else {
            "get create patch delete"
        },
    )
}

fn needed(membership: &Membership) -> BTreeSet<Right> {
    let mut rules = WHERE_RAY_RUNS.to_vec();
    rules.extend(membership.accepted_kinds.iter().copied().map(of_companion));
    let mut namespaces: Vec<_> = membership.caches.scope.0.iter().take(MAX_NAMESPACES).cloned().collect();
    if namespaces.is_empty() {
        namespaces.push(String::new());
        rules.extend(IN_THE_WHOLE_CLUSTER);
    }
    let mut rights = BTreeSet::new();
    for namespace in namespaces {
        for (group, resources, verbs) in &rules {
            for resource in resources.split(' ') {
                rights.extend(verbs.split(' ').map(|verb| Right {
                    namespace: namespace.clone(),
                    group,
                    resource,
                    verb,
                }));
            }
        }
    }
    rights
}

/// Describes the right, unless the agent has it.
async fn review(
    client: Client,
    Right {
        namespace,
        group,
        resource,
        verb,
    }: Right,
) -> Result<Option<String>> {
    let (plural, subresource) = resource.split_once('/').unwrap_or((resource, ""));
    let attributes = ResourceAttributes {
        namespace: Some(namespace.clone()),
        group: Some(group.to_owned()),
        resource: Some(plural.to_owned()),
        subresource: Some(subresource.to_owned()),
        verb: Some(verb.to_owned()),
        ..ResourceAttributes::default()
    };
    let question = SelfSubjectAccessReview {
        spec: SelfSubjectAccessReviewSpec {
            resource_attributes: Some(attributes),
            non_resource_attributes: None,
        },
        ..SelfSubjectAccessReview::default()
    };
    let answer = Api::all(client).create(&PostParams::default(), &question).await;
    let is_allowed = answer
        .context("asking for its rights")?
        .status
        .is_some_and(|it| it.allowed);
    let place = if namespace.is_empty() {
        "the whole cluster"
    } else {
        &namespace
    };
    Ok((!is_allowed).then(|| format!("{verb} {resource} in {place}")))
}

pub async fn missing(membership: &Membership) -> Result<Vec<String>> {
    let client = membership.caches.client.clone();
    let reviews = stream::iter(needed(membership)).map(move |right| review(client.clone(), right));
    let answers: Vec<_> = reviews.buffered(REVIEWS_AT_ONCE).try_collect().await?;
    Ok(answers.into_iter().flatten().collect())
}
