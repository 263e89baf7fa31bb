//! How gateways reach this member's copies.

use std::net::{IpAddr, Ipv6Addr};

use clap::Args;
use k8s_openapi::api::core::v1::Service;
use kube::ResourceExt;
use rayfleet_resources::{
    names::{self, ObjectKey},
    ray::RayService,
};
use serde_json::{Value, json};

use crate::{
    kubernetes::{key_of, write},
    ray_cluster::blueprint::SERVE_PORT,
};

/// Serve has no authentication of its own, so nothing is exposed unless the member chooses to.
#[derive(Args)]
pub struct Exposure {
    /// Expose each copy on a node port, which gateways reach at this host
    #[arg(long, value_name = "HOST", value_parser = host)]
    node_address: Option<String>,
    /// Expose each copy through a Service of type LoadBalancer
    #[arg(long, conflicts_with = "node_address")]
    load_balancer: bool,
    /// Let only this range reach the load balancers; may be repeated
    #[arg(long, value_name = "CIDR", requires = "load_balancer")]
    source_range: Vec<String>,
}

fn host(text: &str) -> Result<String, &'static str> {
    let is_host = text.parse::<IpAddr>().is_ok() || names::dns_subdomain(text).is_ok();
    is_host.then(|| text.to_owned()).ok_or("expected an IP address or a DNS name, without a port")
}

impl Exposure {
    pub fn is_chosen(&self) -> bool {
        self.node_address.is_some() || self.load_balancer
    }

    /// Of the Service that exposes a copy. It is the agent's own, so that the user's Services stay as they are.
    pub fn key(copy: &ObjectKey) -> ObjectKey {
        ObjectKey::new(&copy.namespace, format!("{}-fleet-svc", copy.name))
    }

    /// It leads to the same pods and port as the copy's own serve Service.
    pub fn service(&self, copy: &RayService, serve: &Service) -> Option<Value> {
        let serve = serve.spec.as_ref().filter(|_| self.is_chosen())?;
        let ports = serve.ports.as_ref()?;
        let target = &ports.iter().find(|port| port.name.as_deref() == Some("serve")).or(ports.first())?.target_port;
        let spec = json!({
            "type": if self.load_balancer { "LoadBalancer" } else { "NodePort" },
            "selector": serve.selector,
            "ports": [{"name": "serve", "port": SERVE_PORT, "targetPort": target, "protocol": "TCP"}],
            "loadBalancerSourceRanges": self.source_range,
        });
        let metadata = json!({"name": Self::key(&key_of(copy)).name, "labels": copy.labels()});
        Some(write::child::<Service>(copy, metadata, json!({"spec": spec})))
    }

    pub fn address(&self, exposed: &Service) -> Option<String> {
        let port = exposed.spec.as_ref()?.ports.as_ref()?.first()?;
        let (host, port) = match &self.node_address {
            Some(host) => (host, port.node_port?),
            None => {
                let ingress = exposed.status.as_ref()?.load_balancer.as_ref()?.ingress.as_ref()?.first()?;
                (ingress.ip.as_ref().or(ingress.hostname.as_ref())?, port.port)
            }
        };
        Some(if host.parse::<Ipv6Addr>().is_ok() {
            format!("http://[{host}]:{port}")
        } else {
            format!("http://{host}:{port}")
        })
    }
}
