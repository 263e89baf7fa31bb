//! Reaches a copy's serving address, and judges whether it answers. The control plane and the gateways share
//! this, so that both follow the same rules.

mod address;
mod dialer;
mod prober;
mod target;

pub use address::{Address, AddressError};
pub use dialer::{DialOptions, Dialer, Protocol};
pub use prober::{Health, ProbeGroup, ProbeStatus, Prober};
