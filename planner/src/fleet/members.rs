//! The members of the fleet, indexed so that planning one service need not look at all of them.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use rayfleet_resources::{
    fleet::{COST_LABEL, parse_cost},
    names::MemberName,
    namespaces::NamespacePolicy,
};
use rpds::{RedBlackTreeMapSync, RedBlackTreeSetSync};

use crate::Time;

/// Members whose last heartbeats are at most this far apart went silent together.
const SILENT_TOGETHER_WITHIN: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    /// The member's heartbeats arrive.
    Live,
    /// The member has not had time to connect yet, so its silence means nothing.
    Awaited,
    /// `since` is the member's last heartbeat.
    Silent { since: Time },
}

#[derive(Clone, Debug)]
pub struct Member {
    pub labels: BTreeMap<String, String>,
    pub presence: Presence,
    /// The member gets no new copy.
    pub is_cordoned: bool,
    /// The member's copies move away, too.
    pub is_draining: bool,
    pub namespaces: NamespacePolicy,
}

/// Every member of the fleet, by name. A failure simulation works on a clone, which is why these are persistent maps.
#[derive(Clone, Debug, Default)]
pub struct Members {
    by_name: RedBlackTreeMapSync<MemberName, Entry>,
    by_expense: RedBlackTreeSetSync<(Expense, MemberName)>,
    /// The silent members, by their last heartbeat.
    silent: RedBlackTreeSetSync<(Time, MemberName)>,
    live: usize,
    /// How many members have each label, by its key and value.
    label_counts: RedBlackTreeMapSync<(String, String), usize>,
}

#[derive(Clone, Debug)]
struct Entry {
    member: Arc<Member>,
    expense: Expense,
}

/// What speaks against one more copy in a member. Lower is better, and the first field that differs decides.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Expense {
    /// From the member's cost label.
    cost: u64,
    /// The copies that the member has, and those that wait for its agent.
    load: usize,
}

impl Members {
    pub fn insert(&mut self, name: MemberName, member: Member) {
        let cost = member.labels.get(COST_LABEL).and_then(|text| parse_cost(text).ok());
        let expense = Expense {
            cost: cost.unwrap_or(0),
            ..self.expense(&name)
        };
        self.remove(&name);
        if let Presence::Silent { since } = member.presence {
            self.silent.insert_mut((since, name.clone()));
        }
        self.live += usize::from(member.presence == Presence::Live);
        self.count_labels(&member, 1);
        self.by_expense.insert_mut((expense, name.clone()));
        self.by_name.insert_mut(
            name,
            Entry {
                member: member.into(),
                expense,
            },
        );
    }

    pub fn remove(&mut self, name: &str) {
        let Some((name, entry)) = self.by_name.get_key_value(name) else {
            return;
        };
        let (name, Entry { member, expense }) = (name.clone(), entry.clone());
        self.by_name.remove_mut(&name);
        if let Presence::Silent { since } = member.presence {
            self.silent.remove_mut(&(since, name.clone()));
        }
        self.live -= usize::from(member.presence == Presence::Live);
        self.count_labels(&member, -1);
        self.by_expense.remove_mut(&(expense, name));
    }

    fn count_labels(&mut self, member: &Member, change: isize) {
        for (key, value) in &member.labels {
            let label = (key.clone(), value.clone());
            match self.count_with_label(key, value).saturating_add_signed(change) {
                0 => drop(self.label_counts.remove_mut(&label)),
                count => self.label_counts.insert_mut(label, count),
            }
        }
    }

    pub(crate) fn count_with_label(&self, key: &str, value: &str) -> usize {
        let count = self.label_counts.get(&(key.to_owned(), value.to_owned()));
        count.copied().unwrap_or(0)
    }

    pub(crate) fn count(&self) -> usize {
        self.by_name.size()
    }

    pub fn get(&self, name: &str) -> Option<&Member> {
        self.by_name.get(name).map(|entry| &*entry.member)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&MemberName, &Member)> {
        self.by_name.iter().map(|(name, entry)| (name, &*entry.member))
    }

    /// Whether over half went silent together, so that the control plane may be the one that is cut off. Members
    /// that had been gone for a while before count neither way.
    pub fn mostly_silent(&self) -> bool {
        let Some((latest, _)) = self.silent.last() else {
            return false;
        };
        let long_gone = self
            .silent
            .iter()
            .take_while(|(since, _)| *since + SILENT_TOGETHER_WITHIN < *latest)
            .count();
        (self.silent.size() - long_gone) * 2 > self.by_name.size() - long_gone
    }

    /// The fleet's own copy of a name. `None` if there is no such member.
    pub(crate) fn name(&self, name: &str) -> Option<&MemberName> {
        self.by_name.get_key_value(name).map(|(name, _)| name)
    }

    pub(crate) fn expense(&self, name: &str) -> Expense {
        self.by_name.get(name).map(|entry| entry.expense).unwrap_or_default()
    }

    pub(crate) fn has_live(&self) -> bool {
        self.live > 0
    }

    /// Every member, by its expense and then by name.
    pub(crate) fn by_expense(&self) -> impl Iterator<Item = (&MemberName, Expense)> {
        self.by_expense.iter().map(|(expense, name)| (name, *expense))
    }

    pub(crate) fn add_load(&mut self, name: &MemberName, more: isize) {
        let Some(entry) = self.by_name.get_mut(name) else {
            return;
        };
        self.by_expense.remove_mut(&(entry.expense, name.clone()));
        entry.expense.load = entry.expense.load.saturating_add_signed(more);
        self.by_expense.insert_mut((entry.expense, name.clone()));
    }
}
