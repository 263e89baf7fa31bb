//! Carries out the control plane's instruction for one copy.

use std::{sync::Arc, time::Instant};

use anyhow::{Result, bail};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, ResourceExt, api::DeleteParams};
use rayfleet_proto::{AddressChange, Assignment, Position, instruction::Action};
use rayfleet_resources::{
    manifest::references::config_maps,
    names::ObjectKey,
    ray::{
        RayService,
        annotations::{KEPT_CLUSTER, SPLIT},
    },
};
use rayfleet_startup::step;
use serde_json::json;
use tracing::{Instrument, Span};

use super::{
    apply::{Applied, Applier},
    assignment,
    companions::{Companions, Written},
    new_cluster,
    table::{ApplyOutcome, CopyInstruction, CopyTable},
};
use crate::{
    fleet::{exposure::Exposure, membership::Membership},
    kubernetes::{FLEET_LABEL, Next, Reconcile, ensure, is_deleting, key_of, write},
    operator::ray_service::serve_service,
};

pub struct CopyReconciler {
    pub membership: Arc<Membership>,
    pub exposure: Arc<Exposure>,
    pub table: Arc<CopyTable>,
}

#[derive(Default)]
pub struct State {
    applied: Applied,
    companions: Option<Written>,
}

impl State {
    fn companion_failure(&self) -> Option<String> {
        self.companions.as_ref()?.failure.clone()
    }

    fn next_check(&self) -> Option<Instant> {
        let of_companions = self.companions.as_ref().map(|written| written.next_check);
        self.applied.next_check.into_iter().chain(of_companions).min()
    }
}

impl Reconcile for CopyReconciler {
    const KIND: &str = "copy";
    type State = State;

    fn keys(&self) -> Vec<ObjectKey> {
        self.membership
            .copies()
            .map(|service| key_of(&*service))
            .chain(self.table.instructed_keys())
            .collect()
    }

    async fn reconcile(&self, key: &ObjectKey, state: &mut Self::State) -> Result<Next> {
        let instruction = self.table.instruction(key);
        let parent = instruction
            .as_ref()
            .and_then(|it| it.traceparent.lock().take())
            .filter(|it| !it.is_empty());
        let span = parent.map_or_else(Span::none, |parent| step!(&parent, "carry out", service = %key));
        let result = self
            .carry_out(key, instruction.as_deref(), state)
            .instrument(span)
            .await;
        self.table.set_companion_failure(key, state.companion_failure());
        self.table.record_pass(key, instruction.as_ref(), &result);
        if result?.is_some() {
            return Ok(Next::Forget);
        }
        Ok(match (instruction.as_ref().map(|it| &it.action), state.next_check()) {
            (None, _) => Next::Forget,
            (Some(Action::Run(_)), Some(due)) => Next::After(due.saturating_duration_since(Instant::now())),
            (Some(_), _) => Next::OnChange,
        })
    }
}

impl CopyReconciler {
    async fn carry_out(
        &self,
        key: &ObjectKey,
        instruction: Option<&CopyInstruction>,
        state: &mut State,
    ) -> Result<Option<ApplyOutcome>> {
        let applied = match instruction.map(|it| (&it.action, it.position)) {
            Some((Action::Remove(removal), _)) => return self.remove(key, removal.orphan).await,
            Some((Action::Run(assignment), position)) => self.run(key, assignment, position, state).await,
            None => Ok(()),
        };
        // Whatever became of the assignment, gateways must be able to reach the copy that runs.
        let may_close = matches!(
            instruction.map(|it| &it.action),
            Some(Action::Run(assignment)) if assignment.address_change() == AddressChange::Close
        );
        self.expose(key, may_close).await?;
        applied.map(|()| None)
    }

    async fn run(&self, key: &ObjectKey, assignment: &Assignment, position: Position, state: &mut State) -> Result<()> {
        let membership = &*self.membership;
        membership.require_namespace(&key.namespace)?;
        let companions = Companions {
            membership,
            key,
            assignment,
        };
        let applier = Applier {
            caches: &membership.caches,
            fleet_id: &membership.fleet_id,
            key,
            assignment,
            position,
        };
        // A new revision waits for its companions. Neither a failover, a change of capacity nor a rollback fails for one.
        match membership.copy(key).map(|live| assignment::revision(&live)) {
            Some(revision) if revision >= assignment.revision => {
                let applied = applier.run(&mut state.applied).await;
                companions.deliver(&mut state.companions).await;
                applied
            }
            earlier => {
                companions.deliver(&mut state.companions).await;
                if let Some(failure) = earlier.and(state.companion_failure()) {
                    bail!(failure);
                }
                applier.run(&mut state.applied).await
            }
        }
    }

    async fn expose(&self, key: &ObjectKey, may_close: bool) -> Result<()> {
        let caches = &self.membership.caches;
        let Some(service) = self.membership.copy(key) else {
            return Ok(());
        };
        if !is_deleting(&*service)
            && !service.spec.suspend
            && let Some(serve) = serve_service(caches, &service)
            && let Some(exposed) = self.exposure.service(caches, &service, &serve, may_close)
        {
            ensure::service(caches, &*service, exposed).await?;
            new_cluster::expose(caches, &service).await?;
        }
        Ok(())
    }

    async fn remove(&self, key: &ObjectKey, orphan: bool) -> Result<Option<ApplyOutcome>> {
        // Not from the cache, which may not show a RayService that was made a moment ago.
        let live = Api::<RayService>::namespaced(self.membership.caches.client.clone(), &key.namespace)
            .get_opt(&key.name)
            .await?;
        let Some(service) = live.filter(|live| self.membership.is_ours(live)) else {
            // Not before the cache agrees: that ends the instruction, and a pass without one would expose the copy.
            return Ok(self.membership.copy(key).is_none().then_some(ApplyOutcome::Gone));
        };
        if orphan {
            self.release(&service).await?;
        } else if !is_deleting(&service) {
            // In the foreground, so that it stays until its pods are gone and their GPUs are free.
            tracing::info!(service = %key, "removing the copy");
            write::delete(&self.membership.caches.client, &service, DeleteParams::foreground()).await?;
        }
        Ok(None)
    }

    /// Takes the fleet's label off a copy, and deletes the Service that exposed it. The RayService is last,
    /// so that a crash leaves nothing half done.
    async fn release(&self, service: &RayService) -> Result<()> {
        let client = &self.membership.caches.client;
        let key = key_of(service);
        let mut unmark = json!({"metadata": {"labels": {FLEET_LABEL: null}}});
        for name in config_maps(&json!(service.spec)) {
            let map = ensure::find::<ConfigMap>(client, None, &ObjectKey { name, ..key.clone() }).await?;
            // One that another copy shares is still the fleet's.
            if let Some(map) = map.filter(|map| self.membership.is_ours(map) && map.owner_references().len() == 1) {
                write::merge(client, &map, unmark.clone()).await?;
            }
        }
        ensure::prune_services(&self.membership.caches, service, Exposure::is_own).await?;
        // Nobody would end the wait for a rollback, or take an upgrade's next step.
        unmark["metadata"]["annotations"] = json!({KEPT_CLUSTER: null, SPLIT: null});
        write::merge(client, service, unmark).await.map(drop)
    }
}
