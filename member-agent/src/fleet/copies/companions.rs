//! Writes the objects that go with a copy, and removes those that its revision no longer has.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use futures::future::join_all;
use kube::{
    Api, Resource, ResourceExt,
    api::{ApiResource, DeleteParams, DynamicObject, GroupVersionKind, Patch, Preconditions},
};
use rayfleet_proto::Assignment;
use rayfleet_resources::{
    fleet::{Companion, CompanionId, CompanionKind},
    names::ObjectKey,
    ray::{RayService, SETTLED},
};
use serde_json::{Value, json};

use super::assignment;
use crate::{
    fleet::membership::Membership,
    kubernetes::{conditions, is_deleting, is_owned_by, namespaces, write},
};

/// An annotation of the RayService: each companion that may have been written for it, as `KIND/VERSION/NAME`.
pub const RECORD: &str = "rayfleet.dev/companions";
/// The fleet's id. The label of copies would make the member ingress look at a Service's endpoints.
const LABEL: &str = "rayfleet.dev/companion-in";
/// They are not watched, so they are written again this often.
const PERIOD: Duration = Duration::from_secs(30);
const PERIOD_AFTER_FAILURE: Duration = Duration::from_secs(5);

/// What was last written.
pub struct Written {
    /// The RayService's UID, and the revision.
    to: (Option<String>, u32),
    pub next_check: Instant,
    pub failure: Option<String>,
}

/// Where a companion is in the API.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Address {
    id: CompanionId,
    version: String,
}

impl Address {
    fn of(companion: &Companion) -> Self {
        Self {
            id: companion.id.clone(),
            version: companion.version.clone(),
        }
    }

    fn parse(text: &str) -> Option<Self> {
        let [kind, version, name] = text.split('/').collect::<Vec<_>>().try_into().ok()?;
        let id = CompanionId {
            kind: kind.parse().ok()?,
            name: name.to_owned(),
        };
        let version = version.to_owned();
        Some(Self { id, version })
    }
}

fn recorded(service: &RayService) -> BTreeSet<Address> {
    let entries = service.annotations().get(RECORD).into_iter();
    entries
        .flat_map(|it| it.split_whitespace())
        .filter_map(Address::parse)
        .collect()
}

/// The agent checks them again, since it writes them with its own rights.
pub fn of(assignment: &Assignment) -> Result<Vec<Companion>> {
    let parse = |text: &String| Ok(Companion::parse(serde_json::from_str(text)?)?);
    let all: Result<_> = assignment.companions.iter().map(parse).collect();
    all.context("an assigned companion")
}

pub struct Companions<'a> {
    pub membership: &'a Membership,
    pub key: &'a ObjectKey,
    pub assignment: &'a Assignment,
}

impl Companions<'_> {
    /// Writes them if that is due. A failure is left in `written`.
    pub async fn deliver(&self, written: &mut Option<Written>) {
        let owner = self.membership.copy(self.key);
        let to = (owner.as_ref().and_then(|owner| owner.uid()), self.assignment.revision);
        if written
            .as_ref()
            .is_some_and(|it| it.to == to && it.next_check > Instant::now())
        {
            return;
        }
        let (pause, failure) = match self.write_all(owner.as_deref()).await {
            Ok(true) => (PERIOD, None),
            Ok(false) => return *written = None,
            Err(error) => (PERIOD_AFTER_FAILURE, Some(write::explain(&error))),
        };
        let next_check = Instant::now() + pause;
        *written = Some(Written {
            to,
            next_check,
            failure,
        });
    }

    /// Returns false if there is nothing to write. Those of a new copy are written before its RayService is, so that
    /// its first pods find them, and get their owner later.
    async fn write_all(&self, owner: Option<&RayService>) -> Result<bool> {
        let caches = &self.membership.caches;
        let mut companions = of(self.assignment)?;
        companions.retain(|it| self.membership.accepted_kinds.contains(&it.id.kind));
        match owner {
            Some(owner) if is_deleting(owner) || (companions.is_empty() && recorded(owner).is_empty()) => {
                return Ok(false);
            }
            Some(owner) => self.update_record(owner, &companions).await?,
            // A RayService that is there already is somebody else's so far.
            None if companions.is_empty() || caches.ray_services.get(self.key).is_some() => return Ok(false),
            None => namespaces::create_if_absent(&caches.client, &self.key.namespace).await?,
        }
        // One that fails must not keep the others from a copy that is failing over.
        let results = join_all(companions.iter().map(|companion| self.write(companion, owner))).await;
        for (companion, result) in companions.iter().zip(results) {
            result.with_context(|| format!("applying {}", companion.id))?;
        }
        Ok(true)
    }

    fn api(&self, Address { id, version }: &Address) -> Api<DynamicObject> {
        let (group, plural) = id.kind.group_and_plural();
        let kind = GroupVersionKind::gvk(group, version, &id.kind.to_string());
        let resource = ApiResource::from_gvk_with_plural(&kind, plural);
        Api::namespaced_with(self.membership.caches.client.clone(), &self.key.namespace, &resource)
    }

    fn is_ours(&self, object: &DynamicObject) -> bool {
        object.labels().get(LABEL) == Some(&self.membership.fleet_id)
    }

    async fn apply(&self, address: &Address, object: Value) -> Result<()> {
        let params = write::apply_params_for(&self.key.name);
        let patch = Patch::Apply(object);
        self.api(address).patch(&address.id.name, &params, &patch).await?;
        Ok(())
    }

    /// An object that the member has of its own is left, and used as it is. So is a claim, once it exists.
    async fn write(&self, companion: &Companion, owner: Option<&RayService>) -> Result<()> {
        let address = Address::of(companion);
        let is_claim = companion.id.kind == CompanionKind::PersistentVolumeClaim;
        let live = self.api(&address).get_opt(&companion.id.name).await?;
        if live.is_some_and(|live| is_claim || !self.is_ours(&live)) {
            return Ok(());
        }
        let mut object = companion.object.clone();
        object["metadata"]["labels"][LABEL] = self.membership.fleet_id.as_str().into();
        if let Some(owner) = owner.filter(|_| !is_claim) {
            object["metadata"]["ownerReferences"] = json!([owner.owner_ref(&())]);
        }
        self.apply(&address, object).await
    }

    /// Records the wanted ones, and removes the others once no RayCluster of an earlier revision could need them.
    async fn update_record(&self, owner: &RayService, wanted: &[Companion]) -> Result<()> {
        let caches = &self.membership.caches;
        let before = recorded(owner);
        let deletable = wanted
            .iter()
            .filter(|it| it.id.kind != CompanionKind::PersistentVolumeClaim);
        let mut after: BTreeSet<_> = deletable.map(Address::of).collect();
        let is_at_rest = self.is_at_rest(owner);
        for address in before
            .iter()
            .filter(|it| wanted.iter().all(|wanted| wanted.id != it.id))
        {
            if !is_at_rest {
                after.insert(address.clone());
            } else if self.membership.accepted_kinds.contains(&address.id.kind) {
                let removed = self.remove(address, owner).await;
                removed.with_context(|| format!("removing {}", address.id))?;
            }
        }
        if after != before {
            let entry = |Address { id, version }: &Address| format!("{}/{version}/{}", id.kind, id.name);
            let record = Some(Vec::from_iter(after.iter().map(entry)).join(" ")).filter(|it| !it.is_empty());
            write::merge(
                &caches.client,
                owner,
                json!({"metadata": {"annotations": {RECORD: record}}}),
            )
            .await?;
        }
        Ok(())
    }

    /// Whether nothing of an earlier revision serves in the copy, or is kept for a rollback.
    fn is_at_rest(&self, owner: &RayService) -> bool {
        let Some(status) = &owner.status else { return false };
        let has_never_served = status.active_service_status.ray_cluster_name.is_empty();
        assignment::revision(owner) == self.assignment.revision
            && owner.metadata.generation == Some(status.observed_generation)
            && (has_never_served || conditions::holds(&status.conditions, SETTLED))
            && self.membership.caches.ray_clusters.owned_by(owner).len() <= 1
    }

    async fn remove(&self, address: &Address, owner: &RayService) -> Result<()> {
        let api = self.api(address);
        let Some(live) = api
            .get_opt(&address.id.name)
            .await?
            .filter(|live| is_owned_by(live, owner))
        else {
            return Ok(());
        };
        if live.owner_references().len() > 1 {
            // Applying nothing gives up all that this service has set.
            return self.apply(address, json!(live.types)).await;
        }
        let params = DeleteParams::background().preconditions(Preconditions {
            uid: None,
            resource_version: live.resource_version(),
        });
        api.delete(&address.id.name, &params).await?;
        Ok(())
    }
}
