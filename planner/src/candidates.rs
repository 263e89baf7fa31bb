//! Which member a new copy goes to, and why not to the others.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use rayfleet_resources::ray::{Dependency, Requirements};

use crate::{Obstacle, Presence, Refusal, Role, pass::Pass};

/// Dependencies are checked ahead in this many members that could take the next copy.
const SHORTLIST: usize = 2;
/// A refusal names this many members, and counts the rest.
const NAMED_IN_REFUSAL: usize = 3;

impl<'a> Pass<'a> {
    pub fn needs(&self, member: &str, revision: u32) -> Result<Arc<Requirements>, Obstacle> {
        let member = self.fleet.members.get(member).ok_or(Obstacle::Silent)?;
        self.desired.catalog.needs(revision, &member.labels).map_err(Obstacle::OverrideInvalid)
    }

    /// The members without a copy, best first: by `prefer`, then by spread, then the least busy. It is lazy, since in
    /// a large fleet one of the first few will do.
    pub fn free_members(&self) -> impl Iterator<Item = &'a str> {
        let (members, placement) = (&self.fleet.members, &self.desired.spec.placement);
        let domain = move |name| members.get(name).and_then(|member| member.labels.get(&placement.spread_by));
        let neighbours = move |name| {
            domain(name).map_or(0, |home| self.count(|slot| slot.counts() && domain(slot.member) == Some(home)))
        };
        let preferred = placement.prefer.iter().enumerate().filter_map(move |(place, name)| {
            (members.get(name).is_some() && self.preference(name) == place).then_some(name.as_str())
        });
        // Others are placed while it waits for a member's word, and it must not start anew each time.
        let awaited = self
            .fleet
            .queue
            .get(self.desired.key)
            .map(|(name, _)| name.as_str())
            .filter(|it| members.get(it).is_some());
        let others = (0..=self.slots.len()).flat_map(move |count| {
            let by_load =
                awaited.into_iter().chain(members.least_busy_first().filter(move |name| Some(*name) != awaited));
            by_load.filter(move |name| self.preference(name) == usize::MAX && neighbours(name) == count)
        });
        preferred.chain(others).filter(|name| self.find(name).is_none())
    }

    /// To a new copy.
    pub fn obstacle(&self, name: &str, revision: u32) -> Option<Obstacle> {
        let Some(member) = self.fleet.members.get(name) else { return Some(Obstacle::Silent) };
        let needs = match member.presence {
            _ if !self.desired.spec.placement.member_selector.matches(&member.labels) => Err(Obstacle::NotSelected),
            _ if member.is_cordoned || member.is_draining => Err(Obstacle::Cordoned),
            _ if !member.namespaces.allows(&self.desired.key.namespace) => Err(Obstacle::NamespaceRefused),
            _ if self.avoided.get(name).is_some_and(|until| *until > self.timers.now) => Err(Obstacle::Avoided),
            Presence::Silent { .. } => Err(Obstacle::Silent),
            Presence::Awaited => Err(Obstacle::Awaited),
            Presence::Live => self.needs(name, revision),
        };
        let Ok(needs) = needs else { return needs.err() };
        let (rooms, key) = (&self.fleet.rooms, self.desired.key);
        // An autoscaled group may start with no pod, but a member that could never run one is of no use.
        let least = self.model().filter(|_| needs.is_autoscaled).map(|model| rooms.grown(&needs, model, key, 1));
        let is_queued = || self.fleet.is_awaited_above(name, self.desired.spec.placement.priority);
        (rooms.obstacle(name, key, least.as_ref().unwrap_or(&needs)))
            .or_else(|| self.lacks(name, &needs))
            .or_else(|| is_queued().then_some(Obstacle::Queued))
    }

    /// The member of the copy whose size a new one is likely to reach.
    pub fn model(&self) -> Option<&'a str> {
        self.slots
            .iter()
            .map(|slot| slot.member)
            .max_by_key(|member| self.fleet.rooms.pods_of(member, self.desired.key))
    }

    fn has_room_to_grow(&self, member: &str, revision: u32) -> bool {
        let needs = self.needs(member, revision).ok().filter(|needs| needs.is_autoscaled);
        let obstacle = |(needs, model): (Arc<Requirements>, _)| {
            self.fleet.rooms.obstacle_to_growth(member, model, self.desired.key, &needs)
        };
        needs.zip(self.model()).and_then(obstacle).is_none()
    }

    pub fn lacks(&self, member: &str, needs: &Requirements) -> Option<Obstacle> {
        let found = |dependency| self.observed.dependencies.get(member)?.get(dependency).copied();
        let missing: Vec<_> = needs.dependencies.iter().filter(|it| found(it) == Some(false)).collect();
        if !missing.is_empty() {
            return Some(Obstacle::Missing(missing.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")));
        }
        needs.dependencies.iter().any(|it| found(it).is_none()).then_some(Obstacle::Unchecked)
    }

    /// Placements last, so a better member whose word is on its way is waited for.
    pub fn destination(&self, revision: u32) -> Result<&'a str, Refusal> {
        if self.fleet.is_frozen {
            return Err(Refusal::frozen());
        }
        let (mut refusals, mut tight) = (Vec::new(), None);
        for member in self.free_members() {
            match self.obstacle(member, revision) {
                None if self.has_room_to_grow(member, revision) => return Ok(member),
                None => tight = tight.or(Some(member)),
                Some(obstacle) if obstacle.is_passing() => return Err(Refusal::of(member, &obstacle)),
                Some(Obstacle::NotSelected) => {}
                Some(obstacle) => refusals
                    .push((matches!(obstacle, Obstacle::Silent | Obstacle::Cordoned), Refusal::of(member, &obstacle))),
            }
        }
        // Part of the replicas are better than none.
        if let Some(member) = tight {
            return Ok(member);
        }
        refusals.sort_by_key(|(is_unavailable, _)| *is_unavailable);
        let mut named: Vec<_> = refusals.iter().take(NAMED_IN_REFUSAL).map(|(_, it)| it.message.clone()).collect();
        named.extend((refusals.len() > named.len()).then(|| format!("and {} more", refusals.len() - NAMED_IN_REFUSAL)));
        Err(match refusals.first() {
            None => Refusal::new("NotEnoughMembers", "no other member matches memberSelector"),
            Some((true, _)) => Refusal::new("NotEnoughMembers", named.join("; ")),
            Some((false, first)) => Refusal::new(first.reason, named.join("; ")),
        })
    }

    /// For a copy that takes another's place. It runs the last good revision, unless only the newest can run anywhere.
    pub fn replacement(&self) -> Result<(&'a str, u32), Refusal> {
        let (safe, target) = (self.safe_revision(), self.target_revision());
        self.destination(safe).map(|member| (member, safe)).or_else(|refusal| match refusal.awaited {
            None if target != safe && !self.has_failed() => self.destination(target).map(|member| (member, target)),
            _ => Err(refusal),
        })
    }

    /// The member whose word a new copy waits for.
    pub fn awaited(&self) -> Option<&str> {
        self.unplaced.iter().chain(&self.stalled).find_map(|refusal| refusal.awaited.as_deref())
    }

    /// In the members that have a copy, and in those where the next would go.
    pub fn checks(&self) -> BTreeMap<String, BTreeSet<Dependency>> {
        let mut checks = BTreeMap::<_, BTreeSet<_>>::new();
        let mut check = |member: &str, revision| {
            for needs in self.needs(member, revision).iter().filter(|needs| !needs.dependencies.is_empty()) {
                checks.entry(member.to_owned()).or_default().extend(needs.dependencies.iter().cloned());
            }
        };
        let revisions = BTreeSet::from([self.safe_revision(), self.target_revision()]);
        for slot in self.slots.iter().filter(|slot| slot.copy.role != Role::Draining) {
            revisions.iter().chain([&slot.copy.revision]).for_each(|revision| check(slot.member, *revision));
        }
        for &revision in
            revisions.iter().filter(|it| !self.desired.deleting && self.desired.catalog.may_name_objects(**it))
        {
            let hopeful = (self.free_members()).filter(|it| {
                matches!(self.obstacle(it, revision), None | Some(Obstacle::Unchecked | Obstacle::Queued))
            });
            // At a start, every service would otherwise look through the whole fleet in vain.
            let wanted = if self.fleet.members.has_live() { SHORTLIST } else { 0 };
            hopeful.take(wanted).for_each(|member| check(member, revision));
            // What is known to be missing stays known, or a rehearsal would ask for it again and again.
            for (member, found) in &self.observed.dependencies {
                let could_take_it = || {
                    let obstacle = self.obstacle(member, revision);
                    matches!(obstacle, None | Some(Obstacle::Unchecked | Obstacle::Queued | Obstacle::Missing(_)))
                };
                if found.values().any(|is_there| !is_there) && self.find(member).is_none() && could_take_it() {
                    check(member, revision);
                }
            }
            // Other services may fill the shortlist's members first.
            if let Some(Ok(member) | Err(Refusal { awaited: Some(member), .. })) = &self.observed.rehearsed {
                check(member, revision);
            }
            self.awaited().into_iter().for_each(|member| check(member, revision));
        }
        checks
    }
}
