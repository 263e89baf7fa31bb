//! The link to the control plane, and what is kept on disk so that the gateway can restart without it.

mod data_dir;
mod link;
pub mod report;
mod saved_routes;

pub use self::{
    data_dir::DataDir,
    link::{Introduction, Link},
};
