//! Converts cluster and service bodies to objects. The same body always gives the same object.

use rayfleet_resources::{
    Problem, Problems, digest,
    fleet::API_SERVER_BODY,
    names,
    ray::{RayCluster, RayClusterSpec, annotations},
    yaml,
};
use serde_json::{Value, json};

use crate::{Cluster, Service, Templates, group::ClusterBuilder};

const USER_LABEL: &str = "ray.io/user";

/// The field of a saved body that holds the digest of the RayCluster spec that was built from it.
const CLUSTER_DIGEST_FIELD: &str = "made";

fn check_user(user: &str) -> Problems {
    let mut problems = Problems::default();
    problems.require(!user.is_empty(), "user", "is missing");
    problems.check("user", names::label_value(user));
    problems
}

impl Cluster {
    pub fn ray_cluster(&self, templates: &Templates) -> Result<RayCluster, Problems> {
        let mut problems = check_user(&self.user);
        problems.check("name", names::service_name(&self.name, RayClusterSpec::LONGEST_NAME));
        problems.check("namespace", names::dns_label(&self.namespace));
        problems.check("version", names::label_value(&self.version));
        self.annotations
            .keys()
            .for_each(|name| problems.check("annotations", names::label_key(name)));
        let has_serve_ports = annotations::is_on(&self.annotations, annotations::SERVE_SERVICE);
        let builder = ClusterBuilder {
            templates,
            version: &self.version,
            variables: self.envs.as_ref(),
            has_serve_ports,
            problems,
        };
        let spec = builder.cluster(self.cluster_spec.as_ref())?;
        let labels = json!({
            USER_LABEL: self.user, "ray.io/cluster-name": self.name, "ray.io/version": self.version,
            "ray.io/environment": self.environment().as_str_name(),
        });
        let metadata =
            json!({"name": self.name, "namespace": self.namespace, "labels": labels, "annotations": self.annotations});
        let cluster: RayCluster = serde_json::from_value(json!({"metadata": metadata, "spec": spec}))
            .map_err(|error| Problem::new("clusterSpec", error))?;
        let mut problems = Problems::default();
        problems.nest("clusterSpec", cluster.spec.problems(&self.annotations));
        problems.into_result().map(|()| cluster)
    }
}

fn cluster_digest(ray_service: &mut Value) -> String {
    yaml::normalize(ray_service);
    digest(&ray_service["rayClusterConfig"])
}

impl Service {
    /// Restores the body that created a service from its annotation. `cluster_spec` is `None` if the RayCluster spec
    /// has since been changed in another way.
    pub fn from_annotation(annotation: &str, mut ray_service: Value) -> Option<Self> {
        let body: Value = serde_json::from_str(annotation).ok()?;
        let is_current = body[CLUSTER_DIGEST_FIELD] == cluster_digest(&mut ray_service);
        let body: Self = serde_json::from_value(body).ok()?;
        let serve_config_v2 = ray_service["serveConfigV2"].as_str()?.to_owned();
        let cluster_spec = if is_current { body.cluster_spec } else { None };
        Some(Self {
            serve_config_v2,
            cluster_spec,
            ..body
        })
    }

    /// Builds a RayService manifest, which the caller must still validate.
    pub fn ray_service(&self, templates: &Templates) -> Result<Value, Problems> {
        let builder = ClusterBuilder {
            templates,
            version: &self.version,
            variables: None,
            has_serve_ports: true,
            problems: check_user(&self.user),
        };
        let mut spec = json!({"serveConfigV2": self.serve_config_v2, "rayClusterConfig": builder.cluster(self.cluster_spec.as_ref())?});
        let mut body = json!(Self {
            serve_config_v2: String::new(),
            ..self.clone()
        });
        body[CLUSTER_DIGEST_FIELD] = cluster_digest(&mut spec).into();
        let body = body.to_string();
        let metadata = json!({
            "name": self.name, "namespace": self.namespace, "labels": {USER_LABEL: self.user}, "annotations": {API_SERVER_BODY: body},
        });
        Ok(json!({"apiVersion": "ray.io/v1", "kind": "RayService", "metadata": metadata, "spec": spec}))
    }
}
