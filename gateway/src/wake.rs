//! Wakes a warm standby when no other copy answers, with no help from the control plane.
//!
//! Requests are held meanwhile, so the agent is polled at a fixed rate and not with a back-off.

use std::{
    collections::HashMap,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use anyhow::Result;
use hyper_util::rt::TokioIo;
use rayfleet_link::Target;
use rayfleet_probe::{Address, Destination, Dialer, Endpoint};
use rayfleet_proto::{WakeRequest, wake_api_client::WakeApiClient};
use rayfleet_startup::{process::describe, tls::agent_name};
use tokio::time::{Instant, sleep, timeout};
use tonic::transport::Channel;

use crate::routing::{Backend, Route, Service};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
const POLL_INTERVAL_WHILE_SERVING: Duration = Duration::from_secs(1);
/// One more standby is woken each time that this passes with none serving.
pub const NEXT_STANDBY_AFTER: Duration = Duration::from_secs(120);
const CALL_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Waker {
    pub dialer: Dialer,
}

/// Waking takes GPUs, so every other copy must be failing, and not just late with a probe.
fn needs_waking(route: &Route) -> bool {
    let cannot_serve =
        |backend: &Backend| backend.upstream.addresses.wake.is_some() || backend.upstream.prober.status().failing;
    route.warm_standbys().next().is_some() && route.backends.iter().all(cannot_serve)
}

impl Waker {
    /// Starts a task that keeps a standby awake, if the service needs one and has no such task yet.
    pub fn wake_if_needed(self: &Arc<Self>, service: &Arc<Service>, route: &Route) {
        if needs_waking(route) && !service.is_waking.swap(true, Ordering::Relaxed) {
            let task = WakeTask {
                waker: self.clone(),
                service: service.clone(),
                started: Instant::now(),
                channels: HashMap::new(),
                has_warned: false,
            };
            tokio::spawn(task.run());
        }
    }

    /// Connects through the dialer, since the member chose this address too.
    async fn connect(&self, member: &str, address: &Address) -> Result<Channel> {
        let destination = Destination {
            member,
            target: Target::Agent,
        };
        let agent = Arc::new(Endpoint::new(self.dialer.clone(), address.clone(), destination));
        let trust = self.dialer.links.trust.clone();
        let member: Arc<str> = member.into();
        // The connector does the TLS, so tonic is given a plain address.
        let endpoint = rayfleet_startup::connect::endpoint(format!("http://{}", agent_name(&member)))?;
        let connector = tower::service_fn(move |_| {
            let (agent, trust, member) = (agent.clone(), trust.clone(), member.clone());
            async move {
                let stream = agent.open().await?;
                let session = trust.connect_to_member(stream, &agent_name(&member), &member).await?;
                std::io::Result::Ok(TokioIo::new(session.stream))
            }
        });
        Ok(endpoint.connect_with_connector(connector).await?)
    }
}

/// Lasts for one outage of one service.
struct WakeTask {
    waker: Arc<Waker>,
    service: Arc<Service>,
    started: Instant,
    /// By member.
    channels: HashMap<String, Channel>,
    has_warned: bool,
}

impl WakeTask {
    async fn run(mut self) {
        tracing::info!(service = %self.service.name, "no copy answers, so a standby is being woken");
        loop {
            let route = self.service.route();
            if !needs_waking(&route) {
                break;
            }
            let is_serving = self.poll_standbys(&route).await;
            sleep(if is_serving {
                POLL_INTERVAL_WHILE_SERVING
            } else {
                POLL_INTERVAL
            })
            .await;
        }
        // The control plane may scale the standby down again, so the next outage has to ask anew.
        for (standby, _) in self.service.route().warm_standbys() {
            standby.set_woken(false);
        }
        self.service.is_waking.store(false, Ordering::Relaxed);
        self.service.notify_subscribers();
    }

    /// Returns whether a standby serves. One is enough, so the next is asked only if the agent of the one before does
    /// not answer, or its copy takes too long.
    async fn poll_standbys(&mut self, route: &Route) -> bool {
        let mut starting = 0;
        for (standby, address) in route.warm_standbys() {
            let member = &*standby.member;
            standby.prober.mark_in_use();
            let outcome = timeout(CALL_TIMEOUT, self.call_agent(member, address)).await;
            let serving = match outcome.map_err(anyhow::Error::from).flatten() {
                Ok(serving) => serving,
                Err(error) => {
                    self.record_error(member, &error);
                    continue;
                }
            };
            if standby.set_woken(serving) {
                tracing::info!(service = %self.service.name, backend.member = member, serving, "a standby was woken");
                self.service.notify_subscribers();
            }
            starting += 1;
            if serving || self.started.elapsed() < NEXT_STANDBY_AFTER * starting {
                return serving;
            }
        }
        false
    }

    /// Returns whether the member's copy serves.
    async fn call_agent(&mut self, member: &str, address: &Address) -> Result<bool> {
        let channel = match self.channels.get(member) {
            Some(channel) => channel.clone(),
            None => {
                let channel = self.waker.connect(member, address).await?;
                self.channels.insert(member.to_owned(), channel.clone());
                channel
            }
        };
        let request = WakeRequest {
            service: Some(self.service.name.clone()),
        };
        Ok(WakeApiClient::new(channel).wake(request).await?.into_inner().serving)
    }

    fn record_error(&mut self, member: &str, error: &anyhow::Error) {
        self.channels.remove(member);
        if !self.has_warned {
            self.has_warned = true;
            tracing::warn!(
                backend.member = member,
                cause = describe(error),
                "cannot wake a standby"
            );
        }
    }
}
