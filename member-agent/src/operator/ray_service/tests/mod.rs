mod changes;
mod code_settings;
mod healing;

use super::desired::Desired;
use crate::samples::service;

fn desired(edits: &[(&str, &str)]) -> Desired {
    Desired::of(&service(edits)).unwrap()
}
