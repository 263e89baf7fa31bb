//! From a request to its service, and to what the balancer and the retries need to know about it.

mod applications;
mod changes;
mod request;
mod route;
mod service;
mod table;

#[cfg(test)]
pub use self::service::{MAX_HEDGES, MIN_RETRIES_PER_MINUTE};
pub use self::{
    applications::{Application, SharedDetector},
    changes::Changes,
    request::{Destination, RequestAttributes, resolve},
    route::{Backend, Route},
    service::Service,
    table::RouteTable,
};
