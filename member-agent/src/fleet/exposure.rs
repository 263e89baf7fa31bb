//! How gateways reach this member's copies, and its agent.

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv6Addr},
};

use anyhow::{Result, ensure};
use clap::{ArgGroup, Args};
use http::{Uri, uri::Authority};
use k8s_openapi::api::core::v1::{Service, ServicePort};
use kube::ResourceExt;
use rayfleet_resources::{
    names::{self, ObjectKey},
    ray::{RayService, labels},
};
use rayfleet_startup::renewal::host_and_port;
use serde_json::{Value, json};

use super::membership::Membership;
use crate::{
    kubernetes::{
        AGENT_SERVICE, COPY_SERVICE_SUFFIX, Caches, INGRESS_SERVICE, ensure::APPLIED_ANNOTATION, key_of, write,
    },
    ray::cluster::SERVE_PORT,
};

const GRPC_PORT: u16 = 9000;
const INGRESS_PORT: u16 = 7444;

/// With none of these flags nothing listens for the outside, and the member ingress dials the gateways.
#[derive(Args)]
#[command(group(ArgGroup::new("address")))]
pub struct Exposure {
    /// Expose the member ingress on a node port, which gateways reach at this host [default: it dials the gateways]
    #[arg(long, value_name = "HOST", value_parser = host, group = "address")]
    node_address: Option<String>,
    /// Expose the member ingress through a Service of type LoadBalancer
    #[arg(long, group = "address")]
    load_balancer: bool,
    /// Instead of the ingress, expose each copy in that way, with no authentication and no encryption
    #[arg(long, requires = "address")]
    plain: bool,
    /// Let only this range reach the load balancers; may be repeated
    #[arg(long, value_name = "CIDR", requires = "load_balancer")]
    source_range: Vec<ipnet::IpNet>,
    /// An annotation for the Services that it exposes; may be repeated
    #[arg(long, value_name = "K=V", value_parser = annotation, requires = "address")]
    service_annotation: Vec<(String, String)>,
    /// The loadBalancerClass of those Services
    #[arg(long, value_name = "CLASS", requires = "load_balancer")]
    load_balancer_class: Option<String>,
    /// Your own ingress exposes each copy, at an address such as https://{name}.{namespace}.east.example.com
    #[arg(long, value_name = "URL", value_parser = template, conflicts_with_all = ["node_address", "load_balancer"])]
    url_template: Option<String>,
    /// The same for gRPC [default: --url-template]
    #[arg(long, value_name = "URL", value_parser = template, requires = "url_template")]
    grpc_url_template: Option<String>,
    /// Without the member ingress: where gateways reach --wake-listen [default: the port "wake" of the Service rayfleet-agent]
    #[arg(long, value_name = "HOST:PORT", value_parser = host_and_port, requires = "wake_listen")]
    wake_address: Option<Authority>,
}

/// Each address is empty if there is none.
#[derive(Default)]
pub struct Addresses {
    pub http: String,
    pub grpc: String,
    pub wake: String,
    /// The ingress's address, while the copy is still exposed plainly too.
    pub next: String,
    pub behind_ingress: bool,
}

fn annotation(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("expected KEY=VALUE")?;
    Ok((key.to_owned(), value.to_owned()))
}

fn is_open(service: &Service) -> bool {
    let kind = service.spec.as_ref().and_then(|spec| spec.type_.as_deref());
    matches!(kind, Some("NodePort" | "LoadBalancer"))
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

/// A Service of the copy's that leads to the same pods and ports as `serve`.
fn leading_to(serve: &Service, copy: &RayService, metadata: Value, mut spec: Value) -> Option<Value> {
    let http = port(serve, |name| name == "serve").or_else(|| port(serve, |name| !name.contains("grpc")));
    let ports = [
        ("serve", json!(SERVE_PORT), Some(http?)),
        ("grpc", json!(GRPC_PORT), port(serve, |it| it.contains("grpc"))),
    ];
    let ports = ports.into_iter().filter_map(|(name, number, own)| {
        Some(json!({"name": name, "port": number, "targetPort": own?.target_port, "protocol": "TCP"}))
    });
    spec["selector"] = json!(serve.spec.as_ref()?.selector);
    spec["ports"] = ports.collect();
    Some(write::child::<Service>(copy, metadata, json!({"spec": spec})))
}

impl Exposure {
    pub const INGRESS_PORT_NAME: &str = "link";

    pub fn validate(&self) -> Result<()> {
        let is_limited = !self.source_range.is_empty() || !self.service_annotation.is_empty();
        ensure!(
            !(self.plain && self.load_balancer) || is_limited,
            "--plain with --load-balancer would publish every model: add --source-range, or a --service-annotation that \
             makes the load balancers internal"
        );
        Ok(())
    }

    pub fn uses_ingress(&self) -> bool {
        !self.plain && self.url_template.is_none()
    }

    pub fn has_address(&self) -> bool {
        self.node_address.is_some() || self.load_balancer
    }

    /// The key of the Service that leads to a copy's proxies. It is the agent's own, so that the user's Services stay as they are.
    pub fn key(copy: &ObjectKey) -> ObjectKey {
        ObjectKey::new(&copy.namespace, format!("{}{COPY_SERVICE_SUFFIX}", copy.name))
    }

    /// For a Service that the agent has made: whether it has such a key. A user may give the serve Service any name.
    pub fn is_own(service: &Service) -> bool {
        service.name_any().ends_with(COPY_SERVICE_SUFFIX) && !service.labels().contains_key(labels::ORIGIN_KIND)
    }

    /// The part of a Service's spec that opens it to the outside.
    fn open_spec(&self) -> Value {
        json!({
            "type": if self.load_balancer { "LoadBalancer" } else { "NodePort" },
            "loadBalancerSourceRanges": self.source_range,
            "loadBalancerClass": self.load_balancer_class,
        })
    }

    fn annotations(&self) -> BTreeMap<String, String> {
        self.service_annotation.iter().cloned().collect()
    }

    /// The Service before an ingress that the agent serves itself.
    pub fn ingress_service(&self, namespace: &str) -> Value {
        let mut spec = self.open_spec();
        spec["ports"] = json!([{"name": Self::INGRESS_PORT_NAME, "port": INGRESS_PORT, "protocol": "TCP"}]);
        let metadata = json!({"name": INGRESS_SERVICE, "namespace": namespace, "annotations": self.annotations()});
        json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec})
    }

    /// The copy's Service leads to the same pods and ports as its own serve Service. One that is open, from before the
    /// member had an ingress, stays so until `may_close`.
    pub fn service(&self, caches: &Caches, copy: &RayService, serve: &Service, may_close: bool) -> Option<Value> {
        let key = Self::key(&key_of(copy));
        let mut metadata = json!({"name": key.name, "labels": copy.labels()});
        let spec = match caches.services.get(&key) {
            _ if self.plain => {
                metadata["annotations"] = json!(self.annotations());
                self.open_spec()
            }
            Some(live) if self.uses_ingress() && is_open(&live) && !may_close => {
                let mut annotations = live.annotations().clone();
                annotations.remove(APPLIED_ANNOTATION);
                metadata["annotations"] = json!(annotations);
                let live = live.spec.as_ref()?;
                json!({
                    "type": live.type_,
                    "loadBalancerSourceRanges": live.load_balancer_source_ranges,
                    "loadBalancerClass": live.load_balancer_class,
                })
            }
            _ => json!({"type": "ClusterIP"}),
        };
        leading_to(serve, copy, metadata, spec)
    }

    /// The Service through which the ingress finds the proxies of a copy's second RayCluster.
    pub fn new_cluster_service(copy: &RayService, cluster: &ObjectKey, serve: &Service) -> Option<Value> {
        let metadata = json!({"name": Self::key(cluster).name, "labels": copy.labels()});
        leading_to(serve, copy, metadata, json!({"type": "ClusterIP"}))
    }

    /// Whether gateways reach the copy through the member ingress, and in no other way.
    pub fn is_only_behind_ingress(&self, caches: &Caches, copy: &ObjectKey) -> bool {
        self.uses_ingress() && caches.services.get(&Self::key(copy)).is_some_and(|it| !is_open(&it))
    }

    /// `has_switched` says that the gateways have reached the copy through the ingress.
    pub fn addresses(&self, membership: &Membership, copy: &ObjectKey, has_switched: bool) -> Addresses {
        let caches = &membership.caches;
        let Some(service) = caches.services.get(&Self::key(copy)) else {
            return Addresses::default();
        };
        let direct = self.direct_addresses(caches, copy, &service);
        if !self.uses_ingress() {
            return direct;
        }
        let ingress = self.ingress_address(membership).unwrap_or_default();
        let next = if is_open(&service) {
            ingress.clone()
        } else {
            String::new()
        };
        if is_open(&service) && !has_switched {
            return Addresses {
                wake: ingress,
                next,
                ..direct
            };
        }
        let has_grpc = port(&service, |name| name == "grpc").is_some();
        Addresses {
            http: ingress.clone(),
            grpc: if has_grpc { ingress.clone() } else { String::new() },
            wake: ingress,
            next,
            behind_ingress: false,
        }
    }

    /// `None` until the ingress's Service has its node port or its load balancer.
    pub fn ingress_address(&self, membership: &Membership) -> Option<String> {
        if !self.has_address() {
            return Some(format!("tunnel://{}", membership.name));
        }
        let caches = &membership.caches;
        let key = ObjectKey::new(caches.client.default_namespace(), INGRESS_SERVICE);
        let authority = self.reach(&*caches.services.get(&key)?, Self::INGRESS_PORT_NAME)?;
        Some(format!("ingress://{authority}"))
    }

    fn direct_addresses(&self, caches: &Caches, copy: &ObjectKey, exposed: &Service) -> Addresses {
        let address = |name, template: Option<&String>| match template {
            Some(template) => port(exposed, |it| it == name).map(|_| fill(template, copy)),
            None => self.reach(exposed, name).map(|authority| format!("http://{authority}")),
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
            next: String::new(),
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
