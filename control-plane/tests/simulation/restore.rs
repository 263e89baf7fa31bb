//! Backups, restores as `docs/availability.md` describes them, and the rules of restore mode.

use std::collections::{BTreeMap, BTreeSet};

use rayfleet_control_plane::{
    core::{self, Command},
    store::records::Root,
};
use rayfleet_proto::Position;

use crate::{
    cluster::Config,
    delivered::CopyKey,
    store::Store,
    world::{MEMBERS, World},
};

/// What must stay as it is until the fleet is unfrozen.
pub struct RestoreMode {
    copies: BTreeMap<CopyKey, Config>,
    routed: BTreeSet<CopyKey>,
}

impl World {
    pub fn take_backup(&mut self) {
        self.backup = Some(self.store.contents.clone());
    }

    pub fn restore(&mut self) {
        let Some(backup) = self.backup.clone() else { return };
        self.stop_control_plane();
        let root = Root::of(&backup).expect("a readable root").expect("a fleet");
        let is_gateway_behind = self.gateway.fence.position()
            <= Position {
                epoch: root.epoch,
                generation: backup.revision,
            };
        let writes = core::restore(backup, root, self.now).expect("a backup can be restored");
        self.store = Store::new(self.services.len(), &writes);

        let mut routed = self.routed_copies();
        // A gateway that is behind even the backup still has to learn of the copies that were taken out before it.
        if is_gateway_behind {
            routed.retain(|(service, member)| {
                self.store.services[*service]
                    .plan
                    .copies
                    .get(member.as_str())
                    .is_some_and(|it| it.route().is_some())
            });
        }
        for copy in self
            .clusters
            .values_mut()
            .flat_map(|cluster| cluster.copies.values_mut())
        {
            copy.predates_restore = true;
        }
        self.restore_mode = Some(RestoreMode {
            copies: self.real_copies(),
            routed,
        });
        self.restart_control_plane();
    }

    /// Once every member has been heard, the users apply their current manifests, and the operator unfreezes the fleet.
    pub fn try_to_finish_restore(&mut self) {
        let is_all_heard = self
            .term
            .as_ref()
            .is_some_and(|term| term.delivered.heartbeats.len() == MEMBERS.len());
        if self.restore_mode.is_none() || !is_all_heard {
            return;
        }
        self.tell(|| "the manifests are applied again, and the fleet is unfrozen".to_owned());
        (0..self.services.len()).for_each(|service| self.apply(service));
        self.insist(Command::SetFrozen(false));
    }

    /// The control plane leaves the copies alone that its store does not know, so an operator uses `kubectl`.
    pub fn delete_unknown_copies(&mut self) {
        for (member, cluster) in &mut self.clusters {
            let is_planned = |service: usize| self.store.services[service].plan.copies.contains_key(*member);
            cluster
                .copies
                .retain(|service, copy| !copy.predates_restore || is_planned(*service));
        }
    }

    pub fn check_restore_mode(&self) {
        let Some(mode) = &self.restore_mode else { return };
        self.require(self.store.is_frozen, "a restored fleet is frozen");
        self.require(
            self.real_copies() == mode.copies,
            "in restore mode no copy is placed, changed or deleted",
        );
        for (service, member) in mode.routed.difference(&self.routed_copies()) {
            let serves = self.clusters[member.as_str()]
                .copies
                .get(service)
                .is_some_and(|copy| copy.serves());
            self.require(
                !serves,
                format_args!("service {service}: in restore mode the copy in {member} stays routed"),
            );
        }
    }

    fn real_copies(&self) -> BTreeMap<CopyKey, Config> {
        let mut copies = BTreeMap::new();
        for (member, cluster) in &self.clusters {
            copies.extend(
                cluster
                    .copies
                    .iter()
                    .map(|(service, copy)| ((*service, member.to_string()), copy.assigned)),
            );
        }
        copies
    }

    fn routed_copies(&self) -> BTreeSet<CopyKey> {
        let mut routed = BTreeSet::new();
        for (service, entry) in self.gateway.entries.iter().enumerate() {
            routed.extend(entry.backends().iter().map(|backend| (service, backend.member.clone())));
        }
        routed
    }
}
