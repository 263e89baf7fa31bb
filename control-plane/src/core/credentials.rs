//! The keys, API tokens and join tokens that the fleet trusts.

use std::collections::BTreeSet;

use rayfleet_link::MAX_REVOCATIONS;
use rayfleet_planner::Time;
use rayfleet_proto::TrustedIdentity;
use rayfleet_startup::join::Role;
use rpds::RedBlackTreeMapSync;

use super::step::Step;
use crate::{
    convert::timestamp,
    error::{Error, Result},
    store::{
        Contents,
        records::{IdentityRecord, RevocationRecord, TokenRecord},
    },
};

/// Of join tokens and API tokens together.
const MAX_TOKENS: usize = 20_000;

#[derive(Clone)]
pub struct Credentials {
    /// Keys and API tokens, by id.
    identities: RedBlackTreeMapSync<String, IdentityRecord>,
    join_tokens: RedBlackTreeMapSync<String, TokenRecord>,
    revocations: RedBlackTreeMapSync<String, RevocationRecord>,
}

impl Credentials {
    pub(super) fn load(stored: &mut Contents) -> Self {
        Self {
            identities: stored.take().into_iter().collect(),
            join_tokens: stored.take().into_iter().collect(),
            revocations: stored.take().into_iter().collect(),
        }
    }

    pub(super) fn with_role(&self, role: Role) -> impl Iterator<Item = (&String, &IdentityRecord)> {
        self.identities
            .iter()
            .filter(move |(_, record)| record.grant.role == role)
    }

    pub(super) fn revoked(&self, role: Role) -> impl Iterator<Item = (&String, &RevocationRecord)> {
        self.revocations.iter().filter(move |(_, record)| record.role == role)
    }

    pub(super) fn is_revoked(&self, id: &str) -> bool {
        self.revocations.contains_key(id)
    }

    pub fn identity(&self, id: &str) -> Option<&IdentityRecord> {
        self.identities.get(id)
    }

    pub fn join_token(&self, id: &str) -> Option<&TokenRecord> {
        self.join_tokens.get(id)
    }

    /// The ids of the keys and API tokens that have this role and name.
    pub(super) fn identities_of(&self, role: Role, name: &str) -> Vec<String> {
        let own = self
            .identities
            .iter()
            .filter(|(_, record)| record.grant.role == role && record.name == name);
        own.map(|(id, _)| id.clone()).collect()
    }

    /// The ids of a member's key, and of those of its join tokens that `is_included` picks.
    pub(super) fn of_member(&self, name: &str, is_included: impl Fn(&TokenRecord) -> bool) -> Vec<String> {
        let mut ids = self.identities_of(Role::Member, name);
        for (id, token) in &self.join_tokens {
            if token.role == Role::Member && token.name == name && is_included(token) {
                ids.push(id.clone());
            }
        }
        ids
    }

    /// The namespaces that an API token names.
    pub(super) fn granted_namespaces(&self) -> BTreeSet<&str> {
        let granted = self.identities.values().flat_map(|record| &record.grant.namespaces);
        granted.map(String::as_str).collect()
    }

    /// All that have not expired, by role and name.
    pub fn list(&self, now: Time) -> Vec<TrustedIdentity> {
        let identities = self.identities.iter().map(|(id, record)| TrustedIdentity {
            id: id.clone(),
            kind: if record.expires.is_some() { "ApiToken" } else { "Key" }.to_owned(),
            role: record.grant.role.as_str().to_owned(),
            name: record.name.clone(),
            namespaces: record.grant.namespaces.clone(),
            services: record.grant.services.iter().map(ToString::to_string).collect(),
            create_time: Some(timestamp(record.created)),
            expire_time: record.expires.map(timestamp),
        });
        let join_tokens = self.join_tokens.iter().map(|(id, token)| TrustedIdentity {
            id: id.clone(),
            kind: "JoinToken".to_owned(),
            role: token.role.as_str().to_owned(),
            name: token.name.clone(),
            expire_time: Some(timestamp(token.expires)),
            ..TrustedIdentity::default()
        });
        let mut all: Vec<_> = identities.chain(join_tokens).collect();
        all.retain(|identity| {
            identity
                .expire_time
                .is_none_or(|at| at.seconds >= timestamp(now).seconds)
        });
        all.sort_by(|a, b| (&a.role, &a.name).cmp(&(&b.role, &b.name)));
        all
    }

    pub(super) fn publish_all(&self, step: &mut Step) {
        let all = self
            .identities
            .iter()
            .map(|(id, record)| (id.clone(), Some(record.clone())));
        step.effects.identities.extend(all);
        step.are_peers_outdated = true;
    }

    pub(super) fn trust(&mut self, id: String, record: IdentityRecord, step: &mut Step) {
        step.put(&id, &record);
        step.are_peers_outdated |= record.grant.role == Role::Client;
        step.effects.identities.push((id.clone(), Some(record.clone())));
        self.identities.insert_mut(id, record);
    }

    pub(super) fn put_join_token(&mut self, id: String, token: TokenRecord, step: &mut Step) {
        step.put(&id, &token);
        self.join_tokens.insert_mut(id, token);
    }

    pub(super) fn revoke(&mut self, ids: impl IntoIterator<Item = String>, step: &mut Step) {
        for id in ids {
            if self.join_tokens.remove_mut(&id) {
                step.delete::<TokenRecord>(id);
            } else if let Some(record) = self.identities.get(&id) {
                let role = record.grant.role;
                let has_expired = record.expires.is_some_and(|at| at <= step.now);
                self.identities.remove_mut(&id);
                step.delete::<IdentityRecord>(&id);
                if !has_expired {
                    self.record_revocation(&id, role, step);
                }
                step.are_peers_outdated = true;
                step.effects.identities.push((id, None));
            }
        }
    }

    /// Gateways and ingresses accept each other by certificate, so they must be told which ones no longer count. A list of
    /// those that do count would cut off whatever joined after the backup that a store is restored from. Gateways also
    /// keep the revocations of every other role, and hand them back to such a store.
    fn record_revocation(&mut self, id: &str, role: Role, step: &mut Step) {
        if self.revoked(role).count() >= MAX_REVOCATIONS
            && let Some((oldest, _)) = self.revoked(role).min_by_key(|(_, record)| record.time)
        {
            let oldest = oldest.clone();
            self.revocations.remove_mut(&oldest);
            step.delete::<RevocationRecord>(oldest);
        }
        let record = RevocationRecord { role, time: step.now };
        step.put(id, &record);
        self.revocations.insert_mut(id.to_owned(), record);
    }

    /// Expired tokens are deleted only here, so that an idle fleet writes nothing.
    pub(super) fn make_room_for_token(&mut self, step: &mut Step) -> Result<()> {
        let api_tokens = self
            .identities
            .iter()
            .filter_map(|(id, record)| Some((id, record.expires?)));
        let join_tokens = self.join_tokens.iter().map(|(id, token)| (id, token.expires));
        let (expired, valid): (Vec<_>, Vec<_>) = api_tokens
            .chain(join_tokens)
            .partition(|(_, expires)| *expires <= step.now);
        if valid.len() >= MAX_TOKENS {
            return Err(Error::LimitReached(format!(
                "there are {MAX_TOKENS} tokens: revoke some first"
            )));
        }
        let expired: Vec<_> = expired.into_iter().map(|(id, _)| id.clone()).collect();
        self.revoke(expired, step);
        Ok(())
    }
}
