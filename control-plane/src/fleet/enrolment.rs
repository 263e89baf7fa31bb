//! Tokens, joining, and taking trust away again.

use rayfleet_proto::TrustedIdentity;
use rayfleet_startup::{join::Role, tls};
use tonic::Status;

use super::{Coordinator, members::no_member};
use crate::{
    access::Grant,
    clock,
    store::{
        Changes,
        records::{IdentityRecord, MemberRecord, TokenRecord},
    },
};

/// Replicas whose disks come and go leave their keys behind. Past this, the oldest that is not in use goes.
const MAX_KEYS_OF_A_GATEWAY: usize = 1000;
/// Of join tokens and API tokens together.
const MAX_TOKENS: usize = 20_000;
const SHORTEST_ID: usize = 8;

fn key_record(role: Role, name: &str) -> IdentityRecord {
    let grant = Grant { role, namespaces: Vec::new() };
    IdentityRecord { name: name.to_owned(), grant, created: clock::now(), expires: None }
}

impl Coordinator {
    pub fn identities(&self) -> Vec<TrustedIdentity> {
        let registered = self.registry.all();
        let registered = registered.iter().map(|(id, it)| TrustedIdentity {
            id: id.clone(),
            kind: if it.expires.is_some() { "ApiToken" } else { "Key" }.to_owned(),
            role: it.grant.role.as_str().to_owned(),
            name: it.name.clone(),
            namespaces: it.grant.namespaces.clone(),
            create_time: Some(clock::timestamp(it.created)),
            expire_time: it.expires.map(clock::timestamp),
        });
        let for_joining = self.tokens.iter().map(|(id, it)| TrustedIdentity {
            id: id.clone(),
            kind: "JoinToken".to_owned(),
            role: it.role.as_str().to_owned(),
            name: it.name.clone(),
            expire_time: Some(clock::timestamp(it.expires)),
            ..TrustedIdentity::default()
        });
        let now = clock::timestamp(clock::now()).seconds;
        let mut all: Vec<_> =
            registered.chain(for_joining).filter(|it| it.expire_time.is_none_or(|at| at.seconds >= now)).collect();
        all.sort_by(|a, b| (&a.role, &a.name).cmp(&(&b.role, &b.name)));
        all
    }

    /// Of keys and API tokens.
    fn ids(&self, is_meant: impl Fn(&IdentityRecord) -> bool) -> Vec<String> {
        self.registry.all().iter().filter(|(_, it)| is_meant(it)).map(|(id, _)| id.clone()).collect()
    }

    /// Its key and its join tokens, with which it could otherwise come straight back.
    pub(super) fn credentials_of(&self, member: &str) -> Vec<String> {
        let tokens = self.tokens.iter().filter(|(_, it)| it.role == Role::Member && it.name == member);
        let keys = self.ids(|it| it.grant.role == Role::Member && it.name == member);
        tokens.map(|(id, _)| id.clone()).chain(keys).collect()
    }

    /// Commits `changes`, with the keys and tokens in `gone` removed and `added` trusted.
    pub(super) async fn change_trust(
        &mut self,
        mut changes: Changes,
        gone: Vec<String>,
        added: Option<(String, IdentityRecord)>,
    ) -> Result<(), Status> {
        for id in &gone {
            match self.tokens.remove(id) {
                Some(_) => changes.delete::<TokenRecord>(id),
                None => changes.delete::<IdentityRecord>(id),
            }
        }
        added.iter().for_each(|(id, record)| changes.put(id, record));
        self.writer.commit(changes).await?;
        self.registry.remove(&gone);
        added.into_iter().for_each(|(id, record)| self.registry.insert(id, record));
        Ok(())
    }

    /// A new token's secret and id, and the tokens that have expired. They go now, so that an idle fleet writes nothing.
    fn prepare_token(&self) -> Result<(String, String, Vec<String>), Status> {
        let (secret, now) = (hex::encode(rand::random::<[u8; 32]>()), clock::now());
        let mut expired = self.ids(|it| it.expires.is_some_and(|at| at <= now));
        expired.extend(self.tokens.iter().filter(|(_, token)| token.expires <= now).map(|(id, _)| id.clone()));
        if self.tokens.len() + self.ids(|it| it.expires.is_some()).len() - expired.len() >= MAX_TOKENS {
            return Err(Status::resource_exhausted(format!("there are {MAX_TOKENS} tokens: revoke some first")));
        }
        Ok((secret.clone(), tls::fingerprint(secret.as_bytes()), expired))
    }

    /// Returns its secret.
    pub async fn create_token(&mut self, token: TokenRecord) -> Result<String, Status> {
        let (secret, id, expired) = self.prepare_token()?;
        let mut changes =
            self.order(None, "", "TokenCreated", format!("for {}/{} to join", token.role.as_str(), token.name));
        changes.put(&id, &token);
        self.change_trust(changes, expired, None).await?;
        self.tokens.insert(id, token);
        Ok(secret)
    }

    pub async fn create_api_token(&mut self, token: IdentityRecord) -> Result<String, Status> {
        let ((secret, id, expired), Grant { role, namespaces }) = (self.prepare_token()?, &token.grant);
        let changes =
            self.order(None, "", "TokenCreated", format!("for {}/{} in {namespaces:?}", role.as_str(), token.name));
        self.change_trust(changes, expired, Some((id, token))).await.map(|()| secret)
    }

    pub async fn trust_replica(&mut self, key_id: String) -> Result<(), Status> {
        if self.registry.key(&key_id).is_ok() {
            return Ok(());
        }
        let changes = self.order(None, "", "Joined", format!("a replica's admin.yaml, with the key {key_id:.12}"));
        self.change_trust(changes, Vec::new(), Some((key_id, key_record(Role::Admin, "admin")))).await
    }

    pub async fn join(&mut self, token_id: String, role: Role, key_id: String, cluster: String) -> Result<(), Status> {
        let now = clock::now();
        let token = self.tokens.get(&token_id).filter(|token| token.expires > now);
        let token = token.ok_or_else(|| Status::unauthenticated("the token is unknown or has expired"))?.clone();
        let name = &token.name;
        if token.role != role {
            return Err(Status::unauthenticated(format!("the token is for a {}", token.role.as_str())));
        }
        let holder = self.registry.all().get(&key_id).map(|it| (it.grant.role, it.name.clone()));
        let was_refused = |cause| Err(Status::unauthenticated(cause));
        match (holder, &token.used_by) {
            (Some(holder), _) if holder != (role, name.clone()) => return was_refused("this key has another name"),
            (Some(_), used_by) if role == Role::Gateway || used_by.as_ref() == Some(&key_id) => return Ok(()),
            (_, Some(_)) => {
                return was_refused("another cluster has already joined with the token, or its key was revoked");
            }
            _ => {}
        }
        let mut same_name = self.ids(|it| it.grant.role == role && it.name == *name);
        let message = format!("{}/{name}, with the key {key_id:.12}", role.as_str());
        let added = Some((key_id.clone(), key_record(role, name)));
        if role == Role::Gateway {
            let surplus = (same_name.len() + 1).saturating_sub(MAX_KEYS_OF_A_GATEWAY);
            same_name
                .sort_by_cached_key(|id| (self.gateways.knows(id), self.registry.all().get(id).map(|it| it.created)));
            same_name.truncate(surplus);
            let changes = self.order(None, "", "Joined", message);
            return self.change_trust(changes, same_name, added).await;
        }

        let before = self.members.get_mut(name).map(|member| member.record.clone());
        before.iter().try_for_each(|before| before.require_cluster(name, &cluster))?;
        let kept = before.as_ref();
        let member = MemberRecord {
            labels: kept.filter(|_| token.labels.is_empty()).map_or(&token.labels, |it| &it.labels).clone(),
            address_ranges: kept
                .filter(|_| token.address_ranges.is_empty())
                .map_or(&token.address_ranges, |it| &it.address_ranges)
                .clone(),
            ahead_in: None,
            cluster: Some(cluster),
            joined: now,
            // A cluster that is rebuilt while it is cordoned stays so.
            usage: before.map(|before| before.usage).unwrap_or_default(),
        };
        let (used, mut changes) =
            (TokenRecord { used_by: Some(key_id), ..token.clone() }, self.order(None, name, "Joined", message));
        changes.put(&token_id, &used);
        changes.put(name, &member);
        self.change_trust(changes, same_name, added).await?;
        self.tokens.insert(token_id, used);
        self.admit_member(name, member, now);
        // A member that was removed may still have copies in the plans.
        let has_copy = self.services.iter().filter(|(_, service)| service.plan.copies.contains_key(name));
        self.agenda.stale.extend(has_copy.map(|(key, _)| key.clone()));
        self.has_ended = self.unreadable_members.contains(name);
        Ok(())
    }

    pub async fn revoke(&mut self, subject: String) -> Result<Vec<TrustedIdentity>, Status> {
        let mut revoked = self.identities();
        revoked.retain(|it| match subject.split_once('/') {
            Some(role_and_name) => role_and_name == (&it.role, &it.name),
            None => subject.len() >= SHORTEST_ID && it.id.starts_with(&subject),
        });
        if revoked.is_empty() {
            return Err(Status::not_found(format!("no identity matches {subject:.140}: give ROLE/NAME, or an id")));
        }
        let names: Vec<_> = revoked.iter().map(|it| format!("{}/{} {:.12}", it.role, it.name, it.id)).collect();
        let changes = self.order(None, "", "Revoked", names.join(", "));
        self.change_trust(changes, revoked.iter().map(|it| it.id.clone()).collect(), None).await.map(|()| revoked)
    }

    pub async fn reset_member(&mut self, name: String) -> Result<(), Status> {
        let member = self.members.get_mut(&name).ok_or_else(|| no_member(&name))?;
        member.record.cluster = None;
        let record = member.record.clone();
        let mut changes = self.order(None, &name, "MemberReset", "another cluster may join in its name");
        changes.put(&name, &record);
        // Not its unused tokens: the rebuilt cluster may be waiting with one.
        let mut gone = self.credentials_of(&name);
        gone.retain(|id| self.tokens.get(id).is_none_or(|token| token.used_by.is_some()));
        self.change_trust(changes, gone, None).await
    }
}

impl MemberRecord {
    pub(super) fn require_cluster(&self, name: &str, cluster: &str) -> Result<(), Status> {
        let cause = format!(
            "the member {name} is another cluster. If this one replaces it, run `rayfleet reset member {name}`"
        );
        self.cluster.as_ref().is_none_or(|own| own == cluster).then_some(()).ok_or(Status::failed_precondition(cause))
    }
}
