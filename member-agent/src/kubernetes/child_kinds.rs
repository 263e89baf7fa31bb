//! The kinds of children that the agent creates, updates or deletes, with the event reason that KubeRay gives each.

use k8s_openapi::api::{
    core::v1::{Secret, Service, ServiceAccount},
    networking::v1::{Ingress, NetworkPolicy},
    rbac::v1::{Role, RoleBinding},
};
use rayfleet_reasons::member::NormalEvent;
use rayfleet_resources::ray::RayCluster;

use super::write::Object;

pub trait Creatable: Object {
    const CREATED: NormalEvent;
}

impl Creatable for RayCluster {
    const CREATED: NormalEvent = NormalEvent::CreatedRayCluster;
}

impl Creatable for Service {
    const CREATED: NormalEvent = NormalEvent::CreatedService;
}

impl Creatable for NetworkPolicy {
    const CREATED: NormalEvent = NormalEvent::CreatedNetworkPolicy;
}

impl Creatable for Ingress {
    const CREATED: NormalEvent = NormalEvent::CreatedIngress;
}

impl Creatable for RoleBinding {
    const CREATED: NormalEvent = NormalEvent::CreatedRoleBinding;
}

impl Creatable for Role {
    const CREATED: NormalEvent = NormalEvent::CreatedRole;
}

impl Creatable for Secret {
    const CREATED: NormalEvent = NormalEvent::CreatedSecret;
}

impl Creatable for ServiceAccount {
    const CREATED: NormalEvent = NormalEvent::CreatedServiceAccount;
}

pub trait Updatable: Object {
    const UPDATED: NormalEvent;
}

impl Updatable for RayCluster {
    const UPDATED: NormalEvent = NormalEvent::UpdatedRayCluster;
}

impl Updatable for Service {
    const UPDATED: NormalEvent = NormalEvent::UpdatedService;
}

impl Updatable for NetworkPolicy {
    const UPDATED: NormalEvent = NormalEvent::UpdatedNetworkPolicy;
}

impl Updatable for Ingress {
    const UPDATED: NormalEvent = NormalEvent::UpdatedIngress;
}

impl Updatable for RoleBinding {
    const UPDATED: NormalEvent = NormalEvent::UpdatedRoleBinding;
}

pub trait Deletable: Object {
    const DELETED: NormalEvent;
}

impl Deletable for RayCluster {
    const DELETED: NormalEvent = NormalEvent::DeletedRayCluster;
}

impl Deletable for Service {
    const DELETED: NormalEvent = NormalEvent::DeletedService;
}

impl Deletable for NetworkPolicy {
    const DELETED: NormalEvent = NormalEvent::DeletedNetworkPolicy;
}

impl Deletable for Ingress {
    const DELETED: NormalEvent = NormalEvent::DeletedIngress;
}
