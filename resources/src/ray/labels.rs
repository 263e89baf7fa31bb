//! The labels that KubeRay uses, and on which Ray's autoscaler and users' tools rely.

pub const CLUSTER: &str = "ray.io/cluster";
pub const NODE_TYPE: &str = "ray.io/node-type";
pub const GROUP: &str = "ray.io/group";
pub const IDENTIFIER: &str = "ray.io/identifier";
pub const IS_RAY_NODE: &str = "ray.io/is-ray-node";
pub const REPLICA_INDEX: &str = "ray.io/worker-group-replica-index";
/// Has the same value on every pod of one multi-host replica.
pub const REPLICA_NAME: &str = "ray.io/worker-group-replica-name";
pub const HOST_INDEX: &str = "ray.io/replica-host-index";
pub const HEADLESS_SERVICE: &str = "ray.io/headless-worker-svc";
/// `true` on the pods that the serve Service selects.
pub const SERVE: &str = "ray.io/serve";
pub const ORIGIN_KIND: &str = "ray.io/originated-from-crd";
pub const ORIGIN_NAME: &str = "ray.io/originated-from-cr-name";
pub const APP_NAME: &str = "app.kubernetes.io/name";
pub const CREATED_BY: &str = "app.kubernetes.io/created-by";

pub const HEAD: &str = "head";
pub const WORKER: &str = "worker";
pub const HEAD_GROUP: &str = "headgroup";
