//! The annotations that users of KubeRay set.

use std::collections::BTreeMap;

/// The older way to turn on GCS fault tolerance.
pub const FAULT_TOLERANCE: &str = "ray.io/ft-enabled";
pub const STORAGE_NAMESPACE: &str = "ray.io/external-storage-namespace";
/// Seconds for which a deleted RayCluster may wait for its Redis cleanup.
pub const CLEANUP_TIMEOUT: &str = "ray.io/gcs-ft-deletion-timeout";
pub const OVERWRITE_COMMAND: &str = "ray.io/overwrite-container-cmd";
pub const SERVE_SERVICE: &str = "ray.io/enable-serve-service";
pub const NO_HEAD_RESTART: &str = "ray.io/disable-provisioned-head-restart";
pub const INITIALIZING_TIMEOUT: &str = "ray.io/initializing-timeout";
/// The version that KubeRay records on the objects that it creates.
pub const KUBERAY_VERSION: &str = "ray.io/kuberay-version";

/// The W3C trace context of whatever last changed a RayService.
pub const TRACEPARENT: &str = "rayfleet.dev/traceparent";

/// `true` on a copy whose service needs a client key, so that a control plane which has lost the spec keeps it closed.
pub const NEEDS_KEY: &str = "rayfleet.dev/needs-key";

/// `sizing::MinReplicas`, as JSON. Even an empty one lets the reconciler amend the Serve config, as `sizing` describes.
pub const MIN_REPLICAS: &str = "rayfleet.dev/min-replicas";

/// The name of the RayCluster that runs the last good revision, and stays although another has replaced it.
pub const KEPT_CLUSTER: &str = "rayfleet.dev/kept-cluster";

/// A `Split`, as JSON. It has no effect while the active RayCluster can run the spec.
pub const SPLIT: &str = "rayfleet.dev/split";

pub type Annotations = BTreeMap<String, String>;

pub fn is_on(annotations: &Annotations, name: &str) -> bool {
    annotations
        .get(name)
        .is_some_and(|value| value.eq_ignore_ascii_case("true"))
}

/// The annotations that a child object inherits: all but those of rayfleet and kubectl.
pub fn inherited(annotations: &Annotations) -> Annotations {
    let mut inherited = annotations.clone();
    inherited.retain(|name, _| !name.starts_with("rayfleet.dev/") && !name.starts_with("kubectl.kubernetes.io/"));
    inherited
}
