//! Where a pinned cluster goes. It is placed once, and never moved.

use rayfleet_resources::{names::ObjectKey, ray::Requirements};

use crate::{Fleet, Member, Obstacle, Presence, Refusal};

impl Fleet {
    /// A member that is `asked` for takes it with or without room, as its own API server would.
    pub fn pin(&self, key: &ObjectKey, needs: &Requirements, asked: Option<&str>) -> Result<String, Refusal> {
        if self.is_frozen {
            return Err(Refusal::frozen());
        }
        let obstacle = |name: &str, member: &Member| match member.presence {
            _ if member.is_cordoned => Some(Obstacle::Cordoned),
            Presence::Silent { .. } => Some(Obstacle::Silent),
            Presence::Awaited => Some(Obstacle::Awaited),
            Presence::Live if !member.namespaces.allows(&key.namespace) => Some(Obstacle::NamespaceRefused),
            Presence::Live => self.rooms.obstacle(name, &key.as_pinned(), needs).filter(|_| asked.is_none()),
        };
        let members = self.members.iter().filter(|(name, _)| asked.is_none_or(|asked| asked == *name));
        let best = members.map(|(name, member)| (name, obstacle(name, member))).min_by_key(|(name, obstacle)| {
            (obstacle.is_some(), !matches!(obstacle, Some(Obstacle::NoRoom(_))), self.members.load(name))
        });
        match best {
            Some((name, None)) => Ok(name.to_owned()),
            Some((name, Some(obstacle))) => Err(Refusal::of(name, &obstacle)),
            None => Err(Refusal::new("NotEnoughMembers", "there is no such member")),
        }
    }

    /// Keeps its room, so that no copy is promised that too. Nothing lets it go.
    pub fn hold_for_pinned(&mut self, member: &str, key: &ObjectKey, needs: Option<Requirements>) {
        self.promise(member, &key.as_pinned(), needs.map(Into::into));
    }
}
