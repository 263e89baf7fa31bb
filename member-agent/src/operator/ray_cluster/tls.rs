//! Mutual TLS among a RayCluster's processes. Ray checks a peer's IP address, so each pod makes its own certificate.

use anyhow::Result;
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use rayfleet_resources::ray::{
    labels,
    pod::{EnvVar, Named, PodSpec},
};
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, KeyPair, KeyUsagePurpose};
use serde_json::{Value, json};

use super::{autoscaler, pod::init_container};
use crate::{
    kubernetes::write,
    ray::cluster::{Group, ParsedCluster},
};

const FOLDER: &str = "/etc/ray/tls";
const CA_FOLDER: &str = "/etc/ray/ca";

/// As KubeRay has cert-manager name it, so that a new pod can join those that KubeRay made.
fn ca_secret_name(parsed: &ParsedCluster<'_>) -> String {
    format!(
        "{}-ca-secret-{:.8}",
        parsed.name,
        parsed.cluster.uid().unwrap_or_default()
    )
}

/// A Secret with a new CA. `None` if the RayCluster uses no TLS.
pub fn generated_secret(parsed: &ParsedCluster<'_>) -> Result<Option<Value>> {
    if !parsed.cluster.spec.uses_tls() {
        return Ok(None);
    }
    let key = KeyPair::generate()?;
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, &parsed.name);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let data = json!({"tls.crt": params.self_signed(&key)?.pem(), "tls.key": key.serialize_pem()});
    let metadata = json!({"name": ca_secret_name(parsed), "labels": {labels::CLUSTER: parsed.name}});
    Ok(Some(write::child::<Secret>(
        parsed.cluster,
        metadata,
        json!({"stringData": data}),
    )))
}

/// Ray never reads its certificate again, so it must outlast the pod. The autoscaler may run as another user.
fn script(names: &str) -> String {
    format!(
        "set -e; cd {FOLDER}; rm -f ca.crt; cp {CA_FOLDER}/tls.crt ca.crt; \
         echo \"subjectAltName={names},IP:127.0.0.1,IP:$POD_IP\" >extensions; \
         openssl req -new -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=ray/OU=node -keyout tls.key -out request; \
         openssl x509 -req -in request -CA ca.crt -CAkey {CA_FOLDER}/tls.key -set_serial 1$RANDOM$RANDOM$RANDOM \
         -days 3650 -extfile extensions -out tls.crt; chmod a+r tls.key"
    )
}

/// Only the init container sees the CA's key. Ray's container must be the first of `spec`.
pub fn add_to_pod(parsed: &ParsedCluster<'_>, group: &Group<'_>, head_host: &str, spec: &mut PodSpec) {
    if !parsed.cluster.spec.uses_tls() {
        return;
    }
    let own = Named::new("ray-tls", "emptyDir", json!({"medium": "Memory"}));
    let ca = Named::new("ray-ca", "secret", json!({"secretName": ca_secret_name(parsed)}));
    let names = if group.is_head() {
        format!("DNS:localhost,DNS:{head_host}")
    } else {
        "DNS:localhost".to_owned()
    };
    let mut issuer = init_container(group, "issue-certificate", script(&names));
    issuer.env.push(EnvVar::from_field("POD_IP", "status.podIP"));
    spec.mount_unless_taken(&mut issuer, FOLDER, own.clone());
    spec.mount_unless_taken(&mut issuer, CA_FOLDER, ca);
    spec.init_containers.insert(0, issuer);

    let mut containers = std::mem::take(&mut spec.containers);
    for (index, container) in containers.iter_mut().enumerate() {
        if index == 0 || container.name == autoscaler::CONTAINER {
            spec.mount_unless_taken(container, FOLDER, own.clone());
            container.add_missing_env([
                EnvVar::literal("RAY_USE_TLS", "1"),
                EnvVar::literal("RAY_TLS_SERVER_CERT", format!("{FOLDER}/tls.crt")),
                EnvVar::literal("RAY_TLS_SERVER_KEY", format!("{FOLDER}/tls.key")),
                EnvVar::literal("RAY_TLS_CA_CERT", format!("{FOLDER}/ca.crt")),
            ]);
        }
    }
    spec.containers = containers;
}
