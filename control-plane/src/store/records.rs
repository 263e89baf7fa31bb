//! What is stored, and under which keys. Every value is JSON. A change that an older release could misread, or
//! that a stored value does not satisfy, needs a new [`FORMAT`] and a migration.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use rayfleet_planner::{Plan, Time};
use rayfleet_resources::{
    fleet::{FleetServiceSpec, Revision},
    names::ObjectKey,
};
use rayfleet_startup::{files, join::Role};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{Snapshot, Store, Transaction};

const FORMAT: u32 = 1;
const ROOT_KEY: &str = "fleet";

/// A kind of value, stored under `PREFIX` followed by its id.
pub trait Record: Serialize + DeserializeOwned {
    const PREFIX: &str;
}

/// The fleet itself, and the format of the whole store.
#[derive(Serialize, Deserialize)]
pub struct Root {
    format: u32,
    pub id: String,
    pub epoch: u64,
    pub authority: AuthorityRecord,
}

/// Both in PEM.
#[derive(Serialize, Deserialize)]
pub struct AuthorityRecord {
    pub certificate: String,
    pub key: String,
}

/// What the user asked, by `NAMESPACE/NAME`.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct ServiceRecord {
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    pub spec: FleetServiceSpec,
    pub generation: u32,
    /// The revision that `spec` holds.
    pub revision: u32,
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
}

/// What a copy runs, by `NAMESPACE/NAME/NUMBER`. It never changes.
#[derive(Clone, Serialize, Deserialize)]
pub struct RevisionRecord {
    #[serde(flatten)]
    pub contents: Revision,
    #[serde(default)]
    pub created: Time,
}

/// What holds for the whole fleet. There is one, under the id `fleet`.
#[derive(Default, Serialize, Deserialize)]
pub struct SettingsRecord {
    pub frozen: bool,
}

/// By its sequence number, in 16 hex digits.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct EventRecord {
    pub time: Time,
    pub service: Option<ObjectKey>,
    pub member: String,
    pub reason: String,
    pub message: String,
    pub evidence: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum MemberUse {
    #[default]
    Open,
    Cordoned,
    Draining,
}

/// By name.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MemberRecord {
    pub labels: BTreeMap<String, String>,
    /// The only key that may speak for this member.
    pub key_id: String,
    pub joined: Time,
    #[serde(default, rename = "use")]
    pub usage: MemberUse,
}

/// A gateway replica that may hold a route table, by the id of its key.
#[derive(Serialize, Deserialize)]
pub struct GatewayRecord {
    pub name: String,
}

/// By the hash of its secret, which is itself never stored.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TokenRecord {
    pub role: Role,
    pub name: String,
    pub labels: BTreeMap<String, String>,
    pub expires: Time,
    /// The id of the key that a member joined with.
    pub used_by: Option<String>,
}

impl Record for ServiceRecord {
    const PREFIX: &str = "services/";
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

impl Record for TokenRecord {
    const PREFIX: &str = "tokens/";
}

impl Snapshot {
    /// Every record of one kind, by id.
    pub fn records<R: Record>(&self) -> Result<BTreeMap<String, R>> {
        let of_kind = self.entries.iter().filter_map(|entry| Some((entry.key.strip_prefix(R::PREFIX)?, entry)));
        of_kind
            .map(|(id, entry)| {
                let record = serde_json::from_slice(&entry.value);
                Ok((id.to_owned(), record.with_context(|| format!("the store's record {} is damaged", entry.key))?))
            })
            .collect()
    }
}

/// The stored root. An empty store gets a new one, with a new identity and CA.
pub async fn load_or_found_fleet(store: &dyn Store, new_authority: fn() -> Result<AuthorityRecord>) -> Result<Root> {
    let Snapshot { revision, entries } = store.list(ROOT_KEY).await?;
    if revision > 0 {
        let entry = entries.first().context("the store has been written to, but holds no fleet")?;
        return files::decode_versioned(&entry.value, FORMAT).context("the store cannot be used");
    }
    let root =
        Root { format: FORMAT, id: hex::encode(rand::random::<[u8; 16]>()), epoch: 1, authority: new_authority()? };
    let writes = vec![(ROOT_KEY.to_owned(), Some(serde_json::to_vec(&root)?))];
    store.commit(Transaction { expected: vec![(ROOT_KEY.to_owned(), None)], writes }).await?;
    Ok(root)
}
