//! The keys and API tokens that are trusted. A certificate counts for nothing unless its key is here, so a CA that
//! signs for others too lets none of them in.

use std::{collections::BTreeMap, future::pending, time::Duration};

use rayfleet_planner::Time;
use tokio::{sync::watch, time::sleep};

use super::Principal;
use crate::{
    clock,
    error::{Error, Result},
    store::records::IdentityRecord,
};

/// Only the runtime changes it, and only after the store.
#[derive(Default)]
pub struct TrustStore(watch::Sender<BTreeMap<String, IdentityRecord>>);

impl TrustStore {
    /// `None` removes an identity. Open streams are woken only for that, since none waits for an addition.
    pub fn update(&self, updates: Vec<(String, Option<IdentityRecord>)>) {
        self.0.send_if_modified(|all| {
            let mut has_removed = false;
            for (id, record) in updates {
                match record {
                    Some(record) => drop(all.insert(id, record)),
                    None => has_removed |= all.remove(&id).is_some(),
                }
            }
            has_removed
        });
    }

    /// The fingerprint of the key that an identity has now.
    pub fn trusted_key(&self, id: &str) -> Option<String> {
        let all = self.0.borrow();
        let record = all.get(id).filter(|record| record.expires.is_none())?;
        Some(record.key.clone().unwrap_or_else(|| id.to_owned()))
    }

    pub fn key(&self, id: &str, key_id: &str) -> Result<Principal> {
        let refusal = "this key is not trusted: it was revoked or replaced, or the store is older than it. Delete the \
            saved identity, and join with a new token";
        let is_trusted = self.trusted_key(id).as_deref() == Some(key_id);
        self.find(id, |_| is_trusted)
            .ok_or_else(|| Error::Unauthenticated(refusal.into()))
    }

    /// Finds an API token by the hash of its secret. A key's id must not pass: it is the hash of something public.
    pub fn token(&self, id: &str) -> Result<Principal> {
        let found = self.find(id, |expires| expires.is_some_and(|at| at > clock::now()));
        found.ok_or_else(|| Error::Unauthenticated("the token is unknown, has expired or was revoked".into()))
    }

    fn find(&self, id: &str, is_valid: impl Fn(Option<Time>) -> bool) -> Option<Principal> {
        let IdentityRecord {
            name, grant, expires, ..
        } = self.0.borrow().get(id)?.clone();
        let actor = format!("{}/{name}", grant.role.as_str());
        is_valid(expires).then(|| Principal {
            name,
            actor,
            id: Some(id.to_owned()),
            grants: vec![grant],
            expires,
        })
    }

    /// Resolves when a stream that `caller` has opened must end.
    pub fn distrusted(&self, caller: &Principal) -> impl Future<Output = Error> + use<> {
        let mut all = self.0.subscribe();
        let Principal { id, expires, .. } = caller.clone();
        let revoked = async move {
            let Some(id) = id else { return pending().await };
            if all.wait_for(|all| !all.contains_key(&id)).await.is_err() {
                pending().await
            }
        };
        let expired = async move {
            let Some(expires) = expires else { return pending().await };
            sleep(Duration::from_millis(expires.0.saturating_sub(clock::now().0))).await;
        };
        async move {
            tokio::select! {
                () = revoked => Error::Unauthenticated("the caller has been revoked".into()),
                () = expired => Error::Unauthenticated("the token has expired".into()),
            }
        }
    }
}
