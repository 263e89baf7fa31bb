//! The `rayfleet.v1` gRPC API. The `.proto` files beside this crate are its reference.

pub mod json;
pub mod latency;

use std::fmt;

pub use generated::*;
pub use pbjson_types as well_known;
use rayfleet_reasons::{
    Reason,
    status::{Phase, ROLLED_BACK, ROLLING_BACK, ROLLOUT_FAILED},
};

#[allow(clippy::all, clippy::unwrap_used)]
mod generated {
    tonic::include_proto!("rayfleet.v1");
    include!(concat!(env!("OUT_DIR"), "/rayfleet.v1.serde.rs"));
}

/// The API's encoded `FileDescriptorSet`, for reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// The largest message on the streams of agents and gateways, and in an answer to the CLI.
pub const MAX_MESSAGE_BYTES: usize = 64 << 20;

/// The values of `ServiceStatus.phase`.
pub fn phases() -> Vec<&'static str> {
    Phase::ALL.iter().map(Phase::name).collect()
}

impl ServiceRef {
    pub fn new(namespace: impl Into<String>, name: impl Into<String>) -> Self {
        Self {
            namespace: namespace.into(),
            name: name.into(),
        }
    }
}

impl fmt::Display for ServiceRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

/// A point in the store's history. A later point compares as greater. It is stored as `[epoch, generation]`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
#[serde(from = "(u64, u64)", into = "(u64, u64)")]
pub struct Position {
    pub epoch: u64,
    pub generation: u64,
}

impl Position {
    /// Reads `EPOCH/GENERATION`.
    pub fn parse(text: &str) -> Option<Self> {
        let (epoch, generation) = text.split_once('/')?;
        Some(Self {
            epoch: epoch.parse().ok()?,
            generation: generation.parse().ok()?,
        })
    }
}

impl From<(u64, u64)> for Position {
    fn from((epoch, generation): (u64, u64)) -> Self {
        Self { epoch, generation }
    }
}

impl From<Position> for (u64, u64) {
    fn from(position: Position) -> Self {
        (position.epoch, position.generation)
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.epoch, self.generation)
    }
}

/// The keys of the gRPC metadata with which agents and gateways open their streams.
pub const POSITION_KEY: &str = "rayfleet-position";
pub const CLUSTER_ID_KEY: &str = "rayfleet-cluster-id";
pub const POSITION_PROOF_KEY: &str = "rayfleet-position-proof";
pub const REPLICA_KEY: &str = "rayfleet-replica";
pub const VERSION_KEY: &str = "rayfleet-version";
pub const TUNNEL_ADDRESS_KEY: &str = "rayfleet-tunnel-address";

/// Every client key starts with this, so that a gateway can tell one from an application's own credential.
pub const CLIENT_KEY_PREFIX: &str = "rfk_";

impl Fence {
    pub fn position(&self) -> Position {
        Position {
            epoch: self.epoch,
            generation: self.generation,
        }
    }

    /// Wraps a message in a request whose metadata has this fence's position.
    pub fn request<T>(&self, message: T) -> tonic::Request<T> {
        let mut request = tonic::Request::new(message);
        if let Ok(position) = self.position().to_string().parse() {
            request.metadata_mut().insert(POSITION_KEY, position);
        }
        if let Ok(proof) = self.proof.parse() {
            request.metadata_mut().insert(POSITION_PROOF_KEY, proof);
        }
        request
    }

    /// Moves this fence up to `offered`, or says why the message that carried it must be refused.
    pub fn advance(&mut self, offered: Option<&Fence>) -> Result<(), String> {
        let offered = offered.ok_or("it carries no fence")?;
        if offered.fleet_id != self.fleet_id {
            return Err(format!(
                "it comes from fleet {:?}, not from {:?}",
                offered.fleet_id, self.fleet_id
            ));
        }
        if offered.position() < self.position() {
            return Err(format!(
                "its epoch {} and generation {} are older than the accepted {} and {}",
                offered.epoch, offered.generation, self.epoch, self.generation
            ));
        }
        self.clone_from(offered);
        Ok(())
    }
}

impl FleetService {
    pub fn reference(&self) -> ServiceRef {
        self.metadata
            .as_ref()
            .map(|metadata| ServiceRef::new(&metadata.namespace, &metadata.name))
            .unwrap_or_default()
    }
}

impl ServiceStatus {
    pub fn is_healthy(&self) -> bool {
        self.phase == Phase::Healthy.name()
    }

    pub fn condition(&self, kind: &str) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.r#type == kind)
    }

    pub fn holds(&self, kind: &str) -> bool {
        self.condition(kind).is_some_and(|condition| condition.status == "True")
    }

    /// The condition that says why the newest revision failed. `None` if it has not failed.
    pub fn failure(&self) -> Option<&Condition> {
        self.condition("Progressing")
            .filter(|it| matches!(&*it.reason, ROLLING_BACK | ROLLED_BACK | ROLLOUT_FAILED))
    }

    pub fn copy(&self, member: &str) -> Option<&CopyStatus> {
        self.copies.iter().find(|copy| copy.member == member)
    }
}

impl Route {
    /// Empty if the service does not speak OpenAI's API, or its models are not known.
    pub fn models(&self) -> &[String] {
        self.open_ai.as_ref().map_or(&[], |api| &api.models)
    }

    /// Whether a request's model can choose between the two routes, so that they may have the same host.
    pub fn can_share_host_with(&self, other: &Self) -> bool {
        let namespaces = [self, other].map(|route| route.service.as_ref().map(|service| &service.namespace));
        namespaces[0] == namespaces[1] && !self.models().is_empty() && !other.models().is_empty()
    }
}

impl AccessList {
    pub fn revoked(&self) -> impl Iterator<Item = &String> {
        self.revoked_members.iter().chain(&self.revoked_others)
    }
}

#[cfg(test)]
mod tests {
    use super::Fence;

    fn fence(fleet_id: &str, epoch: u64, generation: u64) -> Fence {
        Fence {
            fleet_id: fleet_id.into(),
            epoch,
            generation,
            ..Fence::default()
        }
    }

    #[test]
    fn a_fence_refuses_foreign_and_older_messages() {
        let mut held = fence("ours", 2, 10);
        for refused in [fence("theirs", 3, 99), fence("ours", 2, 9), fence("ours", 1, 99)] {
            assert!(held.advance(Some(&refused)).is_err(), "{refused:?}");
        }
        assert!(held.advance(None).is_err());
        assert_eq!(held, fence("ours", 2, 10));

        for accepted in [fence("ours", 2, 10), fence("ours", 2, 11), fence("ours", 3, 1)] {
            held.advance(Some(&accepted)).unwrap();
            assert_eq!(held, accepted);
        }
    }
}
