//! A service's Serve applications, each of which is judged and routed by itself.

use std::sync::Arc;

use parking_lot::Mutex;
use rayfleet_proto as proto;

use crate::{
    message::{ForwardedRequest, RequestKind},
    outlier::{OutlierDetector, Standing},
};

pub type SharedDetector = Arc<Mutex<OutlierDetector>>;

#[derive(Default)]
pub struct Application {
    name: String,
    route_prefix: String,
    /// The members whose copy cannot answer its requests.
    down_in: Vec<String>,
    /// It outlives a change of the route.
    pub outliers: SharedDetector,
}

impl Application {
    pub fn is_down_in(&self, member: &str) -> bool {
        self.down_in.iter().any(|it| it == member)
    }

    /// As in Serve's proxy, a prefix covers whole segments only.
    fn covers(&self, path: &str) -> bool {
        let is_boundary = |rest: &str| self.route_prefix.ends_with('/') || rest.is_empty() || rest.starts_with('/');
        !self.route_prefix.is_empty() && path.strip_prefix(&self.route_prefix).is_some_and(is_boundary)
    }
}

#[derive(Default)]
pub struct Applications {
    listed: Vec<Application>,
    /// For every other request, and so for all of a service that has only one application.
    rest: Application,
}

impl Applications {
    /// Those that the backends list. One that stays keeps what its requests have shown.
    pub fn updated(&self, backends: &[proto::Backend]) -> Self {
        let mut listed: Vec<Application> = Vec::new();
        for backend in backends {
            for route in &backend.applications {
                let is_same = |it: &Application| it.name == route.name && it.route_prefix == route.route_prefix;
                let index = listed.iter().position(is_same).unwrap_or_else(|| {
                    let before = self.listed.iter().find(|it| is_same(it));
                    listed.push(Application {
                        name: route.name.clone(),
                        route_prefix: route.route_prefix.clone(),
                        down_in: Vec::new(),
                        outliers: before.map(|it| it.outliers.clone()).unwrap_or_default(),
                    });
                    listed.len() - 1
                });
                if !route.serving {
                    listed[index].down_in.push(backend.member.clone());
                }
            }
        }
        let rest = Application {
            outliers: self.rest.outliers.clone(),
            ..Application::default()
        };
        Self { listed, rest }
    }

    /// The application that Serve would give the request to.
    pub fn of(&self, request: &ForwardedRequest) -> &Application {
        let mut listed = self.listed.iter();
        let found = match request.kind {
            RequestKind::Grpc => listed.find(|it| {
                request
                    .head
                    .headers
                    .get("application")
                    .is_some_and(|name| *name == it.name)
            }),
            RequestKind::Http | RequestKind::WebSocket => listed
                .filter(|it| it.covers(request.head.uri.path()))
                .max_by_key(|it| it.route_prefix.len()),
        };
        found.unwrap_or(&self.rest)
    }

    #[cfg(test)]
    pub fn rest(&self) -> &Application {
        &self.rest
    }

    pub fn detectors(&self) -> impl Iterator<Item = &SharedDetector> {
        self.listed.iter().chain([&self.rest]).map(|it| &it.outliers)
    }

    /// The copy's standing with the application that it serves worst.
    pub fn worst_standing(&self, member: &str) -> Standing {
        let standings = self.detectors().map(|outliers| outliers.lock().standing(member));
        standings.max().unwrap_or_default()
    }
}
