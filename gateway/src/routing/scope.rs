//! Which of the fleet's services this gateway serves.

use clap::Args;
use rayfleet_proto::ServiceRef;

#[derive(Args, Default)]
#[group(skip)]
pub struct Scope {
    /// Serve only the services in this namespace; may be repeated [default: all]
    #[arg(long = "namespace", value_name = "NAME", value_delimiter = ',')]
    namespaces: Vec<String>,
    /// Serve a service only at its `traffic.hosts`, and not at NAME.NAMESPACE
    #[arg(long)]
    pub(super) declared_hosts_only: bool,
    /// Send a request whose host is unknown to this service, or to the services that share this host
    #[arg(long, value_name = "NAMESPACE/NAME|HOST", value_parser = host_of)]
    pub(super) default_service: Option<String>,
}

fn host_of(text: &str) -> Result<String, &'static str> {
    let host = match text.split_once('/') {
        Some((namespace, name)) => format!("{name}.{namespace}"),
        None => text.to_ascii_lowercase(),
    };
    let is_label = |label: &str| {
        let is_allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
        !label.is_empty() && label.bytes().all(is_allowed)
    };
    if host.split('.').all(is_label) {
        Ok(host)
    } else {
        Err("expected NAMESPACE/NAME, or a host without a port")
    }
}

impl Scope {
    pub fn includes(&self, service: &ServiceRef) -> bool {
        self.namespaces.is_empty() || self.namespaces.contains(&service.namespace)
    }
}
