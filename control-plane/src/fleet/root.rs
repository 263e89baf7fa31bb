//! Changes to the fleet's CA and its epoch. Each ends the term, so that everything starts anew from the store.

use rayfleet_planner::Time;
use rayfleet_proto::Position;
use tonic::Status;

use super::Coordinator;
use crate::store::{
    self, Changes,
    records::{AuthorityRecord, OutgoingAuthority, SettingsRecord},
};

impl Coordinator {
    async fn store_root(&mut self, mut changes: Changes) -> Result<(), store::Error> {
        changes.put("", &self.root);
        self.has_ended = true;
        self.writer.commit(changes).await
    }

    pub async fn rotate_authority(&mut self, authority: AuthorityRecord, until: Time) -> Result<(), Status> {
        if self.root.outgoing.is_some() {
            return Err(Status::failed_precondition("the overlap of the last rotation has not ended"));
        }
        let authority = std::mem::replace(&mut self.root.authority, authority);
        self.root.outgoing = Some(OutgoingAuthority { authority, until });
        let changes = self.order(None, "", "AuthorityRotated", "both CAs are trusted until the overlap ends");
        Ok(self.store_root(changes).await?)
    }

    pub(super) async fn check_overlap(&mut self, now: Time) -> Result<(), store::Error> {
        if self.root.outgoing.take_if(|outgoing| outgoing.until <= now).is_none() {
            return Ok(());
        }
        let changes = self.order(None, "", "AuthorityRetired", "the old CA is no longer trusted");
        self.store_root(changes).await
    }

    /// A peer that has obeyed more than this store has ever said shows that the store was set back. A member is
    /// believed about that only after a restore, since it could otherwise freeze the whole fleet.
    pub(super) async fn check_position(&mut self, theirs: Position, member: Option<&str>) -> Result<(), Status> {
        let ours = Position { epoch: self.root.epoch, generation: self.writer.latest_revision() };
        let known = member.and_then(|name| Some((name, &mut self.members.get_mut(name)?.record)));
        let was_ahead = known.as_ref().is_some_and(|(_, record)| record.ahead_in == Some(ours.epoch));
        if theirs <= ours && !was_ahead {
            return Ok(());
        }
        if let Some((name, record)) = known.filter(|_| !was_ahead) {
            record.ahead_in = Some(ours.epoch);
            let record = record.clone();
            let mut changes = self.order(None, name, "MemberAhead", "it is refused until the store has been restored");
            changes.put(name, &record);
            self.writer.commit(changes).await?;
        }
        let refusal = Status::failed_precondition("the control plane's store is older than what this has been told");
        // Epochs are seconds since 1970, so an honest one is far below this.
        if (member.is_none() || self.review.is_some()) && theirs.epoch < u64::MAX / 2 {
            let mut changes =
                self.order(None, "", "StoreSetBack", "a peer is ahead of the store, so the fleet is frozen");
            changes.put("fleet", &SettingsRecord::after_restore(self.review.unwrap_or(ours)));
            self.root.start_epoch_above(theirs.epoch);
            self.store_root(changes).await?;
        }
        Err(refusal)
    }
}
