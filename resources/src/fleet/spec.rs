//! The fields of a `FleetService`, and their defaults. `docs/manifest.md` explains each.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{DrillSchedule, JsonText, OpenAi, Override, Period, Selector};
use crate::ray::{Embedded, Probe, RayServiceSpec, healing::Healing};

pub const REGION_LABEL: &str = "topology.kubernetes.io/region";
/// A member's label with a number. Among members that are otherwise equal, the one with the lowest gets a copy.
pub const COST_LABEL: &str = "rayfleet.dev/cost";

/// The value of a [`COST_LABEL`], in thousandths.
pub fn parse_cost(text: &str) -> Result<u64, String> {
    match text.parse::<f64>() {
        Ok(cost) if (0.0..=1e9).contains(&cost) => Ok((cost * 1000.0).round() as u64),
        _ => Err("must be a number from 0 to 1000000000, such as 2.5".to_owned()),
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct FleetServiceSpec {
    #[serde(default)]
    pub placement: Placement,
    #[serde(default)]
    pub health: Health,
    #[serde(default)]
    pub failover: Failover,
    #[serde(default)]
    pub rollout: Rollout,
    #[serde(default)]
    pub traffic: Traffic,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub drill: Option<DrillSchedule>,
    #[serde(default)]
    pub overrides: Vec<Override>,
    #[serde(default)]
    pub config_maps: Vec<ConfigMap>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Vec<Embedded<serde_json::Value>>")]
    pub companions: Vec<JsonText>,
    #[schemars(with = "Embedded<RayServiceSpec>")]
    pub ray_service: JsonText,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Placement {
    pub member_selector: Selector,
    pub prefer: Vec<String>,
    pub spread_by: String,
    pub active: u16,
    pub capacity: Capacity,
    pub standby: Standby,
    pub weights: BTreeMap<String, u32>,
    pub priority: i32,
    pub preemptible: Preemptible,
    pub overflow: Overflow,
}

impl Default for Placement {
    fn default() -> Self {
        Self {
            member_selector: Selector::default(),
            prefer: Vec::new(),
            spread_by: REGION_LABEL.to_owned(),
            active: 1,
            capacity: Capacity::Full,
            standby: Standby::default(),
            weights: BTreeMap::new(),
            priority: 0,
            preemptible: Preemptible::Standbys,
            overflow: Overflow::default(),
        }
    }
}

impl Placement {
    pub fn wanted_copies(&self) -> usize {
        usize::from(self.active) + usize::from(self.standby.count)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Capacity {
    Full,
    Shared,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Preemptible {
    Nothing,
    Standbys,
    Everything,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Overflow {
    pub max_copies: u16,
    pub after: Period,
    pub calm: Period,
}

impl Default for Overflow {
    fn default() -> Self {
        Self {
            max_copies: 0,
            after: Period::seconds(30),
            calm: Period::seconds(10 * 60),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Standby {
    pub count: u16,
    pub capacity_percent: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Health {
    pub period: Period,
    pub failure_threshold: u32,
    pub startup_deadline: Period,
    pub rotate_after: Period,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub probe: Option<Probe>,
}

impl Default for Health {
    fn default() -> Self {
        let Healing {
            period,
            failure_threshold,
            startup_deadline,
            rotate_after,
            ..
        } = Healing::default();
        Self {
            period: period.into(),
            failure_threshold,
            startup_deadline: startup_deadline.into(),
            rotate_after: rotate_after.into(),
            probe: None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Failover {
    pub member_after: Period,
    pub app_after: Period,
    pub failback: Failback,
    pub failback_after: Period,
}

impl Default for Failover {
    fn default() -> Self {
        Self {
            member_after: Period::seconds(5),
            app_after: Period::seconds(2 * 60),
            failback: Failback::Automatic,
            failback_after: Period::seconds(5 * 60),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Failback {
    Automatic,
    Manual,
    Never,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Rollout {
    pub strategy: Strategy,
    pub bake: Period,
    pub steps: Vec<u32>,
    pub max_surge_percent: u32,
    pub auto_rollback: bool,
}

impl Default for Rollout {
    fn default() -> Self {
        Self {
            strategy: Strategy::MemberByMember,
            bake: Period::seconds(30),
            steps: vec![10, 50, 100],
            max_surge_percent: 25,
            auto_rollback: true,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Strategy {
    MemberByMember,
    Incremental,
    Relocate,
    AllAtOnce,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Traffic {
    pub hosts: Vec<String>,
    pub retry: Retry,
    pub hold: Period,
    pub drain: Period,
    pub min_drain: Period,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub response_timeout: Option<Period>,
    pub access: Access,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub affinity: Option<Affinity>,
    #[serde(rename = "openAI", skip_serializing_if = "Option::is_none")]
    pub open_ai: Option<OpenAi>,
}

impl Default for Traffic {
    fn default() -> Self {
        Self {
            hosts: Vec::new(),
            retry: Retry::Idempotent,
            hold: Period::seconds(30),
            drain: Healing::default().drain.into(),
            min_drain: Period::seconds(0),
            response_timeout: None,
            access: Access::Open,
            affinity: None,
            open_ai: None,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Affinity {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub header: Option<String>,
    pub prompt_prefix: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Access {
    Open,
    Key,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Retry {
    Idempotent,
    Always,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ConfigMap {
    pub name: String,
    #[serde(default)]
    pub data: BTreeMap<String, String>,
}
