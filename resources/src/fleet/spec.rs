//! The fields of a `FleetService`, and their defaults. Their comments become the CRD's and `docs/field-reference.md`.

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
    /// Which members get copies, and how many.
    #[serde(default)]
    pub placement: Placement,
    /// How each member's agent checks and heals its copy.
    #[serde(default)]
    pub health: Health,
    /// When a copy is replaced, and when traffic returns to it.
    #[serde(default)]
    pub failover: Failover,
    /// How a new revision reaches the copies.
    #[serde(default)]
    pub rollout: Rollout,
    /// How gateways treat the service's requests.
    #[serde(default)]
    pub traffic: Traffic,
    /// A schedule for drills, which prove a failover with real traffic.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub drill: Option<DrillSchedule>,
    /// Changes to `rayService` for some members.
    #[serde(default)]
    pub overrides: Vec<Override>,
    /// ConfigMaps that are delivered with each copy.
    #[serde(default)]
    pub config_maps: Vec<ConfigMap>,
    /// Whole Kubernetes objects, without a namespace, that are created beside each copy.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Vec<Embedded<serde_json::Value>>")]
    pub companions: Vec<JsonText>,
    /// A KubeRay RayService spec.
    #[schemars(with = "Embedded<RayServiceSpec>")]
    pub ray_service: JsonText,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Placement {
    /// Only members with these labels get a copy.
    pub member_selector: Selector,
    /// The names of the members that are chosen first, best first.
    pub prefer: Vec<String>,
    /// The member label across whose values the copies are spread.
    pub spread_by: String,
    /// How many copies take traffic. Two or more make the service active-active.
    pub active: u16,
    /// With `Full` each active copy runs all the replicas, and with `Shared` they are divided among them.
    pub capacity: Capacity,
    /// The copies that wait to take over.
    pub standby: Standby,
    /// Each active copy's share of the traffic, by its member's name.
    pub weights: BTreeMap<String, u32>,
    /// A service with a higher priority gets scarce capacity first.
    pub priority: i32,
    /// Which of the service's copies a higher priority may preempt.
    pub preemptible: Preemptible,
    /// Further copies, for as long as the existing ones are full.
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
    /// How many copies may be added for overflow. At 0, no standby is raised either.
    pub max_copies: u16,
    /// How long the copies must be full before another is raised or added.
    pub after: Period,
    /// How long an overflow copy must be unneeded before it goes.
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
    /// How many standbys the service has.
    pub count: u16,
    /// A standby's size. At 0 it is warm, and runs Ray without replicas. At 100 it is hot.
    pub capacity_percent: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Health {
    /// How often the agent asks Ray for the applications' status.
    pub period: Period,
    /// How many checks in a row must fail before the copy is unhealthy.
    pub failure_threshold: u32,
    /// The timeout for a RayCluster to run its Serve config.
    pub startup_deadline: Period,
    /// How long a copy that used to work may fail before the agent replaces its RayCluster.
    pub rotate_after: Period,
    /// A real request that the agent sends to its copy, as a health check.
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
    /// The timeout before a lost member's copy is replaced.
    pub member_after: Period,
    /// The timeout before a failing copy is replaced in another member.
    pub app_after: Period,
    /// Whether the active role returns to a preferred member by itself, on an order, or never.
    pub failback: Failback,
    /// How long a preferred member's copy must serve before an automatic failback.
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
    /// The order in which copies get a new revision.
    pub strategy: Strategy,
    /// How long a revision must run well in one copy, or at one step, before the rollout goes on.
    pub bake: Period,
    /// For `Relocate`, the percentages of the traffic that the new copy gets in turn.
    pub steps: Vec<u32>,
    /// For `Incremental`, how much more than one copy's size the two RayClusters may have together.
    pub max_surge_percent: u32,
    /// Whether a revision that fails is replaced by the last good one.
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
    /// The service's host names besides `NAME.NAMESPACE`.
    pub hosts: Vec<String>,
    /// With `Always` any request may be retried, and otherwise only one that is idempotent or has an `Idempotency-Key`.
    pub retry: Retry,
    /// How long a request may wait in a gateway while no copy can serve.
    pub hold: Period,
    /// How long a draining copy has to finish its requests.
    pub drain: Period,
    /// The shortest drain, for a load balancer of your own whose requests rayfleet cannot see.
    pub min_drain: Period,
    /// The timeout for a copy to begin its response.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub response_timeout: Option<Period>,
    /// With `Key`, each request needs a client key.
    pub access: Access,
    /// Sends requests that belong together to the same copy.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub affinity: Option<Affinity>,
    /// Marks the service as one that speaks OpenAI's API.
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
    /// Requests with the same value of this header belong together.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub header: Option<String>,
    /// Requests with the same model and the same start of their prompt belong together.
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
    /// The name by which `rayService` refers to it.
    pub name: String,
    /// Its files or values, by key.
    #[serde(default)]
    pub data: BTreeMap<String, String>,
}
