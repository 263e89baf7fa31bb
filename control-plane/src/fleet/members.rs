//! Members: their sessions, heartbeats and reports.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use rayfleet_planner::{self as planner, Presence, Time};
use rayfleet_proto::{self as proto, Instruction, SessionRequest};
use rayfleet_resources::names::ObjectKey;
use tonic::Status;

use super::{Coordinator, service_key};
use crate::{
    authority::Caller,
    board::{Board, Follower},
    clock,
    store::{Revision, records::MemberRecord},
};

/// Its copies are probed from now on, so that the second witness has spoken by the time that it counts as silent.
const LATE_AFTER: Duration = Duration::from_millis(1400);
/// Two missed heartbeats, and half of a third.
const SILENT_AFTER: Duration = Duration::from_millis(2500);
/// How long a member has to connect after it joins or the control plane starts.
const GRACE: Duration = Duration::from_secs(5);
const MAX_VERSION_CHARS: usize = 64;

pub struct Members {
    by_name: BTreeMap<String, Member>,
    /// The same members, as the planner sees them.
    pub view: planner::Members,
}

pub struct Member {
    record: MemberRecord,
    pub instructions: Arc<Board<Instruction>>,
    /// The services that have a copy here.
    pub services: BTreeSet<ObjectKey>,
    /// Its copies need probing.
    pub is_late: bool,
    /// Counts up, so that the messages of an earlier session can be told apart.
    session: u64,
    last_heartbeat: Option<Time>,
    /// Silence before this is not held against it.
    listening_since: Time,
    agent_version: String,
}

impl Member {
    /// Whether it is late, and its presence.
    fn standing(&self, now: Time) -> (bool, Presence) {
        let heartbeat = self.last_heartbeat.filter(|heartbeat| *heartbeat >= self.listening_since);
        let since = heartbeat.unwrap_or(self.listening_since);
        let presence = match heartbeat {
            Some(_) if now < since + SILENT_AFTER => Presence::Live,
            None if now < since + GRACE => Presence::Awaited,
            _ => Presence::Silent { since },
        };
        (now >= since + LATE_AFTER, presence)
    }
}

impl Members {
    pub fn new(records: BTreeMap<String, MemberRecord>, generation: Revision, now: Time) -> Self {
        let mut members = Self { by_name: BTreeMap::new(), view: planner::Members::default() };
        for (name, record) in records {
            members.insert(&name, record, generation, now);
        }
        members
    }

    fn insert(&mut self, name: &str, record: MemberRecord, generation: Revision, now: Time) {
        self.view.insert(name, planner::Member { labels: record.labels.clone(), presence: Presence::Awaited });
        let member = self.by_name.entry(name.to_owned()).or_insert_with(|| Member {
            record: record.clone(),
            instructions: Board::new(generation),
            services: BTreeSet::new(),
            is_late: false,
            session: 0,
            last_heartbeat: None,
            listening_since: now,
            agent_version: String::new(),
        });
        (member.record, member.last_heartbeat, member.listening_since) = (record, None, now);
        member.session += 1;
    }

    pub fn get_mut(&mut self, name: &str) -> Option<&mut Member> {
        self.by_name.get_mut(name)
    }

    /// For time in which no heartbeat could have been heard. A member that was silent before stays so.
    pub fn excuse_silence(&mut self, now: Time) {
        for (name, member) in &mut self.by_name {
            if self.view.get(name).is_some_and(|known| !matches!(known.presence, Presence::Silent { .. })) {
                member.listening_since = member.last_heartbeat.filter(|at| *at + LATE_AFTER > now).unwrap_or(now);
            }
        }
    }

    fn describe(&self, name: &str) -> Option<proto::Member> {
        let member = self.by_name.get(name)?;
        Some(proto::Member {
            name: name.to_owned(),
            labels: member.record.labels.clone(),
            state: state_name(self.view.get(name)?.presence).to_owned(),
            last_heartbeat_time: member.last_heartbeat.map(clock::timestamp),
            join_time: Some(clock::timestamp(member.record.joined)),
            agent_version: member.agent_version.clone(),
            copies: member.services.len().try_into().unwrap_or(u32::MAX),
        })
    }
}

fn state_name(presence: Presence) -> &'static str {
    match presence {
        Presence::Live => "Ready",
        Presence::Awaited => "Awaited",
        Presence::Silent { .. } => "Silent",
    }
}

impl Coordinator {
    pub fn member(&self, name: &str) -> Result<proto::Member, Status> {
        self.members.describe(name).ok_or_else(|| Status::not_found(format!("there is no member {name:?}")))
    }

    pub fn all_members(&self) -> Vec<proto::Member> {
        self.members.by_name.keys().filter_map(|name| self.members.describe(name)).collect()
    }

    pub(super) fn admit_member(&mut self, name: &str, record: MemberRecord, now: Time) {
        self.members.insert(name, record, self.writer.latest_revision(), now);
        self.agenda.stale.extend(self.members.by_name[name].services.iter().cloned());
    }

    /// Returns the session's number, and the instructions to send on it.
    pub fn open_session(&mut self, caller: &Caller) -> Result<(u64, Follower<Instruction>), Status> {
        let member = self.members.get_mut(&caller.name).filter(|member| member.record.key_id == caller.key_id);
        let member = member.ok_or_else(|| Status::permission_denied("another cluster has joined as this member"))?;
        member.session += 1;
        Ok((member.session, member.instructions.follow()))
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
            for key in &member.services {
                self.services.get_mut(key).and_then(|service| service.reports.remove(name));
            }
            self.agenda.stale.extend(member.services.iter().cloned());
        }
        for report in message.copies {
            // Reports about anything but its planned copies are dropped, which also bounds what is kept.
            let Some(key) = service_key(report.service.as_ref()).filter(|key| member.services.contains(key)) else {
                continue;
            };
            if let Some(service) = self.services.get_mut(&key) {
                service.reports.insert(name.to_owned(), report);
                self.agenda.stale.extend([key]);
            }
        }
        if !message.kubernetes_unreachable {
            let now = clock::now();
            member.last_heartbeat = Some(now);
            self.check_member(name, now);
        }
        Ok(())
    }

    pub(super) fn check_members(&mut self, now: Time) {
        let has_changed = |(name, member): &(&String, &Member)| {
            Some(member.standing(now)) != self.members.view.get(name).map(|known| (member.is_late, known.presence))
        };
        let changed: Vec<_> = self.members.by_name.iter().filter(has_changed).map(|(name, _)| name.clone()).collect();
        for name in changed {
            self.check_member(&name, now);
        }
    }

    /// Brings the planner's view of one member up to date, and has the services that this affects planned.
    fn check_member(&mut self, name: &str, now: Time) {
        let Members { by_name, view } = &mut self.members;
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
            view.insert(name, planner::Member { labels: member.record.labels.clone(), presence });
            self.agenda.stale.extend(self.agenda.waiting_for_members.iter().cloned());
            if view.mostly_silent() != was_mostly_silent {
                self.agenda.stale.extend(self.services.keys().cloned());
            }
            // The control plane's own link may be back, and the members that reconnect last must not count as lost.
            if was_mostly_silent && !view.mostly_silent() && presence == Presence::Live {
                for (name, member) in by_name.iter_mut().filter(|(_, member)| member.is_late) {
                    member.listening_since = now;
                    view.insert(
                        name,
                        planner::Member { labels: member.record.labels.clone(), presence: Presence::Awaited },
                    );
                }
            }
        }
    }
}
