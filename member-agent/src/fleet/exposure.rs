//! How gateways reach this member's copies, and its agent.

use std::net::{IpAddr, Ipv6Addr};

use clap::Args;
use http::{Uri, uri::Authority};
use k8s_openapi::api::core::v1::{Service, ServicePort};
use kube::ResourceExt;
use rayfleet_resources::{
    names::{self, ObjectKey},
    ray::RayService,
};
use rayfleet_startup::renewal::host_and_port;
use serde_json::{Value, json};

use crate::{
    kubernetes::{AGENT_SERVICE, Caches, key_of, write},
    ray::cluster::SERVE_PORT,
};

const GRPC_PORT: u16 = 9000;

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
    source_range: Vec<ipnet::IpNet>,
    /// Your own ingress exposes each copy, at an address such as https://{name}.{namespace}.east.example.com
    #[arg(long, value_name = "URL", value_parser = template, conflicts_with_all = ["node_address", "load_balancer"])]
    url_template: Option<String>,
    /// The same for gRPC [default: --url-template]
    #[arg(long, value_name = "URL", value_parser = template, requires = "url_template")]
    grpc_url_template: Option<String>,
    /// Where gateways reach --wake-listen [default: the port "wake" of the Service rayfleet-agent]
    #[arg(long, value_name = "HOST:PORT", value_parser = host_and_port, requires = "wake_listen")]
    wake_address: Option<Authority>,
}

/// Each address is empty if there is none.
#[derive(Default)]
pub struct Addresses {
    pub http: String,
    pub grpc: String,
    pub wake: String,
    pub behind_ingress: bool,
}

fn host(text: &str) -> Result<String, &'static str> {
    let is_host = text.parse::<IpAddr>().is_ok() || names::dns_subdomain(text).is_ok();
    is_host
        .then(|| text.to_owned())
        .ok_or("expected an IP address or a DNS name, without a port")
}

fn fill(template: &str, copy: &ObjectKey) -> String {
    template
        .replace("{name}", &copy.name)
        .replace("{namespace}", &copy.namespace)
}

fn template(text: &str) -> Result<String, &'static str> {
    let sample = fill(text, &ObjectKey::new("a", "b"));
    let authority = sample.parse::<Uri>().ok().and_then(|uri| uri.into_parts().authority);
    let is_valid =
        |it: Authority| sample == format!("https://{it}") || (sample == format!("http://{it}") && it.port().is_some());
    (authority.is_some_and(is_valid) && text.contains("{name}") && !text.contains('@'))
        .then(|| text.to_owned())
        .ok_or("expected https://HOST[:PORT] or http://HOST:PORT, with {name} and perhaps {namespace} in HOST")
}

fn port(service: &Service, is_wanted: impl Fn(&str) -> bool) -> Option<&ServicePort> {
    service
        .spec
        .as_ref()?
        .ports
        .as_ref()?
        .iter()
        .find(|port| is_wanted(port.name.as_deref().unwrap_or_default()))
}

impl Exposure {
    pub fn is_chosen(&self) -> bool {
        self.node_address.is_some() || self.load_balancer || self.url_template.is_some()
    }

    /// The key of the Service that exposes a copy. It is the agent's own, so that the user's Services stay as they are.
    pub fn key(copy: &ObjectKey) -> ObjectKey {
        ObjectKey::new(&copy.namespace, format!("{}-fleet-svc", copy.name))
    }

    /// The exposing Service leads to the same pods and ports as the copy's own serve Service.
    pub fn service(&self, copy: &RayService, serve: &Service) -> Option<Value> {
        let http = port(serve, |name| name == "serve").or_else(|| port(serve, |name| !name.contains("grpc")));
        let ports = [
            ("serve", json!(SERVE_PORT), Some(http?)),
            ("grpc", json!(GRPC_PORT), port(serve, |it| it.contains("grpc"))),
        ];
        let ports = ports.into_iter().filter_map(|(name, number, own)| {
            Some(json!({"name": name, "port": number, "targetPort": own?.target_port, "protocol": "TCP"}))
        });
        let kind = match self {
            Self {
                load_balancer: true, ..
            } => "LoadBalancer",
            Self {
                node_address: Some(_), ..
            } => "NodePort",
            Self {
                url_template: Some(_), ..
            } => "ClusterIP",
            _ => return None,
        };
        let spec = json!({
            "type": kind,
            "selector": serve.spec.as_ref()?.selector,
            "ports": ports.collect::<Vec<_>>(),
            "loadBalancerSourceRanges": self.source_range,
        });
        let metadata = json!({"name": Self::key(&key_of(copy)).name, "labels": copy.labels()});
        Some(write::child::<Service>(copy, metadata, json!({"spec": spec})))
    }

    pub fn addresses(&self, caches: &Caches, copy: &ObjectKey) -> Addresses {
        let Some(exposed) = caches.services.get(&Self::key(copy)) else {
            return Addresses::default();
        };
        let address = |name, template: Option<&String>| match template {
            Some(template) => port(&exposed, |it| it == name).map(|_| fill(template, copy)),
            None => self
                .reach(&exposed, name)
                .map(|authority| format!("http://{authority}")),
        };
        let own = caches
            .services
            .get(&ObjectKey::new(caches.client.default_namespace(), AGENT_SERVICE));
        let wake = self
            .wake_address
            .as_ref()
            .map(Authority::to_string)
            .or_else(|| self.reach(&*own?, "wake"));
        Addresses {
            http: address("serve", self.url_template.as_ref()).unwrap_or_default(),
            grpc: address("grpc", self.grpc_url_template.as_ref().or(self.url_template.as_ref())).unwrap_or_default(),
            wake: wake.map(|authority| format!("https://{authority}")).unwrap_or_default(),
            behind_ingress: self.url_template.is_some(),
        }
    }

    /// `HOST:PORT`, from outside the cluster.
    fn reach(&self, service: &Service, port_name: &str) -> Option<String> {
        let port = port(service, |name| name == port_name)?;
        let (host, port) = match &self.node_address {
            Some(host) => (host, port.node_port?),
            None => {
                let ingress = service
                    .status
                    .as_ref()?
                    .load_balancer
                    .as_ref()?
                    .ingress
                    .as_ref()?
                    .first()?;
                (ingress.ip.as_ref().or(ingress.hostname.as_ref())?, port.port)
            }
        };
        Some(if host.parse::<Ipv6Addr>().is_ok() {
            format!("[{host}]:{port}")
        } else {
            format!("{host}:{port}")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::template;

    #[test]
    fn a_url_template_has_a_host_for_each_copy_and_no_path() {
        for good in [
            "https://{name}.{namespace}.example.com",
            "http://{name}.example.com:8080",
        ] {
            assert!(template(good).is_ok(), "{good}");
        }
        for bad in [
            "https://example.com",
            "https://example.com/{name}",
            "http://{name}.example.com",
            "https://{name}.{x}",
        ] {
            assert!(template(bad).is_err(), "{bad}");
        }
    }
}
