//! Reaches a copy's serving address, and judges whether it answers. The control plane and the gateways share
//! this, so that both follow the same rules.

mod address;
mod connector;
mod dialer;
mod endpoint;
mod links;
mod prober;
mod resolver;
mod round_trip;
mod target;
mod turns;

pub use address::{Address, AddressError, Scheme};
pub use connector::{Connection, Connector, Path};
pub use dialer::{DialOptions, Dialer, Protocol, Stream, link_status};
pub use endpoint::{Destination, Endpoint};
pub use links::Links;
pub use prober::{Health, ProbeStatus, Prober};
pub use turns::ProbeGroup;
