//! Members: their sessions, heartbeats and reports.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use rayfleet_planner::{self as planner, Presence, Time};
use rayfleet_probe::Neighbours;
use rayfleet_proto::{self as proto, ClusterInstruction, SessionRequest};
use rayfleet_resources::{names::ObjectKey, namespaces::NamespacePolicy, quantity::is_gpu};
use tonic::Status;

use super::{Coordinator, Order, Traced, status::quantities, strays::Stray};
use crate::{
    board::{Board, Follower},
    clock,
    store::records::{MemberRecord, MemberUse},
};

/// Its copies are probed from now on, so that the second witness has spoken by the time that it counts as silent.
const LATE_AFTER: Duration = Duration::from_millis(1400);
/// Two missed heartbeats, and half of a third.
const SILENT_AFTER: Duration = Duration::from_millis(2500);
/// How long a member has to connect after it joins or the control plane starts.
const GRACE: Duration = Duration::from_secs(5);
/// More for each member, when all may be shaking hands at once.
const GRACE_IN_A_CROWD: Duration = Duration::from_millis(5);
const MAX_VERSION_CHARS: usize = 64;
const MAX_NAMESPACE_PATTERNS: usize = 1000;

#[derive(Default)]
pub struct Members {
    pub(super) by_name: BTreeMap<String, Member>,
    /// Counts up, so that the messages of an earlier session can be told apart.
    last_session: u64,
}

pub struct Member {
    pub record: MemberRecord,
    pub instructions: Arc<Board<Traced<Order>>>,
    pub clusters: Arc<Board<ClusterInstruction>>,
    /// The services that have a copy here.
    pub services: BTreeSet<ObjectKey>,
    /// Its copies that no plan has.
    pub strays: BTreeMap<ObjectKey, Stray>,
    /// It has listed its copies since this term began.
    pub has_reported: bool,
    namespaces: NamespacePolicy,
    /// Its copies need probing.
    pub is_late: bool,
    pub neighbours: Arc<Neighbours>,
    session: u64,
    last_heartbeat: Option<Time>,
    /// Silence before this is not held against it.
    listening_since: Time,
    grace: Duration,
    agent_version: String,
}

impl Member {
    /// Whether it is late, and its presence.
    fn standing(&self, now: Time) -> (bool, Presence) {
        let heartbeat = self.last_heartbeat.filter(|heartbeat| *heartbeat >= self.listening_since);
        let since = heartbeat.unwrap_or(self.listening_since);
        let silent_at = since + if heartbeat.is_some() { SILENT_AFTER } else { self.grace };
        let presence = match heartbeat {
            _ if now >= silent_at => Presence::Silent { since },
            Some(_) => Presence::Live,
            None => Presence::Awaited,
        };
        (now + (SILENT_AFTER - LATE_AFTER) >= silent_at, presence)
    }

    fn as_planned(&self, presence: Presence) -> planner::Member {
        let (labels, usage) = (self.record.labels.clone(), self.record.usage);
        planner::Member {
            labels,
            presence,
            is_cordoned: usage != MemberUse::Open,
            is_draining: usage == MemberUse::Draining,
            namespaces: self.namespaces.clone(),
        }
    }
}

impl Members {
    pub fn get_mut(&mut self, name: &str) -> Option<&mut Member> {
        self.by_name.get_mut(name)
    }
}

fn state_name(presence: Presence) -> &'static str {
    match presence {
        Presence::Live => "Ready",
        Presence::Awaited => "Awaited",
        Presence::Silent { .. } => "Silent",
    }
}

pub fn no_member(name: &str) -> Status {
    Status::not_found(format!("there is no member {name:?}"))
}

impl Coordinator {
    pub fn member(&self, name: &str) -> Result<proto::Member, Status> {
        let (member, known) =
            self.members.by_name.get(name).zip(self.view.members.get(name)).ok_or_else(|| no_member(name))?;
        let usage = match member.record.usage {
            MemberUse::Open => proto::MemberUse::Open,
            MemberUse::Cordoned => proto::MemberUse::Cordoned,
            MemberUse::Draining => proto::MemberUse::Draining,
        };
        let free = self.view.rooms.free_in(name).unwrap_or_default();
        let gpus = free
            .iter()
            .filter(|(resource, _)| is_gpu(resource))
            .fold(0, |sum, (_, millis)| (millis / 1000).saturating_add(sum));
        Ok(proto::Member {
            name: name.to_owned(),
            labels: member.record.labels.clone(),
            state: state_name(known.presence).to_owned(),
            last_heartbeat_time: member.last_heartbeat.map(clock::timestamp),
            join_time: Some(clock::timestamp(member.record.joined)),
            agent_version: member.agent_version.clone(),
            copies: member.services.len().try_into().unwrap_or(u32::MAX),
            r#use: usage.into(),
            free: quantities(&free),
            free_gpus: gpus.try_into().unwrap_or(u32::MAX),
        })
    }

    pub fn all_members(&self) -> proto::ListMembersResponse {
        let members = self.members.by_name.keys().filter_map(|name| self.member(name).ok()).collect();
        proto::ListMembersResponse { members, frozen: self.view.is_frozen, ..Default::default() }
    }

    pub(super) fn admit_member(&mut self, name: &str, record: MemberRecord, now: Time) {
        let (instructions, clusters, services) = match self.members.by_name.remove(name) {
            Some(before) => (before.instructions, before.clusters, before.services),
            None => (Board::new(self.writer.latest_revision()), Board::new(0), BTreeSet::new()),
        };
        let (session, last_heartbeat, agent_version) = (0, None, String::new());
        let member = Member {
            record,
            instructions,
            clusters,
            services,
            strays: BTreeMap::new(),
            has_reported: false,
            namespaces: NamespacePolicy::default(),
            is_late: false,
            neighbours: Arc::default(),
            session,
            last_heartbeat,
            listening_since: now,
            grace: GRACE,
            agent_version,
        };
        let was_mostly_silent = self.view.members.mostly_silent();
        self.view.members.insert(name, member.as_planned(Presence::Awaited));
        self.members.by_name.insert(name.to_owned(), member);
        if self.view.members.mostly_silent() != was_mostly_silent {
            self.note_change_for_all();
        }
    }

    /// After its record has changed.
    pub(super) fn refresh_member(&mut self, name: &str) {
        if let Some((member, known)) = self.members.by_name.get(name).zip(self.view.members.get(name)) {
            self.view.members.insert(name, member.as_planned(known.presence));
            self.agenda.stale.extend(member.services.iter().cloned());
            self.agenda.note_change_of_members();
        }
    }

    /// For time in which no heartbeat could have been heard. A member that was silent before stays so.
    pub(super) fn excuse_members(&mut self, now: Time) {
        let grace = GRACE + GRACE_IN_A_CROWD * self.members.by_name.len().try_into().unwrap_or(u32::MAX);
        for (name, member) in &mut self.members.by_name {
            member.grace = grace;
            if self.view.members.get(name).is_some_and(|known| !matches!(known.presence, Presence::Silent { .. })) {
                member.listening_since = member.last_heartbeat.filter(|at| *at + LATE_AFTER > now).unwrap_or(now);
            }
        }
    }

    /// Returns the session's number, and the instructions to send on it.
    pub async fn open_session(
        &mut self,
        name: Arc<str>,
        cluster: String,
        position: proto::Position,
    ) -> Result<(u64, Follower<Traced<Order>>, Follower<ClusterInstruction>), Status> {
        self.members.get_mut(&name).ok_or_else(|| no_member(&name))?.record.require_cluster(&name, &cluster)?;
        self.check_position(position, Some(&name)).await?;
        let Members { by_name, last_session } = &mut self.members;
        let member = by_name.get_mut(&*name).ok_or_else(|| no_member(&name))?;
        *last_session += 1;
        member.session = *last_session;
        Ok((member.session, member.instructions.follow(), member.clusters.follow()))
    }

    /// `is_first` in a session: the message holds every copy that the member has.
    pub fn hear_member(
        &mut self,
        name: &str,
        session: u64,
        message: SessionRequest,
        is_first: bool,
    ) -> Result<(), Status> {
        let member = self.members.get_mut(name).filter(|member| member.session == session);
        let member = member.ok_or_else(|| Status::aborted("a newer session of this member has begun"))?;
        if is_first {
            member.agent_version = message.agent_version.escape_default().take(MAX_VERSION_CHARS).collect();
            let proto::NamespacePolicy { allowed, reserved } = message.namespaces.unwrap_or_default();
            let bounded = |patterns: Vec<String>| {
                patterns.into_iter().filter(|it| it.len() < 65).take(MAX_NAMESPACE_PATTERNS).collect()
            };
            member.namespaces = NamespacePolicy { allowed: bounded(allowed), reserved: bounded(reserved) };
            (member.strays, member.has_reported) = (BTreeMap::new(), true);
            for key in &member.services {
                self.services.get_mut(key).and_then(|service| service.reports.remove(name));
            }
            self.agenda.stale.extend(member.services.iter().cloned());
        }
        let now = clock::now();
        if !message.kubernetes_unreachable {
            member.last_heartbeat = Some(now);
        }
        if is_first {
            self.refresh_member(name);
            self.note_stray_news();
        }
        self.hear_copies(name, message.copies);
        self.hear_clusters(name, message.clusters);
        self.hear_dependencies(name, message.dependencies);
        if let Some(update) = message.inventory {
            self.hear_inventory(name, update);
        }
        if !message.kubernetes_unreachable {
            self.check_member(name, now);
        }
        Ok(())
    }

    pub(super) fn check_members(&mut self, now: Time) {
        let has_changed = |(name, member): &(&String, &Member)| {
            Some(member.standing(now)) != self.view.members.get(name).map(|known| (member.is_late, known.presence))
        };
        let changed: Vec<_> = self.members.by_name.iter().filter(has_changed).map(|(name, _)| name.clone()).collect();
        for name in changed {
            self.check_member(&name, now);
        }
    }

    /// Brings the planner's view of one member up to date, and has the services that this affects planned.
    fn check_member(&mut self, name: &str, now: Time) {
        let (by_name, view) = (&mut self.members.by_name, &mut self.view.members);
        let Some(member) = by_name.get_mut(name) else { return };
        let (is_late, presence) = member.standing(now);
        let has_new_presence = view.get(name).is_none_or(|known| known.presence != presence);
        if has_new_presence || is_late != member.is_late {
            member.is_late = is_late;
            self.agenda.stale.extend(member.services.iter().cloned());
        }
        if has_new_presence {
            tracing::info!(member = name, state = state_name(presence), "a member's state changed");
            let was_mostly_silent = view.mostly_silent();
            view.insert(name, member.as_planned(presence));
            self.agenda.note_change_of_members();
            if view.mostly_silent() != was_mostly_silent {
                self.agenda.stale.extend(self.services.keys().cloned());
            }
            // The control plane's own link may be back, and the members that reconnect last must not count as lost.
            if was_mostly_silent && !view.mostly_silent() && presence == Presence::Live {
                for (name, member) in by_name.iter_mut().filter(|(_, member)| member.is_late) {
                    member.listening_since = now;
                    view.insert(name, member.as_planned(Presence::Awaited));
                }
            }
        }
    }
}
