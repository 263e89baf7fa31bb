//! Tokens, joining, and taking trust away again.

use std::{collections::BTreeSet, mem};

use rayfleet_planner::Time;
use rayfleet_proto::TrustedIdentity;
use rayfleet_resources::names::MemberName;
use rayfleet_startup::join::Role;

use super::sessions;
use crate::{
    core::{
        FleetData,
        step::{Step, Subject},
        work_queue::Change,
    },
    error::{Error, Result},
    reasons::{Action, Joiner, TokenFor},
    store::records::{AuthorityRecord, Grant, IdentityRecord, MemberRecord, OutgoingAuthority, TokenRecord},
};

/// Replicas whose disks come and go leave their keys behind. Past this, the oldest that is not in use goes.
const MAX_KEYS_OF_A_GATEWAY: usize = 1000;
const SHORTEST_ID: usize = 8;

pub fn create_join_token(data: &mut FleetData, id: String, token: TokenRecord, step: &mut Step) -> Result<()> {
    data.credentials.make_room_for_token(step)?;
    let action = Action::TokenCreated {
        role: token.role,
        name: token.name.clone(),
        purpose: TokenFor::Joining,
    };
    step.record(Subject::Fleet, action);
    data.credentials.put_join_token(id, token, step);
    Ok(())
}

pub fn create_api_token(data: &mut FleetData, id: String, token: IdentityRecord, step: &mut Step) -> Result<()> {
    data.credentials.make_room_for_token(step)?;
    let purpose = match token.grant.role {
        Role::Client => TokenFor::Namespaces(token.grant.services.iter().map(ToString::to_string).collect()),
        _ => TokenFor::Namespaces(token.grant.namespaces.clone()),
    };
    step.record(
        Subject::Fleet,
        Action::TokenCreated {
            role: token.grant.role,
            name: token.name.clone(),
            purpose,
        },
    );
    data.credentials.trust(id, token, step);
    Ok(())
}

fn trust_key(data: &mut FleetData, key_id: String, role: Role, name: &str, step: &mut Step) {
    let grant = Grant {
        role,
        namespaces: Vec::new(),
        services: Vec::new(),
    };
    let record = IdentityRecord::new(name.to_owned(), grant, step.now, None);
    data.credentials.trust(key_id, record, step);
}

pub fn trust_replica(data: &mut FleetData, key_id: String, step: &mut Step) {
    if data
        .credentials
        .identity(&key_id)
        .is_some_and(|record| record.expires.is_none())
    {
        return;
    }
    step.record(
        Subject::Fleet,
        Action::Joined {
            joiner: Joiner::Replica,
            key_id: key_id.clone(),
        },
    );
    trust_key(data, key_id, Role::Admin, "admin", step);
}

/// A peer that did not get the reply may join again with the same token and key.
pub fn join(
    data: &mut FleetData,
    token_id: String,
    role: Role,
    key_id: String,
    cluster_id: String,
    step: &mut Step,
) -> Result<()> {
    let refusal = |cause: &str| Err(Error::Unauthenticated(cause.to_owned()));
    let token = match data.credentials.join_token(&token_id) {
        Some(token) if token.expires > step.now => token.clone(),
        _ => return refusal("the token is unknown or has expired"),
    };
    if token.role != role {
        return refusal(&format!("the token is for a {}", token.role.as_str()));
    }
    if data.credentials.is_revoked(&key_id) {
        return refusal("this key was revoked: delete the saved identity, and join again");
    }
    if let Some(holder) = data.credentials.identity(&key_id) {
        if holder.grant.role != role || holder.name != token.name {
            return refusal("this key has another name");
        }
        if role == Role::Gateway || token.used_by.as_ref() == Some(&key_id) {
            return Ok(());
        }
    }
    if token.used_by.is_some() {
        return refusal("another cluster has already joined with the token, or its key was revoked");
    }

    let joiner = Joiner::Peer {
        role,
        name: token.name.clone(),
    };
    let action = Action::Joined {
        joiner,
        key_id: key_id.clone(),
    };
    if role == Role::Gateway {
        revoke_surplus_gateway_keys(data, &token.name, step);
        step.record(Subject::Fleet, action);
    } else {
        admit_member(data, &token, &key_id, cluster_id, step)?;
        step.record(Subject::Member(&token.name), action);
        let used = TokenRecord {
            used_by: Some(key_id.clone()),
            ..token.clone()
        };
        data.credentials.put_join_token(token_id, used, step);
    }
    trust_key(data, key_id, role, &token.name, step);
    Ok(())
}

/// An admin's key stays, since several people may hold copies of one config.
pub fn replace_key(data: &mut FleetData, id: String, from: &str, to: String, step: &mut Step) -> Result<()> {
    let may_replace = |record: &&IdentityRecord| {
        matches!(record.grant.role, Role::Member | Role::Gateway) && record.key.as_deref().unwrap_or(&id) == from
    };
    let Some(record) = data.credentials.identity(&id).filter(may_replace) else {
        return Err(Error::Unauthenticated("this key cannot be replaced".into()));
    };
    let record = IdentityRecord {
        key: Some(to),
        ..record.clone()
    };
    data.credentials.trust(id, record, step);
    Ok(())
}

/// Makes room for one more key.
fn revoke_surplus_gateway_keys(data: &mut FleetData, name: &str, step: &mut Step) {
    let mut keys = data.credentials.identities_of(Role::Gateway, name);
    keys.sort_by_cached_key(|id| {
        (
            data.gateways.contains(id),
            data.credentials.identity(id).map(|key| key.created),
        )
    });
    keys.truncate((keys.len() + 1).saturating_sub(MAX_KEYS_OF_A_GATEWAY));
    data.credentials.revoke(keys, step);
}

/// A member that joins again loses its old key, and keeps the settings that the token does not give.
fn admit_member(
    data: &mut FleetData,
    token: &TokenRecord,
    key_id: &str,
    cluster_id: String,
    step: &mut Step,
) -> Result<()> {
    let name = MemberName::from(token.name.as_str());
    let mut record = match data.members.get(&name) {
        Some(member) => {
            member.require_cluster(&name, &cluster_id)?;
            member.record.clone()
        }
        None => MemberRecord::default(),
    };
    if !token.labels.is_empty() {
        super::members::check_same_overrides(data, &name, &token.labels)?;
        record.labels.clone_from(&token.labels);
    }
    if !token.address_ranges.is_empty() {
        record.address_ranges.clone_from(&token.address_ranges);
    }
    record.cluster = Some(cluster_id);
    record.ahead_in = None;
    record.joined = step.now;
    step.put(&name, &record);
    let mut old_keys = data.credentials.identities_of(Role::Member, &name);
    // An agent that could not save its certificate comes back with the same key.
    old_keys.retain(|id| id != key_id);
    data.credentials.revoke(old_keys, step);
    step.changes
        .push(data.members.insert(&name, record, step.now, &mut data.fleet.members));
    step.changes.push(Change::Joined(name.clone()));
    // The services that have a copy there can be loaded now.
    step.effects.ends_term = data.recovery.unreadable_members.contains(&name);
    Ok(())
}

pub fn revoke(data: &mut FleetData, subject: &str, step: &mut Step) -> Result<Vec<TrustedIdentity>> {
    let mut revoked = data.credentials.list(step.now);
    revoked.retain(|identity| match subject.split_once('/') {
        Some((role, name)) => identity.role == role && identity.name == name,
        None => subject.len() >= SHORTEST_ID && identity.id.starts_with(subject),
    });
    if revoked.is_empty() {
        return Err(Error::NotFound(format!(
            "no identity matches {subject:.140}: give ROLE/NAME, or an id"
        )));
    }
    withdraw(data, &revoked, step);
    Ok(revoked)
}

/// After a restore, for the ids that a gateway knows to have been revoked since the backup.
pub fn revoke_again(data: &mut FleetData, ids: &BTreeSet<String>, step: &mut Step) {
    if !data.recovery.is_restoring() {
        return;
    }
    let mut revoked = data.credentials.list(step.now);
    revoked.retain(|identity| ids.contains(&identity.id));
    if !revoked.is_empty() {
        withdraw(data, &revoked, step);
    }
}

fn withdraw(data: &mut FleetData, identities: &[TrustedIdentity], step: &mut Step) {
    let action = Action::Revoked {
        identities: identities.to_vec(),
    };
    step.record(Subject::Fleet, action);
    data.credentials
        .revoke(identities.iter().map(|identity| identity.id.clone()), step);
    for identity in identities {
        sessions::forget_gateway(data, &identity.id, step);
    }
}

pub fn rotate_authority(data: &mut FleetData, new: AuthorityRecord, until: Time, step: &mut Step) -> Result<()> {
    if data.root.outgoing.is_some() {
        return Err(Error::Precondition(
            "the overlap of the last rotation has not ended".into(),
        ));
    }
    let authority = mem::replace(&mut data.root.authority, new);
    data.root.outgoing = Some(OutgoingAuthority { authority, until });
    step.record(Subject::Fleet, Action::AuthorityRotated);
    data.store_root(step);
    Ok(())
}
