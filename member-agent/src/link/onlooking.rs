//! Where KubeRay runs the copies, its `Ready` stays true when every replica is dead. So Ray itself is asked.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use kube::ResourceExt;
use rayfleet_resources::{names::ObjectKey, ray::healing::Healing};

use super::copies::Copies;
use crate::{
    kubernetes::{Next, Reconcile},
    ray_service::{Dashboard, Onlooker},
};

pub struct Onlooking {
    pub copies: Arc<Copies>,
    pub dashboard: Dashboard,
}

impl Reconcile for Onlooking {
    const KIND: &str = "copy beside KubeRay";
    /// With the UID of the RayService that it is about.
    type Memory = (Option<String>, Onlooker);

    fn keys(&self) -> Vec<ObjectKey> {
        self.copies.keys()
    }

    async fn reconcile(&self, key: &ObjectKey, (uid, onlooker): &mut Self::Memory) -> Result<Next> {
        let service = self.copies.own(key);
        if *uid != service.as_ref().and_then(|service| service.uid()) {
            (*uid, *onlooker) = (service.as_ref().and_then(|service| service.uid()), Onlooker::default());
            self.copies.note_finding(key, None);
        }
        let Some(service) = service else { return Ok(Next::Forget) };
        if onlooker.look(&self.copies.caches, &self.dashboard, &service).await {
            self.copies.note_finding(key, Some(onlooker.finding.clone()));
        }
        Ok(Next::After(Healing::read(service.annotations()).0.period.min(Duration::from_secs(1))))
    }
}
