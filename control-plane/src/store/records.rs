//! What is stored, and under which keys. Every value is JSON. A change that an older release could misread, or
//! that a stored value does not satisfy, needs a new [`FORMAT`] and a migration.

use std::collections::BTreeMap;

use ipnet::IpNet;
use rayfleet_kuberay_api::{Cluster, ComputeTemplate};
use rayfleet_planner::{Plan, Time};
use rayfleet_proto::{Position, Route};
use rayfleet_resources::{
    fleet::{ConfigMap, FleetServiceSpec, JsonText, Override, Revision},
    names::{MemberName, ObjectKey, RevisionNumber},
    ray::RayCluster,
};
use rayfleet_startup::join::Role;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::Contents;
pub use super::root::{AuthorityRecord, OutgoingAuthority, Root, StoredKey};

/// Format 2 changed the plans. `migration` has the way from each earlier format.
pub(super) const FORMAT: u32 = 2;

/// A kind of value, stored under `PREFIX` followed by its id.
pub trait Record: Serialize + DeserializeOwned {
    const PREFIX: &str;

    /// The error is not in serde's own words, which may quote a Serve config.
    fn from_json(key: &str, json: &[u8]) -> Result<Self, String> {
        let damaged =
            |error: serde_json::Error| format!("the store's record {key} is damaged, at byte {}", error.column());
        serde_json::from_slice(json).map_err(damaged)
    }
}

/// What the user asked, by `NAMESPACE/NAME`.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct ServiceRecord {
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    pub spec: FleetServiceSpec,
    pub generation: u32,
    /// The revision that `spec` holds.
    pub revision: RevisionNumber,
    /// As in that revision's record.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restarted_in: Option<RevisionNumber>,
    pub created: Time,
    /// It was last applied with `--adopt`.
    #[serde(default)]
    pub adopt: bool,
    #[serde(default)]
    pub paused: bool,
    /// It was deleted with `--orphan`.
    #[serde(default)]
    pub orphan: bool,
    /// Makes this a tombstone, which stays until every member has confirmed that its copy is gone.
    pub deleted: Option<Time>,
    #[serde(default)]
    pub source: Source,
    /// Made of the epoch and the store's revision when it was last written.
    #[serde(default)]
    pub version: u64,
}

impl ServiceRecord {
    pub fn revision_record(&self, created: Time) -> RevisionRecord {
        RevisionRecord {
            contents: self.spec.revision(),
            restarted_in: self.restarted_in,
            created,
        }
    }

    /// A service that is being deleted gives up its hosts at once, so that another can claim them.
    pub fn hosts(&self, key: &ObjectKey) -> Vec<String> {
        if self.deleted.is_some() {
            Vec::new()
        } else {
            self.spec.hosts(key)
        }
    }
}

/// What may change a service.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Source {
    #[default]
    Api,
    /// The FleetService object with this UID.
    Kubernetes(String),
    /// Its object went with its namespace or its CRD. Either source may have it.
    Orphaned,
}

impl Source {
    /// The value of `metadata.source`.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Api => "Api",
            Self::Kubernetes(_) => "Kubernetes",
            Self::Orphaned => "Orphaned",
        }
    }
}

/// A RayCluster that stays in one member, by `NAMESPACE/NAME`.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ClusterRecord {
    pub member: MemberName,
    pub ray_cluster: RayCluster,
    /// What it was asked for with.
    pub body: Cluster,
    pub created: Time,
    /// Makes this a tombstone, which stays until its member has confirmed that it is gone.
    pub deleted: Option<Time>,
}

/// What a copy runs, by `NAMESPACE/NAME/NUMBER`. It never changes.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(from = "FlatRevision", rename_all = "camelCase")]
pub struct RevisionRecord {
    #[serde(flatten)]
    pub contents: Revision,
    /// The latest revision, up to this one, that `rollout restart` has made. Members get it as a part of the spec.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restarted_in: Option<RevisionNumber>,
    pub created: Time,
}

/// `flatten` cannot pass JSON on as text.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct FlatRevision {
    ray_service: JsonText,
    config_maps: Vec<ConfigMap>,
    #[serde(default)]
    companions: Vec<JsonText>,
    overrides: Vec<Override>,
    restarted_in: Option<RevisionNumber>,
    created: Time,
}

impl From<FlatRevision> for RevisionRecord {
    fn from(
        FlatRevision {
            ray_service,
            config_maps,
            companions,
            overrides,
            restarted_in,
            created,
        }: FlatRevision,
    ) -> Self {
        Self {
            contents: Revision {
                ray_service,
                config_maps,
                companions,
                overrides,
            },
            restarted_in,
            created,
        }
    }
}

/// What holds for the whole fleet.
#[derive(Default, Serialize, Deserialize)]
pub struct SettingsRecord {
    pub frozen: bool,
    /// From a restore until the fleet is unfrozen: the position of the newest routes that are known from before.
    #[serde(rename = "review")]
    pub restore_mode: Option<Position>,
}

impl SettingsRecord {
    pub const ID: &str = "fleet";

    pub fn after_restore(position: Position) -> Self {
        Self {
            frozen: true,
            restore_mode: Some(position),
        }
    }
}

/// An event, by its sequence number, in 16 hex digits.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct EventRecord {
    pub time: Time,
    pub service: Option<ObjectKey>,
    pub member: String,
    pub reason: String,
    pub message: String,
    pub evidence: String,
    pub actor: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum MemberUse {
    #[default]
    Open,
    Cordoned,
    Draining,
}

/// A member, by name.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MemberRecord {
    pub labels: BTreeMap<String, String>,
    /// If there are any, it can report only addresses in these.
    pub address_ranges: Vec<IpNet>,
    /// The id of the only cluster that may be this member. `None` after a reset.
    pub cluster: Option<String>,
    /// The epoch in which its agent was found to be ahead of the store, which no later write makes good.
    pub ahead_in: Option<u64>,
    pub joined: Time,
    #[serde(default, rename = "use")]
    pub usage: MemberUse,
}

/// A gateway replica that may hold a route table, by its id.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct GatewayRecord {
    pub name: String,
    /// What the replica calls itself.
    pub replica: String,
    pub version: String,
}

/// A key or an API token that has been revoked, by its id.
#[derive(Clone, Serialize, Deserialize)]
pub struct RevocationRecord {
    pub role: Role,
    pub time: Time,
}

/// A role, and for an editor or a viewer the namespaces in which it holds.
#[derive(Clone, Serialize, Deserialize)]
pub struct Grant {
    pub role: Role,
    #[serde(default)]
    pub namespaces: Vec<String>,
    /// The services that a client may call.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub services: Vec<ObjectKey>,
}

/// A key by the fingerprint of the one that its holder joined with, or an API token by the hash of its secret.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct IdentityRecord {
    pub name: String,
    #[serde(flatten)]
    pub grant: Grant,
    pub created: Time,
    /// Every token has this, and no key.
    pub expires: Option<Time>,
    /// The fingerprint of the holder's present key. `None` while that is the one it joined with.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    /// Where members dial this gateway replica. It is kept here so that they go on dialling while the replica is away.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tunnel_address: Option<String>,
}

impl IdentityRecord {
    pub fn new(name: String, grant: Grant, created: Time, expires: Option<Time>) -> Self {
        Self {
            name,
            grant,
            created,
            expires,
            key: None,
            tunnel_address: None,
        }
    }
}

/// A join token, by the hash of its secret, which is itself never stored.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TokenRecord {
    pub role: Role,
    pub name: String,
    pub labels: BTreeMap<String, String>,
    pub address_ranges: Vec<IpNet>,
    pub expires: Time,
    /// The id of the key that a member joined with.
    pub used_by: Option<String>,
}

impl Record for ServiceRecord {
    const PREFIX: &str = "services/";
}

impl Record for ClusterRecord {
    const PREFIX: &str = "clusters/";
}

/// By `NAMESPACE/NAME`.
impl Record for ComputeTemplate {
    const PREFIX: &str = "templates/";
}

impl Record for Plan {
    const PREFIX: &str = "plans/";
}

impl Record for RevisionRecord {
    const PREFIX: &str = "revisions/";
}

impl Record for SettingsRecord {
    const PREFIX: &str = "settings/";
}

impl Record for EventRecord {
    const PREFIX: &str = "events/";
}

impl Record for MemberRecord {
    const PREFIX: &str = "members/";
}

impl Record for GatewayRecord {
    const PREFIX: &str = "gateways/";
}

impl Record for RevocationRecord {
    const PREFIX: &str = "revocations/";
}

impl Record for TokenRecord {
    const PREFIX: &str = "tokens/";
}

impl Record for IdentityRecord {
    const PREFIX: &str = "identities/";
}

/// A route that leads to copies which no plan knows, by `NAMESPACE/NAME`.
impl Record for Route {
    const PREFIX: &str = "inherited/";
}

impl Contents {
    /// Takes out every record of one kind, by id, or what is wrong with it.
    pub fn take_each<R: Record>(&mut self) -> impl Iterator<Item = (String, Result<R, String>)> {
        let own = self
            .entries
            .extract_if(R::PREFIX.to_owned().., |key, _| key.starts_with(R::PREFIX));
        own.map(|(key, value)| (key[R::PREFIX.len()..].to_owned(), R::from_json(&key, &value)))
    }

    /// Takes out the records of one kind that can be read, and logs the others.
    pub fn take<R: Record>(&mut self) -> BTreeMap<String, R> {
        let whole = |(id, attempt): (_, Result<R, String>)| {
            Some((
                id,
                attempt
                    .inspect_err(|cause| tracing::error!(cause, "ignoring a record"))
                    .ok()?,
            ))
        };
        self.take_each().filter_map(whole).collect()
    }
}
