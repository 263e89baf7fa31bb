//! Converts an entry of `volumes` to a volume of the pod and a mount in its Ray container.

use rayfleet_resources::{Problems, names, quantity::Quantity};
use serde_json::{Value, json};

use crate::{
    generated::{
        Volume,
        volume::{Access, Kind, PathKind, Propagation},
    },
    without_empty,
};

impl Volume {
    pub(crate) fn problems(&self) -> Problems {
        let mut problems = Problems::default();
        let kind = self.volume_type();
        problems.check("name", names::dns_label(&self.name));
        problems.require(!self.mount_path.is_empty(), "mountPath", "is missing");
        let needs_source = !matches!(kind, Kind::Ephemeral | Kind::EmptyDir);
        problems.require(!needs_source || !self.source.is_empty(), "source", "is missing");
        if kind == Kind::Ephemeral || !self.storage.is_empty() {
            problems.check("storage", self.storage.parse::<Quantity>().map(drop));
        }
        problems
    }

    pub(crate) fn mount(&self) -> Value {
        let propagation = match self.mount_propagation_mode() {
            Propagation::None => "",
            Propagation::Hosttocontainer => "HostToContainer",
            Propagation::Bidirectional => "Bidirectional",
        };
        without_empty(
            json!({"name": self.name, "mountPath": self.mount_path, "readOnly": self.read_only, "mountPropagation": propagation}),
        )
    }

    pub(crate) fn pod_volume(&self) -> Value {
        let items: Vec<_> = self
            .items
            .iter()
            .map(|(key, path)| json!({"key": key, "path": path}))
            .collect();
        let items = Some(items).filter(|items| !items.is_empty());
        let (field, source) = match self.volume_type() {
            Kind::PersistentVolumeClaim => (
                "persistentVolumeClaim",
                json!({"claimName": self.source, "readOnly": self.read_only}),
            ),
            Kind::HostPath => {
                let kind = if self.host_path_type() == PathKind::File {
                    "File"
                } else {
                    "Directory"
                };
                ("hostPath", json!({"path": self.source, "type": kind}))
            }
            Kind::Ephemeral => ("ephemeral", json!({"volumeClaimTemplate": self.claim()})),
            Kind::Configmap => ("configMap", json!({"name": self.source, "items": items})),
            Kind::Secret => ("secret", json!({"secretName": self.source, "items": items})),
            Kind::EmptyDir => ("emptyDir", json!({"sizeLimit": self.storage})),
        };
        json!({"name": self.name, field: without_empty(source)})
    }

    fn claim(&self) -> Value {
        let access = match self.access_mode() {
            Access::Rwo => "ReadWriteOnce",
            Access::Rox => "ReadOnlyMany",
            Access::Rwx => "ReadWriteMany",
        };
        let resources = json!({"requests": {"storage": self.storage}});
        let spec =
            json!({"accessModes": [access], "storageClassName": self.storage_class_name, "resources": resources});
        json!({"metadata": {"labels": {"app.kubernetes.io/managed-by": "kuberay-apiserver"}}, "spec": without_empty(spec)})
    }
}
