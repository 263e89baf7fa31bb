//! Notices a KubeRay operator, by its Deployment or by its leader's lease.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::api::{
    apps::v1::{Deployment, DeploymentSpec},
    coordination::v1::Lease,
};
use kube::{ResourceExt, runtime::watcher::Config};

use crate::kubernetes::{Cache, Caches, elapsed, key_of};

/// Twice KubeRay's own lease duration, for clocks that disagree.
const LEASE_LASTS: Duration = Duration::from_secs(30);

pub struct KubeRay {
    deployments: Arc<Cache<Deployment>>,
    leases: Arc<Cache<Lease>>,
}

/// KubeRay's Helm chart marks the operator with the name label, and its kustomization with the component label.
fn keep_operator(deployment: Deployment) -> Option<Deployment> {
    let label = |name| {
        deployment
            .labels()
            .get(name)
            .is_some_and(|value| value == "kuberay-operator")
    };
    (label("app.kubernetes.io/name") || label("app.kubernetes.io/component")).then(|| {
        let spec = deployment.spec.map(|spec| DeploymentSpec {
            replicas: spec.replicas,
            ..DeploymentSpec::default()
        });
        Deployment { spec, ..deployment }
    })
}

impl KubeRay {
    pub async fn watch(Caches { client, scope, .. }: &Caches) -> Self {
        let deployments = Config::default().labels("app.kubernetes.io/name in (kuberay, kuberay-operator)");
        let leases = Config::default().fields("metadata.name=ray-operator-leader");
        let (deployments, leases) = tokio::join!(
            Cache::within(scope, client, deployments, keep_operator),
            Cache::within(scope, client, leases, Some)
        );
        Self { deployments, leases }
    }

    /// Names the object which shows that KubeRay runs, or is about to. `None` if there is none.
    pub fn evidence(&self, now: Timestamp) -> Option<String> {
        let has_pods = |deployment: &Arc<Deployment>| {
            deployment.spec.as_ref().and_then(|spec| spec.replicas) != Some(0)
                || deployment
                    .status
                    .as_ref()
                    .and_then(|status| status.replicas)
                    .unwrap_or(0)
                    > 0
        };
        let is_held = |lease: &Arc<Lease>| {
            let renewed = lease.spec.as_ref().and_then(|spec| spec.renew_time.as_ref());
            renewed.is_some_and(|renewed| elapsed(renewed.0, now) < LEASE_LASTS)
        };
        let deployment = self.deployments.all().into_iter().find(has_pods);
        let deployment = deployment.map(|deployment| format!("Deployment {}", key_of(&*deployment)));
        deployment.or_else(|| {
            self.leases
                .all()
                .into_iter()
                .find(is_held)
                .map(|it| format!("Lease {}", key_of(&*it)))
        })
    }
}
