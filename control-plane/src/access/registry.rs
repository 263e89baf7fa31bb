//! The keys and API tokens that are trusted. A certificate counts for nothing unless its key is here, so a CA that
//! signs for others too lets none of them in.

use std::{collections::BTreeMap, future::pending, time::Duration};

use rayfleet_planner::Time;
use tokio::{sync::watch, time::sleep};
use tonic::Status;

use super::Principal;
use crate::{clock, store::records::IdentityRecord};

pub type Identities = BTreeMap<String, IdentityRecord>;

/// Only the coordinator changes it, and only after the store.
#[derive(Clone)]
pub struct Registry(watch::Sender<Identities>);

impl Registry {
    pub fn new(stored: Identities) -> Self {
        Self(watch::Sender::new(stored))
    }

    pub fn all(&self) -> watch::Ref<'_, Identities> {
        self.0.borrow()
    }

    pub fn insert(&self, id: String, record: IdentityRecord) {
        // Nobody waits for an addition.
        self.0.send_if_modified(|all| all.insert(id, record).is_some());
    }

    pub fn remove(&self, ids: &[String]) {
        self.0.send_if_modified(|all| ids.iter().filter_map(|id| all.remove(id)).count() > 0);
    }

    pub fn key(&self, id: &str) -> Result<Principal, Status> {
        let refusal = "this key is not trusted: it was revoked or replaced, or the store is older than it. Delete the \
            saved identity, and join with a new token";
        self.find(id, |expires| expires.is_none()).ok_or_else(|| Status::unauthenticated(refusal))
    }

    /// By the hash of its secret. A key's id is a hash too, but of something that is public.
    pub fn token(&self, id: &str) -> Result<Principal, Status> {
        let found = self.find(id, |expires| expires.is_some_and(|at| at > clock::now()));
        found.ok_or_else(|| Status::unauthenticated("the token is unknown, has expired or was revoked"))
    }

    fn find(&self, id: &str, is_valid: impl Fn(Option<Time>) -> bool) -> Option<Principal> {
        let IdentityRecord { name, grant, expires, .. } = self.all().get(id).filter(|it| is_valid(it.expires))?.clone();
        let actor = format!("{}/{name}", grant.role.as_str());
        Some(Principal { name, actor, id: Some(id.to_owned()), grants: vec![grant], expires })
    }

    /// Resolves when a stream that `caller` has opened must end.
    pub fn distrusted(&self, caller: &Principal) -> impl Future<Output = Status> + use<> {
        let (mut all, id, expires) = (self.0.subscribe(), caller.id.clone(), caller.expires);
        let expiry = async move {
            let Some(expires) = expires else { return pending().await };
            sleep(Duration::from_millis(expires.0.saturating_sub(clock::now().0))).await;
        };
        async move {
            tokio::select! {
                true = async { all.wait_for(|all| id.as_ref().is_some_and(|id| !all.contains_key(id))).await.is_ok() } => {
                    Status::unauthenticated("the caller has been revoked")
                }
                () = expiry => Status::unauthenticated("the token has expired"),
            }
        }
    }
}
