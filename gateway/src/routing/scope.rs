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
}

impl Scope {
    pub(super) fn includes(&self, service: &ServiceRef) -> bool {
        self.namespaces.is_empty() || self.namespaces.contains(&service.namespace)
    }
}
