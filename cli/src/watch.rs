//! A watch that outlasts a restart of the control plane, and a change of its leader.

use std::{collections::BTreeSet, mem, time::Duration};

use anyhow::{Context, Result};
use rayfleet_proto::{ServiceRef, WatchServicesRequest, WatchServicesResponse, watch_services_response::Event};
use rayfleet_startup::process::describe;
use tokio::time::sleep;
use tonic::{Code, Status, Streaming};

use crate::{connection::Login, output};

const PAUSE: Duration = Duration::from_secs(1);

pub struct Watch<'a> {
    login: &'a Login,
    request: WatchServicesRequest,
    events: Option<Streaming<WatchServicesResponse>>,
    held: BTreeSet<ServiceRef>,
}

impl<'a> Watch<'a> {
    pub fn new(login: &'a Login, request: WatchServicesRequest) -> Self {
        Self { login, request, events: None, held: BTreeSet::new() }
    }

    /// The services that have changed or gone. The first time, all that there are.
    pub async fn changes(&mut self) -> Result<Vec<Event>> {
        let mut has_warned = false;
        loop {
            let error = match self.read().await {
                Ok(changes) => return Ok(changes),
                Err(error) => error,
            };
            let code = error.downcast_ref().map(Status::code);
            if self.request.resume_token.is_empty()
                || matches!(code, Some(Code::Unauthenticated | Code::PermissionDenied))
            {
                return Err(error);
            }
            if !mem::replace(&mut has_warned, true) {
                output::warning(&format!("{}; trying again", describe(&error)));
            }
            self.events = None;
            sleep(PAUSE).await;
        }
    }

    async fn read(&mut self) -> Result<Vec<Event>> {
        let events = match &mut self.events {
            Some(events) => events,
            None => {
                self.events.insert(self.login.client().await?.watch_services(self.request.clone()).await?.into_inner())
            }
        };
        let (mut changes, mut unconfirmed) = (Vec::new(), BTreeSet::new());
        self.request.resume_token = loop {
            match events.message().await?.context("the control plane ended the watch")?.event {
                Some(Event::Reset(_)) => unconfirmed = self.held.clone(),
                Some(Event::CaughtUp(end)) => break end.resume_token,
                change => changes.extend(change),
            }
        };
        for change in &changes {
            match change {
                Event::Changed(service) => {
                    _ = unconfirmed.remove(&service.reference()) | self.held.insert(service.reference())
                }
                Event::Removed(name) => _ = self.held.remove(name),
                _ => {}
            }
        }
        self.held.retain(|name| !unconfirmed.contains(name));
        changes.extend(unconfirmed.into_iter().map(Event::Removed));
        Ok(changes)
    }
}
