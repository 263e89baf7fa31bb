//! Carries out the control plane's instructions, and keeps track of what to tell it.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::{ConfigMap, Namespace};
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, ObjectMeta, Patch, PatchParams, PostParams},
};
use parking_lot::Mutex;
use rayfleet_proto::{Assignment, CopyReport, Fence, instruction::Action};
use rayfleet_resources::{names::ObjectKey, ray::RayService};
use tokio::sync::Notify;

use super::{
    Exposure,
    assignment::{self, FLEET_LABEL, Position},
    report::{self, Note},
};
use crate::{
    kubernetes::{Caches, Next, Reconcile, is_deleting, key_of, write},
    ray_service::serve_service_key,
};

pub struct Copies {
    pub caches: Arc<Caches>,
    fleet_id: String,
    exposure: Exposure,
    ledger: Mutex<Ledger>,
    has_news: Notify,
}

#[derive(Default)]
struct Ledger {
    /// The newest instruction for each service. Without one, a copy is left as it is.
    orders: BTreeMap<ObjectKey, Arc<Order>>,
    /// What the objects themselves cannot show.
    notes: BTreeMap<ObjectKey, Note>,
    unreported: BTreeSet<ObjectKey>,
}

struct Order {
    action: Action,
    position: Position,
}

/// The UID of the RayService for which the ConfigMaps were last written, and their revision.
type Delivered = Option<(Option<String>, u32)>;

impl Copies {
    pub fn new(caches: Arc<Caches>, fleet_id: String, exposure: Exposure) -> Self {
        Self { caches, fleet_id, exposure, ledger: Mutex::default(), has_news: Notify::new() }
    }

    fn is_ours(&self, object: &impl ResourceExt) -> bool {
        object.labels().get(FLEET_LABEL) == Some(&self.fleet_id)
    }

    fn own(&self, key: &ObjectKey) -> Option<Arc<RayService>> {
        self.caches.ray_services.get(key).filter(|service| self.is_ours(&**service))
    }

    fn all_own(&self) -> impl Iterator<Item = Arc<RayService>> {
        self.caches.ray_services.all().into_iter().filter(|service| self.is_ours(&**service))
    }

    /// So that a restarted agent still refuses instructions older than those that it has carried out.
    pub fn newest_applied_fence(&self) -> Position {
        self.all_own().filter_map(|service| assignment::position(&service)).max().unwrap_or_default()
    }

    pub fn instruct(&self, key: ObjectKey, action: Action, fence: &Fence) {
        let mut ledger = self.ledger.lock();
        ledger.notes.remove(&key);
        ledger.orders.insert(key, Arc::new(Order { action, position: (fence.epoch, fence.generation) }));
    }

    /// Resolves when there are reports to take.
    pub async fn news(&self) {
        self.has_news.notified().await;
    }

    pub fn report_everything(&self) {
        let Ledger { notes, unreported, .. } = &mut *self.ledger.lock();
        unreported.extend(self.all_own().map(|service| key_of(&*service)).chain(notes.keys().cloned()));
    }

    pub fn take_reports(&self) -> Vec<CopyReport> {
        let mut ledger = self.ledger.lock();
        let keys = mem::take(&mut ledger.unreported);
        let report = |key: ObjectKey| {
            let service = self.own(&key);
            let address =
                self.caches.services.get(&Exposure::key(&key)).and_then(|exposed| self.exposure.address(&exposed));
            let report = report::of(&key, service.as_deref(), address, ledger.notes.get(&key));
            // If this report is lost, the next session brings the removal again.
            if report.gone {
                ledger.notes.remove(&key);
                ledger.orders.remove(&key);
            }
            report
        };
        keys.into_iter().map(report).collect()
    }

    async fn carry_out(
        &self,
        key: &ObjectKey,
        order: Option<&Order>,
        delivered: &mut Delivered,
    ) -> Result<Option<Note>> {
        let ran = match order.map(|order| (&order.action, order.position)) {
            Some((Action::Remove(_), _)) => return self.remove(key).await,
            Some((Action::Run(assignment), position)) => self.run(key, assignment, position, delivered).await,
            None => Ok(()),
        };
        // Whatever became of the assignment, gateways must follow the copy that runs.
        if let Some(service) = self.own(key).filter(|service| !is_deleting(&**service))
            && let Some(serve) = self.caches.services.get(&serve_service_key(key))
            && let Some(exposed) = self.exposure.service(&service, &serve)
        {
            write::ensure_service(&self.caches, &*service, exposed).await?;
        }
        ran.map(|()| None)
    }

    async fn run(
        &self,
        key: &ObjectKey,
        assignment: &Assignment,
        position: Position,
        delivered: &mut Delivered,
    ) -> Result<()> {
        let client = &self.caches.client;
        let existing = self.own(key);
        match &existing {
            // Somebody deleted it. It is made again once it is gone.
            Some(service) if is_deleting(&**service) => return Ok(()),
            // New pods must find the new ConfigMaps, so these go first.
            Some(service) => self.deliver_config_maps(service, assignment, delivered).await?,
            None => {
                self.check_config_maps(key, assignment).await?;
                self.create_namespace(&key.namespace).await?;
            }
        }
        let wanted = assignment::ray_service(key, assignment, &self.fleet_id, position, existing.as_deref())?;
        let service = write::ensure(client, &self.caches.ray_services, wanted, |live| self.is_ours(live)).await?;
        self.deliver_config_maps(&service, assignment, delivered).await
    }

    async fn create_namespace(&self, name: &str) -> Result<()> {
        let namespaces = Api::<Namespace>::all(self.caches.client.clone());
        let namespace = Namespace {
            metadata: ObjectMeta { name: Some(name.to_owned()), ..Default::default() },
            ..Default::default()
        };
        match namespaces.create(&PostParams::default(), &namespace).await {
            Err(kube::Error::Api(status)) if status.is_already_exists() => Ok(()),
            result => result.map(drop).with_context(|| format!("creating the namespace {name}")),
        }
    }

    async fn check_config_maps(&self, key: &ObjectKey, assignment: &Assignment) -> Result<()> {
        let api = Api::<ConfigMap>::namespaced(self.caches.client.clone(), &key.namespace);
        for name in assignment.config_maps.iter().map(|map| &map.name) {
            let live = api.get_metadata_opt(name).await.with_context(|| format!("reading ConfigMap {name}"))?;
            let is_free = live.is_none_or(|live| self.is_ours(&live));
            ensure!(
                is_free,
                "ConfigMap {}/{name} already exists and belongs to something else, so it is left alone",
                key.namespace
            );
        }
        Ok(())
    }

    async fn deliver_config_maps(
        &self,
        service: &RayService,
        assignment: &Assignment,
        delivered: &mut Delivered,
    ) -> Result<()> {
        let delivery = Some((service.uid(), assignment.revision));
        if *delivered == delivery {
            return Ok(());
        }
        self.check_config_maps(&key_of(service), assignment).await?;
        // A manager for each service, so that two which share a ConfigMap both stay among its owners.
        let params = PatchParams::apply(&format!("{}/{}", write::FIELD_MANAGER, service.name_any())).force();
        for map in &assignment.config_maps {
            let patch = Patch::Apply(assignment::config_map(service, map, &self.fleet_id));
            let applied = write::api::<ConfigMap>(&self.caches.client, service).patch(&map.name, &params, &patch).await;
            applied.with_context(|| format!("applying ConfigMap {}", map.name))?;
        }
        *delivered = delivery;
        Ok(())
    }

    async fn remove(&self, key: &ObjectKey) -> Result<Option<Note>> {
        // Not from the cache, which may not show a RayService that was made a moment ago.
        let live = Api::<RayService>::namespaced(self.caches.client.clone(), &key.namespace).get_opt(&key.name).await?;
        let Some(service) = live.filter(|live| self.is_ours(live)) else { return Ok(Some(Note::Gone)) };
        if !is_deleting(&service) {
            // In the foreground, so that it stays until its pods are gone and their GPUs are free.
            write::delete(&self.caches.client, &service, DeleteParams::foreground()).await?;
        }
        Ok(None)
    }
}

impl Reconcile for Copies {
    const KIND: &str = "copy";
    type Memory = Delivered;

    async fn reconcile(&self, key: &ObjectKey, delivered: &mut Delivered) -> Result<Next> {
        let order = self.ledger.lock().orders.get(key).cloned();
        let outcome = self.carry_out(key, order.as_deref(), delivered).await;

        let mut ledger = self.ledger.lock();
        // A newer instruction has its own pass coming, and this outcome says nothing about it.
        if ledger.orders.get(key).map(Arc::as_ptr) == order.as_ref().map(Arc::as_ptr) {
            match &outcome {
                Ok(None) => ledger.notes.remove(key),
                Ok(Some(note)) => ledger.notes.insert(key.clone(), note.clone()),
                Err(error) => ledger.notes.insert(key.clone(), Note::Refused(write::explain(error))),
            };
        }
        ledger.unreported.insert(key.clone());
        self.has_news.notify_one();
        outcome.map(|note| if note.is_some() || order.is_none() { Next::Forget } else { Next::OnChange })
    }
}
