//! The lab: whole Kubernetes clusters with real pods on one Linux machine, a fleet on top of them, and the faults
//! and the load to test it with. `docs/lab.md` explains how it works.

mod agent;
mod browser;
mod caller;
mod etcd;
pub mod example;
mod fleet;
mod gateways;
mod helm;
mod image;
mod lab;
mod link;
mod load;
mod member;
mod node;
mod node_config;
mod pki;
mod process;
mod redis;
pub mod releases;
mod replicas;
pub mod sandbox;
mod server;
pub mod story;
pub mod tools;
mod usage;
mod wait;
mod watch;

pub use agent::Exposure;
pub use browser::Browser;
pub use caller::{Answer, Caller, USER_AGENT, ask, get, metric, metric_in, store_commits};
pub use etcd::Etcd;
pub use fleet::Fleet;
pub use gateways::Gateways;
pub use image::other_ray_versions;
pub use lab::{HUB, Lab, programs_under_test, repository};
pub use load::{Load, LoadReport};
pub use member::{EXTRA_NODE, Member};
pub use pki::write_certificates;
pub use process::Run;
pub use redis::Redis;
pub use server::{Server, until_logged};
pub use usage::Usage;
pub use wait::{holds_for, time_of, until};
pub use watch::Watch;
