//! Who is calling, and what they may do.

mod authority;
mod oidc;
mod refused_peers;
mod seal;
mod trust_store;

pub use authority::{Authority, YEAR};
pub use oidc::Oidc;
use rayfleet_planner::Time;
use rayfleet_resources::{Problems, names};
use rayfleet_startup::join::Role;
pub use refused_peers::RefusedPeers;
pub use seal::{Seal, print_generated_key};
pub use trust_store::TrustStore;

use crate::{
    error::{Error, Result},
    store::records::Grant,
};

const MAX_NAMESPACES: usize = 256;
const MAX_SERVICES: usize = 256;
const EVERY_NAMESPACE: &str = "*";

impl Grant {
    /// What is wrong with this as a grant to a person or a program.
    pub fn problems(&self) -> Problems {
        let mut problems = Problems::default();
        let count = self.namespaces.len();
        match self.role {
            Role::Admin => problems.require(count == 0, "namespaces", "an admin has all of them"),
            Role::Editor | Role::Viewer => {
                let cause = format_args!("name 1 to {MAX_NAMESPACES}, or * for all");
                problems.require((1..=MAX_NAMESPACES).contains(&count), "namespaces", cause);
            }
            Role::Client => problems.require(count == 0, "namespaces", "a client is given services instead"),
            Role::Member | Role::Gateway => problems.require(false, "role", "must be admin, editor, viewer or client"),
        }
        if self.role == Role::Client {
            let cause = format_args!("name 1 to {MAX_SERVICES}");
            problems.require((1..=MAX_SERVICES).contains(&self.services.len()), "services", cause);
        } else {
            problems.require(self.services.is_empty(), "services", "only a client has them");
        }
        for service in self.services.iter().take(MAX_SERVICES) {
            problems.check("services", names::dns_label(&service.namespace));
            problems.check("services", names::dns_label(&service.name));
        }
        for namespace in self
            .namespaces
            .iter()
            .take(MAX_NAMESPACES)
            .filter(|it| *it != EVERY_NAMESPACE)
        {
            problems.check("namespaces", names::dns_label(namespace));
        }
        problems
    }

    fn includes(&self, role: Role) -> bool {
        self.role == role
            || matches!(
                (self.role, role),
                (Role::Admin, Role::Editor) | (Role::Admin | Role::Editor, Role::Viewer)
            )
    }
}

/// A caller that has proved who it is.
#[derive(Clone)]
pub struct Principal {
    pub name: String,
    /// What events call it, such as `editor/ci`.
    pub actor: String,
    /// Its entry in the trust store. An OIDC user has none.
    pub id: Option<String>,
    pub grants: Vec<Grant>,
    pub expires: Option<Time>,
}

impl Principal {
    /// Whether the caller has the role in any namespace.
    pub fn is(&self, role: Role) -> bool {
        self.grants.iter().any(|grant| grant.includes(role))
    }

    pub fn is_in(&self, role: Role, namespace: &str) -> bool {
        let covers = |grant: &Grant| {
            grant.role == Role::Admin
                || grant
                    .namespaces
                    .iter()
                    .any(|own| own == namespace || own == EVERY_NAMESPACE)
        };
        self.grants.iter().any(|grant| grant.includes(role) && covers(grant))
    }

    pub fn require(&self, role: Role, namespace: &str) -> Result<()> {
        if self.is_in(role, namespace) {
            return Ok(());
        }
        Err(Error::Forbidden(format!(
            "{} is no {} of the namespace {namespace:.64}",
            self.actor,
            role.as_str()
        )))
    }
}
