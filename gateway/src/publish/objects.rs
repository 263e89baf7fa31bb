//! The Kubernetes objects that lead to a service's targets, and how each shows that it is in force.

use std::{cmp::Reverse, collections::BTreeSet, net::SocketAddr};

use kube::api::{ApiResource, GroupVersionKind};
use rayfleet_proto::ServiceRef;
use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_64;

use super::{options::PublishOptions, targets::Target};

/// The Gateway API's limit on a route's host names, and on a rule's backends.
const MAX_IN_A_ROUTE: usize = 16;
const PORT: u16 = 80;

/// In the order in which they are written: a route's backends come before the route.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Service,
    EndpointSlice,
    HttpRoute,
    DnsEndpoint,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Object {
    pub kind: Kind,
    pub name: String,
    /// All but its type and its metadata.
    pub fields: Value,
    pub labels: Value,
}

impl Kind {
    pub fn all(options: &PublishOptions) -> Vec<Self> {
        let of_routes = [Self::Service, Self::EndpointSlice, Self::HttpRoute];
        let of_routes = of_routes.into_iter().filter(|_| !options.publish_route.is_empty());
        of_routes
            .chain(options.publish_dns.then_some(Self::DnsEndpoint))
            .collect()
    }

    pub fn resource(self) -> ApiResource {
        let (group, version, kind) = match self {
            Self::Service => ("", "v1", "Service"),
            Self::EndpointSlice => ("discovery.k8s.io", "v1", "EndpointSlice"),
            Self::HttpRoute => ("gateway.networking.k8s.io", "v1", "HTTPRoute"),
            Self::DnsEndpoint => ("externaldns.k8s.io", "v1alpha1", "DNSEndpoint"),
        };
        ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind))
    }

    /// Whether the object's controller has taken up its present spec.
    pub fn is_taken_up(self, live: &Value) -> bool {
        let is_current = |status: &Value| status["observedGeneration"] == live["metadata"]["generation"];
        let is_accepted = |parent: &&Value| {
            let holds = |kind: &str| {
                items(&parent["conditions"]).any(|it| it["type"] == kind && it["status"] == "True" && is_current(it))
            };
            holds("Accepted") && holds("ResolvedRefs")
        };
        match self {
            Self::Service | Self::EndpointSlice => true,
            Self::DnsEndpoint => is_current(&live["status"]),
            Self::HttpRoute => {
                items(&live["status"]["parents"]).filter(is_accepted).count()
                    >= items(&live["spec"]["parentRefs"]).count()
            }
        }
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// The start of the names of a service's objects. Tenants choose both parts, so the digest keeps theirs apart.
pub fn prefix(service: &ServiceRef) -> String {
    format!("{:.30}-{:016x}", service.name, xxh3_64(service.to_string().as_bytes()))
}

fn object(kind: Kind, name: String, fields: Value) -> Object {
    let labels = json!({});
    Object {
        kind,
        name,
        fields,
        labels,
    }
}

pub fn build(options: &PublishOptions, service: &ServiceRef, hosts: &[String], targets: &[Target]) -> Vec<Object> {
    let prefix = prefix(service);
    let mut objects = Vec::new();
    if !options.publish_route.is_empty() {
        let mut targets: Vec<_> = targets.iter().collect();
        targets.sort_by_key(|target| Reverse(target.weight));
        targets.truncate(MAX_IN_A_ROUTE);
        let name = |target: &Target| format!("{prefix}-{:08x}", xxh3_64(target.member.as_bytes()) as u32);
        objects.extend(targets.iter().flat_map(|target| backend(&name(target), target)));
        let backends: Vec<_> = targets
            .iter()
            .map(|target| backend_ref(&name(target), target))
            .collect();
        let rule = json!({"matches": [{"path": {"type": "PathPrefix", "value": "/"}}], "backendRefs": backends});
        for (index, hosts) in hosts.chunks(MAX_IN_A_ROUTE).enumerate() {
            let spec = json!({"parentRefs": options.publish_route, "hostnames": hosts, "rules": [rule]});
            objects.push(object(
                Kind::HttpRoute,
                format!("{prefix}-{index}"),
                json!({"spec": spec}),
            ));
        }
    }
    if options.publish_dns {
        let endpoints = dns_records(hosts, targets, options.dns_ttl.as_secs());
        objects.push(object(
            Kind::DnsEndpoint,
            prefix,
            json!({"spec": {"endpoints": endpoints}}),
        ));
    }
    objects
}

fn addresses<'a>(sockets: impl Iterator<Item = &'a SocketAddr>, is_v6: bool) -> BTreeSet<String> {
    let of_family = sockets.filter(|socket| socket.is_ipv6() == is_v6);
    of_family.map(|socket| socket.ip().to_string()).collect()
}

/// Names are resolved, since a CNAME can have only one target.
fn dns_records(hosts: &[String], targets: &[Target], ttl: u64) -> Vec<Value> {
    let mut records = Vec::new();
    for (kind, is_v6) in [("A", false), ("AAAA", true)] {
        let in_use = targets.iter().filter(|target| target.weight > 0);
        let addresses = addresses(in_use.flat_map(|target| &target.sockets), is_v6);
        let record = |host| json!({"dnsName": host, "recordType": kind, "recordTTL": ttl, "targets": addresses});
        records.extend(hosts.iter().filter(|_| !addresses.is_empty()).map(record));
    }
    records
}

/// A Service without a selector, and its addresses. Few implementations of the Gateway API follow an ExternalName.
fn backend(name: &str, target: &Target) -> [Object; 2] {
    let protocol = if target.is_tls { "https" } else { "http" };
    let ports = json!([{"name": protocol, "port": PORT, "appProtocol": protocol}]);
    let service = object(Kind::Service, name.to_owned(), json!({"spec": {"ports": ports}}));
    // IPv4 sorts first.
    let first = target.sockets[0];
    let endpoints = addresses(target.sockets.iter(), first.is_ipv6()).into_iter();
    let fields = json!({
        "addressType": if first.is_ipv6() { "IPv6" } else { "IPv4" },
        "ports": [{"name": protocol, "port": first.port(), "appProtocol": protocol}],
        "endpoints": Value::from_iter(endpoints.map(|it| json!({"addresses": [it], "conditions": {"ready": true}}))),
    });
    // A slice's family cannot be changed.
    let mut slice = object(
        Kind::EndpointSlice,
        format!("{name}-{}", if first.is_ipv6() { 6 } else { 4 }),
        fields,
    );
    slice.labels =
        json!({"kubernetes.io/service-name": name, "endpointslice.kubernetes.io/managed-by": "rayfleet.dev"});
    [service, slice]
}

fn backend_ref(name: &str, target: &Target) -> Value {
    let mut reference = json!({"group": "", "kind": "Service", "name": name, "port": PORT, "weight": target.weight});
    if let Some(host) = &target.host {
        reference["filters"] = json!([{"type": "URLRewrite", "urlRewrite": {"hostname": host}}]);
    }
    reference
}
