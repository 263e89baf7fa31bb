//! Where KubeRay runs the copies, its `Ready` stays true when every replica is dead. So the agent asks Ray itself.

use std::sync::Arc;

use anyhow::Result;
use kube::ResourceExt;
use rayfleet_resources::{
    names::ObjectKey,
    ray::{RayServiceStatus, healing::Healing},
};

use super::table::CopyTable;
use crate::{
    fleet::membership::Membership,
    kubernetes::{Next, Reconcile, key_of},
    operator::ray_service::{LONGEST_PAUSE, ServeObserver},
    serve::{ServeMonitors, Trigger},
};

pub struct BesideKubeRay {
    pub membership: Arc<Membership>,
    pub monitors: Arc<ServeMonitors>,
    pub table: Arc<CopyTable>,
}

#[derive(Default)]
pub struct State {
    /// The RayService that `observer` is about.
    uid: Option<String>,
    observer: Option<ServeObserver>,
}

impl Reconcile for BesideKubeRay {
    const KIND: &str = "copy beside KubeRay";
    type State = State;

    fn keys(&self) -> Vec<ObjectKey> {
        self.membership.copies().map(|service| key_of(&*service)).collect()
    }

    async fn reconcile(&self, key: &ObjectKey, state: &mut State) -> Result<Next> {
        let service = self.membership.copy(key);
        let uid = service.as_ref().and_then(|service| service.uid());
        if state.uid != uid {
            *state = State { uid, observer: None };
            self.table.forget_observed(key);
            self.table.mark_dirty(key);
        }
        let Some(service) = service else {
            return Ok(Next::Forget);
        };
        let start = || ServeObserver::new(self.monitors.of(&service), RayServiceStatus::default());
        let observer = state.observer.get_or_insert_with(start);
        if observer.update(&self.membership.caches, &service, Trigger::Pass).await {
            self.table.set_observed(key, observer.latest.clone());
        }
        Ok(Next::After(
            Healing::read(service.annotations()).0.period.min(LONGEST_PAUSE),
        ))
    }
}
