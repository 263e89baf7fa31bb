//! From a request to its service, and to what the balancer and the retries need to know about it.

mod access;
mod applications;
mod changes;
mod hosts;
mod models;
mod new_cluster;
mod request;
mod route;
mod scope;
mod service;
mod table;

#[cfg(test)]
pub use self::service::{MAX_HEDGES, MAX_PREFILLS, MIN_RETRIES_PER_MINUTE};
pub use self::{
    access::remove_client_key,
    applications::{Application, SharedDetector},
    changes::Changes,
    models::Models,
    request::{Destination, RequestAttributes, resolve},
    route::{Backend, Route},
    scope::Scope,
    service::Service,
    table::RouteTable,
};
