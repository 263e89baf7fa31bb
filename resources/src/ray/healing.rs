//! The health check and recovery settings of a RayService. They are annotations, so that they also work with KubeRay's
//! CRD.

use std::{sync::Arc, time::Duration};

use super::{
    Probe,
    annotations::{Annotations, INITIALIZING_TIMEOUT},
};
use crate::{Problems, fleet::Period};

pub const PERIOD: &str = "rayfleet.dev/health-period";
pub const FAILURE_THRESHOLD: &str = "rayfleet.dev/failure-threshold";
pub const STARTUP_DEADLINE: &str = "rayfleet.dev/startup-deadline";
pub const ROTATE_AFTER: &str = "rayfleet.dev/rotate-after";
pub const DRAIN: &str = "rayfleet.dev/drain";
/// A [`Probe`], as JSON.
pub const PROBE: &str = "rayfleet.dev/probe";

pub const SHORTEST_PERIOD: Duration = Duration::from_millis(100);

#[derive(Clone, Debug, PartialEq)]
pub struct Healing {
    pub period: Duration,
    pub failure_threshold: u32,
    pub startup_deadline: Duration,
    /// KubeRay's deadline, which covers only a service's first RayCluster.
    pub initializing_timeout: Option<Duration>,
    /// How long a RayCluster that has worked may keep failing before it is replaced.
    pub rotate_after: Duration,
    /// The longest time for which a replaced RayCluster keeps running to finish its requests.
    pub drain: Duration,
    pub probe: Option<Arc<Probe>>,
}

impl Default for Healing {
    fn default() -> Self {
        Self {
            period: Duration::from_secs(1),
            failure_threshold: 3,
            startup_deadline: Duration::from_secs(30 * 60),
            initializing_timeout: None,
            rotate_after: Duration::from_secs(60),
            drain: Duration::from_secs(5 * 60),
            probe: None,
        }
    }
}

impl Healing {
    /// Reads the settings from annotations. An invalid setting is reported, and keeps its default.
    pub fn read(annotations: &Annotations) -> (Self, Problems) {
        let defaults = Self::default();
        let mut problems = Problems::default();
        let field = |name| format!("metadata.annotations[{name}]");
        let mut duration = |name, shortest: Duration| {
            let text = annotations.get(name)?;
            let is_seconds = name == INITIALIZING_TIMEOUT && text.bytes().all(|byte| byte.is_ascii_digit());
            let parsed = if is_seconds {
                format!("{text}s").parse()
            } else {
                text.parse()
            };
            let checked = parsed.map(Period::duration).and_then(|duration| {
                if duration >= shortest {
                    Ok(duration)
                } else {
                    Err(format!("must be at least {shortest:?}"))
                }
            });
            checked.map_err(|cause| problems.add(field(name), cause)).ok()
        };
        let second = Duration::from_secs(1);
        let mut healing = Self {
            period: duration(PERIOD, SHORTEST_PERIOD).unwrap_or(defaults.period),
            startup_deadline: duration(STARTUP_DEADLINE, second).unwrap_or(defaults.startup_deadline),
            initializing_timeout: duration(INITIALIZING_TIMEOUT, second),
            rotate_after: duration(ROTATE_AFTER, second).unwrap_or(defaults.rotate_after),
            drain: duration(DRAIN, Duration::ZERO).unwrap_or(defaults.drain),
            ..defaults
        };
        match annotations.get(FAILURE_THRESHOLD).map(|text| text.parse()) {
            None => {}
            Some(Ok(threshold @ 1..)) => healing.failure_threshold = threshold,
            Some(_) => problems.add(field(FAILURE_THRESHOLD), "must be a whole number, at least 1"),
        }
        match annotations.get(PROBE).map(|text| serde_json::from_str::<Probe>(text)) {
            None => {}
            Some(Ok(probe)) if probe.problems().0.is_empty() => healing.probe = Some(probe.into()),
            Some(Ok(probe)) => problems.nest(&field(PROBE), probe.problems()),
            Some(Err(cause)) => problems.add(field(PROBE), cause),
        }
        (healing, problems)
    }
}
