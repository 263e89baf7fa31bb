//! The link to the control plane, and what is kept on disk so that the gateway can restart without it.

mod checkup;
mod data_dir;
mod link;
pub mod report;
mod saved_routes;

pub use self::{
    checkup::Checkup,
    data_dir::DataDir,
    link::{Introduction, Link},
};
