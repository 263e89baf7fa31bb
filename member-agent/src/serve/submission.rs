//! What is sent to Serve.

use rayfleet_resources::{digest, ray::ServeConfig};
use serde_json::Value;

use super::state::ServeState;

/// A Serve config, ready to be sent.
#[derive(Clone)]
pub struct Submission {
    pub config: ServeConfig,
    pub id: String,
}

impl Submission {
    pub fn new(config: ServeConfig) -> Self {
        Self {
            id: digest(config.json()),
            config,
        }
    }

    /// A user's own `config_id` is left as it is.
    pub fn body(&self) -> Value {
        let mut body = self.config.json().clone();
        if body["config_id"].is_null() {
            body["config_id"] = self.id.clone().into();
        }
        body
    }

    /// Ties this config to what Ray said just after it had accepted it. Ray holds it for as long as it says the same,
    /// which works with any version, however that rewrites a config and whether or not it echoes an id.
    pub fn receipt(&self, state: &ServeState) -> String {
        format!("{}/{}", self.id, state.fingerprint())
    }
}
