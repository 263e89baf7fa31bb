//! Carries out commands. Each handler refuses before it changes anything, so a refusal leaves the state as it was.

mod access;
mod apply;
mod clusters;
mod delete;
mod drills;
mod identities;
mod members;
mod rollouts;
mod sessions;

use rayfleet_resources::names::ObjectKey;

pub use self::{apply::validate_apply, rollouts::undo_target, sessions::forget_gateway};
use super::{Command, FleetData, Reply, recovery, step::Step};
use crate::error::Result;

pub fn run(command: Command, data: &mut FleetData, step: &mut Step) -> Result<Reply> {
    match command {
        Command::Apply(request) => return apply::apply(data, request, step).map(Reply::Applied),
        Command::Delete {
            service,
            preconditions,
            orphan,
        } => {
            delete::delete(data, service, &preconditions, orphan, step)?;
        }
        Command::ObjectDeleted {
            service,
            uid,
            keep_running,
        } => {
            delete::object_deleted(data, service, uid, keep_running, step)?;
        }
        Command::MoveTraffic { service, command } => rollouts::move_traffic(data, service, &command, step)?,
        Command::StartDrill { service, from } => {
            return drills::start(data, service, from, step).map(Reply::DrillsStarted);
        }
        Command::StopDrill(service) => drills::stop(data, service, step)?,
        Command::StartMemberDrill(member) => {
            return drills::start_in_member(data, &member, step).map(Reply::DrillsStarted);
        }
        Command::StopMemberDrill(member) => drills::stop_in_member(data, &member, step)?,
        Command::SetPaused { service, paused } => rollouts::set_paused(data, service, paused, step)?,
        Command::UndoRollout { service, to, revision } => {
            return rollouts::undo(data, service, to, *revision, step).map(Reply::RolloutUndone);
        }
        Command::RetryRollout(service) => return rollouts::retry(data, service, step),
        Command::RestartRollout(service) => return rollouts::restart(data, service, step),
        Command::RecordAccess {
            service,
            members,
            access,
        } => access::record(data, &service, &members, access, step),

        Command::SetMemberUse { member, usage } => members::set_use(data, &member, usage, step)?,
        Command::LabelMember { member, set, remove } => members::label(data, &member, set, &remove, step)?,
        Command::RemoveMember(member) => return members::remove(data, member, step).map(Reply::MemberRemoved),
        Command::ResetMember(member) => members::reset(data, &member, step)?,
        Command::SetFrozen(frozen) => members::set_frozen(data, frozen, step)?,

        Command::CreateCluster { body, member } => {
            return clusters::create(data, *body, member, step).map(|cluster| Reply::ClusterCreated(cluster.into()));
        }
        Command::DeleteCluster(key) => clusters::delete(data, &key, step)?,
        Command::CreateTemplate(template) => {
            data.check_quota(&ObjectKey::new(&template.namespace, &template.name), &*template)?;
            data.templates.create(*template, step)?;
        }
        Command::DeleteTemplate(key) => data.templates.delete(key, step)?,

        Command::CreateJoinToken { id, token } => identities::create_join_token(data, id, token, step)?,
        Command::CreateApiToken { id, token } => identities::create_api_token(data, id, token, step)?,
        Command::Join {
            token_id,
            role,
            key_id,
            cluster_id,
        } => {
            identities::join(data, token_id, role, key_id, cluster_id, step)?;
        }
        Command::ReplaceKey { id, from, to } => identities::replace_key(data, id, &from, to, step)?,
        Command::TrustReplica { key_id } => identities::trust_replica(data, key_id, step),
        Command::Revoke { subject } => return identities::revoke(data, &subject, step).map(Reply::Revoked),
        Command::RotateAuthority {
            authority,
            overlap_until,
        } => {
            identities::rotate_authority(data, authority, overlap_until, step)?;
        }

        Command::ConnectAgent {
            member,
            session,
            cluster_id,
            position,
        } => {
            sessions::connect_agent(data, &member, session, &cluster_id, position, step)?;
        }
        Command::ConnectGateway {
            id,
            record,
            tunnel_address,
            is_position_proven,
            session,
            position,
        } => {
            sessions::check_gateway_position(data, position, is_position_proven, step)?;
            sessions::connect_gateway(data, id.clone(), record, session, step);
            sessions::set_tunnel_address(data, &id, tunnel_address, step);
        }
        Command::ForgetGateway { id } => forget_gateway(data, &id, step),
        Command::OfferRoutes {
            position,
            routes,
            revoked,
        } => {
            identities::revoke_again(data, &revoked, step);
            recovery::inherit_routes(data, position, routes, step);
        }
    }
    Ok(Reply::Done)
}
