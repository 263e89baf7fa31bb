//! Watches and polls that go on after the control plane restarts or changes its leader.

use std::{collections::BTreeSet, mem, time::Duration};

use anyhow::{Context, Error, Result};
use backon::{ConstantBuilder, RetryableWithContext};
use rayfleet_proto::{ServiceRef, WatchServicesRequest, WatchServicesResponse, watch_services_response::Event};
use rayfleet_startup::process::describe;
use tokio::time::sleep;
use tonic::{Code, Status, Streaming};

use crate::{Client, connection::GlobalOptions, output};

const RETRY_DELAY: Duration = Duration::from_secs(1);

pub struct Watch<'a> {
    globals: &'a GlobalOptions,
    request: WatchServicesRequest,
    stream: Option<Streaming<WatchServicesResponse>>,
    known: BTreeSet<ServiceRef>,
}

fn is_access_denied(error: &Error) -> bool {
    matches!(
        error.downcast_ref().map(Status::code),
        Some(Code::Unauthenticated | Code::PermissionDenied)
    )
}

impl<'a> Watch<'a> {
    pub fn new(globals: &'a GlobalOptions, request: WatchServicesRequest) -> Self {
        Self {
            globals,
            request,
            stream: None,
            known: BTreeSet::new(),
        }
    }

    /// Waits for the next batch of changed or removed services. The first batch has every matching service.
    pub async fn changes<'w>(&'w mut self) -> Result<Vec<Event>> {
        // A watch that has never received a batch fails at once, so that a wrong address or filter is reported.
        let can_resume = !self.request.resume_token.is_empty();
        let mut has_warned = false;
        let attempt = |watch: &'w mut Self| async move {
            let result = watch.read().await;
            if result.is_err() {
                watch.stream = None;
            }
            (watch, result)
        };
        let (_, result) = attempt
            .retry(ConstantBuilder::new().with_delay(RETRY_DELAY).without_max_times())
            .context(self)
            .when(|error| can_resume && !is_access_denied(error))
            .notify(|error, _| {
                if !has_warned {
                    output::warning(&format!("{}; trying again", describe(error)));
                    has_warned = true;
                }
            })
            .await;
        result
    }

    async fn read(&mut self) -> Result<Vec<Event>> {
        let stream = match &mut self.stream {
            Some(stream) => stream,
            None => self.stream.insert(
                self.globals
                    .client()
                    .await?
                    .watch_services(self.request.clone())
                    .await?
                    .into_inner(),
            ),
        };
        let mut changes = Vec::new();
        // After a reset, a known service that is not sent again has been removed.
        let mut unconfirmed = BTreeSet::new();
        self.request.resume_token = loop {
            match stream
                .message()
                .await?
                .context("the control plane ended the watch")?
                .event
            {
                Some(Event::Reset(_)) => unconfirmed = self.known.clone(),
                Some(Event::CaughtUp(end)) => break end.resume_token,
                change => changes.extend(change),
            }
        };
        for change in &changes {
            match change {
                Event::Changed(service) => {
                    unconfirmed.remove(&service.reference());
                    self.known.insert(service.reference());
                }
                Event::Removed(name) => {
                    self.known.remove(name);
                }
                _ => {}
            }
        }
        for name in &unconfirmed {
            self.known.remove(name);
        }
        changes.extend(unconfirmed.into_iter().map(Event::Removed));
        Ok(changes)
    }
}

/// Makes a call again and again, on one connection for as long as that lasts.
pub struct Poller<'a> {
    globals: &'a GlobalOptions,
    client: Option<Client>,
    /// Until then any failure ends the command, so that a wrong address or filter is reported.
    has_answered: bool,
}

impl<'a> Poller<'a> {
    pub fn new(globals: &'a GlobalOptions) -> Self {
        Self {
            globals,
            client: None,
            has_answered: false,
        }
    }

    pub async fn call<T>(&mut self, call: impl AsyncFn(Client) -> Result<T>) -> Result<T> {
        let mut has_warned = false;
        loop {
            let error = match self.try_call(&call).await {
                Ok(answer) => return Ok(answer),
                Err(error) => error,
            };
            let is_gone = error.downcast_ref().map(Status::code) == Some(Code::NotFound);
            if !self.has_answered || is_gone || is_access_denied(&error) {
                return Err(error);
            }
            if !mem::replace(&mut has_warned, true) {
                output::warning(&format!("{}; trying again", describe(&error)));
            }
            sleep(RETRY_DELAY).await;
        }
    }

    async fn try_call<T>(&mut self, call: &impl AsyncFn(Client) -> Result<T>) -> Result<T> {
        let client = match self.client.take() {
            Some(client) => client,
            None => self.globals.client().await?,
        };
        let answer = call(client.clone()).await?;
        self.client = Some(client);
        self.has_answered = true;
        Ok(answer)
    }
}
