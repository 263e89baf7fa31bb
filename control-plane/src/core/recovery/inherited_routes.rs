//! Keeps the copies routed that the store does not know.

use std::{collections::BTreeMap, mem};

use rayfleet_proto::{Backend, Position, Route};
use rayfleet_resources::{fleet::Access, names::ObjectKey};

use super::{Mode, add_backend, is_kept_from_traffic};
use crate::{
    convert::service_key,
    core::{
        FleetData,
        services::may_report,
        step::{Step, Subject},
    },
    error::{Error, Result},
    reasons::Action,
    traffic::default_route,
};

const MAX_ROUTES: usize = 100_000;

/// A gateway's table from before the restore is the newest record of where traffic went.
pub fn inherit_routes(data: &mut FleetData, position: Position, routes: Vec<Route>, step: &mut Step) {
    if data.recovery.mode.position().is_none_or(|newest| position <= newest) {
        return;
    }
    step.record(Subject::Fleet, Action::RoutesInherited);
    data.recovery.mode = Mode::Restore(position);
    data.store_settings(step);
    let mut inherited = BTreeMap::new();
    for mut route in routes.into_iter().take(MAX_ROUTES) {
        let Some(key) = service_key(route.service.as_ref()) else {
            continue;
        };
        route.backends.retain(|backend| has_allowed_addresses(data, backend));
        let is_planned = data
            .services
            .get(&key)
            .is_some_and(|it| it.route(&key, &data.fleet.members) == route);
        let is_needed = !is_planned && !route.backends.is_empty();
        inherited.insert(
            key,
            is_needed.then_some(Route {
                uncertain: false,
                ..route
            }),
        );
    }
    set_inherited_routes(data, inherited, step);
}

/// A service that has come to need a key since the backup would be open to anyone once its stored spec counts again.
pub fn check_nothing_opens(data: &FleetData) -> Result<()> {
    let mut opening = data.services.iter().filter(|(key, service)| {
        let needs_key = data.recovery.inherited.get(key).is_some_and(|route| route.needs_key)
            || service.observations.reports.values().any(|copy| copy.needs_key);
        needs_key && service.record.spec.traffic.access != Access::Key
    });
    let Some((first, _)) = opening.next() else {
        return Ok(());
    };
    let others = match opening.count() {
        0 => String::new(),
        count => format!(", and so do {count} other services"),
    };
    Err(Error::Precondition(format!(
        "{first} needs a client key now but not in the restored store{others}. Apply it with `traffic.access: Key` \
         first. You can open it again after `rayfleet unfreeze`"
    )))
}

fn has_allowed_addresses(data: &FleetData, backend: &Backend) -> bool {
    let ranges = data
        .members
        .get(&backend.member)
        .map_or(&[][..], |member| &member.record.address_ranges);
    [
        &backend.address,
        &backend.grpc_address,
        &backend.next_address,
        &backend.wake_address,
    ]
    .iter()
    .all(|address| may_report(address, ranges))
}

/// `None` removes a route.
pub fn set_inherited_routes(data: &mut FleetData, mut routes: BTreeMap<ObjectKey, Option<Route>>, step: &mut Step) {
    routes.retain(|key, route| data.recovery.inherited.get(key) != route.as_ref());
    if routes.is_empty() {
        return;
    }
    // Any planned route may have lost a host to these, or have got one back.
    step.outdated_routes
        .extend(routes.keys().chain(data.services.keys()).cloned());
    for (key, route) in routes {
        match &route {
            Some(route) => step.put(&key, route),
            None => step.delete::<Route>(&key),
        }
        data.recovery.set_inherited(key, route);
    }
}

/// Adds the copies that only their members have told of, and drops those that are gone or that a plan now routes.
pub fn sync_inherited_routes(data: &mut FleetData, step: &mut Step) {
    if !mem::take(&mut data.recovery.are_routes_outdated) {
        return;
    }
    let mut routes = BTreeMap::new();
    for (key, route) in &data.recovery.inherited {
        let mut route = route.clone();
        route.backends.retain(|backend| is_still_needed(data, key, backend));
        routes.insert(key.clone(), route);
    }
    for (key, copy) in data.members.iter().flat_map(|(_, member)| member.unmanaged.iter()) {
        if let Some(backend) = &copy.backend
            && data.recovery.is_in_doubt(key)
            && routes.len() < MAX_ROUTES
        {
            let route = routes
                .entry(key.clone())
                .or_insert_with(|| match data.services.get(key) {
                    Some(service) => service.route(key, &data.fleet.members),
                    None => default_route(key),
                });
            route.needs_key |= copy.needs_key;
            add_backend(route, backend);
        }
    }
    let routes = routes
        .into_iter()
        .map(|(key, route)| (key, (!route.backends.is_empty()).then_some(route)));
    set_inherited_routes(data, routes.collect(), step);
}

fn is_still_needed(data: &FleetData, key: &ObjectKey, backend: &Backend) -> bool {
    let planned = data
        .services
        .get(key)
        .and_then(|service| service.plan.copies.get(backend.member.as_str()));
    match (planned, data.members.get(&backend.member)) {
        (Some(_), _) if data.recovery.is_in_doubt(key) => true,
        (Some(copy), _) => copy.route().is_none() && copy.warm_standby().is_none() && !is_kept_from_traffic(copy),
        (None, Some(member)) if member.has_reported => member.unmanaged.get(key).is_some(),
        (None, _) => true,
    }
}
