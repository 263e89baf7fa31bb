//! What the runtime must do after an event.

use std::{collections::BTreeMap, sync::Arc};

use rayfleet_proto::{ClusterInstruction, Route};
use rayfleet_resources::names::{MemberName, ObjectKey};
use tracing::Span;

use super::{Instruction, Peers, Reply, ServiceView};
use crate::{
    error::Result,
    store::{
        Generation, Transaction,
        records::{EventRecord, IdentityRecord},
    },
    traffic::Traced,
};

/// New values by key. `None` removes the key.
pub type Updates<V> = Vec<(ObjectKey, Option<Arc<V>>)>;

/// The runtime commits `transaction` before it publishes anything, so nobody acts on what a crash could undo. Only the
/// probes start earlier. If the commit fails, the state that produced these effects must be thrown away.
#[must_use]
pub struct Effects {
    pub transaction: Transaction,
    /// The store's generation once the transaction is committed.
    pub generation: Generation,
    pub routes: Updates<Traced<Route>>,
    pub instructions: BTreeMap<MemberName, Updates<Traced<Instruction>>>,
    pub cluster_instructions: BTreeMap<MemberName, Updates<ClusterInstruction>>,
    /// The members whose instructions are to be dropped.
    pub removed_members: Vec<MemberName>,
    pub services: Updates<ServiceView>,
    /// The keys and API tokens that become trusted, or with `None` stop being trusted, by id.
    pub identities: Vec<(String, Option<IdentityRecord>)>,
    /// `None` if they are as before.
    pub peers: Option<Peers>,
    /// For each service named: all the addresses that the control plane itself must probe now, by member.
    pub probes: Vec<(ObjectKey, BTreeMap<MemberName, String>)>,
    /// The events in the transaction, for the log and the metrics.
    pub events: Vec<EventRecord>,
    /// These end when the decisions that they describe have been published.
    pub spans: Vec<Span>,
    /// The state must be loaded from the store again, and every connection ends.
    pub ends_term: bool,
    pub reply: Result<Reply>,
}

impl Default for Effects {
    fn default() -> Self {
        Self {
            transaction: Transaction::default(),
            generation: 0,
            routes: Vec::new(),
            instructions: BTreeMap::new(),
            cluster_instructions: BTreeMap::new(),
            removed_members: Vec::new(),
            services: Vec::new(),
            identities: Vec::new(),
            peers: None,
            probes: Vec::new(),
            events: Vec::new(),
            spans: Vec::new(),
            ends_term: false,
            reply: Ok(Reply::Done),
        }
    }
}
