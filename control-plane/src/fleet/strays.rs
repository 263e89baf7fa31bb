//! Copies that the store does not know, as after a restore. They are never deleted, and stay routed.

use std::collections::BTreeMap;

use rayfleet_proto::{Backend, CopyReport, Position, Route, Tier};
use rayfleet_resources::names::ObjectKey;
use tonic::Status;

use super::{Coordinator, reports::may_report, routes::empty_route, service_key};
use crate::store::{self, Changes, records::SettingsRecord};

/// Of one member's, and of inherited routes.
const MAX_STRAYS: usize = 20_000;

/// What is kept of its report.
#[derive(PartialEq)]
pub struct Stray {
    pub revision: u32,
    pub capacity_percent: u32,
    pub rebuild: u32,
    /// Nothing unless it serves.
    pub backend: Option<Backend>,
}

impl Coordinator {
    pub(super) fn hear_stray(&mut self, name: &str, key: ObjectKey, report: CopyReport) {
        let Some(member) = self.members.get_mut(name) else { return };
        let CopyReport { revision, capacity_percent, rebuild, address, grpc_address, serving, .. } = report;
        let backend = Backend {
            member: name.to_owned(),
            address,
            grpc_address,
            tier: Tier::Standby.into(),
            ..Backend::default()
        };
        member.strays.remove(&key);
        if revision > 0 && member.strays.len() < MAX_STRAYS && key.to_string().len() < 128 {
            member.strays.insert(
                key,
                Stray {
                    revision,
                    capacity_percent,
                    rebuild,
                    backend: Some(backend).filter(|it| serving && !it.address.is_empty()),
                },
            );
        }
        self.note_stray_news();
    }

    /// In an ordinary fleet it costs nothing.
    pub(super) fn note_stray_news(&mut self) {
        self.has_stray_news |= self.review.is_some() || !self.inherited.is_empty() || !self.damaged.is_empty();
    }

    /// A gateway's table from before the restore is the newest word on where traffic went.
    pub async fn inherit_routes(&mut self, position: Position, routes: Vec<Route>) -> Result<(), Status> {
        if self.review.is_none_or(|newest| position <= newest) {
            return Ok(());
        }
        let (mut changes, mut inherited) =
            (self.order(None, "", "RoutesInherited", "from a gateway's table"), BTreeMap::new());
        self.review = Some(position);
        changes.put("fleet", &SettingsRecord::after_restore(position));
        for mut route in routes.into_iter().take(MAX_STRAYS) {
            route.backends.retain(|backend| {
                let ranges = self.members.by_name.get(&backend.member).map_or(&[][..], |it| &it.record.address_ranges);
                [&backend.address, &backend.grpc_address, &backend.wake_address].iter().all(|it| may_report(it, ranges))
            });
            let Some(key) = service_key(route.service.as_ref()) else { continue };
            let planned = self.services.get(&key).map(|service| service.route(&key, &self.view.members));
            let is_known = planned.is_some_and(|planned| planned == route);
            inherited.insert(
                key,
                Some(Route { uncertain: false, ..route }).filter(|it| !is_known && !it.backends.is_empty()),
            );
        }
        Ok(self.store_inherited(changes, inherited).await?)
    }

    pub(super) async fn store_inherited(
        &mut self,
        mut changes: Changes,
        mut routes: BTreeMap<ObjectKey, Option<Route>>,
    ) -> Result<(), store::Error> {
        routes.retain(|key, route| self.inherited.get(key) != route.as_ref());
        for (key, route) in &routes {
            self.inherited.remove(key);
            self.inherited.extend(route.clone().map(|route| (key.clone(), route)));
            match route {
                Some(route) => changes.put(key, route),
                None => changes.delete::<Route>(key),
            }
        }
        self.writer.commit(changes).await?;
        if !routes.is_empty() {
            // Any planned route may have lost a host to these, or have got one back.
            self.post_routes(routes.into_keys().chain(self.services.keys().cloned()).collect());
        }
        Ok(())
    }

    /// Adds the copies that only their members have told of, and drops those that are gone or that a plan now routes.
    pub(super) async fn tend_inherited(&mut self) -> Result<(), store::Error> {
        let is_in_doubt = |key: &ObjectKey| self.review.is_some() || self.damaged.contains_key(key);
        let mut routes = self.inherited.clone();
        for (key, route) in &mut routes {
            route.backends.retain(|backend| {
                let copy = self.services.get(key).and_then(|service| service.plan.copies.get(&backend.member));
                let member = self.members.by_name.get(&backend.member).filter(|member| member.has_reported);
                match copy {
                    Some(copy) => is_in_doubt(key) || (copy.route().is_none() && copy.sleeper().is_none()),
                    None => member.is_none_or(|member| member.strays.contains_key(key)),
                }
            });
        }
        for (key, stray) in
            self.members.by_name.values().flat_map(|member| &member.strays).filter(|(key, _)| is_in_doubt(key))
        {
            let Some(backend) = stray.backend.as_ref().filter(|_| routes.len() < MAX_STRAYS) else { continue };
            let route = routes.entry(key.clone()).or_insert_with(|| match self.services.get(key) {
                Some(service) => service.route(key, &self.view.members),
                None => empty_route(key, &Default::default(), &Default::default()),
            });
            if route.backends.iter().all(|known| known.member != backend.member) {
                route.backends.push(backend.clone());
            }
        }
        let routes = routes.into_iter().map(|(key, route)| (key, Some(route).filter(|it| !it.backends.is_empty())));
        self.store_inherited(Changes::default(), routes.collect()).await
    }
}
