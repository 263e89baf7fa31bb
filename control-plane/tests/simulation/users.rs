//! The commands of users and operators. One that the core refuses, or that a crash loses, is simply not carried out.

use std::time::Duration;

use rayfleet_control_plane::{
    core::{Apply, Command, Preconditions},
    store::records::{MemberUse, TokenRecord},
};
use rayfleet_planner::command;
use rayfleet_resources::{fleet::REGION_LABEL, manifest::read_object};
use rayfleet_startup::join::Role;

use crate::{
    service::{Quality, key, pick},
    world::World,
};

impl World {
    pub fn join(&mut self, role: Role, name: &str) {
        let token = TokenRecord {
            role,
            name: name.into(),
            labels: [(REGION_LABEL.into(), pick(&mut self.random, &["x", "y", "z"]).into())].into(),
            address_ranges: Vec::new(),
            expires: self.now + Duration::from_secs(3600),
            used_by: None,
        };
        self.insist(Command::CreateJoinToken { id: name.into(), token });
        self.insist(Command::Join {
            token_id: name.into(),
            role,
            key_id: name.into(),
            cluster_id: name.into(),
        });
    }

    /// Does nothing for a service that its user has deleted.
    pub fn apply(&mut self, service: usize) {
        if self.services[service].is_deleted {
            return;
        }
        let input = read_object("service.json", &self.services[service].manifest(service)).expect("a valid manifest");
        self.insist(Command::Apply(Apply {
            input,
            preconditions: Preconditions::default(),
            adopt: false,
        }));
    }

    pub fn revise(&mut self, service: usize, quality: Quality, restarts_replicas: bool) {
        self.services[service].is_deleted = false;
        self.services[service].add_build(quality, restarts_replicas);
        self.apply(service);
    }

    pub fn resize(&mut self, service: usize, active: u32, standbys: u32) {
        let placement = &mut self.services[service].settings["placement"];
        placement["active"] = active.into();
        placement["standby"]["count"] = standbys.into();
        self.apply(service);
    }

    pub fn delete(&mut self, service: usize) {
        let delete = Command::Delete {
            service: key(service),
            preconditions: Preconditions::default(),
            orphan: false,
        };
        self.services[service].is_deleted |= !self.store.is_frozen;
        let _ = self.command(delete);
    }

    pub fn is_paused(&self, service: usize) -> bool {
        self.store.services[service]
            .record
            .as_ref()
            .is_some_and(|record| record.paused)
    }

    pub fn set_paused(&mut self, service: usize, paused: bool) {
        let _ = self.command(Command::SetPaused {
            service: key(service),
            paused,
        });
    }

    pub fn retry(&mut self, service: usize) {
        let _ = self.command(Command::RetryRollout(key(service)));
    }

    pub fn drill(&mut self, service: usize) {
        let _ = self.command(Command::StartDrill {
            service: key(service),
            from: None,
        });
    }

    pub fn move_traffic(&mut self, service: usize, command: command::Command) {
        let _ = self.command(Command::MoveTraffic {
            service: key(service),
            command,
        });
    }

    pub fn set_use(&mut self, member: &str, usage: MemberUse) {
        if self.store.members[member] != usage {
            self.insist(Command::SetMemberUse {
                member: member.into(),
                usage,
            });
        }
    }
}
