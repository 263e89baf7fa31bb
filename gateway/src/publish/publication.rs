//! One service's objects: which are due to be written, and which members may still get its traffic.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use tokio::time::Instant;

use super::objects::{Kind, Object};

/// Every object is written again about this often, which undoes edits.
const RESYNC: Duration = Duration::from_secs(300);
/// An object that is not in force is asked after at a quarter of its age, within these bounds.
const SHORTEST_POLL: Duration = Duration::from_millis(250);
const LONGEST_POLL: Duration = Duration::from_secs(10);

pub struct Entry {
    pub object: Object,
    changed: Instant,
    due: Instant,
    /// When its controller was seen to have taken it up.
    taken_up: Option<Instant>,
    /// Kubernetes has it, or has refused it for good.
    pub is_written: bool,
}

#[derive(Default)]
pub struct Publication {
    pub entries: Vec<Entry>,
    /// The members to which the objects lead.
    leads_to: BTreeSet<String>,
    /// The members to which earlier objects led, each with the time when its requests have ended, once that is known.
    former: BTreeMap<String, Option<Instant>>,
    /// Some objects are no longer wanted, and may still exist.
    pub has_leftovers: bool,
}

impl Entry {
    pub fn is_due(&self, now: Instant) -> bool {
        self.due <= now
    }

    pub fn record(&mut self, is_written: bool, is_taken_up: bool, now: Instant) {
        self.is_written |= is_written;
        if is_written {
            self.taken_up = is_taken_up.then(|| self.taken_up.unwrap_or(now));
        }
        let pause = match self.taken_up {
            Some(_) if is_written => RESYNC.mul_f64(rand::random_range(0.5..1.5)),
            _ => ((now - self.changed) / 4).clamp(SHORTEST_POLL, LONGEST_POLL),
        };
        self.due = now + pause;
    }
}

impl Publication {
    /// For a service of the saved table, whose objects are not known and may lead to any of its members.
    pub fn after_restart(members: BTreeSet<String>) -> Self {
        Self {
            leads_to: members,
            ..Self::default()
        }
    }

    pub fn set(&mut self, objects: Vec<Object>, leads_to: BTreeSet<String>, now: Instant) {
        let mut before = std::mem::take(&mut self.entries);
        for object in objects {
            let same_name = before
                .iter()
                .position(|it| (it.object.kind, &it.object.name) == (object.kind, &object.name));
            let unchanged = same_name
                .map(|index| before.swap_remove(index))
                .filter(|it| it.object == object);
            self.entries.push(unchanged.unwrap_or(Entry {
                object,
                changed: now,
                due: now,
                taken_up: None,
                is_written: false,
            }));
        }
        self.has_leftovers |= !before.is_empty();
        let left = std::mem::replace(&mut self.leads_to, leads_to);
        self.former.extend(left.into_iter().map(|member| (member, None)));
        self.former.retain(|member, _| !self.leads_to.contains(member));
    }

    pub fn is_taken_up(&self) -> bool {
        self.entries.iter().all(|entry| entry.taken_up.is_some())
    }

    pub fn has(&self, kind: Kind, name: &str) -> bool {
        self.entries
            .iter()
            .any(|it| it.object.kind == kind && it.object.name == name)
    }

    /// `linger` is how long requests go on after the objects have been taken up.
    pub fn forget_drained(&mut self, linger: Duration, now: Instant) {
        let is_taken_up = self.is_taken_up();
        self.former.retain(|_, ends| {
            if is_taken_up {
                ends.get_or_insert(now + linger);
            }
            ends.is_none_or(|ends| now < ends)
        });
    }

    /// The members that may have requests.
    pub fn members_in_use(&self) -> impl Iterator<Item = &String> {
        self.leads_to.iter().chain(self.former.keys())
    }

    pub fn is_over(&self) -> bool {
        self.entries.is_empty() && !self.has_leftovers && self.members_in_use().next().is_none()
    }
}
