//! The Serve proxies of each copy, by pod address. Kubernetes keeps them in the EndpointSlices of the copy's Service,
//! so they stay current while no agent runs.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
};

use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::ResourceExt;
use rayfleet_link::Port;
use serde::{Deserialize, Serialize};

use crate::kubernetes::{COPY_SERVICE_SUFFIX, FLEET_LABEL};

const SERVICE_LABEL: &str = "kubernetes.io/service-name";

/// By `NAMESPACE/NAME` of the copy, and then by the name of the slice.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Proxies(BTreeMap<String, BTreeMap<String, Slice>>);

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Slice {
    fleet_id: String,
    http_port: Option<u16>,
    grpc_port: Option<u16>,
    ready: Vec<IpAddr>,
    /// Those that are being deleted, and still pass their readiness probe.
    terminating: Vec<IpAddr>,
}

impl Slice {
    fn of(slice: &EndpointSlice) -> Self {
        let port = |name: &str| {
            let port = slice
                .ports
                .iter()
                .flatten()
                .find(|it| it.name.as_deref() == Some(name))?;
            port.port?.try_into().ok()
        };
        let mut ready = Vec::new();
        let mut terminating = Vec::new();
        for endpoint in &slice.endpoints {
            let address = endpoint.addresses.first().and_then(|it| it.parse::<IpAddr>().ok());
            let conditions = endpoint.conditions.clone().unwrap_or_default();
            if conditions.ready != Some(false) {
                ready.extend(address);
            } else if conditions.serving == Some(true) {
                terminating.extend(address);
            }
        }
        Self {
            fleet_id: slice.labels().get(FLEET_LABEL).cloned().unwrap_or_default(),
            http_port: port("serve"),
            grpc_port: port("grpc"),
            ready,
            terminating,
        }
    }

    fn port(&self, port: Port) -> Option<u16> {
        match port {
            Port::Http => self.http_port,
            Port::Grpc => self.grpc_port,
        }
    }
}

/// `None` if the slice belongs to another kind of Service.
fn copy_of(slice: &EndpointSlice) -> Option<String> {
    let name = slice.labels().get(SERVICE_LABEL)?.strip_suffix(COPY_SERVICE_SUFFIX)?;
    Some(format!("{}/{name}", slice.namespace()?))
}

impl Proxies {
    pub fn insert(&mut self, slice: &EndpointSlice) {
        if let Some(copy) = copy_of(slice) {
            self.0
                .entry(copy)
                .or_default()
                .insert(slice.name_any(), Slice::of(slice));
        }
    }

    pub fn remove(&mut self, slice: &EndpointSlice) {
        if let Some(copy) = copy_of(slice)
            && let Some(slices) = self.0.get_mut(&copy)
        {
            slices.remove(&slice.name_any());
            if slices.is_empty() {
                self.0.remove(&copy);
            }
        }
    }

    pub fn copies(&self) -> usize {
        self.0.len()
    }

    /// As with a Service, terminating pods get connections only when no other is ready.
    pub fn addresses(&self, fleet_id: &str, namespace: &str, name: &str, port: Port) -> Vec<SocketAddr> {
        let Some(slices) = self.0.get(&format!("{namespace}/{name}")) else {
            return Vec::new();
        };
        let mut ready = Vec::new();
        let mut terminating = Vec::new();
        for slice in slices.values().filter(|slice| slice.fleet_id == fleet_id) {
            let Some(port) = slice.port(port) else { continue };
            ready.extend(slice.ready.iter().map(|ip| SocketAddr::new(*ip, port)));
            terminating.extend(slice.terminating.iter().map(|ip| SocketAddr::new(*ip, port)));
        }
        if ready.is_empty() { terminating } else { ready }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn slice(name: &str, service: &str, endpoints: &[(&str, bool, bool)]) -> EndpointSlice {
        let endpoint = |&(ip, ready, serving): &(&str, bool, bool)| -> Value {
            json!({"addresses": [ip], "conditions": {"ready": ready, "serving": serving}})
        };
        serde_json::from_value(json!({
            "metadata": {"name": name, "namespace": "ml", "labels": {FLEET_LABEL: "ours", SERVICE_LABEL: service}},
            "addressType": "IPv4",
            "ports": [{"name": "serve", "port": 8123}],
            "endpoints": endpoints.iter().map(endpoint).collect::<Vec<_>>(),
        }))
        .unwrap()
    }

    #[test]
    fn only_the_ready_proxies_of_this_fleets_copy_are_used_and_terminating_ones_last() {
        let mut proxies = Proxies::default();
        let ready = slice(
            "a",
            "chat-fleet-svc",
            &[("10.0.0.1", true, true), ("10.0.0.2", false, false)],
        );
        proxies.insert(&ready);
        proxies.insert(&slice("b", "chat-fleet-svc", &[("10.0.0.3", false, true)]));
        proxies.insert(&slice("c", "chat-head-svc", &[("10.0.0.4", true, true)]));
        let found = |proxies: &Proxies, fleet, namespace, port| {
            format!("{:?}", proxies.addresses(fleet, namespace, "chat", port))
        };
        assert_eq!(found(&proxies, "ours", "ml", Port::Http), "[10.0.0.1:8123]");
        assert_eq!(found(&proxies, "theirs", "ml", Port::Http), "[]");
        assert_eq!(found(&proxies, "ours", "search", Port::Http), "[]");
        assert_eq!(found(&proxies, "ours", "ml", Port::Grpc), "[]");
        proxies.remove(&ready);
        assert_eq!(found(&proxies, "ours", "ml", Port::Http), "[10.0.0.3:8123]");
    }
}
