//! The lab: whole Kubernetes clusters with real pods on one Linux machine, a fleet on top of them, and the faults
//! and the load to test it with. `docs/lab.md` explains how it works.

mod agent;
mod fleet;
mod image;
mod lab;
mod load;
mod member;
mod node_config;
pub mod peers;
mod process;
mod redis;
pub mod sandbox;
mod wait;

pub use fleet::{Fleet, Server};
pub use lab::{HUB, Lab, repository};
pub use load::{Answer, Caller, Load, LoadReport, ask, get};
pub use member::Member;
pub use process::Run;
pub use redis::Redis;
pub use wait::{holds_for, until};
