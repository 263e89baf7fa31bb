//! Short ways to read, change and wait for a member's objects.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
pub use rayfleet_lab::example::{field, text};
use rayfleet_lab::{Fleet, Member, until};
use serde_json::{Value, json};

/// Long enough for Ray to start on a busy machine.
pub const RAY_TIMEOUT_SECONDS: u64 = 300;

pub async fn with_light_member(fleet: &mut Fleet) -> Result<()> {
    let member = Member::start_light(&fleet.lab, "east").await?;
    fleet.join(vec![member]).await
}

/// Starts a light member whose agent joins no fleet. It is listed in `fleet` only so that a failure saves its objects.
pub async fn with_stand_alone_agent(fleet: &mut Fleet) -> Result<&mut Member> {
    let mut member = Member::start_light(&fleet.lab, "east").await?;
    member.start_agent(None).await?;
    Ok(fleet.members.entry(member.name.clone()).or_insert(member))
}

pub fn yaml(text: &str) -> Result<Value> {
    Ok(serde_saphyr::from_str(text)?)
}

/// The elements of a JSON array. A missing field is an error, so that it cannot pass for an empty list.
pub fn items(list: &Value) -> Result<&[Value]> {
    list.as_array()
        .map(Vec::as_slice)
        .with_context(|| format!("{list} is not a list"))
}

pub fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

/// An object's condition as `STATUS REASON: MESSAGE`, or an empty string if it has none of that type.
pub fn condition(object: &Value, kind: &str) -> String {
    let found = object["status"]["conditions"]
        .as_array()
        .into_iter()
        .flatten()
        .find(|it| it["type"] == kind);
    found
        .map(|it| {
            format!(
                "{} {}: {}",
                text(&it["status"]),
                text(&it["reason"]),
                text(&it["message"])
            )
        })
        .unwrap_or_default()
}

pub fn active(service: &Value) -> &str {
    text(&service["status"]["activeServiceStatus"]["rayClusterName"])
}

pub fn pending(service: &Value) -> &str {
    text(&service["status"]["pendingServiceStatus"]["rayClusterName"])
}

/// Defines a kind of another project's, with no schema but with a status.
pub async fn define_kind(member: &Member, api_version: &str, kind: &str, plural: &str) -> Result<()> {
    let (group, version) = api_version.split_once('/').context("no group")?;
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let version =
        json!({"name": version, "served": true, "storage": true, "schema": schema, "subresources": {"status": {}}});
    let scope = if kind.ends_with("Class") {
        "Cluster"
    } else {
        "Namespaced"
    };
    let spec =
        json!({"group": group, "scope": scope, "names": {"kind": kind, "plural": plural}, "versions": [version]});
    let annotations = json!({"api-approved.kubernetes.io": "unapproved, a test's"});
    let metadata = json!({"name": format!("{plural}.{group}"), "annotations": annotations});
    let kind = "CustomResourceDefinition";
    member
        .apply(&json!({"apiVersion": "apiextensions.k8s.io/v1", "kind": kind, "metadata": metadata, "spec": spec}))
        .await?;
    member
        .kubectl(&["wait", "--for=condition=Established", "crds", "--all"])
        .await
        .map(drop)
}

pub trait Objects {
    async fn until_object(&self, what: &str, how: &str, test: impl Fn(&Value) -> bool) -> Result<Value>;
    async fn until_count(&self, kinds: &str, count: usize) -> Result<Vec<Value>>;
    /// Waits until the status is about the current spec, and the [`condition`] starts with `start` and contains `part`.
    async fn until_condition(&self, what: &str, kind: &str, start: &str, part: &str) -> Result<Value>;
    async fn patch(&self, what: &str, patch: Value) -> Result<()>;
    /// The messages of an object's events, by reason.
    async fn events(&self, object: &str) -> Result<BTreeMap<String, Vec<String>>>;
    /// The API server's own request counts, without watches, for pods, Services, ConfigMaps, events and Ray's kinds.
    async fn api_requests(&self) -> Result<Vec<String>>;
    /// The RayCluster that a RayService's serve Service selects.
    async fn selected(&self, service: &str) -> Result<String>;

    async fn until_settled(&self, service: &str) -> Result<Value> {
        self.until_condition(&format!("rayservice/{service}"), "Settled", "True", "")
            .await
    }

    async fn until_event(&self, object: &str, reason: &str) -> Result<String> {
        until(
            &format!("{object} has the event {reason}"),
            RAY_TIMEOUT_SECONDS,
            async || {
                let mut events = self.events(object).await?;
                events
                    .remove(reason)
                    .map(|all| all.join("\n"))
                    .ok_or_else(|| anyhow::anyhow!("it has {events:?}"))
            },
        )
        .await
    }
}

impl Objects for Member {
    async fn until_object(&self, what: &str, how: &str, test: impl Fn(&Value) -> bool) -> Result<Value> {
        until(
            &format!("{what} {how}"),
            if self.is_light() { 60 } else { RAY_TIMEOUT_SECONDS },
            async || {
                let object = self.get(what).await?;
                ensure!(test(&object), "its status is {}", object["status"]);
                Ok(object)
            },
        )
        .await
    }

    async fn until_count(&self, kinds: &str, count: usize) -> Result<Vec<Value>> {
        until(
            &format!("there are {count} {kinds}"),
            if self.is_light() { 60 } else { RAY_TIMEOUT_SECONDS },
            async || {
                let all = self.list(kinds).await?;
                ensure!(
                    all.len() == count,
                    "there are {:?}",
                    all.iter().map(name).collect::<Vec<_>>()
                );
                Ok(all)
            },
        )
        .await
    }

    async fn until_condition(&self, what: &str, kind: &str, start: &str, part: &str) -> Result<Value> {
        self.until_object(what, &format!("has {kind} {start} with {part:?}"), |object| {
            let found = condition(object, kind);
            object["status"]["observedGeneration"] == object["metadata"]["generation"]
                && found.starts_with(start)
                && found.contains(part)
        })
        .await
    }

    async fn patch(&self, what: &str, patch: Value) -> Result<()> {
        let kind = if patch.is_array() {
            "--type=json"
        } else {
            "--type=merge"
        };
        let part = if patch.get("status").is_some() {
            "--subresource=status"
        } else {
            "--subresource="
        };
        self.kubectl(&["patch", what, kind, part, &format!("--patch={patch}")])
            .await
            .map(drop)
    }

    async fn events(&self, object: &str) -> Result<BTreeMap<String, Vec<String>>> {
        let mut events = BTreeMap::<_, Vec<_>>::new();
        for event in self
            .list("events")
            .await?
            .iter()
            .filter(|event| event["involvedObject"]["name"] == json!(object))
        {
            events
                .entry(text(&event["reason"]).to_owned())
                .or_default()
                .push(text(&event["message"]).to_owned());
        }
        Ok(events)
    }

    async fn api_requests(&self) -> Result<Vec<String>> {
        let metrics = self.kubectl(&["get", "--raw", "/metrics"]).await?;
        let is_counted = |line: &&str| {
            let is_about = |subject: &str| line.contains(subject);
            // The API server reads its own Service every ten seconds.
            let is_service_write = is_about("resource=\"services\"") && !is_about("verb=\"GET\"") && !is_about("LIST");
            let is_map_write = is_about("\"configmaps\"") && is_about("verb=\"APPLY\"");
            line.starts_with("apiserver_request_total")
                && (is_about("ray.io")
                    || is_about("\"pods\"")
                    || is_about("\"events\"")
                    || is_service_write
                    || is_map_write)
                && !is_about("verb=\"WATCH\"")
        };
        let counts: Vec<_> = metrics.lines().filter(is_counted).map(str::to_owned).collect();
        ensure!(!counts.is_empty(), "the API server's metrics have changed their form");
        Ok(counts)
    }

    async fn selected(&self, service: &str) -> Result<String> {
        let serve = self.get(&format!("service/{service}-serve-svc")).await?;
        Ok(text(&serve["spec"]["selector"]["ray.io/cluster"]).to_owned())
    }
}
