//! Everything that can happen to the fleet, as the core is told of it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use rayfleet_kuberay_api::{Cluster, ComputeTemplate};
use rayfleet_planner::{self as planner, Time};
use rayfleet_proto::{
    ApplyServicesResponse, PinnedCluster, Position, RemoveMemberResponse, Route, SessionRequest,
    StartMemberDrillResponse, StreamRoutesRequest, TrustedIdentity, UndoRolloutResponse,
};
use rayfleet_resources::{
    manifest::Input,
    names::{MemberName, ObjectKey, RevisionNumber},
};
use rayfleet_startup::join::Role;

use crate::store::records::{
    AuthorityRecord, GatewayRecord, IdentityRecord, MemberUse, RevisionRecord, Source, TokenRecord,
};

pub enum Event {
    /// A term begins. Every service is planned and published, so that the first route table is the whole one.
    Start,
    Observation(Observation),
    Command(Command, Origin),
    /// Plans the queued services in one transaction: one at least, and more while `has_time` says so.
    Plan {
        has_time: Box<dyn Fn() -> bool + Send>,
    },
}

/// Tells the messages of an agent's or a gateway's stream from those of its earlier streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SessionId(pub u64);

/// News that changes only memory. It has no effects, so it can be handled while a commit is under way.
pub enum Observation {
    /// Time has passed: silences and timers are checked.
    Tick,
    /// This process could not hear anyone for a while, so the silence of that time is held against nobody.
    Stalled,
    Agent {
        member: MemberName,
        session: SessionId,
        message: SessionRequest,
    },
    /// `id` is that of the gateway replica's key.
    Gateway {
        id: Arc<str>,
        session: SessionId,
        message: StreamRoutesRequest,
    },
    /// The result of a probe that [`super::Effects::probes`] asked for.
    Probe {
        service: ObjectKey,
        member: MemberName,
        answers: Option<bool>,
        ever_answered: bool,
    },
}

/// Where a command comes from.
#[derive(Default)]
pub struct Origin {
    /// The name that events give the caller, such as `editor/ci`.
    pub actor: String,
    /// The W3C trace context of the call. It is empty unless traces are exported.
    pub traceparent: String,
}

/// A request that may change the store. The core draws no random numbers, so secrets, keys and ids come with it.
pub enum Command {
    Apply(Apply),
    Delete {
        service: ObjectKey,
        preconditions: Preconditions,
        orphan: bool,
    },
    /// The FleetService object with this UID is being deleted. With `keep_running` its service only loses its source.
    ObjectDeleted {
        service: ObjectKey,
        uid: String,
        keep_running: bool,
    },
    /// A manual failover or failback.
    MoveTraffic {
        service: ObjectKey,
        command: planner::command::Command,
    },
    StartDrill {
        service: ObjectKey,
        from: Option<MemberName>,
    },
    StopDrill(ObjectKey),
    StartMemberDrill(MemberName),
    StopMemberDrill(MemberName),
    SetPaused {
        service: ObjectKey,
        paused: bool,
    },
    /// The caller has read `revision`, which has the number `to`, from the store.
    UndoRollout {
        service: ObjectKey,
        to: RevisionNumber,
        revision: Box<RevisionRecord>,
    },
    RetryRollout(ObjectKey),
    RestartRollout(ObjectKey),
    /// Someone is about to read what these members' copies log, or their dashboards.
    RecordAccess {
        service: ObjectKey,
        members: Vec<MemberName>,
        access: Access,
    },

    SetMemberUse {
        member: MemberName,
        usage: MemberUse,
    },
    LabelMember {
        member: MemberName,
        set: BTreeMap<String, String>,
        remove: Vec<String>,
    },
    RemoveMember(MemberName),
    ResetMember(MemberName),
    SetFrozen(bool),

    CreateCluster {
        body: Box<Cluster>,
        member: Option<MemberName>,
    },
    DeleteCluster(ObjectKey),
    CreateTemplate(Box<ComputeTemplate>),
    DeleteTemplate(ObjectKey),

    /// `id` is the hash of the token's secret.
    CreateJoinToken {
        id: String,
        token: TokenRecord,
    },
    CreateApiToken {
        id: String,
        token: IdentityRecord,
    },
    Join {
        token_id: String,
        role: Role,
        key_id: String,
        cluster_id: String,
    },
    /// An agent or a gateway changes its key. `from` and `to` are fingerprints.
    ReplaceKey {
        id: String,
        from: String,
        to: String,
    },
    /// Trusts the key in a replica's `admin.yaml`.
    TrustReplica {
        key_id: String,
    },
    /// `subject` is `ROLE/NAME`, or the start of an id.
    Revoke {
        subject: String,
    },
    RotateAuthority {
        authority: AuthorityRecord,
        overlap_until: Time,
    },

    /// `position` is the newest that the peer has obeyed.
    ConnectAgent {
        member: MemberName,
        session: SessionId,
        cluster_id: String,
        position: Position,
    },
    ConnectGateway {
        id: Arc<str>,
        record: GatewayRecord,
        tunnel_address: Option<String>,
        /// The control plane really has issued `position`.
        is_position_proven: bool,
        session: SessionId,
        position: Position,
    },
    /// A gateway replica has stopped serving.
    ForgetGateway {
        id: Arc<str>,
    },
    /// A gateway offers the table that it holds from an earlier epoch.
    OfferRoutes {
        position: Position,
        routes: Vec<Route>,
        revoked: BTreeSet<String>,
    },
}

#[derive(Clone, Copy)]
pub enum Access {
    Logs,
    Dashboard,
}

pub struct Apply {
    pub input: Input,
    pub preconditions: Preconditions,
    /// Copies may take over RayServices of the same name that belong to no fleet.
    pub adopt: bool,
}

/// What must hold of a service for a caller to change it.
#[derive(Default)]
pub struct Preconditions {
    /// The service must come from the same source, unless `takes_over` is set.
    pub source: Source,
    pub takes_over: bool,
    /// By `NAMESPACE/NAME`. An empty version means that there must be no such service.
    pub expected_versions: BTreeMap<String, String>,
}

impl Preconditions {
    /// The service must have this version. An empty one means that it must not exist.
    pub fn version(service: &ObjectKey, version: String) -> Self {
        Self {
            expected_versions: [(service.to_string(), version)].into(),
            ..Self::default()
        }
    }
}

/// The answer to an event.
#[derive(Debug)]
pub enum Reply {
    Done,
    Applied(ApplyServicesResponse),
    RolloutUndone(UndoRolloutResponse),
    Revised { revision: RevisionNumber, generation: u32 },
    DrillsStarted(StartMemberDrillResponse),
    MemberRemoved(RemoveMemberResponse),
    ClusterCreated(Box<PinnedCluster>),
    Revoked(Vec<TrustedIdentity>),
}
