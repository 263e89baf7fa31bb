//! The flags for publishing.

use std::time::Duration;

use clap::Args;
use serde_json::{Value, json};

#[derive(Args, Clone)]
#[group(skip)]
pub struct PublishOptions {
    /// Write a DNSEndpoint for external-dns for each service, in the namespace of $KUBECONFIG or of this pod
    #[arg(long)]
    pub publish_dns: bool,
    /// The TTL of those records
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = humantime::parse_duration)]
    pub dns_ttl: Duration,
    /// Write an HTTPRoute there for each service, attached to this Gateway; may be repeated
    #[arg(long, value_name = "NAMESPACE/NAME[/LISTENER]", value_parser = parent_ref, value_delimiter = ',')]
    pub publish_route: Vec<Value>,
    /// How long requests may still run on a copy to which DNS and the route have stopped leading
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = humantime::parse_duration)]
    pub publish_drain: Duration,
}

impl PublishOptions {
    pub fn is_on(&self) -> bool {
        self.publish_dns || !self.publish_route.is_empty()
    }
}

fn parent_ref(text: &str) -> Result<Value, &'static str> {
    let parts: Vec<_> = text.split('/').collect();
    if !(2..=3).contains(&parts.len()) || parts.contains(&"") {
        return Err("expected NAMESPACE/NAME or NAMESPACE/NAME/LISTENER");
    }
    let mut parent = json!({"group": "gateway.networking.k8s.io", "kind": "Gateway"});
    for (field, part) in ["namespace", "name", "sectionName"].into_iter().zip(parts) {
        parent[field] = part.into();
    }
    Ok(parent)
}
