//! What the control plane does when its store may be behind the fleet: after a restore, or with damaged records.
//! Copies that the store does not know are never deleted, and stay routed.

mod catch_up;
mod inherited_routes;
mod restore;
mod unmanaged;

use std::collections::{BTreeMap, BTreeSet};

use rayfleet_planner::{Plan, PlannedCopy};
use rayfleet_proto::{Backend, Position, Route, Tier};
use rayfleet_resources::names::{MemberName, ObjectKey};
use rpds::{RedBlackTreeMapSync, RedBlackTreeSetSync};

pub use self::restore::restore;
pub(super) use self::{
    catch_up::{catch_up_all, caught_up, highest_reported_revision, restart_drains, store_caught_up},
    inherited_routes::{check_nothing_opens, inherit_routes, set_inherited_routes, sync_inherited_routes},
    unmanaged::UnmanagedCopies,
};
use super::services::Services;
use crate::{convert::service_key, store::records::SettingsRecord, traffic::default_route};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    Normal,
    /// From a restore until the fleet is unfrozen. Agents are told nothing, and gateways keep the routes that they had.
    /// The position is that of the newest routes that are known from before.
    Restore(Position),
}

impl Mode {
    pub fn position(self) -> Option<Position> {
        match self {
            Self::Normal => None,
            Self::Restore(position) => Some(position),
        }
    }
}

#[derive(Clone)]
pub struct Recovery {
    pub mode: Mode,
    /// The routes that lead to copies which no plan knows.
    pub inherited: RedBlackTreeMapSync<ObjectKey, Route>,
    /// Their hosts, each with its service.
    inherited_hosts: RedBlackTreeSetSync<(String, ObjectKey)>,
    /// The services whose records cannot be read, with the cause. Nothing is done about their copies.
    pub damaged: RedBlackTreeMapSync<ObjectKey, String>,
    pub unreadable_members: BTreeSet<MemberName>,
    are_routes_outdated: bool,
}

impl Recovery {
    pub(super) fn new(settings: &SettingsRecord, inherited: BTreeMap<String, Route>) -> Self {
        let mut recovery = Self {
            mode: settings.restore_mode.map_or(Mode::Normal, Mode::Restore),
            inherited: RedBlackTreeMapSync::default(),
            inherited_hosts: RedBlackTreeSetSync::default(),
            damaged: RedBlackTreeMapSync::default(),
            unreadable_members: BTreeSet::new(),
            are_routes_outdated: false,
        };
        for route in inherited.into_values() {
            if let Some(key) = service_key(route.service.as_ref()) {
                recovery.set_inherited(key, Some(route));
            }
        }
        recovery
    }

    fn set_inherited(&mut self, key: ObjectKey, route: Option<Route>) {
        for host in self.inherited.get(&key).iter().flat_map(|before| &before.hosts) {
            self.inherited_hosts.remove_mut(&(host.clone(), key.clone()));
        }
        for host in route.iter().flat_map(|route| &route.hosts) {
            self.inherited_hosts.insert_mut((host.clone(), key.clone()));
        }
        match route {
            Some(route) => self.inherited.insert_mut(key, route),
            None => drop(self.inherited.remove_mut(&key)),
        }
    }

    fn inherited_at<'a>(&'a self, host: &'a str) -> impl Iterator<Item = (&'a ObjectKey, &'a Route)> {
        let from_host = self.inherited_hosts.range((host.to_owned(), ObjectKey::new("", ""))..);
        let at_host = from_host.take_while(move |(other, _)| other == host);
        at_host.filter_map(|(_, key)| self.inherited.get_key_value(key))
    }

    pub fn is_restoring(&self) -> bool {
        self.mode != Mode::Normal
    }

    /// Whether the members may know more of this service than the store does.
    pub(super) fn is_in_doubt(&self, key: &ObjectKey) -> bool {
        self.is_restoring() || self.damaged.contains_key(key)
    }

    /// A member whose record is unreadable would seem to have been removed, and would have its copy replaced.
    pub(super) fn require_readable_members(&self, plan: &Plan) -> Result<(), String> {
        match plan
            .copies
            .keys()
            .find(|member| self.unreadable_members.contains(*member))
        {
            Some(member) => Err(format!(
                "the store's record of {member} is damaged: let that member join again, or remove it"
            )),
            None => Ok(()),
        }
    }

    /// Has the inherited routes compared with the plans and the reports again. In an ordinary fleet this does nothing.
    pub(super) fn mark_routes_outdated(&mut self) {
        self.are_routes_outdated |= self.is_restoring() || !self.inherited.is_empty() || !self.damaged.is_empty();
    }

    pub(super) fn are_routes_outdated(&self) -> bool {
        self.are_routes_outdated
    }

    /// The route that gateways get, given the service's `planned` one. In an ordinary fleet they are the same.
    pub(super) fn amend_route(&self, key: &ObjectKey, planned: Option<Route>, services: &Services) -> Option<Route> {
        let inherited = self.inherited.get(key);
        if self.damaged.contains_key(key) {
            return Some(Route {
                uncertain: true,
                ..inherited.cloned().unwrap_or_else(|| default_route(key))
            });
        }
        if let Some(inherited) = inherited
            && (planned.is_none() || self.is_restoring())
        {
            return Some(Route {
                needs_key: inherited.needs_key || planned.is_some_and(|planned| planned.needs_key),
                ..inherited.clone()
            });
        }
        let mut route = planned?;
        let is_taken = |host: &&String| {
            self.inherited_at(host).any(|(other, theirs)| {
                let is_newer = other != key && (self.is_restoring() || services.get(other).is_none());
                is_newer && !route.can_share_host_with(theirs)
            })
        };
        if !self.inherited.is_empty() {
            route.hosts = route.hosts.iter().filter(|host| !is_taken(host)).cloned().collect();
        }
        let plan = services.get(key).map(|service| &service.plan);
        for backend in inherited.iter().flat_map(|route| &route.backends) {
            if plan
                .and_then(|plan| plan.copies.get(backend.member.as_str()))
                .is_some_and(|copy| is_kept_from_traffic(copy))
            {
                continue;
            }
            add_backend(
                &mut route,
                &Backend {
                    tier: backend.tier().max(Tier::Standby).into(),
                    ..backend.clone()
                },
            );
        }
        Some(route)
    }
}

/// Whether the plan wants no requests on the copy, so that an inherited route must not lead there either.
fn is_kept_from_traffic(copy: &PlannedCopy) -> bool {
    copy.is_draining() || copy.capacity_percent == 0
}

/// Does nothing if the route has a backend in that member already.
fn add_backend(route: &mut Route, backend: &Backend) {
    if route.backends.iter().all(|known| known.member != backend.member) {
        route.backends.push(backend.clone());
    }
}
