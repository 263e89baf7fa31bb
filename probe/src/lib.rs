//! Reaches a copy's serving address, and judges whether it answers. The control plane and the gateways share
//! this, so that both follow the same rules.

mod address;
mod dialer;
mod endpoint;
mod prober;
mod resolver;
mod round_trip;
mod target;

pub use address::{Address, AddressError};
pub use dialer::{DialOptions, Dialer, Protocol};
pub use endpoint::Endpoint;
pub use prober::{Health, ProbeGroup, ProbeStatus, Prober};
