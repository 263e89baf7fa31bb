//! Sets the condition `StoodDown` on the RayServices that the agent has stopped reconciling.

use std::sync::Arc;

use anyhow::Result;
use jiff::Timestamp;
use rayfleet_reasons::member::{RayServiceReason, WarningEvent};
use rayfleet_resources::{
    names::ObjectKey,
    ray::{SERVING, SETTLED, STOOD_DOWN},
};

use crate::kubernetes::{
    Caches, Next, Reconcile,
    conditions::{self, Conditions},
    key_of, write,
};

pub const WHY_STOOD_DOWN: &str = "KubeRay runs in this cluster too, so the agent's reconcilers have stopped. Remove \
    KubeRay, or start the agent with --ray-operator=external";

/// Takes the agent's own conditions off the RayServices that it no longer watches, and says why.
pub struct StandDown(pub Arc<Caches>);

impl Reconcile for StandDown {
    const KIND: &str = "RayService";
    type State = ();

    fn keys(&self) -> Vec<ObjectKey> {
        self.0.ray_services.keys()
    }

    async fn reconcile(&self, key: &ObjectKey, (): &mut ()) -> Result<Next> {
        let Some(service) = self.0.ray_services.get(key) else {
            return Ok(Next::Forget);
        };
        let mut status = service.status.clone().unwrap_or_default();
        if conditions::find(&status.conditions, SERVING).is_some() {
            let mut notice = Conditions::after(&[], Timestamp::now());
            notice.set(STOOD_DOWN, true, RayServiceReason::KubeRayPresent, WHY_STOOD_DOWN);
            status
                .conditions
                .retain(|condition| ![SERVING, SETTLED].contains(&condition.type_.as_str()));
            status.conditions.extend(notice.list);
            if write::status(&self.0.client, &*service, status).await? {
                tracing::warn!(service = %key_of(&*service), "{WHY_STOOD_DOWN}");
                self.0
                    .events
                    .warning(&*service, WarningEvent::StoodDown, WHY_STOOD_DOWN);
            }
        }
        Ok(Next::Forget)
    }
}
