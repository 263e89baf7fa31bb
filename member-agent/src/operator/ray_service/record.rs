//! What the reconciler has decided or learnt about one RayCluster. It is kept on that object, so that a restart, or
//! the other replica, goes on where this one stopped.

use jiff::Timestamp;
use kube::ResourceExt;
use rayfleet_resources::ray::{RayCluster, ServeConfig};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{applied_spec::AppliedSpec, code_settings::CodeSettings, worker_share::WorkerShare};

const RECORD: &str = "rayfleet.dev/record";
const FORMAT: u32 = 1;
/// The config that this RayCluster should hold, for when the RayService has moved on and its head restarts.
const SERVE_CONFIG: &str = "rayfleet.dev/serve-config";
/// An object's annotations hold 256 KiB in all.
const MAX_KEPT_CONFIG_BYTES: usize = 192 << 10;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Record {
    /// `None` for a RayCluster of KubeRay's that has not been found to match the spec.
    #[serde(rename = "build")]
    pub applied_spec: Option<AppliedSpec>,
    /// The config that the RayCluster should hold, by `Submission::id`.
    pub config: String,
    /// What Ray last accepted, by `Submission::receipt`.
    pub receipt: String,
    /// The applications that have had replicas running, by `ServeConfig::applications_id`.
    pub proven: String,
    /// The Services have selected it while it worked, so it may have requests.
    pub has_served: bool,
    #[serde(rename = "unwellSince")]
    pub unhealthy_since: Option<Timestamp>,
    /// Unlike `unhealthy_since`, this starts again whenever something is only loading.
    pub failing_since: Option<Timestamp>,
    /// The RayCluster is to be replaced by a fresh one of the same spec.
    #[serde(rename = "isCondemned")]
    pub is_rotating: bool,
    pub rotations: Rotations,
    #[serde(rename = "givenUp")]
    pub missed_deadline: Option<MissedDeadline>,
    pub retired_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "CodeSettings::is_empty")]
    pub code_settings: CodeSettings,
    /// Set while an incremental upgrade has changed its workers.
    pub worker_share: Option<WorkerShare>,
}

/// Passed on from each rotated RayCluster to its successor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Rotations {
    pub count: u32,
    pub last: Option<Timestamp>,
}

/// The RayCluster missed its start-up deadline, and has been suspended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MissedDeadline {
    /// The digest of the RayService's spec and settings. Any other gets a new try.
    pub attempt: String,
    pub because: String,
}

impl Record {
    pub fn of(cluster: &RayCluster) -> Option<Self> {
        let stored: Value = serde_json::from_str(cluster.annotations().get(RECORD)?).ok()?;
        serde_json::from_value(
            stored
                .get("format")
                .is_some_and(|format| *format == FORMAT)
                .then_some(stored)?,
        )
        .ok()
    }

    /// A merge patch of annotations, which also stores `config` if there is one.
    pub fn annotations(&self, config: Option<&ServeConfig>) -> Value {
        let mut record = json!(self);
        record
            .as_object_mut()
            .into_iter()
            .for_each(|fields| fields.retain(|_, field| !field.is_null()));
        record["format"] = FORMAT.into();
        let mut annotations = json!({RECORD: record.to_string()});
        if let Some(text) = config.map(|config| config.json().to_string()) {
            annotations[SERVE_CONFIG] = json!(Some(text).filter(|text| text.len() <= MAX_KEPT_CONFIG_BYTES));
        }
        annotations
    }
}

pub fn kept_config(cluster: &RayCluster) -> Option<ServeConfig> {
    ServeConfig::parse(cluster.annotations().get(SERVE_CONFIG)?).ok()
}
