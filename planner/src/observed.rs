//! What agents and probers report. None of it is stored.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use crate::Time;

const TOGETHER: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    /// Its heartbeats arrive.
    Live,
    /// It has not had time to connect yet, so its silence means nothing.
    Awaited,
    /// `since` is its last heartbeat.
    Silent { since: Time },
}

#[derive(Clone, Debug)]
pub struct Member {
    pub labels: BTreeMap<String, String>,
    pub presence: Presence,
}

/// Every member of the fleet, by name.
#[derive(Clone, Debug, Default)]
pub struct Members {
    by_name: BTreeMap<String, Member>,
    /// When each silent member was last heard.
    silences: BTreeSet<(Time, String)>,
}

impl Members {
    pub fn insert(&mut self, name: &str, member: Member) {
        let silence = |member: &Member| match member.presence {
            Presence::Silent { since } => Some((since, name.to_owned())),
            _ => None,
        };
        let new = silence(&member);
        if let Some(old) = self.by_name.insert(name.to_owned(), member).as_ref().and_then(silence) {
            self.silences.remove(&old);
        }
        self.silences.extend(new);
    }

    pub fn get(&self, name: &str) -> Option<&Member> {
        self.by_name.get(name)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &Member)> {
        self.by_name.iter().map(|(name, member)| (name.as_str(), member))
    }

    /// Over half went silent together, so the control plane may be the one that is cut off. Members that had been
    /// gone for a while before count neither way.
    pub fn mostly_silent(&self) -> bool {
        let Some((latest, _)) = self.silences.last() else { return false };
        let long_gone = self.silences.iter().take_while(|(since, _)| *since + TOGETHER < *latest).count();
        (self.silences.len() - long_gone) * 2 > self.by_name.len() - long_gone
    }
}

/// What is known about one service.
#[derive(Clone, Debug, Default)]
pub struct Observed {
    /// By member.
    pub copies: BTreeMap<String, ObservedCopy>,
    /// Every known gateway routes by the previous plan.
    pub route_acknowledged: bool,
}

#[derive(Clone, Debug, Default)]
pub struct ObservedCopy {
    pub report: Option<Report>,
    /// One from each live prober of the copy's planned address.
    pub probes: Vec<Probe>,
    /// It is to get no traffic, but a gateway still has requests in flight on it.
    pub has_requests: bool,
}

/// An agent's latest word on its copy.
#[derive(Clone, Debug, Default)]
pub struct Report {
    pub gone: bool,
    pub revision: u32,
    pub capacity_percent: u32,
    /// Ray runs exactly that revision at that capacity.
    pub settled: bool,
    pub serving: bool,
    /// Something went wrong that waiting will not mend, as opposed to a slow start.
    pub failed: bool,
    pub address: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Probe {
    pub by_gateway: bool,
    /// Nothing while the prober cannot tell yet.
    pub answers: Option<bool>,
    pub ever_answered: bool,
}
